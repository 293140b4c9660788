"""Running a traced function one scalar at a time, as a GPU thread does.

Small arrays become NumPy arrays of scalar tracers, and large ones stay in a `ScalarMemory`. This is how
the kernel runs the very function that the scan runs, with users' rows in ordinary `jax.numpy`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from acjax.array_types import IntScalar
from acjax.ir.interpreter import Atom, Value, apply_primitive, interpret_jaxpr

type _Combine = Callable[[Value, Value], Value]
type _Params = Mapping[str, Value]


class UnsupportedOperationError(ValueError):
    """The function uses something that has no scalar form here."""


@dataclasses.dataclass(frozen=True)
class ScalarMemory:
    """A flat array that is read and written in place, one entry at a time."""

    load: Callable[[IntScalar], Array]
    store: Callable[[IntScalar, Array], None]


def pack_scalars(items: Sequence[Value], shape: tuple[int, ...]) -> np.ndarray:
    """Arrange scalars as an array, without NumPy trying to convert them."""
    return np.fromiter(items, object, len(items)).reshape(shape)


def evaluate_scalarized(
    function: Callable[..., object], shapes: Sequence[object], arguments: Sequence[ScalarMemory | np.ndarray]
) -> list[Value]:
    """Apply `function`, traced on `shapes`, to flat `arguments`. Return its flat results."""
    closed = jax.make_jaxpr(function)(*shapes)
    jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)
    return interpret_jaxpr(closed.replace(jaxpr=jaxpr), arguments, _evaluate_equation)


def _get_aval(atom: Atom) -> Value:
    return atom.aval


def _convert_to_scalars(value: Value, aval: Value) -> Value:
    if isinstance(value, ScalarMemory) or (isinstance(value, np.ndarray) and value.dtype == object):
        return value
    return pack_scalars(list(np.asarray(value, aval.dtype).ravel()), aval.shape)


def _map_scalars(function: Callable[..., Value], *arrays: np.ndarray) -> np.ndarray:
    arrays = np.broadcast_arrays(*arrays)
    return pack_scalars(
        [function(*items) for items in zip(*(array.flat for array in arrays), strict=True)], arrays[0].shape
    )


def _evaluate_equation(eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    name = eqn.primitive.name
    operands = [_convert_to_scalars(value, atom.aval) for value, atom in zip(operands, eqn.invars, strict=True)]
    if name in _DATA_MOVEMENTS:
        result = _DATA_MOVEMENTS[name](eqn.params, *operands)
        parts = result if isinstance(result, list) else [result]
        return [part.reshape(_get_aval(atom).shape) for part, atom in zip(parts, eqn.outvars, strict=True)]
    if name in _EQUATION_RULES:
        return _EQUATION_RULES[name](eqn, *operands)
    if name in _REDUCTIONS:
        return [_reduce_axes(_REDUCTIONS[name], operands[0], eqn.params["axes"])]
    if name in _DECOMPOSITIONS or name in _ELEMENTWISE:
        return [_map_scalars(_DECOMPOSITIONS.get(name) or (lambda *items: apply_primitive(eqn, items)[0]), *operands)]
    raise UnsupportedOperationError(f"the algorithm uses the operation {name}, which the kernel lacks")


def _reduce_axes(combine: _Combine, array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    result_shape = tuple(size for axis, size in enumerate(array.shape) if axis not in axes)
    rows = np.moveaxis(array, axes, range(-len(axes), 0)).reshape(int(np.prod(result_shape)), -1)
    return pack_scalars([functools.reduce(combine, row) for row in rows], result_shape)


def _broadcast_array(params: _Params, array: np.ndarray) -> np.ndarray:
    sizes = dict(zip(params["broadcast_dimensions"], array.shape, strict=True))
    return np.broadcast_to(array.reshape([sizes.get(i, 1) for i in range(len(params["shape"]))]), params["shape"])


def _slice_array(params: _Params, array: np.ndarray) -> np.ndarray:
    strides = params["strides"] or [1] * array.ndim
    bounds = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
    index: Value = (*(slice(*bound) for bound in bounds), ...)
    return array[index]


def _make_iota(params: _Params) -> np.ndarray:
    return pack_scalars(list(np.indices(params["shape"], params["dtype"])[params["dimension"]].flat), params["shape"])


def _load_dynamic_slice(eqn: JaxprEqn, source: Value, *starts: np.ndarray) -> list[np.ndarray]:
    sizes = eqn.params["slice_sizes"]
    if isinstance(source, ScalarMemory):
        return [pack_scalars([source.load(starts[0].item() + np.int32(i)) for i in range(sizes[0])], sizes)]
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        selected = source.take(range(size), axis)
        for i in range(1, source.shape[axis] - size + 1):
            select_later = functools.partial(lax.select, start.item() >= i)
            selected = _map_scalars(select_later, source.take(range(i, i + size), axis), selected)
        source = selected
    return [source]


def _store_dynamic_slice(eqn: JaxprEqn, memory: Value, values: np.ndarray, *starts: np.ndarray) -> list[ScalarMemory]:
    if not isinstance(memory, ScalarMemory):
        raise UnsupportedOperationError("the algorithm writes into a row with .at[], which the kernel lacks")
    for i, value in enumerate(values):
        memory.store(starts[0].item() + np.int32(i), value)
    return [memory]


def _run_while_loop(eqn: JaxprEqn, *operands: Value) -> list[Value]:
    params = eqn.params
    split = params["cond_nconsts"] + params["body_nconsts"]
    condition_inputs, body_inputs = operands[: params["cond_nconsts"]], operands[params["cond_nconsts"] : split]
    start = operands[split:]

    def flatten_carry(state: Sequence[Value]) -> list[list[Value]]:
        arrays = (_convert_to_scalars(value, atom.aval) for value, atom in zip(state, eqn.outvars, strict=True))
        return [[] if isinstance(array, ScalarMemory) else list(array.flat) for array in arrays]

    def unflatten_carry(carry: list[list[Value]]) -> list[Value]:
        return [
            old if isinstance(old, ScalarMemory) else pack_scalars(new, old.shape)
            for old, new in zip(start, carry, strict=True)
        ]

    end = lax.while_loop(
        lambda carry: interpret_jaxpr(
            params["cond_jaxpr"], [*condition_inputs, *unflatten_carry(carry)], _evaluate_equation
        )[0].item(),
        lambda carry: flatten_carry(
            interpret_jaxpr(params["body_jaxpr"], [*body_inputs, *unflatten_carry(carry)], _evaluate_equation)
        ),
        flatten_carry(start),
    )
    return unflatten_carry(end)


def _convert_dtype(eqn: JaxprEqn, array: np.ndarray) -> list[np.ndarray]:
    source, target = _get_aval(eqn.invars[0]).dtype, eqn.params["new_dtype"]
    target = np.dtype(np.int32) if target == np.uint32 else target  # indices are small, and Mosaic needs a sign

    def convert_scalar(x: Value) -> Value:
        if isinstance(x, np.generic):
            return x.astype(target)
        return lax.select(x, target.type(1), target.type(0)) if source == np.bool else x.astype(target)

    return [_map_scalars(convert_scalar, array)]


def _multiply_matrices(eqn: JaxprEqn, left: np.ndarray, right: np.ndarray) -> list[np.ndarray]:
    (left_axes, right_axes), batch = eqn.params["dimension_numbers"]
    if any(batch):
        raise UnsupportedOperationError("the algorithm uses a batched product, which the kernel lacks")
    left, right = (
        np.moveaxis(left, left_axes, range(len(left_axes))),
        np.moveaxis(right, right_axes, range(len(left_axes))),
    )
    contracted_shape = left.shape[: len(left_axes)]
    products = _map_scalars(lax.mul, left.reshape(*contracted_shape, -1, 1), right.reshape(*contracted_shape, 1, -1))
    return [_reduce_axes(lax.add, products, range(len(contracted_shape))).reshape(_get_aval(eqn.outvars[0]).shape)]


def _find_extremum_index(is_better: _Combine, eqn: JaxprEqn, array: np.ndarray) -> list[np.ndarray]:
    def select_better(best: Value, other: Value) -> Value:
        return jax.tree.map(functools.partial(lax.select, is_better(other[0], best[0])), other, best)

    index = _make_iota({"shape": array.shape, "dtype": eqn.params["index_dtype"], "dimension": eqn.params["axes"][0]})
    return [
        _map_scalars(
            lambda best: best[1],
            _reduce_axes(select_better, _map_scalars(lambda *pair: pair, array, index), eqn.params["axes"]),
        )
    ]


def _compute_power(x: Value, y: Value) -> Value:
    is_odd, is_integer = (jnp.abs(y / m - jnp.round(y / m)) == rest for m, rest in ((2.0, 0.5), (1.0, 0.0)))
    size = jnp.where(y == 0, 1.0, jnp.exp(y * jnp.log(jnp.where(is_integer, jnp.abs(x), x))))
    return jnp.where(is_odd & (x < 0), -size, size)


_DATA_MOVEMENTS: dict[str, Callable[..., Value]] = {
    "broadcast_in_dim": _broadcast_array,
    "concatenate": lambda params, *arrays: np.concatenate(arrays, params["dimension"]),
    "iota": _make_iota,
    "rev": lambda params, array: np.flip(array, params["dimensions"]),
    "slice": _slice_array,
    "split": lambda params, array: np.split(array, np.cumsum(params["sizes"])[:-1], params["axis"]),
    "stack": lambda params, *arrays: np.stack(arrays, params["axis"]),
    "transpose": lambda params, array: array.transpose(params["permutation"]),
    "unstack": lambda params, array: np.split(array, array.shape[params["axis"]], params["axis"]),
    **dict.fromkeys(["copy", "reshape", "squeeze", "stop_gradient"], lambda _, array: array),
}
_EQUATION_RULES: dict[str, Callable[..., list[Value]]] = {
    "argmax": functools.partial(_find_extremum_index, lax.gt),
    "argmin": functools.partial(_find_extremum_index, lax.lt),
    "convert_element_type": _convert_dtype,
    "dot_general": _multiply_matrices,
    "dynamic_slice": _load_dynamic_slice,
    "dynamic_update_slice": _store_dynamic_slice,
    "while": _run_while_loop,
}
_DECOMPOSITIONS: dict[str, Callable[..., Value]] = {
    "add_any": lax.add,
    "expm1": lambda x: jnp.exp(x) - 1,
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "log1p": lambda x: jnp.log(1 + x),
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "pow": _compute_power,
}
_REDUCTIONS: dict[str, _Combine] = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lambda x, y: lax.select(x > y, x, y),
    "reduce_min": lambda x, y: lax.select(x < y, x, y),
    "reduce_or": lax.bitwise_or,
    "reduce_prod": lax.mul,
    "reduce_sum": lax.add,
}
_ELEMENTWISE_NAMES = """
abs add and bitcast_convert_type clamp cos div eq erf exp exp2 ge gt integer_pow le log lt max min mul ne neg not or
rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sqrt square sub tanh xor
"""
_ELEMENTWISE = frozenset(_ELEMENTWISE_NAMES.split())
