"""The exact quantities of one MDP under one policy."""

import numpy as np
from numpy.typing import ArrayLike

from acjax import checks, exact
from acjax.experiments.provenance import get_provenance
from acjax.mdp.assumptions import SeveralClassesError
from acjax.mdp.model import MDP, require_mdp
from acjax.results.inspection import Inspection
from acjax.results.variables import build_scalar_variables

_MAX_MIXING_PAIRS = 4096


def inspect(mdp: MDP, policy: ArrayLike | None = None) -> Inspection:
    """Return the exact quantities of `mdp` under `policy` (uniform by default), and which assumptions hold.

    Undefined quantities are omitted, as are the mixing curve and the Doeblin constants above 4,096 pairs.
    """
    is_default, policy = policy is None, checks.validate_policy(policy, require_mdp(mdp).model.shape)
    optimal_policy = exact.optimal_policy(mdp)
    pair_arrays = {
        "policy": policy,
        "optimal_policy": optimal_policy,
        "optimal_q": exact.action_values(mdp, optimal_policy),
        "q": exact.action_values(mdp, policy),
        "advantage": exact.advantage(mdp, policy),
        "gradient": exact.policy_gradient(mdp, policy),
        "visitation": exact.visitation_measure(mdp, policy),
    }
    scalars = {
        "objective": exact.objective(mdp, policy),
        "optimum": exact.objective(mdp, optimal_policy),
        "performance_difference": exact.performance_difference(mdp, policy, optimal_policy),
        **dict(zip(("bound_5_9", "bound_5_10"), exact.lojasiewicz_bounds(mdp, policy), strict=True)),
        "gradient_norm": np.linalg.norm(pair_arrays["gradient"]),
        **exact.a_priori_bounds(mdp)._asdict(),
    }
    variables = build_scalar_variables(scalars)
    variables |= build_scalar_variables(exact.limiting_constants(mdp)._asdict(), "{}_constant")
    variables["values"] = ("state",), np.asarray(exact.state_values(mdp, policy))
    variables["optimal_values"] = ("state",), np.asarray(exact.state_values(mdp, optimal_policy))
    try:
        pair_arrays["stationary"] = exact.stationary_distribution(mdp, policy)
    except SeveralClassesError:
        pass  # the summary reports it
    else:
        pair_arrays["poisson"] = exact.poisson_solution(mdp, policy, mdp.rewards)
        if mdp.states * mdp.actions <= _MAX_MIXING_PAIRS:
            variables["mixing"] = ("step",), np.asarray(exact.mixing_curve(mdp, policy))
            if doeblin := exact.doeblin(mdp, policy):
                variables |= build_scalar_variables(doeblin._asdict(), "doeblin_{}")
    variables |= {name: (("state", "action"), np.asarray(values)) for name, values in pair_arrays.items()}
    return Inspection(mdp, {"policy": None if is_default else policy}, get_provenance(), variables)
