"""Named arrays, from an npz or a JSON file, as the arguments of `MDP`."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from acjax import checks
from acjax.mdp.dense import STANDARD_AXES, find_valid_axes
from acjax.mdp.field_names import KEY_NAMES, find_near_miss, match_key
from acjax.mdp.labels import Names, decode_name, validate_names

type Arguments = dict[str, Any]  # keyword arguments of `MDP`, which validates them
type Arrays = Mapping[str, object]
_REQUIRED_KEYS = ("transitions", "rewards")


def extract_arguments(arrays: Arrays, axes: str | None, keys: Mapping[str, str], overrides: Arguments) -> Arguments:
    """Return the arguments of `MDP`, each found under a standard key or the one in `keys`, with `overrides` applied.

    The keys "states" and "actions" hold names in some files, and counts or sampled trajectories in others.
    """
    for name in keys:
        checks.validate_choice("A name in keys", name, KEY_NAMES)
    arguments: Arguments = {}
    fields = {key: match_key(key) for key in arrays if key not in keys.values()}
    for name in KEY_NAMES:
        matches = [keys[name]] if name in keys else [key for key, field in fields.items() if field == name]
        if len(matches) > 1 or not set(matches) <= set(arrays) or (not matches and name in _REQUIRED_KEYS):
            raise ValueError(
                f"It has {'several arrays' if len(matches) > 1 else 'no array'} for {name}; its keys are "
                f"{checks.format_list(arrays)}. Select one with keys={{'{name}': ...}} (--key {name}=...). "
                "A file must hold one model only."
            )
        if matches and (value := arrays[matches[0]]) is not None:
            arguments[name] = value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value

    transitions = arguments["transitions"] = checks.validate_finite_array("transitions", arguments["transitions"])
    if transitions.ndim == 4:
        raise ValueError(f"transitions has shape {transitions.shape}, which suggests several models. Save only one.")
    explicit_axes = axes or arguments.get("axes")
    axes = _infer_axes(transitions) if explicit_axes is None else ",".join(np.atleast_1d(explicit_axes).astype(str))

    unknown_keys = [key for key, field in fields.items() if field is None]
    sizes = dict(zip(axes.replace(" ", "").split(","), transitions.shape, strict=False))
    for key in unknown_keys:
        if (kind := key.strip().casefold()) in ("states", "actions"):
            entries = _list_entries(arrays, key)
            is_numeric = all(entry.lstrip("-").replace(".", "", 1).isdecimal() for entry in entries)
            if len(set(entries)) == len(entries) == sizes.get(kind[:-1]) and not is_numeric:
                arguments.setdefault(f"{kind[:-1]}_names", entries)
    arguments |= overrides | {"axes": explicit_axes}
    state_names = arguments.get("state_names")
    states = validate_names("state", state_names, sizes.get("state") if state_names is None else None)
    _reject_near_misses(arrays, unknown_keys, [name for name in KEY_NAMES if arguments.get(name) is None], states)
    return arguments | {"axes": axes}


def _list_entries(arrays: Arrays, key: str) -> list[str]:
    """Return the entries of a scalar or a vector as text, or [] for any other value."""
    with contextlib.suppress(ValueError):  # a pickled or ragged array
        value = arrays[key]
        if (array := np.asarray(list(value.values()) if isinstance(value, dict) else value)).ndim <= 1:
            return list(map(decode_name, array.ravel().tolist()))
    return []


def _reject_near_misses(arrays: Arrays, keys: Iterable[str], fields: Names, states: Names, parent: str = "") -> None:
    """Raise if one of the unknown `keys`, or a JSON key nested in it, probably means one of the unset `fields`."""
    for key in keys:
        is_json = isinstance(arrays, dict)  # an npz array is read only if it is needed
        if is_json and arrays[key] in (None, []):
            continue
        if field := find_near_miss(key, fields, functools.partial(_list_entries, arrays, key), states):
            hint = "move it to the top level" if parent else f"pass keys={{'{field}': {key!r}}} (--key {field}={key})"
            raise ValueError(
                f"The key {parent + key!r} is not recognised, but it resembles {field}. If it holds the {field} "
                f"argument of acjax.MDP, rename it or {hint}. If it is unrelated, remove it."
            )
        if is_json and isinstance(child := arrays[key], dict):
            _reject_near_misses(child, child, fields, states, f"{parent}{key}.")


def _infer_axes(transitions: np.ndarray) -> str:
    """Return the axis order that the shape implies, unless only another order makes the rows sum to 1."""
    if transitions.ndim != 3:
        return STANDARD_AXES  # the MDP constructor reports the shape
    first, second, third = shape = transitions.shape
    if first == second == third > 1:
        raise ValueError(
            f"transitions has shape {shape}: with as many actions as states, the order of its axes is ambiguous, "
            'and each order gives a different MDP. Pass --axes (axes=) "state,action,next" or "action,state,next".'
        )
    axes = STANDARD_AXES if first == third else "action,state,next" if second == third else "state,next,action"
    valid_axes = find_valid_axes(transitions)
    return axes if axes in valid_axes or not valid_axes else valid_axes[0]
