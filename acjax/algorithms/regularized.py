"""Suttle, Yang, Zhang and Liu's regularised linear TD and actor-critic, equations (9), (10), (12) and (16)."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PyTree
from numpy.typing import ArrayLike

from acjax import checks
from acjax.algorithms.arguments import capture_arguments
from acjax.algorithms.interface import Algorithm, Step, Stream, Table, UpdateResult, VariableReader
from acjax.algorithms.online import get_actor_policy
from acjax.algorithms.row_ops import compute_softmax_and_log, one_hot
from acjax.algorithms.schedules import ScheduleLike
from acjax.array_types import AnyArray
from acjax.exact.regularizers import Entropy, RegularizerLike, compute_penalty_terms, make_regularizer
from acjax.exact.wrapper import wrap_exact
from acjax.mdp.model import MDP

DEFAULT_REGULARIZER = Entropy(0.5)


def compute_regularized_cache(p: VariableReader, x: Array, theta: Array) -> dict[str, Array]:
    """Return the cached policy of one row, its penalty Omega and the gradient of Omega."""
    row, log_row = compute_softmax_and_log(theta)
    penalty, slope = p.omega.terms(row, log_row, x) if p.omega else (jnp.zeros(()), 0 * row)
    return {"f": row, "penalty": penalty, "slope": slope}


def compute_action_value(p: VariableReader, x: Array, a: Array) -> Array:
    """Return the critic's value of one state-action pair."""
    return p.w[x, a] if p.features is None else (p.features[x, a] * p.w[()]).sum()


def compute_action_values(p: VariableReader, x: Array) -> Array:
    """Return the critic's value of every action."""
    return p.w[x] if p.features is None else p.features[x] @ p.w[()]


def compute_soft_td_update(p: VariableReader, s: Step) -> UpdateResult:
    """Return the TD update whose next value is reduced by the penalty of x_next."""
    next_value = compute_action_value(p, s.x_next, s.a_next) - p.penalty[s.x_next]
    td_error = s.reward + s.discount * next_value - compute_action_value(p, s.x, s.a)
    return ((s.x, s.a), td_error) if p.features is None else ((), td_error * p.features[s.x, s.a])


def compute_soft_actor_update(p: VariableReader, s: Step) -> UpdateResult:
    """Return the critic's value minus the penalty's gradient, times the score of the action."""
    return s.x, (compute_action_value(p, s.x, s.a) - p.slope[s.x, s.a]) * (one_hot(s.a, p.actions) - p.f[s.x])


class RegularizedActorCritic(Algorithm):
    """Actor-critic for a regularised objective, with a linear critic q = features . w and a softmax actor.

    Args:
        features: [state, action, feature], linearly independent; None is a table lookup.
        regularizer: `Entropy`, `KL`, `Tsallis`, a function of (row, x), or None.
        alpha: the critic's rate.
        w0, theta0: initial values, 0 by default.
        box: L or (low, high); theta is clipped to it.
        sampling: "restart" gives the actor a separate restarting stream, and so the policy gradient.
            With "stationary" it shares the critic's, as in the paper's section 6.
        actor_rate: zeta; "paper" is 1 / (1 + t).
    """

    @capture_arguments
    def __init__(
        self,
        features: ArrayLike | None = None,
        regularizer: RegularizerLike = DEFAULT_REGULARIZER,
        alpha: ScheduleLike = 1.0,
        w0: ArrayLike | None = None,
        theta0: ArrayLike | None = None,
        box: float | tuple[float, float] | None = None,
        sampling: str = "restart",
        actor_rate: ScheduleLike = "paper",
    ) -> None:
        self.regularizer = make_regularizer(regularizer)
        critic_updates, actor_updates = {"w": compute_soft_td_update}, {"theta": compute_soft_actor_update}
        if checks.validate_choice("sampling", sampling, ("restart", "stationary")) == "restart":
            streams = [Stream(get_actor_policy, critic_updates), Stream(get_actor_policy, actor_updates, restart=True)]
        else:
            streams = [Stream(get_actor_policy, critic_updates | actor_updates)]
        actor_table = Table(theta0, actor_rate, box, cache=compute_regularized_cache)
        tables = {"w": _make_critic_table(features, w0, alpha), "theta": actor_table}
        inputs = {"features": features, "omega": self.regularizer}
        super().__init__(tables, streams, inputs, critic=compute_action_values)

    def inputs_for(self, mdp: MDP) -> dict[str, PyTree]:
        if self.regularizer:
            self.regularizer.check(mdp.model.shape)
        _validate_features_on_mdp(self.inputs["features"], mdp, np.ones(mdp.model.shape, bool))
        return self.inputs


class LinearTD(Algorithm):
    """Linear TD evaluation of a fixed policy, with any regulariser. Its limit is `exact.td_fixed_point`.

    Args:
        policy: [state, action]; uniform by default.
        features, regularizer, alpha, w0: as for `RegularizedActorCritic`.
    """

    @capture_arguments
    def __init__(
        self,
        policy: ArrayLike | None = None,
        features: ArrayLike | None = None,
        regularizer: RegularizerLike = None,
        alpha: ScheduleLike = 1.0,
        w0: ArrayLike | None = None,
    ) -> None:
        self.regularizer = make_regularizer(regularizer)
        tables = {"w": _make_critic_table(features, w0, alpha)}
        streams = [Stream(get_actor_policy, {"w": compute_soft_td_update})]
        inputs = {"f": policy, "features": features, "omega": self.regularizer}
        super().__init__(tables, streams, inputs, critic=compute_action_values)

    def inputs_for(self, mdp: MDP) -> dict[str, PyTree]:
        policy = checks.validate_policy(self.inputs["f"], mdp.model.shape)
        _validate_features_on_mdp(self.inputs["features"], mdp, policy > 0)
        return self.inputs | {"f": policy, "penalty": compute_penalties(mdp, policy, self.regularizer)}


@wrap_exact
def compute_penalties(mdp: MDP, policy: AnyArray, regularizer: RegularizerLike) -> Float[Array, " state"]:
    """Return Omega(policy) in every state. `wrap_exact` validates the regulariser."""
    return compute_penalty_terms(make_regularizer(regularizer), jnp.asarray(policy))[0]


def _make_critic_table(features: ArrayLike | None, w0: ArrayLike | None, alpha: ScheduleLike) -> Table:
    return Table(w0, alpha, axes=("state", "action") if features is None else np.shape(features)[2:], max_step=1)


def _validate_features_on_mdp(features: np.ndarray | None, mdp: MDP, support: Bool[np.ndarray, "state action"]) -> None:
    """Raise ValueError unless `features` fit `mdp` and are independent on the recurrent pairs in `support`."""
    if features is not None:
        checks.validate_shape("features", features, (*mdp.model.shape, features.shape[2]))
        is_visited = support & mdp.model.recurrent[:, None]
        if is_visited.any() and not is_visited.all():
            checks.validate_independent_features(features[is_visited])
