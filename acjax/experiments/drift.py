"""The drift that acjax derives from an algorithm, and evaluation at parameters that the user passes."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from acjax import checks
from acjax.algorithms.interface import Algorithm
from acjax.experiments.context import ExperimentContext
from acjax.ir.problem import Problem
from acjax.limit.drift import compute_drift
from acjax.limit.validation import validate_point
from acjax.mdp.model import MDP
from acjax.precision import float64_on_host

type Tables = Mapping[str, ArrayLike]
_compute_drift = jax.jit(compute_drift)


def drift(mdp: MDP, algorithm: Algorithm, t: float = 0.0, params: Tables | None = None) -> dict[str, np.ndarray]:
    """Return the limit ODE's right-hand side for each table, at time `t` and `params` (by default the start)."""
    t = checks.validate_number("t", t, 0)
    problem = ExperimentContext(mdp, algorithm, t).problem
    return compute_drift_tables(problem, t, flatten_tables(problem, "params", params))


def compute_drift_tables(problem: Problem, t: float, y: np.ndarray) -> dict[str, np.ndarray]:
    """Return the validated drift of each table."""
    return problem.spec.split_tables(evaluate_at_point(_compute_drift, problem, t, y))


def flatten_tables(problem: Problem, argument_name: str, tables: Tables | None) -> np.ndarray:
    """Validate `tables` and concatenate them. Return the initial values for None."""
    if tables is None:
        return problem.initial_values
    shapes = {table.name: table.shape for table in problem.spec.tables}
    if not isinstance(tables, Mapping) or tables.keys() != shapes.keys():
        raise ValueError(f"{argument_name} must be a dict with an array for each table: {', '.join(shapes)}.")
    arrays = []
    for name, shape in shapes.items():
        label = f"{argument_name}[{name!r}]"
        arrays.append(checks.validate_shape(label, checks.validate_finite_array(label, tables[name]), shape).ravel())
    return np.concatenate(arrays)


def evaluate_at_point(function: Callable[..., Array], problem: Problem, t: float, y: np.ndarray) -> np.ndarray:
    """Return `function(problem, t, y)` in float64. Raise ValueError if it, or a user's function there, is invalid."""
    with float64_on_host():
        values = np.array(function(problem, t, y))
    if problem.spec.code_hash:
        validate_point(problem, t, np.clip(y, *problem.get_parameter_bounds()), f"At t = {t:g}")
    if not np.isfinite(values).all():
        raise ValueError(f"At t = {t:g} the result is not finite. Check that the behaviour leaves one closed class.")
    return values
