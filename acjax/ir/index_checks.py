"""Detecting out-of-range indices in a user's function.

JAX clamps or drops such an index silently. Here a function's jaxpr is evaluated with a boolean taint beside each
value, set where the value derives from an out-of-range read. A read that `jnp.where` discards taints nothing.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from acjax.ir.interpreter import CALL_PARAMETERS, Atom, Value, apply_primitive, read_atoms

Taint = Array | None  # a scalar or the value's shape; None if provably clear
_CALL_PARAMETERS = CALL_PARAMETERS | {"remat2": "jaxpr"}
_DATA_MOVEMENTS = ("broadcast_in_dim", "concatenate", "reshape", "rev", "slice", "squeeze", "stack", "transpose")
# Primitives that mix the entries of an array and can keep its shape.
_MIXING_PREFIXES = ("cum", "sort", "dot_", "conv_", "scatter", "gather", "dynamic_", "pad", "fft", "custom_", "pure_")


def clip_index(index: Array | int, size: int) -> Array:
    """Clip `index` to [0, size), and mark it for `find_taint` as an index that must be in that range."""
    if isinstance(index, int | np.integer):
        index = index + size if index < 0 else index
        if 0 <= index < size:
            return jnp.int32(index)
    return _clip_marked_index(index, np.float64(size))


@jax.jit
def _clip_marked_index(index: Array, size: Array) -> Array:
    return jnp.where(is_in_range(index, size), index.astype(jnp.int32), 0)


def is_in_range(index: Array, size: Array | int) -> Array:
    """Return whether 0 <= index < size, for an index of any dtype."""
    return (index.astype(float) >= 0) & (index.astype(float) < size)


def find_taint(function: Callable[..., object], arguments: Sequence[Array], bounds: Sequence[int | None]) -> Taint:
    """Return whether the result of `function` depends on an out-of-range index; None if it provably never does.

    Args:
        bounds: for each argument, an exclusive upper bound if it is known to be a valid index.
    """
    closed = jax.make_jaxpr(lambda *arguments: function(*arguments))(*arguments)
    return _reduce_taints(_evaluate_jaxpr(closed, arguments, [None] * len(arguments), bounds)[1])


def _reduce_taints(taints: Sequence[Taint]) -> Taint:
    return merge_taints([None if taint is None else taint.any() for taint in taints])


def merge_taints(taints: Sequence[Taint]) -> Taint:
    """Return the elementwise union of `taints`."""
    present = [taint for taint in taints if taint is not None]
    return functools.reduce(jnp.logical_or, present) if present else None


def _evaluate_jaxpr(
    closed: ClosedJaxpr, arguments: Sequence[Value], argument_taints: Sequence[Taint], bounds: Sequence[int | None] = ()
) -> tuple[list[Value], list[Taint]]:
    """Return the outputs of a jaxpr and their taints."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *arguments], strict=True))
    taints = dict(zip(jaxpr.invars, argument_taints, strict=True))
    known_bounds = dict(zip(jaxpr.invars, bounds, strict=False))

    def look_up_atoms[T](mapping: dict[Var, T], atoms: Sequence[Atom]) -> list[T | None]:
        return [None if isinstance(atom, Literal) else mapping.get(atom) for atom in atoms]

    for eqn in jaxpr.eqns:
        if eqn.outvars:  # the others only have side effects, such as printing
            operands = (
                read_atoms(values, eqn.invars),
                look_up_atoms(taints, eqn.invars),
                look_up_atoms(known_bounds, eqn.invars),
            )
            results, result_taints = _evaluate_equation(eqn, *operands)
            values.update(zip(eqn.outvars, results, strict=True))
            taints.update(zip(eqn.outvars, result_taints, strict=True))
    return read_atoms(values, jaxpr.outvars), look_up_atoms(taints, jaxpr.outvars)


def _evaluate_equation(
    eqn: JaxprEqn, operands: list[Value], taints: list[Taint], bounds: list[int | None]
) -> tuple[list[Value], list[Taint]]:
    name = eqn.primitive.name
    if name == "jit" and eqn.params["name"] == "_clip_marked_index":
        index, size = operands
        is_proven = bounds[0] is not None and isinstance(eqn.invars[1], Literal) and bounds[0] <= size
        taint = None if is_proven else ~is_in_range(jnp.asarray(index), size)
        return [_clip_marked_index(index, size)], [merge_taints([taints[0], taint])]
    if name in _CALL_PARAMETERS:
        return _evaluate_jaxpr(eqn.params[_CALL_PARAMETERS[name]], operands, taints, bounds)
    results = apply_primitive(eqn, operands)
    if name in _CONTROL_FLOW:
        taint = _reduce_taints([*taints, _CONTROL_FLOW[name](eqn, operands)])
    else:
        taint = merge_taints([_propagate_taint(eqn, operands, taints), _find_read_taint(eqn, operands)])
    return results, [taint] * len(results)


