"""The Markov chain of (state, action) pairs under a policy: its distributions, Poisson equation and mixing.

With `restart=True` the chain restarts from the initial distribution with probability 1 - discount at each
step, as the actor's does. Either chain restarts when an episode ends.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from acjax import checks
from acjax.array_types import AnyArray, PairArrayLike, PairResult, PolicyBatchLike, StateMatrix
from acjax.exact import operators, stationary
from acjax.exact.wrapper import wrap_exact
from acjax.mdp.model import MDP
from acjax.mdp.outcomes import OutcomeRows
from acjax.mdp.structure import classify_states

MAX_DENSE_PAIRS = 8192


@wrap_exact
def stationary_distribution(mdp: MDP, policy: PolicyBatchLike) -> PairResult:
    """Return the stationary distribution pi, of shape [state, action]. It is exactly 0 on transient states."""
    policy = jnp.asarray(policy)
    return stationary.solve_stationary(mdp.model, policy, False)[:, None] * policy


@wrap_exact
def visitation_measure(mdp: MDP, policy: PolicyBatchLike) -> PairResult:
    """Return the discounted visitation measure sigma, of shape [state, action], normalised to sum to 1."""
    policy = jnp.asarray(policy)
    return stationary.solve_stationary(mdp.model, policy, True)[:, None] * policy


@wrap_exact
def poisson_solution(mdp: MDP, policy: PolicyBatchLike, h: PairArrayLike, restart: bool = False) -> PairResult:
    """Return the u of shape [state, action] with u - P u = h - pi.h and pi.u = 0."""
    policy, h = jnp.asarray(policy), jnp.asarray(h)
    pi = stationary.solve_stationary(mdp.model, policy, restart)
    return stationary.solve_poisson(mdp.model, policy, restart, pi, h[..., None])[..., 0]


def _validate_pair_count(mdp: MDP, name: str) -> int:
    if (pair_count := mdp.states * mdp.actions) > MAX_DENSE_PAIRS:
        raise ValueError(f"{name} is limited to {MAX_DENSE_PAIRS:,} state-action pairs, and mdp has {pair_count:,}.")
    return pair_count


@wrap_exact
def fundamental_matrix(mdp: MDP, policy: PolicyBatchLike, restart: bool = False) -> Float[AnyArray, "*batch pair pair"]:
    """Return Z = (I - P + 1 pi^T)^-1, where pair = state x actions + action."""
    policy, pair_count = jnp.asarray(policy), _validate_pair_count(mdp, "fundamental_matrix")
    pi = stationary.solve_stationary(mdp.model, policy, restart)
    indicators = jnp.eye(pair_count).reshape(*policy.shape, pair_count)
    centered = stationary.solve_poisson(mdp.model, policy, restart, pi, indicators)
    return centered.reshape(pair_count, pair_count) + (pi[:, None] * policy).ravel()


@wrap_exact
def mixing_curve(
    mdp: MDP, policy: PolicyBatchLike, steps: int = 50, restart: bool = False
) -> Float[AnyArray, "*batch steps+1"]:
    """Return the total variation (half the L1) distance from pi after 0 to `steps` steps, from the worst start.

    After the first step the action follows the policy, so the distance is that of the states.
    """
    _validate_pair_count(mdp, "mixing_curve")
    policy, apply_transition = jnp.asarray(policy), operators.make_transition_operator(mdp.model, restart)
    pi = stationary.solve_stationary(mdp.model, policy, restart)

    def advance_power(power: StateMatrix, _: None) -> tuple[StateMatrix, Array]:
        distributions = apply_transition(power)
        return (policy[..., None] * distributions).sum(1), jnp.abs(distributions - pi).sum(-1).max() / 2

    distances = lax.scan(advance_power, jnp.eye(len(pi)), length=steps)[1]
    return jnp.append(1 - (pi[:, None] * policy).min(), distances)


class Doeblin(NamedTuple):
    """After n steps the distance from pi is at most (1 - beta)^floor(n / n0)."""

    n0: int  # the first power of P with no zero entry
    beta_min: float  # its smallest entry, as in the paper
    beta: float  # the sum of its column minima, which is sharper


def doeblin(mdp: MDP, policy: PairArrayLike, restart: bool = False) -> Doeblin | None:
    """Return the Doeblin constants, or None if no power of P is positive: a periodic or reducible chain."""
    _validate_pair_count(mdp, "doeblin")
    policy = checks.validate_policy(policy, mdp.model.shape)
    rows = mdp.outcomes.to_rows()
    if restart:
        restart_rows = rows._replace(ends=np.ones_like(rows.ends))
        columns = (np.append(*pair) for pair in zip(rows, restart_rows, strict=True))
        rows = OutcomeRows(*columns) if mdp.discount else restart_rows
    structure = classify_states(rows, mdp.initial)
    if not policy.all() or len(structure.closed_classes[0]) < mdp.states or structure.period > 1:
        return None

    transitions = np.asarray(_build_stream_transitions(mdp, restart))
    matrix, first_step = np.einsum("xa,xay->xy", policy, transitions), transitions.reshape(-1, mdp.states)
    # Square the sparsity pattern repeatedly, then bisect: n0 can be as large as states^2.
    squares, reachable = [matrix > 0], first_step > 0
    while not squares[-1].all():
        squares.append(_multiply_boolean(squares[-1], squares[-1]))
    exponent = int(not reachable.all())
    for bit in reversed(range(len(squares) * exponent)):
        if not (trial := _multiply_boolean(reachable, squares[bit])).all():
            reachable, exponent = trial, exponent + 2**bit
    minima = (first_step @ np.linalg.matrix_power(matrix, exponent)).min(0)
    return Doeblin(exponent + 1, float((minima[:, None] * policy).min()), float(minima.sum()))


@wrap_exact
def _build_stream_transitions(mdp: MDP, restart: bool) -> Float[AnyArray, "state action state"]:
    return operators.make_transition_operator(mdp.model, restart)(jnp.eye(mdp.states))


def _multiply_boolean(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left.astype(np.float32) @ right.astype(np.float32) > 0
