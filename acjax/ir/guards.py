"""Run-time checks of a user's functions, as traced predicates. A spec with no `code_hash` skips them all."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from acjax.algorithms.interface import RowFunction, VariableReader
from acjax.checks import ROW_SUM_TOLERANCE
from acjax.ir.index_checks import Taint, clip_index, find_taint, is_in_range
from acjax.ir.memory import ArrayView, Index, VariableNamespace
from acjax.ir.spec import AlgorithmSpec, VariableSpec

_MAX_PROBABILITY_DISTORTION = 1e-3


class _ClippedView(ArrayView):
    """A view that clips its indices, so that no read leaves the memory, and marks them for `find_taint`."""

    def __init__(self, view: ArrayView, name: str, violations: list[str]) -> None:
        super().__init__(view.memory, view.offset, view.shape)
        self.name, self.violations = name, violations

    def load_entry(self, index: Index) -> Array:
        if not any(isinstance(i, jax.core.Tracer) for i in index) and not is_valid_index(index, self.shape):
            self.violations.append(f"p.{self.name}[{', '.join(map(str, index))}], outside its shape {self.shape}")
        return super().load_entry(tuple(clip_index(i, size) for i, size in zip(index, self.shape, strict=False)))


def is_valid_index(index: Index, shape: tuple[int, ...]) -> bool:
    """Return whether a concrete `index` addresses an array of `shape`. Only a constant may be negative."""
    with jax.ensure_compile_time_eval():
        return all(
            bool(is_in_range(i, size)) if isinstance(i, Array) else -size <= i < size
            for i, size in zip(index, shape, strict=False)
        )


def clip_reader(p: VariableReader, violations: list[str] | None = None) -> VariableReader:
    """Return `p` with clipped views. Reads at concrete out-of-range indices are described in `violations`."""
    violations = [] if violations is None else violations

    def clip_leaf(name: str, leaf: object) -> object:
        return _ClippedView(leaf, name, violations) if isinstance(leaf, ArrayView) else leaf

    return VariableNamespace(
        {name: jax.tree.map(functools.partial(clip_leaf, name), value) for name, value in vars(p).items()}
    )


def find_row_taint(function: Callable[..., object], row_count: int, p: VariableReader, x: Array, *rest: Array) -> Taint:
    """Return whether a behaviour, policy, critic or cache reads out of range for row `x`."""
    return find_taint(functools.partial(function, clip_reader(p)), (x, *rest), [row_count, *(None for _ in rest)])


def call_guarded_row(spec: AlgorithmSpec, function: RowFunction, p: VariableReader, x: Array) -> Array:
    """Return the row `function(p, x)`, or NaN if it reads out of range."""
    if function not in spec.guarded:
        return jnp.asarray(function(p, x), float)
    taint = find_row_taint(function, spec.state_count, p, x)
    return replace_tainted(taint, jnp.asarray(function(clip_reader(p), x), float))


def call_guarded_cache(
    spec: AlgorithmSpec, table: VariableSpec, p: VariableReader, x: Array, row: Array
) -> tuple[dict[str, Array], Taint]:
    """Return the cached values of row `x` of `table`, and whether computing them reads out of range."""
    assert table.cache is not None
    if table.cache not in spec.guarded:
        return dict(table.cache(p, x, row)), None
    return dict(table.cache(clip_reader(p), x, row)), find_row_taint(table.cache, table.shape[0], p, x, row)


def replace_tainted(taint: Taint, values: Array) -> Array:
    """Replace `values` by NaN where `taint` is set."""
    return values if taint is None else jnp.where(taint, jnp.nan, values)


def is_distribution(row: Float[Array, " action"]) -> Bool[Array, ""]:
    """Return whether the negative entries and the error of the sum are together within rounding. False for NaN."""
    total = row.sum()
    return jnp.abs(total - 1) + (jnp.abs(row).sum() - total) <= ROW_SUM_TOLERANCE


def normalize_rows(rows: Float[Array, "state action"]) -> Float[Array, "state action"]:
    """Remove the rounding that `is_distribution` accepts."""
    rows = jnp.where(rows < 0, 0.0, rows)
    return rows / rows.sum(-1, keepdims=True)


def compute_sampling_total(row: Float[Array, " action"]) -> Array:
    """Return the total against which to invert the distribution function of `row`.

    With a total of 1 the last action absorbs the error of the row's sum. That is harmless unless its own
    probability is about as small as the error, or zero.
    """
    total = row.sum()
    return jnp.where(jnp.abs(total - 1) > _MAX_PROBABILITY_DISTORTION * row[len(row) - 1], total, 1.0)