def _find_read_taint(eqn: JaxprEqn, operands: list[Value]) -> Taint:
    """Return the taint from indexing a plain array."""
    if eqn.primitive.name == "dynamic_slice":
        array, *starts = operands
        if starts and jnp.result_type(starts[0]) == jnp.uint32:  # `memory.load_slice`, whose indices are marked
            return None
        traceback = eqn.source_info.traceback
        if traceback and any(frame.function_name.endswith("_IndexUpdateRef.get") for frame in traceback.frames):
            return None  # `.at[i].get(mode="clip")` has the same jaxpr as `[i]`
        limits = np.subtract(jnp.shape(array), eqn.params["slice_sizes"]) + 1
        return merge_taints([~is_in_range(jnp.asarray(i), int(n)) for i, n in zip(starts, limits, strict=True)])
    # Value other mode is the caller's explicit choice.
    if eqn.primitive.name == "gather" and eqn.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        fill = {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": True}
        return eqn.primitive.bind(jnp.zeros(jnp.shape(operands[0]), bool), operands[1], **eqn.params | fill)
    return None


def _propagate_taint(eqn: JaxprEqn, operands: list[Value], taints: list[Taint]) -> Taint:
    """Return the taint that an equation's result inherits from its operands."""
    name, shapes = eqn.primitive.name, [jnp.shape(operand) for operand in operands]
    if all(taint is None for taint in taints):
        return None

    def expand_taint(taint: Taint, shape: tuple[int, ...]) -> Array:
        return jnp.broadcast_to(False if taint is None else taint, shape)

    if name == "select_n":
        cases = [expand_taint(taint, shapes[1]) for taint in taints[1:]]
        return merge_taints([taints[0], lax.select_n(operands[0], *cases)])
    if name in _DATA_MOVEMENTS and (len(taints) > 1 or jnp.ndim(taints[0])):  # type: ignore[arg-type]
        return eqn.primitive.bind(*(expand_taint(*pair) for pair in zip(taints, shapes, strict=True)), **eqn.params)
    if name in ("dynamic_slice", "gather") and taints[0] is not None and taints[0].ndim:
        selected = eqn.primitive.bind(taints[0], *operands[1:], **eqn.params)
        return merge_taints([selected, _reduce_taints(taints[1:])])
    shape = eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    is_elementwise = len(eqn.outvars) == 1 and not name.startswith(_MIXING_PREFIXES) and {*shapes} <= {(), shape}
    return merge_taints(taints) if is_elementwise else _reduce_taints(taints)


def _evaluate_body(closed: ClosedJaxpr, arguments: Sequence[Value], has_reads: list[bool]) -> tuple[list[Value], Array]:
    results, taints = _evaluate_jaxpr(closed, arguments, [None] * len(arguments))
    taint = _reduce_taints(taints)
    has_reads.append(taint is not None)
    return results, jnp.asarray(False) if taint is None else taint


def _find_cond_taint(eqn: JaxprEqn, operands: list[Value]) -> Taint:
    has_reads: list[bool] = []
    taints = [_evaluate_body(branch, operands[1:], has_reads)[1] for branch in eqn.params["branches"]]
    return lax.select_n(jnp.asarray(operands[0]), *taints) if any(has_reads) else None


def _find_while_taint(eqn: JaxprEqn, operands: list[Value]) -> Taint:
    has_reads: list[bool] = []
    body_start = eqn.params["cond_nconsts"]
    carry_start = body_start + eqn.params["body_nconsts"]

    def evaluate_condition(carry: list[Value]) -> tuple[list[Value], Array]:
        return _evaluate_body(eqn.params["cond_jaxpr"], [*operands[:body_start], *carry], has_reads)

    def run_iteration(state: tuple[list[Value], Array]) -> tuple[list[Value], Array]:
        arguments = [*operands[body_start:carry_start], *state[0]]
        carry, taint = _evaluate_body(eqn.params["body_jaxpr"], arguments, has_reads)
        return carry, state[1] | taint | evaluate_condition(carry)[1]

    start = operands[carry_start:]
    taint = lax.while_loop(
        lambda state: evaluate_condition(state[0])[0][0], run_iteration, (start, evaluate_condition(start)[1])
    )[1]
    return taint if any(has_reads) else None


def _find_scan_taint(eqn: JaxprEqn, operands: list[Value]) -> Taint:
    has_reads: list[bool] = []
    body = eqn.params["jaxpr"]

    # The parameters that hold these counts differ between JAX versions. Scanned arrays have an extra axis.
    def count_unscanned(outer: Sequence[Value], inner: Sequence[Value]) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

    carry_count, scanned_start = (
        count_unscanned(eqn.outvars, body.out_avals),
        count_unscanned(eqn.invars, body.in_avals),
    )
    carry_start = scanned_start - carry_count

    def run_iteration(carry: list[Value], items: list[Value]) -> tuple[list[Value], Array]:
        results, taint = _evaluate_body(body, [*operands[:carry_start], *carry, *items], has_reads)
        return results[:carry_count], taint

    start, scanned = operands[carry_start:scanned_start], operands[scanned_start:]
    taints = lax.scan(run_iteration, start, scanned, eqn.params["length"], eqn.params["reverse"])[1]
    return taints.any() if any(has_reads) else None


_CONTROL_FLOW = {"cond": _find_cond_taint, "while": _find_while_taint, "scan": _find_scan_taint}
