"""The distance of one chain from the ODE, within a window of steps.

There the ODE is a line: anchor + k slope after the window's step k = 0, 1, ... With e = parameters - anchor, the
squared l2 distance is |e|^2 - 2 k <e, slope> + k^2 |slope|^2, and a step changes only a few terms of the first two
sums. The other norms read every parameter, but a step can raise them only by what it writes and the ODE moves.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from acjax.array_types import AnyArray, IntScalar
from acjax.engine.chain.loops import Loop
from acjax.engine.chain.step import Memory, Write
from acjax.ir.memory import load_slice
from acjax.ir.spec import AlgorithmSpec, VariableSpec

SCALED_L2 = "scaled_l2"  # the l2 norm of values whose squares leave the range of float64; it reads every parameter


class L2Sums(NamedTuple):
    """The two sums of one table that the l2 distance needs."""

    square: Array  # |e|^2
    cross: Array  # <e, slope>


def get_line_size(spec: AlgorithmSpec) -> int:
    """Return the length of a window's line: the anchor, the slope, then each table's speed.

    The speed is |slope|^2 for the l2 norm. For the others it is the ODE's largest change in one step.
    """
    return 2 * spec.parameter_count + len(spec.tables)


def select_larger(current: Array, new: Array) -> Array:
    """Return the maximum in one instruction. A NaN in `new` propagates."""
    return jnp.where(current > new, current, new)


class Line(NamedTuple):
    """The ODE within one window."""

    spec: AlgorithmSpec
    norm: str
    entry_loop: Loop | None
    lines: AnyArray  # of the whole chunk
    window_index: Array

    def compute_sums(self, table: VariableSpec, memory: Memory) -> L2Sums:
        """Compute a table's sums from all of its entries."""

        def compute_terms(start: IntScalar, count: int) -> list[Array]:
            e = load_slice(memory, start, count) - self._load_anchor(start, count)
            return [e * e, e * self._load_slope(start, count)]

        return L2Sums(*self._reduce_table(table, compute_terms, jnp.sum, jnp.add))

    def update_sums(self, sums: L2Sums, write: Write) -> L2Sums:
        """Return the sums after `write`."""
        change, e = write.new - write.old, write.old - self._load_anchor(write.start, len(write.old))
        slope = self._load_slope(write.start, len(write.old))
        return L2Sums(sums.square + (change * (e + e + change)).sum(), sums.cross + (change * slope).sum())

    def compute_l2_distance(self, table_index: int, sums: L2Sums, k: Array) -> Array:
        """Return a table's l2 distance after step `k`."""
        return jnp.sqrt(jnp.abs(sums.square + k * (k * self._load_speed(table_index) - 2 * sums.cross)))

    def compute_distance(self, table: VariableSpec, memory: Memory, k: Array) -> Array:
        """Return a table's distance in the l1, the max or the scaled l2 norm."""

        def load_differences(start: IntScalar, count: int) -> list[Array]:
            return [self._compute_differences(load_slice(memory, start, count), start, k)]

        if self.norm == "l1":
            return self._reduce_table(table, load_differences, jnp.sum, jnp.add)[0]
        largest = self._reduce_table(table, load_differences, _reduce_nonnegative_max, jnp.maximum)[0]
        if self.norm == "max":
            return largest
        scale = jnp.where(largest > 0, largest, 1.0)
        squares = self._reduce_table(table, lambda *span: [(load_differences(*span)[0] / scale) ** 2], jnp.sum, jnp.add)
        return largest * jnp.sqrt(squares[0])

    def update_bound(self, table_index: int, bound: Array, write: Write, k: Array) -> Array:
        """Return an upper bound on `compute_distance`, given one for the previous step."""
        old, new = (self._compute_differences(values, write.start, k) for values in (write.old, write.new))
        bound += self._load_speed(table_index)
        if self.norm == SCALED_L2:
            return bound + jnp.abs(write.new - write.old).sum()
        return bound + (new - old).sum() if self.norm == "l1" else select_larger(bound, _reduce_nonnegative_max(new))

    def _load_anchor(self, start: IntScalar, count: int) -> Array:
        return load_slice(self.lines, self.window_index * get_line_size(self.spec) + start, count)

    def _load_slope(self, start: IntScalar, count: int) -> Array:
        return self._load_anchor(self.spec.parameter_count + start, count)

    def _load_speed(self, table_index: int) -> Array:
        return self._load_anchor(2 * self.spec.parameter_count + table_index, 1)[0]

    def _compute_differences(self, values: Array, start: IntScalar, k: Array) -> Array:
        return jnp.abs(values - self._load_anchor(start, len(values)) - k * self._load_slope(start, len(values)))

    def _reduce_table(
        self,
        table: VariableSpec,
        compute_terms: Callable[[IntScalar, int], list[Array]],
        reduce: Callable[[Array], Array],
        combine: Callable[[Array, Array], Array],
    ) -> list[Array]:
        """Reduce each kind of term over a table: at once with `reduce`, or entry by entry with `combine`."""
        if not self.entry_loop:
            return [reduce(term) for term in compute_terms(table.offset, table.size)]

        def add_entry(i: Array, totals: list[Array]) -> list[Array]:
            return [combine(*pair) for pair in zip(totals, compute_terms(table.offset + 1 + i, 1), strict=True)]

        return [total[0] for total in self.entry_loop(table.size - 1, add_entry, compute_terms(table.offset, 1))]


def _reduce_nonnegative_max(values: Array) -> Array:
    # Non-negative floats are ordered as their bits are, and only a maximum of integers is vectorised.
    return lax.bitcast_convert_type(lax.bitcast_convert_type(values, jnp.int64).max(), jnp.float64)
