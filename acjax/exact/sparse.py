"""Stationary distributions of large sparse chains. Each method returns NaN unless it can verify its accuracy.

A chain is (next_state, weights, restarts, initial): the probability of each [state, action, outcome]
transition, and for each state the probability of a restart from `initial`. Power iteration converges on
a chain that mixes fast. One that mixes slowly has bottlenecks, and those keep its elimination sparse.
"""

import decimal
import heapq

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse
from scipy.sparse import linalg

from acjax.array_types import AnyArray, OutcomeArray, StateMask, StateVector
from acjax.callbacks import call_on_host
from acjax.exact.operators import scatter_add
from acjax.mdp.structure import find_closed_classes

_MAX_ITERATIONS, _MIN_ITERATIONS = 600, 40
_ITERATION_TOLERANCE, _ELIMINATION_TOLERANCE = 1e-13, 1e-11
_SELF_LOOP_PROBABILITY = 0.1  # makes the chain aperiodic
_MAX_UNDERFLOW_ERROR = 1e-303  # the smallest normal float64, times the largest number of terms in a sum
_NEGLIGIBLE_PROBABILITY = 1e-290
_DENSE_FLOPS_PER_UPDATE = 1000  # operations of a dense elimination in the time of one Decimal update
type _IterationState = tuple[Array, Array, Array]  # iteration, two distributions as one complex vector, residual


def is_underflow_negligible(pi: AnyArray, sensitivity: AnyArray) -> Array | np.bool_:
    """Return whether underflow in an elimination leaves `pi` accurate.

    `sensitivity` is the solution for a unit flux into each state. A flux that underflows matters if it leads to
    states that the chain almost never leaves.
    """
    tolerance = _ELIMINATION_TOLERANCE * pi / pi.max() + _NEGLIGIBLE_PROBABILITY
    return (_MAX_UNDERFLOW_ERROR * sensitivity <= tolerance).all()


def iterate_stationary(
    next_state: Array, weights: OutcomeArray, restarts: StateVector, initial: StateVector, support: StateMask
) -> StateVector:
    """Run power iteration from two distributions on `support`, until they converge and agree in every entry.

    A small step does not prove convergence: across a bottleneck, a wrong distribution also changes slowly.
    One complex vector holds both distributions, so that each transition is scattered once.
    """
    dtype = weights.dtype
    nonuniform = jnp.where(support, (jnp.arange(len(initial)) * 0.6180339887 % 1 + 0.01) ** 4, 0)
    start = lax.complex(*((mass / mass.sum()).astype(dtype) for mass in (support, nonuniform)))

    def apply_transition(state: _IterationState) -> _IterationState:
        iteration, pi, _ = state
        move_probability = 1 - _SELF_LOOP_PROBABILITY
        pi_next = scatter_add(_SELF_LOOP_PROBABILITY * pi, next_state, (move_probability * pi)[:, None, None] * weights)
        pi_next += move_probability * (pi * restarts).sum() * initial
        residual = jnp.abs(pi_next.real - pi_next.imag) + jnp.abs(pi_next.real - pi.real)
        return iteration + 1, pi_next, jnp.where(pi_next.real == 0, residual, residual / pi_next.real).max()

    def is_unconverged(state: _IterationState) -> Array:
        iteration, _, residual = state
        is_converging = jnp.log(residual) < np.log(_ITERATION_TOLERANCE) * iteration / _MAX_ITERATIONS
        return (residual > _ITERATION_TOLERANCE) & ((iteration < _MIN_ITERATIONS) | is_converging)

    _, pi, residual = lax.while_loop(is_unconverged, apply_transition, (jnp.int32(0), start, jnp.ones((), dtype)))
    return jnp.where(residual <= _ITERATION_TOLERANCE, pi.real / pi.real.sum(), np.nan)


def solve_sparse_stationary(
    next_state: Array, weights: OutcomeArray, restarts: StateVector, initial: StateVector
) -> StateVector:
    """Solve by SciPy's sparse LU if it passes a test with a known solution, otherwise by sparse GTH."""
    if weights.dtype != jnp.float64:
        return jnp.full_like(initial, np.nan)
    return call_on_host(_solve_on_host, initial.shape, next_state.astype(weights.dtype), weights, restarts, initial)


