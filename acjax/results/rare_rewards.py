"""Rewards that dominate the noise and are rarely sampled. No interval accounts for a value that no chain sampled."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from acjax.mdp.model import MDP
from acjax.mdp.outcomes import OutcomeRows

_MIN_VARIANCE_FRACTION = 0.2  # the 1% tail of a normal distribution has 0.085
_MAX_PROBABILITY = 0.01  # per step
_MIN_SAMPLE_COUNT = 10  # over all the chains of one N
_MAX_DENSE_STATES = 200
_MAX_ITERATIONS, _MAX_OPERATIONS = 10_000, 100_000_000


class RareReward(NamedTuple):
    """A reward, with the expected number of samples in one chain that are at least as far from the mean reward."""

    reward: float
    samples_per_chain: float

    @property
    def required_chains(self) -> float:
        """The number of chains whose interval accounts for this reward."""
        return _MIN_SAMPLE_COUNT / self.samples_per_chain


def compute_sufficient_steps(mdp: MDP, behaviour: Float[np.ndarray, "state action"]) -> float:
    """Return a step count, summed over chains, above which a sweep has the `required_chains` of any rare reward.

    This bound is much cheaper than `find_rare_reward`. With rewards scaled to [0, 1], no deviation exceeds 1, so the
    tail's probability is at least a fifth of the variance. The variance is at least the mean of Var(reward | state),
    and a step's state is drawn from the initial distribution or from the successors of some state.
    """
    rows = mdp.outcomes.to_rows()
    if not (reward_range := np.ptp(rows.reward)):
        return 0.0
    rewards = (rows.reward - rows.reward.min()) / reward_range
    probabilities = behaviour[rows.state, rows.action] * rows.probability
    means = np.bincount(rows.state, probabilities * rewards)
    variances = np.bincount(rows.state, probabilities * rewards**2) - means**2
    initial_variance = mdp.initial @ variances
    next_variances = np.where(rows.ends, initial_variance, variances[rows.next_state])
    min_variance = min(initial_variance, np.bincount(rows.state, probabilities * next_variances).min())
    return _MIN_SAMPLE_COUNT / _MIN_VARIANCE_FRACTION / min_variance if min_variance > 1e-12 else math.inf


def find_rare_reward(
    mdp: MDP, behaviour: Float[np.ndarray, "state action"], restart_probability: float, step_count: int
) -> RareReward | None:
    """Return the tail that has a fifth of the rewards' variance, if a chain samples it less than once on average.

    Args:
        behaviour: the action probabilities that the chain follows from the initial distribution.
        restart_probability: per step, besides the restart at the end of an episode.
    """
    rows = mdp.outcomes.to_rows()
    probabilities = behaviour[rows.state, rows.action] * rows.probability
    visits = _count_visits(rows, probabilities, mdp.initial, restart_probability, step_count)
    rewards, groups = np.unique(rows.reward, return_inverse=True)
    counts = np.bincount(groups, visits[rows.state] * probabilities)
    rewards, counts = rewards[counts > 0], counts[counts > 0]
    if len(rewards) < 2:
        return None
    deviations = np.abs(rewards - rewards @ (counts / counts.sum()))
    order = np.argsort(-deviations)
    variances = np.cumsum((counts * (deviations / deviations.max()) ** 2)[order])
    tail = order[: np.searchsorted(variances, _MIN_VARIANCE_FRACTION * variances[-1]) + 1]
    tail_count = float(counts[tail].sum())
    is_rare = tail_count < min(1, _MAX_PROBABILITY * step_count)
    return RareReward(float(rewards[tail[-1]]), tail_count) if is_rare else None


def _count_visits(
    rows: OutcomeRows, probabilities: np.ndarray, initial: np.ndarray, restart_probability: float, step_count: int
) -> Float[np.ndarray, " state"]:
    """Return the expected number of visits to each state in the first `step_count` steps."""
    state_count, distribution, visits = len(initial), initial, np.zeros(len(initial))
    restarts = probabilities * np.where(rows.ends, 1, restart_probability)
    transitions, restarts = probabilities - restarts, np.bincount(rows.state, restarts, state_count)
    if state_count <= _MAX_DENSE_STATES:
        power, power_sum = np.outer(restarts, initial), np.eye(state_count)
        np.add.at(power, (rows.state, rows.next_state), transitions)
        for bit in range(step_count.bit_length()):  # power = P^(2^bit), and power_sum adds the lower powers of P
            power /= power.sum(1, keepdims=True).clip(min=math.ulp(0))  # squaring amplifies errors in the row sums
            if step_count >> bit & 1:
                visits, distribution = visits + distribution @ power_sum, distribution @ power
            power, power_sum = power @ power, power_sum + power @ power_sum
        return visits
    iteration_count = 0
    while iteration_count < min(step_count, _MAX_ITERATIONS, _MAX_OPERATIONS / len(transitions)):
        previous, visits, iteration_count = distribution, visits + distribution, iteration_count + 1
        distribution = np.bincount(rows.next_state, previous[rows.state] * transitions, state_count)
        distribution += previous @ restarts * initial
        if (np.abs(distribution - previous) <= 1e-5 * previous).all():
            break
    return visits + (step_count - iteration_count) * distribution  # treat the last distribution as stationary
