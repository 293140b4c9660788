"""The bounds and limiting constants behind Wang and Sirignano's convergence theorem."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from acjax import checks
from acjax.array_types import AnyArray, PairResult, PolicyBatchLike
from acjax.exact import operators, values
from acjax.exact.resolvent import solve_discounted_visits, solve_resolvent
from acjax.exact.wrapper import wrap_exact
from acjax.mdp.model import MDP

_TIE_TOLERANCE = 1e-9


@wrap_exact
def lojasiewicz_bounds(mdp: MDP, policy: PolicyBatchLike) -> Float[AnyArray, "*batch 2"]:
    """Return the lower bounds (5.9) and (5.10) on the Euclidean norm of the policy gradient.

    Both are mass x gap / (D sqrt(size)), with D the largest ratio of optimal visits to the policy's.
    In (5.9) the mass is the minimum on an optimal action and the size is the number of states. In
    (5.10) it is the minimum on the policy's greedy actions, and the size is the number of pairs.
    """
    policy, optimal = jnp.asarray(policy), jnp.asarray(values.optimal_policy(mdp))
    q = values.action_values(mdp, policy)
    gap = jnp.maximum(values.performance_difference(mdp, policy, optimal), 0)
    visits, optimal_visits = solve_discounted_visits(mdp.model, policy), solve_discounted_visits(mdp.model, optimal)
    mismatch = jnp.where(optimal_visits > 0, optimal_visits / jnp.abs(visits), 0).max()
    masses = jnp.stack([(policy * mask).sum(-1).min() for mask in (optimal, q == q.max(-1, keepdims=True))])
    return masses * gap / (mismatch * np.sqrt([mdp.states, policy.size]))


class APrioriBounds(NamedTuple):
    """Bounds that hold at every step of the online actor-critic, and along its ODE."""

    q_low: float
    q_high: float
    theta_move: float  # the largest change of any entry, under the paper's actor rate


def a_priori_bounds(mdp: MDP, horizon: float = 1.0, n: float | None = None, q0: ArrayLike = 0.0) -> APrioriBounds:
    """Return the bounds up to time `horizon`: for the ODE, or at scale `n` for the algorithm with alpha / n <= 1."""
    rewards, q0 = mdp.outcomes.reward, checks.validate_finite_array("q0", q0)
    returns = np.where(mdp.outcomes.ends, rewards, rewards / (1 - mdp.discount))
    low, high = float(min(q0.min(), returns.min())), float(max(q0.max(), returns.max()))
    first_step = 0.0 if n is None else 1 / checks.validate_number("n", n, 1)
    total_rate = float(np.log1p(checks.validate_number("horizon", horizon, 0))) + first_step
    return APrioriBounds(low, high, max(-low, high) * total_rate)


class LimitingConstants(NamedTuple):
    """The limits of critic error x log(t)^2 and of gap x log(t), or None where they are not known."""

    critic: float | None
    gap: float | None


def limiting_constants(mdp: MDP) -> LimitingConstants:
    """Return the constants of Theorem 3.6 under the paper's schedules.

    They need an irreducible chain, unique optimal actions and an initial distribution with no zeros.
    The second also needs that no episode ends.
    """
    q, has_unique_actions = _solve_optimum(mdp)
    if not (has_unique_actions and mdp.model.recurrent.all() and mdp.initial.all()):
        return LimitingConstants(None, None)
    gap = mdp.states * (mdp.actions - 1) / (mdp.actions * (1 - mdp.discount))
    return LimitingConstants(float(_compute_critic_constant(mdp, q)), None if mdp.episodic else float(gap))


@wrap_exact
def _solve_optimum(mdp: MDP) -> tuple[PairResult, Bool[AnyArray, ""]]:
    """Return Q*, and whether no action is within a relative `_TIE_TOLERANCE` of the optimal one."""
    model, state_values = mdp.model, values.optimal_values(mdp)
    q = operators.apply_backup(model, state_values)
    magnitude = jnp.abs(operators.compute_mean_reward(model))
    magnitude += model.discount * operators.compute_next_expectation(model, jnp.abs(state_values))
    tolerance = _TIE_TOLERANCE * jnp.maximum(magnitude, jnp.take_along_axis(magnitude, q.argmax(-1, keepdims=True), -1))
    return q, ((q.max(-1, keepdims=True) - q <= tolerance).sum(-1) == 1).all()


@wrap_exact
def _compute_critic_constant(mdp: MDP, q: PairResult) -> Float[AnyArray, ""]:
    """Return |(I - discount P^f*)^-1 discount p (V* - mean of Q* over actions)|."""
    greedy = jnp.where(q == q.max(-1, keepdims=True), 1.0, 0)
    exploration_loss = solve_resolvent(mdp.model, greedy, jnp.max(q, -1) - q.mean(-1))
    return jnp.linalg.norm(mdp.discount * operators.compute_next_expectation(mdp.model, exploration_loss))
