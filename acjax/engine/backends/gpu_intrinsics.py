"""Scalar operations of one GPU thread, written in MLIR because Pallas has no per-thread form of them.

Pallas keeps a scalar in a register of every thread and assumes that all hold the same value. Here they differ:
`get_thread_index` gives each thread its own, and all addresses follow from it. This is sound because no thread reads
what another writes, so nothing ever synchronises them.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.ref import Ref
from jax.typing import ArrayLike, DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

_SCALAR = plgpu.Layout.WG_SPLAT(())


def _make_scalar_type(dtype: DTypeLike) -> plgpu.ShapeDtypeStruct:
    return plgpu.ShapeDtypeStruct((), np.dtype(dtype), layout=_SCALAR)


def _wrap_scalar(value: ir.Value) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray.splat(value, (), is_signed=True if isinstance(value.type, ir.IntegerType) else None)


def get_thread_index() -> Array:
    """Return this thread's index within its block."""
    return plgpu.inline_mgpu(return_type=_make_scalar_type(np.int32))(lambda _: _wrap_scalar(mgpu.utils.thread_idx()))()


def hide_aliasing(pointer: ir.Value) -> ir.Value:
    """Pass a shared-memory pointer through an instruction that LLVM cannot analyse.

    Mosaic declares dynamic shared memory as an internal array of size 0. LLVM would conclude that no store changes
    it, and hoist loads out of loops, which then read stale values.
    """
    address = llvm.ptrtoint(ir.IntegerType.get_signless(32), pointer)
    return llvm.inttoptr(pointer.type, llvm.inline_asm(address.type, [address], "mov.b32 $0, $1;", "=r,r"))


def _compute_address(ref: ir.Value, index: mgpu.FragmentedArray) -> ir.Value:
    memref_type, base = ir.MemRefType(ref.type), mgpu.utils.memref_ptr(ref)
    offset = arith.extsi(ir.IntegerType.get_signless(64), index.registers.item())
    base = base if memref_type.memory_space is None else hide_aliasing(base)
    return mgpu.utils.getelementptr(base, [offset], memref_type.element_type)


def load_scalar(ref: Ref, index: ArrayLike) -> Array:
    """Return `ref[index]`, for a flat `ref` in shared or global memory."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SCALAR), return_type=_make_scalar_type(ref.dtype))
    def emit_load(_: object, ref: ir.Value, index: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return _wrap_scalar(llvm.load(ir.MemRefType(ref.type).element_type, _compute_address(ref, index)))

    return emit_load(ref, jnp.int32(index))


def store_scalar(ref: Ref, index: ArrayLike, value: Array) -> None:
    """Set `ref[index] = value`."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SCALAR, _SCALAR))
    def emit_store(_: object, ref: ir.Value, index: mgpu.FragmentedArray, value: mgpu.FragmentedArray) -> None:
        llvm.store(value.registers.item(), _compute_address(ref, index))

    emit_store(ref, jnp.int32(index), value)
