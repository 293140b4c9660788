"""The drift F(t, y): the mean change that one transition causes, with each stream at its stationary distribution."""

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from acjax.algorithms.interface import Step, VariableReader
from acjax.exact.stationary import solve_stationary
from acjax.ir.guards import normalize_rows
from acjax.ir.problem import Problem
from acjax.ir.spec import StreamSpec
from acjax.limit.transitions import EnumeratedUpdate, enumerate_transitions, enumerate_updates, sum_to_shape
from acjax.limit.validity import is_valid_point


def compute_behaviour(problem: Problem, stream: StreamSpec, p: VariableReader) -> Float[Array, "state action"]:
    """Return the behaviour of `stream`. A user's rows sum to 1 only within a tolerance, so they are normalised."""
    behaviour = problem.compute_rows(stream.behaviour, p)
    return normalize_rows(behaviour) if problem.spec.code_hash else behaviour


def compute_outcome_probabilities(
    problem: Problem, stream: StreamSpec, behaviour: Array
) -> Float[Array, "state action outcome"]:
    """Return the stationary probability of each outcome."""
    pair_probabilities = solve_stationary(problem.model, behaviour, stream.restart)[:, None] * behaviour
    return pair_probabilities[..., None] * problem.model.probability


def compute_mean_update(
    update: EnumeratedUpdate, transitions: Step, probabilities: Float[Array, "state action outcome"], behaviour: Array
) -> Array:
    """Return the mean change at each of `update.indices`."""
    shape = np.broadcast_shapes(update.indices.shape, update.values.shape)
    weights = probabilities[..., None] * (behaviour[transitions.x_next[..., 0]] if shape[3] > 1 else 1)
    return sum_to_shape(sum_to_shape(weights, shape)[..., None] * update.values, update.indices.shape)


def compute_stream_mean(problem: Problem, stream: StreamSpec, p: VariableReader) -> Float[Array, " parameter"]:
    """Return the mean change that `stream` causes, before the rates."""
    behaviour, transitions = compute_behaviour(problem, stream, p), enumerate_transitions(problem.model)
    probabilities = compute_outcome_probabilities(problem, stream, behaviour)
    mean = jnp.zeros(problem.spec.parameter_count)
    for update in enumerate_updates(problem.spec, stream, p, transitions):
        mean = mean.at[update.indices].add(compute_mean_update(update, transitions, probabilities, behaviour))
    return mean


def clip_to_box(problem: Problem, y: Array) -> Array:
    """Return the nearest parameters inside the tables' boxes."""
    if not problem.spec.is_bounded:
        return y
    from optax.projections import projection_box  # slow to import

    return projection_box(y, *problem.get_parameter_bounds())


def project_velocity(problem: Problem, y: Array, velocity: Array) -> Array:
    """Zero each component that is on a face of the box and points outward."""
    if not problem.spec.is_bounded:
        return velocity
    low, high = problem.get_parameter_bounds()
    return jnp.where(((y <= low) & (velocity < 0)) | ((y >= high) & (velocity > 0)), 0, velocity)


def compute_drift(problem: Problem, t: ArrayLike, y: Float[Array, " parameter"]) -> Float[Array, " parameter"]:
    """Return F(t, y), or NaN where a user's function is invalid."""
    chex.assert_shape(y, (problem.spec.parameter_count,))
    y, rates = clip_to_box(problem, y), problem.expand_per_table(problem.evaluate_schedules(t))
    p = problem.make_reader(t, y)
    mean = sum(compute_stream_mean(problem, stream, p) for stream in problem.spec.streams)
    velocity = project_velocity(problem, y, rates * mean)
    return jnp.where(is_valid_point(problem, t, y), velocity, np.nan) if problem.spec.code_hash else velocity
