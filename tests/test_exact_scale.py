"""Exact quantities whose entries differ by many orders of magnitude."""

import itertools
from fractions import Fraction

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

import acjax
from acjax import exact


def make_penalty_mdp(penalty):
    """Return an MDP whose state 0 stays (reward 1), moves to state 1 (0) or stays (`penalty`). State 1 has up to 2."""
    return acjax.MDP(np.eye(2)[[[0, 1, 0], [1, 1, 1]]], [[1, 0, penalty], [2, 1.5, penalty]], 0.75)


def make_line_mdp(states, discount, initial=None):
    """Return a line of states whose actions stay or advance. The only reward is in the last state."""
    successors = np.c_[np.arange(states), np.minimum(np.arange(states) + 1, states - 1)]
    return acjax.MDP(np.eye(states)[successors], np.eye(states)[-1], discount, initial)


def solve_rational(matrix, rhs):
    rows = [[*row, value] for row, value in zip(matrix, rhs, strict=True)]
    for k, i in itertools.product(range(len(rows)), repeat=2):
        if i != k:
            rows[i] = [a - b * rows[i][k] / rows[k][k] for a, b in zip(rows[i], rows[k], strict=True)]
    return [float(row[-1] / row[k]) for k, row in enumerate(rows)]


@pytest.mark.parametrize("penalty", [-1e13, -1e30, -1e150])
def test_penalty_on_an_unused_action_does_not_change_the_optimum(penalty):
    mdp = make_penalty_mdp(penalty)
    assert_allclose(exact.optimal_values(mdp), [6, 8], 1e-14)
    values = np.zeros(2)
    for _ in range(200):
        values = 0.1 * logsumexp((mdp.rewards + 0.75 * mdp.transitions @ values) / 0.1, axis=1)
    assert_allclose(exact.optimal_values(mdp, acjax.Entropy(0.1)), values, 1e-13)
    # Each gap between actions is above the temperature, so the Tsallis optimum is deterministic.
    assert_allclose(exact.optimal_values(mdp, acjax.Tsallis(0.1)), [6, 8], 1e-14)


def test_penalty_does_not_hide_unique_optimal_actions():
    mdp = acjax.MDP(np.full((2, 3, 2), 0.5), [[1, 0, -1e13], [2, 1.5, -1e13]], 0.75)
    assert exact.limiting_constants(mdp).gap == pytest.approx(2 * 2 / (3 * 0.25))
    tied = acjax.MDP(np.full((2, 3, 2), 0.5), [[0.3, 0.1 + 0.2, -1e13], [2, 1.5, -1e13]], 0.75)
    assert exact.limiting_constants(tied).gap is None


@pytest.mark.parametrize("seed", range(5))
def test_penalty_in_a_transient_state_does_not_change_other_values(seed):
    rng = np.random.default_rng(seed)
    matrix = np.triu(rng.random((6, 6)) ** 4) + 1e-3 * np.eye(6)
    matrix[0] = [0, 0, 0, 0, 0, 1]
    matrix[4] = [0, 0, 0, 0, 0.5, 0.5]
    rewards, order = np.array([-1e20, -1e13, 1, 1e-9, 1e-20, 1e-30]), rng.permutation(6)
    matrix = (matrix / matrix.sum(1, keepdims=True))[order][:, order]
    system = [[(i == j) - Fraction(0.9) * Fraction(matrix[i, j]) for j in range(6)] for i in range(6)]
    values = exact.state_values(acjax.MDP(matrix[:, None], rewards[order], 0.9), np.ones((6, 1)))
    assert_allclose(values, solve_rational(system, map(Fraction, rewards[order])), 1e-12)


@pytest.mark.parametrize(("states", "discount"), [(50, 0.3), (600, 0.4)])
def test_small_values_and_visits_keep_their_relative_accuracy(states, discount):
    mdp, distance = make_line_mdp(states, discount, np.eye(states)[0]), np.arange(states)
    forward = np.tile([0.0, 1.0], (states, 1))
    assert_allclose(exact.optimal_values(mdp), discount ** distance[::-1] / (1 - discount), 1e-11)
    assert_allclose(exact.visitation_measure(mdp, forward)[:-1, 1], (1 - discount) * discount ** distance[:-1], 1e-11)
    difference = exact.performance_difference(mdp, forward[:, ::-1], forward)
    assert_allclose(difference, discount ** (states - 1) / (1 - discount), 1e-11)


@pytest.mark.parametrize("discount", [1 - 1e-9, 1 - 1e-13])
def test_discount_near_one_needs_no_row_exchange(discount):
    """A lazy cycle has the smallest margin of diagonal dominance. A constant reward 1 has value 1 / (1 - discount)."""
    stay = np.random.default_rng(0).random(50)
    matrix = np.diag(stay) + np.roll(np.diag(1 - stay), 1, 1)
    values = exact.state_values(acjax.MDP(matrix[:, None], np.ones(50), discount), np.ones((50, 1)))
    assert_allclose(values, 1 / (1 - discount), 10 * np.finfo(float).eps / (1 - discount))


def test_gradient_of_a_nearly_deterministic_policy_keeps_its_relative_accuracy():
    mdp, policy = acjax.MDP([[[1], [1]]], [[3, 1]], 0.5), [[1, 1e-30]]
    assert_allclose(exact.policy_gradient(mdp, policy), [[4e-30, -4e-30]], 1e-13)
    assert_allclose(exact.advantage(mdp, policy), [[2e-30, -2]], 1e-13)


def test_policy_iteration_terminates_when_tied_values_come_from_cancellation():
    """Every policy has the values `potential`, because the rewards are shaped by it."""
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.ones(50) / 20, (50, 2))
    potential = rng.normal(size=50) * 10.0 ** rng.integers(-8, 8, 50)
    mdp = acjax.MDP(transitions, potential[:, None] - 0.999 * transitions @ potential, 0.999)
    assert_allclose(exact.optimal_values(mdp), potential, 0, 1e-12 * np.abs(potential).max())


@pytest.mark.parametrize("shape", ["two_modes", "unequal_modes", "increasing", "decreasing"])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("states", "rate"), [(9, 2.0**-330), (61, 1e-13), (601, 2.0**-7)])
def test_stationary_distribution_beyond_the_range_of_float64(states, rate, shuffled, shape):
    """A birth and death chain has a product form. The three sizes use GTH, dense LU and sparse elimination."""
    half = states // 2
    descents = {"two_modes": half, "unequal_modes": half + 1, "increasing": 0, "decreasing": states}[shape]
    descending = np.arange(states - 1) < descents
    up, down = np.where(descending, rate, 0.25), np.where(descending, 0.25, rate)
    matrix = np.diag(up, 1) + np.diag(down, -1)
    order = np.random.default_rng(0).permutation(states) if shuffled else np.arange(states)
    mdp = acjax.MDP((matrix + np.diag(1 - matrix.sum(1)))[order][:, None, order], np.ones(states))
    expected = softmax(np.append(0, np.cumsum(np.where(descending, 1, -1))) * np.log(4 * rate))[order]
    assert_allclose(exact.stationary_distribution(mdp, np.ones((states, 1)))[:, 0], expected, 1e-10, 1e-290)
    if states == 9:
        with jax.enable_x64(True):
            traced = jax.vmap(lambda policy: exact.stationary_distribution(mdp, policy))(np.ones((2, states, 1)))
        assert_allclose(traced[1, :, 0], expected, 1e-10, 1e-290)
