"""Rates as functions of time.

The named forms are data, so changing their numbers compiles nothing. They compute with JAX, or
with the array library passed as `xp`.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from acjax import checks
from acjax.callbacks import call_on_host
from acjax.code_hash import ImpureFunctionError, get_function_name, hash_parts, hash_pure_function, validate_signature
from acjax.precision import float64_on_host
from acjax.python_state import iterate_state

ScheduleLike = float | str | Callable[..., ArrayLike]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PowerLaw:
    """The schedule scale (1 + t / delay)^-power. The paper's actor rate is `PowerLaw(1, 1)`.

    Example:
        >>> float(PowerLaw(scale=6, power=1)(2.0))
        2.0
    """

    scale: float = 1.0
    power: float = 1.0
    delay: float = 1.0

    def __call__(self, t: ArrayLike, xp: ModuleType = jnp) -> Array:
        return self.scale * (1 + xp.asarray(t) / self.delay) ** -self.power


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogDecay:
    """The schedule scale / (1 + log(1 + t)^power). The paper's exploration rate is `LogDecay(1, 2)`."""

    scale: float = 1.0
    power: float = 2.0

    def __call__(self, t: ArrayLike, xp: ModuleType = jnp) -> Array:
        return self.scale / (1 + xp.log1p(t) ** self.power)


PAPER_ACTOR_RATE, PAPER_EXPLORATION = PowerLaw(1.0, 1.0), LogDecay(1.0, 2.0)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class CallableSchedule:
    """A user's function of t. One that JAX cannot trace is called back on the host."""

    function: Callable[..., ArrayLike]
    label: str = dataclasses.field(default="A function of one number", repr=False, compare=False)
    code_hash: str = dataclasses.field(init=False, default="", repr=False)  # empty if it is called back

    def __post_init__(self) -> None:
        validate_signature(self.label, self.function, ("t",))
        try:
            digest = hash_pure_function(self._get_full_label(), self.function, self._call_traced, np.float64(0))
        except ImpureFunctionError:
            raise
        except Exception:  # plain Python fails on a tracer in many ways; a callback is never stale
            self.evaluate_on_host(np.zeros(1))
        else:
            object.__setattr__(self, "code_hash", digest)

    def __hash__(self) -> int:
        return hash(self.code_hash)  # a callable object need not be hashable

    def __call__(self, t: ArrayLike) -> Array:
        t = jnp.asarray(t, float)
        if self.code_hash:
            return jnp.vectorize(self._call_traced)(t)
        return call_on_host(self.evaluate_on_host, t.shape, t)

    def evaluate_on_host(self, times: np.ndarray) -> np.ndarray:
        """Call the function at each of `times`, without tracing it."""
        with float64_on_host():
            return np.reshape([self._call_concrete(t) for t in np.ravel(times).tolist()], np.shape(times))

    def hash_code(self) -> str:
        """Return a hash of its jaxpr or, if it has none, of its bytecode and the data that it reads."""
        return self.code_hash or hash_parts(iterate_state(self.function))

    def validate_purity(self, times: np.ndarray) -> None:
        """Raise ValueError if a function that is called back returns different values at `times` on a second call."""
        if self.code_hash:
            return
        if not np.array_equal(self.evaluate_on_host(times), self.evaluate_on_host(times), equal_nan=True):
            raise ImpureFunctionError(self._get_full_label())

    def _get_full_label(self) -> str:
        return f"{self.label} ({get_function_name(self.function)})"

    def _call_traced(self, t: Array) -> Array:
        value = jnp.asarray(self.function(t))
        if jnp.iscomplexobj(value):
            raise TypeError("complex value")
        return value.astype(float).reshape(())

    def _call_concrete(self, t: float) -> float:
        try:
            value = self.function(t)
        except Exception as error:
            raise ValueError(f"{self._get_full_label()} raised {error!r} at t = {t:g}.") from error
        if not isinstance(value, str | bytes):
            with contextlib.suppress(TypeError, ValueError):
                return float(np.asarray(value).item())
        raise ValueError(f"{self._get_full_label()} must return one real number, got {value!r:.80} at t = {t:g}.")


Schedule = PowerLaw | LogDecay | CallableSchedule
_NAMED_FORMS = {"power": PowerLaw, "log": LogDecay}


def make_schedule(name: str, value: ScheduleLike, paper: Schedule | None = None) -> Schedule:
    """Convert a number, a named form, a function of t, or text: "5", "paper", "power:5,0.5", "log:1,2"."""
    if isinstance(value, str):
        value = _parse_schedule(name, value, paper)
    if isinstance(value, PowerLaw | LogDecay):
        fields = {key: checks.validate_number(f"The {key} of {name}", field) for key, field in vars(value).items()}
        checks.validate_number(name, fields["scale"], 0)
        checks.validate_positive(f"The delay of {name}", fields.get("delay", 1))
        return type(value)(**fields)
    if callable(value):  # hashed again, because a variable that it reads may have changed
        return CallableSchedule(value.function if isinstance(value, CallableSchedule) else value, name)
    return PowerLaw(checks.validate_number(name, value, 0), 0.0)


def _parse_schedule(name: str, text: str, paper: Schedule | None) -> float | Schedule:
    if text == "paper" and paper is not None:
        return paper
    form, _, numbers = text.partition(":")
    try:
        return _NAMED_FORMS[form](*map(float, numbers.split(","))) if numbers else float(text)
    except KeyError, TypeError, ValueError:
        raise ValueError(
            f"{name} is {text!r}, but it must be a number, {'paper, ' * (paper is not None)}"
            "power:SCALE,POWER[,DELAY] or log:SCALE,POWER."
        ) from None
