"""The changes that one transition causes. The chains apply them, and the limit averages them."""

from collections.abc import Callable
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import PyTree

from acjax.algorithms.interface import Step, VariableReader
from acjax.code_hash import get_function_name
from acjax.ir.guards import clip_reader
from acjax.ir.index_checks import Taint, clip_index, find_taint
from acjax.ir.memory import Index, compute_flat_index, normalize_index
from acjax.ir.spec import AlgorithmSpec, StreamSpec, UpdateSpec, VariableSpec

_INDEX, _FLOAT = np.int32(0), np.float64(0)
EXAMPLE_TRANSITION = Step(_INDEX, _INDEX, _FLOAT, _FLOAT, _INDEX, _INDEX)  # type: ignore[arg-type]


class IndexedUpdate(eqx.Module):
    """A change of the entry or row at `index` of a table, before its step size."""

    variable: VariableSpec = eqx.field(static=True)
    index: Index
    value: Array

    @property
    def flat_start(self) -> Array:
        """The index of its first entry among all the parameters."""
        return self.variable.offset + compute_flat_index(self.variable.shape, self.index)


def compute_updates(spec: AlgorithmSpec, stream: StreamSpec, p: VariableReader, step: Step) -> list[IndexedUpdate]:
    """Return the changes that the transition `step` of `stream` causes. They never index outside a table."""
    return [
        (_call_clipped_update if update.function in spec.guarded else call_update)(spec, update, p, step)
        for update in stream.updates
    ]


def call_update(spec: AlgorithmSpec, update: UpdateSpec, p: VariableReader, step: Step) -> IndexedUpdate:
    """Call one update function. Raise ValueError if its result does not fit its table."""
    table, result = spec.tables[update.table_index], update.function(p, step)
    subject = f"The update {get_function_name(update.function)} of table {table.name}, whose shape is {table.shape},"
    if not isinstance(result, tuple) or len(result) != 2:
        raise ValueError(f"{subject} must return (index, change).")
    index, value = normalize_index(result[0]), jnp.asarray(result[1], float)
    has_integer_index = all(
        isinstance(i, int | np.integer | Array) and jnp.ndim(i) == 0 and jnp.result_type(i).kind in "iu" for i in index
    )
    if len(index) > len(table.shape) or not has_integer_index:
        raise ValueError(f"{subject} must return an index of at most {len(table.shape)} integers, such as (s.x, s.a).")
    if value.shape != table.shape[len(index) :]:
        raise ValueError(
            f"{subject} returns a change of shape {value.shape}, but an index of {len(index)} integers needs "
            f"shape {table.shape[len(index) :]}. Return (s.x, s.a) with a number, or s.x with a row."
        )
    if table.cache and len(index) != 1:
        raise ValueError(f"{subject} must write one whole row, because the table has a cache.")
    return IndexedUpdate(table, cast("tuple[Array | int, ...]", index), value)


def _call_clipped_update(spec: AlgorithmSpec, update: UpdateSpec, p: VariableReader, step: Step) -> IndexedUpdate:
    result = call_update(spec, update, clip_reader(p), step)
    index = tuple(clip_index(i, size) for i, size in zip(result.index, result.variable.shape, strict=False))
    return IndexedUpdate(result.variable, index, result.value)


def find_update_taint(spec: AlgorithmSpec, update: UpdateSpec, p: VariableReader, step: Step) -> Taint:
    """Return whether `update` reads or writes out of range on `step`."""
    bounds = spec.state_count, spec.action_count, None, None, spec.state_count, spec.action_count
    return find_taint(lambda *fields: _call_clipped_update(spec, update, p, Step(*fields)), step, bounds)


def find_used_fields(function: Callable[[Step], PyTree]) -> frozenset[str]:
    """Return the fields of its transition on which the result of `function` depends."""
    jaxpr = jax.make_jaxpr(function)(EXAMPLE_TRANSITION).jaxpr
    _, is_used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return frozenset(name for name, used in zip(Step._fields, is_used[-len(Step._fields) :], strict=True) if used)
