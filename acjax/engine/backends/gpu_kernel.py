"""The kernel back end: `advance_chain` inside one Pallas Mosaic GPU kernel, with one chain for each thread."""

import dataclasses
import functools

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.ref import Ref
from jaxtyping import PyTree

from acjax.array_types import IntScalar
from acjax.engine.backends import gpu_intrinsics
from acjax.engine.backends.interface import AdvanceChain, Backend, Inputs
from acjax.engine.backends.scalarize import ScalarMemory, evaluate_scalarized, pack_scalars
from acjax.engine.chain.loops import Loops, run_plain_loop
from acjax.engine.chain.state import ChainState

_COMPILER_PARAMS = plgpu.CompilerParams(unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane)
_BLOCK_THREADS = 128
_BANK_COUNT = 16  # of 8 bytes; a multiple of this many chains in a block has no bank conflicts
_RESERVED_SHARED_BYTES = 1024  # Mosaic declares one static byte, and aligns the dynamic memory after it


@dataclasses.dataclass(frozen=True)
class GpuKernel(Backend):
    """A `Backend` for several problems at a time, built for the limits of `gpu`."""

    gpu: jax.Device
    name = "kernel"

    def advance_chains(self, advance: AdvanceChain, inputs: Inputs, states: ChainState) -> ChainState:
        problem_count, chain_capacity, memory_size = states.memory.shape
        shared_bytes = self.gpu.shared_memory_per_block_optin - _RESERVED_SHARED_BYTES
        # If this is 0, too few chains fit in shared memory, and their tables stay in global memory.
        shared_chain_count = min(_BLOCK_THREADS, shared_bytes // (8 * memory_size) // _BANK_COUNT * _BANK_COUNT)
        block_chain_count = shared_chain_count or _BLOCK_THREADS
        advance_thread = functools.partial(advance, Loops(run_plain_loop, run_plain_loop, run_plain_loop))
        arrays = inputs.constants, inputs.chunks, states, inputs.active_counts
        shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[-1:], array.dtype), arrays)

        def run_thread(*refs: Ref) -> None:
            thread_index, problem_index = gpu_intrinsics.get_thread_index(), lax.axis_index("problem")
            chain_index = lax.axis_index("block") * block_chain_count + thread_index
            row_indices = problem_index, problem_index, problem_index * chain_capacity + chain_index, problem_index
            array_refs = jax.tree.unflatten(jax.tree.structure(arrays), refs[:-1])
            *read_only, state, active_count = (
                _view_rows(*group) for group in zip(array_refs, row_indices, shapes, strict=True)
            )

            @pl.when((thread_index < block_chain_count) & (chain_index < active_count.load(0)))
            def _() -> None:
                memory = state.memory
                if shared_chain_count:
                    memory = _make_view(refs[-1], thread_index, block_chain_count)
                    _copy_entries(state.memory, memory, memory_size)
                # The words and the statistics stay in registers.
                views, view_shapes = jax.tree.leaves(state[1:]), jax.tree.leaves(shapes[2][1:])
                registers = [
                    pack_scalars([view.load(i) for i in range(shape.size)], shape.shape)
                    for view, shape in zip(views, view_shapes, strict=True)
                ]
                arguments = [*jax.tree.leaves(read_only), memory, *registers]
                _, *results = evaluate_scalarized(advance_thread, shapes[:3], arguments)
                for view, values in zip(views, results, strict=True):
                    for i, value in enumerate(values):
                        view.store(i, value)
                if shared_chain_count:
                    _copy_entries(memory, state.memory, memory_size)

        kernel = plgpu.kernel(
            run_thread,
            scratch_types=[plgpu.SMEM((max(shared_chain_count * memory_size, 1),), np.float64)],
            grid=(problem_count, -(-chain_capacity // block_chain_count)),
            grid_names=("problem", "block"),
            compiler_params=_COMPILER_PARAMS,
        )
        refs = jax.tree.map(lambda array: jax.new_ref(array.ravel()), arrays)
        kernel(*jax.tree.leaves(refs))
        return jax.tree.map(lambda ref, old: ref[...].reshape(old.shape), refs[2], states)


def _make_view(ref: Ref, base: IntScalar, stride: int = 1) -> ScalarMemory:
    """Return the view whose entry i is `ref[base + i * stride]`."""
    return ScalarMemory(
        lambda i: gpu_intrinsics.load_scalar(ref, base + i * stride),
        lambda i, value: gpu_intrinsics.store_scalar(ref, base + i * stride, value),
    )


def _view_rows(refs: PyTree, row_index: Array, row_shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda ref, shape: _make_view(ref, row_index * shape.size), refs, row_shapes)


def _copy_entries(source: ScalarMemory, target: ScalarMemory, count: int) -> None:
    lax.fori_loop(np.int32(0), np.int32(count), lambda i, _: target.store(i, source.load(i)), None)
