"""The time grid of a prediction.

The ODE's steps resolve only the drift, which can vanish while B and Sigma change quickly. Evaluating
those is expensive, so intervals are bisected until cheap indicators of them are resolved.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from acjax.ir.problem import Problem
from acjax.ir.step_sizes import evaluate_schedules
from acjax.limit.errors import SolveError
from acjax.limit.ode import OdeSolution
from acjax.limit.transitions import enumerate_transitions, enumerate_updates
from acjax.precision import float64_on_host

GAUSS_NODES = (np.polynomial.legendre.leggauss(3)[0] + 1) / 2
NODES_TO_COEFFICIENTS = np.linalg.inv(np.vander(GAUSS_NODES, increasing=True))
_GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(3)[1] / 2
_SAMPLE_NODES = np.append(GAUSS_NODES, [1e-9, 1 - 1e-9])  # a schedule may jump exactly at an edge
_MIN_INTERVALS, _MAX_ADDED_INTERVALS, _MAX_DEPTH = 32, 200_000, 60
_MAX_VARIATION, _MAX_INTERPOLATION_ERROR = 0.1, 1e-3  # relative to an indicator's maximum on the interval
_NEGLIGIBLE_FRACTION = 1e-5  # of an indicator's integral up to the next requested time
_SCAN_POINTS, _SCAN_FLOPS, _TIMES_PER_CALL = 4096, 2e8, 64


class TimeGrid(NamedTuple):
    """Intervals over which B and Sigma change little."""

    edges: Float[np.ndarray, " edge"]
    noise_fractions: Float[np.ndarray, " interval"]  # the largest fraction of a table's total noise, estimated


def build_time_grid(solution: OdeSolution, times: np.ndarray) -> TimeGrid:
    """Return a grid on [0, horizon] whose edges include `times` and the ends of the ODE's steps."""
    horizon, edges = solution.horizon, np.union1d(solution.edges, times)
    counts = np.ceil(np.diff(edges) * _MIN_INTERVALS / horizon).astype(int)
    parts = [np.linspace(edges[i], edges[i + 1], count + 1)[1:] for i, count in enumerate(counts)]
    ends: np.ndarray = np.concatenate(parts)
    starts, max_count = np.append(0, ends[:-1]), len(ends) + _MAX_ADDED_INTERVALS

    # A scan finds features between the nodes. Only a user's updates are expensive to evaluate.
    model = solution.problem.model
    cost = model.probability.size * model.shape[1] if solution.problem.spec.code_hash else 1
    point_count = min(max(int(_SCAN_FLOPS / cost), _TIMES_PER_CALL), _SCAN_POINTS)
    uniform, geometric = np.linspace(0, 1, point_count)[1:-1], np.geomspace(1e-15, 0.9, _TIMES_PER_CALL)
    fractions = np.append(uniform, geometric)
    scan_times = np.union1d(horizon * fractions, (starts + ends) / 2)
    scan = _evaluate_indicators(solution, scan_times)
    magnitudes, spacings = np.abs(scan), np.diff(scan_times)[:, None]
    lower_bounds = np.minimum(magnitudes[1:], magnitudes[:-1])
    integrals = (spacings * lower_bounds).cumsum(0)
    output_times = np.union1d(times, horizon)

    resolved_ends, noises, count = [], [], len(ends)
    for depth in range(_MAX_DEPTH + 1):
        widths = ends - starts
        nodes = starts[:, None] + widths[:, None] * _SAMPLE_NODES
        samples = _evaluate_indicators(solution, nodes.ravel()).reshape(*nodes.shape, -1)
        interval_indices = np.searchsorted(nodes[:, -1], scan_times).clip(max=len(ends) - 1)
        is_inside = (nodes[interval_indices, -2] < scan_times) & (scan_times < nodes[interval_indices, -1])
        positions = (scan_times - starts[interval_indices]) / widths[interval_indices]
        error = _measure_error(samples, interval_indices[is_inside], positions[is_inside], scan[is_inside])
        next_outputs = output_times[output_times.searchsorted(ends)]
        rows = scan_times.searchsorted(next_outputs) - 2
        negligible = _NEGLIGIBLE_FRACTION * integrals[rows.clip(0)]
        is_split = (widths[:, None] * error > negligible).any(1) & (widths > 1e-13 * ends) & (depth < _MAX_DEPTH)
        amplitudes = samples[~is_split, :3, : len(solution.problem.spec.tables)]
        resolved_ends.append(ends[~is_split])
        noises.append(widths[~is_split, None] * (_GAUSS_WEIGHTS @ amplitudes**2))
        if not is_split.any():
            break
        if (count := count + is_split.sum()) > max_count:
            raise SolveError(
                f"The prediction needs more than {max_count:,} time intervals: the schedules or the updates vary too "
                f"quickly near t = {starts[is_split][0]:.6g}. Use a shorter horizon, or sweep."
            )
        halves = np.linspace(starts[is_split], ends[is_split], 3, axis=1)
        starts, ends = halves[:, :-1].ravel(), halves[:, 1:].ravel()

    ends, noise = np.concatenate(resolved_ends), np.concatenate(noises)
    order, totals = np.argsort(ends), noise.sum(0)
    return TimeGrid(np.append(0, ends[order]), (noise / np.where(totals > 0, totals, 1)).max(1)[order])


