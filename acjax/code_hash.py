"""Identifying a user's function by what it computes.

JAX reuses compiled code while a function is the same object, even if a global that it reads has
changed since. So a hash of its jaxpr and constants is part of the compilation key, and of stored results.
"""

import contextlib
import hashlib
import inspect
import pickle
import random
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from acjax.precision import float64_scope
from acjax.python_state import RandomGenerator, is_user_function, iterate_state

# Equation parameters that depend on the devices or on a name, and change no value.
_IGNORED_PARAMETER = re.compile(r"name|devices|srcs|ctx_mesh|.*(sharding|layout)s?")
_MEMORY_ADDRESS = re.compile(r"0x[0-9a-f]+")
_DERIVATIVE_ORDER = 2  # the highest that acjax takes of a user's function
_PACKAGE_DIRECTORY = Path(__file__).parent
_callee_hashes: WeakKeyDictionary[Callable[..., object], str] = WeakKeyDictionary()


class ImpureFunctionError(ValueError):
    """A user's function gives different results for the same arguments. The one argument is its label."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} is not deterministic: it draws host random numbers (numpy.random, random) or reads "
            "other state that changes between calls. Tracing would freeze one value for every step and chain. "
            "Draw fixed values once, outside the function, and express reward noise as outcomes of the MDP."
        )


def get_function_name(function: object) -> str:
    """Return a name for messages and stored results, with no memory address in it."""
    return getattr(function, "__name__", type(function).__name__)


def validate_signature(label: str, function: object, parameters: tuple[str, ...]) -> None:
    """Raise ValueError unless `function` can be called with the positional `parameters`."""
    expected = f"{label} must be a function of ({', '.join(parameters)})"
    if not callable(function):
        raise ValueError(f"{expected}, got {function!r:.80}.")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except TypeError, ValueError:  # some extension functions have none
        return
    try:
        signature.bind(*parameters)
    except TypeError as error:
        name, actual = get_function_name(function), ", ".join(signature.parameters)
        raise ValueError(f"{expected}, but {name} takes ({actual}): {error}.") from None


def hash_jaxpr(function: Callable[..., object], *arguments: object) -> str:
    """Hash a new trace of `function`. Raise ValueError for a wrong signature or an impure function."""
    label = f"The function {get_function_name(function)}"
    validate_signature(label, function, tuple(f"argument {i + 1}" for i in range(len(arguments))))
    return hash_pure_function(label, function, function, *arguments)


def hash_pure_function(label: str, source: object, function: Callable[..., object], *arguments: object) -> str:
    """Hash the jaxpr of `function`, which calls the user's callable `source`. Trace twice to detect impurity.

    Two random draws can be equal, as with a coin flip, so the states of the generators are compared too.
    JAX caches the trace of each function that is passed to jit, cond or scan, globals included, so those caches are
    cleared. The caches of fori_loop and checkpoint cannot be cleared for one function.
    """

    def trace_function() -> tuple[list[object], bytes]:
        for callee in callees:
            jax.jit(callee).clear_cache()  # type: ignore[attr-defined]
        with float64_scope():
            closed = jax.make_jaxpr(lambda *arguments: function(*arguments))(*arguments)
            return list(_iterate_jaxpr(closed, _DERIVATIVE_ORDER)), _get_random_state(generators)

    reachable: dict[int, object] = {}
    generators = [part for part in iterate_state(source, reachable) if isinstance(part, RandomGenerator)]
    callees = [value for value in reachable.values() if is_user_function(value) and value is not source]
    parts, random_state = trace_function()
    has_loop = any(isinstance(part, str) and part in ("scan", "while", "remat2") for part in parts)
    if has_loop and sum(map(_update_callee_hash, callees)):
        jax.clear_caches()
        parts, random_state = trace_function()
    digest, (repeated_parts, repeated_state) = hash_parts(parts), trace_function()
    if hash_parts(repeated_parts) != digest or repeated_state != random_state:
        raise ImpureFunctionError(label)
    return digest


def _update_callee_hash(callee: Callable[..., object]) -> bool:
    """Record the hash of the variables that `callee` reads. Return whether it differs from the last one."""
    previous = _callee_hashes.get(callee)
    with contextlib.suppress(TypeError):  # it closes over a tracer
        _callee_hashes[callee] = hash_parts(iterate_state(callee))
    return previous not in (None, _callee_hashes.get(callee))


def _get_random_state(generators: list[RandomGenerator]) -> bytes:
    states = [vars(item) if isinstance(item, random.SystemRandom) else pickle.dumps(item) for item in generators]
    return pickle.dumps((states, random.getstate(), np.random.get_state()))  # noqa: NPY002


def hash_parts(parts: Iterable[object]) -> str:
    """Hash strings and arrays exactly. The result is the same in every process."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, jax.Array) and jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key):
            digest.update(str(part.dtype).encode())
            part = jax.random.key_data(part)
        if isinstance(part, str):
            data = part.encode()
        elif isinstance(part, RandomGenerator):
            data = type(part).__name__.encode()
        else:
            array = np.asarray(part)
            values = _format_value(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            data = f"{array.dtype}{array.shape}".encode() + values
        digest.update(len(data).to_bytes(8) + data)
    return digest.hexdigest()


def _format_value(value: object) -> str:
    return _MEMORY_ADDRESS.sub("", repr(value))


def _iterate_jaxpr(closed: Jaxpr | ClosedJaxpr, derivative_order: int) -> Iterator[object]:
    """Yield the parts of a jaxpr. Its printed form omits nested constants and includes memory addresses."""
    jaxpr = getattr(closed, "jaxpr", closed)
    indices: dict[object, int] = {}

    def iterate_atoms(atoms: Iterable[Var | Literal]) -> Iterator[object]:
        for atom in atoms:
            yield atom.aval.str_short()
            yield atom.val if isinstance(atom, Literal) else str(indices.setdefault(atom, len(indices)))

    yield from getattr(closed, "consts", ())
    yield from iterate_atoms([*jaxpr.constvars, *jaxpr.invars])
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        yield from iterate_atoms([*eqn.invars, *eqn.outvars])
        for name, value in sorted(eqn.params.items()):
            if not _IGNORED_PARAMETER.fullmatch(name):
                yield name
                yield from _iterate_parameter(name, value, derivative_order)
        if derivative_order and "jvp_jaxpr_fun" in eqn.params:
            yield from _iterate_jvp_rule(eqn, derivative_order - 1)
    yield from iterate_atoms(jaxpr.outvars)


def _iterate_parameter(name: str, value: object, derivative_order: int) -> Iterator[object]:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        yield from _iterate_jaxpr(value, derivative_order)
    elif isinstance(value, tuple | list):
        yield str(len(value))
        for item in value:
            yield from _iterate_parameter(name, item, derivative_order)
    elif name == "callback":
        yield from iterate_state(value)
    elif name == "bwd":  # of a custom_vjp, which JAX keeps as an untraced Python function
        yield from iterate_state(getattr(value, "f", value))
    elif isinstance(value, np.ndarray | jax.Array):
        yield value
    elif not (callable(value) or hasattr(value, "call_wrapped")):
        yield _format_value(value)


def _iterate_jvp_rule(eqn: JaxprEqn, derivative_order: int) -> Iterator[object]:
    rule = eqn.params["jvp_jaxpr_fun"]
    if Path(rule.debug_info.func_filename or "").is_relative_to(_PACKAGE_DIRECTORY):
        return  # acjax's rules cannot be edited, and tracing them would double the cost of hashing a softmax
    is_zero = [False] * (len(eqn.invars) - eqn.params["num_consts"])
    with contextlib.suppress(Exception):  # a rule that cannot be traced raises where a derivative needs it
        jaxpr, constants, _ = rule.call_wrapped(*is_zero)
        yield from constants
        yield from _iterate_jaxpr(jaxpr, derivative_order)
