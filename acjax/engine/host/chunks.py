"""A batch as a sequence of chunks. Each is built when it is needed, so memory does not grow with N."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from acjax.engine.chain.state import Chunk, PreparedProblem
from acjax.engine.host.windows import Windows
from acjax.ir.step_sizes import compute_step_sizes

# A window ends at every multiple of this, and a chunk only where a window does. So the measured error does not depend
# on the length of chunks, which varies with the device and the number of chains.
STEP_ALIGNMENT = 4096
type RecordValues = Float[np.ndarray, "chain step value"]  # from `Recorder.read_values`


class Batch(NamedTuple):
    """Chains of one problem that run, and are saved, together."""

    prepared: PreparedProblem
    chain_indices: Int[np.ndarray, " chain"]  # increasing
    record_steps: list[int]  # non-decreasing; the last ends the run
    windows: Windows | None = None
    is_coarse: bool = False  # whether only a few norms are taken
    coarse_values: RecordValues | None = None  # from a coarse pass, to be refined in place

    @property
    def n(self) -> float:
        return self.prepared.problem.n


class ChunkCapacity(NamedTuple):
    """The size of a chunk's arrays."""

    step_count: int  # a multiple of STEP_ALIGNMENT
    window_count: int
    line_size: int
    schedule_count: int

    def make_empty_chunk(self) -> Chunk:
        """Return a chunk of no steps."""
        return Chunk(
            np.zeros(self.window_count + 2, np.int32),
            np.zeros(self.step_count * self.schedule_count),
            np.zeros(self.window_count * self.line_size) if self.line_size else None,
            np.zeros(1, np.int32),
        )


def iterate_chunks(batch: Batch, capacity: ChunkCapacity) -> Iterator[tuple[int, Chunk]]:
    """Yield each chunk with the step that it reaches. A chunk ends at each of the batch's record steps."""
    edge_source = batch.windows.iterate_edges() if batch.windows else iter(())
    pending_edges, step = np.zeros(0, np.int64), 0
    if not batch.record_steps[0]:
        yield 0, capacity.make_empty_chunk()
    for record_step in batch.record_steps:
        while step < record_step:
            aligned_step = step // STEP_ALIGNMENT * STEP_ALIGNMENT
            end = min(record_step, aligned_step + capacity.step_count)
            while len(pending_edges) < capacity.window_count and (not len(pending_edges) or pending_edges[-1] < end):
                new_edges = next(edge_source, np.array([batch.record_steps[-1]]))
                last_edge = int(pending_edges[-1]) if len(pending_edges) else step
                pending_edges = np.append(pending_edges, new_edges[new_edges > last_edge])
            aligned_edges = np.array([step, *range(aligned_step + STEP_ALIGNMENT, end, STEP_ALIGNMENT), end])
            edges = np.union1d(pending_edges[pending_edges < end], aligned_edges)[: capacity.window_count + 1]
            step = int(edges[-1])
            pending_edges = pending_edges[pending_edges > step]
            yield step, _build_chunk(batch, capacity, edges)


def _build_chunk(batch: Batch, capacity: ChunkCapacity, edges: np.ndarray) -> Chunk:
    def pad_array(values: np.ndarray, template: np.ndarray) -> np.ndarray:
        template[: values.size] = values.ravel()
        return template

    empty = capacity.make_empty_chunk()
    step_sizes = compute_step_sizes(batch.prepared.problem, np.arange(edges[0], edges[-1]) / batch.n)
    return Chunk(
        pad_array(np.append(len(edges) - 1, edges - edges[0]), np.asarray(empty.edges)),
        pad_array(step_sizes, np.asarray(empty.step_sizes)),
        pad_array(batch.windows.compute_lines(edges), np.asarray(empty.lines)) if batch.windows else None,
        np.array([batch.is_coarse], np.int32),
    )