def _measure_error(
    samples: np.ndarray, interval_indices: np.ndarray, positions: np.ndarray, scan: np.ndarray
) -> Float[np.ndarray, "interval indicator"]:
    """Return the range or the quadratic's residual, where either exceeds its tolerance; otherwise 0.

    `samples` is [interval, node, indicator]. `scan[i]` lies at the fraction `positions[i]` of its interval.
    """
    coefficients: np.ndarray = NODES_TO_COEFFICIENTS @ samples[:, :3]
    residual = np.abs(np.vander(_SAMPLE_NODES, 3, increasing=True) @ coefficients - samples).max(1)
    fitted = np.einsum("ip,ipk->ik", np.vander(positions, 3, increasing=True), coefficients[interval_indices])
    np.maximum.at(residual, interval_indices, np.abs(fitted - scan))
    variation, magnitude = np.ptp(samples, axis=1), np.abs(samples).max(1)
    excess_variation = variation * (variation > _MAX_VARIATION * magnitude)
    return np.maximum(excess_variation, residual * (residual > _MAX_INTERPOLATION_ERROR * magnitude))


def _evaluate_indicators(solution: OdeSolution, times: np.ndarray) -> Float[np.ndarray, "time indicator"]:
    """Return the indicators. The first are proportional to the amplitude of each table's noise."""
    problem = solution.problem
    schedules = evaluate_schedules(problem.schedules, times)
    if not problem.spec.code_hash:
        return schedules
    time_groups = np.pad(times, (0, -len(times) % _TIMES_PER_CALL), mode="edge").reshape(-1, _TIMES_PER_CALL)
    with float64_on_host():
        measured = np.concatenate([_measure_updates(problem, group, solution(group)) for group in time_groups])
    measured, table_count = np.nan_to_num(measured[: len(times)], posinf=0), len(problem.spec.tables)
    # The floor keeps updates at the level of the ODE's error from driving the bisection.
    norms = measured[:, :table_count]
    amplitudes = norms + 1e-6 * (norms.max(1, keepdims=True) + solution.max_magnitudes.max())
    return np.hstack([schedules[:, :table_count] * amplitudes, measured[:, table_count:], schedules])


@jax.jit
def _measure_updates(problem: Problem, times: Array, path: Array) -> Float[Array, "time indicator"]:
    """Return the norm of each table's updates, then weighted norms of the behaviours and of the slopes."""
    spec = problem.spec

    def compute_norm(array: Array) -> Array:
        weights = 1 + jnp.sin(jnp.arange(array.size)).reshape(array.shape) ** 2  # so that a permutation changes it
        return jnp.sqrt((weights * array**2).sum())

    def compute_changes(t: Array, y: Array) -> dict[int, Array]:
        p, transitions = problem.make_reader(t, y), enumerate_transitions(problem.model)
        return {
            source.table_index: update.values
            for stream in spec.streams
            for source, update in zip(stream.updates, enumerate_updates(spec, stream, p, transitions), strict=True)
        }

    def measure_point(point: tuple[Array, Array]) -> Array:
        t, y = point
        norms = [compute_norm(changes) for _, changes in sorted(compute_changes(t, y).items())]
        p = problem.make_reader(t, y)
        norms += [compute_norm(problem.compute_rows(stream.behaviour, p)) for stream in spec.streams]
        if spec.timed_input_names:  # B can then change while the path and the updates stay constant
            direction = jnp.cos(jnp.arange(len(y)) ** 2)
            untied = y + 1e-6 * direction * jnp.abs(y)
            slopes = jax.jvp(lambda y: compute_changes(t, y), (untied,), (direction,))[1]
            norms.append(sum(map(compute_norm, slopes.values()), jnp.zeros(())))
        return jnp.stack(norms)

    return lax.map(measure_point, (times, path))
