"""The constructor arguments of the built-in algorithms: normalised and recorded in one way for all of them."""

import functools
import inspect
from collections.abc import Callable
from typing import Concatenate

import numpy as np
from numpy.typing import ArrayLike

from acjax import checks
from acjax.algorithms.interface import Algorithm
from acjax.algorithms.schedules import PAPER_ACTOR_RATE, PAPER_EXPLORATION, make_schedule
from acjax.exact.regularizers import make_regularizer


def _validate_features(features: ArrayLike | None) -> np.ndarray | None:
    if features is None:
        return None
    array = checks.validate_finite_array("features", features)
    if array.ndim != 3 or not array.size:
        raise ValueError(f"features must be [state, action, feature], got shape {array.shape}. Reshape them.")
    checks.validate_independent_features(array)
    return array


# By parameter name. The other parameters depend on the MDP, and are validated when the algorithm is lowered.
_NORMALIZERS: dict[str, Callable[..., object]] = {
    "alpha": functools.partial(make_schedule, "alpha"),
    "actor_rate": functools.partial(make_schedule, "actor_rate", paper=PAPER_ACTOR_RATE),
    "exploration": functools.partial(make_schedule, "exploration", paper=PAPER_EXPLORATION),
    "temperature": functools.partial(make_schedule, "temperature"),
    "features": _validate_features,
    "regularizer": make_regularizer,
    "policy": lambda policy: None if policy is None else checks.validate_distributions("policy", policy),
}


def capture_arguments[A: Algorithm, **P](
    constructor: Callable[Concatenate[A, P], None],
) -> Callable[Concatenate[A, P], None]:
    """Decorate an `__init__` so that it receives normalised arguments, which are recorded in signature order."""
    defaults = {name: item.default for name, item in list(inspect.signature(constructor).parameters.items())[1:]}
    call: Callable[..., None] = constructor

    @functools.wraps(constructor)
    def initialize(self: A, /, *args: P.args, **kwargs: P.kwargs) -> None:
        passed = dict(zip(defaults, args, strict=False)) | kwargs
        if len(passed.keys() & defaults.keys()) < len(args) + len(kwargs):
            call(self, *args, **kwargs)  # raises Python's TypeError for an unknown, repeated or surplus argument
        self.arguments = {
            name: _NORMALIZERS[name](value) if name in _NORMALIZERS else value
            for name, value in (defaults | passed).items()
        }
        call(self, **self.arguments)
        self.builtin_components = self.list_components()

    return initialize
