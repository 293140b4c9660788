"""The fluctuation terms in Wang and Sirignano's proof of the limit ODE."""

import numpy as np
from numpy.typing import ArrayLike

from acjax import checks
from acjax.algorithms.interface import Algorithm
from acjax.engine.chain.state import prepare_problem
from acjax.engine.host.windows import count_steps
from acjax.experiments.arguments import validate_algorithm, validate_scales, validate_step_count
from acjax.experiments.context import ExperimentContext
from acjax.experiments.provenance import get_provenance
from acjax.mdp.model import MDP
from acjax.papers.fluctuations import TERMS, sum_fluctuations
from acjax.papers.identification import is_online_actor_critic
from acjax.results.fluctuations import Fluctuations
from acjax.results.variables import Variables


def fluctuations(
    mdp: MDP,
    algorithm: Algorithm | None = None,
    n: ArrayLike = (100, 1000, 10_000),
    horizon: float = 1.0,
    chains: int = 64,
    seed: int = 0,
) -> Fluctuations:
    """Return the fluctuation terms of an `OnlineActorCritic`, along the chains that `sweep` runs.

    They are the centred visit counts of the actor (Lemma 4.2) and the critic (A.69), and M, M1, M2
    and M3 of Lemma A.8. Each step of each chain solves for two stationary distributions, so keep the sizes small.
    """
    validate_algorithm("fluctuations", mdp, algorithm, is_online_actor_critic, "OnlineActorCritic")
    scales, horizon = validate_scales(n), checks.validate_positive("horizon", horizon)
    chains, seed = checks.validate_integer("chains", chains), checks.validate_integer("seed", seed, 0)
    validate_step_count(scales.max(), horizon)
    context = ExperimentContext(mdp, algorithm, horizon, scales.min())
    float_count = chains * (
        12 * (len(scales) + 2) * mdp.states * mdp.actions + 10 * mdp.states**2 + 4 * mdp.model.probability.size
    )
    checks.validate_memory("The fluctuation terms", float_count, "Ask for fewer chains.")
    prepared = prepare_problem(context.problem)
    sums = np.array([sum_fluctuations(prepared.replace_n(n), seed, count_steps(n, horizon), chains) for n in scales])
    if not np.isfinite(sums).all():
        raise ValueError("A fluctuation term is not finite. Lower the rates, and keep the exploration above 0.")
    variables: Variables = {
        "n": (("n",), scales),
        "term": (("term",), np.array(TERMS)),
        "values": (("term", "n", "chain", "state", "action"), np.moveaxis(sums, 2, 0)),
    }
    settings = context.build_settings(n=scales, horizon=horizon, chains=chains, seed=seed)
    return Fluctuations(mdp, settings, get_provenance(), variables)
