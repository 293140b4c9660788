"""Intervals and the `rtol` stopping rule on skewed errors, and the remark about rare rewards."""

import numpy as np
import pytest
from cases import assert_close, assert_mean

import acjax
from acjax.results import rare_rewards
from acjax.results.statistics import compute_required_count, estimate_mean, fit_rate

LOTTERY = acjax.MDP.from_outcomes([(0, 0, 0, 1e-4, 1e4), (0, 0, 0, 1 - 1e-4, 0)], 0.0)
LONG_RIVER = acjax.riverswim(50).replace(initial=np.eye(50)[0])  # the far reward is too rare to affect the variance


def test_interval_is_calibrated_on_skewed_samples():
    """Gamma(1/2) has skewness 2.8. At 128 samples, 0.9% of Student's intervals lie above the mean, not 2.5%."""
    estimate = estimate_mean(np.random.default_rng(0).gamma(0.5, size=(10_000, 128)))
    assert_mean(np.column_stack([estimate.low > 0.5, estimate.high < 0.5]), 0.025)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_estimate_scales_with_the_samples(scale):
    samples = np.array([1.0, 2.0, 7.0, np.nan])
    np.testing.assert_allclose(np.array(estimate_mean(scale * samples)[:4]) / scale, estimate_mean(samples)[:4], 1e-12)


def test_stopping_rule_keeps_coverage_on_skewed_samples():
    """A mixture with mean 1.4, whose 2% tail is absent from half of the samples of 32."""
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(400):
        samples, count = np.zeros(0), 32
        while (size := count - len(samples)) > 0:
            samples = np.append(samples, rng.gamma(4, 0.25, size) + 20 * (rng.random(size) < 0.02))
            count = compute_required_count(samples, 0.2)
        is_covered.append(estimate_mean(samples).low <= 1.4 <= estimate_mean(samples).high)
    # Runs that lack the tail at the minimum count of about 130 also miss.
    assert_mean(np.array(is_covered), 0.95 * (1 - 0.98**130))


@pytest.mark.parametrize("count", [2, 3, 4, 10])
def test_poor_fit_without_sampling_error_depends_only_on_the_means(count):
    n, counts = np.array([10.0, 100, 1000]), np.full(3, count)
    for means, expected in ((0.7 / n, False), (0.7 / n * [1, 1.02, 1], True)):
        assert fit_rate(n, estimate_mean(np.repeat(means[:, None], count, 1)), counts).poor_fit == expected


def test_plots_draw_the_asymmetric_interval():
    result = acjax.sweep(LOTTERY, acjax.Sarsa(), n=[1000, 2000], chains=64, times=[1])
    bars = np.array(result.plot().collections[0].get_segments())[..., 1]
    assert_close(bars, result.interval)
    band = result.plot("running_sup").collections[0].get_paths()[0].vertices[:, 1]
    assert_close(np.array([band.min(), band.max()]), np.sqrt(1000) * result.interval[0])


def test_rare_reward_is_reported_only_where_it_is_rarely_sampled():
    remarks = acjax.sweep(LOTTERY, acjax.Sarsa(), n=[100, 5000], chains=32).summary().remarks
    (remark,) = [remark for remark in remarks if "rarely" in remark]
    assert "N = 100 the reward 10000" in remark and "0.32 times" in remark  # 32 x 100 x 1e-4


def test_rtol_adds_chains_until_a_rare_reward_is_sampled():
    assert np.ptp(acjax.sweep(LOTTERY, acjax.Sarsa(), n=10, chains=32).sup_error) == 0
    result = acjax.sweep(LOTTERY, acjax.Sarsa(), n=10, chains=32, rtol=0.5)
    assert result.chains[0] >= 10 / (10 * 1e-4) and "rarely" not in str(result)


@pytest.mark.parametrize("mdp", [acjax.garnet(), acjax.garnet(300, 2), acjax.forest(), LONG_RIVER], ids=str)
@pytest.mark.parametrize("step_count", [10, 100, 10_000])
def test_ordinary_rewards_are_not_rare(mdp, step_count):
    assert rare_rewards.find_rare_reward(mdp, np.full(mdp.model.shape, 1 / mdp.actions), 0, step_count) is None


@pytest.mark.parametrize("restart_probability", [0, 0.5])
@pytest.mark.parametrize("step_count", [1, 10, 100])
def test_sufficient_steps_never_hide_a_rare_reward(restart_probability, step_count):
    rows = [(0, 0, 0, 0.9, 0), (0, 0, 1, 0.099, 1), (0, 0, 1, 0.001, 50), (1, 0, 0, 0.9999, 0), (1, 0, 1, 1e-4, 500)]
    for mdp in (LOTTERY, acjax.MDP.from_outcomes(rows)):
        behaviour = np.ones(mdp.model.shape)
        rare = rare_rewards.find_rare_reward(mdp, behaviour, restart_probability, step_count)
        assert rare.required_chains * step_count <= rare_rewards.compute_sufficient_steps(mdp, behaviour) < np.inf


@pytest.mark.parametrize("max_dense_states", [0, 200])
def test_reward_behind_unlikely_actions_is_rare(monkeypatch, max_dense_states):
    """The reward needs action 1 three times in a row without a restart, so it is paid from the third step on."""
    monkeypatch.setattr(rare_rewards, "_MAX_DENSE_STATES", max_dense_states)
    rows = [(x, a, min(x + 1, 2) * a, 1, x == 2 and a) for x in range(3) for a in range(2)]
    mdp = acjax.MDP.from_outcomes(rows, initial=[1, 0, 0])
    rare = rare_rewards.find_rare_reward(mdp, np.tile([0.9, 0.1], (3, 1)), 0.5, 101)
    assert_close(np.array(rare), [1, 99 * 0.1**3 * 0.5**2])
