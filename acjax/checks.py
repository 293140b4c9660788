"""Validation of user input. Each error names the argument and its value."""

import itertools
import math
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from acjax.resources import get_memory_limit

# A row of float32 probabilities, or of six printed decimals, sums to 1 within this.
ROW_SUM_TOLERANCE = 1e-5
_ROUNDING_TOLERANCE = 1e-14
_FLOAT32_RELATIVE_TOLERANCE = 2.0**-22  # 2 to 4 ulps


def validate_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` as a finite float in [low, high]."""
    array = np.asarray(value)
    if array.ndim or array.dtype.kind not in "iuf" or not np.isfinite(array) or _has_masked_entry(value, 0):
        raise ValueError(f"{name} must be a finite number, got {value!r}.")
    if array.dtype.kind == "f" and array.dtype.itemsize < 8:
        array = np.asarray(_convert_to_decimal(array.flat[0]))
    if not low <= array <= high:
        allowed = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise ValueError(f"{name} must be {allowed}, got {value}.")
    return float(array)


def _convert_to_decimal(value: np.floating) -> float:
    """Return the decimal that a float32 or float16 represents, so that float32(0.7) * 10 gives 7 steps and not 6."""
    exact = float(value)
    if abs(math.frexp(exact)[0]) == 0.5:  # a power of 2 was not rounded
        return exact
    rounded = float(f"{exact:.5g}")  # jnp.linspace and jnp.logspace miss their grid points by an ulp or two
    is_close = math.isclose(rounded, exact, rel_tol=_FLOAT32_RELATIVE_TOLERANCE)
    if is_close and value.itemsize == 4 and not exact.is_integer():
        return rounded
    return float(np.format_float_scientific(value))


def _widen_floats(values: ArrayLike) -> ArrayLike:
    """Apply `_convert_to_decimal` to each float32 or float16 in a scalar, an array or a list."""
    if isinstance(values, list | tuple):
        return [value if isinstance(value, float | int) else _widen_floats(value) for value in values]  # type: ignore[return-value]
    array = np.asarray(values)
    if array.dtype.kind != "f" or array.dtype.itemsize >= 8:
        return array
    return np.reshape([_convert_to_decimal(value) for value in array.flat], array.shape)


def _has_masked_entry(values: object, ndim: int) -> bool:
    """Return whether `values`, or a row at any depth of it, is masked. `np.asarray` returns the data under a mask."""
    rows = [values]
    for depth in range(max(1, ndim)):
        if depth:
            rows = list(itertools.chain.from_iterable(row for row in rows if isinstance(row, list | tuple)))
        subclasses = tuple(kind for kind in set(map(type, rows)) - {np.ndarray} if issubclass(kind, np.ndarray))
        if subclasses and any(np.ma.is_masked(row) for row in rows if isinstance(row, subclasses)):
            return True
    return False


def validate_positive(name: str, value: object) -> float:
    """Return `value` as a finite float above 0."""
    if (checked := validate_number(name, value)) <= 0:
        raise ValueError(f"{name} must be above 0, got {value}.")
    return checked


def validate_integer(name: str, value: object, low: int = 1) -> int:
    """Return `value` as an int of at least `low`. Floats such as 1e4 are accepted."""
    checked = int(value) if isinstance(value, Integral) and type(value) is not bool else validate_number(name, value)
    if not checked.is_integer() or checked < low:
        raise ValueError(f"{name} must be an integer of at least {low}, got {value}.")
    return int(checked)


def validate_choice(name: str, value: object, allowed: Collection[str]) -> str:
    """Return `value` if it is one of `allowed`."""
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}; got {value!r}.")
    return value


def validate_finite_array(name: str, values: object, *, check_labels: bool = True) -> np.ndarray:
    """Return a float64 copy of `values`. Raise if an entry is not a finite real number.

    Args:
        check_labels: whether to reject a pandas object with permuted integer labels. Pass False where positions
            do not index states, actions or parameters.
    """
    for axis, labels in enumerate(getattr(values, "axes", ()) if check_labels and hasattr(values, "iloc") else ()):
        if set(labels) == set(indices := range(len(labels))) and list(labels) != list(indices):
            raise ValueError(
                f"{name} is read by position, but the labels of its axis {axis} are out of order "
                f"({format_list(labels)}). Sort it with .sort_index(axis={axis}), or pass .to_numpy() to ignore them."
            )
    try:
        array = np.asarray(values).astype(np.float64, casting="same_kind")
    except TypeError, ValueError:
        cause = _describe_conversion_error(name, values)
        raise ValueError(f"{name} must be a rectangular array of real numbers, but {cause}.") from None
    if _has_masked_entry(values, array.ndim):
        raise ValueError(f"{name} has masked entries. Fill them, for example with the array's filled method.")
    if not np.isfinite(array).all():
        raise ValueError(f"{describe_first_entry(name, array, ~np.isfinite(array))}, but it must be finite.")
    return array


def _describe_conversion_error(name: str, values: object) -> str:
    try:
        cells = np.array(values, object)
    except TypeError, ValueError:  # a PRNG key, or arrays that differ in shape
        return f"it is {values!r:.40}"
    for index, cell in np.ndenumerate(cells):
        if isinstance(cell, list | tuple | np.ndarray):
            return "its rows differ in length"
        if not isinstance(cell, Real):
            return f"{name}{list(index) if index else ''} is {cell!r:.40}"
    return "it holds Python objects. Convert it with numpy.array(..., float)"


def validate_shape(name: str, array: np.ndarray, expected: tuple[int, ...]) -> np.ndarray:
    """Return `array` if it has the `expected` shape, which the MDP determines."""
    if array.shape != expected:
        raise ValueError(f"{name} has shape {array.shape}, but on this MDP it must have shape {expected}.")
    return array


def validate_independent_features(features: np.ndarray) -> None:
    """Raise unless the last axis of `features` has full rank."""
    columns = features.reshape(-1, features.shape[-1])
    # A diagonal entry of R is the distance of a column from the span of those before it.
    distances = np.zeros(columns.shape[1])
    distances[: len(columns)] = np.abs(np.diag(np.linalg.qr(columns, mode="r")))
    is_dependent = distances <= 1e-7 * np.linalg.norm(columns, axis=0)
    if is_dependent.any():
        raise ValueError(
            f"The features are linearly dependent on the pairs that are visited: feature {is_dependent.argmax()} "
            "is zero or a combination of those before it, so the critic has no unique limit. Remove it."
        )


def describe_first_entry(name: str, array: np.ndarray, is_invalid: np.ndarray) -> str:
    """Describe the first entry of `array` where `is_invalid` is true, as in 'rewards[2, 0] is nan'."""
    index = np.unravel_index(np.argmax(is_invalid), is_invalid.shape)
    subscript = f"[{', '.join(map(str, index))}]" if index else ""
    return f"{name}{subscript} is {array[index]:.10g}"


def validate_distributions(name: str, values: ArrayLike) -> np.ndarray:
    """Return `values` with each row a probability distribution, normalizing only within `ROW_SUM_TOLERANCE`."""
    array = validate_finite_array(name, values)
    if (array < 0).any():
        raise ValueError(f"{describe_first_entry(name, array, array < 0)}, but probabilities are at least 0.")
    sums = array.sum(-1)
    if (np.abs(sums - 1) <= _ROUNDING_TOLERANCE).all():
        return array
    if (is_invalid := np.abs(sums - 1) > ROW_SUM_TOLERANCE).any():
        raise ValueError(
            f"The sum of {describe_first_entry(name, sums, is_invalid)}, but it must be 1. "
            "If these are counts or weights, divide them by their total."
        )
    return normalize_rows(array)


def validate_policy(policy: ArrayLike | None, shape: tuple[int, int]) -> np.ndarray:
    """Return `policy` as [state, action] probabilities. None is the uniform policy."""
    if policy is None:
        return np.full(shape, 1 / shape[1])
    return validate_shape("policy", validate_distributions("policy", policy), shape)


def normalize_rows(array: np.ndarray) -> np.ndarray:
    """Scale rows to sum to 1. Normalized rows stay bit-identical, so a saved MDP equals the original."""
    sums = array.sum(-1, keepdims=True)
    return array / np.where(np.abs(sums - 1) > _ROUNDING_TOLERANCE, sums, 1.0)


def validate_distinct_values(name: str, values: ArrayLike, low: float, high: float = math.inf) -> np.ndarray:
    """Return one number or a list of distinct numbers in [low, high] as a vector, in the input order."""
    validate_finite_array(name, values, check_labels=False)
    array = np.array(_widen_floats(values), np.float64, ndmin=1)
    if array.ndim != 1 or not array.size:
        raise ValueError(f"{name} must be a number or a non-empty list, got shape {array.shape}.")
    for extreme in (array.min(), array.max()):
        validate_number(name, extreme, low, high)
    distinct, counts = np.unique(array, return_counts=True)
    if (counts > 1).any():
        raise ValueError(f"{name} lists {distinct[counts.argmax()]:g} more than once. Remove the duplicates.")
    return array


def validate_increasing(name: str, values: ArrayLike, high: float = math.inf) -> np.ndarray:
    """Return an increasing vector of numbers in [0, high]."""
    array = validate_distinct_values(name, values, 0, high)
    if (is_decreasing := np.diff(array) < 0).any():
        before, after = array[is_decreasing.argmax() :][:2]
        raise ValueError(f"{name} must increase, but {after:g} follows {before:g}. Sort them.")
    return array


def validate_memory(description: str, float_count: float, hint: str) -> None:
    """Raise if `float_count` float64 values exceed `get_memory_limit`. `hint` explains how to reduce the size."""
    limit = get_memory_limit()
    if 8 * float_count > limit.byte_count:
        raise ValueError(
            f"{description} would need {8e-9 * float_count:,.1f} GB of memory, and the limit is "
            f"{limit.byte_count / 1e9:,.1f} GB ({limit.source}). {hint}"
        )


def format_list(items: Collection[object], max_count: int = 8) -> str:
    """Join the first `max_count` items for an error message."""
    text = ", ".join(map(str, itertools.islice(items, max_count)))
    return text if len(items) <= max_count else f"{text}, ... ({len(items)} in total)"
