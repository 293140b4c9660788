"""Validation of the arguments that several experiments take."""

import itertools
import math
from collections.abc import Callable, Collection

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from acjax import checks
from acjax.algorithms.interface import Algorithm
from acjax.ir.lowering import lower_algorithm
from acjax.ir.spec import AlgorithmSpec
from acjax.mdp.model import MDP
from acjax.papers.long_horizon import LATEST_TIME
from acjax.results.statistics import SCALE_RTOL

MAX_STEPS = 2.0**53  # per chain; float64 cannot represent every larger integer
_DEFAULT_TIME_COUNT = 41


def make_time_grid(times: ArrayLike | None, horizon: float | None) -> Float[np.ndarray, " time"]:
    """Return the validated `times`, or by default equally spaced times up to `horizon`."""
    if horizon is not None:
        horizon = checks.validate_number("horizon", checks.validate_positive("horizon", horizon), 0, LATEST_TIME)
    if times is None:
        return np.linspace(0, horizon or 1.0, _DEFAULT_TIME_COUNT)
    return checks.validate_increasing("times", times, horizon or LATEST_TIME)


def validate_step_count(n: float, horizon: float) -> None:
    """Raise ValueError if a chain would take more than `MAX_STEPS` steps."""
    if (step_count := float(n) * float(horizon)) > MAX_STEPS:
        raise ValueError(f"n * horizon = {step_count:g} exceeds 2**53 steps per chain. Reduce n or horizon.")


def validate_algorithm(
    experiment: str, mdp: MDP, algorithm: Algorithm | None, is_supported: Callable[[AlgorithmSpec], bool], expected: str
) -> None:
    """Raise ValueError unless `algorithm` is None, or is one for which the closed forms of `experiment` hold."""
    if algorithm is None:
        return
    spec = lower_algorithm(algorithm, mdp).spec
    prefix = f"{experiment} is for {expected} only, got {algorithm.name}"
    if not is_supported(spec):
        raise ValueError(f"{prefix} with other tables or functions. Use solve_limit or sweep.")
    if algorithm.is_customized():
        raise ValueError(f"{prefix}, user-defined or modified after construction. Pass values to the constructor.")


class StoredScales(list[float]):
    """The values of N of a stored result, which `rerun` repeats even if two differ only by rounding."""


def validate_scales(n: ArrayLike) -> np.ndarray:
    """Return `n` as a vector of values that are at least 1 and differ by more than rounding.

    The bits of N seed its chains, so two values that differ by rounding would have different chains.
    """
    scales = checks.validate_distinct_values("N", n, 1)
    for lower, upper in itertools.pairwise(sorted(scales.tolist())):
        if math.isclose(lower, upper, rel_tol=SCALE_RTOL) and not isinstance(n, StoredScales):
            raise ValueError(f"N lists {lower!r} and {upper!r}, which differ only by rounding. List each value once.")
    return scales


def match_scale(n: float, stored_scales: Collection[float]) -> float:
    """Return the stored value that equals `n` up to rounding, or `n` if there is none."""
    nearest = min(stored_scales, key=lambda stored: abs(stored - n), default=n)
    return nearest if math.isclose(nearest, n, rel_tol=SCALE_RTOL) else n
