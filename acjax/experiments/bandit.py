"""The continuous bandit of Suttle et al.'s section 7: a truncated normal policy with an entropy bonus."""

import functools
from collections.abc import Callable
from typing import cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr, ndtri
from jax.scipy.stats import norm
from jax.tree_util import Partial
from jaxtyping import Float
from numpy.typing import ArrayLike
from optax.projections import projection_box

from acjax import checks
from acjax.algorithms.schedules import CallableSchedule
from acjax.code_hash import get_function_name
from acjax.experiments.provenance import get_provenance
from acjax.precision import float64_on_host
from acjax.results.bandit import Bandit
from acjax.results.serialization import compute_fingerprint, describe_code

# A policy is (mean, standard deviation).
_INITIAL_POLICY, _LOWER_BOUND, _UPPER_BOUND = np.array([0.0, 1.0]), np.array([-1.0, 0.1]), np.array([1.0, 2.0])
_ACTION_GRID = np.linspace(-1, 1, 401)

type RewardLike = Callable[..., ArrayLike] | ArrayLike | None


def compute_log_density(policy: Float[Array, " 2"], action: Float[Array, ""]) -> Float[Array, ""]:
    """Return the log density of the normal `policy` truncated to [-1, 1]. Its gradient is the score."""
    mean, deviation = policy
    return norm.logpdf(action, mean, deviation) - jnp.log(ndtr((1 - mean) / deviation) - ndtr((-1 - mean) / deviation))


def _compute_default_reward(curvature: Array, action: Array) -> Array:
    return 1 - curvature * (action - 0.5) ** 2


def _interpolate_reward(points: Float[Array, "point 2"], action: Array) -> Array:
    return jnp.interp(action, *points.T)


def bandit(
    reward: RewardLike = None,
    temperatures: ArrayLike = (0.1, 0.2, 0.5),
    steps: ArrayLike = (0.005, 0.001),
    iterations: int = 1000,
    runs: int = 1000,
    seed: int = 0,
    *,
    curvature: float = 10.0,
) -> Bandit:
    """Learn (mean, deviation) from (0, 1), within [-1, 1] x [0.1, 2], for each step size and temperature.

    Args:
        reward: a function of the action in [-1, 1]; or values at equally spaced actions, or (action, reward)
            points, both interpolated linearly. The paper only plots its reward, so the default is a substitute:
            1 - curvature (a - 0.5)^2.
    """
    temperatures = checks.validate_distinct_values("temperatures", temperatures, 0)
    steps = checks.validate_distinct_values("steps", steps, 0)
    checks.validate_positive("temperature", temperatures.min())
    iterations, runs = checks.validate_integer("iterations", iterations), checks.validate_integer("runs", runs)
    seed, curvature = checks.validate_integer("seed", seed, 0), checks.validate_positive("curvature", curvature)
    float_count = len(steps) * len(temperatures) * (40 * runs + 4 * iterations)
    checks.validate_memory("The bandit", float_count, "Use fewer runs.")
    reward_function = _make_reward_function(reward, curvature)
    with float64_on_host():
        rewards = reward_function(jnp.asarray(_ACTION_GRID))
        rewards = checks.validate_finite_array("reward at 401 actions from -1 to 1", rewards)
        key = jax.random.wrap_key_data(jnp.asarray(np.random.SeedSequence(seed).generate_state(2)), impl="threefry2x32")
        final, averages = jax.device_get(_train_policies(reward_function, steps, temperatures, key, iterations, runs))
    checks.validate_finite_array("The final policy for this reward", final)

    averages = np.moveaxis(np.concatenate([np.broadcast_to(_INITIAL_POLICY, averages[:1].shape), averages]), 0, 2)
    axes = "step", "temperature"
    variables = {
        "step": (("step",), steps),
        "temperature": (("temperature",), temperatures),
        "mean": ((*axes, "iteration"), averages[..., 0]),
        "deviation": ((*axes, "iteration"), averages[..., 1]),
        "final": ((*axes, "run", "parameter"), final),
        "choice": (("choice",), _ACTION_GRID),
        "reward": (("choice",), rewards),
    }
    description: object = reward
    if callable(reward):
        fingerprint, code_hash = compute_fingerprint(rewards), describe_code(reward_function.args[0].hash_code())
        description = {"own": get_function_name(reward), "fingerprint": fingerprint, "code_hash": code_hash}
    settings = {"reward": description, "temperatures": temperatures, "steps": steps, "iterations": iterations}
    return Bandit(None, settings | {"runs": runs, "seed": seed, "curvature": curvature}, get_provenance(), variables)


def _make_reward_function(reward: RewardLike, curvature: float) -> Partial:
    """Return the reward as a function of the action that is also a pytree, so that it can be passed to `jit`."""
    if reward is None:
        return Partial(_compute_default_reward, curvature)
    if callable(reward):
        function = CallableSchedule(cast(Callable, reward), "reward")
        function.validate_purity(_ACTION_GRID)
        return Partial(CallableSchedule.__call__, function)
    points = checks.validate_finite_array("reward", reward, check_labels=not hasattr(reward, "columns"))
    if points.ndim == 1 and len(points) > 1:
        points = np.column_stack([np.linspace(-1, 1, len(points)), points])
    if points.shape[1:] != (2,) or not (np.diff(points[:, 0]) > 0).all() or points[0, 0] > -1 or points[-1, 0] < 1:
        raise ValueError(
            "reward must be a function, two or more values, or (action, reward) points whose actions increase "
            f"from -1 to 1; got an array of shape {points.shape}."
        )
    return Partial(_interpolate_reward, points)


@functools.partial(jax.jit, static_argnames=("iterations", "runs"))
def _train_policies(
    reward: Partial, steps: Array, temperatures: Array, key: Array, iterations: int, runs: int
) -> tuple[Float[Array, "step temperature run 2"], Float[Array, "iteration step temperature 2"]]:
    """Return the final policies, and the mean policy over runs after each iteration."""
    chex.assert_rank([steps, temperatures], 1)
    shape = len(steps), len(temperatures), runs
    step, temperature = steps[:, None, None], temperatures[:, None]
    compute_log_density_and_score = jnp.vectorize(jax.value_and_grad(compute_log_density), signature="(p),()->(),(p)")

    def update_policy(state: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        policy, baseline = state
        mean, deviation = policy[..., 0], policy[..., 1]
        low, high = ndtr((-1 - mean) / deviation), ndtr((1 - mean) / deviation)
        uniform = jax.random.uniform(jax.random.fold_in(key, k), shape)
        action = jnp.clip(mean + deviation * ndtri(low + (high - low) * uniform), -1, 1)
        log_f, score = compute_log_density_and_score(policy, action)
        soft_reward = reward(action) - temperature * log_f
        update = (step * (soft_reward - baseline - temperature))[..., None] * score
        policy = projection_box(policy + update, _LOWER_BOUND, _UPPER_BOUND)
        return (policy, baseline + (soft_reward - baseline) / (k + 1)), policy.mean(2)

    initial_state = jnp.broadcast_to(_INITIAL_POLICY, (*shape, 2)), jnp.zeros(shape)
    (final, _), averages = lax.scan(update_policy, initial_state, jnp.arange(iterations))
    return final, averages
