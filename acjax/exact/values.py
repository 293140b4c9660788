"""Values, optima, Bellman operators and gradients, with or without a regulariser."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float
from numpy.typing import ArrayLike

from acjax.array_types import AnyArray, PairArray, PairArrayLike, PairResult, PolicyBatchLike, StateResult, StateVector
from acjax.exact import operators
from acjax.exact.regularizers import Regularizer, RegularizerLike, compute_penalty_terms, make_regularizer
from acjax.exact.resolvent import solve_discounted_visits, solve_policy_values
from acjax.exact.stationary import solve_stationary
from acjax.exact.wrapper import wrap_exact
from acjax.mdp.model import MDP, Model

_TIE_ULPS = 8
_MAX_STATES_WITHOUT_WARM_START, _MIN_WARM_START_ITERATIONS = 64, 200
_MAX_REGULARIZED_ITERATIONS = 500
type _ScalarResult = Float[AnyArray, "*batch"]
type _ValuesLike = Annotated[ArrayLike, " state"]
type _FeaturesLike = Annotated[ArrayLike, "state action feature"]
type _ValueIterationState = tuple[Array, StateVector, StateVector]  # iteration, previous values, values


class _PolicyIterationState(NamedTuple):
    iteration: Array  # counted only with a regulariser
    policy: PairArray
    values: StateVector  # of the policy before the last iteration
    lower_bound: StateVector  # of the value of `policy`; -inf where the last iteration did not improve it
    rounding_error: StateVector  # the sum of the amounts by which the values fell below `lower_bound`


def _compute_terms(regularizer: RegularizerLike, policy: PairArrayLike) -> tuple[StateVector, PairArray]:
    return compute_penalty_terms(make_regularizer(regularizer), jnp.asarray(policy))


@wrap_exact
def state_values(mdp: MDP, policy: PolicyBatchLike, regularizer: RegularizerLike = None) -> StateResult:
    """Return V = (I - discount P_f)^-1 (<f, r> - Omega(f)), of shape [state].

    Example:
        >>> state_values(MDP([[[1.0]]], rewards=[1.0], discount=0.75), [[1.0]])
        array([4.])
    """
    return solve_policy_values(mdp.model, jnp.asarray(policy), _compute_terms(regularizer, policy)[0])


@wrap_exact
def action_values(mdp: MDP, policy: PolicyBatchLike, regularizer: RegularizerLike = None) -> PairResult:
    """Return Q = r + discount p V, of shape [state, action]."""
    return operators.apply_backup(mdp.model, state_values(mdp, policy, regularizer))


@wrap_exact
def advantage(mdp: MDP, policy: PolicyBatchLike, regularizer: RegularizerLike = None) -> PairResult:
    """Return Q - V, of shape [state, action]."""
    penalty = _compute_terms(regularizer, policy)[0]
    return _subtract_mean(action_values(mdp, policy, regularizer), jnp.asarray(policy)) + penalty[:, None]


def _subtract_mean(values: PairResult, policy: PairArray) -> PairArray:
    """Return values - <policy, values>. Shifting by the mode's value avoids cancellation at probabilities near 1."""
    is_mode = policy == policy.max(-1, keepdims=True)
    shifted = values - lax.stop_gradient(jnp.where(is_mode, values, -jnp.inf).max(-1, keepdims=True))
    return shifted - (policy * shifted).sum(-1, keepdims=True)


@wrap_exact
def objective(mdp: MDP, policy: PolicyBatchLike, regularizer: RegularizerLike = None) -> _ScalarResult:
    """Return J = mu . V, for the initial distribution mu."""
    return mdp.initial @ state_values(mdp, policy, regularizer)


@wrap_exact
def policy_gradient(mdp: MDP, policy: PolicyBatchLike, regularizer: RegularizerLike = None) -> PairResult:
    """Return dJ / dtheta = nu f (z - <f, z>), where f = policy = softmax(theta) and z = Q - Omega'(f)."""
    f = jnp.asarray(policy)
    z = action_values(mdp, f, regularizer) - _compute_terms(regularizer, f)[1]
    return solve_discounted_visits(mdp.model, f)[:, None] * f * _subtract_mean(z, f)


