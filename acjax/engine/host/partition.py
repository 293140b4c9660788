"""The sizes of batches, shards and chunks. None of them changes a chain's path."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from acjax.engine.backends.cpu_scan import CpuScan
from acjax.engine.backends.interface import Backend
from acjax.engine.chain.state import PreparedProblem
from acjax.engine.host.chunks import STEP_ALIGNMENT, Batch, ChunkCapacity
from acjax.engine.host.distributed import reduce_min
from acjax.resources import get_cpu_count

_CPU_SHARD_BYTES, _CPU_LINE_BYTES = 4 << 20, 2 << 20
_CPU_SHARDS_PER_WORKER = 16  # enough that building a chunk is cheap beside running it
_MIN_CPU_BATCH_CHAINS = 128  # for each worker, for the same reason
# In chain-steps of one core. A chunk must be short for Ctrl-C, and a batch for checkpoints.
_MAX_CPU_CHUNK_WORK, _MAX_CPU_CHECKPOINT_WORK = 4_000_000, 250_000_000
_GPU_MEMORY_FRACTION = 0.25  # of the free memory; starting or reading a shard can take a second copy
_GPU_LINE_BYTES, _GPU_STACKED_CONSTANT_BYTES = 8 << 20, 64 << 20
_GPU_SATURATING_CHAINS, _MAX_STACKED_PROBLEMS = 1 << 15, 8


class Partition(NamedTuple):
    """Each of `worker_count` threads drives calls of `problem_capacity` x `shard_capacity` chains."""

    worker_count: int
    problem_capacity: int
    shard_capacity: int  # over all the devices
    max_resident_chains: int  # of one worker
    chunk_capacity: ChunkCapacity


def plan_partition(
    backend: Backend, devices: Sequence[jax.Device], prepared: PreparedProblem, line_size: int, chain_count: int
) -> Partition:
    """Choose the sizes for batches of up to `chain_count` chains. `line_size` is 0 if no ODE is read."""
    chain_bytes, device_count = prepared.initial_memory.nbytes, len(devices)

    def plan_chunks(step_count: int, line_bytes: int, max_window_count: int) -> ChunkCapacity:
        window_count = max(4, min(line_bytes // max(8 * line_size, 1), max_window_count))
        return ChunkCapacity(step_count, window_count, line_size, len(prepared.problem.schedules))

    if isinstance(backend, CpuScan):
        shard_size = max(1, min(_CPU_SHARD_BYTES // chain_bytes, 1024))
        resident = max(
            4, min(_CPU_SHARDS_PER_WORKER * _CPU_SHARD_BYTES // chain_bytes, _CPU_SHARDS_PER_WORKER * shard_size)
        )
        worker_count, chunk_capacity = (
            max(1, get_cpu_count() // device_count),
            plan_chunks(1 << 14, _CPU_LINE_BYTES, 256),
        )
        return Partition(worker_count, 1, shard_size * device_count, resident * device_count, chunk_capacity)

    chain_bytes += 8 * (prepared.word_count + len(prepared.problem.spec.tables) + 2)
    max_chains = max(1, int(_GPU_MEMORY_FRACTION * min(map(_get_free_bytes, devices))) // chain_bytes)
    # Powers of two limit the number of compilations.
    requested = max(128, 1 << (-(-chain_count // device_count) - 1).bit_length())
    shard_size = min(requested, 1 << 18, 1 << (max_chains.bit_length() - 1))
    problem_count, step_count = 1, STEP_ALIGNMENT
    if backend.name == "kernel":
        step_count = max(STEP_ALIGNMENT, min((1 << 30) // shard_size, 1 << 16))
        if line_size:  # only a sweep has several problems
            constant_bytes = sum(array.nbytes for array in jax.tree.leaves(prepared.constants))
            limits = (
                min(_GPU_SATURATING_CHAINS, max_chains) // shard_size,
                _GPU_STACKED_CONSTANT_BYTES // constant_bytes,
            )
            problem_count = max(1, min(_MAX_STACKED_PROBLEMS, *limits))
    chunk_capacity = plan_chunks(step_count, _GPU_LINE_BYTES // problem_count, 1024 // problem_count)
    return Partition(1, problem_count, shard_size * device_count, shard_size * device_count, chunk_capacity)


def _get_free_bytes(device: jax.Device) -> int:
    """Return the memory that JAX can still allocate on `device`, or 8 GiB if it does not report that."""
    statistics = device.memory_stats() or {}
    return statistics.get("bytes_limit", 8 << 30) - statistics.get("bytes_in_use", 0)


def split_batch(batch: Batch, partition: Partition, devices: Sequence[jax.Device], has_checkpoint: bool) -> list[Batch]:
    """Split `batch` into batches that fit in memory, equally in every process."""
    size, step_count = partition.max_resident_chains, max(1, batch.record_steps[-1])
    if devices[0].platform == "cpu":
        max_size = _MAX_CPU_CHUNK_WORK // min(step_count, partition.chunk_capacity.step_count)
        max_size = min(max_size, _MAX_CPU_CHECKPOINT_WORK // step_count if has_checkpoint else size)
        size = min(size, max(max_size, _MIN_CPU_BATCH_CHAINS) * len(devices))
    size = reduce_min(size * partition.worker_count) * jax.process_count()
    parts = np.array_split(batch.chain_indices, -(-len(batch.chain_indices) // size))
    return [batch._replace(chain_indices=chain_indices) for chain_indices in parts]
