"""Wang and Sirignano's Theorem 3.6: convergence along the ODE over a long horizon."""

import numpy as np
from numpy.typing import ArrayLike

from acjax import exact
from acjax.algorithms.interface import Algorithm
from acjax.algorithms.schedules import PAPER_ACTOR_RATE, PAPER_EXPLORATION, CallableSchedule
from acjax.experiments.arguments import make_time_grid, validate_algorithm
from acjax.experiments.context import ExperimentContext
from acjax.experiments.provenance import get_provenance
from acjax.mdp.model import MDP
from acjax.papers.identification import is_online_actor_critic
from acjax.papers.long_horizon import solve_long_horizon
from acjax.results.convergence import Convergence
from acjax.results.variables import build_scalar_variables

_DEFAULT_EXPONENTS = (1, 1.5, 2, 3, 4, 6, 8, 12, 16, 22, 30, 45, 70, 100, 150, 200, 300)


def convergence(mdp: MDP, algorithm: Algorithm | None = None, times: ArrayLike | None = None) -> Convergence:
    """Return the critic error, the gap, the gradient and its Lojasiewicz bounds along the ODE.

    Args:
        algorithm: an `OnlineActorCritic`, with any schedules.
        times: increasing, up to 1e300; by default 17 from 10 to 1e300.
    """
    validate_algorithm("convergence", mdp, algorithm, is_online_actor_critic, "OnlineActorCritic")
    times = make_time_grid([float(f"{10**k:.1e}") for k in _DEFAULT_EXPONENTS] if times is None else times, None)
    context = ExperimentContext(mdp, algorithm, times[-1])
    context.validate_record_size(len(times))
    parameters = solve_long_horizon(context.problem, 0.0, context.problem.initial_values, times)
    variables = context.build_learning_variables(times, parameters)
    policy = variables["policy"][1]
    variables |= {
        "gradient_norm": (("time",), np.linalg.norm(exact.policy_gradient(mdp, policy), axis=(1, 2))),
        "lojasiewicz": (("time", "bound"), np.asarray(exact.lojasiewicz_bounds(mdp, policy))),
    }
    alpha, *other_schedules = context.problem.schedules
    is_alpha_constant = not isinstance(alpha, CallableSchedule) and alpha.power == 0 and alpha.scale > 0
    if is_alpha_constant and other_schedules == [PAPER_ACTOR_RATE, PAPER_EXPLORATION]:
        variables |= build_scalar_variables(exact.limiting_constants(mdp)._asdict(), "{}_constant")
    return Convergence(mdp, context.build_settings(times=times), get_provenance(), variables)
