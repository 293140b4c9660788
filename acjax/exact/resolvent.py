"""Linear solves with I - discount P_f, for use under a trace. The rows of `policy` sum to at most 1."""

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acjax.array_types import PairArray, StateMatrix, StateVector
from acjax.exact import operators
from acjax.mdp.model import Model

MAX_ALWAYS_DENSE_STATES = 256
type _Factorization = tuple[StateMatrix, Array]  # L and U in one matrix, and the pivot indices
type _SeriesState = tuple[StateVector, StateVector, StateVector]  # last term, sum, sum of absolute values


def solve_resolvent(model: Model, policy: PairArray, rhs: StateVector, transposed: bool = False) -> StateVector:
    """Return (I - discount P_f)^-1 rhs. Large sparse models sum the Neumann series, where that is faster.

    The rounding error of each entry is relative to the terms of that entry, not to the largest entry.
    """
    chex.assert_shape([policy, rhs], [model.shape, model.shape[:1]])
    weights = policy[..., None] * (model.discount * operators.compute_continuation_probabilities(model))
    state_count = len(rhs)

    def apply_transition(values: StateVector, transposed: bool) -> StateVector:
        if transposed:
            return operators.scatter_add(jnp.zeros_like(values), model.next_state, weights * values[:, None, None])
        return (weights * operators.gather_in_bounds(values, model.next_state)).sum((1, 2))

    def factorize() -> _Factorization:
        """Factorize the transpose. It is diagonally dominant by columns, so LAPACK exchanges no rows.

        An exchange would mix the equations of states whose values differ by many orders of magnitude.
        """
        matrix = jnp.eye(state_count) - operators.build_state_matrix(model, weights).T
        return lax.linalg.lu(lax.stop_gradient(matrix))[:2]

    factors = factorize() if state_count <= MAX_ALWAYS_DENSE_STATES else None

    def solve_system(rhs: StateVector, transposed: bool) -> StateVector:
        def add_term(state: _SeriesState) -> _SeriesState:
            term = apply_transition(state[0], transposed)
            return term, state[1] + term, state[2] + jnp.abs(term)

        def is_unconverged(state: _SeriesState) -> Array:
            term, _, magnitude = state
            return (jnp.abs(term) > jnp.finfo(rhs.dtype).eps * magnitude).any()

        if factors:
            return _solve_lu(factors, rhs, not transposed)
        term_count = jnp.log(jnp.finfo(rhs.dtype).eps * (1 - model.discount)) / jnp.log(model.discount) + 1
        return lax.cond(
            term_count * weights.size * operators.FLOPS_PER_LOAD < float(state_count) ** 3,
            lambda: lax.while_loop(is_unconverged, add_term, (rhs, rhs, jnp.abs(rhs)))[1],
            lambda: _solve_lu(factorize(), rhs, not transposed),
        )

    return lax.custom_linear_solve(
        lambda values: values - apply_transition(values, transposed),
        rhs,
        lambda _, rhs: solve_system(rhs, transposed),
        lambda _, rhs: solve_system(rhs, not transposed),
    )


def _solve_lu(factors: _Factorization, rhs: StateVector, transposed: bool) -> StateVector:
    """Solve without a row permutation, which is slow to compile and to vmap. Return NaN if LAPACK exchanged rows.

    An exchange means that the matrix is singular to working precision, or that a row of the policy sums to over 1.
    """
    lu, pivots = factors
    x = jnp.where((pivots == np.arange(len(rhs))).all(), rhs, np.nan)
    for lower in (not transposed, transposed):
        x = lax.linalg.triangular_solve(lu, x, left_side=True, lower=lower, transpose_a=transposed, unit_diagonal=lower)
    return x


def solve_policy_values(model: Model, policy: PairArray, penalty: StateVector | float = 0.0) -> StateVector:
    """Return V = (I - discount P_f)^-1 (<f, r> - penalty)."""
    return solve_resolvent(model, policy, (policy * operators.compute_mean_reward(model)).sum(-1) - penalty)


def solve_discounted_visits(model: Model, policy: PairArray) -> StateVector:
    """Return nu = (I - discount P_f^T)^-1 mu. Its mass is 1 / (1 - discount) if no episode ends."""
    return solve_resolvent(model, policy, jnp.asarray(model.initial), transposed=True)
