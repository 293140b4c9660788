from types import SimpleNamespace

import numpy as np
import pytest
from cases import assert_close, assert_mean, load_case
from scipy import stats

import acjax
from acjax.engine.host.driver import ErrorDriver
from acjax.results.statistics import estimate_mean, fit_rate

MDP = load_case("dense_3x2")[1]
TWO_CLASS_MDP = acjax.MDP([[[0, 0.5, 0.5]], [[0, 1, 0]], [[0, 0, 1]]], [0, 1, 2], initial=[1, 0, 0])


def test_summary_statistics_match_scipy():
    result = acjax.sweep(MDP, n=[1000, 10, 100], chains=5)
    assert_close(result.standard_error, stats.sem(result.sup_error, 1))
    # Hall's cubic maps the studentized bounds to Student's quantiles.
    t = (result.mean - result.interval.T) / result.standard_error
    g = stats.moment(result.sup_error, 3, 1) / stats.tstd(result.sup_error, axis=1) ** 3 / np.sqrt(5)
    assert_close(t + g * t**2 / 3 + g**2 * t**3 / 27 + g / 6, np.tile(stats.t.isf([[0.025], [0.975]], 4), 3))
    assert_close(float(result.rate), stats.linregress(np.log(result.n), np.log(result.mean)).slope)
    assert_close(result.local_slopes, np.diff(np.log10(result.mean[[1, 2, 0]])))
    assert result.sup_error.dtype == np.float64


def test_intervals_of_two_chains_cover_95_percent():
    estimate = estimate_mean(np.random.default_rng(0).normal(size=(20_000, 2)))
    assert_mean((estimate.low < 0) & (estimate.high > 0), 0.95)


def fit_sampled_rates(means, repeats=1000):
    n, rng = np.array([1e2, 1e3, 1e4]), np.random.default_rng(1)
    samples = np.reshape(means, (3, 1)) * rng.lognormal(0, 0.2, (repeats, 3, 200))
    return [fit_rate(n, estimate_mean(sample), np.full(3, 200)) for sample in samples]


def test_rate_interval_covers_95_percent_and_true_power_laws_are_rarely_flagged():
    rates = fit_sampled_rates([0.1, 0.1**1.5, 0.01])
    assert_mean(np.array([rate.low < -0.5 < rate.high for rate in rates]), 0.95)
    assert_mean(np.array([rate.poor_fit for rate in rates]), 0.01)


def test_curved_log_log_data_is_flagged():
    assert all(rate.poor_fit for rate in fit_sampled_rates([0.047, 0.019, 0.0055], 20))


def test_one_chain_and_one_n_can_be_printed():
    result = acjax.sweep(MDP, n=10, chains=1)
    assert result.rate is None
    assert result.to_dict()["standard_error"] == [None]
    assert "nan" not in str(result)


def test_a_horizon_shorter_than_one_step_has_no_error():
    assert acjax.sweep(MDP, n=[1, 100], horizon=0.5, chains=4).mean[0] == 0


def test_rtol_adds_the_same_chains_that_a_larger_sweep_would_run():
    result = acjax.sweep(MDP, n=[10, 100], chains=40, rtol=0.01)
    assert (result.estimate.half_width <= 0.01 * result.mean).all()
    assert (result.estimate.half_width > 0.008 * result.mean).all()
    np.testing.assert_array_equal(result.sup_error, acjax.sweep(MDP, n=[10, 100], chains=result.chains).sup_error)
    assert "reached max_chains" in str(acjax.sweep(MDP, n=10, chains=40, rtol=1e-4, max_chains=100))


@pytest.mark.parametrize(("engines", "expected"), [("aa", ["a"]), ("ab", ["b", "a"])])
def test_provenance_names_the_engines_that_ran_the_chains(engines, expected, monkeypatch):
    record_errors = ErrorDriver.record_errors

    def record_with_other_engines(driver, *args, **kwargs):
        for name, item in zip(engines, record_errors(driver, *args, **kwargs), strict=True):
            driver.engine = SimpleNamespace(name=name, devices=driver.engine.devices)
            yield item

    monkeypatch.setattr(ErrorDriver, "record_errors", record_with_other_engines)
    result = acjax.sweep(MDP, n=[10, 100], chains=8)
    assert [result.engine, *(source["engine"] for source in result.provenance.get("mixed_with", []))] == expected


def test_progress_ends_at_the_planned_steps():
    reports = []
    acjax.sweep(MDP, n=[10, 100], chains=8, progress=lambda *state: reports.append(state))
    assert reports[0] == (0, 880)
    assert reports[-1] == (880, 880)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": [0.5, 10]}, "N must be at least 1, got 0.5"),
        ({"n": [10, 10]}, "lists 10 more than once"),
        ({"algorithm": acjax.OnlineActorCritic(200)}, "alpha / N is 2.*Use N of at least 200"),
        ({"algorithm": acjax.OnlineActorCritic(exploration=1.5)}, "exploration is 1.5 at t = 0.*between 0 and 1"),
        ({"algorithm": acjax.OnlineActorCritic(actor_rate=lambda t: 0.5 - t)}, "rate of theta is -"),
        ({"algorithm": acjax.OnlineActorCritic(q0=np.zeros((2, 3)))}, r"q0 has shape \(2, 3\)"),
        ({"horizon": -1}, "horizon must be above 0"),
        ({"chains": 0}, "chains must be an integer of at least 1"),
        ({"chains": 10**12}, "GB of memory"),
        ({"norm": "l3"}, "norm must be one of l2, l1, max"),
        ({"times": [2.0]}, "times must be between 0 and 1"),
        ({"n": 1e300}, "steps per chain"),
        ({"mdp": TWO_CLASS_MDP}, r"2 closed classes of states: \{1\}, \{2\}.*terminal="),
    ],
)
def test_bad_input_is_reported_before_any_chain_runs(arguments, message):
    reports = []
    with pytest.raises(ValueError, match=message):
        acjax.sweep(**{"mdp": MDP, "progress": lambda *state: reports.append(state)} | arguments)
    assert not reports


def test_simulate_allows_several_classes():
    with pytest.warns(UserWarning, match="transient"):
        runs = acjax.simulate(TWO_CLASS_MDP, n=100, times=[1], chains=400)
    assert runs.limit is None
    assert_mean(runs.params["q"][:, 0, 1, 0] > 0, 0.5)


def test_fluctuation_terms_decay_as_inverse_square_root_of_n():
    result = acjax.fluctuations(MDP, n=[200, 3200], chains=100)
    for rate in result.rates.values():
        assert abs(rate.slope + 0.5) < 1.25 * (rate.high - rate.low)  # 5 standard errors


def test_fluctuation_terms_equal_the_increments_minus_the_drift():
    """The paper's decomposition holds exactly: Q_T = sum of drift / N + alpha (M1 + M2 + M3), and theta likewise."""
    algorithm, n = acjax.OnlineActorCritic(2, q0=0.3), 20
    terms = acjax.fluctuations(MDP, algorithm, n, chains=1, seed=4).values[:, 0, 0]
    path = acjax.simulate(MDP, algorithm, n, np.arange(n + 1) / n, chains=1, seed=4).params
    drifts = [acjax.drift(MDP, algorithm, k / n, {name: path[name][0, k] for name in path}) for k in range(n)]
    assert_close(path["q"][0, -1], 0.3 + sum(drift["q"] for drift in drifts) / n + 2 * terms[3:].sum(0))
    assert_close(path["theta"][0, -1], sum(drift["theta"] for drift in drifts) / n + terms[2])
