"""One chain through one chunk: a loop over windows, and within each a loop over steps."""

from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from acjax.engine.chain.loops import Loops
from acjax.engine.chain.recorders import Recorder, Window
from acjax.engine.chain.state import ChainSpec, ChainState, Chunk, Constants, SamplerState, unpack_sampler
from acjax.engine.chain.step import Memory, compute_step
from acjax.ir.memory import load_slice


class _LoopState(NamedTuple):
    memory: Memory
    sampler: SamplerState
    recorded: PyTree


def advance_chain(
    spec: ChainSpec, recorder: Recorder, loops: Loops, constants: Constants, chunk: Chunk, state: ChainState
) -> ChainState:
    """Take the steps of `chunk`."""
    chex.assert_shape(state.memory, (sum(item.size for item in spec.algorithm.get_variables("parameter", "cache")),))
    chex.assert_type([state.memory, chunk.step_sizes, state.words], [jnp.float64, jnp.float64, jnp.int64])
    schedule_count = len(spec.algorithm.get_variables("parameter", "timed_input"))

    def run_window(window_index: Array, loop: _LoopState) -> _LoopState:
        first_step, end_step = load_slice(chunk.edges, window_index + 1, 2)
        window = Window(loops, chunk, window_index, first_step)

        def run_step(i: Array, loop: _LoopState) -> _LoopState:
            step_sizes = load_slice(chunk.step_sizes, (first_step + i) * schedule_count, schedule_count)
            result = compute_step(spec, constants, loop.memory, loop.sampler, step_sizes)
            memory, result = loops.commit(loop.memory, result)
            return _LoopState(
                memory, result.sampler, recorder.record_step(window, loop.recorded, i, memory, result.writes)
            )

        loop = loop._replace(recorded=recorder.start_window(window, loop.recorded, loop.memory))
        loop = loops.over_steps(end_step - first_step, run_step, loop)
        return loop._replace(recorded=recorder.end_window(loop.recorded))

    recorded = recorder.unpack_statistics(loops, state.statistics)
    loop = _LoopState(jnp.asarray(state.memory), unpack_sampler(state.words), recorded)
    loop = loops.over_windows(chunk.load_window_count(), run_window, loop)
    return ChainState(loop.memory, loop.sampler.pack_words(), recorder.pack_statistics(loop.recorded))
