"""The size of the error without simulating: the Gaussian limit of sqrt(N) (chain - ODE)."""

import numpy as np
from numpy.typing import ArrayLike

from acjax import checks
from acjax.algorithms.interface import Algorithm
from acjax.engine.host.windows import NORM_ORDERS
from acjax.experiments.arguments import make_time_grid
from acjax.experiments.context import ExperimentContext
from acjax.experiments.provenance import get_provenance
from acjax.ir.problem import Problem
from acjax.limit.covariance import CovarianceError, iterate_intervals
from acjax.limit.gaussian import GaussianPaths, get_default_path_count
from acjax.limit.ode import OdeSolution
from acjax.limit.smoothness import DerivativeMismatchError, SmoothnessValidator, is_known_smooth
from acjax.limit.time_grid import build_time_grid
from acjax.mdp.model import MDP
from acjax.results.prediction import VARIANCE_PREFIX, Prediction
from acjax.results.variables import Variables, build_table_variables

MAX_PARAMETERS = 2048
_ODE_TOLERANCE = 1e-8


def predict(
    mdp: MDP,
    algorithm: Algorithm | None = None,
    horizon: float = 1.0,
    norm: str = "l2",
    *,
    times: ArrayLike | None = None,
    paths: int | None = None,
    seed: int = 0,
    target: float = 0.01,
) -> Prediction:
    """Predict the covariance of sqrt(N) (chain - ODE), and the constant c in E sup error ~ c / sqrt(N).

    The limit is derived and checked against simulation, not proved. It is limited to 2,048
    parameters and states, and needs a drift that is differentiable along the path. It raises
    ValueError for a jump in the tables, a maximum that stays tied, or an active face of a box.

    Args:
        times: at which the covariance is kept; by default 41 equally spaced.
        paths, seed: of the Gaussian limit, from which c and the quantiles are estimated.
        target: the summary gives the N that this mean error needs. `n_for` gives it for any other.
    """
    horizon, times = checks.validate_positive("horizon", horizon), make_time_grid(times, horizon)
    target = checks.validate_positive("target", target)
    order = NORM_ORDERS[checks.validate_choice("norm", norm, NORM_ORDERS)]
    context = ExperimentContext(mdp, algorithm, horizon)
    size = validate_prediction_size(context)
    paths = checks.validate_integer("paths", get_default_path_count(size) if paths is None else paths, 2)
    seed = checks.validate_integer("seed", seed, 0)
    float_count = (len(times) + 40) * size**2 + 3 * paths * size
    checks.validate_memory("The prediction", float_count, "Ask for fewer times or paths.")
    solution = OdeSolution(context.problem, horizon, _ODE_TOLERANCE)
    _validate_inactive_box(context.problem, solution)
    grid = build_time_grid(solution, times)

    def solve_fluctuations(uses_differences: bool) -> tuple[GaussianPaths, np.ndarray]:
        gaussian = GaussianPaths(context.problem.spec, order, horizon, paths, seed)
        validator = None if is_known_smooth(context.problem) else SmoothnessValidator(solution, uses_differences)
        covariance = np.zeros((len(times), size, size))
        for interval in iterate_intervals(solution, grid, uses_differences):
            if validator:
                validator.validate_interval(interval)
            gaussian.advance(interval)
            covariance[times == interval.end] = interval.covariance
        return gaussian, covariance

    try:
        gaussian, covariance = solve_fluctuations(uses_differences=False)
    except DerivativeMismatchError, CovarianceError:
        gaussian, covariance = solve_fluctuations(uses_differences=True)
    sups, standard_error = gaussian.compute_sups()
    variables: Variables = {"time": (("time",), times)}
    variables["covariance"] = ("time", "parameter", "other_parameter"), covariance
    variables |= build_table_variables(context.problem.spec, solution(times), ("time",))
    variances = np.maximum(covariance.diagonal(0, 1, 2), 0)
    variables |= build_table_variables(context.problem.spec, variances, ("time",), VARIANCE_PREFIX)
    variables |= {"sups": (("path",), sups), "constant_standard_error": ((), np.asarray(standard_error))}
    settings = context.build_settings(horizon=horizon, norm=norm, times=times, paths=paths, seed=seed, target=target)
    return Prediction(mdp, settings, get_provenance(), variables)


def validate_prediction_size(context: ExperimentContext) -> int:
    """Return the parameter count. Raise ValueError if the covariance is too large to compute."""
    mdp, size = context.mdp, context.problem.spec.parameter_count
    if max(size, mdp.states) > MAX_PARAMETERS:
        raise ValueError(
            f"predict is limited to {MAX_PARAMETERS:,} parameters and as many states, since its work grows as their "
            f"cube; this has {size:,} parameters and {mdp.states:,} states. Use sweep instead."
        )
    max_update_size = max(
        [mdp.actions, *(table.size for table in context.problem.spec.tables if len(table.shape) == 1)]
    )
    float_count = 8 * mdp.states * mdp.actions * size + 3 * mdp.model.probability.size * mdp.actions * max_update_size
    checks.validate_memory("The noise covariance", float_count, "Use sweep, which measures the same constant.")
    return size


def _validate_inactive_box(problem: Problem, solution: OdeSolution) -> None:
    spec, (low, high) = problem.spec, problem.get_parameter_bounds()
    for solver_steps in solution.iterate_solver_steps() if spec.is_bounded else ():
        values = solver_steps.evaluate(solver_steps.edges)
        for table in spec.tables:
            if (is_active := ((values <= low) | (values >= high))[:, table.span].any(1)).any():
                raise ValueError(
                    f"The box of {table.name} is active from t = {solver_steps.edges[is_active.argmax()]:.4g}. On a "
                    "face the drift is discontinuous and the error is not Gaussian, so it cannot be predicted. Widen "
                    "the box, or use sweep."
                )
