"""Loads and stores in flat memory, and the `p` through which an algorithm's functions read it."""

import math
from collections.abc import Mapping, Sequence
from types import EllipsisType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from acjax.algorithms.interface import VariableReader
from acjax.array_types import AnyArray, IntScalar
from acjax.ir.spec import AlgorithmSpec, Role

type IndexPart = IntScalar | slice | EllipsisType
type Index = tuple[IntScalar, ...]  # of the leading axes, so () is the whole array


def load_slice(memory: AnyArray, start: IntScalar, count: int) -> Array:
    """Return `count` consecutive values. An unsigned `start` spares XLA the check for a negative one."""
    return lax.dynamic_slice(memory, [jnp.uint32(start)], [count])


def store_slice(memory: AnyArray, start: IntScalar, values: AnyArray) -> Array:
    """Return `memory` with consecutive values replaced."""
    return lax.dynamic_update_slice(memory, jnp.ravel(values), [jnp.uint32(start)])


def normalize_index[T](index: T | tuple[T, ...]) -> tuple[T, ...]:
    """Return `index` as a tuple, without the trailing `:` or `...` that select whole axes."""
    parts = index if isinstance(index, tuple) else (index,)
    while parts and (parts[-1] is ... or (isinstance(parts[-1], slice) and parts[-1] == slice(None))):
        parts = parts[:-1]
    return parts


def compute_flat_index(shape: tuple[int, ...], index: Index) -> Array:
    """Return where the entry or row at `index` starts in the flattened array."""
    terms = [
        jnp.int32(i + shape[axis] if isinstance(i, int | np.integer) and i < 0 else i) * math.prod(shape[axis + 1 :])
        for axis, i in enumerate(index)
    ]
    return sum(terms, jnp.int32(0))


class ArrayView:
    """An array in flat memory. Indexing it loads only the requested entry or row."""

    def __init__(self, memory: AnyArray, offset: int, shape: tuple[int, ...]) -> None:
        self.memory, self.offset, self.shape = memory, offset, shape

    def __getitem__(self, index: IndexPart | tuple[IndexPart, ...]) -> Array:
        parts: Sequence[IndexPart] = normalize_index(index)
        scalars = tuple(i for i in parts if not isinstance(i, slice | EllipsisType) and not jnp.ndim(i))
        return self.load_entry(scalars) if len(scalars) == len(parts) <= len(self.shape) else self[()][index]

    def load_entry(self, index: Index) -> Array:
        """Return the entry or row at `index`."""
        shape = self.shape[len(index) :]
        start = self.offset + compute_flat_index(self.shape, index)
        return load_slice(self.memory, start, math.prod(shape)).reshape(shape)


class VariableNamespace:
    """Tables, cached rows and inputs as attributes, with the MDP's `states` and `actions`."""

    def __init__(self, values: Mapping[str, object]) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ValueError(f"The algorithm reads p.{name}, but here p has only: {', '.join(vars(self))}.")


def make_reader(spec: AlgorithmSpec, values: Mapping[str, PyTree]) -> VariableReader:
    """Return the `p` that exposes `values`. Each array becomes a view, and each scalar is unchanged."""

    def view_array(leaf: AnyArray | ArrayView) -> AnyArray | ArrayView:
        return leaf if isinstance(leaf, ArrayView) or not jnp.ndim(leaf) else ArrayView(leaf.ravel(), 0, leaf.shape)

    sizes = {"states": spec.state_count, "actions": spec.action_count}
    return VariableNamespace(sizes | jax.tree.map(view_array, dict(values)))


def view_variables(spec: AlgorithmSpec, buffer: AnyArray, *roles: Role) -> dict[str, ArrayView]:
    """Return, by name, the variables with these `roles`, which all lie in `buffer`."""
    return {item.name: ArrayView(buffer, item.offset, item.shape) for item in spec.get_variables(*roles)}


def view_inputs(spec: AlgorithmSpec, buffer: AnyArray) -> dict[str, PyTree]:
    """Return the constant inputs in `buffer`, with their pytree structure."""
    views = [ArrayView(buffer, item.offset, item.shape) for item in spec.get_variables("input")]
    return spec.input_tree.unflatten([view if view.shape else view[()] for view in views])
