import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import (
    BUILTIN_NAMES,
    EPISODIC,
    SLOW_DENSE,
    assert_close,
    assert_mean,
    load_case,
    make_builtin_algorithms,
    make_single_state_mdp,
)

import acjax
from acjax.ir.lowering import lower_algorithm
from acjax.limit.covariance import linearize
from acjax.limit.drift import compute_drift
from acjax.limit.smoothness import is_known_smooth, runs_user_code


@functools.cache
def predict_case(name):
    data, mdp, algorithm = load_case(name)
    return acjax.predict(mdp, algorithm, data["T"])


@pytest.mark.parametrize("name", SLOW_DENSE)
def test_reference_covariance_and_constant(name):
    (data, mdp, algorithm), prediction = load_case(name), predict_case(name)
    expected, traces = data["clt"], prediction.compute_traces()
    np.testing.assert_allclose(np.diag(prediction.covariance[-1]), expected["variance"], 1e-6)
    np.testing.assert_allclose(
        [traces["q"][-1], traces["theta"][-1]], [expected["trace_q"], expected["trace_theta"]], 1e-6
    )
    noise = acjax.noise_covariance(
        mdp, algorithm, data["T"], {key: path[-1] for key, path in prediction.params.items()}
    )
    np.testing.assert_allclose(
        np.diag(noise).reshape(2, -1).sum(1), [expected["noise_trace_q"], expected["noise_trace_theta"]], 1e-6
    )
    tolerance = 4 * np.hypot(prediction.constant_standard_error, expected["c_standard_error"]) + 0.005 * expected["c"]
    assert abs(prediction.constant - expected["c"]) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense_3x2", "dense_5x3", EPISODIC])
def test_the_constant_is_within_two_percent_of_simulation(name):
    """The two standard errors together are below 0.65%, so 2% is more than three of them."""
    (data, mdp, algorithm), prediction = load_case(name), predict_case(name)
    result = acjax.sweep(mdp, algorithm, 10_000, data["T"], chains=500, rtol=0.009)
    assert (
        np.hypot(prediction.constant_standard_error / prediction.constant, result.standard_error / result.mean) < 0.0065
    )
    assert prediction.error(10_000) == pytest.approx(result.mean[0], rel=0.02)
    assert_mean(result.sup_error[0] < prediction.quantile(0.9, 10_000), 0.9)


@pytest.mark.parametrize("name", ["dense_3x2", EPISODIC])
@pytest.mark.slow
def test_the_bands_cover_95_percent_at_each_time(name):
    (_, mdp, algorithm), prediction = load_case(name), predict_case(name)
    runs = acjax.simulate(mdp, algorithm, 5000, prediction.time[4::4], chains=1500)
    for table, (low, high) in prediction.band(5000).items():
        is_inside = (low[4::4] <= runs.params[table]) & (runs.params[table] <= high[4::4])
        assert_mean(is_inside[:, :, mdp.model.recurrent], 0.95)


def test_n_for_an_error_is_the_first_that_reaches_it():
    prediction = predict_case("dense_3x2")
    n = prediction.n_for(0.03)
    assert prediction.error(n) <= 0.03 < prediction.error(n - 1)
    assert prediction.n_for(0.03, 0.95) > n


@pytest.mark.slow
@pytest.mark.parametrize("case_name", ["dense_3x2", "dense_5x3"])
@pytest.mark.parametrize("name", BUILTIN_NAMES)
def test_every_algorithm_converges_at_the_square_root_rate_to_its_predicted_constant(name, case_name):
    """Within 5 standard errors, after allowing 1 / sqrt(N) for the next term of the expansion."""
    mdp = load_case(case_name)[1]
    algorithm = make_builtin_algorithms(mdp)[name]
    result, prediction = acjax.sweep(mdp, algorithm, [1000, 16_000], chains=[4000, 2000]), acjax.predict(mdp, algorithm)
    errors = np.hypot(result.standard_error / result.mean, prediction.constant_standard_error / prediction.constant)
    assert (np.abs(result.scaled_error / prediction.constant - 1) < 5 * errors + result.n**-0.5).all()


def test_a_large_prediction_is_rejected_immediately():
    with pytest.raises(ValueError, match=r"limited to 2,048 parameters.*this has 6,000"):
        acjax.predict(acjax.garnet(500, 6))


def compute_guarded_ratio(p, s):
    """Return an update whose reverse-mode derivative is NaN at q = 0."""
    q = p.q[s.x, s.a]
    return (s.x, s.a), s.reward + jnp.where(q > 0, p.q[s.x_next, s.a_next] / q, -q)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*BUILTIN_NAMES, "custom"])
def test_the_jacobian_is_the_drifts_central_difference(name):
    """With steps of 1e-5, truncation and rounding are each about 1e-10."""
    mdp = load_case(EPISODIC)[1]
    custom = acjax.Algorithm(
        {"q": acjax.Table()}, [acjax.Stream(lambda p, x: jnp.full(2, 0.5), {"q": compute_guarded_ratio})]
    )
    problem = lower_algorithm((make_builtin_algorithms(mdp) | {"custom": custom})[name], mdp)
    with jax.enable_x64(True):
        y = np.random.default_rng(0).uniform(1, 2, problem.spec.parameter_count)
        steps = 1e-5 * np.eye(len(y))
        compute_drifts = jax.jit(jax.vmap(lambda y: compute_drift(problem, 0.7, y)))
        expected = (compute_drifts(y + steps) - compute_drifts(y - steps)).T / 2e-5
        assert_close(linearize(problem, 0.7, y, uses_differences=False)[0], expected, 1e-8)
        assert np.isfinite(linearize(problem, 0.7, 0 * y, uses_differences=False)[0]).all()


def compute_loop_update(p, s):
    """Return reward - q / 2, using a while loop, which reverse mode rejects."""
    _, half = jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, c[1] / 2), (0, p.q[s.x, s.a]))
    return (s.x, s.a), s.reward - half


def test_jacobian_of_a_while_loop_uses_forward_mode():
    stream = acjax.Stream(lambda p, x: jnp.ones(1), {"q": compute_loop_update})
    problem = lower_algorithm(acjax.Algorithm({"q": acjax.Table()}, [stream]), make_single_state_mdp(0.0))
    with jax.enable_x64(True):
        assert_close(linearize(problem, 0.0, np.ones(1), uses_differences=False)[0], -0.5)


@pytest.mark.parametrize("name", BUILTIN_NAMES)
def test_only_q_learning_needs_smoothness_checks(name):
    mdp = load_case("dense_3x2")[1]
    algorithm = make_builtin_algorithms(mdp)[name]
    problem = lower_algorithm(algorithm, mdp)
    assert is_known_smooth(problem) == (not (isinstance(algorithm, acjax.QLearning) or runs_user_code(problem)))
