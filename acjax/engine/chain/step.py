"""One step of one chain: the pure function that every back end runs."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from acjax.algorithms.interface import Step, VariableReader
from acjax.engine.chain.sampling import sample_transition
from acjax.engine.chain.state import ChainSpec, Constants, SamplerState
from acjax.ir import guards
from acjax.ir.index_checks import Taint, merge_taints
from acjax.ir.memory import compute_flat_index, load_slice, make_reader, store_slice, view_inputs, view_variables
from acjax.ir.spec import AlgorithmSpec
from acjax.ir.updates import IndexedUpdate, compute_updates, find_update_taint

type Memory = Float[Array, " memory"]


class Store(NamedTuple):
    """New values for consecutive entries of a chain's memory."""

    start: Array
    values: Float[Array, " entry"]


class Write(NamedTuple):
    """The entry or row of one table that a step changes."""

    start: Array
    old: Float[Array, " entry"]
    new: Float[Array, " entry"]
    cache_stores: list[Store]

    @property
    def stores(self) -> list[Store]:
        return [Store(self.start, self.new), *self.cache_stores]


class StepResult(NamedTuple):
    """What a step computes. `apply_writes` then changes the memory."""

    sampler: SamplerState
    writes: list[Write]  # one for each table
    transitions: list[Step]  # one for each stream


def read_variables(spec: AlgorithmSpec, constants: Constants, memory: Memory, step_sizes: Array) -> VariableReader:
    """Return the `p` of one step."""
    timed_inputs = {variable.name: step_sizes[variable.offset] for variable in spec.get_variables("timed_input")}
    views = view_variables(spec, memory, "parameter", "cache")
    return make_reader(spec, views | view_inputs(spec, constants.values) | timed_inputs)


def compute_step(
    spec: ChainSpec, constants: Constants, memory: Memory, sampler: SamplerState, step_sizes: Float[Array, " schedule"]
) -> StepResult:
    """Sample each stream's transition, and compute the write that it causes in each table.

    `step_sizes` holds each table's step size, then the timed inputs.
    """
    algorithm, p = spec.algorithm, read_variables(spec.algorithm, constants, memory, step_sizes)
    generator, pairs, writes, transitions = sampler.generator, [], {}, []
    for stream, pair in zip(algorithm.streams, sampler.pairs, strict=True):
        generator, transition, next_pair, behaviour_taint = sample_transition(
            spec, constants, stream, p, generator, pair
        )
        pairs.append(next_pair)
        transitions.append(transition)
        for source, update in zip(stream.updates, compute_updates(algorithm, stream, p, transition), strict=True):
            is_guarded, i = source.function in algorithm.guarded, source.table_index
            taints = [behaviour_taint, find_update_taint(algorithm, source, p, transition) if is_guarded else None]
            writes[i] = _compute_write(algorithm, constants, memory, update, step_sizes[i], taints)
    return StepResult(SamplerState(generator, tuple(pairs)), [writes[i] for i in sorted(writes)], transitions)


def _compute_write(
    spec: AlgorithmSpec,
    constants: Constants,
    memory: Memory,
    update: IndexedUpdate,
    step_size: Array,
    taints: list[Taint],
) -> Write:
    """Scale `update`, clip it to its box and recompute its row's caches. A taint makes the new values NaN."""
    table, start = update.variable, update.flat_start
    old = load_slice(memory, start, update.value.size).reshape(update.value.shape)
    new, cache_stores = old + step_size * update.value, []
    if table.is_bounded:
        low, high = constants.load_box(spec.tables.index(table), len(spec.tables))
        new = jnp.minimum(jnp.maximum(new, low), high)
    if table.cache:
        inputs = make_reader(spec, view_inputs(spec, constants.values))
        rows, cache_taint = guards.call_guarded_cache(spec, table, inputs, jnp.asarray(update.index[0]), new)
        taints = [*taints, cache_taint]
        caches = {variable.name: variable for variable in spec.get_variables("cache")}
        for name, row in rows.items():
            cache_start = caches[name].offset + compute_flat_index(caches[name].shape, update.index)
            cache_stores.append(Store(cache_start, jnp.ravel(row)))
    return Write(start, old.ravel(), guards.replace_tainted(merge_taints(taints), new).ravel(), cache_stores)


def apply_writes(memory: Memory, writes: list[Write]) -> Memory:
    """Apply a step's writes, after all of its reads."""
    for write in writes:
        for store in write.stores:
            memory = store_slice(memory, *store)
    return memory
