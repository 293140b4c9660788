"""Conversion of an algorithm to JSON and back.

A user-defined function is stored as its name (the key "own"), a fingerprint of its values at sample points, and a
hash of its code. The fingerprint survives an upgrade of JAX; the hash detects every edit.
"""

import functools
import hashlib
import platform
import sys
from collections.abc import Iterator
from importlib.metadata import version
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

import acjax
from acjax.algorithms.interface import Algorithm
from acjax.algorithms.registry import ALGORITHMS
from acjax.algorithms.schedules import CallableSchedule, LogDecay, PowerLaw
from acjax.code_hash import get_function_name, hash_parts
from acjax.exact.regularizers import KL, Entropy, Regularizer, Tsallis, compute_penalty_terms
from acjax.ir.lowering import lower_algorithm
from acjax.ir.problem import Problem
from acjax.ir.step_sizes import evaluate_schedules, make_sample_times
from acjax.limit.fingerprint import sample_fingerprint_values
from acjax.mdp.model import MDP
from acjax.precision import float64_on_host
from acjax.results.summary import JsonObject

_CLASSES = {cls.__name__: cls for cls in (*ALGORITHMS.values(), PowerLaw, LogDecay, Entropy, KL, Tsallis)}
_DERIVED_FIELDS = ("log_reference", "function", "code_hash")  # attributes that are not constructor arguments


def compute_fingerprint(*arrays: ArrayLike) -> str:
    """Hash the values in single precision, so that rounding on another machine does not change the result."""
    values = np.nan_to_num(np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)) + 0.0
    mantissas, exponents = np.frexp(values)
    mantissas, carries = np.frexp(mantissas.astype(np.float32))
    return hashlib.sha256(mantissas.tobytes() + (exponents + carries).tobytes()).hexdigest()[:16]


def describe_algorithm(algorithm: Algorithm, problem: Problem, mdp: MDP, horizon: float) -> JsonObject:
    """Describe `algorithm`, which `problem` was just lowered from.

    An uncustomized one is described by its nearest built-in class and its arguments. Others are evaluated on every
    transition, which also validates them.
    """
    if not algorithm.is_customized():
        base = next(cls for cls in type(algorithm).__mro__ if cls in ALGORITHMS.values())
        description: JsonObject = {"type": base.__name__}
        for name, value in (algorithm.arguments or {}).items():
            if isinstance(value, CallableSchedule):  # the problem's copy has the current hash
                value = next(item for item in problem.schedules if getattr(item, "function", None) is value.function)
            description[name] = describe_value(value, horizon, mdp.model.shape)
        return description
    codes = [item.hash_code() if isinstance(item, CallableSchedule) else repr(item) for item in problem.schedules]
    if algorithm.regularizer:
        codes.append(_hash_regularizer(algorithm.regularizer))
    return {
        "own": f"modified {algorithm.name}" if type(algorithm) in ALGORITHMS.values() else algorithm.name,
        "fingerprint": _compute_problem_fingerprint(problem, horizon),
        "code_hash": describe_code(hash_parts([problem.spec.code_hash, *codes, *_list_constants(problem)])),
    }


def describe_legacy_subclass(stored_settings: JsonObject, algorithm: Algorithm | None, mdp: MDP | None) -> JsonObject:
    """Return the settings that replace the new ones in a comparison with `stored_settings`. Usually there are none.

    Files of 0.1.2 identify even an uncustomized subclass of a built-in algorithm by its name and fingerprint.
    """
    is_legacy = stored_settings.get("algorithm", {}).keys() == {"own", "fingerprint"}
    if not is_legacy or mdp is None or not isinstance(algorithm, Algorithm) or algorithm.is_customized():
        return {}
    horizon = stored_settings.get("horizon") or stored_settings["times"][-1]
    fingerprint = _compute_problem_fingerprint(lower_algorithm(algorithm, mdp), horizon)
    return {"algorithm": {"own": algorithm.name, "fingerprint": fingerprint}}


def _compute_problem_fingerprint(problem: Problem, horizon: float) -> str:
    schedule_values = evaluate_schedules(problem.schedules, make_sample_times(horizon))
    return compute_fingerprint(sample_fingerprint_values(problem), schedule_values, *_list_constants(problem))


def _list_constants(problem: Problem) -> list[np.ndarray]:
    return jax.tree.leaves((problem.initial_values, problem.bounds, problem.inputs))


