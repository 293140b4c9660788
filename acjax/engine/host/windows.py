"""Splitting a run into windows so short that the ODE is a straight line within each.

The line may deviate by only a small fraction of a chain's sup error, which is not known beforehand. So the windows
are sized from an estimate, `WindowPlan.find_accurate_chains` checks each finished chain against the bound that they
achieved, and a chain that fails runs again at the next level. Nothing here depends on other chains or other N.
"""

import math
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from acjax.engine.chain.distance import SCALED_L2
from acjax.engine.chain.recorders import ErrorRecord
from acjax.ir.spec import AlgorithmSpec
from acjax.limit.ode import OdeSolution, SolverSteps

NORM_ORDERS = {"l2": 2, "l1": 1, "max": np.inf}
_MAX_RELATIVE_ERROR, _PLANNED_RELATIVE_ERROR = 1e-3, 1.5e-4
_REFINEMENT_FACTOR, _MAX_LEVEL = 256.0, 3
_SQUARE_RANGE = 1e-100, 1e100  # of magnitudes; errors 1e50 times smaller or larger can still be squared
_EDGES_PER_YIELD = 4096


def count_steps(n: float, t: float) -> int:
    """Return floor(n t), where a product that rounding left just below an integer counts as that integer.

    Example:
        >>> count_steps(1e7, 2.01), int(1e7 * 2.01)
        (20100000, 20099999)
    """
    return math.floor(n * t * (1 + 1e-15))


def get_ode_tolerance(n: float, level: int) -> float:
    """Return the relative tolerance of the ODE solve for a level of refinement."""
    return 1e-13 if level else 1e-8 if n <= 1e5 else 1e-11


def can_square(magnitudes: np.ndarray) -> bool:
    """Return whether values of about these `magnitudes` can be squared without underflow or overflow."""
    return bool(((magnitudes == 0) | ((magnitudes > _SQUARE_RANGE[0]) & (magnitudes < _SQUARE_RANGE[1]))).all())


def compute_table_norms(
    spec: AlgorithmSpec, values: Float[np.ndarray, "*batch parameter"], norm: str
) -> Float[np.ndarray, "*batch table"]:
    """Return the norm of each table's part of `values`."""
    order = 2 if norm == SCALED_L2 else NORM_ORDERS[norm]
    return np.stack([_compute_norm(values[..., table.span], order) for table in spec.tables], axis=-1)


def _compute_norm(values: np.ndarray, order: float) -> np.ndarray:
    with np.errstate(over="ignore"):
        norms = np.linalg.norm(values, order, axis=-1)
    if order != 2 or _SQUARE_RANGE[0] < norms.max(initial=0) < _SQUARE_RANGE[1] or not values.any():
        return norms
    return np.hypot.reduce(np.abs(values), axis=-1)


class Windows(Protocol):
    """The windows of one batch."""

    def iterate_edges(self) -> Iterator[Int[np.ndarray, " edge"]]:
        """Yield non-decreasing step numbers at which a window must end, several at a time."""

    def compute_lines(self, edges: Int[np.ndarray, " edge"]) -> Float[np.ndarray, "window line"]:
        """Return the line of each window between `edges`."""


def compute_chords(
    spec: AlgorithmSpec, norm: str, evaluate: Callable[[np.ndarray], np.ndarray], edges: Int[np.ndarray, " edge"]
) -> Float[np.ndarray, "window line"]:
    """Return the lines of a curve that `evaluate` gives at any steps. Each is exact at its first and last step."""
    anchors, ends = evaluate(edges[:-1] + 1), evaluate(edges[1:])
    slopes = (ends - anchors) / np.maximum(np.diff(edges) - 1, 1)[:, None]
    speeds = compute_table_norms(spec, slopes, norm)
    if norm == "l2":
        return np.hstack([anchors, slopes, speeds**2])
    jumps: np.ndarray = compute_table_norms(spec, anchors[1:] - ends[:-1], norm)
    speeds[1:] = speeds[1:].clip(min=jumps)
    return np.hstack([anchors, slopes, speeds])


