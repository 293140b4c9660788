"""The noise that acjax derives from an algorithm."""

import jax
import numpy as np

from acjax import checks
from acjax.algorithms.interface import Algorithm
from acjax.experiments.context import ExperimentContext
from acjax.experiments.drift import Tables, evaluate_at_point, flatten_tables
from acjax.experiments.predict import validate_prediction_size
from acjax.limit.noise import compute_noise
from acjax.limit.smoothness import validate_continuity
from acjax.mdp.model import MDP

_compute_noise = jax.jit(compute_noise)


def noise_covariance(mdp: MDP, algorithm: Algorithm, t: float = 0.0, params: Tables | None = None) -> np.ndarray:
    """Return the [parameter, parameter] noise Sigma of the Gaussian limit, with the tables flattened in order."""
    t = checks.validate_number("t", t, 0)
    context = ExperimentContext(mdp, algorithm, t)
    validate_prediction_size(context)
    y = flatten_tables(context.problem, "params", params)
    covariance = evaluate_at_point(_compute_noise, context.problem, t, y)
    validate_continuity(context.problem, t, y, covariance)
    return covariance
