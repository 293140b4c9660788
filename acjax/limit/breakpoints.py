"""Splitting [0, horizon] into intervals on which a user's schedules are smooth and have no narrow feature."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jaxtyping import Bool, Float
from numpy.polynomial import chebyshev

from acjax.algorithms.schedules import CallableSchedule
from acjax.ir.problem import Problem
from acjax.ir.step_sizes import compute_step_sizes, evaluate_schedules, get_schedule_name, make_sample_times
from acjax.limit.branch_points import find_branch_points, find_constants
from acjax.limit.enclosures import EnclosureEvaluator
from acjax.limit.errors import SolveError
from acjax.limit.time_terms import trace_time_terms
from acjax.precision import float64_on_host

# (starts, ends) -> for each interval, a bound on the part of the schedule that a polynomial does not resolve
type _ResidualBound = Callable[[np.ndarray, np.ndarray], np.ndarray]
type _Features = tuple[np.ndarray, np.ndarray, bool]  # edges, gaps and a flag
type _Range = tuple[float, float]

_MAX_INTERVALS, _MIN_TIMED_CODE_INTERVALS = 500_000, 128
_MARGIN_ULPS = 16  # compiled code may round differently from NumPy, which moves a jump
_NEGLIGIBLE_INTEGRAL, _MAX_ROUNDING_INTEGRAL = 1e-18, 1e-6
_RANGE_TOLERANCE = 1e-12
_FIT_TOLERANCE = 1e-6  # above the rounding of a schedule in float32
_UNIFORM_SAMPLE_COUNT, _GEOMETRIC_SAMPLE_COUNT = 2**14, 2**11
_FIT_FRACTIONS = np.linspace(0, 1, 17)
_FIT_BASIS = chebyshev.chebvander(2 * _FIT_FRACTIONS - 1, 8)
_FIT_MATRIX = np.linalg.pinv(_FIT_BASIS)


class Breakpoints(NamedTuple):
    """Intervals from 0 to the horizon. A solver must end a step at each edge."""

    edges: Float[np.ndarray, " edge"]
    is_jump: Bool[np.ndarray, " edge"]  # whether a schedule or its slope may jump at the edge
    time_ranges: Float[np.ndarray, "interval 2"]  # (low, high); clip t to these to stay on one side of each jump
    sampled_indices: tuple[int, ...] = ()  # the indices of the schedules whose jaxprs could not be analysed in full

    def get_interior_times(self, fractions: np.ndarray) -> Float[np.ndarray, "interval fraction"]:
        """Return the times at `fractions` of each time range."""
        return self.time_ranges[:, :1] + np.diff(self.time_ranges) * fractions


def find_breakpoints(problem: Problem, horizon: float) -> Breakpoints:
    """Locate the features of the user's schedules, and check their ranges. A named schedule has no features."""
    functions = {i: schedule for i, schedule in enumerate(problem.schedules) if isinstance(schedule, CallableSchedule)}
    has_timed_code = bool(problem.spec.code_hash and problem.spec.timed_input_names)  # user code reads timed inputs
    if not (functions or has_timed_code) or not horizon:
        return Breakpoints(np.array([0.0, horizon]), np.zeros(2, bool), np.array([[0.0, horizon]]))
    features, sampled_indices = [], []
    for index, schedule in functions.items():
        low, high = problem.schedule_ranges[index].tolist()
        value_range = low, high if index >= len(problem.spec.tables) else np.inf  # a rate's upper bound is for rate / N
        try:
            new_edges, new_gaps, is_sampled = _analyze_schedule(schedule, horizon, value_range)
        except SolveError as error:
            raise SolveError(f"{get_schedule_name(problem, index)} {error}") from None
        features.append((new_edges, new_gaps))
        sampled_indices += [index] * is_sampled
    if has_timed_code:
        features.append(_analyze_timed_code(problem, horizon))
    edges, gaps = map(np.concatenate, zip(*features, strict=True))
    breakpoints = _build_breakpoints(edges, _merge_gaps(gaps), horizon)
    _check_ranges(problem, breakpoints)
    return breakpoints._replace(sampled_indices=tuple(sampled_indices))


