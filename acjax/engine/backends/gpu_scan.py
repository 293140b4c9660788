"""The scan on an accelerator: every chain in lockstep, the inactive ones too."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from acjax.array_types import IntScalar
from acjax.engine.backends.interface import AdvanceChain, Backend, Inputs
from acjax.engine.chain.loops import Loops, run_plain_loop, run_unrolled_loop
from acjax.engine.chain.state import ChainState
from acjax.engine.chain.step import Memory, StepResult


@dataclasses.dataclass(frozen=True)
class GpuScan(Backend):
    """A `Backend` for one problem at a time, in plain JAX."""

    unroll_factor: int = 8  # a loop of unknown length waits for the host at every iteration

    def advance_chains(self, advance: AdvanceChain, inputs: Inputs, states: ChainState) -> ChainState:
        loops = Loops(run_plain_loop, self._run_steps, commit=_scatter_writes)
        (constants, chunk, _), states = jax.tree.map(lambda array: array[0], (inputs, states))
        states = jax.vmap(functools.partial(advance, loops, constants, chunk))(states)
        return jax.tree.map(lambda array: array[None], states)

    def _run_steps[T](self, count: IntScalar, body: Callable[[Array, T], T], carry: T) -> T:
        # The barrier completes a step's norms before the next step writes, so the memory is not copied for them.
        return run_unrolled_loop(self.unroll_factor, count, lambda *step: lax.optimization_barrier(body(*step)), carry)


def _scatter_writes(memory: Memory, result: StepResult) -> tuple[Memory, StepResult]:
    """Apply all of a step's writes in one scatter.

    Without the barrier XLA fuses reads of the old memory into later operations, and copies the memory to serve them.
    """
    stores = [store for write in result.writes for store in write.stores]
    indices = jnp.concatenate([start + jnp.arange(len(values), dtype=jnp.int32) for start, values in stores])
    values = jnp.concatenate([store.values for store in stores])
    writes = [write._replace(cache_stores=[]) for write in result.writes]
    operands = memory, indices, values, StepResult(result.sampler, writes, [])
    memory, indices, values, result = lax.optimization_barrier(operands)
    target = memory.at[indices]
    return target.set(values, unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False), result
