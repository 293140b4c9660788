"""Parameters over time along the limit ODE."""

import numpy as np
from numpy.typing import ArrayLike

from acjax.algorithms.interface import Algorithm
from acjax.algorithms.schedules import CallableSchedule
from acjax.experiments.arguments import make_time_grid
from acjax.experiments.context import ExperimentContext
from acjax.experiments.provenance import get_provenance
from acjax.ir.step_sizes import evaluate_schedules, make_sample_times
from acjax.limit.breakpoints import Breakpoints, find_breakpoints
from acjax.limit.ode import OdeSolution
from acjax.mdp.model import MDP
from acjax.papers.identification import is_online_actor_critic
from acjax.papers.long_horizon import solve_long_horizon
from acjax.results.limit_path import LimitPath

_TOLERANCE = 1e-12
# In units of 1 / alpha. Explicit steps shrink to about 3 / alpha, so very long solves switch to a stiff solver.
_MAX_EXPLICIT_HORIZON, _SWITCH_TIME = 3e5, 1e3
_MIN_RATE = 1e-3


def solve_limit(
    mdp: MDP, algorithm: Algorithm | None = None, times: ArrayLike | None = None, *, horizon: float | None = None
) -> LimitPath:
    """Solve the algorithm's limit ODE, in float64.

    Args:
        times: increasing; by default 41 equally spaced from 0 to `horizon`, itself 1 by default.

    Example:
        >>> path = solve_limit(MDP([[[1.0]]], rewards=[1.0], discount=0.0), times=[1.0])  # Q' = 1 - Q
        >>> path.params["q"].round(6)
        array([[[0.632121]]])
    """
    times = make_time_grid(times, horizon)
    context = ExperimentContext(mdp, algorithm, times[-1])
    context.validate_record_size(len(times))
    variables = context.build_learning_variables(times, compute_limit_values(context, times, _TOLERANCE))
    return LimitPath(mdp, context.build_settings(times=times), get_provenance(), variables)


def compute_limit_values(context: ExperimentContext, times: np.ndarray, tolerance: float, n: float = 0) -> np.ndarray:
    """Return the solution as [time, parameter]. With `n`, validate it against the schedule values of those chains."""
    problem = context.problem
    breakpoints = find_breakpoints(problem, context.horizon)
    has_stiff_solver = is_online_actor_critic(problem.spec) and not context.algorithm.is_customized()
    switch_time = _choose_switch_time(context, breakpoints) if has_stiff_solver else context.horizon
    solution = OdeSolution(problem, switch_time, tolerance, breakpoints)
    if n:
        solution.check_chain_schedules(n)
    explicit_values = solution(np.append(times[times <= switch_time], switch_time))
    if switch_time == context.horizon:
        return explicit_values[:-1]
    stiff_values = solve_long_horizon(
        problem, switch_time, explicit_values[-1], times[times > switch_time], breakpoints
    )
    return np.concatenate([explicit_values[:-1], stiff_values])


def _choose_switch_time(context: ExperimentContext, breakpoints: Breakpoints) -> float:
    """Return the time at which the stiff solver starts, or the horizon if it is not needed."""
    alpha = context.problem.schedules[0]
    if not isinstance(alpha, CallableSchedule):
        rate = max(evaluate_schedules((alpha,), make_sample_times(context.horizon)).max(), _MIN_RATE)
        return _SWITCH_TIME / rate if context.horizon > _MAX_EXPLICIT_HORIZON / rate else context.horizon
    # Integrate the rate, since the maximum of a short pulse overestimates the step count.
    edges = np.union1d(breakpoints.edges, make_sample_times(context.horizon))
    rates = evaluate_schedules((alpha,), edges[:-1] + np.diff(edges) / 2)[:, 0]
    integral = np.append(0, np.cumsum(np.diff(edges).clip(0, 1e100) * np.fmax(rates, _MIN_RATE)))
    is_stiff = integral[-1] > _MAX_EXPLICIT_HORIZON
    return float(np.interp(_SWITCH_TIME, integral, edges)) if is_stiff else context.horizon
