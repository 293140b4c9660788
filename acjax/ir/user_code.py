"""Tracing the functions of a user's algorithm once, before it runs: their shapes, their hash and their indices."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from acjax.algorithms.interface import CacheFunction, RowFunction, VariableReader
from acjax.code_hash import get_function_name, hash_parts, hash_pure_function, validate_signature
from acjax.ir.guards import find_row_taint
from acjax.ir.memory import make_reader
from acjax.ir.problem import compute_caches
from acjax.ir.spec import AlgorithmSpec
from acjax.ir.updates import EXAMPLE_TRANSITION, call_update, find_update_taint

_MAX_CACHED_SPECS = 256
_guarded_by_spec: dict[AlgorithmSpec, frozenset[Callable[..., object]]] = {}  # the key includes the code hash


class _UserFunction(NamedTuple):
    """`call` and `find_taint` take a reader of `values`, and then `arguments`."""

    label: str
    function: Callable[..., object]
    call: Callable[..., object]
    find_taint: Callable[..., object]
    values: Mapping[str, PyTree]
    arguments: tuple[object, ...]
    is_row_function: bool = False


def attach_code_hash(spec: AlgorithmSpec, inputs: dict[str, PyTree]) -> AlgorithmSpec:
    """Return `spec` with a hash of what its functions compute now, and with those whose indices need checks."""

    def call_with_reader(function: Callable[..., object], values: Mapping[str, PyTree], *arguments: object) -> object:
        return function(make_reader(spec, values), *arguments)

    digests = [f"{stream.restart} {[update.table_index for update in stream.updates]}" for stream in spec.streams]
    traced: dict[tuple[int, int], tuple[_UserFunction, str]] = {}
    for item in _iterate_functions(spec, inputs):
        # A row function often has several roles. An update or a cache is traced for each table.
        key = id(item.function), 0 if item.is_row_function else len(digests)
        if key not in traced:
            try:
                call = functools.partial(call_with_reader, item.call)
                traced[key] = item, hash_pure_function(item.label, item.function, call, item.values, *item.arguments)
            except jax.errors.JAXTypeError as error:
                raise ValueError(
                    f"{item.label} cannot be traced by JAX ({str(error).splitlines()[0]}). Write it with jax.numpy, "
                    "and use jnp.where in place of if."
                ) from error
        digests.append(traced[key][1])
    spec = spec._replace(code_hash=hash_parts(digests))
    if (guarded := _guarded_by_spec.get(spec)) is None:
        if len(_guarded_by_spec) >= _MAX_CACHED_SPECS:
            _guarded_by_spec.clear()
        guarded = _guarded_by_spec[spec] = frozenset(
            function
            for (_, function, _, find_taint, values, arguments, _), _ in traced.values()
            if jax.eval_shape(functools.partial(call_with_reader, find_taint), values, *arguments) is not None
        )
    return spec._replace(guarded=guarded)


def _iterate_functions(spec: AlgorithmSpec, inputs: dict[str, PyTree]) -> Iterator[_UserFunction]:
    """Yield the caches first, so that they are validated before their shapes are needed."""
    x, y = EXAMPLE_TRANSITION.x, np.zeros(spec.parameter_count)
    values = spec.split_tables(y) | inputs | dict.fromkeys(spec.timed_input_names, np.float64(0))
    call: Callable[..., object]
    find_taint: Callable[..., object]
    for table in spec.tables:
        if (cache := table.cache) is not None:
            label = _validate_function("cache", cache, "p", "x", "row")
            call = functools.partial(_call_cache, label, cache, frozenset(values))
            find_taint = functools.partial(find_row_taint, cache, table.shape[0])
            yield _UserFunction(label, cache, call, find_taint, inputs, (x, np.zeros(table.shape[1:])))
    values |= jax.eval_shape(functools.partial(compute_caches, spec), inputs, y)
    row_functions = [("behaviour", stream.behaviour) for stream in spec.streams] + [("policy", spec.policy)]
    for role, function in row_functions + ([] if spec.critic is None else [("critic", spec.critic)]):
        label = _validate_function(role, function, "p", "x")
        call = functools.partial(_call_row_function, label, function, spec)
        find_taint = functools.partial(find_row_taint, function, spec.state_count)
        yield _UserFunction(label, function, call, find_taint, values, (x,), is_row_function=True)
    for update in (update for stream in spec.streams for update in stream.updates):
        label = _validate_function("update", update.function, "p", "s")
        call, find_taint = (functools.partial(target, spec, update) for target in (call_update, find_update_taint))
        yield _UserFunction(label, update.function, call, find_taint, values, (EXAMPLE_TRANSITION,))


def _validate_function(role: str, function: Callable[..., object], *parameters: str) -> str:
    """Return a label for messages."""
    validate_signature(f"The {role}", function, parameters)
    return f"The {role} {get_function_name(function)}"


def _call_row_function(label: str, function: RowFunction, spec: AlgorithmSpec, p: VariableReader, x: Array) -> Array:
    row = function(p, x)
    if not isinstance(row, Array | np.ndarray | list | tuple):
        raise ValueError(f"{label} must return an array with one value for each action, got {row!r:.80}.")
    if (shape := jnp.asarray(row, float).shape) != (spec.action_count,):
        raise ValueError(
            f"{label} returns rows of shape {shape}, but on this MDP its rows together must have shape "
            f"{(spec.state_count, spec.action_count)}. Return one value for each action."
        )
    return jnp.asarray(row, float)


def _call_cache(
    label: str, cache: CacheFunction, used_names: frozenset[str], p: VariableReader, x: Array, row: Array
) -> Mapping[str, Array]:
    cached = cache(p, x, row)
    if not isinstance(cached, Mapping):
        raise ValueError(f'{label} must return a dict of arrays, such as {{"f": acjax.softmax(row)}}.')
    if duplicates := sorted({*used_names, "states", "actions"} & cached.keys()):
        raise ValueError(f"{label} returns {duplicates[0]!r}, but p.{duplicates[0]} already exists. Rename it.")
    return cached
