import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from cases import SLOW_DENSE, assert_close, load_case, make_regularizer
from scipy import stats
from scipy.special import softmax

import acjax
from acjax import exact
from acjax.experiments.bandit import compute_log_density

KINDS = ["entropy", "kl", "tsallis"]
DATA, MDP, _ = load_case("dense_3x2")
FEATURES = np.array(DATA["regularised"]["features"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", SLOW_DENSE)
def test_reference_values(name, kind):
    data, mdp, _ = load_case(name)
    reference_data, policy, theta = data["regularised"], np.array(data["exact"]["policy"]), data["exact"]["theta"]
    expected, omega, features = reference_data[kind], make_regularizer(kind, reference_data), reference_data["features"]
    functions = {
        "v": exact.state_values,
        "q": exact.action_values,
        "j": exact.objective,
        "gradient": exact.policy_gradient,
    }
    for key, function in functions.items():
        assert_close(function(mdp, policy, omega), expected[key])
    assert_close(exact.td_fixed_point(mdp, policy, features, omega), expected["td_fixed_point"])
    assert_close(exact.optimal_policy(mdp, omega), expected["policy_star"])
    assert_close(exact.optimal_action_values(mdp, omega), expected["q_star"])
    algorithm = acjax.RegularizedActorCritic(features, omega, data["alpha"], theta0=theta)
    for table, values in acjax.solve_limit(mdp, algorithm, [data["T"]]).params.items():
        assert_close(values[0], expected["ode"][table], 1e-8)


@pytest.mark.parametrize("kind", KINDS)
def test_reference_operators_and_fields(kind):
    expected, omega, policy = (
        DATA["regularised"][kind],
        make_regularizer(kind, DATA["regularised"]),
        DATA["exact"]["policy"],
    )
    with jax.enable_x64(True):
        assert_close([omega(np.array(row), x) for x, row in enumerate(policy)], expected["omega"])
    for operator, key in ((exact.bellman, "v"), (exact.action_bellman, "q")):
        assert_close(operator(MDP, expected[key], policy, omega), expected[key])
        assert_close(operator(MDP, expected[f"{key}_star"], regularizer=omega), expected[f"{key}_star"])
    for sampling in ("restart", "stationary"):
        algorithm = acjax.RegularizedActorCritic(
            FEATURES, omega, 1, expected["td_fixed_point"], np.log(policy), sampling=sampling
        )
        drift = acjax.drift(MDP, algorithm)
        assert_close(drift["theta"], expected[f"field_{sampling}"])
        assert_close(drift["w"], 0)


@pytest.mark.parametrize("name", SLOW_DENSE)
def test_reference_ode_in_a_box(name):
    data, mdp, _ = load_case(name)
    reference_data = data["regularised"]
    omega = make_regularizer("entropy", reference_data)
    algorithm = acjax.RegularizedActorCritic(
        reference_data["features"], omega, data["alpha"], None, data["exact"]["theta"], reference_data["box"]
    )
    for table, values in acjax.solve_limit(mdp, algorithm, [data["T"]]).params.items():
        assert_close(values[0], reference_data["entropy"]["ode_box"][table], 1e-6)


@pytest.mark.slow
def test_chains_stay_in_the_box_and_predict_rejects_it():
    algorithm = acjax.RegularizedActorCritic(FEATURES, box=0.01, actor_rate=3)
    assert np.abs(acjax.simulate(MDP, algorithm, 100, chains=16).params["theta"]).max() == 0.01
    assert -0.55 < acjax.sweep(MDP, algorithm, [1000, 10_000]).rate.slope < -0.42
    with pytest.raises(ValueError, match="box of theta is active"):
        acjax.predict(MDP, algorithm)


@pytest.mark.parametrize("sampling", ["restart", "stationary"])
def test_the_derived_drift_is_the_closed_form(sampling):
    algorithm = acjax.RegularizedActorCritic(FEATURES, acjax.Entropy(0.3), 2, sampling=sampling)
    assert acjax.check_drift(
        MDP, algorithm, lambda t, y: oracles.compute_entropy_drift(MDP, 2, 0.3, FEATURES, sampling, t, **y), rtol=1e-10
    )


def compute_entropy_penalty(row, x):
    return (row * jnp.log(row)).sum()


def compute_tsallis_penalty(row, x):
    return (row @ row - 1) / 2


@pytest.mark.parametrize(
    ("function", "builtin"), [(compute_entropy_penalty, acjax.Entropy), (compute_tsallis_penalty, acjax.Tsallis)]
)
@pytest.mark.parametrize("temperature", [0.002, 0.3, 20])
def test_a_user_regularizer_finds_the_same_optimum(function, builtin, temperature):
    mdp = load_case("dense_5x3")[1]
    assert_close(
        exact.optimal_policy(mdp, acjax.OwnRegularizer(function, temperature)),
        exact.optimal_policy(mdp, builtin(temperature)),
        1e-9,
    )


@pytest.mark.slow
def test_a_user_regularizer_runs_the_same_chains():
    user_defined, builtin = (
        acjax.RegularizedActorCritic(FEATURES, omega) for omega in (compute_entropy_penalty, acjax.Entropy(1))
    )
    assert_close(*(acjax.sweep(MDP, algorithm, 300, chains=8).sup_error for algorithm in (user_defined, builtin)), 1e-9)


def test_a_saturated_policy_gives_no_nan():
    runs = acjax.simulate(MDP, acjax.RegularizedActorCritic(FEATURES, theta0=[[900.0, -900]] * 3), 50, [1], chains=4)
    assert_close(runs.objective, exact.objective(MDP, [[1, 0]] * 3))


def test_td_chains_approach_the_fixed_point_under_an_optax_schedule():
    policy, omega = softmax(DATA["exact"]["theta"], 1), make_regularizer("entropy", DATA["regularised"])
    schedule = optax.join_schedules([optax.constant_schedule(0.1), acjax.PowerLaw(0.1, 0.7, 1000)], [500])
    result = acjax.two_timescale(
        MDP, acjax.LinearTD(policy, FEATURES, omega), [1e3, 1e4, 1e6], 32, critic_step=schedule
    )
    assert_close(result.rest_point["w"], DATA["regularised"]["entropy"]["td_fixed_point"])
    distance = result.fixed_point_distance.mean(0)
    assert distance[2] < distance[1] / 3 < distance[0] / 3


@pytest.mark.slow
def test_two_timescale_chains_approach_the_soft_optimum():
    """An independent implementation gave mean distances of 0.16, 0.059 and 0.019."""
    result = acjax.two_timescale(MDP, acjax.RegularizedActorCritic(box=5), [1e4, 1e5, 1e6], 48)
    assert_close(result.rest_policy, exact.optimal_policy(MDP, acjax.Entropy(0.5)), 1e-7)
    distances = result.policy_distance
    assert (np.abs(distances.mean(0) - [0.16, 0.059, 0.019]) < 5 * np.sqrt(2) * stats.sem(distances)).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: acjax.RegularizedActorCritic(np.dstack([FEATURES, FEATURES.sum(2)])), "linearly dependent.*feature 3"),
        (lambda: acjax.Entropy(0), "temperature must be above 0"),
        (lambda: acjax.Tsallis(-1), "temperature must be above 0"),
        (lambda: acjax.QLearning(temperature=0), "temperature must be above 0"),
        (lambda: acjax.KL(1, [[0.5, 0.5], [1, 0]]), r"reference\[1, 1\] is 0"),
        (lambda: acjax.sweep(MDP, acjax.RegularizedActorCritic(FEATURES[:2])), "features has shape"),
        (lambda: acjax.sweep(MDP, acjax.RegularizedActorCritic(box=(1, -1))), "low < high"),
        (lambda: acjax.sweep(MDP, acjax.LinearTD([[1, 0]] * 3, np.eye(6)[:, :2].reshape(3, 2, 2))), "dependent"),
        (lambda: exact.optimal_values(MDP, lambda row, x: row), "must return one number"),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_bandit_score_gives_the_reference_gradient():
    actions, weights = np.polynomial.legendre.leggauss(60)
    with jax.enable_x64(True):
        log_f, score = map(
            np.asarray, jax.vmap(jax.value_and_grad(compute_log_density), (None, 0))(np.array([0.0, 1.0]), actions)
        )
    soft_reward = 1 - 10 * (actions - 0.5) ** 2 - 0.2 * log_f
    assert_close(weights * np.exp(log_f) @ soft_reward, -4.27469376, 1e-8)
    assert_close(weights * np.exp(log_f) * (soft_reward - 0.2) @ score, [2.911251, -0.789491], 1e-6)


def test_bandit_matches_the_reference_values():
    """The references are means of 1,000 other runs, to three decimals."""
    result = acjax.bandit()
    expected = [[[0.499, 0.103], [0.5, 0.105], [0.506, 0.172]], [[0.5, 0.11], [0.5, 0.116], [0.5, 0.158]]]
    assert (np.abs(result.final.mean(2) - expected) < 5 * np.sqrt(2) * stats.sem(result.final, 2) + 0.0005).all()
    assert "Stand-in" in str(result)


@pytest.mark.parametrize("reward", [lambda a: -5 * abs(float(a) + 0.3), [[-1, -3.5], [-0.3, 0], [1, -6.5]]])
def test_the_bandit_finds_the_peak_of_a_user_reward(reward):
    result = acjax.bandit(reward, [0.2], [0.002], runs=50)
    assert_close(result.mean[0, 0, -1], -0.3, 5 * stats.sem(result.final[0, 0, :, 0]))


@pytest.mark.parametrize("sampling", ["restart", "stationary"])
@pytest.mark.slow
def test_unbounded_rest_point_is_the_limit_of_the_mean_ode(sampling):
    """A box that is never active makes acjax integrate the ODE from the start."""
    theta0 = np.random.default_rng(0).normal(size=MDP.model.shape)
    closed_form, integrated = (
        acjax.two_timescale(MDP, acjax.RegularizedActorCritic(theta0=theta0, box=box, sampling=sampling), [10], 1)
        for box in (None, 100)
    )
    assert_close(closed_form.rest_point["theta"], integrated.rest_point["theta"], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("box", [None, 4])
def test_the_rest_point_is_found_when_some_probabilities_are_near_zero(box):
    """Each action inside the box has the same q - tau log f as the others of its row, however small f is."""
    mdp = acjax.garnet(13, 7, 13)
    features = np.random.default_rng(0).normal(size=(13, 7, 4))
    result = acjax.two_timescale(mdp, acjax.RegularizedActorCritic(features, box=box), [10], 1)
    policy, theta = result.rest_policy, result.rest_point["theta"]
    soft_values = features @ exact.td_fixed_point(mdp, policy, features, acjax.Entropy(0.5)) - 0.5 * np.log(policy)
    gain, is_interior = soft_values - (policy * soft_values).sum(1, keepdims=True), np.abs(theta) < (box or np.inf)
    assert policy.min() < 1e-3 and result.rest_speed < 1e-10
    assert_close((policy * gain)[is_interior], 0, 13 * 1e-9)  # every state has at least a 1 / 130 of the visits
    assert (gain * theta)[~is_interior].min(initial=0) >= 0
    if box is None:
        assert_close(theta.sum(1), 0, 1e-8)
