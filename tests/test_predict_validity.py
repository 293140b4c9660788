"""Where the Gaussian limit applies, and the time grid on which it is solved."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad

import acjax

# Two equal actions, with mean reward 1 and variance 4.
TIED_MDP = acjax.MDP.from_outcomes([(0, a, 0, 0.5, r) for a in (0, 1) for r in (-1, 3)], 0.0)
SIGNS_MDP = acjax.MDP.from_outcomes([(0, 0, 0, 0.5, -1), (0, 0, 0, 0.5, 1)], 0.0)  # the ODE stays at 0
BROWNIAN_SUP = np.sqrt(np.pi / 2)  # E sup |W| on [0, 1]


def get_uniform_row(p, x):
    return jnp.ones(p.actions) / p.actions


def get_epsilon_greedy_row(p, x):
    return 0.1 + 0.8 * acjax.one_hot(p.q[x].argmax(), 2)


def compute_error(p, s):
    return s.reward - p.q[s.x, s.a]


def make_algorithm(change=compute_error, behaviour=get_uniform_row, q0=None, rate=1.0, inputs=None):
    stream = acjax.Stream(behaviour, {"q": lambda p, s: ((s.x, s.a), change(p, s))})
    return acjax.Algorithm({"q": acjax.Table(q0, rate)}, [stream], inputs)


def assert_constant(prediction, expected):
    """Four standard errors, plus 0.5% for the discretisation."""
    assert abs(prediction.constant - expected) < 4 * prediction.constant_standard_error + 0.005 * expected


DISCONTINUOUS = {
    "argmax_at_the_start": make_algorithm(behaviour=get_epsilon_greedy_row),
    "argmax_crossed": make_algorithm(behaviour=get_epsilon_greedy_row, q0=[[1.5, 1.3]]),
    "argmax_after_a_delay": make_algorithm(behaviour=get_epsilon_greedy_row, rate=lambda t: jnp.where(t > 0.3, 1, 0)),
    "small_comparison": make_algorithm(lambda p, s: compute_error(p, s) + 0.01 * (p.q[s.x, s.a] > 0.4)),
    "rounding": make_algorithm(lambda p, s: s.reward - jnp.round(p.q[s.x, s.a], 2)),
    "noise_only": make_algorithm(lambda p, s: (s.reward - 1) * (1 + (p.q[s.x, s.a] > 0)) - p.q[s.x, s.a]),
}


@pytest.mark.parametrize(
    "name", [name if i < 2 else pytest.param(name, marks=pytest.mark.slow) for i, name in enumerate(DISCONTINUOUS)]
)
def test_discontinuity_on_the_path_is_rejected(name):
    with pytest.raises(ValueError, match=r"q\[0, [01]\] is discontinuous in the tables"):
        acjax.predict(TIED_MDP, DISCONTINUOUS[name], 3, paths=16)


def test_noise_covariance_rejects_only_the_point_of_the_jump():
    algorithm = DISCONTINUOUS["argmax_at_the_start"]
    with pytest.raises(ValueError, match="discontinuous"):
        acjax.noise_covariance(TIED_MDP, algorithm)
    noise = acjax.noise_covariance(TIED_MDP, algorithm, params={"q": [[1 + 1e-4, 1]]})
    assert_allclose(np.diag(noise), [0.9 * 4, 0.1 * 4], 1e-6)


def test_persistent_tie_is_rejected_and_a_transversal_one_is_not():
    with pytest.raises(ValueError, match="stays tied"):
        acjax.predict(TIED_MDP.replace(discount=0.9), acjax.QLearning(alpha=20), 2, paths=16)
    mdp = acjax.MDP.from_outcomes([(0, a, 0, 0.5, r + a) for a in (0, 1) for r in (-1, 3)], 0.9)
    for q0 in (None, [[0.5, 0]]):
        assert acjax.predict(mdp, acjax.QLearning(5, q0=q0), 2, paths=16).constant > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        make_algorithm(lambda p, s: s.reward - jax.lax.stop_gradient(p.q[s.x, s.a])),
        make_algorithm(lambda p, s: compute_error(p, s) + (p.q[s.x].max() + p.q[s.x].min() - p.q[s.x].sum())),
        make_algorithm(lambda p, s: compute_error(p, s) + jnp.sign(p.q[s.x, s.a] + 1) - 1),
    ],
    ids=["stop_gradient", "maximum_that_cancels", "jump_off_the_path"],
)
def test_smooth_drift_with_non_smooth_code_has_the_known_variance(algorithm):
    """The sum of the entries follows dU = -U dt / 2 + 2 dW, where the ODE starts at its equilibrium."""
    algorithm.tables["q"] = acjax.Table(1.0)
    covariance = acjax.predict(TIED_MDP, algorithm, 2, paths=16).covariance[-1]
    assert_allclose(covariance.sum(), 4 * (1 - np.exp(-2)), 1e-6)


@pytest.mark.slow
def test_ties_in_terminal_states_are_accepted():
    outcomes = [(0, a, 1, 0.5, r + a) for a in (0, 1) for r in (-1, 3)] + [(1, a, 1, 1.0, 0) for a in (0, 1)]
    mdp = acjax.MDP.from_outcomes(outcomes, 0.9, terminal=[1])
    q_learning, sarsa = (
        acjax.predict(mdp, algorithm_class(5), 2, paths=16) for algorithm_class in (acjax.QLearning, acjax.Sarsa)
    )
    assert_allclose(q_learning.covariance, sarsa.covariance, 1e-6, 1e-9)  # every episode ends after one step


@pytest.mark.slow
def test_q_learning_on_frozen_lake_matches_simulation():
    """Ties have no noise in terminal states, and little between symmetric actions. Tolerance: see `assert_constant`."""
    mdp = acjax.from_gymnasium(pytest.importorskip("gymnasium").make("FrozenLake-v1"))
    prediction = acjax.predict(mdp, acjax.QLearning(20), 3)
    result = acjax.sweep(mdp, acjax.QLearning(20), 20_000, 3, chains=1000)
    standard_error = np.hypot(prediction.constant_standard_error, result.standard_error[0] * np.sqrt(20_000))
    assert abs(prediction.constant - result.scaled_error[0]) < 4 * standard_error + 0.005 * prediction.constant


@pytest.mark.parametrize(("delay", "horizon"), [(0.01, 1.0), (1e-7, 1.0), (1.0, 1e5)])
def test_decaying_rate_is_resolved(delay, horizon):
    """With a total rate of 1e-3, U is a time-changed Brownian motion to within 0.1%."""
    rate = acjax.PowerLaw(1e-3 / delay, 2, delay)
    prediction = acjax.predict(SIGNS_MDP, acjax.Sarsa(rate), horizon)

    def compute_integrand(u):  # u = 1 / (1 + t / delay)
        return 1e-6 / delay * u**2 * np.exp(-2e-3 * (u - final_u))

    final_u = 1 / (1 + horizon / delay)
    variance = quad(compute_integrand, final_u, 1)[0]
    assert_allclose(prediction.covariance[-1, 0, 0], variance, 1e-5)
    assert_constant(prediction, BROWNIAN_SUP * np.sqrt(variance))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "variance"),
    [
        (make_algorithm(lambda p, s: s.reward, rate=lambda t: jnp.where(abs(t - 0.3337) < 1e-3, 1.0, 0)), 2e-3),
        (make_algorithm(lambda p, s: s.reward * (abs(p.t - 0.3337) < 1e-3), inputs={"t": lambda t: t}), 2e-3),
        (
            make_algorithm(lambda p, s: s.reward, rate=lambda t: jnp.exp(-(((t - 0.5) / 0.01) ** 2))),
            0.01 * BROWNIAN_SUP,
        ),
    ],
    ids=["pulse_in_the_rate", "pulse_in_the_update", "gaussian_pulse"],
)
def test_short_burst_of_noise_is_resolved(algorithm, variance):
    prediction = acjax.predict(SIGNS_MDP, algorithm)
    assert_allclose(prediction.covariance[-1, 0, 0], variance, 1e-4)
    assert_constant(prediction, BROWNIAN_SUP * np.sqrt(variance))


def test_stiff_equilibrium_has_the_stationary_variance():
    prediction = acjax.predict(SIGNS_MDP, acjax.Sarsa(3e5), times=[1.0], paths=2)
    assert_allclose(prediction.covariance[-1, 0, 0], 3e5 / 2, 1e-5)


def test_random_numbers_do_not_depend_on_jax_options():
    def sample_results():
        bandit = acjax.bandit(temperatures=[0.1], steps=[0.01], iterations=20, runs=4)
        return acjax.predict(SIGNS_MDP, acjax.Sarsa(), paths=16).sups, bandit.final

    expected = sample_results()
    with jax.threefry_partitionable(False), jax.default_prng_impl("rbg"):
        np.testing.assert_equal(sample_results(), expected)
