"""The limit ODE, solved by Diffrax and stored as one polynomial for each solver step."""

import bisect
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

import chex
import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpy.polynomial import polynomial

from acjax.algorithms.schedules import CallableSchedule
from acjax.array_types import FloatScalar
from acjax.ir.problem import Problem
from acjax.ir.step_sizes import evaluate_schedules, get_schedule_name
from acjax.limit.breakpoints import Breakpoints, find_breakpoints, find_missed_step
from acjax.limit.drift import compute_drift
from acjax.limit.errors import SolveError
from acjax.limit.validation import explain_ode_failure
from acjax.precision import float64_on_host

_STEPS_PER_ENTRY = 32
_CACHE_BYTES = 200e6
_MIN_DEVICE_ENTRIES = 4  # for fewer, passing NumPy arrays to each call costs less than `device_put`
_MIN_STALL_STEPS, _MAX_STEPS = 20_000, 5_000_000
# Tsit5's interpolant is a quartic, so its values at four points after the start determine it.
_NODES = np.array([0.15, 0.5, 0.85, 1.0])
_TO_COEFFICIENTS = np.linalg.inv(_NODES[:, None] ** np.arange(1, 5))
solve_forward = functools.partial(diffrax.diffeqsolve, adjoint=diffrax.ForwardMode(), throw=False)


class SolverSteps(NamedTuple):
    """The consecutive solver steps of one cache entry. On step i, y = sum_k coefficients[i, k] u^k, 0 <= u <= 1."""

    edges: Float[np.ndarray, " edge"]
    coefficients: Float[np.ndarray, "solver_step power parameter"]

    def evaluate(self, times: np.ndarray) -> Float[np.ndarray, "time parameter"]:
        """Return the solution at `times`."""
        index = np.clip(np.searchsorted(self.edges, times, side="right") - 1, 0, len(self.edges) - 2)
        u = ((times - self.edges[index]) / np.diff(self.edges)[index])[:, None]
        values = self.coefficients[index, 4]
        for power in (3, 2, 1, 0):
            values *= u
            values += self.coefficients[index, power]
        return values

    def compute_derivative(
        self, order: int, fractions: list[float]
    ) -> Float[np.ndarray, "solver_step fraction parameter"]:
        """Return the time derivative of the given `order` at `fractions` of each solver step."""
        weights = polynomial.polyvander(fractions, 4 - order) @ polynomial.polyder(np.eye(5), order)
        return weights @ self.coefficients / np.diff(self.edges)[:, None, None] ** order


