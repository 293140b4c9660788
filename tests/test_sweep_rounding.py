"""Sweeps at the limits of float64, and the comparison of a rerun."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import acjax
from acjax.experiments.rerun import Rerun


def build_mdp(*rewards):
    """Return an MDP with one state, equally likely rewards and discount 0, so that Q += (reward - Q) / N."""
    return acjax.MDP.from_outcomes([(0, 0, 0, 1 / len(rewards), reward) for reward in rewards], 0.0)


def compute_euler_error(n):
    """Return the sup error of `build_mdp(1)`."""
    return np.abs((1 - 1 / n) ** np.arange(n + 1) - np.exp(-np.arange(n + 1) / n)).max()


def test_n_values_that_differ_by_rounding_are_rejected():
    with pytest.raises(ValueError, match=r"32\.0 and 32\.00000000000001, which differ only by rounding"):
        acjax.sweep(build_mdp(1), acjax.Sarsa(), [32.00000000000001, 10, 32])


def test_resume_reuses_the_chains_of_an_n_with_other_rounding(tmp_path):
    first, second = (
        acjax.sweep(build_mdp(-1, 1), acjax.Sarsa(), n, chains=8, out=tmp_path / "a.nc") for n in (32 + 1e-14, 32)
    )
    assert first == second == acjax.load_result(tmp_path / "a.nc")


def test_stored_n_values_that_differ_by_rounding_rerun_and_have_no_slope():
    first, second = (acjax.sweep(build_mdp(-1, 1), acjax.Sarsa(), n, chains=8) for n in (32, 32 + 1e-14))
    variables = {
        name: (axes, np.concatenate([values, second.variables[name][1]]) if "n" in axes else values)
        for name, (axes, values) in first.variables.items()
    }
    stored = type(first)(first.mdp, first.settings | {"n": [32, 32 + 1e-14]}, first.provenance, variables)
    assert stored.rate is None and np.isnan(stored.local_slopes).all()
    assert acjax.rerun(stored).identical


def test_n_without_steps_is_not_reported():
    result = acjax.sweep(build_mdp(1), acjax.Sarsa(), [10, 100], horizon=0.05, chains=4)
    assert result.measured.tolist() == [False, True] and result.rate is None
    assert set(result.summary().format_rows()[0][2:]) == {"-"}
    assert "At N = 10 the chains take no step" in str(result)


@pytest.mark.parametrize(
    ("rewards", "n"),
    [
        pytest.param((1e12 - 1, 1e12 + 1), 100_000, id="noise is lost"),
        pytest.param((1e12 - 1, 1e12 + 1), 10_000, id="increments round from 1e-4 to 1.2e-4"),
        pytest.param((1e12 + 50,), 1_000_000, id="drift is lost"),
    ],
)
def test_error_dominated_by_rounding_is_not_reported(rewards, n, tmp_path):
    result = acjax.sweep(build_mdp(*rewards), acjax.Sarsa(q0=1e12), [2, n], chains=4, times=[1], out=tmp_path / "a.nc")
    assert result.measured.tolist() == [True, False] and result.rate is None
    assert np.isnan([result.mean[1], *result.interval[1]]).all()
    assert "resolution of float64" in str(acjax.load_result(tmp_path / "a.nc"))
    result.figure().canvas.draw()


def test_error_above_the_resolution_is_invariant_to_an_offset():
    """Both runs draw the same outcomes. Each of 100 steps rounds by at most 6e-8, against errors near 0.1."""
    shifted, baseline = (acjax.sweep(build_mdp(c - 1, c + 1), acjax.Sarsa(q0=c), 100, chains=8) for c in (1e9, 0))
    assert_allclose(shifted.mean, baseline.mean, 1e-3)


def test_large_constant_entry_does_not_mask_the_error():
    mdp = acjax.MDP(np.ones((1, 2, 1)), [[1, 0]], 0.0)
    masked, baseline = (
        acjax.sweep(mdp, acjax.OnlineActorCritic(theta0=[[0, mask]]), 100, chains=8) for mask in (-1e30, -1e3)
    )
    assert_allclose(masked.mean, baseline.mean, 2e-3)


def test_exactly_zero_error_is_a_measurement():
    result = acjax.sweep(build_mdp(0), acjax.Sarsa(), 10, chains=2)
    assert result.measured[0] and result.mean[0] == 0


@pytest.mark.parametrize("reward", [3e-170, 3e170])
def test_l2_error_of_an_extreme_reward_matches_the_closed_form(reward):
    result = acjax.sweep(build_mdp(reward), acjax.Sarsa(), 50, chains=2)
    assert_allclose(result.mean, reward * compute_euler_error(50), 1e-3)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_l2_error_scales_with_the_rewards(scale):
    """Two actions with zero mean reward, so that the ODE stays at 0 and the norm has two entries."""

    def run_sweep(reward):
        mdp = acjax.MDP.from_outcomes([(0, a, 0, 0.5, sign * reward) for a in (0, 1) for sign in (-1, 1)], 0.0)
        return acjax.sweep(mdp, acjax.OnlineActorCritic(actor_rate=0), 50, chains=8)

    assert_allclose(run_sweep(scale).interval / scale, run_sweep(1.0).interval, 1e-9)


@pytest.mark.parametrize(
    ("name", "index"),
    [("sup_error", (1, 0)), ("part_q", (1, 0)), ("running_sup", (1, 0, 0)), ("pointwise_error", (1, 0, 1)), ("n", 0)],
)
def test_rerun_compares_each_error_on_a_separate_scale(name, index):
    stored, new = (acjax.sweep(build_mdp(1), acjax.Sarsa(), [2, 10_000], chains=2, times=[0.01, 1]) for _ in range(2))
    stored.variables[name][1][index] *= 1.0005
    assert Rerun(stored, new).agrees
    stored.variables[name][1][index] *= 1.01
    assert not Rerun(stored, new).agrees


def test_rerun_compares_each_time_on_a_separate_scale():
    stored = acjax.solve_limit(build_mdp(1), acjax.Sarsa(), [1e-4, 1])
    stored.params["q"][0] *= 1.01
    assert not acjax.rerun(stored)


def test_rerun_ignores_diagnostics_that_the_file_lacks():
    stored = acjax.sweep(build_mdp(1e12 - 1, 1e12 + 1), acjax.Sarsa(q0=1e12), 10_000, chains=4)
    del stored.variables["resolution"]
    outcome = acjax.rerun(stored)
    assert outcome.identical and outcome.agrees
    assert_array_equal(outcome.result.measured, [False])
