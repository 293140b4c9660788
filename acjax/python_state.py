"""The code and data that a Python callable can read, for callables that have no jaxpr."""

import contextlib
import dis
import enum
import functools
import numbers
import random
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeGuard

import numpy as np

RandomGenerator = np.random.Generator | np.random.RandomState | random.Random
_MUTATORS = frozenset({"add", "append", "extend", "pop", "setdefault", "update"})


def iterate_state(value: object, visited: dict[int, object] | None = None) -> Iterator[object]:
    """Yield the strings, bytes, arrays and random generators reachable from `value`, in a reproducible order.

    Library code is represented by its name. Variables that a function itself modifies (call counters, logs,
    memoization caches) are skipped, because they differ between two runs of the same program.
    """
    visited = {} if visited is None else visited
    if value is None or isinstance(value, numbers.Number | str | bytes | range | enum.Enum):
        yield repr(value)
    elif isinstance(value, RandomGenerator) or (hasattr(type(value), "__array__") and not callable(value)):
        yield value
    elif id(value) not in visited:
        visited[id(value)] = value  # the reference keeps the id unique
        yield type(value).__name__
        for child in _get_children(value):
            yield from iterate_state(child, visited)


def is_user_function(value: object) -> TypeGuard[types.FunctionType]:
    """Return whether `value` is a Python function defined outside acjax and the installed libraries."""
    return isinstance(value, types.FunctionType) and not _is_library_module(value.__globals__.get("__name__", ""))


def _get_children(value: object) -> Sequence[object]:
    match value:
        case list() | tuple():
            return [len(value), *value]
        case set() | frozenset():
            return sorted(repr(item) for item in value if isinstance(item, numbers.Number | str | tuple))
        case Mapping():
            return [len(value), *value.keys(), *value.values()]
        case types.CodeType():
            return [value.co_code, *value.co_consts, *value.co_names]
        case types.FunctionType():
            return _get_function_children(value)
        case types.MethodType():
            return [value.__func__, value.__self__]
        case types.BuiltinFunctionType():
            return [value.__name__, value.__self__]
        case types.ModuleType() | np.ufunc():
            return [value.__name__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case np.vectorize():
            return [value.pyfunc]
        case property():
            return [value.fget]
        case type() if _is_library_module(value.__module__):
            return [value.__qualname__]
        case type():
            members = [item for key, item in vars(value).items() if key == "__call__" or not key.startswith("__")]
            return [*value.__bases__, *members]
    if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):  # jax.jit, functools.cache, staticmethod
        return [value.__wrapped__]
    if _is_library_module(type(value).__module__) and not (callable(value) or isinstance(value, types.SimpleNamespace)):
        return []
    try:
        state = object.__getstate__(value)
    except TypeError:  # an extension type
        return [type(value)]
    if isinstance(state, dict):
        methods = [item for item in vars(type(value)).values() if isinstance(item, types.FunctionType)]
        codes = [method.__code__ for method in methods if not method.__name__.endswith("init__")]
        state = _drop_modified(state, codes)
    return [type(value), state]


def _get_function_children(function: types.FunctionType) -> list[object]:
    code, variables = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an unassigned variable has an empty cell
            variables[name] = cell.cell_contents
    defaults = [function.__defaults__, function.__kwdefaults__]
    if not is_user_function(function):
        return [code.co_qualname, *defaults, _drop_modified(variables, [code])]
    names = [name for nested in _iterate_code(code) for name in nested.co_names]
    loaded = [str(item.argval) for item in _iterate_instructions([code]) if item.opname == "LOAD_GLOBAL"]
    variables |= {name: function.__globals__[name] for name in loaded if name in function.__globals__}
    for prefix, module in list(variables.items()):
        if isinstance(module, types.ModuleType) and not _is_library_module(module.__name__):
            variables |= {f"{prefix}.{name}": vars(module)[name] for name in names if name in vars(module)}
    return [code, *defaults, _drop_modified(variables, [code])]


def _drop_modified(variables: dict[str, object], codes: list[types.CodeType]) -> dict[str, object]:
    """Remove the variables that `codes` assign and, if they mutate any container, the mutable containers."""
    instructions = list(_iterate_instructions(codes))
    modified = {item.argval for item in instructions if item.opname in ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")}
    has_mutation = any(item.opname == "STORE_SUBSCR" for item in instructions)
    if has_mutation or any(item.opname == "LOAD_ATTR" and item.argval in _MUTATORS for item in instructions):
        modified |= {name for name, value in variables.items() if isinstance(value, list | dict | set)}
    return {name: value for name, value in variables.items() if name not in modified}


def _iterate_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_code(constant)


def _iterate_instructions(codes: list[types.CodeType]) -> Iterator[dis.Instruction]:
    return (item for code in codes for nested in _iterate_code(code) for item in dis.get_instructions(nested))


@functools.cache
def _is_library_module(name: str) -> bool:
    if name.partition(".")[0] in ("acjax", *sys.stdlib_module_names):
        return True
    file = getattr(sys.modules.get(name), "__file__", None)
    directories = [sysconfig.get_path("purelib"), site.getusersitepackages(), *site.getsitepackages()]
    return name != "__main__" and file is not None and any(map(Path(file).is_relative_to, directories))
