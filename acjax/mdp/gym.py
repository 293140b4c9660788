"""Gymnasium's toy-text environments, read from their table of outcomes."""

import inspect
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from acjax import checks
from acjax.mdp.labels import LabelledArray
from acjax.mdp.model import MDP

if TYPE_CHECKING:
    import gymnasium

type Environment = gymnasium.Env
type Container[T] = Mapping[Hashable, T] | Iterable[T]
type TransitionTable = Container[Container[Iterable[tuple[float, Hashable, float, bool]]]]

_KNOWN_CLASSES = {
    *("Env", "FrozenLakeEnv", "CliffWalkingEnv", "TaxiEnv"),
    *("Wrapper", "RewardWrapper", "TimeLimit", "Autoreset", "OrderEnforcing", "PassiveEnvChecker"),
    *("RecordEpisodeStatistics", "RenderCollection", "RecordVideo", "HumanRendering"),
}
_MIN_REWARD_EVALUATIONS = 50_000


class _Outcome(NamedTuple):
    state: Hashable
    action: Hashable
    probability: float
    next_state: Hashable
    reward: float
    terminated: bool


def make_environment(name: str, options: Mapping[str, object]) -> Environment:
    """Call `gymnasium.make`, and validate the boolean `options`."""
    try:
        import gymnasium
    except ImportError:
        raise ValueError(f'gym:{name} needs Gymnasium. Install it with: pip install "acjax[gym]"') from None
    try:
        env = gymnasium.make(name, **options)
    except (gymnasium.error.Error, TypeError, KeyError, ValueError, ImportError, AssertionError) as error:
        raise ValueError(f"Gymnasium cannot make {name} with the options {dict(options)}: {error}") from None
    # An environment tests a boolean option for truth, so any other non-empty value would enable it.
    for option, parameter in inspect.signature(type(env.unwrapped).__init__).parameters.items():
        is_boolean = isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool")
        if is_boolean and options.get(option, False) not in (False, True):
            raise ValueError(f"The option {option} of {name} must be true or false, got {options[option]!r}.")
    return env


def from_gymnasium(
    env: Environment | TransitionTable, discount: float = 0.99, initial: LabelledArray | None = None
) -> MDP:
    """Return the MDP of an environment that lists its outcomes in `P`, such as FrozenLake, CliffWalking or Taxi.

    Duplicate outcomes are summed, and `terminated` ends the episode. Deterministic reward wrappers are applied. Time
    limits are not part of an MDP, and are ignored.

    Args:
        env: an environment whose `step` methods are all known to match `P`, or a table `P[state][action]` of
            (probability, next state, reward, terminated).
        initial: [state]; the initial distribution. It is required unless `reset` samples `initial_state_distrib`.
    """
    layers = [] if isinstance(env, Mapping | Sequence | np.ndarray) and not isinstance(env, str) else _list_layers(env)
    outcomes = _list_outcomes(layers[-1].P if layers else env)
    states = _index_ids(state for outcome in outcomes for state in (outcome.state, outcome.next_state))
    actions = _index_ids(outcome.action for outcome in outcomes)
    for space_name, ids in (("observation_space", states), ("action_space", actions)):
        start = getattr(getattr(layers[-1], space_name, None), "start", None) if layers else None
        if isinstance(start, numbers.Integral) and next(iter(ids), start) != start:
            raise ValueError(
                f"{space_name} starts at {start}, but P has the ids {checks.format_list(ids)}. Make P a dict with the "
                "space's values as keys."
            )
    rewards = _apply_reward_wrappers(layers, outcomes)
    rows = [
        (states[x], actions[a], states[x_next], probability, reward, terminated)
        for (x, a, probability, x_next, _, terminated), reward in zip(outcomes, rewards, strict=True)
    ]
    initial = _get_initial(layers) if initial is None else initial
    state_names, action_names = list(map(str, states)), list(map(str, actions))
    return MDP.from_outcomes(rows, discount, initial, state_names=state_names, action_names=action_names)


def _get_defining_class(layer: object, method_name: str) -> str | None:
    """Return the Gymnasium class whose code the method runs, or None for other code, including a patched method."""
    if not hasattr(layer, method_name):
        return "Env"
    method = getattr(layer, method_name)
    if not inspect.ismethod(method) or method.__self__ is not layer or not inspect.isfunction(method.__func__):
        return None
    function = method.__func__
    is_gymnasium = function.__globals__.get("__name__", "").startswith("gymnasium.")
    return function.__code__.co_qualname.partition(".")[0] if is_gymnasium else None


