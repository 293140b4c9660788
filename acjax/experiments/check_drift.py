"""Comparison of a user's formula for the drift with the derived drift."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from acjax import checks
from acjax.algorithms.interface import Algorithm
from acjax.experiments.context import ExperimentContext
from acjax.experiments.drift import Tables, compute_drift_tables, flatten_tables
from acjax.mdp.model import MDP
from acjax.precision import float64_on_host


class DriftCheck(NamedTuple):
    """The outcome of `check_drift`. It is truthy if the conjectured drift equals the derived one."""

    agrees: bool
    difference: float  # the largest, as a fraction of that table's largest drift
    message: str

    def __bool__(self) -> bool:
        return self.agrees

    def __str__(self) -> str:
        return self.message


def check_drift(
    mdp: MDP,
    algorithm: Algorithm,
    conjecture: Callable[[float, dict[str, np.ndarray]], Tables],
    *,
    horizon: float = 10.0,
    points: int = 16,
    rtol: float = 1e-8,
    seed: int = 0,
) -> DriftCheck:
    """Compare `conjecture(t, params)`, a dict of each table's drift, with the derived drift at random points."""
    problem = ExperimentContext(mdp, algorithm, checks.validate_positive("horizon", horizon)).problem
    spec, (low, high), rng = problem.spec, problem.get_parameter_bounds(), np.random.default_rng(seed)
    max_difference, message = 0.0, ""
    for t in rng.uniform(0, horizon, checks.validate_integer("points", points)).tolist():
        y = problem.initial_values + rng.standard_normal(spec.parameter_count)
        is_outside = (y <= low) | (y >= high)
        y[is_outside] = rng.uniform(low[is_outside], high[is_outside])
        with float64_on_host():
            tables = conjecture(t, spec.split_tables(y.copy()))
            conjectured = spec.split_tables(flatten_tables(problem, "conjecture(t, params)", tables))
        for name, derived in compute_drift_tables(problem, t, y).items():
            scale = max(np.abs(derived).max(), np.abs(conjectured[name]).max(), 1e-6)
            differences = np.abs(conjectured[name] - derived) / scale
            if differences.max() > max_difference:
                max_difference, i = float(differences.max()), np.unravel_index(differences.argmax(), derived.shape)
                message = (
                    f"The conjectured drift is wrong: at t = {t:.4g} it gives {conjectured[name][i]:.6g} for "
                    f"{name}[{', '.join(map(str, i))}], where the derived drift is {derived[i]:.6g}."
                )
    if agrees := max_difference <= checks.validate_positive("rtol", rtol):
        message = f"The conjectured drift agrees with the derived one at {points} random points."
    return DriftCheck(agrees, max_difference, message)