def describe_value(value: object, horizon: float, shape: tuple[int, int]) -> object:
    """Convert one argument to JSON. The `code_hash` of a schedule or a regulariser must be current."""
    if isinstance(value, CallableSchedule):
        values = evaluate_schedules((value,), make_sample_times(horizon))
        return _describe_function(value.function, compute_fingerprint(values), value.hash_code())
    if type(value) in _CLASSES.values():
        fields = {name: item for name, item in vars(value).items() if name not in _DERIVED_FIELDS}
        return {"type": type(value).__name__} | {name: np.asarray(item).tolist() for name, item in fields.items()}
    if isinstance(value, Regularizer):
        rows = np.random.default_rng(0).dirichlet(np.ones(shape[1]), shape[0])
        with float64_on_host():
            terms = compute_penalty_terms(value, jax.numpy.asarray(rows))
        return _describe_function(value.function or value, compute_fingerprint(*terms), _hash_regularizer(value))
    return value if value is None or isinstance(value, str) else np.asarray(value, float).tolist()


def _describe_function(function: object, fingerprint: str, digest: str) -> JsonObject:
    return {"own": get_function_name(function), "fingerprint": fingerprint, "code_hash": describe_code(digest)}


def describe_code(digest: str) -> dict[str, str]:
    """Return a hash of a user's code, with the versions under which it is reproducible."""
    return {"digest": digest[:32], "environment": _get_environment()}


@functools.cache
def _get_environment() -> str:
    libraries = (f"{name} {version(name)}" for name in ("jax", "numpy", "scipy", "optax"))
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    return ", ".join([f"acjax {acjax.__version__}", *libraries, python, f"{sys.platform} {platform.machine()}"])


def _hash_regularizer(regularizer: Regularizer) -> str:
    """Hash a regulariser whose `code_hash` has just been updated by `check`."""
    return hash_parts([type(regularizer).__name__, regularizer.code_hash, *jax.tree.leaves(regularizer)])


class Difference(NamedTuple):
    """How stored settings differ from new ones."""

    message: str
    is_certain: bool  # False if only a code hash differs, and an upgrade may be the cause


def compare_descriptions(stored: JsonObject, new: JsonObject) -> Difference | None:
    """Return the first entry of `new` that differs in `stored`. A certain difference takes precedence."""
    return max(_iterate_differences(stored, new, ""), key=lambda difference: difference.is_certain, default=None)


def _iterate_differences(stored: JsonObject, new: JsonObject, prefix: str) -> Iterator[Difference]:
    for name, new_value in new.items():
        stored_value = stored.get(name)
        if name == "code_hash":
            # Files of 0.1.2 have only the fingerprint.
            if stored_value is None or stored_value["digest"] == new_value["digest"]:
                continue
            message = f"{prefix}the code of {new['own']} or a constant that it reads has changed"
            is_certain = stored_value["environment"] == new_value["environment"]
            cause = f", or ({new_value['environment']}) traces it differently from ({stored_value['environment']})"
            yield Difference(message if is_certain else message + cause, is_certain)
        elif isinstance(stored_value, dict) and isinstance(new_value, dict):
            yield from _iterate_differences(stored_value, new_value, f"{prefix}in {name}, ")
        elif stored_value != new_value:
            yield Difference(f"{prefix}{name} is {stored_value!s:.60} there and {new_value!s:.60} here", True)


def iterate_user_functions(description: object) -> Iterator[str]:
    """Yield the names of the user-defined functions, which cannot be rebuilt from `description`."""
    if isinstance(description, dict):
        yield from [description["own"]] if "own" in description else ()
        for value in description.values():
            yield from iterate_user_functions(value)


def deserialize(description: object) -> object:
    """Rebuild the object from a description that contains no user-defined function."""
    if not isinstance(description, dict):
        return description
    arguments = {name: deserialize(value) for name, value in description.items() if name != "type"}
    return _CLASSES[description["type"]](**arguments)


def format_algorithm(description: JsonObject) -> str:
    """Return a short name, with the arguments that are not None."""
    if "own" in description:
        return description["own"]
    arguments = {name: value for name, value in description.items() if name != "type" and value is not None}
    return f"{description['type']}({', '.join(f'{name} {format_value(value)}' for name, value in arguments.items())})"


def format_value(value: JsonObject | ArrayLike) -> str:
    """Return a short form of one described argument."""
    if not isinstance(value, dict):
        return f"array{list(np.shape(value))}" if np.size(value) > 2 else str(value)
    if "own" in value:
        return value["own"]
    if value["type"] == "LogDecay":
        return f"{value['scale']:g}/(1+log(1+t)^{value['power']:g})"
    if value["type"] != "PowerLaw":
        return f"{value['type']}({value['temperature']:g})"
    delay, power = (f"{sign}{value[name]:g}" * (value[name] != 1) for sign, name in (("/", "delay"), ("^", "power")))
    return f"{value['scale']:g}" + f"/(1+t{delay}){power}" * (value["power"] != 0)
