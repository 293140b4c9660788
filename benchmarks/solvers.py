"""The solvers of `acjax.exact`, compared with loops over other libraries' solvers."""

import functools
from collections.abc import Iterator

import numpy as np
from quantecon import gth_solve

import acjax
from acjax import exact
from acjax.experiments.bench import make_workload
from benchmarks.timing import print_table, time_first_and_later


def _solve_stationary_with_quantecon(mdp: acjax.MDP, policies: np.ndarray) -> np.ndarray:
    p = mdp.transitions
    return np.array([gth_solve(np.einsum("xa,xay->xy", f, p), overwrite=True)[:, None] * f for f in policies])


def _solve_visitation_with_numpy(mdp: acjax.MDP, policies: np.ndarray) -> np.ndarray:
    p, eye, start = mdp.discount * mdp.transitions, np.eye(mdp.states), (1 - mdp.discount) * mdp.initial
    return np.array([np.linalg.solve(eye - np.einsum("xa,xay->yx", f, p), start)[:, None] * f for f in policies])


def report_solvers() -> None:
    """Time the solvers on 1,000 policies, against a loop over QuantEcon's and NumPy's solvers."""
    pairs = (
        (exact.stationary_distribution, _solve_stationary_with_quantecon),
        (exact.visitation_measure, _solve_visitation_with_numpy),
    )

    def generate_rows() -> Iterator[tuple]:
        for shape in ("5x3x5", "13x7", "64x4x4"):
            mdp = make_workload(shape)
            policies = np.random.default_rng(0).dirichlet(np.ones(mdp.actions), (1000, mdp.states))
            for solver, baseline in pairs:
                (first, seconds), (_, baseline_seconds) = (
                    time_first_and_later(functools.partial(f, mdp, policies), 9) for f in (solver, baseline)
                )
                difference = np.abs(solver(mdp, policies) - baseline(mdp, policies)).max()
                speedup = baseline_seconds / seconds
                yield shape, solver.__name__, first, 1e3 * seconds, 1e3 * baseline_seconds, speedup, difference

    header = "MDP", "solver", "first call (s)", "later (ms)", "loop (ms)", "ratio", "largest difference"
    print_table("Exact solvers, 1,000 policies", header, generate_rows())
