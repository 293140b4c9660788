"""Checks that the drift is differentiable along the path, in the directions in which the chains fluctuate.

They are numerical, so they ignore what has no effect on the Gaussian limit: a maximum that cancels, a tie
between entries without noise, a tie that the path crosses, and a jump in time.
"""

import functools
from typing import cast

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jaxtyping import Float, PyTree
from scipy import linalg

from acjax.algorithms.interface import Step
from acjax.exact.regularizers import Regularizer
from acjax.ir.interpreter import interpret_jaxpr
from acjax.ir.memory import make_reader
from acjax.ir.problem import Problem
from acjax.ir.spec import AlgorithmSpec
from acjax.ir.step_sizes import evaluate_schedules
from acjax.ir.updates import EXAMPLE_TRANSITION, IndexedUpdate, compute_updates
from acjax.limit.covariance import Interval, linearize
from acjax.limit.jacobian import compute_mean_change
from acjax.limit.ode import OdeSolution
from acjax.precision import float64_on_host

_NON_SMOOTH_PRIMITIVES = {"abs", "argmax", "argmin", "clamp", "max", "min", "reduce_max", "reduce_min", "sort"}
_NON_SMOOTH_PRIMITIVES |= {"ceil", "floor", "rem", "round", "sign", "eq", "ne", "ge", "gt", "le", "lt"}
_SCALES = np.array([1e-7, 1e-5, 1e-3])  # of the perturbations, in standard deviations of U
_DIRECTION_COUNT = 2
_POINTS_PER_CALL = 1 + 2 * len(_SCALES) * _DIRECTION_COUNT
_MAX_SEARCH_DEPTH = 13
_MIN_JUMP = 1e-6  # relative to an entry's drift and noise
# The largest effects on U that are accepted, in standard deviations of each entry. An even term, such as
# the bias of a tied maximum, is uncorrelated with U, so it changes c and the covariance by its square.
_MAX_EVEN_EFFECT, _MAX_ODD_EFFECT, _MAX_DERIVATIVE_EFFECT, _MAX_NOISE_EFFECT = 0.1, 0.03, 0.003, 0.01
# An entry with little noise is measured against a fraction of its table's largest standard deviation; for a bias,
# capped at a multiple of the entry's. Otherwise symmetric actions far from any reward, which do not affect c,
# would be rejected.
_MIN_RESOLUTION, _MAX_RESOLUTION_RATIO = 0.25, 10


class DerivativeMismatchError(ValueError):
    """Automatic differentiation disagrees with the drift's differences, as it does behind `stop_gradient`."""


def runs_user_code(problem: Problem) -> bool:
    """Return whether the algorithm or its regulariser is user-defined."""
    regularizers = (value for value in problem.inputs.values() if isinstance(value, Regularizer))
    return bool(problem.spec.code_hash) or any(regularizer.is_user_defined for regularizer in regularizers)


def is_known_smooth(problem: Problem) -> bool:
    """Return whether the algorithm is built in, so that its behaviours are smooth, and has smooth updates."""
    return not runs_user_code(problem) and _has_smooth_updates(problem.spec)


@functools.lru_cache(256)
def _has_smooth_updates(spec: AlgorithmSpec) -> bool:
    """Return whether no update applies one of `_NON_SMOOTH_PRIMITIVES` to a float."""
    values = {variable.name: np.zeros(variable.shape) for variable in spec.variables}
    values |= spec.input_tree.unflatten(np.zeros(variable.shape) for variable in spec.get_variables("input"))
    primitives = set()

    def compute_all_updates(values: dict[str, PyTree], step: Step) -> list[list[IndexedUpdate]]:
        return [compute_updates(spec, stream, make_reader(spec, values), step) for stream in spec.streams]

    def record_primitive(eqn: JaxprEqn, operands: list[None]) -> list[None]:
        if any(cast(ShapedArray, atom.aval).dtype.kind == "f" for atom in eqn.invars):
            primitives.add(eqn.primitive.name)
        return [None] * len(eqn.outvars)

    with float64_on_host():
        jaxpr = jax.make_jaxpr(compute_all_updates)(values, EXAMPLE_TRANSITION)
    interpret_jaxpr(jaxpr, [None] * len(jaxpr.in_avals), record_primitive)
    return primitives.isdisjoint(_NON_SMOOTH_PRIMITIVES)


def validate_continuity(problem: Problem, t: float, y: np.ndarray, noise: np.ndarray) -> None:
    """Raise ValueError if the drift jumps at `y` in a direction of the covariance `noise`."""
    if runs_user_code(problem):
        probe = _DriftProbe(problem, t, noise, noise, np.random.default_rng(0))
        probe.validate_continuity(t, y)