@wrap_exact
def performance_difference(mdp: MDP, policy: PolicyBatchLike, other: PairArrayLike) -> _ScalarResult:
    """Return J(other) - J(policy), as the advantage of `policy` summed over the discounted visits of `other`."""
    other = jnp.asarray(other)
    return solve_discounted_visits(mdp.model, other) @ (other * advantage(mdp, policy)).sum(-1)


def _compute_greedy_policy(q: PairArray, regularizer: Regularizer | None) -> PairArray:
    if regularizer is None:
        return jax.nn.one_hot(q.argmax(-1), q.shape[-1], dtype=q.dtype)
    return jax.vmap(regularizer.greedy)(q, jnp.arange(len(q), dtype=jnp.int32))


def _compute_soft_values(q: PairArray, policy: PairArrayLike | None, regularizer: RegularizerLike) -> StateVector:
    if policy is None:  # by the envelope theorem, the maximiser's derivative does not enter
        policy = lax.stop_gradient(_compute_greedy_policy(q, make_regularizer(regularizer)))
    return (jnp.asarray(policy) * q).sum(-1) - _compute_terms(regularizer, policy)[0]


@wrap_exact
def bellman(
    mdp: MDP, values: _ValuesLike, policy: PolicyBatchLike | None = None, regularizer: RegularizerLike = None
) -> StateResult:
    """Return T_f V = <f, r + discount p V> - Omega(f), or its maximum over f if `policy` is None."""
    return _compute_soft_values(operators.apply_backup(mdp.model, jnp.asarray(values)), policy, regularizer)


@wrap_exact
def action_bellman(
    mdp: MDP, q: PairArrayLike, policy: PolicyBatchLike | None = None, regularizer: RegularizerLike = None
) -> PairResult:
    """Return T_f Q = r + discount p (<f, Q> - Omega(f)), or its maximum over f if `policy` is None."""
    return operators.apply_backup(mdp.model, _compute_soft_values(jnp.asarray(q), policy, regularizer))


@wrap_exact
def optimal_policy(mdp: MDP, regularizer: RegularizerLike = None) -> PairResult:
    """Return an optimal policy, of shape [state, action]. Without a regulariser it is deterministic."""
    return _run_policy_iteration(mdp.model, make_regularizer(regularizer))[0]


def _run_policy_iteration(model: Model, omega: Regularizer | None) -> tuple[PairArray, StateVector]:
    """Return an optimal policy and the last values. Without a regulariser they are the values of that policy.

    Each state's tolerance is relative to its terms. In exact arithmetic a value reaches its lower bound, so any
    deficit is rounding error. Adding it to the tolerance ends any cycle among tied actions.
    """
    model, omega = lax.stop_gradient((model, omega))
    q = _compute_warm_start(model)
    tolerance, reward_magnitude = _TIE_ULPS * jnp.finfo(q.dtype).eps, jnp.abs(operators.compute_mean_reward(model))

    def improve_policy(state: _PolicyIterationState) -> _PolicyIterationState:
        policy, penalty = state.policy, compute_penalty_terms(omega, state.policy)[0]
        values = solve_policy_values(model, policy, penalty)
        q = operators.apply_backup(model, values)
        greedy = _compute_greedy_policy(q, omega)
        gain = ((greedy - policy) * q).sum(-1) - (compute_penalty_terms(omega, greedy)[0] - penalty)
        rounding_error = state.rounding_error + jnp.maximum(state.lower_bound - values, 0)
        magnitude = ((policy + greedy) * (jnp.abs(q) + reward_magnitude)).sum(-1) + jnp.abs(penalty)
        is_improved = gain > tolerance * magnitude + rounding_error
        lower_bound = jnp.where(is_improved, values + gain, -jnp.inf)
        policy = jnp.where(is_improved[:, None], greedy, policy) if omega is None else greedy
        iteration = state.iteration if omega is None else state.iteration + 1
        return _PolicyIterationState(iteration, policy, values, lower_bound, rounding_error)

    def is_unconverged(state: _PolicyIterationState) -> Array:
        return (state.lower_bound > -jnp.inf).any() & (state.iteration < _MAX_REGULARIZED_ITERATIONS)

    zeros = jnp.zeros(len(q), q.dtype)
    lowest = jnp.full_like(zeros, jnp.finfo(q.dtype).min)
    initial = _PolicyIterationState(jnp.int32(0), _compute_greedy_policy(q, omega), zeros, lowest, zeros)
    final = lax.while_loop(is_unconverged, improve_policy, initial)
    return jnp.where(final.iteration < _MAX_REGULARIZED_ITERATIONS, final.policy, jnp.nan), final.values


