"""The built-in algorithms, under their names on the command line and in stored results."""

from acjax.algorithms.interface import Algorithm
from acjax.algorithms.online import NaturalActorCritic, OnlineActorCritic, SingleStreamActorCritic
from acjax.algorithms.regularized import LinearTD, RegularizedActorCritic
from acjax.algorithms.value_based import QLearning, Sarsa

ALGORITHMS: dict[str, type[Algorithm]] = {
    "online": OnlineActorCritic,
    "regularized": RegularizedActorCritic,
    "td": LinearTD,
    "q-learning": QLearning,
    "sarsa": Sarsa,
    "natural": NaturalActorCritic,
    "single-stream": SingleStreamActorCritic,
}
