"""An algorithm's schedules as numbers on the host, validated wherever they are used."""

import jax
import numpy as np
from jaxtyping import Float

from acjax.algorithms.schedules import CallableSchedule, Schedule
from acjax.ir.problem import Problem
from acjax.precision import float64_on_host

_TIMES_PER_CALL = 4096  # fixed, so that one compilation serves any number of times
_SAMPLE_FRACTIONS = np.union1d(np.arange(256) / 256, np.geomspace(1e-12, 1, 64, endpoint=False))
_evaluate_callable = jax.jit(CallableSchedule.__call__)


def make_sample_times(horizon: float) -> np.ndarray:
    """Return the times at which a schedule is sampled before a run. Stored fingerprints depend on them."""
    return horizon * _SAMPLE_FRACTIONS


def evaluate_schedules(schedules: tuple[Schedule, ...], times: np.ndarray) -> Float[np.ndarray, "time schedule"]:
    """Return the value of each schedule at each of `times`."""
    return np.array([_evaluate_schedule(schedule, times) for schedule in schedules]).T


def _evaluate_schedule(schedule: Schedule, times: np.ndarray) -> np.ndarray:
    if not isinstance(schedule, CallableSchedule):
        with np.errstate(all="ignore"):  # `compute_step_sizes` reports non-finite values
            return np.asarray(schedule(times, np))  # NumPy's powers are ten times faster
    if not schedule.code_hash:  # JAX cannot trace it
        return schedule.evaluate_on_host(times)
    groups = np.pad(times, (0, -len(times) % _TIMES_PER_CALL), mode="edge").reshape(-1, _TIMES_PER_CALL)
    with float64_on_host():
        return np.concatenate([_evaluate_callable(schedule, group) for group in groups])[: len(times)]


def get_schedule_name(problem: Problem, index: int) -> str:
    """Return the name of `problem.schedules[index]`, as the subject of an error message."""
    return [*(f"The rate of {table.name}" for table in problem.spec.tables), *problem.spec.timed_input_names][index]


def compute_step_sizes(problem: Problem, times: np.ndarray) -> Float[np.ndarray, "time schedule"]:
    """Return rate / n of each table, then the timed inputs. Raise ValueError for a value outside its range."""
    n, values, (low, high) = problem.n, evaluate_schedules(problem.schedules, times), problem.schedule_ranges.T
    is_rate = np.arange(len(low)) < len(problem.spec.tables)
    scale = np.where(is_rate, n, 1)
    is_valid = np.isfinite(values) & (values >= low) & (values <= high * scale)
    if is_valid.all():
        return values / scale
    i, j = np.argwhere(~is_valid)[0].tolist()
    prefix = f"{get_schedule_name(problem, j)} is {values[i, j]:g} at t = {times[i]:g}"
    if is_rate[j] and np.isfinite(values[i, j]) and values[i, j] > 0:
        raise ValueError(
            f"{prefix}, so at N = {n:g} the step alpha / N is {values[i, j] / n:g}. Above {high[j]:g} it overshoots "
            f"its target. Use N of at least {values[i, j] / high[j]:g}, or a smaller alpha."
        )
    allowed = f"at least {low[j]:g}" if is_rate[j] or high[j] == np.inf else f"between {low[j]:g} and {high[j]:g}"
    raise ValueError(f"{prefix}, but it must be finite and {allowed}. Change its schedule.")
