"""Decaying step sizes on two time scales: Suttle et al.'s Theorems 4.1 and 6.1."""

import jax
import numpy as np
from numpy.typing import ArrayLike

from acjax import checks, exact
from acjax.algorithms.regularized import LinearTD, RegularizedActorCritic
from acjax.algorithms.schedules import PAPER_ACTOR_RATE, PowerLaw, ScheduleLike, make_schedule
from acjax.experiments.arguments import MAX_STEPS, validate_algorithm
from acjax.experiments.context import ExperimentContext
from acjax.experiments.progress import ProgressLike
from acjax.experiments.simulate import record_chains
from acjax.limit.errors import SolveError
from acjax.mdp.model import MDP
from acjax.papers.identification import is_regularized_algorithm
from acjax.papers.two_timescale import find_rest_point
from acjax.precision import float64_on_host
from acjax.results.base import PARAMETER_PREFIX
from acjax.results.serialization import describe_value
from acjax.results.two_timescale import REST_PREFIX, TwoTimescale
from acjax.results.variables import Variables, build_table_variables

CRITIC_STEP, ACTOR_STEP = PowerLaw(0.5, 0.6, 100.0), PowerLaw(0.05, 0.9, 100.0)
_DEFAULT_RATES = {"w": make_schedule("alpha", 1.0), "theta": PAPER_ACTOR_RATE}


def two_timescale(
    mdp: MDP,
    algorithm: RegularizedActorCritic | LinearTD | None = None,
    steps: ArrayLike = (100, 1000, 10_000, 100_000, 1_000_000),
    chains: int = 64,
    seed: int = 0,
    *,
    critic_step: ScheduleLike = CRITIC_STEP,
    actor_step: ScheduleLike = ACTOR_STEP,
    engine: str = "auto",
    progress: ProgressLike = False,
) -> TwoTimescale:
    """Run chains with decaying steps, and measure their distance from their limits.

    The critic tends to the TD fixed point, and the actor to a rest point of the projected mean ODE (18).

    Args:
        algorithm: a `RegularizedActorCritic` (the default) or a `LinearTD`. The step sizes replace its rates.
        steps: the step counts at which the chains are recorded.
        critic_step, actor_step: functions of the step count, such as Optax schedules. The theorems
            need infinite sums, finite sums of squares, and actor_step / critic_step -> 0.
    """
    algorithm = RegularizedActorCritic() if algorithm is None else algorithm
    validate_algorithm("two_timescale", mdp, algorithm, is_regularized_algorithm, "RegularizedActorCritic and LinearTD")
    steps = checks.validate_increasing("steps", steps, MAX_STEPS)
    times = np.array([checks.validate_integer("steps", count) for count in steps], float)  # at N = 1, t counts steps
    if any(table.rate != _DEFAULT_RATES[name] for name, table in algorithm.tables.items()):
        raise ValueError("two_timescale does not use alpha or actor_rate. Pass critic_step and actor_step instead.")
    step_sizes = {"critic_step": make_schedule("critic_step", critic_step)}
    if has_actor := "theta" in algorithm.tables:
        step_sizes["actor_step"] = make_schedule("actor_step", actor_step, PAPER_ACTOR_RATE)
    context = ExperimentContext(mdp, algorithm, times[-1], 1.0, rates=tuple(step_sizes.values()))
    rest_variables = _build_rest_variables(context, has_actor)
    variables, provenance = record_chains(context, 1.0, times, chains, seed, engine, progress)

    features = context.problem.inputs["features"]
    fixed_points = exact.td_fixed_point(mdp, variables["policy"][1], features, algorithm.regularizer)
    distances = np.abs(variables[PARAMETER_PREFIX + "w"][1] - fixed_points)
    distances = distances if features is not None else distances[:, :, mdp.model.recurrent]
    variables["fixed_point_distance"] = ("chain", "time"), distances.reshape(*distances.shape[:2], -1).max(-1)
    description = {name: value for name, value in context.description.items() if name not in ("alpha", "actor_rate")}
    settings = {"algorithm": description, "steps": times, "chains": int(chains), "seed": int(seed)}
    settings |= {name: describe_value(schedule, times[-1], mdp.model.shape) for name, schedule in step_sizes.items()}
    return TwoTimescale(mdp, settings, provenance, variables | rest_variables)


def _build_rest_variables(context: ExperimentContext, has_actor: bool) -> Variables:
    with float64_on_host():
        y, speed = jax.device_get(find_rest_point(context.problem, context.mdp))
    if not np.isfinite(y).all():
        raise SolveError("The mean ODE (18) could not be solved. Check the regulariser and the features.")
    variables = build_table_variables(context.problem.spec, y, (), REST_PREFIX + PARAMETER_PREFIX)
    if has_actor:
        policy = np.array(context.compute_readout(np.zeros(1), y[None])["policy"])[0]
        variables |= {"rest_policy": (("state", "action"), policy), "rest_speed": ((), speed)}
    return variables