class SmoothnessValidator:
    """Receives the intervals in order, and estimates the effect on U of the terms that the linearisation omits."""

    def __init__(self, solution: OdeSolution, uses_differences: bool) -> None:
        self._solution, self._uses_differences = solution, uses_differences
        self._rng = np.random.default_rng(0)
        self._effects = np.zeros((solution.problem.spec.parameter_count, 4))  # even, |even|, |odd| and noise residuals
        self._has_noise = False

    def validate_interval(self, interval: Interval) -> None:
        """Raise ValueError if the Gaussian limit does not hold up to `interval.end`."""
        problem, start, end = self._solution.problem, interval.start, interval.end
        t, width = (start + end) / 2, end - start
        y_start, y = self._solution(np.array([start, t]))
        probe = _DriftProbe(problem, t, interval.covariance, interval.noise, self._rng)
        drift, differences, steps = probe.compute_differences(t, y)
        self._has_noise |= np.diag(interval.noise).max() > 1e-13 * (drift**2).max()  # less is rounding
        if not (self._has_noise and probe.deviations.any()):
            return
        probe.validate_continuity(start + 1e-9 * width, y_start)
        if (jump_time := probe.locate_jump(self._solution, start, end)) is not None:
            probe.validate_continuity(jump_time, self._solution(np.array([jump_time]))[0])

        # A kink leaves the same residual at every scale. Curvature vanishes at the smallest, rounding at the largest.
        forward, backward = differences.swapaxes(0, 1) / steps[:, None, None]
        even, odd = (forward + backward) / 2, (forward - backward) / 2 - probe.directions @ interval.jacobian.T
        even, odd = _select_smallest(even), _select_smallest(odd)
        noise = np.zeros_like(y)
        if runs_user_code(problem):
            perturbed = y + steps[0] * probe.directions[0]
            with float64_on_host():
                perturbed_noise = np.asarray(linearize(problem, t, perturbed, self._uses_differences))[1]
            noise = np.nan_to_num(np.abs(np.diag(perturbed_noise - interval.noise)) / (2 * probe.resolutions))
        residuals = np.column_stack([even.mean(0), np.abs(even).mean(0), np.abs(odd).mean(0), noise])
        self._propagate_effects(width * interval.jacobian, width * residuals, probe.resolutions.max())
        resolutions = np.column_stack([probe.bias_resolutions] * 2 + [probe.resolutions] * 2)
        self._validate_effects(np.abs(self._effects) / resolutions, residuals, end)

    def _propagate_effects(self, jacobian: np.ndarray, residuals: np.ndarray, unit: float) -> None:
        """Solve effects' = jacobian effects + residuals over unit time."""
        size, count = residuals.shape
        flow = linalg.expm(np.block([[jacobian, residuals / unit], [np.zeros((count, size + count))]]))[:size]
        self._effects = flow[:, :size] @ self._effects + unit * flow[:, size:]

    def _validate_effects(self, effects: np.ndarray, residuals: np.ndarray, t: float) -> None:
        spec = self._solution.problem.spec
        if effects[:, 3].max() > _MAX_NOISE_EFFECT:
            raise _make_jump_error(f"The noise of {_format_entry(spec, effects[:, 3].argmax())}", t)
        is_nonlinear = effects[:, :2].max() > _MAX_EVEN_EFFECT
        is_inaccurate = effects[:, 2].max() > _MAX_ODD_EFFECT
        # A tie leaves an odd residual of the size of its even one. Any excess comes from a wrong derivative.
        has_wrong_derivative = (effects[:, 2] - 2 * effects[:, 1]).max() > _MAX_DERIVATIVE_EFFECT
        if (is_inaccurate or has_wrong_derivative) and not (is_nonlinear or self._uses_differences):
            raise DerivativeMismatchError
        if is_nonlinear or is_inaccurate:
            entry = _format_entry(spec, (effects[:, 1:3] * residuals[:, 1:3]).max(1).argmax())
            raise ValueError(
                f"The drift of {entry} is not differentiable along the ODE's path, up to t = {t:.4g}: a maximum stays "
                "tied between entries with noise, as between symmetric actions, or the path stays on another kink "
                "(abs, clip). The error is then not Gaussian, so it cannot be predicted. Use sweep."
            )