class OdeSolution:
    """The solution on [0, horizon]. Cache entries beyond a memory budget are evicted, and solved again on demand.

    No solver step crosses an edge of `breakpoints`, which may extend beyond the horizon.
    """

    def __init__(
        self, problem: Problem, horizon: float, tolerance: float, breakpoints: Breakpoints | None = None
    ) -> None:
        self.problem, self.horizon, self.rtol = problem, horizon, tolerance
        self.breakpoints = breakpoints or find_breakpoints(problem, horizon)
        self._interval_edges = self.breakpoints.edges.tolist()
        self._first_steps, self._checked_scales = self._choose_first_steps(), set[float]()
        reward = np.abs(problem.model.reward).max()
        self.atol = 0.01 * tolerance * min(1.0, reward or 1.0)
        self._max_magnitude = 1e150 * np.clip(reward, 1, 1e150)  # beyond it the solution counts as divergent
        max_entries = max(2, int(_CACHE_BYTES / (40 * _STEPS_PER_ENTRY * problem.spec.parameter_count)))
        self._get_entry = functools.lru_cache(max_entries)(self._solve_entry)
        self._starts = [(0.0, problem.initial_values, min(horizon, 0.02))]
        self._full_entry_ends: list[float] = []  # end times of the entries that reached their step limit
        edges = [np.zeros(1)]
        self.max_magnitudes = np.abs(problem.initial_values)  # of each parameter along the path
        while self._starts[-1][0] < horizon:
            entry, next_start = self._get_entry(len(self._starts) - 1)
            self._starts.append(next_start)
            self.max_magnitudes = np.maximum(self.max_magnitudes, np.abs(entry.coefficients.sum(1)).max(0))
            edges.append(entry.edges[1:])
            self._check_progress()
        self.edges = np.concatenate(edges)  # of all the solver steps
        self._entry_start_times = np.array([start[0] for start in self._starts])

    @functools.cached_property
    def device_problem(self) -> Problem:
        """The problem with its leaves on the device, for repeated calls."""
        with float64_on_host():
            return jax.device_put(self.problem)

    def iterate_solver_steps(self) -> Iterator[SolverSteps]:
        """Yield all the solver steps in order, one cache entry at a time."""
        return (self._get_entry(i)[0] for i in range(len(self._starts) - 1))

    def __call__(self, times: np.ndarray) -> Float[np.ndarray, "time parameter"]:
        """Return the solution at `times`."""
        if len(self._starts) == 1:
            return np.tile(self.problem.initial_values, (len(times), 1))
        entry_indices = np.searchsorted(self._entry_start_times[1:-1], times, side="right")
        values = np.empty((len(times), self.problem.spec.parameter_count))
        for i in np.unique(entry_indices):
            values[entry_indices == i] = self._get_entry(int(i))[0].evaluate(times[entry_indices == i])
        return np.clip(values, *self.problem.get_parameter_bounds()) if self.problem.spec.is_bounded else values

    def check_chain_schedules(self, n: float) -> None:
        """Raise SolveError if chains at step scale `n` use schedule values that the solver did not integrate."""
        if n in self._checked_scales or not self.horizon:
            return
        for index, schedule in enumerate(self.problem.schedules):
            if not isinstance(schedule, CallableSchedule):
                continue
            edges = np.union1d(self.edges, self.breakpoints.edges)  # the solver steps, then the remaining intervals
            bounds = self.breakpoints.time_ranges[np.searchsorted(self.breakpoints.edges, edges[:-1], side="right") - 1]
            time_ranges = np.column_stack([edges[:-1], edges[1:]]).clip(bounds[:, :1], bounds[:, 1:])
            if (t := find_missed_step(schedule, time_ranges, n, index in self.breakpoints.sampled_indices)) is not None:
                raise SolveError(
                    f"{get_schedule_name(self.problem, index)} has a narrow feature at t = {t:.10g} that the chains "
                    f"at N = {n:g} use and the ODE solver did not find. Write the schedule with elementwise "
                    "jax.numpy functions, such as jnp.where, so that its jumps can be located."
                )
        self._checked_scales.add(n)

    def _choose_first_steps(self) -> Float[np.ndarray, " interval"]:
        """Return the first step size after each breakpoint, where the previous step size does not apply."""
        lengths = np.diff(self.breakpoints.edges)
        if len(lengths) == 1:
            return lengths
        rates = self.problem.schedules[: len(self.problem.spec.tables)]
        return np.minimum(lengths, 1 / (evaluate_schedules(rates, self.breakpoints.time_ranges[:, 0]).max(1) + 1e-300))

    def _solve_entry(self, entry_index: int) -> tuple[SolverSteps, tuple[float, np.ndarray, float]]:
        t, y, step = self._starts[entry_index]
        interval = bisect.bisect_right(self._interval_edges, t) - 1
        stop, time_range = min(self._interval_edges[interval + 1], self.horizon), self.breakpoints.time_ranges[interval]
        if interval and t == self._interval_edges[interval]:
            step = np.fmax(self._first_steps[interval], np.spacing(t))
        edges = np.array([t])
        problem = self.problem if entry_index < _MIN_DEVICE_ENTRIES else self.device_problem
        # A jump in the drift can cause every step of a call to be rejected; retry with a far smaller step.
        while len(edges) == 1 and t + step > t:
            with float64_on_host():
                scalars = np.array([t, stop, step, self.rtol, self.atol, *time_range])
                edges, starts, increments, end = jax.device_get(_take_steps(problem, y, scalars))
            edges, step = edges[np.isfinite(edges)], step * 1e-4
        advancing = np.flatnonzero(np.diff(edges))  # a step below the spacing of t is accepted, and has length 0
        is_finite = np.isfinite(increments[advancing]).all()
        if not len(advancing) or not is_finite or np.abs(end).max() > self._max_magnitude:
            self._raise_failure(
                entry_index,
                f"The limit ODE could not be solved past t = {t:.6g}: its drift is not finite there, it blows up, or "
                f"it changes within the float64 spacing of t, {np.spacing(t):.2g}. Check the schedules, and that the "
                "behaviour keeps the chain in one closed class.",
            )
        edges = np.append(t, edges[advancing + 1])
        coefficients = np.concatenate([starts[advancing, None], _TO_COEFFICIENTS @ increments[advancing]], axis=1)
        return SolverSteps(edges, coefficients), (float(edges[-1]), end, float(edges[-1] - edges[-2]))

    def _check_progress(self) -> None:
        t, ends, (edges, is_jump, *_) = self._starts[-1][0], self._full_entry_ends, self.breakpoints
        interval = bisect.bisect_right(self._interval_edges, t) - 1
        if t in (self._interval_edges[interval], self.horizon):
            return
        ends.append(t)
        if (step_count := len(ends) * _STEPS_PER_ENTRY) <= _MIN_STALL_STEPS:
            return
        # The step size may change at a jump, so it is extrapolated only that far.
        remaining = edges[interval + 1 :][is_jump[interval + 1 :]].min(initial=self.horizon) - t
        if remaining * step_count / 2 > (_MAX_STEPS - step_count) * (t - ends[len(ends) // 2]):
            self._raise_failure(
                -1,
                f"The limit ODE stalled at t = {t:.6g} of {self.horizon:g}: at this step size it needs more than "
                f"{_MAX_STEPS:,} steps. Use a shorter horizon or lower rates, or, for the online actor-critic, "
                "acjax.convergence. A behaviour that jumps, such as epsilon-greedy, also stalls it.",
            )

    def _raise_failure(self, entry_index: int, message: str) -> NoReturn:
        explain_ode_failure(self.problem, *self._starts[entry_index][:2])
        raise SolveError(message)


def integrate_tsit5(
    field: Callable[..., Array],
    span: tuple[FloatScalar, ...],
    y: Array,
    rtol: FloatScalar,
    atol: FloatScalar,
    **options: object,
) -> diffrax.Solution:
    """Solve y' = field(t, y) without raising. `span` is (start, end, first step)."""
    term, controller = diffrax.ODETerm(lambda t, y, _: field(t, y)), diffrax.PIDController(rtol, atol)
    return solve_forward(term, diffrax.Tsit5(), *span, y, stepsize_controller=controller, **options)


@jax.jit
def _take_steps(problem: Problem, y: Array, scalars: Array) -> tuple[Array, Array, Array, Array]:
    """Return the times reached (then inf), y at each, its increment at each node, and the last y."""
    t, end, step, rtol, atol, min_time, max_time = scalars
    chex.assert_shape(y, (problem.spec.parameter_count,))

    def compute_velocity(t: FloatScalar, y: Array) -> Array:
        return compute_drift(problem, jnp.clip(t, min_time, max_time), y)

    options = {"saveat": diffrax.SaveAt(t1=True, dense=True), "max_steps": _STEPS_PER_ENTRY}
    solution = integrate_tsit5(compute_velocity, (t, end, step), y, rtol, atol, **options)

    def compute_increments(stages: Array) -> Array:
        # Interpolate with y0=0 to avoid cancellation when y is large.
        zeros = jnp.zeros_like(y)
        interpolant = diffrax.Tsit5.interpolation_cls(t0=0.0, t1=1.0, y0=zeros, y1=zeros, k=stages)
        return jax.vmap(interpolant.evaluate)(_NODES)

    dense = solution.interpolation
    assert dense is not None and solution.ys is not None
    return dense.ts, dense.infos["y0"], jax.vmap(compute_increments)(dense.infos["k"]), solution.ys[0]