def _compute_warm_start(model: Model) -> PairArray:
    """Estimate Q*. On a large sparse model, value iteration saves most of policy iteration's linear solves.

    It continues while a reward propagates, by one state per iteration, which would otherwise take one solve each.
    """
    state_count, _, outcome_count = model.probability.shape
    if state_count <= max(_MAX_STATES_WITHOUT_WARM_START, 8 * outcome_count):
        return operators.compute_mean_reward(model)

    def update_values(state: _ValueIterationState) -> _ValueIterationState:
        return state[0] + 1, state[2], operators.apply_backup(model, state[2]).max(-1)

    def is_unconverged(state: _ValueIterationState) -> Array:
        iteration, previous, values = state
        is_propagating = (iteration < state_count) & (jnp.abs(values) > 2 * jnp.abs(previous)).any()
        return (iteration < _MIN_WARM_START_ITERATIONS) | is_propagating

    zeros = jnp.zeros(state_count, float)
    return operators.apply_backup(model, lax.while_loop(is_unconverged, update_values, (jnp.int32(0), zeros, zeros))[2])


@wrap_exact
def optimal_values(mdp: MDP, regularizer: RegularizerLike = None) -> StateResult:
    """Return V*, of shape [state]."""
    if regularizer is None:
        return _reuse_values(mdp.model, *_run_policy_iteration(mdp.model, None))
    return state_values(mdp, optimal_policy(mdp, regularizer), regularizer)


@jax.custom_jvp
def _reuse_values(model: Model, policy: PairArray, values: StateVector) -> StateVector:
    """Return the known `values` of `policy`, so that a second linear solve is compiled only for a derivative."""
    return values


_reuse_values.defjvp(lambda primals, tangents: jax.jvp(solve_policy_values, primals[:2], tangents[:2]))


@wrap_exact
def optimal_action_values(mdp: MDP, regularizer: RegularizerLike = None) -> PairResult:
    """Return Q*, of shape [state, action]."""
    return operators.apply_backup(mdp.model, optimal_values(mdp, regularizer))


@wrap_exact
def td_fixed_point(
    mdp: MDP, policy: PolicyBatchLike, features: _FeaturesLike | None = None, regularizer: RegularizerLike = None
) -> Float[AnyArray, "*batch feature"] | PairResult:
    """Return the limit w* = M^-1 b of linear TD with [state, action, feature] `features`, or Q if they are None.

    M = Phi^T D (I - discount P^f) Phi and b = Phi^T D (r - discount p Omega(f)), for the stationary distribution D.
    """
    if features is None:
        return action_values(mdp, policy, regularizer)
    model, f, phi = mdp.model, jnp.asarray(policy), jnp.asarray(features)
    weighted = (solve_stationary(model, f, False)[:, None] * f)[..., None] * phi
    sum_next_rows = operators.make_expectation_operator(model, operators.compute_continuation_probabilities(model))
    phi_next = sum_next_rows(jnp.einsum("xa,xak->xk", f, phi))
    matrix = jnp.einsum("xak,xal->kl", weighted, phi - model.discount * phi_next)
    rhs = jnp.einsum("xak,xa->k", weighted, operators.apply_backup(model, -_compute_terms(regularizer, f)[0]))
    gram = jnp.einsum("xak,xal->kl", weighted, phi)
    norms = jnp.sqrt(jnp.diag(gram))
    has_full_rank = jnp.linalg.eigvalsh(gram / jnp.outer(norms, norms))[0] > 8 * len(gram) * jnp.finfo(gram.dtype).eps
    # Without row scaling, pivoting would ignore the equations of rarely visited features.
    solution = jnp.linalg.solve(matrix / jnp.diag(gram)[:, None], rhs / jnp.diag(gram))
    return jnp.where(has_full_rank, solution, jnp.nan)
