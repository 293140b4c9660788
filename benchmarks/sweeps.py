"""Sweeps against the baselines. Only acjax's time includes the ODE solve; equal errors show equal workloads."""

import functools
from collections.abc import Iterator

import numpy as np

import acjax
from acjax.engine.host.windows import get_ode_tolerance
from acjax.experiments import plain_jax
from acjax.experiments.bench import HORIZON, ProgramBuilder, Timing, build_sweep, make_workload, time_calls
from acjax.experiments.context import ExperimentContext
from acjax.limit.ode import OdeSolution
from benchmarks import numba_loops
from benchmarks.timing import print_table, run_in_new_process, time_first_and_later

SHAPES = ("5x3x5", "64x4x4", "500x6x3", "20x16x5")
N, CHAINS = 10_000, 1024
# (shape, chains, N).
SIZES = (
    *((shape, 1024, 10_000) for shape in ("2x2", "13x7", "100x2", "30x32", "10x100")),
    ("200x5x200", 512, 10_000),
    ("2000x4x3", 1024, 10_000),
    ("13x7", 1, 10),
    ("13x7", 1, 1_000_000),
    ("13x7", 16, 1_000_000),
    ("13x7", 100_000, 10),
    ("13x7", 100_000, 100),
    ("13x7", 1024, 100),
    ("13x7", 1024, 1000),
    ("500x6x3", 10_000, 10),
    ("500x6x3", 1024, 100),
    ("500x6x3", 1024, 1000),
)
DEFAULTS = {"states": 200, "actions": 4, "chains": CHAINS, "n": N, "horizon": HORIZON}


def _time_workload(build: ProgramBuilder, shape: str, chains: int, n: int) -> Timing:
    return time_calls(build(make_workload(shape), n, HORIZON, chains), n)


def report_workloads() -> None:
    """Time the four standard workloads."""

    def generate_rows() -> Iterator[tuple]:
        for shape in SHAPES:
            # Plain JAX is so slow on a CPU that it gets a tenth of the steps.
            programs = {
                "Numba": (numba_loops.build_online, N),
                "plain JAX": (plain_jax.build_baseline, N // 10),
                "acjax": (build_sweep, N),
            }
            results = {
                name: run_in_new_process(_time_workload, build, shape, CHAINS, n)
                for name, (build, n) in programs.items()
            }
            for name, ((rate, first, error), memory) in results.items():
                compile_seconds = max(0, first - CHAINS * programs[name][1] * HORIZON / rate)
                yield shape, name, rate / 1e6, rate / results["Numba"][0].rate, compile_seconds, memory, error

    header = "MDP", "program", "M steps/s", "x Numba", "compilation (s)", "peak MB", "sqrt(N) x error"
    print_table("Workloads", header, generate_rows())


def _time_ode_solve(shape: str) -> float:
    context = ExperimentContext(make_workload(shape), None, HORIZON)
    return time_first_and_later(lambda: OdeSolution(context.problem, HORIZON, get_ode_tolerance(N, 0)))[1]


def report_sizes() -> None:
    """Time other shapes, chain counts and values of N."""
    time_ode_solve = functools.cache(lambda shape: run_in_new_process(_time_ode_solve, shape)[0])

    def generate_rows() -> Iterator[tuple]:
        for shape, chains, n in SIZES:
            (timing, memory), (numba, _) = (
                run_in_new_process(_time_workload, f, shape, chains, n) for f in (build_sweep, numba_loops.build_online)
            )
            later, numba_later = (chains * n * HORIZON / item.rate for item in (timing, numba))
            times, ode_seconds = (timing.first_call, numba.first_call, later, numba_later), time_ode_solve(shape)
            ratios = numba_later / later, (numba_later + ode_seconds) / later
            yield shape, f"{chains:,}", f"{n:,}", *times, timing.rate / 1e6, *ratios, memory

    times = "first call (s)", "Numba's (s)", "later (s)", "Numba's (s)"
    header = "MDP", "chains", "N", *times, "M steps/s", "x Numba", "x (Numba + ODE)", "peak MB"
    print_table("Sizes", header, generate_rows())


def _time_garnet_sweep(states: int, actions: int, **settings: float) -> tuple[float, float]:
    return time_first_and_later(functools.partial(acjax.sweep, acjax.garnet(states, actions), **settings), 1)


def report_growth() -> None:
    """Time each setting at ten times its default value."""

    def generate_rows() -> Iterator[tuple]:
        variants = {"usual": {}} | {f"{key} x 10": {key: 10 * value} for key, value in DEFAULTS.items()}
        for name, changes in variants.items():
            times, memory = run_in_new_process(functools.partial(_time_garnet_sweep, **DEFAULTS | changes))
            yield name, *times, memory

    title = "Growth from {states}x{actions}, {chains:,} chains, N = {n:,} and T = {horizon:g}".format(**DEFAULTS)
    print_table(title, ("sweep", "first call (s)", "later (s)", "peak MB"), generate_rows())


def report_algorithms() -> None:
    """Time each algorithm and norm, against the equivalent Numba loop."""

    def generate_rows() -> Iterator[tuple]:
        for shape in ("5x3x5", "13x7", "64x4x4", "500x6x3"):
            mdp = make_workload(shape)
            features = np.random.default_rng(0).normal(size=(mdp.states, mdp.actions, 4))
            online = time_calls(numba_loops.build_online(mdp, N, HORIZON, CHAINS), N)
            linear = time_calls(numba_loops.build_regularized(mdp, features, N, HORIZON, CHAINS), N)
            runs = {
                "online": ({}, online),
                "online, l1 norm": ({"norm": "l1"}, online),
                "online, max norm": ({"norm": "max"}, online),
                "regularised, 4 features": ({"algorithm": acjax.RegularizedActorCritic(features)}, linear),
                "regularised, tabular": ({"algorithm": acjax.RegularizedActorCritic()}, None),
                "TD, 4 features": ({"algorithm": acjax.LinearTD(features=features)}, None),
                "Q-learning": ({"algorithm": acjax.QLearning()}, None),
                "SARSA": ({"algorithm": acjax.Sarsa()}, None),
                "natural": ({"algorithm": acjax.NaturalActorCritic()}, None),
                "single-stream": ({"algorithm": acjax.SingleStreamActorCritic()}, None),
            }
            for name, (options, numba) in runs.items():
                timing = time_calls(build_sweep(mdp, N, HORIZON, CHAINS, **options), N)
                has_same_norm = numba and "norm" not in options
                errors = f"{timing.scaled_error:.3g}" + (f" ({numba.scaled_error:.3g})" if has_same_norm else "")
                speedup = timing.rate / numba.rate if numba else ""
                yield shape, name, timing.first_call, timing.rate / 1e6, speedup, errors

    header = "MDP", "algorithm", "first call (s)", "M steps/s", "x Numba", "sqrt(N) x error (Numba's)"
    print_table("Algorithms and norms", header, generate_rows())
