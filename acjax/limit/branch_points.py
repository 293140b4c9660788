"""Times at which a Python function that JAX cannot trace may jump or peak."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np

from acjax.limit.errors import SolveError

_MAX_BRANCH_POINTS, _MAX_SEARCH_DEPTH, _MAX_CONTAINER_SIZE = 100_000, 4, 10_000
_MIN_INEFFECTIVE_BRANCHES = 1000
_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "mod", "floordiv")
_UNARY = ("neg", "abs", "int", "floor", "ceil", "trunc", "round")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class _RecordingFloat(float):
    """A float that appends each discrete result, and the sign of each continuous one, to `outcomes`."""

    outcomes: list[float]
    __hash__ = float.__hash__


def _make_recording_float(value: float, outcomes: list[float]) -> _RecordingFloat:
    number = _RecordingFloat(value)
    number.outcomes = outcomes
    return number


def _record_operation(name: str) -> Callable[..., object]:
    def apply_operation(self: _RecordingFloat, *others: float) -> object:
        result = getattr(float, f"__{name}__")(self, *others)
        if not isinstance(result, int | float):
            return result
        if name in ("mod", "eq", "ne"):  # the quotient counts the periods; equality alone has no sides
            self.outcomes.append(float(self) // others[0] if name == "mod" else float(self) > others[0])
        is_discrete = isinstance(result, int) or name.endswith(("floordiv", "round"))
        self.outcomes.append(result if is_discrete else result < 0)
        return result if is_discrete else _make_recording_float(result, self.outcomes)

    return apply_operation


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_UNARY, *_COMPARISONS):
    setattr(_RecordingFloat, f"__{_name}__", _record_operation(_name))


def _record_outcomes(function: Callable[[float], object], t: float) -> list[float]:
    outcomes: list[float] = []
    with contextlib.suppress(Exception):  # the evaluation on plain floats reports a real failure
        function(_make_recording_float(t, outcomes))
    return outcomes


def find_branch_points(function: Callable[[float], object], times: np.ndarray) -> np.ndarray:
    """Bisect between consecutive `times` to where a comparison, a rounding or a sign in `function` changes."""
    records = [(t, _record_outcomes(function, t)) for t in times.tolist()]
    pending = list(itertools.pairwise(records))[::-1]
    points: list[float] = []
    while pending and len(points) < _MAX_BRANCH_POINTS:
        start, end = pending.pop()
        if start[1] == end[1]:
            continue
        if start[0] < (t := start[0] + (end[0] - start[0]) / 2) < end[0]:
            middle = t, _record_outcomes(function, t)
            pending += [(middle, end), (start, middle)]
        else:
            points += [start[0], end[0]]
    if pending:  # a staircase that has reached its final value keeps branching, to no effect
        values = np.array([function(t) for t in points], float).reshape(-1, 2)
        count = 2 * (np.flatnonzero(values[:, 0] != values[:, 1]).max(initial=0) + _MIN_INEFFECTIVE_BRANCHES)
        if count > len(points):
            raise SolveError(
                f"has more than {len(points) // 2:,} jumps, too many for a function that JAX cannot trace. Write it "
                "with jax.numpy, or use a shorter horizon."
            )
        del points[count:]
    return np.array(points)


def find_constants(value: object, depth: int = _MAX_SEARCH_DEPTH) -> Iterator[float]:
    """Yield the numbers that a function refers to. After `float(t)`, they are the only hint of its thresholds."""
    if isinstance(value, int | float | np.integer | np.floating):
        yield from [float(value)] if -1e308 < cast(float, value) < 1e308 else []
    elif depth:
        for member in _list_members(value)[:_MAX_CONTAINER_SIZE]:
            yield from find_constants(member, depth - 1)


def _list_members(value: object) -> list[object]:
    if inspect.isfunction(value):
        code = value.__code__
        members = [code.co_consts, value.__defaults__, value.__kwdefaults__, *map(value.__globals__.get, code.co_names)]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                members.append(cell.cell_contents)
        return members
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | np.ndarray):
        return list(value.flat[:_MAX_CONTAINER_SIZE] if isinstance(value, np.ndarray) else value)
    if inspect.ismodule(value) or inspect.isclass(value) or not hasattr(value, "__dict__"):
        return []
    return [*vars(value).values(), inspect.getattr_static(value, "__call__", None)]
