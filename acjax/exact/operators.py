"""Transition matrices and operators of one policy, for use under a trace."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from acjax.array_types import AnyArray, OutcomeArray, PairArray, StateMatrix
from acjax.mdp.model import Model

FLOPS_PER_LOAD = 40  # LAPACK operations in the time of one gathered term
_MAX_UNROLLED_OUTCOMES = 16
type RowOperator = Callable[[Float[Array, "state k"]], Float[Array, "state action k"]]


def gather_in_bounds(values: ArrayLike, indices: ArrayLike) -> Array:
    """Return `values[indices]` without a bounds check, which would cost more than the gather."""
    return jnp.asarray(values).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_add(total: Array, indices: ArrayLike, terms: ArrayLike) -> Array:
    """Add `terms` to the vector `total` at `indices`, without a bounds check."""
    indices, terms = map(jnp.ravel, jnp.broadcast_arrays(indices, terms))
    return total.at[indices].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)


def compute_mean_reward(model: Model) -> PairArray:
    """Return the expected reward r of each pair."""
    return jnp.asarray((model.probability * model.reward).sum(-1))


def compute_continuation_probabilities(model: Model) -> OutcomeArray:
    """Return the outcome probabilities, with 0 for outcomes that end the episode."""
    return jnp.where(model.ends, 0, model.probability)


def compute_restart_probability(model: Model, restart: bool) -> OutcomeArray:
    """Return the probability that a stream restarts after each outcome."""
    return jnp.where(model.ends, 1, 1 - model.discount if restart else 0.0)


def compute_stream_probabilities(model: Model, restart: bool) -> tuple[OutcomeArray, PairArray]:
    """Return the probabilities that a stream continues through each outcome, and that it restarts from each pair."""
    restarts = compute_restart_probability(model, restart)
    return (1 - restarts) * model.probability, (restarts * model.probability).sum(-1)


def compute_next_expectation(model: Model, values: Float[AnyArray, " state"]) -> PairArray:
    """Return the expectation of `values` at the next state, counting 0 where the episode ends."""
    return (compute_continuation_probabilities(model) * gather_in_bounds(values, model.next_state)).sum(-1)


def apply_backup(model: Model, values: Float[AnyArray, " state"]) -> PairArray:
    """Return r + discount p values."""
    return compute_mean_reward(model) + model.discount * compute_next_expectation(model, values)


def build_state_matrix(model: Model, weights: OutcomeArray) -> StateMatrix:
    """Sum `weights` by state and next state."""
    states = jnp.arange(len(weights))[:, None, None]
    return weights.sum(1) if model.dense else _sum_by_next_state(model, states, weights)


def build_stream_matrix(model: Model, policy: PairArray, restart: bool) -> StateMatrix:
    """Return the transition matrix of a stream's state, restarts included."""
    weights, restarts = compute_stream_probabilities(model, restart)
    return build_state_matrix(model, policy[..., None] * weights) + jnp.outer((policy * restarts).sum(1), model.initial)


def _sum_by_next_state(model: Model, row_indices: Array, weights: OutcomeArray) -> Float[Array, "row state"]:
    """Sum `weights` by row and next state. `row_indices` enumerates the states or the pairs."""
    state_count = model.shape[0]
    zeros = jnp.zeros(row_indices.size * state_count, weights.dtype)
    return scatter_add(zeros, row_indices * state_count + model.next_state, weights).reshape(-1, state_count)


def make_expectation_operator(model: Model, weights: OutcomeArray) -> RowOperator:
    """Return the operator that sums the rows of each pair's next states, weighted by `weights`."""
    state_count, action_count, outcome_count = weights.shape
    if outcome_count > min(_MAX_UNROLLED_OUTCOMES, state_count / FLOPS_PER_LOAD):
        pair_indices = jnp.arange(state_count * action_count).reshape(state_count, action_count, 1)
        matrix = _sum_by_next_state(model, pair_indices, weights)
        return lambda rows: (matrix @ rows).reshape(state_count, action_count, -1)

    def sum_next_rows(rows: Array) -> Array:
        terms = [weights[..., i, None] * gather_in_bounds(rows, model.next_state[..., i]) for i in range(outcome_count)]
        return sum(terms[1:], terms[0])

    return sum_next_rows


def make_transition_operator(model: Model, restart: bool) -> RowOperator:
    """Return the operator that gives the expected row of a stream's next state, restarts included."""
    weights, restarts = compute_stream_probabilities(model, restart)
    sum_next_rows = make_expectation_operator(model, weights)
    return lambda rows: sum_next_rows(rows) + restarts[..., None] * (model.initial @ rows)
