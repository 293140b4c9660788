"""The noise Sigma(t, y) that drives the fluctuations around the limit ODE.

For each stream, with h the change that a transition causes, F its mean, j the next pair and u the
solution of the Poisson equation for h: Sigma = Cov h + E[h u(j)^T] + E[u(j) h^T].
"""

import itertools

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from acjax.algorithms.interface import VariableReader
from acjax.array_types import FloatScalar
from acjax.exact.operators import compute_restart_probability
from acjax.exact.stationary import solve_poisson, solve_stationary
from acjax.ir.problem import Problem
from acjax.ir.spec import StreamSpec
from acjax.limit.drift import compute_behaviour
from acjax.limit.transitions import enumerate_transitions, enumerate_updates, sum_to_shape


def compute_noise(problem: Problem, t: FloatScalar, y: Array) -> Float[Array, "parameter parameter"]:
    """Return Sigma. Streams are independent, so each adds one diagonal block."""
    chex.assert_shape(y, (problem.spec.parameter_count,))
    p, rates = problem.make_reader(t, y), problem.expand_per_table(problem.evaluate_schedules(t))
    stream_noises = (_compute_stream_noise(problem, stream, p) for stream in problem.spec.streams)
    return sum(stream_noises, jnp.zeros((len(y), len(y)))) * jnp.outer(rates, rates)


def _compute_stream_noise(problem: Problem, stream: StreamSpec, p: VariableReader) -> Array:
    model = problem.model
    (states, actions), size = model.shape, problem.spec.parameter_count
    behaviour = compute_behaviour(problem, stream, p)
    pair_probabilities = solve_stationary(model, behaviour, stream.restart)[:, None] * behaviour
    next_probabilities = model.probability[..., None] * behaviour[model.next_state]  # conditional on the pair
    weights = pair_probabilities[..., None, None] * next_probabilities
    restarts = compute_restart_probability(model, stream.restart)[..., None]
    pair = np.arange(states * actions).reshape(states, actions, 1, 1, 1)
    next_pair = (model.next_state[..., None] * actions + np.arange(actions))[..., None]
    updates = enumerate_updates(problem.spec, stream, p, enumerate_transitions(model))

    conditional_mean, next_pair_moment = jnp.zeros((2, states * actions, size))  # E[h | i] and E[h; j]
    restart_moment, second_moment = jnp.zeros(size), jnp.zeros((size, size))
    for indices, changes in updates:
        conditional_mean = _scatter_add(conditional_mean, (pair, indices), next_probabilities, changes)
        next_pair_moment = _scatter_add(next_pair_moment, (next_pair, indices), weights * (1 - restarts), changes)
        restart_moment = _scatter_add(restart_moment, (indices,), weights * restarts, changes)
    next_pair_moment += jnp.outer(model.initial[:, None] * behaviour, restart_moment)
    for (rows, left), (columns, right) in itertools.product(updates, repeat=2):
        index_shape = np.broadcast_shapes(rows.shape[:4], columns.shape[:4])
        axes = "".join(axis for axis, length in zip("xaob", index_shape, strict=True) if length > 1)
        shape = np.broadcast_shapes(index_shape, left.shape[:4], right.shape[:4])
        left, right = (jnp.broadcast_to(part, (*shape, part.shape[4])) for part in (left, right))
        products = jnp.einsum(f"xaobk,xaobl->{axes}kl", sum_to_shape(weights, shape)[..., None] * left, right)
        products = products.reshape(*index_shape, *products.shape[-2:])
        second_moment = second_moment.at[rows[..., None], columns[..., None, :]].add(products)

    mean = pair_probabilities.ravel() @ conditional_mean
    source = conditional_mean.reshape(states, actions, size)
    u = solve_poisson(model, behaviour, stream.restart, pair_probabilities.sum(1), source)
    cross = next_pair_moment.T @ u.reshape(-1, size)
    return second_moment - jnp.outer(mean, mean) + cross + cross.T


def _scatter_add(total: Array, index: tuple[Array | np.ndarray, ...], weights: Array, changes: Array) -> Array:
    index_shape = np.broadcast_shapes(*(part.shape for part in index))
    weights = sum_to_shape(weights, np.broadcast_shapes(index_shape, changes.shape))
    return total.at[index].add(sum_to_shape(weights[..., None] * changes, index_shape))
