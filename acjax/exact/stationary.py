"""Stationary distributions that stay accurate on nearly reducible chains, for use under a trace.

The Grassmann-Taksar-Heyman (GTH) elimination never subtracts, so even tiny probabilities have full
relative accuracy, but it is slow on large chains. Those first try faster methods that verify their
accuracy. Where underflow could change the result, GTH is repeated in logarithms.
"""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Bool, Float

from acjax.array_types import PairArray, StateMask, StateMatrix, StateVector
from acjax.exact import operators
from acjax.exact.resolvent import MAX_ALWAYS_DENSE_STATES, solve_discounted_visits
from acjax.exact.sparse import is_underflow_negligible, iterate_stationary, solve_sparse_stationary
from acjax.mdp.model import Model

_MAX_ALWAYS_GTH_STATES = 16
_VMAP_BATCH_SIZE = 256
_MAX_SPARSE_DENSITY = 0.1
_MAX_PIVOT_ERROR = 1e5  # in units of the machine epsilon, summed over the pivots
type _StateMasks = Bool[Array, "*batch state"]
type _PairColumns = Float[Array, "state action k"]


def map_solves[T, R](function: Callable[[T], R], items: T, state_count: int) -> R:
    """Map `function` over the leading axis of `items`. Large chains are not vmapped, which would run every fallback."""
    return lax.map(function, items, batch_size=_VMAP_BATCH_SIZE if state_count <= _MAX_ALWAYS_GTH_STATES else None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def solve_stationary(model: Model, policy: PairArray, restart: bool) -> StateVector:
    """Return the stationary distribution of a stream that follows `policy`, or NaN with several closed classes."""
    chex.assert_shape(policy, model.shape)

    def solve_dense() -> StateVector:
        if restart:
            visits = jnp.abs(solve_discounted_visits(model, policy))
            return visits / visits.sum()
        matrix = operators.build_stream_matrix(model, policy, False)
        has_full_support = (policy > 0).all()
        edges = (matrix > 0) & ~has_full_support  # under vmap both branches run, and this ends the search at once
        closed_class = lax.cond(has_full_support, lambda: model.recurrent, lambda: _find_closed_class(edges, initial))
        return _solve_dense_stationary(matrix, closed_class)

    state_count, initial = model.shape[0], jnp.asarray(model.initial)
    if state_count <= MAX_ALWAYS_DENSE_STATES or model.probability.size > _MAX_SPARSE_DENSITY * state_count**2:
        return solve_dense()
    weights, restarts = operators.compute_stream_probabilities(model, restart)
    chain = jnp.asarray(model.next_state), policy[..., None] * weights, (policy * restarts).sum(1), initial
    pi = iterate_stationary(*chain, initial > 0 if restart else (policy > 0).all() & model.recurrent)
    pi = lax.cond(jnp.isnan(pi).any(), lambda: solve_sparse_stationary(*chain), lambda: pi)
    return lax.cond(jnp.isnan(pi).any(), solve_dense, lambda: pi)


@solve_stationary.defjvp
def _differentiate_stationary(
    restart: bool, primals: tuple[Model, PairArray], tangents: tuple[Model, PairArray]
) -> tuple[StateVector, StateVector]:
    """Solve pi' (I - P + 1 pi) = pi P', the derivative of pi P = pi."""
    pi = solve_stationary(*primals, restart)

    def apply_transition(model: Model, policy: PairArray) -> StateVector:
        pairs, (weights, restarts) = pi[:, None] * policy, operators.compute_stream_probabilities(model, restart)
        restarted = (pairs * restarts).sum() * model.initial
        return operators.scatter_add(restarted, model.next_state, pairs[..., None] * weights)

    rhs = jax.jvp(apply_transition, primals, tangents)[1]
    return pi, jnp.linalg.solve(_build_poisson_matrix(*primals, restart, pi).T, rhs)


def solve_poisson(model: Model, policy: PairArray, restart: bool, pi: StateVector, h: _PairColumns) -> _PairColumns:
    """Return Z (h - its mean) for the chain of pairs, solved on states. `pi` is the result of `solve_stationary`."""
    chex.assert_shape([policy, pi, h], [model.shape, model.shape[:1], (*model.shape, None)])
    centered = h - jnp.einsum("x,xa,xak->k", pi, policy, h)
    matrix = _build_poisson_matrix(model, policy, restart, pi)
    state_solution = jnp.linalg.solve(matrix, jnp.einsum("xa,xak->xk", policy, centered))
    return centered + operators.make_transition_operator(model, restart)(state_solution)


def _build_poisson_matrix(model: Model, policy: PairArray, restart: bool, pi: StateVector) -> StateMatrix:
    """Return I - P + 1 pi. An unreachable closed class would make it singular, so its rows of P are set to `pi`."""
    matrix = operators.build_stream_matrix(model, policy, restart)
    is_connected = _find_reachable(matrix.T > 0, pi > 0)
    return jnp.eye(len(pi)) - jnp.where(is_connected[:, None], matrix, pi) + pi


def _find_reachable(edges: Bool[Array, "*batch state state"], sources: _StateMasks) -> _StateMasks:
    def add_successors(state: tuple[Array, Array]) -> tuple[Array, Array]:
        reachable = state[0] | (state[0][..., None] & edges).any(-2)
        return reachable, (reachable != state[0]).any()

    return lax.while_loop(lambda state: state[1], add_successors, (sources, jnp.array(True)))[0]


def _find_closed_class(edges: Bool[Array, "state state"], initial: StateVector) -> StateMask:
    """Return the closed class that is reachable from `initial`, or an empty mask if there are several.

    The source of the search moves to a descendant that is not an ancestor, until there is none.
    """

    def search_graph(masks: Array) -> Array:  # one batched search compiles faster than three
        source = jnp.arange(len(initial)) == (masks[0] & ~masks[1]).argmax()
        return _find_reachable(jnp.stack([edges, edges.T, edges]), jnp.stack([source, source, masks[2]]))

    masks = (initial > 0) & np.array([[True], [False], [True]])
    descendants, ancestors, reachable = lax.while_loop(lambda masks: (masks[0] & ~masks[1]).any(), search_graph, masks)
    return descendants & ~(reachable & ~ancestors).any()


def _solve_dense_stationary(matrix: StateMatrix, closed_class: StateMask) -> StateVector:
    """Solve on `closed_class`. Other states move directly to its root, which is eliminated last, and get exactly 0."""
    state_count, root = len(matrix), closed_class.argmax()
    index, last = jnp.arange(state_count), state_count - 1
    order = jnp.where(index == last, root, jnp.where(index == root, last, index))  # its own inverse
    rates = jnp.where(closed_class[:, None], matrix, index == root)
    rates = jnp.where(index[:, None] == index, 0, operators.gather_in_bounds(rates, order)[:, order])
    is_recurrent = operators.gather_in_bounds(closed_class, order)
    if state_count <= _MAX_ALWAYS_GTH_STATES:
        pi = _solve_gth(rates, is_recurrent)
    else:
        pi = _solve_verified_lu(rates)
        pi = lax.cond(jnp.isfinite(pi).all(), lambda: pi, lambda: _solve_gth(rates, is_recurrent))
    return jnp.where(closed_class.any(), operators.gather_in_bounds(pi, order), np.nan)


def _solve_gth(rates: StateMatrix, is_recurrent: StateMask) -> StateVector:
    """Run GTH in Gauss-Jordan form: eliminated columns are updated too, so the last row ends as pi / pi[-1].

    Underflow changes the probability flux, pi x pivot, by at most `tiny` per operation. Where that could matter,
    the fallback runs in a loop: unlike `lax.cond`, a loop of zero iterations is skipped under vmap too.
    """
    state_count, index, finfo = len(rates), jnp.arange(len(rates)), jnp.finfo(rates.dtype)

    def eliminate_state(k: Array, rates: StateMatrix) -> StateMatrix:
        pivot = jnp.where(index > k, rates[k], 0).sum()
        inflow = jnp.where(index > k, rates[:, k] / pivot, 0)[:, None]
        return jnp.where(index == k, jnp.where(index[:, None] == k, pivot, inflow), rates + inflow * rates[k])

    reduced = lax.fori_loop(0, state_count - 1, eliminate_state, rates)
    pi = jnp.where(index == state_count - 1, 1, reduced[-1])
    pi /= pi.sum()
    is_accurate = ((pi * jnp.diag(reduced) > state_count * finfo.tiny / finfo.eps) | ~is_recurrent)[:-1].all()

    def run_fallback(state: tuple[StateVector, Array]) -> tuple[StateVector, Array]:
        # Reading the loop state keeps XLA from hoisting the work out of the loop.
        return _solve_log_gth(jnp.where(state[1], 0, rates)), jnp.array(True)

    return lax.while_loop(lambda state: ~state[1], run_fallback, (pi, is_accurate))[0]


def _solve_log_gth(rates: StateMatrix) -> StateVector:
    """Run GTH in logarithms, which cannot underflow."""
    index = jnp.arange(len(rates))

    def add_logs(first: Array, second: Array) -> Array:
        return jnp.maximum(first, second) + jnp.log(1 + jnp.exp(jnp.fmax(-jnp.abs(first - second), -np.inf)))

    def eliminate_state(k: Array, rates: StateMatrix) -> StateMatrix:
        pivot = lax.reduce(jnp.where(index > k, rates[k], -np.inf), np.array(-np.inf, rates.dtype), add_logs, [0])
        inflow = jnp.where(index > k, rates[:, k] - pivot, -np.inf)[:, None]
        return jnp.where(index == k, inflow, add_logs(rates, inflow + rates[k]))

    reduced = lax.fori_loop(0, len(rates) - 1, eliminate_state, jnp.log(rates))
    return jax.nn.softmax(jnp.where(index == len(rates) - 1, 0, reduced[-1]))


def _solve_verified_lu(rates: StateMatrix) -> StateVector:
    """Solve by LAPACK's LU. Return NaN unless each pivot equals the sum that GTH would have used."""
    generator = jnp.diag(rates.sum(1)) - rates
    # Halving the last row keeps it from becoming a pivot row where it holds a column's only other entry.
    lu, _, permutation = lax.linalg.lu(generator.T.at[-1].mul(0.5))
    lower = jnp.tril(lu[:, :-1], -1)
    pivot_error = jnp.abs(1 + lower.sum(0) + lower[-1]).sum()
    rhs = jnp.stack([-lu[:-1, -1], jnp.ones_like(lu[:-1, -1])], axis=1)
    pi, sensitivity = jnp.concatenate([solve_triangular(lu[:-1, :-1], rhs), jnp.eye(1, 2)]).T
    is_accurate = (pivot_error < _MAX_PIVOT_ERROR * jnp.finfo(rates.dtype).eps) & (permutation[-1] == len(rates) - 1)
    is_accurate &= (pi >= 0).all() & is_underflow_negligible(pi, sensitivity) & (rates.dtype == jnp.float64)
    return jnp.where(is_accurate, jnp.abs(pi) / pi.sum(), np.nan)
