"""Parsers for option values, and the options that define the MDP and the algorithm."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import acjax

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from acjax.exact.regularizers import Regularizer

_DEMO_ALPHA, _DEMO_HORIZON = 10.0, 20.0
_ALGORITHM_HELP = "online (the default), regularized, td, q-learning, sarsa, natural or single-stream."
_SCHEDULE_HELP = "a number, paper, power:SCALE,POWER or log:SCALE,POWER"
_MDP_HELP = (
    "A CSV, npz or JSON file; gym:FrozenLake-v1; or forest, riverswim, gridworld or garnet, with options "
    "as in garnet:states=8,actions=4. Without one, a demonstration runs on the forest."
)


def make_option(help_text: str, *flags: str) -> typer.models.OptionInfo:
    """Return a Typer option. Without `flags`, it is named after its parameter."""
    return typer.Option(*flags, help=help_text)


def parse_integer(text: str) -> int:
    """Parse an integer, which may use scientific notation such as 1e4."""
    if not (text := str(text)).isdecimal() and not float(text).is_integer():
        raise ValueError(text)
    return int(text) if text.isdecimal() else int(float(text))


def parse_numbers(option_name: str, text: str | None) -> list[float] | None:
    """Parse comma-separated numbers such as "1e2,1e4". Return None if `text` is None."""
    try:
        return None if text is None else [float(item) for item in text.split(",")]
    except ValueError:
        raise ValueError(f"--{option_name} must be numbers separated by commas, as in 1e2,1e4; got {text!r}.") from None


def parse_array(option_name: str, text: str | None) -> ArrayLike | None:
    """Parse one or more numbers, or read a JSON or npz file's only array or its array named `option_name`."""
    if not text:
        return text
    if not text.lower().endswith((".json", ".npz")):
        values = parse_numbers(option_name, text) or []
        return values[0] if len(values) == 1 else values
    from acjax.mdp.loading import prefix_errors, read_arrays

    with prefix_errors(path := Path(text).expanduser()):
        content = read_arrays(path)
        if not isinstance(content, Mapping):
            return content
        if option_name not in content and len(content) != 1:
            raise ValueError(f"The file must hold one array, or one named {option_name}; got {len(content)} entries.")
        return content[option_name if option_name in content else next(iter(content))]


def drop_unset(**values: object) -> dict[str, Any]:
    """Return the keyword arguments that are not None, so that the library's defaults apply to the others."""
    return {name: value for name, value in values.items() if value is not None}


@dataclasses.dataclass(eq=False, repr=False)
class Model:
    """The options that load `mdp`. Without a `source`, the command runs the demonstration."""

    source: Annotated[str | None, typer.Argument(metavar="MDP", help=_MDP_HELP, show_default=False)] = None
    discount: Annotated[float | None, make_option("Overrides the MDP's discount; 0.9 if it has none.")] = None
    initial: Annotated[str | None, make_option("The initial state distribution, as a list or a file.")] = None
    terminal: Annotated[str | None, make_option("States whose entry ends the episode, as in 5,7.")] = None
    axes: Annotated[str | None, make_option("The order of an array's axes, as in action,state,next.")] = None
    key: Annotated[list[str] | None, make_option("An array's name in the file, as in transitions=T.")] = None

    def __post_init__(self) -> None:
        keys = dict(item.partition("=")[::2] for text in self.key or () for item in text.split(","))
        terminal = [name.strip() for name in self.terminal.split(",")] if self.terminal else None
        initial, self.is_demo = parse_array("initial", self.initial), self.source is None
        self.mdp = acjax.load_mdp(self.source or "forest", self.discount, initial, terminal, axes=self.axes, keys=keys)

    def resolve_horizon(self, horizon: float | None, times: list[float] | None) -> float:
        """Return `horizon`, or if it is None the default horizon extended to cover `times`."""
        return max([_DEMO_HORIZON if self.is_demo else 1.0, *(times or [])]) if horizon is None else horizon


@dataclasses.dataclass(eq=False, repr=False)
class Setup(Model):
    """The MDP's options, and the name and constructor arguments of a built-in algorithm."""

    algorithm: Annotated[str | None, make_option(_ALGORITHM_HELP)] = None
    alpha: Annotated[str | None, make_option("The critic's rate: 1, or 10 in the demonstration.")] = None
    actor_rate: Annotated[str | None, make_option(f"zeta(t): {_SCHEDULE_HELP}.")] = None
    exploration: Annotated[str | None, make_option(f"eta(t): {_SCHEDULE_HELP}.")] = None
    regularizer: Annotated[str | None, make_option("entropy, kl or tsallis.")] = None
    temperature: Annotated[float | None, make_option("Of the regulariser (0.5), or of the softmax of Q (1).")] = None
    reference: Annotated[str | None, make_option("A file with the KL reference policy; uniform by default.")] = None
    features: Annotated[str | None, make_option("A JSON or npz file of features by state and action.")] = None
    policy: Annotated[str | None, make_option("A file with the policy that td evaluates; uniform by default.")] = None
    box: Annotated[str | None, make_option("Clip theta to -L..L, or to LOW,HIGH.")] = None
    sampling: Annotated[str | None, make_option("The regularised actor's samples: restart or stationary.")] = None
    q0: Annotated[str | None, make_option("The critic's initial value: a number or a file.", "--q0", "--w0")] = None
    theta0: Annotated[str | None, make_option("The actor's initial value: a number or a file.")] = None

    def build_algorithm(self, default_name: str = "online", default_alpha: float | None = None) -> acjax.Algorithm:
        """Construct the algorithm. Raise ValueError for an option that its constructor does not accept."""
        from acjax.algorithms.registry import ALGORITHMS
        from acjax.checks import validate_choice

        name = (self.algorithm or default_name).replace("regularised", "regularized")
        constructor = ALGORITHMS[validate_choice("--algorithm", name, ALGORITHMS)]
        parameters = inspect.signature(constructor).parameters
        arguments = drop_unset(actor_rate=self.actor_rate, exploration=self.exploration, sampling=self.sampling)
        arguments["alpha"] = self.alpha or default_alpha or (_DEMO_ALPHA if self.is_demo else 1.0)
        arrays = {"features": self.features, "policy": self.policy, "box": self.box, "theta0": self.theta0}
        arrays["w0" if "w0" in parameters else "q0"] = self.q0
        arguments |= {key: parse_array(key, text) for key, text in drop_unset(**arrays).items()}
        penalty = drop_unset(regularizer=self.regularizer, temperature=self.temperature, reference=self.reference)
        if penalty and "regularizer" in parameters:
            penalty = {"regularizer": self._build_regularizer()}
        if unused := [key.replace("_", "-") for key in arguments | penalty if key not in parameters]:
            raise ValueError(f"--{unused[0]} does not apply to the algorithm {name}. Remove it, or pass --algorithm.")
        return constructor(**arguments | penalty)

    def _build_regularizer(self) -> Regularizer:
        from acjax.checks import validate_choice, validate_policy

        names = ["kl"] if self.reference else ["entropy", "kl", "tsallis"]
        name = validate_choice("--regularizer", self.regularizer or names[0], names)
        temperature = 0.5 if self.temperature is None else self.temperature
        if name != "kl":
            return (acjax.Tsallis if name == "tsallis" else acjax.Entropy)(temperature)
        reference = parse_array("reference", self.reference or None)
        return acjax.KL(temperature, validate_policy(None, self.mdp.model.shape) if reference is None else reference)