def _solve_on_host(next_state: AnyArray, weights: AnyArray, restarts: AnyArray, initial: AnyArray) -> np.ndarray:
    """Return the distribution, or NaN. Restarts pass through an auxiliary state, which changes no other ratio."""
    auxiliary, states = len(initial), np.arange(len(initial))
    source = np.concatenate([np.repeat(states, weights[0].size), states, np.full(auxiliary, auxiliary)])
    target = np.concatenate([next_state.ravel().astype(int), np.full(auxiliary, auxiliary), states])
    rate = np.concatenate([weights.ravel(), restarts, initial])
    is_edge = (rate != 0) & (source != target)
    graph = sparse.csr_array((rate[is_edge], (source[is_edge], target[is_edge])), shape=(auxiliary + 1, auxiliary + 1))
    classes = find_closed_classes(graph, auxiliary)
    if len(classes) != 1 or not np.isfinite(rate).all():
        return np.full(auxiliary, np.nan)
    pi, rates = np.zeros(auxiliary + 1), graph[classes[0]][:, classes[0]]
    with np.errstate(all="ignore"):
        solution = _solve_sparse_lu(rates)
    pi[classes[0]] = _solve_sparse_gth(rates) if solution is None else solution
    return pi[:auxiliary] / pi[:auxiliary].sum()


def _solve_sparse_lu(rates: sparse.csr_array) -> np.ndarray | None:
    """Return a multiple of the stationary distribution of an irreducible chain, or None if it may be inaccurate.

    Every state reaches the last one, so solving for that probability must give 1, unless cancellation occurred.
    """
    if rates.shape[0] == 1:
        return np.ones(1)
    system = (sparse.diags_array(rates.sum(1)) - rates)[:-1, :-1].T.tocsc()
    try:
        lu = linalg.splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    except RuntimeError:  # a pivot cancelled to exactly 0
        return None
    error = np.abs(lu.solve(rates[:-1, -1:].toarray().ravel(), "T") - 1).max()
    pi = np.append(lu.solve(rates[-1:, :-1].toarray().ravel()), 1)
    sensitivity = np.append(lu.solve(np.ones(len(pi) - 1)), 0)
    is_accurate = error < _ELIMINATION_TOLERANCE and (pi >= 0).all() and is_underflow_negligible(pi, sensitivity)
    return pi / pi.max() if is_accurate else None


def _solve_sparse_gth(rates: sparse.csr_array) -> np.ndarray:
    """Run GTH in minimum-degree order, in Decimals, which cannot underflow. Return NaN if a dense solve is faster."""
    size, entries = rates.shape[0], rates.tocoo()
    rows: list[dict[int, decimal.Decimal]] = [{} for _ in range(size)]
    sources: list[set[int]] = [set() for _ in range(size)]
    inflows: dict[int, dict[int, decimal.Decimal]] = {}  # in order of elimination, divided by the pivot
    remaining_updates = size**3 / _DENSE_FLOPS_PER_UPDATE + 4 * size

    def count_updates(state: int) -> int:
        return len(rows[state]) * len(sources[state])

    with decimal.localcontext(decimal.Context(19, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX, traps=[])):
        for source, target, rate in zip(entries.row.tolist(), entries.col.tolist(), entries.data.tolist(), strict=True):
            rows[source][target] = +decimal.Decimal(rate)
            sources[target].add(source)
        queue = sorted((count_updates(state), state) for state in range(size))
        while len(inflows) < size - 1:
            update_count, state = heapq.heappop(queue)
            if update_count != count_updates(state):
                heapq.heappush(queue, (count_updates(state), state))
                continue
            if (remaining_updates := remaining_updates - update_count) < 0:
                return np.full(size, np.nan)
            pivot = sum(rows[state].values())
            inflows[state] = {source: rows[source].pop(state) / pivot for source in sources[state]}
            for target, rate in rows[state].items():
                sources[target] |= sources[state]
                sources[target] -= {state, target}
                for source, inflow in inflows[state].items():
                    if source != target:
                        rows[source][target] = rows[source].get(target, 0) + inflow * rate
        pi = [decimal.Decimal(1)] * size
        for state in reversed(inflows):
            pi[state] = sum((pi[source] * inflow for source, inflow in inflows[state].items()), decimal.Decimal())
        maximum = max(pi)
        return np.array([float(mass / maximum) for mass in pi])