class CurvatureBounds:
    """For each solver step and table: the ODE's curvature, and the standard deviation of the noise so far."""

    def __init__(self, solution: OdeSolution, norm: str) -> None:
        self.solution, self._norm = solution, norm
        norms = np.concatenate(
            [self._compute_norms(solver_steps) for solver_steps in solution.iterate_solver_steps()], axis=1
        )
        self.l2_curvature, self.curvature, l2_speed, l1_speed = norms
        # A table that moves one entry at a time with mean F has noise of variance at least |F|_1^2 - |F|_2^2.
        scale = np.ldexp(1.0, np.frexp(l1_speed.max(0))[1])  # a power of 2 that keeps the squares in range
        variance_rate = np.maximum((l1_speed / scale) ** 2 - (l2_speed / scale) ** 2, 0) + 0.1 * (l2_speed / scale) ** 2
        self.deviation = scale * np.sqrt(np.cumsum(np.diff(solution.edges)[:, None] * variance_rate, axis=0))

    def _compute_norms(self, solver_steps: SolverSteps) -> np.ndarray:
        acceleration, velocity = (
            np.abs(solver_steps.compute_derivative(2, [0, 0.5, 1])).max(1),
            solver_steps.compute_derivative(1, [0.5])[:, 0],
        )
        pairs = (acceleration, "l2"), (acceleration, self._norm), (velocity, "l2"), (velocity, "l1")
        return np.array([compute_table_norms(self.solution.problem.spec, *pair) for pair in pairs])


class WindowPlan:
    """The `Windows` of one N at one level of refinement, for chains that are recorded at `record_steps`."""

    def __init__(self, bounds: CurvatureBounds, norm: str, n: float, record_steps: list[int], level: int) -> None:
        self._solution, self._spec = bounds.solution, bounds.solution.problem.spec
        self._norm, self._n, self._level = norm, n, level
        self._solver_edges = edges = bounds.solution.edges * n
        # A solver step affects only the sups that are recorded from its start on, and the first is the smallest.
        next_record = np.array(record_steps)[np.searchsorted(record_steps[:-1], edges[:-1], side="right")]
        last_solver_step = np.searchsorted(edges[1:], next_record, side="right") - 1
        deviation = bounds.deviation[np.maximum(np.arange(len(next_record)), last_solver_step)]
        allowed_error = _PLANNED_RELATIVE_ERROR * deviation / math.sqrt(n) / _REFINEMENT_FACTOR**level
        # A chord of duration h deviates by curvature h^2 / 8.
        squared_durations = np.full_like(allowed_error, np.inf)
        np.divide(8 * allowed_error, bounds.l2_curvature, squared_durations, where=bounds.l2_curvature > 0)
        max_spans = np.minimum(n * np.sqrt(squared_durations.min(1)), np.diff(edges))
        spans = np.floor(max_spans.clip(1, 1 if level == _MAX_LEVEL else None))  # from the first step to the last
        self._lengths = spans + 1
        self._line_error = (bounds.curvature * np.where(spans > 1, spans / n, 0)[:, None] ** 2 / 8).max(0)

    def iterate_edges(self) -> Iterator[np.ndarray]:
        edges = self._solver_edges  # no window spans two solver steps
        for first, last, length in np.column_stack([edges[:-1], edges[1:], self._lengths]).astype(np.int64):
            for start in range(first, last, length * _EDGES_PER_YIELD):
                yield np.arange(start, min(start + length * _EDGES_PER_YIELD, last), length)
        yield np.array([last])

    def compute_lines(self, edges: np.ndarray) -> np.ndarray:
        return compute_chords(self._spec, self._norm, lambda steps: self._solution(steps / self._n), edges)

    def find_accurate_chains(self, record: ErrorRecord) -> Bool[np.ndarray, " chain"]:
        """Return which chains have sups large enough for these windows and this ODE solve."""
        solution, magnitudes = (
            self._solution,
            compute_table_norms(self._spec, self._solution.max_magnitudes, self._norm),
        )
        allowed_error = _MAX_RELATIVE_ERROR * record.table_sups[:, -1] + 1e-15 * magnitudes
        is_accurate = (self._line_error <= allowed_error).all(1)
        if self._level:  # the ODE is already at its finest tolerance
            return is_accurate
        absolute_error = compute_table_norms(self._spec, solution.atol * (solution.max_magnitudes > 0), self._norm)
        total_error = (self._line_error + (absolute_error + solution.rtol * magnitudes)).sum()
        return is_accurate & (total_error <= _MAX_RELATIVE_ERROR * record.sup[:, -1])
