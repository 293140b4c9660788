import math

import numpy as np
import optax
import oracles
import pytest
from cases import DENSE, EPISODIC, SLOW_DENSE, assert_close, load_case, make_single_state_mdp
from scipy.integrate import solve_ivp
from scipy.special import softmax

import acjax
from acjax import exact
from acjax.ir.lowering import lower_algorithm
from acjax.papers.identification import is_online_actor_critic, is_regularized_algorithm


@pytest.mark.parametrize("name", [*DENSE, EPISODIC])
def test_reference_ode(name):
    data, mdp, algorithm = load_case(name)
    path = acjax.solve_limit(mdp, algorithm, data["ode"].get("t", [data["T"]]))
    for table in ("q", "theta"):
        assert_close(path.params[table].squeeze(), data["ode"][table], 1e-9)


def test_derived_drift_matches_the_paper_with_sigma_normalised():
    _, mdp, algorithm = load_case("dense_5x3")
    alpha = algorithm.arguments["alpha"].scale
    assert acjax.check_drift(mdp, algorithm, lambda t, y: oracles.compute_online_drift(mdp, alpha, t, **y), rtol=1e-10)
    mismatch = acjax.check_drift(
        mdp, algorithm, lambda t, y: oracles.compute_online_drift(mdp, alpha, t, **y, normalised=False)
    )
    assert not mismatch
    assert "for theta[" in str(mismatch)
    assert mismatch.difference == pytest.approx(mdp.discount)


@pytest.mark.parametrize(
    "rate", [optax.linear_schedule(3.0, 1.0, 2), lambda t: 3 - math.fabs(t)], ids=["optax", "math"]
)
def test_any_callable_is_a_schedule(rate):
    """With one state and discount 0, Q' = alpha(t) (1 - Q), and here alpha integrates to 4."""
    path = acjax.solve_limit(make_single_state_mdp(0.0), acjax.OnlineActorCritic(rate), [2.0])
    assert_close(path.params["q"], 1 - np.exp(-4))


def test_a_short_pulse_in_a_schedule_is_not_stepped_over():
    pulse = acjax.OnlineActorCritic(lambda t: 10.0 * (t > 6.3) * (t < 6.4))
    assert_close(acjax.solve_limit(make_single_state_mdp(0.0), pulse, [10]).params["q"], 1 - np.exp(-1), 1e-9)


def test_a_failed_solve_is_an_error():
    with pytest.raises(acjax.SolveError, match="past t = 0"):
        acjax.solve_limit(make_single_state_mdp(0.9), acjax.OnlineActorCritic(1e300, q0=1e300), [1e-299])


def test_learning_metrics_match_the_exact_functions():
    mdp = acjax.forest()
    path = acjax.solve_limit(mdp, acjax.OnlineActorCritic(10), [0, 20])
    assert_close(path.objective, [7.97, 17.74], 0.005)
    assert_close(path.policy, softmax(path.params["theta"], 2))
    assert_close(path.gap, mdp.initial @ exact.optimal_values(mdp) - exact.objective(mdp, path.policy))
    assert_close(
        path.critic_error, np.linalg.norm(path.params["q"] - exact.action_values(mdp, path.policy), axis=(1, 2))
    )


@pytest.mark.parametrize("name", SLOW_DENSE)
def test_reference_long_horizon(name):
    data, mdp, algorithm = load_case(name)
    expected = data["long_horizon"]
    result = acjax.convergence(mdp, algorithm, expected["t"])
    actual = result.params | {"critic_error": result.critic_error, "gap": result.gap}
    for key, values in actual.items():
        assert_close(values, expected[key], 3e-5)
    assert (result.lojasiewicz.max(1) <= result.gradient_norm).all()
    assert_close([result.critic_constant, result.gap_constant], [expected["critic_constant"], expected["gap_constant"]])


def test_products_approach_their_constants_at_1e300():
    _, mdp, algorithm = load_case("dense_3x2")
    critic, gap = acjax.convergence(mdp, algorithm, [1e300]).products()
    assert (round(critic[0], 2), round(gap[0], 1)) == (5.13, 17.4)


def test_solve_limit_accepts_any_horizon():
    data, mdp, algorithm = load_case("dense_3x2")
    expected = data["long_horizon"]
    assert_close(acjax.solve_limit(mdp, algorithm, expected["t"]).params["theta"], expected["theta"], 3e-5)


def test_convergence_supports_other_schedules():
    mdp = load_case("dense_3x2")[1]
    algorithm = acjax.OnlineActorCritic(acjax.PowerLaw(4, 0.3), actor_rate=0.5, exploration=0.2)
    result = acjax.convergence(mdp, algorithm, [30, 300])
    assert_close(result.params["theta"], acjax.solve_limit(mdp, algorithm, [30, 300]).params["theta"], 3e-5)
    assert result.gap_constant is None
    with pytest.raises(ValueError, match="OnlineActorCritic only, got NaturalActorCritic"):
        acjax.convergence(mdp, acjax.NaturalActorCritic())


def test_papers_identify_an_algorithm_by_its_spec():
    def lower_spec(algorithm):
        return lower_algorithm(algorithm, make_single_state_mdp(0.5)).spec

    assert is_online_actor_critic(lower_spec(type("Subclass", (acjax.OnlineActorCritic,), {})(exploration=0.2)))
    for algorithm in (acjax.NaturalActorCritic(), acjax.SingleStreamActorCritic(), acjax.Sarsa()):
        assert not is_online_actor_critic(lower_spec(algorithm))
        assert not is_regularized_algorithm(lower_spec(algorithm))
    for algorithm in (acjax.LinearTD(), acjax.RegularizedActorCritic(sampling="stationary", box=1)):
        assert is_regularized_algorithm(lower_spec(algorithm))


def test_transient_states_keep_their_initial_values():
    transitions = load_case("dense_3x2")[1].transitions
    transitions[1:, :, 0] = 0
    mdp = acjax.MDP(transitions / transitions.sum(-1, keepdims=True), np.arange(6.0).reshape(3, 2) / 6)
    with pytest.warns(UserWarning, match="States 0 are transient"):
        result = acjax.convergence(mdp, acjax.OnlineActorCritic(q0=0.25), [1e100])
    assert (result.params["q"][0, 0] == 0.25).all()


def test_a_stiff_horizon_agrees_with_scipy():
    mdp = load_case("dense_3x2")[1]

    def compute_drift(t, y):
        return np.ravel(list(oracles.compute_online_drift(mdp, 100, t, *y.reshape(2, 3, 2)).values()))

    expected = solve_ivp(compute_drift, (0, 2000), np.zeros(12), "Radau", rtol=1e-10, atol=1e-12).y[:, -1]
    assert_close(
        np.ravel(list(acjax.solve_limit(mdp, acjax.OnlineActorCritic(100), [2000]).params.values())), expected, 1e-7
    )
