"""Regularisers and bandit rewards that run a user's code: convexity, scale and recompilation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import logsumexp

import acjax
from acjax import exact

REWARDS = np.array([[1.0, 0.0, 0.5], [0.0, 0.3, 0.2]])
UNIFORM = np.full((2, 3), 1 / 3)


def make_mdp(rewards=REWARDS):
    """Return an MDP with discount 0, so V* is the convex conjugate of the regulariser at the rewards."""
    return acjax.MDP(np.full((2, 3, 2), 0.5), rewards, 0.0)


def compute_negative_entropy(row, x):
    return (row * jnp.log(row)).sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda row, x: -5 * row @ row,
        lambda row, x: jnp.where(x == 1, -1, 1) * row @ row,
        lambda row, x: row @ row - 0.2 * jnp.abs(row[0] - 0.4),
        lambda row, x: row @ row - 0.05 * jnp.exp(-(((row[0] - 0.9) / 0.02) ** 2)),
        lambda row, x: row @ row + 0.1 * (row[0] > 0.7),
        lambda row, x: 1e9 - row @ row,
    ],
    ids=["concave", "in_one_state", "kink", "near_a_vertex", "jump", "large_offset"],
)
def test_non_convex_regularizer_is_rejected(function):
    with pytest.raises(ValueError, match="not convex"):
        exact.optimal_values(make_mdp(), function)


@pytest.mark.parametrize(
    "call",
    [
        lambda function: acjax.solve_limit(make_mdp(), acjax.RegularizedActorCritic(None, function)),
        lambda function: acjax.simulate(make_mdp(), acjax.LinearTD(regularizer=function)),
        lambda function: jax.jit(lambda values: exact.bellman(make_mdp(), values, None, function))(np.zeros(2)),
    ],
)
def test_concave_regularizer_is_rejected_by_algorithms_and_under_jit(call):
    with pytest.raises(ValueError, match="not convex"):
        call(lambda row, x: -row @ row)


@pytest.mark.parametrize(
    "function",
    [
        lambda row, x: row.max() + jnp.abs(row - 1 / 3).sum(),
        lambda row, x: -jnp.sqrt(row).sum(),
        lambda row, x: (1 / row).sum(),
        lambda row, x: row[0],
        lambda row, x: (row.astype(jnp.float32) ** 2).sum(),
        lambda row, x: row @ row - 9 * row.sum() ** 2,  # convex only on the simplex
    ],
)
def test_convex_regularizer_is_accepted(function):
    expected = REWARDS.mean(1) - float(function(jnp.asarray(UNIFORM[0]), 0))
    assert_allclose(exact.state_values(make_mdp(), UNIFORM, function), expected, 1e-5)


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_user_regularizer_reaches_the_optimum_with_any_penalty_and_scale(scale):
    def compute_scaled(row, x):
        return scale * 0.3 * compute_negative_entropy(row, x)

    for penalty in (-1e3, -1e13, -1e100):
        rewards = np.where([0, 0, 1], penalty, REWARDS)
        values = exact.optimal_values(make_mdp(scale * rewards), compute_scaled)
        assert_allclose(values, scale * 0.3 * logsumexp(rewards / 0.3, axis=1), 1e-12)


def test_log_barrier_keeps_a_positive_probability_on_a_penalised_action():
    """The optimum is 1 / (multiplier - reward), where the multiplier makes the row sum to 1."""
    rewards = np.array([1, 0, -1e13])
    multiplier = brentq(lambda value: (1 / (value - rewards)).sum() - 1, 1.5, 10, xtol=1e-15)
    policy = exact.optimal_policy(make_mdp([rewards] * 2), lambda row, x: -jnp.log(row).sum())
    assert_allclose(policy[0], 1 / (multiplier - rewards), 1e-9)


def test_subclass_is_recompiled_and_maximises_the_overridden_terms():
    class ScaledEntropy(acjax.Entropy):
        factor = 2.0

        def terms(self, row, log_row, x):
            return tuple(self.factor * term for term in super().terms(row, log_row, x))

    regularizer = ScaledEntropy(1.0)
    for ScaledEntropy.factor in (2.0, 0.5):
        expected = ScaledEntropy.factor * logsumexp(REWARDS / ScaledEntropy.factor, axis=1)
        assert_allclose(exact.optimal_values(make_mdp(), regularizer), expected, 1e-12)
    ScaledEntropy.factor = -1.0
    with pytest.raises(ValueError, match="ScaledEntropy is not convex"):
        exact.optimal_values(make_mdp(), regularizer)


def test_subclass_attributes_are_assignable_pytree_leaves():
    class WeightedEntropy(acjax.Entropy):
        def __init__(self, weight):
            super().__init__(1.0)
            self.weight = weight

        def terms(self, row, log_row, x):
            return tuple(self.weight * term for term in super().terms(row, log_row, x))

    regularizer = WeightedEntropy(0.25)
    regularizer.temperature = 2.0
    assert jax.tree.leaves(regularizer) == [2.0, 0.25]
    assert_allclose(exact.objective(make_mdp(), UNIFORM, regularizer), REWARDS.mean() + 0.5 * np.log(3), 1e-12)


def test_edited_function_is_traced_again_under_grad():
    weights = [1.0]

    def compute_penalty(row, x):
        return weights[0] * row @ row

    for weights[0] in (1.0, 3.0):
        value, _ = jax.value_and_grad(lambda policy: exact.objective(make_mdp(), policy, compute_penalty))(UNIFORM)
        assert_allclose(value, REWARDS.mean() - weights[0] / 3, atol=1e-6)


def test_gradient_flows_into_a_value_that_the_function_captures():
    def compute_objective(weight):
        return exact.objective(make_mdp(), UNIFORM + 0 * weight, lambda row, x: weight * row @ row)

    assert_allclose(jax.grad(compute_objective)(2.0), -1 / 3, 1e-6)


def test_edited_bandit_reward_is_traced_again():
    peaks = [0.0]

    def compute_reward(action):
        return -10 * (jax.jit(lambda: jnp.asarray(np.array(peaks)).sum())() - action) ** 2

    for peaks[0] in (0.5, -0.5):
        result = acjax.bandit(compute_reward, temperatures=[0.1], steps=[0.005], runs=16)
        assert_allclose(result.final[..., 0].mean(), peaks[0], atol=0.1)  # the policy's smallest deviation