def _find_unknown_layer(layers: list[Environment], method_name: str) -> str | None:
    """Return the class name of the first layer whose method may not follow `P` and `initial_state_distrib`.

    In `_KNOWN_CLASSES`, `step` and `reset` sample from these or pass the result through; Env defines no dynamics.
    FlattenObservation encodes each state as a distinct one-hot vector. Other observation wrappers may merge states.
    """
    for layer in layers:
        name, defining_class = type(layer).__name__, _get_defining_class(layer, method_name)
        is_one_hot = name == "FlattenObservation" and type(layer).__module__.partition(".")[0] == "gymnasium"
        if defining_class not in _KNOWN_CLASSES and not (is_one_hot and defining_class == "ObservationWrapper"):
            return name
    return None


def _list_layers(env: Environment) -> list[Environment]:
    """Return the wrappers from the outermost, then the environment. Raise unless each `step` matches `P`."""
    layers, base = [env], getattr(env, "unwrapped", env)
    if not hasattr(base, "P") or getattr(base, "fickle_passenger", False):
        raise ValueError(
            f"{base} has no table P that lists all its outcomes. Only toy-text environments do, such as "
            "FrozenLake-v1, CliffWalking-v1 and Taxi without a fickle passenger."
        )
    while layers[-1] is not base:
        layers.append(getattr(layers[-1], "env", base))
    if name := _find_unknown_layer(layers, "step"):
        raise ValueError(
            f"{name}.step is not known to match the table P, so it may change the transitions, observations or "
            "rewards. If the table P is the complete model, pass it alone: from_gymnasium(env.unwrapped.P, "
            "initial=...). Otherwise list the outcomes for MDP.from_outcomes."
        )
    return layers


def _get_initial(layers: list[Environment]) -> np.ndarray:
    if name := _find_unknown_layer(layers, "reset"):
        cause = f"{name}.reset is not known to sample initial_state_distrib"
    elif not layers or getattr(layers[-1], "initial_state_distrib", None) is None:
        cause = "there is no initial_state_distrib"
    else:
        return layers[-1].initial_state_distrib
    raise ValueError(f"The initial distribution is unknown: {cause}. Pass initial= (--initial), by state.")


def _list_outcomes(table: TransitionTable) -> list[_Outcome]:
    def list_items[T](level: Container[T]) -> Iterable[tuple[Hashable, T]]:
        return level.items() if isinstance(level, Mapping) else enumerate(level)

    try:
        return [
            _Outcome(state, action, *outcome)
            for state, actions in list_items(table)
            for action, outcomes in list_items(actions)
            for outcome in outcomes
        ]
    except TypeError:
        raise ValueError(
            f"P[state][action] must be a list of (probability, next state, reward, terminated); P is {table!r:.80}."
        ) from None


def _index_ids(ids: Iterable[Hashable]) -> dict[Hashable, int]:
    """Return the index of each distinct id. Numbers are sorted; other ids keep their order."""
    distinct = dict.fromkeys(ids)
    integers = [int(cast(float, item)) for item in distinct if isinstance(item, numbers.Real) and item % 1 == 0]
    return {item: index for index, item in enumerate(sorted(integers) if len(integers) == len(distinct) else distinct)}


def _apply_reward_wrappers(layers: list[Environment], outcomes: list[_Outcome]) -> list[float]:
    """Return each outcome's wrapped reward. Raise if repeated evaluations differ."""
    rewards = [outcome.reward for outcome in outcomes]
    wrappers = [layer for layer in reversed(layers) if _get_defining_class(layer, "step") == "RewardWrapper"]
    if not wrappers or not outcomes:
        return rewards
    attributes, rng = vars(layers[-1]), np.random.default_rng(0)
    saved_attributes = dict(attributes)

    def compute_reward(outcome: _Outcome) -> float:
        # `step` sets these attributes before a wrapper receives the reward, and a shaping reward may read them.
        attributes.update(s=outcome.next_state, lastaction=outcome.action)
        reward = outcome.reward
        for wrapper in wrappers:
            reward = wrapper.reward(reward)
        is_scalar = isinstance(reward, int | float | np.bool)
        return reward if is_scalar else checks.validate_number("A wrapped reward", reward)

    try:
        rewards = list(map(compute_reward, outcomes))
        # A shuffled order exposes a wrapper that depends on earlier calls.
        for index in rng.permutation(max(_MIN_REWARD_EVALUATIONS, 2 * len(outcomes))) % len(outcomes):
            if (reward := compute_reward(outcome := outcomes[index])) != rewards[index]:
                raise ValueError(
                    f"The reward wrappers ({checks.format_list([type(wrapper).__name__ for wrapper in wrappers])}) are "
                    f"random or stateful: in state {outcome.state}, they map the reward {outcome.reward} to both "
                    f"{rewards[index]} and {reward}. List each reward as an outcome for MDP.from_outcomes."
                )
    finally:
        attributes.clear()
        attributes.update(saved_attributes)
    return rewards