class _DriftProbe:
    """The drift with the rates of time `t`, perturbed in random directions that have the given covariance."""

    def __init__(
        self, problem: Problem, t: float, covariance: np.ndarray, noise: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._problem = problem
        self._rates = problem.expand_per_table(evaluate_schedules(problem.schedules, np.array([t]))[0])
        self._noise_amplitudes = np.sqrt(np.abs(np.diag(noise)))
        deviations = np.sqrt(np.abs(np.diag(covariance)))
        self.deviations = np.where(deviations > 1e-6 * deviations.max(), deviations, 0)  # less may be rounding
        table_maxima = problem.expand_per_table(np.array([deviations[item.span].max() for item in problem.spec.tables]))
        floor = 1e-3 * deviations.max()
        self.resolutions: np.ndarray = np.maximum(deviations, _MIN_RESOLUTION * table_maxima).clip(min=floor)
        self.bias_resolutions: np.ndarray = (_MAX_RESOLUTION_RATIO * deviations).clip(floor, self.resolutions)
        inverse = 1 / np.where(self.deviations > 0, deviations, np.inf)
        variances, axes = np.linalg.eigh(inverse[:, None] * covariance * inverse)
        root = axes * np.sqrt(np.where(variances > 1e-9, variances, 0)) @ axes.T
        self.directions = rng.standard_normal((_DIRECTION_COUNT, len(root))) @ root * self.deviations

    def compute_drifts(self, times: np.ndarray, points: np.ndarray) -> Float[np.ndarray, "point parameter"]:
        """Return the drift at each of `points`."""
        with float64_on_host():
            return self._rates * np.asarray(_compute_mean_changes(self._problem, times, points))

    def compute_differences(self, t: float, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return F(y), F(y +- step direction) - F(y) as [scale, sign, direction, parameter], and the steps."""
        is_noisy = self.deviations > 1e-3 * self.deviations.max()
        steps = _SCALES * (1e-4 * np.abs(y[is_noisy]) / self.deviations[is_noisy]).max(initial=1)  # above y's rounding
        offsets = np.multiply.outer(np.outer(steps, [1, -1]), self.directions)
        drifts = self.compute_drifts(np.full(_POINTS_PER_CALL, t), np.vstack([y, y + offsets.reshape(-1, len(y))]))
        return drifts[0], (drifts[1:] - drifts[0]).reshape(offsets.shape), steps

    def validate_continuity(self, t: float, y: np.ndarray) -> None:
        """Raise ValueError if the drift's change does not shrink with the perturbation."""
        drift, differences, _ = self.compute_differences(t, y)
        small, medium, _ = np.abs(differences).max((1, 2))
        jumps = np.nan_to_num(small - 0.05 * medium) / self._compute_min_jumps(drift, y)
        if jumps.max() > 1:
            raise _make_jump_error(f"The drift of {_format_entry(self._problem.spec, jumps.argmax())}", t)

    def locate_jump(self, solution: OdeSolution, start: float, end: float) -> float | None:
        """Return the time of a jump in the drift along the path, by subdividing the most irregular subinterval."""
        for _ in range(_MAX_SEARCH_DEPTH):
            times = np.linspace(start, end, _POINTS_PER_CALL)
            path = solution(times)
            drifts = np.nan_to_num(self.compute_drifts(times, path))
            increments = np.diff(drifts, axis=0)
            # A linear trend of the increments is curvature. Medians fit it without following the jump.
            increments -= np.outer(np.arange(len(increments)), np.median(np.diff(increments, axis=0), axis=0))
            outliers = np.abs(increments - np.median(increments, axis=0)) / self._compute_min_jumps(drifts[0], path[0])
            if outliers.max() <= 1:
                return None
            start, end = times[outliers.max(1).argmax() + np.arange(2)]
        return start

    def _compute_min_jumps(self, drift: np.ndarray, y: np.ndarray) -> Float[np.ndarray, " parameter"]:
        """Return the smallest jump that cannot be rounding, even in a function that computes in float32."""
        magnitudes = np.abs(drift) + self._noise_amplitudes + self._rates * np.abs(y)
        return _MIN_JUMP * (magnitudes + 1e-3 * self._noise_amplitudes.max()) + 1e-290


@jax.jit
def _compute_mean_changes(problem: Problem, times: Array, points: Array) -> Array:
    return lax.map(lambda point: compute_mean_change(problem, *point), (times, points))


def _select_smallest(residuals: np.ndarray) -> np.ndarray:
    """Return the entries of least magnitude along axis 0. NaN, from outside a function's domain, is skipped."""
    index = np.nan_to_num(np.abs(residuals), nan=np.inf).argmin(0)
    return np.nan_to_num(np.take_along_axis(residuals, index[None], 0)[0])


def _format_entry(spec: AlgorithmSpec, index: np.integer) -> str:
    table = next(table for table in spec.tables if index < table.span.stop)
    return f"{table.name}[{', '.join(map(str, np.unravel_index(index - table.offset, table.shape)))}]"


def _make_jump_error(subject: str, t: float) -> ValueError:
    return ValueError(
        f"{subject} is discontinuous in the tables at t = {round(t, 9):.4g}: a behaviour or an update jumps there, as "
        "argmax, sign, comparisons and rounding do. The Gaussian limit does not apply. Use a continuous function, "
        "such as softmax or tanh, or use sweep."
    )
