"""Reopening a stored result, and computing it again."""

import dataclasses
from typing import cast

import numpy as np

import acjax
from acjax.algorithms.interface import Algorithm
from acjax.engine.host.sharding import get_local_devices, get_unsupported_reason
from acjax.experiments.arguments import StoredScales
from acjax.experiments.context import ExperimentContext
from acjax.experiments.progress import ProgressLike
from acjax.files import PathLike
from acjax.results import serialization
from acjax.results.base import Result
from acjax.results.registry import read_result
from acjax.results.summary import JsonObject, Report, Summary, convert_to_json
from acjax.results.sweep import DIAGNOSTICS, PART_PREFIX, Sweep

# Other versions or devices round differently, and may choose other windows.
_RTOL = 1e-3
_RESIDUALS = ("rest_speed",)  # dominated by rounding error, so not compared
_UNPOOLED_AXES = {"n", "time", "term", "step", "temperature", "iteration", "bound"}  # scaled index by index
_MIN_RELATIVE_SCALE = 1e-6  # of the largest value over time: a value that decays to 0 keeps an absolute error


def load_result(path: PathLike) -> Result:
    """Open a file written by `save`, or by a sweep's `out=`."""
    return read_result(path)


@dataclasses.dataclass(repr=False)
class Rerun(Report):
    """A stored result and its recomputation. It is truthy if they agree."""

    stored: Result
    result: Result

    @property
    def identical(self) -> bool:
        """Whether every number is the same, apart from diagnostics that an older version did not store."""
        new_diagnostics = [name for name in DIAGNOSTICS if name not in self.stored.variables]
        return self.stored.dataset.equals(self.result.dataset.drop_vars(new_diagnostics, errors="ignore"))

    @property
    def differences(self) -> dict[str, float]:
        """For each array, the largest difference relative to the largest entry at the same N and time."""
        names, ignored = self.stored.variables | self.result.variables, (*_RESIDUALS, *DIAGNOSTICS)
        return {name: _compute_difference(self.stored, self.result, name) for name in names if name not in ignored}

    @property
    def agrees(self) -> bool:
        """Whether all the differences are within 0.1%."""
        return all(difference <= _RTOL for difference in self.differences.values())

    def __bool__(self) -> bool:
        return self.agrees

    def _get_details(self) -> JsonObject:
        return {"identical": self.identical, "agrees": self.agrees, "differences": self.differences}

    def summary(self) -> Summary:
        verdict = "is identical to" if self.identical else "agrees within 0.1% with" if self.agrees else "DIFFERS from"
        remarks = [f"The new {self.result.kind} {verdict} the stored one."]
        if self.stored.provenance != self.result.provenance:
            remarks += [f"Stored: {self.stored.provenance}", f"New: {self.result.provenance}"]
        differences = self.differences
        return Summary([], {"array": [*differences], "largest relative difference": [*differences.values()]}, remarks)


def _compute_difference(stored: Result, result: Result, name: str) -> float:
    if name not in stored.variables or name not in result.variables:
        return np.inf
    (axes, old), new = stored.variables[name], result.variables[name][1]
    if old.shape != new.shape:
        return np.inf
    if old.dtype != float:
        return 0.0 if np.array_equal(old, new) else np.inf
    is_finite = np.isfinite(old) & np.isfinite(new)
    if not np.array_equal(old[~is_finite], new[~is_finite], equal_nan=True):
        return np.inf
    old, new = np.where(is_finite, old, 0), np.where(is_finite, new, 0)
    magnitudes = np.maximum(np.abs(old), np.abs(new))
    if isinstance(result, Sweep) and "chain" in axes:
        scales = _compute_error_scales(result, name, magnitudes)
    else:
        pooled_axes = tuple(i for i, axis in enumerate(axes) if axis not in _UNPOOLED_AXES)
        scales = magnitudes.max(pooled_axes, keepdims=True, initial=0)
        time_names = ("step",) if name == "mixing" else ("time", "iteration")  # a bandit's "step" is a step size
        if time_axes := tuple(i for i, axis in enumerate(axes) if axis in time_names and axis != name):
            scales = np.maximum(scales, _MIN_RELATIVE_SCALE * scales.max(time_axes, keepdims=True))
    return float(np.max(np.abs(old - new) / np.where(scales > 0, scales, 1), initial=0))


def _compute_error_scales(result: Sweep, name: str, magnitudes: np.ndarray) -> np.ndarray:
    """Return the scale of each chain's error: it is accurate to 0.1% of its running sup, down to the resolution."""
    if name == "pointwise_error":
        magnitudes = np.fmax(magnitudes, result.variables["running_sup"][1])
    elif name.startswith(PART_PREFIX):  # the ODE's tolerance is checked against the total only
        magnitudes = np.fmax(magnitudes.max(1, keepdims=True), _MIN_RELATIVE_SCALE * result.sup_error)
    return magnitudes if result.resolution is None else np.maximum(magnitudes.T, result.resolution / _RTOL).T


def rerun(
    source: PathLike | Result, algorithm: Algorithm | None = None, *, progress: ProgressLike = False, **own: object
) -> Rerun:
    """Compute a stored result again from its settings, and compare.

    Args:
        algorithm: required if it contained user-defined functions, which a file stores only by name and fingerprint.
        own: likewise `reward` for a bandit, and `critic_step` and `actor_step` for `two_timescale`.
    """
    stored = source if isinstance(source, Result) else load_result(source)
    if stored.kind == "bench":
        raise ValueError("Timings cannot be reproduced. Run bench again instead.")
    own |= {} if algorithm is None else {"algorithm": algorithm}
    arguments = {name: value for name, value in stored.settings.items() if name not in ("rtol", "unfinished", *own)}
    for name, value in arguments.items():
        if functions := list(serialization.iterate_user_functions(value)):
            raise ValueError(
                f"This result used the user-defined {', '.join(functions)}, which is stored only by name and "
                f"fingerprint. Pass it again from Python: acjax.rerun(path, {name}=...)."
            )
    arguments = {name: serialization.deserialize(value) for name, value in arguments.items()} | own
    if isinstance(scales := arguments.get("n"), list):
        arguments["n"] = StoredScales(scales)
    legacy_settings = serialization.describe_legacy_subclass(stored.settings, algorithm, stored.mdp)
    if algorithm is not None and "horizon" in arguments:  # fail before a long sweep runs
        context = ExperimentContext(stored.mdp, algorithm, cast(float, arguments["horizon"]))
        _validate_argument(stored, "algorithm", legacy_settings.get("algorithm", context.description))
    if stored.engine:
        engine = "auto" if get_unsupported_reason(get_local_devices()[0]) else stored.engine
        arguments |= {"engine": engine, "progress": progress}
    result = getattr(acjax, stored.kind)(*filter(None, [stored.mdp]), **arguments)
    for name in own:
        _validate_argument(stored, name, (result.settings | legacy_settings).get(name))
    return Rerun(stored, result)


def _validate_argument(stored: Result, name: str, description: object) -> None:
    old, new = stored.settings.get(name), convert_to_json(description)
    difference = serialization.compare_descriptions({name: old}, {name: new})
    if difference and difference.is_certain:  # otherwise only the versions may differ, and the comparison decides
        raise ValueError(
            f"The {name} passed is not the one that produced this result: a name, an argument, the code or the "
            f"fingerprint of its values differs ({difference.message})."
        )
