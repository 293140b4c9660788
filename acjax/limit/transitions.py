"""Every transition of an MDP and the updates that it causes, with the axes [state, action, outcome, next action].

An array has length 1 along each of those axes that it does not depend on.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from acjax.algorithms.interface import Step, VariableReader
from acjax.ir.spec import AlgorithmSpec, StreamSpec
from acjax.ir.updates import IndexedUpdate, compute_updates, find_used_fields
from acjax.mdp.model import Model


class EnumeratedUpdate(NamedTuple):
    """One update on every transition."""

    indices: Int[Array, "#state #action #outcome #next_action entry"]  # among all the parameters
    values: Float[Array, "#state #action #outcome #next_action entry"]


def enumerate_transitions(model: Model) -> Step:
    """Return every transition, as fields that broadcast against each other."""
    states, actions = (np.arange(size, dtype=np.int32) for size in model.shape)
    fields = (
        states.reshape(-1, 1, 1, 1),
        actions.reshape(1, -1, 1, 1),
        model.reward[..., None],
        jnp.where(model.ends, 0.0, model.discount)[..., None],
        states.reshape(1, 1, -1, 1) if model.dense else model.next_state[..., None],
        actions.reshape(1, 1, 1, -1),
    )
    return Step._make(fields)


def map_transitions(function: Callable[[Step], Array], transitions: Step) -> Array:
    """Map `function` over the transition axes that it depends on."""
    used_fields = find_used_fields(function)
    fields = [field if name in used_fields else field[:1, :1, :1, :1] for name, field in transitions._asdict().items()]
    shape = np.broadcast_shapes(*(field.shape for field in fields))
    mapped = function
    for axis in reversed(range(4)):
        in_axes = Step._make(0 if field.shape[axis] > 1 else None for field in fields)
        mapped = jax.vmap(mapped, (in_axes,), axis_size=shape[axis])
    return mapped(Step(*(jnp.squeeze(field) for field in fields)))


def map_update(compute_update: Callable[[Step], IndexedUpdate], transitions: Step) -> EnumeratedUpdate:
    """Map one update over `transitions`. Its indices usually depend on fewer axes than its values."""

    def compute_indices(step: Step) -> Array:
        update = compute_update(step)
        return update.flat_start + jnp.arange(update.value.size)

    indices = map_transitions(compute_indices, transitions)
    return EnumeratedUpdate(indices, map_transitions(lambda step: compute_update(step).value.ravel(), transitions))


def enumerate_updates(
    spec: AlgorithmSpec, stream: StreamSpec, p: VariableReader, transitions: Step
) -> list[EnumeratedUpdate]:
    """Return each update of `stream` on all of `transitions`."""

    def enumerate_update(single: StreamSpec) -> EnumeratedUpdate:
        return map_update(lambda step: compute_updates(spec, single, p, step)[0], transitions)

    return [enumerate_update(stream._replace(updates=(update,))) for update in stream.updates]


def sum_to_shape(array: Array, shape: tuple[int, ...]) -> Array:
    """Sum `array` over the transition axes along which `shape` has length 1."""
    return array.sum([axis for axis in range(4) if shape[axis] == 1], keepdims=True)
