"""Wang and Sirignano's online tabular actor-critic, equations (2.4) to (2.9), and two variants of its streams."""

from types import MappingProxyType

from jax import Array
from numpy.typing import ArrayLike

from acjax.algorithms.arguments import capture_arguments
from acjax.algorithms.interface import Algorithm, Step, Stream, Table, UpdateResult, VariableReader
from acjax.algorithms.row_ops import one_hot, softmax
from acjax.algorithms.schedules import ScheduleLike


def compute_policy_cache(p: VariableReader, x: Array, theta: Array) -> dict[str, Array]:
    """Return the cached policy f = softmax(theta) of one row."""
    return {"f": softmax(theta)}


def get_actor_policy(p: VariableReader, x: Array) -> Array:
    """Return the actor's policy f."""
    return p.f[x]


def compute_exploration_policy(p: VariableReader, x: Array) -> Array:
    """Return g: the actor's policy, mixed with uniform exploration."""
    return p.exploration * (1 / p.actions) + (1 - p.exploration) * p.f[x]


def compute_td_update(p: VariableReader, s: Step, next_value: Array) -> UpdateResult:
    """Return the TD update of q[x, a] with target reward + discount * next_value."""
    return (s.x, s.a), s.reward + s.discount * next_value - p.q[s.x, s.a]


def compute_critic_update(p: VariableReader, s: Step) -> UpdateResult:
    """Return the TD update whose next value is the mean of q[x_next] under g."""
    return compute_td_update(p, s, (compute_exploration_policy(p, s.x_next) * p.q[s.x_next]).sum())


def compute_actor_update(p: VariableReader, s: Step) -> UpdateResult:
    """Return the critic's value times the score of the action, with no baseline."""
    return s.x, p.q[s.x, s.a] * (one_hot(s.a, p.actions) - p.f[s.x])


def compute_natural_actor_update(p: VariableReader, s: Step) -> UpdateResult:
    """Return the row of advantages, which is the natural gradient of a softmax policy at a state."""
    return s.x, p.q[s.x] - (p.f[s.x] * p.q[s.x]).sum()


class OnlineActorCritic(Algorithm):
    """Tabular actor-critic with two sample streams.

    The critic follows the MDP under g = eta / A + (1 - eta) f, with step alpha / N. The actor
    follows the restarting MDP under f = softmax(theta), with step zeta(t) / N.

    Args:
        alpha: the critic's rate.
        q0, theta0: [state, action] initial values, 0 by default.
        actor_rate: zeta; the paper's is 1 / (1 + t).
        exploration: eta, in [0, 1]; the paper's is 1 / (1 + log(1 + t)^2).
    """

    input_ranges = MappingProxyType({"exploration": (0.0, 1.0)})

    @capture_arguments
    def __init__(
        self,
        alpha: ScheduleLike = 1.0,
        q0: ArrayLike | None = None,
        theta0: ArrayLike | None = None,
        actor_rate: ScheduleLike = "paper",
        exploration: ScheduleLike = "paper",
    ) -> None:
        tables = {"q": Table(q0, alpha, max_step=1), "theta": Table(theta0, actor_rate, cache=compute_policy_cache)}
        super().__init__(tables, self.make_streams(), {"exploration": exploration}, policy=get_actor_policy)

    def make_streams(self) -> list[Stream]:
        """Return the critic's stream and the actor's."""
        return [
            Stream(compute_exploration_policy, {"q": compute_critic_update}),
            Stream(get_actor_policy, {"theta": compute_actor_update}, restart=True),
        ]


class NaturalActorCritic(OnlineActorCritic):
    """The actor adds the critic's advantages to the row it visits: dtheta/dt = zeta sigma(x) (Q - <f, Q>).

    That is the natural policy gradient, with each state moving at the rate at which it is visited.
    """

    def make_streams(self) -> list[Stream]:
        return [
            Stream(compute_exploration_policy, {"q": compute_critic_update}),
            Stream(get_actor_policy, {"theta": compute_natural_actor_update}, restart=True),
        ]


class SingleStreamActorCritic(OnlineActorCritic):
    """Critic and actor learn from the same transitions, sampled under the exploring policy g."""

    def make_streams(self) -> list[Stream]:
        return [Stream(compute_exploration_policy, {"q": compute_critic_update, "theta": compute_actor_update})]
