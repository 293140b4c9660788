"""Paths of the Gaussian limit dU = B U dt + Sigma^(1/2) dW, for the distribution of their sup norm."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acjax.array_types import AnyArray
from acjax.ir.spec import AlgorithmSpec
from acjax.limit.covariance import Interval, estimate_relaxation_rate
from acjax.precision import float64_on_host

_MIN_STEPS, _STEPS_PER_RELAXATION = 400, 12
_COARSE_STRIDE = 4  # steps between the points of the coarse grid
_MAX_NOISE_FRACTION_PER_STEP = 0.01
_MAX_GROWTH = 1e6  # of the standard deviation, before the unit changes

type _PathState = tuple[AnyArray, ...]  # U, and its sup norm on the fine and on the coarse grid


def get_default_path_count(parameter_count: int) -> int:
    """Return enough paths for a standard error near 0.3%. The sup of many parameters varies less."""
    return int(np.clip(2**17 // parameter_count, 1024, 8192))


class GaussianPaths:
    """Sample paths in float32, in units of the initial noise. The sampling error far exceeds the rounding."""

    def __init__(self, spec: AlgorithmSpec, order: float, horizon: float, paths: int, seed: int) -> None:
        self._spec, self._order, self._horizon = spec, order, horizon
        self._seeds = np.random.SeedSequence(seed)
        self._state: _PathState = np.zeros((spec.parameter_count, paths), np.float32), *np.zeros((2, paths), np.float32)
        self._unit = 0.0

    def advance(self, interval: Interval) -> None:
        """Advance the paths over `interval`, with B and Sigma constant."""
        width, b = interval.end - interval.start, interval.jacobian
        steps_per_time = max(_MIN_STEPS / self._horizon, _STEPS_PER_RELAXATION * estimate_relaxation_rate(b))
        step_count = _COARSE_STRIDE * math.ceil(width * steps_per_time / _COARSE_STRIDE)
        if interval.noise_fraction > _MAX_NOISE_FRACTION_PER_STEP * step_count:  # the noise is concentrated here
            step_count = _COARSE_STRIDE * math.ceil(_MIN_STEPS * interval.noise_fraction / _COARSE_STRIDE)
        self._unit = self._unit or math.sqrt(np.abs(interval.noise).max() * self._horizon)
        if (deviation := math.sqrt(np.abs(interval.covariance).max())) > _MAX_GROWTH * self._unit:
            self._state = tuple(np.asarray(part) * np.float32(self._unit / deviation) for part in self._state)
            self._unit = deviation
        step, key_data = width / step_count, self._seeds.spawn(1)[0].generate_state(2)
        noise = interval.noise * step / (self._unit or 1) ** 2
        with float64_on_host():
            matrices = np.array([b * step, noise], np.float32)
            self._state = _take_steps(self._spec, self._order, *matrices, step_count, key_data, self._state)

    def compute_sups(self) -> tuple[np.ndarray, float]:
        """Return each path's sup, and the standard error of their mean.

        A maximum over a grid is biased by a multiple of sqrt(step), estimated from the grid of every fourth step.
        """
        fine, coarse = self._unit * np.array(self._state[1:], np.float64)
        return fine + (fine - coarse).mean(), float((2 * fine - coarse).std(ddof=1)) / math.sqrt(len(fine))


def _compute_square_root(noise: Array) -> Array:
    """Return the symmetric square root. `noise` may be singular, and then has no Cholesky factor."""
    variances, directions = jnp.linalg.eigh(noise)
    return directions * jnp.sqrt(jnp.maximum(variances, 0)) @ directions.T


@functools.partial(jax.jit, static_argnums=(0, 1))
def _take_steps(
    spec: AlgorithmSpec, order: float, b: Array, noise: Array, step_count: Array, key_data: Array, state: _PathState
) -> _PathState:
    half_propagator = jax.scipy.linalg.expm(b / 2)
    propagator, diffusion = half_propagator @ half_propagator, jnp.zeros_like(half_propagator)
    for stream in spec.streams:  # Sigma is block diagonal, by stream
        indices = np.r_[:0, *(spec.tables[update.table_index].span for update in stream.updates)]
        root = _compute_square_root(noise[np.ix_(indices, indices)])
        diffusion = diffusion.at[:, indices].set(half_propagator[:, indices] @ root)

    def take_step(k: Array, state: _PathState) -> _PathState:
        u, fine, coarse = state
        key = jax.random.fold_in(jax.random.wrap_key_data(key_data, impl="threefry2x32"), k)
        u = propagator @ u + diffusion @ jax.random.normal(key, u.shape, u.dtype)
        norm = sum(jnp.linalg.norm(u[table.span], order, axis=0) for table in spec.tables)
        return u, jnp.maximum(fine, norm), jnp.where((k + 1) % _COARSE_STRIDE == 0, jnp.maximum(coarse, norm), coarse)

    return lax.fori_loop(0, step_count, take_step, state)
