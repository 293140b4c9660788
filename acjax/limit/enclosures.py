"""Interval arithmetic on the jaxpr of a function of t, to find every time at which it is not smooth.

Sampling a function can miss a narrow pulse. But the operand of the comparison or of the exponential that
causes it varies slowly, so each primitive is tested on the range of its operands instead.

Arrays have the axes [*shape, sample, interval]. Booleans and integers are held as floats.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from numpy.typing import ArrayLike

from acjax.array_types import AnyArray
from acjax.ir.interpreter import apply_primitive, interpret_jaxpr

_Elementwise = Callable[[np.ndarray], np.ndarray]

_SAMPLE_FRACTIONS = np.linspace(0, 1, 9)[:, None]
_EPSILON = np.finfo(float).eps
_MAX_OPERAND_WIDTH, _MAX_OPERAND_RATIO, _MAX_POLYNOMIAL_DEGREE = 3.0, 4.0, 6
_MAX_GROUP_ELEMENTS, _MAX_SCAN_LENGTH = 1_000_000, 1000


class Enclosure(NamedTuple):
    """A value over intervals of t."""

    samples: np.ndarray  # at equally spaced times, both ends included
    low: np.ndarray
    high: np.ndarray
    unresolved: np.ndarray  # whether it may have a jump, a kink or a feature far narrower than the interval


type _Rule = Callable[..., Enclosure]
type _Predicate = Callable[[Enclosure], np.ndarray]
type _Operand = Enclosure | AnyArray  # an array is constant in t


def _get_aval(atom: Var | Literal) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def _enclose_constant(value: ArrayLike | Enclosure) -> Enclosure:
    if isinstance(value, Enclosure):
        return value
    array = np.asarray(value, float)[..., None, None]
    return Enclosure(array, array, array, np.zeros(array.shape, bool))


def _make_enclosure(samples: np.ndarray, low: np.ndarray, high: np.ndarray, unresolved: np.ndarray) -> Enclosure:
    # A constant is resolved whatever its operands do. NaN bounds stand for a value that is undefined throughout.
    return Enclosure(samples, low, high, unresolved & (low < high))


def _tighten_bounds(x: Enclosure) -> Enclosure:
    """Bound a resolved value by its samples: interval arithmetic overestimates when operands are correlated."""
    curvature = np.abs(np.diff(x.samples, 2, axis=-2)).max(-2, keepdims=True)
    margin = np.maximum(curvature - 4 * _EPSILON * np.abs(x.samples).max(-2, keepdims=True), 0)
    low, high = x.samples.min(-2, keepdims=True) - margin, x.samples.max(-2, keepdims=True) + margin
    is_tighter_low, is_tighter_high = ~x.unresolved & (low > x.low), ~x.unresolved & (high < x.high)
    return x._replace(low=np.where(is_tighter_low, low, x.low), high=np.where(is_tighter_high, high, x.high))


def _apply_binary(function: np.ufunc, a: Enclosure, b: Enclosure, unresolved: np.ndarray) -> Enclosure:
    """Apply a function that is monotone in each operand."""
    corners = [function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    low, high = functools.reduce(np.fmin, corners), functools.reduce(np.fmax, corners)
    result = _make_enclosure(function(a.samples, b.samples), low, high, unresolved)
    return _tighten_bounds(result) if min(a.samples.shape[-2], b.samples.shape[-2]) > 1 else result


def _get_min_magnitude(x: Enclosure) -> np.ndarray:
    return np.abs(np.clip(0, x.low, x.high))


def _is_wide(x: Enclosure) -> np.ndarray:
    """Return whether the range of `x` is too wide for an exponential or a sigmoid. Their tails allow wider ranges."""
    return x.high - x.low > _MAX_OPERAND_WIDTH + _get_min_magnitude(x) / 4


def _is_near_zero(x: Enclosure) -> np.ndarray:
    """Return whether `x` comes close to 0 compared with its range, where powers and logarithms are singular."""
    return x.high - x.low > (_MAX_OPERAND_RATIO - 1) * _get_min_magnitude(x)


def _add(a: Enclosure, b: Enclosure) -> Enclosure:
    rounding = _EPSILON * np.abs(np.clip(0, a.low + b.low, a.high + b.high))
    first, second = (x.unresolved & ~(x.high - x.low < rounding) for x in (a, b))
    return _apply_binary(np.add, a, b, first | second)


def _negate(x: Enclosure) -> Enclosure:
    return Enclosure(-x.samples, -x.high, -x.low, x.unresolved)


def _subtract(a: Enclosure, b: Enclosure) -> Enclosure:
    return _add(a, _negate(b))


def _multiply(a: Enclosure, b: Enclosure) -> Enclosure:
    return _apply_binary(np.multiply, a, b, a.unresolved | b.unresolved)


def _divide(a: Enclosure, b: Enclosure) -> Enclosure:
    x = _apply_binary(np.divide, a, b, a.unresolved | b.unresolved | _is_near_zero(b))
    pole = (b.low < 0) & (b.high >= 0) & ((a.low < 0) | (a.high > 0))
    return Enclosure(x.samples, np.where(pole, -np.inf, x.low), np.where(pole, np.inf, x.high), x.unresolved | pole)


def _raise_to_power(base: Enclosure, exponent: Enclosure) -> Enclosure:
    bases = base.low, base.high, np.clip(0, base.low, base.high)
    corners = [x**y for x in bases for y in (exponent.low, exponent.high)]
    low, high = functools.reduce(np.fmin, corners), functools.reduce(np.fmax, corners)
    low = np.where((base.low < 0) & (base.high >= 0) & (exponent.low < 0), -np.inf, low)
    polynomial = (exponent.low == exponent.high) & np.isin(exponent.low, range(_MAX_POLYNOMIAL_DEGREE + 1))
    logarithm = base._replace(low=np.log(np.minimum(abs(low), abs(high))), high=np.log(np.maximum(abs(low), abs(high))))
    unresolved = base.unresolved | exponent.unresolved | ~polynomial & (_is_near_zero(base) | _is_wide(logarithm))
    return _make_enclosure(base.samples**exponent.samples, low, high, unresolved)


def _apply_increasing(function: _Elementwise, is_unresolved: _Predicate, x: Enclosure) -> Enclosure:
    return _make_enclosure(function(x.samples), function(x.low), function(x.high), x.unresolved | is_unresolved(x))


def _apply_staircase(function: _Elementwise, x: Enclosure) -> Enclosure:
    return _apply_increasing(function, lambda x: x.low < x.high, x)


def _apply_logarithm(function: np.ufunc, pole: float, x: Enclosure) -> Enclosure:
    singular = _is_near_zero(_subtract(x, _enclose_constant(pole)))
    return _apply_increasing(function, lambda _: singular, x._replace(low=np.maximum(x.low, pole)))


def _apply_sinusoid(function: np.ufunc, peak: float, x: Enclosure) -> Enclosure:
    def contains(phase: float) -> np.ndarray:
        return np.floor((x.high - phase) / math.tau) >= np.ceil((x.low - phase) / math.tau)

    varies, ends = x.low < x.high, (function(x.low), function(x.high))
    low = np.where(varies & contains(peak + math.pi), -1, np.minimum(*ends))
    high = np.where(varies & contains(peak), 1, np.maximum(*ends))
    return _make_enclosure(function(x.samples), low, high, x.unresolved | (x.high - x.low > _MAX_OPERAND_WIDTH))


def _take_maximum(a: Enclosure, b: Enclosure) -> Enclosure:
    difference = _subtract(a, b)
    unresolved = np.where(difference.low >= 0, a.unresolved, b.unresolved | (difference.high > 0))
    samples, low, high = (np.maximum(x, y) for x, y in zip(a[:3], b[:3], strict=True))
    return _make_enclosure(samples, low, high, unresolved)


def _take_minimum(a: Enclosure, b: Enclosure) -> Enclosure:
    return _negate(_take_maximum(_negate(a), _negate(b)))


def _take_absolute(x: Enclosure) -> Enclosure:
    kink = (x.low < 0) & (x.high > 0)
    return Enclosure(np.abs(x.samples), _get_min_magnitude(x), np.maximum(-x.low, x.high), x.unresolved | kink)


def _take_remainder(a: Enclosure, b: Enclosure) -> Enclosure:
    samples, low, high = (np.fmod(x, b.low) for x in a[:3])
    period = np.maximum(-b.low, b.high)
    if b.samples.shape[-2] > 1:
        return _subtract(a, _multiply(b, _apply_staircase(np.trunc, _divide(a, b))))
    wraps = (a.high - a.low) - (high - low) > period / 2
    low, high = np.where(wraps, -period * (a.low < 0), low), np.where(wraps, period * (a.high > 0), high)
    return _make_enclosure(samples, low, high, a.unresolved | wraps)


def _enclose_predicate(samples: np.ndarray, always: np.ndarray, sometimes: np.ndarray) -> Enclosure:
    return Enclosure(samples * 1.0, always * 1.0, sometimes * 1.0, sometimes & ~always)


def _compare_order(function: np.ufunc, a: Enclosure, b: Enclosure) -> Enclosure:
    difference = _subtract(a, b)
    first, second = function(difference.low, 0), function(difference.high, 0)
    return _enclose_predicate(function(a.samples, b.samples), first & second, first | second)


def _compare_equal(a: Enclosure, b: Enclosure) -> Enclosure:
    _, low, high, _ = _subtract(a, b)
    return _enclose_predicate(a.samples == b.samples, (low == 0) & (high == 0), (low <= 0) & (high >= 0))


def _invert(x: Enclosure) -> Enclosure:
    return Enclosure(1 - x.samples, 1 - x.high, 1 - x.low, x.unresolved)


def _select_case(index: Enclosure, *cases: Enclosure) -> Enclosure:
    samples, low, high, unresolved = np.array(np.nan), np.array(np.nan), np.array(np.nan), index.unresolved
    for number, case in enumerate(cases):
        active = (index.low <= number) & (number <= index.high)
        samples = np.where(index.samples == number, case.samples, samples)
        unbounded = np.isnan(case.low) & (index.low < index.high)  # so that an interval of NaN is located and reported
        low = np.where(active, np.fmin(low, np.where(unbounded, -np.inf, case.low)), low)
        high = np.where(active, np.fmax(high, np.where(unbounded, np.inf, case.high)), high)
        unresolved = unresolved | active & case.unresolved
    return _make_enclosure(samples, low, high, unresolved)


def _broadcast_fields(x: Enclosure, shape: tuple[int, ...], interval_count: int) -> Enclosure:
    counts = len(_SAMPLE_FRACTIONS), 1, 1, 1
    return Enclosure(*(np.broadcast_to(f, (*shape, k, interval_count)) for f, k in zip(x, counts, strict=True)))


def _reduce_axes(rule: _Rule, x: Enclosure, axes: Sequence[int]) -> Enclosure:
    for axis in sorted(axes, reverse=True):
        x = Enclosure(*(np.moveaxis(field, axis, 0) for field in x))
        while half := len(x.samples) // 2:
            pairs = rule(Enclosure(*(f[:half] for f in x)), Enclosure(*(f[half : 2 * half] for f in x)))
            x = Enclosure(*(np.concatenate([new, old[2 * half :]]) for new, old in zip(pairs, x, strict=True)))
        x = Enclosure(*(field[0] for field in x))
    return x


_apply_sine = functools.partial(_apply_sinusoid, np.sin, math.pi / 2)
_apply_cosine = functools.partial(_apply_sinusoid, np.cos, 0.0)
_erf, _erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))
_SIGMOIDS: dict[str, _Elementwise] = {"tanh": np.tanh, "erf": _erf, "atan": np.arctan}
_SIGMOIDS["logistic"] = lambda x: 1 / (1 + np.exp(-x))
_EXPONENTIALS = {"exp": np.exp, "exp2": np.exp2, "expm1": np.expm1, "sinh": np.sinh, "asinh": np.arcsinh}
_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_RULES: dict[str, _Rule] = {
    "add": _add,
    "sub": _subtract,
    "mul": _multiply,
    "div": _divide,
    "rem": _take_remainder,
    "pow": _raise_to_power,
    "neg": _negate,
    "abs": _take_absolute,
    "max": _take_maximum,
    "min": _take_minimum,
    "clamp": lambda low, x, high: _take_minimum(_take_maximum(x, low), high),
    "select_n": _select_case,
    "eq": _compare_equal,
    "ne": lambda a, b: _invert(_compare_equal(a, b)),
    "sin": _apply_sine,
    "cos": _apply_cosine,
    "tan": lambda x: _divide(_apply_sine(x), _apply_cosine(x)),
    "cosh": lambda x: _apply_increasing(np.cosh, _is_wide, _take_absolute(x)),
    "erfc": lambda x: _apply_increasing(lambda x: _erfc(-x), _is_wide, _negate(x)),
    "log": functools.partial(_apply_logarithm, np.log, 0.0),
    "log1p": functools.partial(_apply_logarithm, np.log1p, -1.0),
    "cbrt": functools.partial(_apply_increasing, np.cbrt, _is_near_zero),
}
_RULES |= {name: functools.partial(_apply_increasing, f, _is_wide) for name, f in (_SIGMOIDS | _EXPONENTIALS).items()}
_RULES |= {name: functools.partial(_apply_staircase, getattr(np, name)) for name in ("floor", "ceil", "sign")}
_RULES |= {name: functools.partial(_compare_order, function) for name, function in _COMPARISONS.items()}
_BOOLEAN_RULES: dict[str, _Rule] = {"and": _take_minimum, "or": _take_maximum, "xor": _RULES["ne"], "not": _invert}
_REDUCTIONS = {"reduce_sum": _add, "reduce_prod": _multiply, "reduce_max": _take_maximum, "reduce_min": _take_minimum}
_REDUCTIONS |= {"reduce_or": _take_maximum, "reduce_and": _take_minimum}
_EXPONENTS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5}
_REARRANGEMENTS = {"broadcast_in_dim", "concatenate", "reshape", "rev", "slice", "split", "squeeze", "stack"}
_REARRANGEMENTS |= {"copy", "pad", "stop_gradient", "tile", "transpose", "unstack"}


class EnclosureEvaluator:
    """Encloses a traced function of t. Call it with 64-bit mode on."""

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self.is_rigorous = True  # until a primitive without a rule has been sampled on operands that vary
        self._jaxpr, self._element_count, self._interval_count = jaxpr, 0, 1
        self._compiled: dict[tuple[int, tuple[bool, ...]], Callable[..., list[jax.Array]]] = {}
        self._enclose_group(np.zeros(1), np.zeros(1))
        self._group_size = int(np.clip(_MAX_GROUP_ELEMENTS // max(self._element_count, 1), 16, 4096))

    def enclose(self, starts: np.ndarray, ends: np.ndarray) -> Enclosure:
        """Return the function's enclosure on each interval from starts[i] to ends[i]."""
        size = self._group_size
        groups = [self._enclose_group(starts[i : i + size], ends[i : i + size]) for i in range(0, len(starts), size)]
        return Enclosure(*(np.concatenate(fields, axis=-1) for fields in zip(*groups, strict=True)))

    def _enclose_group(self, starts: np.ndarray, ends: np.ndarray) -> Enclosure:
        self._interval_count = len(starts)
        samples = np.minimum(starts + (ends - starts) * _SAMPLE_FRACTIONS, ends)
        samples[-1] = ends
        t = Enclosure(samples, starts[None], ends[None], np.zeros((1, len(starts)), bool))
        with np.errstate(all="ignore"):
            (result,) = interpret_jaxpr(self._jaxpr, [t], self._evaluate_equation)
        return _broadcast_fields(_enclose_constant(result), self._jaxpr.out_avals[0].shape, len(starts))

    def _evaluate_equation(self, eqn: JaxprEqn, operands: list[_Operand]) -> Sequence[_Operand]:
        if not any(isinstance(operand, Enclosure) for operand in operands):
            return apply_primitive(eqn, operands)
        avals = [_get_aval(variable) for variable in eqn.outvars]
        self._element_count += sum(aval.size for aval in avals)
        dtypes = [_get_aval(atom).dtype for atom in (*eqn.invars, *eqn.outvars)]
        if any(jax.dtypes.issubdtype(dtype, jax.dtypes.extended) for dtype in dtypes):
            results = self._enclose_unknown(operands) * len(avals)  # PRNG keys have no NumPy representation
        else:
            results = self._apply_rule(eqn, operands) or self._sample_primitive(eqn, operands)
        return [_broadcast_fields(x, aval.shape, self._interval_count) for x, aval in zip(results, avals, strict=True)]

    def _apply_rule(self, eqn: JaxprEqn, operands: list[_Operand]) -> list[Enclosure] | None:
        name, parameters, values = eqn.primitive.name, eqn.params, [_enclose_constant(x) for x in operands]
        if not eqn.outvars:  # a debugging callback
            return None
        dtype = np.dtype(_get_aval(eqn.outvars[0]).dtype)
        if name == "cond":
            branches = [interpret_jaxpr(case, operands[1:], self._evaluate_equation) for case in parameters["branches"]]
            return [_select_case(values[0], *map(_enclose_constant, cases)) for cases in zip(*branches, strict=True)]
        if name == "scan":
            return self._unroll_scan(eqn, operands)
        if name in _REARRANGEMENTS:
            return self._rearrange_elements(eqn, values)
        if name in _REDUCTIONS:
            return [_reduce_axes(_REDUCTIONS[name], values[0], parameters["axes"])]
        if name == "dot_general" and all(x.samples.ndim == 3 for x in values) and not _get_aval(eqn.outvars[0]).shape:
            return [_reduce_axes(_add, _multiply(*values), [0])]
        if name in _EXPONENTS or name == "integer_pow":
            return [_raise_to_power(values[0], _enclose_constant(_EXPONENTS.get(name) or parameters["y"]))]
        if name == "convert_element_type":
            return [_convert_type(values[0], dtype)]
        if name == "round":  # both tie-breaking rules jump at the same times
            return [_apply_staircase(np.rint, values[0])]
        if name in _BOOLEAN_RULES and dtype.kind == "b":
            return [_BOOLEAN_RULES[name](*values)]
        if name == "div" and dtype.kind in "iu":
            return [_apply_staircase(np.trunc, _divide(*values))]
        if name not in _RULES:
            return None
        result = _RULES[name](*values)
        return [_convert_type(result, dtype) if dtype == np.float32 else result]  # its rounding moves later jumps

    def _unroll_scan(self, eqn: JaxprEqn, operands: list[_Operand]) -> list[Enclosure] | None:
        """Enclose a loop of fixed length. Ranks identify its arguments, since JAX versions differ in the rest."""
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        if not 0 < length <= _MAX_SCAN_LENGTH or len(body.jaxpr.outvars) != len(eqn.outvars):
            return None
        fixed_count, carry_count = (
            sum(_get_aval(a).ndim == _get_aval(b).ndim for a, b in zip(outer, inner, strict=True))
            for outer, inner in ((eqn.invars, body.jaxpr.invars), (eqn.outvars, body.jaxpr.outvars))
        )
        constants, carry = operands[: fixed_count - carry_count], operands[fixed_count - carry_count : fixed_count]
        rows: list[list[_Operand]] = [[]] * length
        for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            slices = [
                Enclosure(*(f[i] for f in x)) if isinstance(x, Enclosure) else x[i] for x in operands[fixed_count:]
            ]
            outputs = interpret_jaxpr(body, [*constants, *carry, *slices], self._evaluate_equation)
            carry, rows[i] = outputs[:carry_count], outputs[carry_count:]
        results = [_enclose_constant(x) for x in carry]
        for column, variable in zip(zip(*rows, strict=True), eqn.outvars[carry_count:], strict=True):
            shape = _get_aval(variable).shape[1:]
            parts = [_broadcast_fields(_enclose_constant(x), shape, self._interval_count) for x in column]
            results.append(Enclosure(*map(np.stack, zip(*parts, strict=True))))
        return results

    def _rearrange_elements(self, eqn: JaxprEqn, values: list[Enclosure]) -> list[Enclosure]:
        """Apply a primitive that only moves elements, by applying it to their indices."""
        indices, parts, offset = [], [], 0
        for x, atom in zip(values, eqn.invars, strict=True):
            indices.append(np.arange(offset, offset + _get_aval(atom).size).reshape(_get_aval(atom).shape))
            fields = _broadcast_fields(x, _get_aval(atom).shape, self._interval_count)
            parts.append([field.reshape(_get_aval(atom).size, *field.shape[-2:]) for field in fields])
            offset += _get_aval(atom).size
        flat = [np.concatenate(fields) for fields in zip(*parts, strict=True)]
        return [Enclosure(*(field[np.asarray(index)] for field in flat)) for index in apply_primitive(eqn, indices)]

    def _enclose_unknown(self, operands: list[_Operand]) -> list[Enclosure]:
        """Enclose a result whose values are unavailable. It is unresolved wherever an operand is."""
        self.is_rigorous = False
        return [_enclose_constant(np.nan)._replace(unresolved=self._find_unresolved(operands))]

    def _find_unresolved(self, operands: list[_Operand]) -> np.ndarray:
        flags = [x.unresolved.reshape(-1, self._interval_count) for x in operands if isinstance(x, Enclosure)]
        return np.concatenate(flags).any(0, keepdims=True)

    def _sample_primitive(self, eqn: JaxprEqn, operands: list[_Operand]) -> list[Enclosure]:
        """Evaluate a primitive without a rule at the samples, which is exact for a lookup by a constant index."""
        if not eqn.outvars or "callback" in eqn.primitive.name:
            return self._enclose_unknown(operands) * len(eqn.outvars)
        mapped, unresolved = tuple(isinstance(x, Enclosure) for x in operands), self._find_unresolved(operands)
        if any((~unresolved & (x.low < x.high)).any() for x in operands if isinstance(x, Enclosure)):
            self.is_rigorous = False
        if (key := (id(eqn), mapped)) not in self._compiled:
            in_axes = [0 if is_mapped else None for is_mapped in mapped]
            self._compiled[key] = jax.jit(jax.vmap(lambda *arrays: apply_primitive(eqn, arrays), in_axes))
        count = len(_SAMPLE_FRACTIONS) * self._interval_count
        rows = np.arange(32 ** math.ceil(math.log(count + 32, 32))) % count  # few sizes, so few compilations
        arrays = list(operands)
        for i, x in enumerate(operands):
            if isinstance(x, Enclosure):
                aval = _get_aval(eqn.invars[i])
                arrays[i] = np.moveaxis(x.samples.reshape(*aval.shape, count), -1, 0)[rows].astype(aval.dtype)
        results = []
        for output in self._compiled[key](*arrays):
            samples = np.moveaxis(np.asarray(output, float)[:count], 0, -1)
            samples = samples.reshape(*output.shape[1:], len(_SAMPLE_FRACTIONS), self._interval_count)
            jumps = (np.ptp(samples, -2, keepdims=True) > 0) & (output.dtype.kind != "f")
            bound = np.full_like(samples[..., :1, :], np.inf)
            results.append(_tighten_bounds(Enclosure(samples, -bound, bound, unresolved | jumps)))
        return results


def _convert_type(x: Enclosure, dtype: np.dtype) -> Enclosure:
    if dtype.kind == "b":
        return _RULES["ne"](x, _enclose_constant(0.0))
    if dtype.kind in "iu":
        return _apply_staircase(lambda x: np.trunc(x).clip(np.iinfo(dtype).min, np.iinfo(dtype).max), x)
    return _apply_increasing(lambda x: x.astype(dtype).astype(float), lambda x: x.unresolved, x)
