"""The decorator of the public functions: validation and float64 in a direct call, plain JAX under a trace."""

import functools
import inspect
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from acjax import checks
from acjax.exact.regularizers import Regularizer, make_regularizer
from acjax.exact.stationary import map_solves
from acjax.mdp.assumptions import require_one_class
from acjax.mdp.model import MDP, require_mdp
from acjax.mdp.outcomes import OutcomeRows
from acjax.mdp.structure import classify_states
from acjax.precision import float64_on_host
from acjax.resources import get_cpu_count

_STATIC_ARGUMENTS = ("restart", "steps")
_NON_ARRAY_ARGUMENTS = (*_STATIC_ARGUMENTS, "mdp", "regularizer")
_MIN_POLICY_ENTRIES_PER_THREAD = 100_000
_MAX_THREADED_STATES = 256  # LAPACK uses every core for larger solves
type _Arguments = dict[str, Any]  # the type of each value depends on its name


def wrap_exact[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Jit a function of (mdp, ...), validate its arguments by name, and map it over the leading axes of `policy`."""
    signature = inspect.signature(function)
    names = signature.parameters.keys()
    defaults = {name: item.default for name, item in signature.parameters.items() if item.default is not item.empty}
    requires_policy = "policy" in names and "policy" not in defaults

    def map_policies(**arguments: Any) -> R:
        policies = arguments.get("policy")
        if policies is None or policies.ndim == 2:
            return cast(Callable[..., R], function)(**arguments)
        flat = policies.reshape(-1, *policies.shape[-2:])
        results = map_solves(lambda policy: map_policies(**arguments | {"policy": policy}), flat, flat.shape[1])
        return jax.tree.map(lambda array: array.reshape(policies.shape[:-2] + array.shape[1:]), results)

    jitted = jax.jit(map_policies, static_argnames=_STATIC_ARGUMENTS)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        passed = dict(zip(names, args, strict=False), **kwargs)
        arguments: _Arguments = defaults | passed
        if len(passed) < len(args) + len(kwargs) or arguments.keys() != names:
            signature.bind(*args, **kwargs)  # raises TypeError; too slow to run on every call
        mdp = require_mdp(arguments["mdp"])
        if requires_policy and arguments["policy"] is None:
            raise ValueError(f"{function.__name__} needs a policy of [state, action] probabilities, got None.")
        if (regularizer := make_regularizer(arguments.get("regularizer"))) is not None:
            arguments["regularizer"] = regularizer
        arrays = {k: v for k, v in arguments.items() if v is not None and k not in _NON_ARRAY_ARGUMENTS}
        if _contains_tracer(arguments.values()):
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                arguments |= {name: _convert_traced_array(mdp, name, value) for name, value in arrays.items()}
                if regularizer is None or not regularizer.is_user_defined:
                    return jitted(**arguments)
                _validate_traced_regularizer(regularizer, mdp)
                return map_policies(**arguments)  # a cached trace of a user's code could be stale
        with jax.core.eval_context(), float64_on_host():
            arguments |= {name: _validate_array(mdp, name, value) for name, value in arrays.items()}
            if "steps" in arguments:
                arguments["steps"] = checks.validate_integer("steps", arguments["steps"], 0)
            if regularizer is not None:
                regularizer.check(mdp.model.shape)
            results = _call_in_threads(jitted, arguments)
        if any(np.isnan(array).any() for array in jax.tree.leaves(results)):
            _raise_nan_error(function.__name__, mdp, arguments.get("policy"))
        return results

    return wrapper


def _call_in_threads[R](jitted: Callable[..., R], arguments: _Arguments) -> R:
    """Return the results as NumPy arrays. One XLA call uses one core, so a large batch is split among threads."""

    def call_jitted(arguments: _Arguments) -> R:
        return jax.tree.map(lambda array: np.array(array)[()], jitted(**arguments))

    policies, thread_count = arguments.get("policy"), 1
    if policies is not None and policies.ndim > 2 and policies.shape[-2] <= _MAX_THREADED_STATES:
        thread_count = min(get_cpu_count(), len(policies), policies.size // _MIN_POLICY_ENTRIES_PER_THREAD)
    if policies is None or thread_count < 2:
        return call_jitted(arguments)
    shards = [arguments | {"policy": shard} for shard in np.array_split(policies, thread_count)]
    with ThreadPoolExecutor(thread_count) as pool:
        results = pool.map(float64_on_host()(call_jitted), shards)  # the scope is thread-local
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *results)


def _contains_tracer(values: Iterable[object]) -> bool:
    """Return whether any leaf is a tracer. Only the first item of a list is inspected, since lists can be long."""
    leaves = jax.tree.leaves([value[:1] if isinstance(value, list) else value for value in values])
    return any(issubclass(leaf_type, jax.core.Tracer) for leaf_type in set(map(type, leaves)))


def _validate_traced_regularizer(regularizer: Regularizer, mdp: MDP) -> None:
    """Validate `regularizer` unless it holds or captures a tracer, which cannot be evaluated yet."""
    if _contains_tracer([regularizer]):
        return
    uniform = np.full(mdp.actions, 1 / mdp.actions)
    if not _contains_tracer(jax.make_jaxpr(lambda row: regularizer(row, jnp.int32(0)))(uniform).consts):
        with jax.core.eval_context(), float64_on_host():
            regularizer.check(mdp.model.shape)


def _get_expected_shape(mdp: MDP, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape that the argument `name` must have, with any free axes taken from `shape`."""
    pairs = mdp.model.shape
    shapes = {"policy": shape[:-2] + pairs, "values": pairs[:1], "features": pairs + shape[-1:]}
    return shapes.get(name, pairs if name in ("other", "q", "h") else shape)


def _convert_traced_array(mdp: MDP, name: str, value: ArrayLike) -> jax.Array:
    array = jnp.asarray(value, float)
    shape = _get_expected_shape(mdp, name, array.shape)
    chex.assert_shape(array, shape, custom_message=f"{name} must have shape {shape}", exception_type=ValueError)
    return array


def _validate_array(mdp: MDP, name: str, value: ArrayLike) -> np.ndarray:
    is_policy = name in ("policy", "other")  # `validate_distributions` checks finiteness too
    array = value if is_policy and type(value) is np.ndarray else checks.validate_finite_array(name, value)
    checks.validate_shape(name, array, _get_expected_shape(mdp, name, array.shape))
    if name == "features":
        checks.validate_independent_features(array[mdp.model.recurrent] if mdp.model.recurrent.any() else array)
    return checks.validate_distributions(name, array) if is_policy else array


def _raise_nan_error(function_name: str, mdp: MDP, policies: np.ndarray | None) -> None:
    """Raise SeveralClassesError if a policy's support explains the NaN, otherwise ValueError."""
    if policies is not None and function_name not in ("state_values", "action_values", "objective"):
        rows = mdp.outcomes.to_rows()
        for support in np.unique(policies.reshape(-1, *mdp.model.shape) > 0, axis=0):
            mask = support[rows.state, rows.action]
            require_one_class(mdp, classify_states(OutcomeRows(*(column[mask] for column in rows)), mdp.initial))
    raise ValueError(
        f"{function_name} has no finite answer for these arguments. Check that a user-defined regularizer is finite "
        "and strictly convex, and that features are linearly independent on the pairs that policy visits."
    )
