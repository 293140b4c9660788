"""The CPU back end: one chain after another, so that its tables stay in the nearest cache."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from acjax.engine.backends.cpu_fusion import call_fused, run_fused_loop
from acjax.engine.backends.interface import AdvanceChain, Backend, Inputs
from acjax.engine.chain.loops import Loops
from acjax.engine.chain.state import ChainState, Chunk, Constants
from acjax.ir.memory import load_slice, store_slice


@dataclasses.dataclass(frozen=True)
class CpuScan(Backend):
    """A `Backend` for one problem at a time."""

    skips_norms: bool = False  # by bounding them, after a coarse pass
    compiler_options: ClassVar = {
        "xla_cpu_enable_fast_min_max": True,  # an overflow still reaches the tables, where it is detected
        "xla_cpu_prefer_vector_width": 512,
        # A fused loop cannot pass long sums to a library or to other threads, and LLVM vectorises a plain sum best.
        "xla_cpu_experimental_ynn_fusion_type": "",
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
    }

    def advance_chains(self, advance: AdvanceChain, inputs: Inputs, states: ChainState) -> ChainState:
        loops = Loops(run_fused_loop, run_fused_loop, conditional=run_fused_loop if self.skips_norms else None)
        sizes = jax.tree.map(lambda array: array.shape[-1], states)

        def advance_all(constants: Constants, chunk: Chunk, flat_states: ChainState, chain_count: Array) -> ChainState:
            def advance_one(i: Array, flat_states: ChainState) -> ChainState:
                state = jax.tree.map(lambda flat, size: load_slice(flat, i * size, size), flat_states, sizes)
                state = advance(loops, constants, chunk, state)
                return jax.tree.map(lambda flat, row: store_slice(flat, i * len(row), row), flat_states, state)

            return run_fused_loop(chain_count, advance_one, flat_states)

        constants, chunk, active_counts = jax.tree.map(lambda array: array[0], inputs)
        flat_states = call_fused(advance_all, constants, chunk, jax.tree.map(jnp.ravel, states), active_counts.sum())
        return jax.tree.map(lambda new, old: new.reshape(old.shape), flat_states, states)
