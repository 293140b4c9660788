"""The resolution of a sup error: the value below which float64 rounding could account for much of it."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from acjax.engine.host.refinement import OdeSolutionCache
from acjax.engine.host.windows import compute_table_norms, count_steps
from acjax.ir.problem import Problem
from acjax.limit.drift import compute_behaviour, compute_mean_update, compute_outcome_probabilities
from acjax.limit.transitions import enumerate_transitions, enumerate_updates
from acjax.precision import float64_on_host

_UNIT_ROUNDOFF = 2.0**-53
_SMALLEST_NORMAL = 2.0**-1022  # XLA flushes smaller values to zero
_BIAS_MARGIN = 4  # over the worst case, in which every update rounds in the same direction
_NOISE_MARGIN = 100  # over the root sum of squares, which limits the relative error of the increments to about 1%
_ODE_RTOL = 1e-12  # the global error of the ODE at its finest tolerance
_TIME_COUNT = 32


class Resolution:
    """The resolution at each N of the errors that are measured against `solutions`."""

    def __init__(self, solutions: OdeSolutionCache) -> None:
        self._solutions, self._refined_bounds = solutions, dict[float, float]()

    def compute_bound(self, n: float, mean_error: float) -> float:
        """Return an upper bound on the resolution. Only one above `mean_error` is refined, since that compiles."""
        step_count = count_steps(n, self._solutions.horizon)
        factor = max(_BIAS_MARGIN * step_count, _NOISE_MARGIN * math.sqrt(step_count)) + _ODE_RTOL / _UNIT_ROUNDOFF
        if (bound := self._roundoff_norm * factor if step_count else 0.0) <= mean_error:
            return bound
        if n not in self._refined_bounds:
            self._refined_bounds[n] = self._refine_bound(n, step_count)
        return min(bound, self._refined_bounds[n])

    @functools.cached_property
    def _roundoff_norm(self) -> float:
        return self._compute_norm(_compute_roundoff(self._solutions.get_bounds().solution.max_magnitudes))

    def _compute_norm(self, values: np.ndarray) -> float:
        return float(compute_table_norms(self._solutions.problem.spec, values, self._solutions.norm).sum())

    def _refine_bound(self, n: float, step_count: int) -> float:
        """Count only the updates that each parameter receives, so that a large constant entry has no effect."""
        problem, solution = self._solutions.problem, self._solutions.get_bounds(n, level=1).solution
        edges = solution.edges[np.unique(np.linspace(0, len(solution.edges) - 1, _TIME_COUNT + 1).astype(int))]
        times, roundoff = (edges[1:] + edges[:-1]) / 2, _compute_roundoff(solution.max_magnitudes)
        with float64_on_host():
            path = zip(times, solution(times), strict=True)
            per_step = [_compute_step_rounding(problem, t, y, n, roundoff) for t, y in path]
        rounding_counts = step_count * np.diff(edges) / edges[-1] @ np.array(per_step)
        displacement = np.abs(solution(edges) - problem.initial_values).max(0)
        chain_error = roundoff * np.maximum(_BIAS_MARGIN * rounding_counts, _NOISE_MARGIN * np.sqrt(rounding_counts))
        return self._compute_norm(
            chain_error + np.minimum(_BIAS_MARGIN * displacement, _ODE_RTOL * solution.max_magnitudes)
        )


def _compute_roundoff(magnitudes: np.ndarray) -> np.ndarray:
    return np.maximum(_UNIT_ROUNDOFF * magnitudes, _SMALLEST_NORMAL)


@jax.jit
def _compute_step_rounding(
    problem: Problem, t: Array, y: Array, n: Array, roundoff: Array
) -> Float[Array, " parameter"]:
    """Return E min(|increment| / roundoff, 1), the bound on one step's rounding error in units of `roundoff`."""
    p, transitions, total = problem.make_reader(t, y), enumerate_transitions(problem.model), jnp.zeros_like(y)
    step_sizes = problem.expand_per_table(problem.evaluate_schedules(t) / n)
    for stream in problem.spec.streams:
        behaviour = compute_behaviour(problem, stream, p)
        probabilities = compute_outcome_probabilities(problem, stream, behaviour)
        for update in enumerate_updates(problem.spec, stream, p, transitions):
            # fmin drops the NaN of an impossible transition.
            ratios = jnp.fmin(jnp.abs(update.values) / roundoff[update.indices], 1e300)
            errors = update._replace(values=jnp.minimum(ratios * step_sizes[update.indices], 1))
            total = total.at[update.indices].add(compute_mean_update(errors, transitions, probabilities, behaviour))
    return total
