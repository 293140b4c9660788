"""The steady state of an autonomous ODE, found by integrating until its speed is negligible."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from acjax.array_types import Parameters
from acjax.limit.ode import integrate_tsit5

type VectorField = Callable[[Array, Array], Array]  # (y, damping) -> velocity
type SpeedFunction = Callable[[Parameters], Float[Array, ""]]

_STEPS_PER_CALL = 500


class SearchStage(NamedTuple):
    """The solver settings of one stage of the search."""

    max_calls: int
    damping: float  # passed to the vector field
    rtol: float
    min_velocity: float = 0.0  # the stage ends when every entry of the vector field is below it


def find_steady_state(
    field: VectorField, compute_speed: SpeedFunction, y: Parameters, tolerance: float, stages: Iterable[SearchStage]
) -> Parameters:
    """Integrate `field` from `y` until `compute_speed` is at most `tolerance`, or the `stages` are exhausted.

    Pass both functions as `jax.tree_util.Partial`, so that their bound arguments are traced.
    """
    for max_calls, *settings in stages:
        is_finished = not compute_speed(y) > tolerance
        for _ in range(max_calls):
            if is_finished:
                break
            y, is_finished = _take_steps(field, compute_speed, y, np.array([tolerance, *settings]))
    return y


@jax.jit
def _take_steps(field: VectorField, compute_speed: SpeedFunction, y: Array, settings: Array) -> tuple[Array, Array]:
    """Return y after at most `_STEPS_PER_CALL` solver steps, and whether the stage has ended."""
    tolerance, damping, rtol, min_velocity = settings

    def is_finished(t: ArrayLike, y: Array, args: None, **_: object) -> Array:
        return ~(compute_speed(y) > tolerance) | (jnp.abs(field(y, damping)).max() < min_velocity)

    options = {"event": diffrax.Event(is_finished), "max_steps": _STEPS_PER_CALL}
    solution = integrate_tsit5(lambda t, y: field(y, damping), (0.0, jnp.inf, 0.01), y, rtol, rtol / 10, **options)
    assert solution.ys is not None and solution.event_mask is not None
    return solution.ys[0], solution.event_mask
