"""The steady state of the two-timescale regularised actor-critic: theta' = Proj h(theta, w*(theta)), ODE (18).

An action of probability f relaxes in a time of order 1 / f, so (18) is very stiff. It is integrated unchanged while
that is cheap. After that, directions that relax far faster than theta moves are damped, which changes no steady
state and changes the path only slightly.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from acjax import exact
from acjax.exact.stationary import solve_stationary
from acjax.ir.problem import Problem
from acjax.limit.drift import clip_to_box, compute_stream_mean, project_velocity
from acjax.limit.steady_state import SearchStage, find_steady_state
from acjax.mdp.model import MDP

_MAX_CALLS = 40  # of the solver, in each stage
_UNDAMPED_BUDGET = 1000  # solver calls x state-action pairs
_SPEED_TOLERANCE = 1e-9  # relative to the initial speed
_MAX_RELAXATION_RATE = 30.0  # per unit of distance that theta moves; faster directions are damped


@jax.jit
def solve_critic(problem: Problem, mdp: MDP, y: Array) -> Array:
    """Return `y` with w at the TD fixed point of their policy."""
    y = clip_to_box(problem, y)
    policy = problem.compute_rows(problem.spec.policy, problem.make_reader(0.0, y))
    w = exact.td_fixed_point(mdp, policy, problem.inputs["features"], problem.inputs["omega"])
    return y.at[problem.spec.tables[0].span].set(w.ravel())


def _compute_actor_drift(problem: Problem, mdp: MDP, y: Array) -> Array:
    """Return h for theta, and 0 for w."""
    y, last_stream = solve_critic(problem, mdp, y), problem.spec.streams[-1]
    actor = last_stream._replace(updates=tuple(update for update in last_stream.updates if update.table_index))
    return compute_stream_mean(problem, actor, problem.make_reader(0.0, y))


def _compute_damped_field(problem: Problem, mdp: MDP, y: Array, damping: Array) -> Array:
    """Return (|h| + damping M)^-1 h, off the faces of the box; without damping, h.

    M = d(x) (diag f - f f^T) in each row. Up to a factor, it is the stiff part of the Jacobian.
    """
    step, spec = _compute_actor_drift(problem, mdp, y), problem.spec
    policy = problem.compute_rows(spec.policy, problem.make_reader(0.0, clip_to_box(problem, y)))
    stationary = solve_stationary(problem.model, policy, spec.streams[-1].restart)[:, None]
    projected = project_velocity(problem, y, step)
    h, is_blocked = spec.split_tables(step)["theta"], spec.split_tables(projected != step)["theta"]
    speed = jnp.where(damping > 0, jnp.abs(projected).max() + 1e-100, 1)
    # Sherman-Morrison, arranged so that nothing cancels: a row of h sums to 0, and a row of f to 1.
    h, f = (row / (speed + jnp.where(is_blocked, 0, damping * stationary * policy)) for row in (h, policy))
    velocity = jnp.where(is_blocked, 0, h - f * (h.sum(-1) / f.sum(-1))[:, None])
    return project_velocity(problem, y, step.at[spec.tables[1].span].set(velocity.ravel()))


@jax.jit
def _choose_search_start(problem: Problem, mdp: MDP) -> Array:
    """Return the limit of (18) if it has a closed form, and otherwise the initial values.

    With an exact critic and no box, the policy converges to the optimum, and each row of theta keeps its sum.
    """
    spec, initial_values = problem.spec, jnp.asarray(problem.initial_values)
    if len(spec.tables) == 1 or spec.is_bounded or problem.inputs["features"] is not None:
        return initial_values
    logits = jnp.log(exact.optimal_policy(mdp, problem.inputs["omega"]))
    theta = spec.split_tables(initial_values)["theta"]
    theta = logits + (theta - logits).mean(-1, keepdims=True)
    is_reachable = jnp.isfinite(theta).all() & mdp.model.recurrent.all()
    limit = initial_values.at[spec.tables[1].span].set(theta.ravel())
    return jnp.where(is_reachable, limit, initial_values)


@jax.jit
def _compute_speed(problem: Problem, mdp: MDP, y: Array) -> Array:
    """Return the largest entry of the right side of (18)."""
    return jnp.abs(project_velocity(problem, y, _compute_actor_drift(problem, mdp, y))).max()


def find_rest_point(problem: Problem, mdp: MDP) -> tuple[Array, float]:
    """Return the steady state that (18) reaches from the initial values, and the residual speed there."""
    field, compute_speed = (Partial(function, problem, mdp) for function in (_compute_damped_field, _compute_speed))
    tolerance = max(_SPEED_TOLERANCE * float(compute_speed(problem.initial_values)), 1e-13)
    omega = problem.inputs["omega"]
    damping = omega.temperature / _MAX_RELAXATION_RATE if omega else 0.0
    stages = (
        SearchStage(min(_MAX_CALLS, _UNDAMPED_BUDGET // (mdp.states * mdp.actions)), 0.0, 1e-10),
        SearchStage(_MAX_CALLS, damping, 1e-6, 0.1),  # a large rtol, since each entry that reaches a face makes a kink
        SearchStage(_MAX_CALLS, damping, 1e-10),
    )
    y = find_steady_state(field, compute_speed, _choose_search_start(problem, mdp), tolerance, stages)
    return solve_critic(problem, mdp, y), float(compute_speed(y))
