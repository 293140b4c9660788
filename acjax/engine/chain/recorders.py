"""What is recorded of a chain. A recorder is hashable, and is part of the compilation key."""

import dataclasses
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from acjax.array_types import AnyArray
from acjax.engine.chain.distance import L2Sums, Line, get_line_size, select_larger
from acjax.engine.chain.loops import Loops
from acjax.engine.chain.state import ChainState, Chunk
from acjax.engine.chain.step import Memory, Write
from acjax.ir.spec import AlgorithmSpec

_COARSE_STRIDE = 128  # steps


class Window(NamedTuple):
    """The window of a chunk that a chain is in."""

    loops: Loops
    chunk: Chunk
    window_index: Array
    first_step: Array


@dataclasses.dataclass(frozen=True)
class Recorder:
    """Records the parameters, which are in a chain's memory.

    A subclass records something else by accumulating a carry, any pytree, as the chain runs.
    """

    spec: AlgorithmSpec

    @property
    def line_size(self) -> int:
        """The length of each window's entry in `Chunk.lines`, or 0 if it reads none."""
        return 0

    def make_initial_statistics(self) -> np.ndarray | None:
        """Return `ChainState.statistics` at step 0."""
        return None

    def unpack_statistics(self, loops: Loops, statistics: AnyArray | None) -> PyTree:
        """Return the carry at the start of a chunk."""

    def start_window(self, window: Window, carry: PyTree, memory: Memory) -> PyTree:
        """Return the carry at the start of a window. It may add fields that only this window needs."""
        return carry

    def end_window(self, carry: PyTree) -> PyTree:
        """Return the carry at the end of a window, without those fields."""
        return carry

    def record_step(self, window: Window, carry: PyTree, i: Array, memory: Memory, writes: list[Write]) -> PyTree:
        """Return the carry after step `i` of the window, whose `writes` are already in `memory`."""
        return carry

    def pack_statistics(self, carry: PyTree) -> Array | None:
        """Return `ChainState.statistics` at the end of a chunk."""
        return None

    def read_values(self, state: ChainState) -> Float[np.ndarray, "*batch value"]:
        """Return the recorded values of chains, on the host."""
        return np.asarray(state.memory)[..., : self.spec.parameter_count]


class ErrorRecord(NamedTuple):
    """The errors of chains at their record steps. The total is the sum of the tables' distances."""

    sup: Float[np.ndarray, "chain step"]  # of the total, over every step so far
    table_sups: Float[np.ndarray, "chain step table"]
    distance: Float[np.ndarray, "chain step"]  # the total at that step

    @classmethod
    def from_values(cls, values: Float[np.ndarray, "chain step value"]) -> Self:
        """Name the parts of what `SupErrorRecorder` recorded, without copying them."""
        return cls(values[..., 0], values[..., 1:-1], values[..., -1])


class _ErrorCarry(NamedTuple):
    sup: Array
    table_sups: list[Array]
    distance: Array
    bounds: list[Array]  # on each table's distance, where norms are skipped
    sums: list[L2Sums]  # for the l2 norm, within a window

    def add_distances(self, distances: list[Array]) -> _ErrorCarry:
        total = sum(distances[1:], distances[0])
        table_sups = [select_larger(*pair) for pair in zip(self.table_sups, distances, strict=True)]
        return self._replace(sup=select_larger(self.sup, total), table_sups=table_sups, distance=total)


@dataclasses.dataclass(frozen=True)
class SupErrorRecorder(Recorder):
    """Records the running sup of the distance from the ODE, over every step."""

    norm: str

    @property
    def line_size(self) -> int:
        return get_line_size(self.spec)

    def make_initial_statistics(self) -> np.ndarray:
        return np.zeros(len(self.spec.tables) + 2)

    def unpack_statistics(self, loops: Loops, statistics: AnyArray | None) -> _ErrorCarry:
        sup, *table_sups, distance = jnp.asarray(statistics)
        bounds = [jnp.float64(jnp.inf) for _ in table_sups if loops.conditional]
        return _ErrorCarry(sup, table_sups, distance, bounds, sums=[])

    def start_window(self, window: Window, carry: _ErrorCarry, memory: Memory) -> _ErrorCarry:
        line, tables = self._make_line(window), self.spec.tables if self.norm == "l2" else ()
        return carry._replace(sums=[line.compute_sums(table, memory) for table in tables])

    def end_window(self, carry: _ErrorCarry) -> _ErrorCarry:
        return carry._replace(sums=[])

    def record_step(
        self, window: Window, carry: _ErrorCarry, i: Array, memory: Memory, writes: list[Write]
    ) -> _ErrorCarry:
        line, k = self._make_line(window), i.astype(float)
        if self.norm == "l2":
            sums = [line.update_sums(*pair) for pair in zip(carry.sums, writes, strict=True)]
            distances = [line.compute_l2_distance(j, table_sums, k) for j, table_sums in enumerate(sums)]
            return carry._replace(sums=sums).add_distances(distances)

        def measure_distances(_: Array, carry: _ErrorCarry) -> _ErrorCarry:
            distances = [line.compute_distance(table, memory, k) for table in self.spec.tables]
            return carry._replace(bounds=distances if carry.bounds else []).add_distances(distances)

        if not window.loops.conditional:
            return measure_distances(i, carry)
        carry = carry._replace(bounds=[line.update_bound(j, carry.bounds[j], w, k) for j, w in enumerate(writes)])
        is_needed = _is_norm_needed(window.chunk, window.first_step + i + 1, carry)
        return window.loops.conditional(is_needed.astype(jnp.int32), measure_distances, carry)

    def pack_statistics(self, carry: _ErrorCarry) -> Array:
        return jnp.stack([carry.sup, *carry.table_sups, carry.distance])

    def read_values(self, state: ChainState) -> np.ndarray:
        return np.asarray(state.statistics)

    def _make_line(self, window: Window) -> Line:
        assert window.chunk.lines is not None
        return Line(self.spec, self.norm, window.loops.over_entries, window.chunk.lines, window.window_index)


def _is_norm_needed(chunk: Chunk, step_count: Array, carry: _ErrorCarry) -> Array:
    """Return whether the distance after `step_count` steps could raise a sup, is on a coarse pass, or is the last."""
    could_increase = sum(carry.bounds[1:], carry.bounds[0]) > carry.sup
    for bound, sup in zip(carry.bounds, carry.table_sups, strict=True):
        could_increase |= bound > sup
    is_due = jnp.where(chunk.is_coarse[0], step_count % _COARSE_STRIDE == 0, could_increase)
    return is_due | (step_count == chunk.load_step_count())