def _analyze_timed_code(problem: Problem, horizon: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges and the gaps that a user's behaviours and updates derive from the timed inputs."""
    # A condition on both t and the parameters cannot be located beforehand, so the step size is limited too.
    uniform = np.linspace(0, horizon, _MIN_TIMED_CODE_INTERVALS + 1)
    if any(isinstance(s, CallableSchedule) and not s.code_hash for s in problem.schedules[len(problem.spec.tables) :]):
        return uniform, np.zeros((0, 2))
    try:
        with float64_on_host():
            jaxpr = trace_time_terms(problem)
            edges, gaps, _ = _analyze_jaxpr(jaxpr, horizon, (-np.inf, np.inf), _NEGLIGIBLE_INTEGRAL)
    except SolveError as error:
        names = ", ".join(problem.spec.timed_input_names)
        raise SolveError(f"A function of the timed inputs {names} {error}") from None
    return np.append(edges, uniform), gaps


def _analyze_schedule(schedule: CallableSchedule, horizon: float, value_range: _Range) -> _Features:
    """Return the edges, the [gap, (start, end)] that contain the jumps, and whether sampling was necessary."""
    times = make_sample_times(horizon)
    integral = np.trapezoid(np.abs(_evaluate_finite(schedule, times)).clip(0, 1e6), times)
    tolerance = _NEGLIGIBLE_INTEGRAL * min(integral, 1.0)
    edges, gaps, is_rigorous = np.array([0.0, horizon]), np.zeros((0, 2)), False
    if schedule.code_hash:  # JAX can trace it
        edges, gaps, is_rigorous = _analyze_traced_schedule(schedule, horizon, value_range, tolerance)
    if not is_rigorous:
        times = _choose_sample_times(schedule, edges)
        bound_residual = functools.partial(_fit_samples, schedule, times, _evaluate_finite(schedule, times))
        edges, gaps = _refine_intervals(bound_residual, edges, gaps, tolerance)
    _check_resolution(schedule, gaps)
    return edges, _merge_gaps(gaps), not is_rigorous


@functools.lru_cache(32)
def _analyze_traced_schedule(
    schedule: CallableSchedule, horizon: float, value_range: _Range, tolerance: float
) -> _Features:
    with float64_on_host():
        return _analyze_jaxpr(jax.make_jaxpr(lambda t: schedule(t))(np.float64(0)), horizon, value_range, tolerance)


def _analyze_jaxpr(jaxpr: ClosedJaxpr, horizon: float, value_range: _Range, tolerance: float) -> _Features:
    """Return the edges, the gaps, and whether every primitive had a rule."""
    evaluator = EnclosureEvaluator(jaxpr)

    def bound_residual(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        _, low, high, unresolved = evaluator.enclose(starts, ends)
        for limit in (value_range[0] - _RANGE_TOLERANCE, value_range[1] + _RANGE_TOLERANCE):
            unresolved = unresolved | (low < limit) & (high > limit)  # so that an excursion is a separate interval
        return np.where(unresolved, np.nan_to_num(high - low, nan=np.inf), 0).reshape(-1, len(starts)).max(0)

    edges, gaps = _refine_intervals(bound_residual, np.array([0.0, horizon]), np.zeros((0, 2)), tolerance)
    return edges, gaps, evaluator.is_rigorous


def _evaluate_finite(schedule: CallableSchedule, times: np.ndarray) -> np.ndarray:
    """Return the values. One that is not finite becomes a huge number, so that an interval of them is located."""
    values = evaluate_schedules((schedule,), times.ravel()).reshape(times.shape)
    return np.nan_to_num(values, nan=-1e200, posinf=1e200, neginf=-1e200)


def _refine_intervals(
    bound_residual: _ResidualBound, edges: np.ndarray, gaps: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Add edges and gaps until every interval outside the gaps is resolved.

    Bisection leaves 50 intervals around each jump, so the first pass keeps only the innermost.
    """
    for keep_all in (False, True):
        edges = np.union1d(edges, gaps)
        is_outside = ~np.isin(edges[:-1], gaps[:, 0])
        starts, ends = edges[:-1][is_outside], edges[1:][is_outside]
        with np.errstate(all="ignore"):
            new_edges, new_gaps = _bisect(bound_residual, starts, ends, tolerance, keep_all)
        edges, gaps = np.union1d(edges, new_edges), np.concatenate([gaps, new_gaps])
    return edges, gaps[np.argsort(gaps[:, 0])]


def _bisect(
    bound_residual: _ResidualBound, starts: np.ndarray, ends: np.ndarray, tolerance: float, keep_all: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends of the unresolved intervals (all, or the innermost), and those too short to bisect.

    An interval is resolved when the integral of its residual is at most `tolerance`.
    """
    edges, gaps, parents, count = [np.zeros(0)], [np.zeros((0, 2))], np.zeros((0, 3)), 0
    while len(starts):
        unresolved = bound_residual(starts, ends) * (ends - starts) > tolerance
        edges.append(parents[keep_all | ~unresolved.reshape(-1, 2).any(1)].ravel() if len(parents) else edges[0])
        starts, ends = starts[unresolved], ends[unresolved]
        # Geometric means reach any time in a horizon of 1e300 within 70 levels.
        base = np.where(starts > 0, starts, np.minimum(ends / 4, ends**3).clip(max=1))
        middles = np.where(ends > 4 * starts, np.sqrt(base) * np.sqrt(ends), starts + (ends - starts) / 2)
        divisible = (starts < middles) & (middles < ends)
        gaps.append(np.column_stack([starts, ends])[~divisible])
        parents = np.column_stack([starts, middles, ends])[divisible]
        starts, ends = parents[:, :2].ravel(), parents[:, 1:].ravel()
        count += len(gaps[-1]) + len(edges[-1]) // 3
        if count + len(parents) > _MAX_INTERVALS:
            raise SolveError(
                f"has more than {_MAX_INTERVALS:,} jumps or oscillations, too many for the limit ODE to follow. Use "
                "a shorter horizon or a smoother schedule."
            )
    return np.concatenate(edges), np.concatenate(gaps)


def _choose_sample_times(schedule: CallableSchedule, edges: np.ndarray) -> np.ndarray:
    horizon, hints = edges[-1], np.zeros(0)
    times = [edges, np.linspace(0, horizon, _UNIFORM_SAMPLE_COUNT + 1)]
    times.append(np.geomspace(1e-12 * min(horizon, 1), horizon, _GEOMETRIC_SAMPLE_COUNT, endpoint=False))
    if not schedule.code_hash:
        with float64_on_host(), np.errstate(all="ignore"):
            hints = find_branch_points(schedule.function, np.append(make_sample_times(horizon), horizon))
        hints = np.union1d(hints, list(find_constants(schedule.function)))
    offsets = 2.0 ** -np.arange(4, 52, 4)
    times.append(np.outer(hints[(hints > 0) & (hints <= horizon)], 1 + np.r_[-offsets, 0, offsets]).ravel())
    return np.unique(np.concatenate(times).clip(0, horizon))


def _fit_polynomials(
    schedule: CallableSchedule, starts: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each interval's Chebyshev coefficients, its largest residual, and the residual that counts as 0."""
    times = starts[:, None] + (ends - starts)[:, None] * _FIT_FRACTIONS
    times[:, -1] = ends
    values = _evaluate_finite(schedule, times)
    coefficients = values @ _FIT_MATRIX.T
    # The rounding of t changes a steep schedule by its slope times the spacing. The median ignores a jump.
    noise = np.median(np.abs(np.diff(values)), 1) * (np.spacing(ends) / (ends - starts)) * 4 * len(_FIT_FRACTIONS)
    tolerances = _FIT_TOLERANCE * np.abs(values).max(1) + noise
    return coefficients, np.abs(coefficients @ _FIT_BASIS.T - values).max(1), tolerances


def _compare_polynomials(
    coefficients: np.ndarray, starts: np.ndarray, ends: np.ndarray, times: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each time's interval and the residual of its value, which is 0 outside the intervals."""
    index = np.maximum(np.searchsorted(starts, times, side="right") - 1, 0)
    fractions = (times - starts[index]) / (ends - starts)[index]
    residuals = np.abs(chebyshev.chebval(2 * fractions - 1, coefficients[index].T, tensor=False) - values)
    return index, np.where((times > starts[index]) & (times < ends[index]), residuals, 0)


def _fit_samples(
    schedule: CallableSchedule, times: np.ndarray, values: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    coefficients, residuals, tolerances = _fit_polynomials(schedule, starts, ends)
    np.maximum.at(residuals, *_compare_polynomials(coefficients, starts, ends, times, values))
    return np.where(residuals > tolerances, residuals, 0)


def _count_trailing_zeros(times: np.ndarray) -> np.ndarray:
    bits = times.view(np.int64)
    return np.bitwise_count((bits & -bits) - 1 & np.iinfo(np.int64).max)


def _check_resolution(schedule: CallableSchedule, gaps: np.ndarray) -> None:
    """Raise if a pulse is so narrow that the rounding of t decides its integral."""
    if len(gaps) < 2:
        return
    with np.errstate(all="ignore"):
        ulps = np.diff(gaps)[:, 0]
        integrals = np.diff(evaluate_schedules((schedule,), gaps.ravel()).reshape(-1, 2))[:, 0] * ulps
    significant = np.abs(integrals) > _MAX_ROUNDING_INTEGRAL
    gaps, ulps, signs = gaps[significant], ulps[significant], np.sign(integrals[significant])
    is_exact = _count_trailing_zeros(gaps).max(1) >= 6  # the threshold is a short binary number, so was not rounded
    min_ulps = np.where(is_exact[1:] & is_exact[:-1], 4 * _MARGIN_ULPS, 1 / _MAX_ROUNDING_INTEGRAL)
    narrow = (signs[1:] != signs[:-1]) & (np.diff(gaps[:, 0]) < min_ulps * ulps[1:])
    if narrow.any():
        raise SolveError(
            f"has a window at t = {gaps[narrow.argmax(), 0]:.15g} that is too narrow for float64, whose spacing there "
            f"is {ulps[narrow.argmax()]:.3g}. Widen the window or move it to an earlier time."
        )


def _merge_gaps(gaps: np.ndarray) -> np.ndarray:
    """Merge the gaps whose margins overlap."""
    if not len(gaps):
        return gaps
    gaps = gaps[np.argsort(gaps[:, 0])]
    ends = np.maximum.accumulate(gaps[:, 1])
    separate = gaps[1:, 0] - ends[:-1] > 2 * _MARGIN_ULPS * np.spacing(gaps[1:, 0])
    return np.column_stack([gaps[np.r_[True, separate], 0], ends[np.r_[separate, True]]])


def _build_breakpoints(edges: np.ndarray, gaps: np.ndarray, horizon: float) -> Breakpoints:
    # Of a gap's ends and midpoint, the shortest binary number is the most likely to be the user's threshold.
    candidates = np.column_stack([gaps, gaps.mean(1)])
    jumps = candidates[np.arange(len(gaps)), _count_trailing_zeros(candidates).argmax(1)]
    margins = gaps + _MARGIN_ULPS * np.spacing(gaps) * [-1, 1]
    smooth = edges[np.searchsorted(margins.ravel(), edges) % 2 == 0]
    edges = np.union1d(np.append(smooth, [0.0, horizon]), jumps)
    # The time range of each interval lies between the margins of the previous jump and the next.
    previous = np.searchsorted(jumps, edges[:-1], side="right")
    low = np.maximum(edges[:-1], np.append(0.0, margins[:, 1])[previous])
    high = np.minimum(edges[1:], np.append(margins[:, 0], horizon)[previous])
    time_ranges = np.column_stack([low, np.maximum(low, high)]).clip(0, horizon)
    return Breakpoints(edges, np.isin(edges, jumps), time_ranges)


def _check_ranges(problem: Problem, breakpoints: Breakpoints) -> None:
    times = breakpoints.get_interior_times(_FIT_FRACTIONS[1:-1:2]).ravel()
    values, (low, high) = evaluate_schedules(problem.schedules, times), problem.schedule_ranges.T
    # At the ends of its range a schedule may be off by rounding. Any other value fails in `compute_step_sizes`.
    is_rounding = (np.abs(values - np.clip(values, low, high)) <= 2 * _RANGE_TOLERANCE) & np.isfinite(values)
    if not is_rounding.all():
        compute_step_sizes(problem, times[~is_rounding.all(1)])


def find_missed_step(schedule: CallableSchedule, time_ranges: np.ndarray, n: float, is_sampled: bool) -> float | None:
    """Return a time k / n at which `schedule` differs from the polynomial fit on its time range, if any.

    The fit is what a solver step over that range integrates, and the value is what step k of a chain uses.
    """
    step_count, times_per_call = int(n * time_ranges[-1, 1]), 2**16
    # An analysed jaxpr has no unknown feature, so a subset of the steps serves as a consistency check.
    stride = 1 if is_sampled else step_count // 2**18 + 1
    with np.errstate(all="ignore"):
        starts, ends = time_ranges.T
        coefficients, fit_residuals, tolerances = _fit_polynomials(schedule, starts, ends)
        for first in range(0, step_count, times_per_call * stride):
            times = np.arange(first, min(first + times_per_call * stride, step_count), stride) / n
            values = _evaluate_finite(schedule, times)
            index, residuals = _compare_polynomials(coefficients, starts, ends, times, values)
            residuals[residuals <= 100 * (tolerances + fit_residuals)[index]] = 0
            if residuals.sum() * stride / n > 1e-9:
                return float(times[residuals.argmax()])
    return None
