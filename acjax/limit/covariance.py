"""The covariance C of U = sqrt(N) (chain - ODE): C' = B C + C B^T + Sigma, C(0) = 0.

B and Sigma are expensive and smooth, so each interval evaluates them at three Gauss points and Diffrax
integrates their interpolants.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from acjax.array_types import FloatScalar, Parameters
from acjax.ir.problem import Problem
from acjax.limit.errors import SolveError
from acjax.limit.jacobian import compute_jacobian, estimate_jacobian
from acjax.limit.noise import compute_noise
from acjax.limit.ode import OdeSolution, integrate_tsit5
from acjax.limit.time_grid import GAUSS_NODES, NODES_TO_COEFFICIENTS, TimeGrid
from acjax.precision import float64_on_host

_MAX_RELAXATIONS = 500  # in one interval; the explicit solver needs about as many steps


class CovarianceError(SolveError):
    """The covariance is not finite."""


class Interval(NamedTuple):
    """A time interval over which B and Sigma change little."""

    start: float
    end: float
    jacobian: Float[np.ndarray, "parameter parameter"]  # at the midpoint
    noise: Float[np.ndarray, "parameter parameter"]  # at the midpoint
    covariance: Float[np.ndarray, "parameter parameter"]  # at the end
    noise_fraction: float  # its estimated fraction of the noise up to the horizon


def iterate_intervals(solution: OdeSolution, grid: TimeGrid, uses_differences: bool) -> Iterator[Interval]:
    """Integrate C to the horizon. An interval ends at each edge of `grid`."""
    pending = list(zip(grid.edges[1:], grid.noise_fractions, strict=True))[::-1]
    start, covariance = 0.0, np.zeros((solution.problem.spec.parameter_count,) * 2)
    while pending:
        end, noise_fraction = pending.pop()
        nodes = start + (end - start) * GAUSS_NODES
        with float64_on_host():
            path = zip(nodes, solution(nodes), strict=True)
            samples = np.array([linearize(solution.device_problem, t, y, uses_differences) for t, y in path])
            # At an equilibrium, stiffness does not limit the ODE's steps.
            if _MAX_RELAXATIONS < (end - start) * estimate_relaxation_rate(samples[1, 0]) < np.inf:
                pending += [(end, noise_fraction / 2), ((start + end) / 2, noise_fraction / 2)]
                continue
            covariance = np.asarray(_advance_covariance(covariance, (end - start) * samples))
        if not np.isfinite(covariance).all():
            raise CovarianceError(
                f"The covariance could not be solved past t = {start:.6g}: it overflows, or the drift has no finite "
                "derivative there. The prediction needs updates and behaviours that are smooth in the tables."
            )
        yield Interval(start, end, samples[1, 0], samples[1, 1], covariance, noise_fraction)
        start = end


def estimate_relaxation_rate(b: np.ndarray) -> float:
    """Return the order of B's largest eigenvalue. The diagonal of B^2 covers rotations, which have none in B."""
    return max(np.abs(np.diag(b)).max(), np.sqrt(np.abs((b * b.T).sum(1)).max()) / 2)


@functools.partial(jax.jit, static_argnames="uses_differences")
def linearize(problem: Problem, t: FloatScalar, y: Parameters, uses_differences: bool) -> Float[Array, "2 row column"]:
    """Return B and Sigma."""
    y, differentiate = jnp.asarray(y), estimate_jacobian if uses_differences else compute_jacobian
    # Rounding makes ties by symmetry exact, so that the derivative of a maximum is split equally among them.
    rounded = jax.lax.reduce_precision(y, exponent_bits=11, mantissa_bits=40)
    return jnp.stack([differentiate(problem, t, rounded), compute_noise(problem, t, y)])


@jax.jit
def _advance_covariance(covariance: Array, samples: Array) -> Array:
    def compute_derivative(u: FloatScalar, c: Array) -> Array:
        b, sigma = jnp.tensordot(jnp.stack([1.0, u, u * u]) @ NODES_TO_COEFFICIENTS, samples, 1)
        product = b @ c
        return product + product.T + sigma

    scale = jnp.abs(covariance).max() + jnp.abs(samples[:, 1]).max() + 1e-290
    solution = integrate_tsit5(compute_derivative, (0.0, 1.0, 1.0), covariance, 1e-7, 1e-10 * scale)
    assert solution.ys is not None
    return jnp.where(solution.result == diffrax.RESULTS.successful, solution.ys[0], jnp.nan)
