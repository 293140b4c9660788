"""Q-learning and SARSA, with a softmax of Q as the behaviour policy."""

from collections.abc import Callable
from types import MappingProxyType

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from acjax.algorithms.arguments import capture_arguments
from acjax.algorithms.interface import Algorithm, Step, Stream, Table, UpdateResult, VariableReader
from acjax.algorithms.online import compute_td_update
from acjax.algorithms.row_ops import softmax
from acjax.algorithms.schedules import ScheduleLike


def compute_boltzmann_policy(p: VariableReader, x: Array) -> Array:
    """Return softmax(q[x] / temperature)."""
    return softmax(p.q[x] * (1 / p.temperature))


def compute_greedy_policy(p: VariableReader, x: Array) -> Array:
    """Return the uniform distribution over the actions that maximise q[x]."""
    is_maximal = jnp.where(p.q[x] == p.q[x].max(), 1.0, 0.0)
    return is_maximal / is_maximal.sum()


def compute_q_learning_update(p: VariableReader, s: Step) -> UpdateResult:
    """Return the TD update with target reward + discount * max(q[x_next])."""
    return compute_td_update(p, s, p.q[s.x_next].max())


def compute_sarsa_update(p: VariableReader, s: Step) -> UpdateResult:
    """Return the TD update with target reward + discount * q[x_next, a_next]."""
    return compute_td_update(p, s, p.q[s.x_next, s.a_next])


class _ValueBased(Algorithm):
    input_ranges = MappingProxyType({"temperature": (1e-300, float("inf"))})
    update: Callable[[VariableReader, Step], UpdateResult]
    learned: Callable[[VariableReader, Array], Array]  # the reported policy

    @capture_arguments
    def __init__(self, alpha: ScheduleLike = 1.0, temperature: ScheduleLike = 1.0, q0: ArrayLike | None = None) -> None:
        if getattr(temperature, "scale", 1) == 0:
            raise ValueError("temperature must be above 0, got 0. Greedy behaviour has no single limit ODE.")
        tables, streams = {"q": Table(q0, alpha, max_step=1)}, [Stream(compute_boltzmann_policy, {"q": self.update})]
        super().__init__(tables, streams, {"temperature": temperature}, policy=self.learned)


class QLearning(_ValueBased):
    """Q-learning with step alpha / N. It samples from softmax(Q / temperature) and learns the greedy policy."""

    update, learned = staticmethod(compute_q_learning_update), staticmethod(compute_greedy_policy)


class Sarsa(_ValueBased):
    """SARSA with step alpha / N. It samples from, and learns, softmax(Q / temperature)."""

    update, learned = staticmethod(compute_sarsa_update), staticmethod(compute_boltzmann_policy)
