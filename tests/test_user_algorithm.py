"""User-defined algorithms get a limit, a prediction and informative errors."""

import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, assert_mean, load_case

import acjax
from acjax import Algorithm, Stream, Table

MDP = load_case("dense_3x2")[1]


def get_uniform_row(p, x):
    return jnp.full(p.actions, 1 / p.actions)


def compute_state_td_update(p, s):
    return s.x, s.reward - p.gain[()] + s.discount * p.v[s.x_next] - p.v[s.x]


def compute_gain_update(p, s):
    return (), s.reward - p.gain[()]


def compute_epsilon_greedy_policy(p, x):
    return p.epsilon / p.actions + (1 - p.epsilon) * acjax.one_hot(p.q[x].argmax(), p.actions)


def compute_q_learning_update(p, s):
    return (s.x, s.a), s.reward + s.discount * p.q[s.x_next].max() - p.q[s.x, s.a]


def build_centred_td():
    tables = {"v": Table(axes=("state",), rate=3), "gain": Table(axes=(), rate=2)}
    return Algorithm(
        tables,
        [Stream(get_uniform_row, {"v": compute_state_td_update, "gain": compute_gain_update})],
        name="centred TD",
    )


@pytest.mark.slow
def test_tables_of_any_shape_get_a_limit_and_a_prediction():
    policy = np.full((3, 2), 0.5)
    gain = (acjax.exact.stationary_distribution(MDP, policy) * MDP.rewards).sum()
    path = acjax.solve_limit(MDP, build_centred_td(), [1, 500])
    assert_close(path.params["gain"], gain * (1 - np.exp([-2, -1000])))
    assert_close(path.params["v"][1], acjax.exact.state_values(MDP, policy) - gain / (1 - MDP.discount))
    assert path.critic_error is None

    prediction, simulation = (
        acjax.predict(MDP, build_centred_td(), times=[1]),
        acjax.simulate(MDP, build_centred_td(), 4000, [1], 4000),
    )
    scaled = np.column_stack(
        [4000**0.5 * (simulation.params[name][:, 0] - path.params[name][0]) for name in ("v", "gain")]
    )
    assert_mean(scaled[:, :, None] * scaled[:, None], prediction.covariance[0])


def test_q_learning_drift_is_zero_at_the_optimal_values():
    assert_close(acjax.drift(MDP, acjax.QLearning(q0=acjax.exact.optimal_action_values(MDP)))["q"], 0, 1e-14)


@pytest.mark.slow
def test_epsilon_greedy_has_a_random_limit():
    algorithm = Algorithm(
        {"q": Table(rate=2)},
        [Stream(compute_epsilon_greedy_policy, {"q": compute_q_learning_update})],
        {"epsilon": 0.1},
    )
    deviations = [acjax.simulate(MDP, algorithm, n, [2], 200).params["q"].std(0).max() for n in (100, 10_000)]
    assert deviations[1] > 0.5 * deviations[0]  # a smooth behaviour gives 0.1


@pytest.mark.parametrize(
    ("behaviour", "update", "message"),
    [
        (
            get_uniform_row,
            lambda p, s: (s.x, s.reward),
            r"change of shape \(\), but an index of 1 integers needs shape \(2,\)",
        ),
        (get_uniform_row, lambda p, s: s.reward, r"must return \(index, change\)"),
        (get_uniform_row, lambda p, s: ((s.x + 1, s.a), s.reward), r"index outside its shape \(3, 2\)"),
        (get_uniform_row, lambda p, s: ((s.x, s.a), p.alpha), "reads p.alpha, but here p has only"),
        (get_uniform_row, lambda p, s: ((s.x, s.a), 1 / p.q[s.x, s.a]), "NaN or infinite"),
        (get_uniform_row, lambda p, s: ((s.x, s.a), 1.0 if s.reward > 0 else 0.0), "jnp.where"),
        (lambda p, x: jnp.ones(2), compute_q_learning_update, r"sum of the behaviour <lambda>\[0\] is 2"),
        (lambda p, x: jnp.ones(3) / 3, compute_q_learning_update, r"must have shape \(3, 2\)"),
    ],
)
def test_invalid_algorithm_is_reported(behaviour, update, message):
    with pytest.raises(ValueError, match=message):
        acjax.sweep(MDP, Algorithm({"q": Table()}, [Stream(behaviour, {"q": update})]))


def test_each_table_needs_exactly_one_update():
    with pytest.raises(ValueError, match="exactly one stream"):
        Algorithm({"q": Table(), "v": Table()}, [Stream(get_uniform_row, {"q": compute_q_learning_update})])


def test_divergence_is_an_error():
    algorithm = Algorithm(
        {"q": Table(1.0)}, [Stream(get_uniform_row, {"q": lambda p, s: ((s.x, s.a), p.q[s.x, s.a] ** 2)})]
    )
    with pytest.raises(acjax.SolveError, match="could not be solved past t"):
        acjax.solve_limit(MDP, algorithm, [100])
    with pytest.raises(ValueError, match="overflowed"):
        acjax.simulate(MDP, algorithm, 10, [100], 2)


def test_a_changed_global_is_detected_in_updates_schedules_and_regularizers():
    level = 1.0

    def get_constant_update(p, s):
        return (), level

    def get_rate(t):
        return level

    def compute_penalty(row, x):
        return level * (row @ row)

    integrator, omega = (
        Algorithm({"v": Table(axes=(), rate=get_rate)}, [Stream(get_uniform_row, {"v": get_constant_update})]),
        acjax.OwnRegularizer(compute_penalty),
    )
    online, policy = acjax.OnlineActorCritic(get_rate), np.full((3, 2), 0.5)
    for level in (1.0, 1.0000001):
        assert_close(acjax.simulate(MDP, integrator, 10, [1], 1).params["v"], level**2, 1e-14)
        assert_close(acjax.drift(MDP, online)["q"], acjax.drift(MDP, acjax.OnlineActorCritic(level))["q"], 1e-14)
        assert_close(
            acjax.exact.objective(MDP, policy) - acjax.exact.objective(MDP, policy, omega),
            level / 2 / (1 - MDP.discount),
        )
