"""An empty subclass of a built-in algorithm gives the same results as its base class in every experiment.

All tests use one MDP, and a subclass has the spec of its base class, so only the base class compiles.
"""

import numpy as np
import pytest
from cases import load_case

import acjax
from acjax.algorithms.registry import ALGORITHMS
from acjax.experiments import solve_limit

MDP = load_case("dense_3x2")[1]
# Each other algorithm compiles every experiment again, which takes several seconds.
BASE_CLASSES = [
    pytest.param(base, marks=() if base is acjax.OnlineActorCritic else pytest.mark.slow)
    for base in ALGORITHMS.values()
]
EXPERIMENTS = {
    "sweep": lambda algorithm: acjax.sweep(MDP, algorithm, [10, 20], chains=4),
    "simulate": lambda algorithm: acjax.simulate(MDP, algorithm, 10, [1], chains=4),
    "solve_limit": lambda algorithm: acjax.solve_limit(MDP, algorithm, [1]),
    "predict": lambda algorithm: acjax.predict(MDP, algorithm, times=[1], paths=16),
}


def make_subclass(base):
    return type(f"My{base.__name__}", (base,), {})


def assert_same_result(run_experiment, base, tmp_path, subclass=None):
    expected, actual = run_experiment(base()), run_experiment((subclass or make_subclass(base))())
    assert actual == expected  # the arrays, the settings and the provenance
    actual.save(tmp_path / "result.nc")
    assert acjax.rerun(tmp_path / "result.nc").identical


@pytest.mark.parametrize("experiment", EXPERIMENTS)
@pytest.mark.parametrize("base", BASE_CLASSES)
def test_subclass_gives_the_same_result(base, experiment, tmp_path):
    assert_same_result(EXPERIMENTS[experiment], base, tmp_path)


@pytest.mark.parametrize("base", BASE_CLASSES)
def test_subclass_has_the_same_drift_and_noise(base):
    algorithm = make_subclass(base)()
    np.testing.assert_equal(acjax.drift(MDP, algorithm), acjax.drift(MDP, base()))
    np.testing.assert_equal(acjax.noise_covariance(MDP, algorithm), acjax.noise_covariance(MDP, base()))
    assert acjax.check_drift(MDP, algorithm, lambda t, params: acjax.drift(MDP, base(), t, params)).difference == 0


@pytest.mark.parametrize("base", BASE_CLASSES)
def test_subclass_resumes_a_sweep_of_its_base_class(base, tmp_path):
    acjax.sweep(MDP, base(), 10, chains=4, out=tmp_path / "sweep.nc")
    resumed = acjax.sweep(MDP, make_subclass(base)(), [10, 20], chains=4, out=tmp_path / "sweep.nc")
    assert resumed == EXPERIMENTS["sweep"](base())


@pytest.mark.parametrize(
    "run_experiment",
    [
        pytest.param(lambda algorithm: acjax.convergence(MDP, algorithm, [10]), id="convergence"),
        pytest.param(lambda algorithm: acjax.fluctuations(MDP, algorithm, 10, chains=2), id="fluctuations"),
    ],
)
def test_online_experiments_accept_a_subclass_and_reject_other_updates(run_experiment, tmp_path):
    assert_same_result(run_experiment, acjax.OnlineActorCritic, tmp_path)
    for variant in (acjax.NaturalActorCritic, acjax.SingleStreamActorCritic):
        with pytest.raises(ValueError, match=f"OnlineActorCritic only, got {variant.__name__}"):
            run_experiment(variant())


def test_subclass_switches_to_the_stiff_solver(monkeypatch):
    calls, solve_long_horizon = [], solve_limit.solve_long_horizon
    monkeypatch.setattr(solve_limit, "solve_long_horizon", lambda *args: calls.append(1) or solve_long_horizon(*args))
    base = acjax.OnlineActorCritic
    assert acjax.solve_limit(MDP, make_subclass(base)(), [1, 1e6]) == acjax.solve_limit(MDP, base(), [1, 1e6])
    assert len(calls) == 2


@pytest.mark.parametrize("base", [pytest.param(acjax.RegularizedActorCritic, marks=pytest.mark.slow), acjax.LinearTD])
def test_two_timescale_accepts_a_subclass_with_another_signature(base, tmp_path):
    class NoArguments(base):
        def __init__(self):
            super().__init__()

    for subclass in (make_subclass(base), NoArguments):
        assert_same_result(lambda algorithm: acjax.two_timescale(MDP, algorithm, [10], 2), base, tmp_path, subclass)


def test_two_timescale_rejects_other_algorithms_and_explicit_rates():
    with pytest.raises(ValueError, match="LinearTD only, got Sarsa"):
        acjax.two_timescale(MDP, acjax.Sarsa())
    with pytest.raises(ValueError, match="does not use alpha or actor_rate"):
        acjax.two_timescale(MDP, make_subclass(acjax.LinearTD)(alpha=2))


def test_algorithm_modified_after_construction_is_rejected():
    algorithm = make_subclass(acjax.OnlineActorCritic)()
    algorithm.tables["q"] = algorithm.tables["q"]._replace(start=1.0)
    with pytest.raises(ValueError, match="modified after construction"):
        acjax.convergence(MDP, algorithm)
