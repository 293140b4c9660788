"""The duration of the first and second call of each public function other than `sweep`, by MDP size."""

import functools
import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import acjax
from acjax import exact
from acjax.experiments.bench import make_workload
from benchmarks.timing import print_table, run_in_new_process, time_call

SHAPES = "2x2", "13x7", "100x2", "30x32", "200x5x200", "2000x4x3"
EXPERIMENTS = {
    "solve_limit, T = 2": lambda mdp: acjax.solve_limit(mdp, horizon=2).gap,
    "simulate, 64 chains, N = 1e4": lambda mdp: acjax.simulate(mdp, n=10_000, times=[0.5, 1]).gap,
    "predict, T = 2": lambda mdp: acjax.predict(mdp, horizon=2),
    "convergence to 1e30": lambda mdp: acjax.convergence(mdp, times=[1e2, 1e8, 1e30]).gap,
    "inspect": acjax.inspect,
    "fluctuations, 16 chains, N = 100": lambda mdp: acjax.fluctuations(mdp, n=100, chains=16),
    "two_timescale to 1e5": lambda mdp: acjax.two_timescale(mdp, steps=[1e4, 1e5]),
}
_MAX_REPEATED_SECONDS = 60


def _time_two_calls(call: Callable[[], object], unit: float = 1.0) -> str:
    try:
        first = time_call(call)
    except ValueError as error:
        if "limited to" not in str(error):
            raise
        return "refused"
    times = [first, *([time_call(call)] if first < _MAX_REPEATED_SECONDS else [])]
    return " / ".join(f"{float(f'{time / unit:.2g}'):g}" for time in times)


def _time_experiment(name: str, shape: str) -> str:
    return _time_two_calls(functools.partial(EXPERIMENTS[name], make_workload(shape)))


def report_experiments() -> None:
    """Time each experiment in a new process."""
    rows = ((name, *(run_in_new_process(_time_experiment, name, shape)[0] for shape in SHAPES)) for name in EXPERIMENTS)
    print_table("Experiments: first call / second call, in seconds", ("function", *SHAPES), rows)


def _build_exact_calls(mdp: acjax.MDP) -> dict[str, Callable[[], object]]:
    rng, shape = np.random.default_rng(0), mdp.model.shape
    policy, other = rng.dirichlet(np.ones(mdp.actions), (2, mdp.states))
    arguments = {"policy": policy, "other": other, "values": rng.random(mdp.states), "q": other, "h": other}
    arguments["features"] = rng.normal(size=(*shape, 3))
    calls = {}
    for name in exact.__all__:
        accepted_names = arguments.keys() & inspect.signature(function := getattr(exact, name)).parameters
        calls[f"exact.{name}"] = functools.partial(function, mdp, **{key: arguments[key] for key in accepted_names})
    return calls


def _time_other_calls(shape: str) -> dict[str, str]:
    mdp, algorithm = make_workload(shape), acjax.OnlineActorCritic()
    result, dense = acjax.sweep(mdp, n=[100, 1000], chains=256), mdp.transitions
    with tempfile.TemporaryDirectory() as directory:
        mdp_path, result_path = Path(directory, "a.npz"), Path(directory, "a.nc")
        calls = {
            "garnet": lambda: make_workload(shape),
            "MDP": lambda: acjax.MDP(dense, mdp.rewards),
            "MDP.save": lambda: mdp.save(mdp_path),
            "load_mdp": lambda: acjax.load_mdp(mdp_path),
            "drift": lambda: acjax.drift(mdp, algorithm),
            "check_drift": lambda: acjax.check_drift(mdp, algorithm, lambda t, params: params),
            "noise_covariance": lambda: acjax.noise_covariance(mdp, algorithm),
            "save": lambda: result.save(result_path),
            "load_result": lambda: acjax.load_result(result_path),
            "rerun": lambda: acjax.rerun(result_path),
            "compare, plot": lambda: acjax.compare({"a": result, "b": result}).plot(),
        }
        return {name: _time_two_calls(call, 1e-3) for name, call in (calls | _build_exact_calls(mdp)).items()}


def report_functions() -> None:
    """Time the other public functions, in one process for each MDP."""
    columns = [run_in_new_process(_time_other_calls, shape)[0] for shape in SHAPES]
    rows = ((name, *(column[name] for column in columns)) for name in columns[0])
    print_table("Other functions: first call / second call, in milliseconds", ("function", *SHAPES), rows)
