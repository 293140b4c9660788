"""The Jacobian B = dF/dy of the drift, inside any box.

F is a sum over states x of d(x) h(x), the stationary probability times the mean change from x. Each h(x)
has few entries, so reverse mode on those costs far less than forward mode on every parameter.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from acjax.algorithms.interface import Step
from acjax.array_types import FloatScalar
from acjax.exact.stationary import solve_stationary
from acjax.ir.problem import Problem
from acjax.ir.spec import StreamSpec
from acjax.limit.drift import compute_behaviour, compute_drift, compute_mean_update, compute_stream_mean
from acjax.limit.transitions import enumerate_transitions, enumerate_updates

_TANGENT_FLOATS = 2_000_000  # in memory at one time
_RELATIVE_STEP = 1e-6


def compute_jacobian(problem: Problem, t: FloatScalar, y: Array) -> Float[Array, "parameter parameter"]:
    """Return B, which includes the derivative of the stationary distributions.

    A user's functions take forward mode. Reverse mode fails on a while loop and on an infinity that jnp.where
    discards, compiles more slowly, and is slower for an update of a whole table.
    """
    if problem.spec.code_hash:
        _, compute_jvp = jax.linearize(functools.partial(compute_drift, problem, t), y)
        tangent_count = max(1, _TANGENT_FLOATS // (problem.model.probability.size * problem.spec.action_count))
        return lax.map(compute_jvp, jnp.eye(len(y)), batch_size=tangent_count).T
    total = jnp.zeros((len(y), len(y)))
    for stream in problem.spec.streams:
        total = _add_stream_jacobian(problem, stream, t, y, total)
    return problem.expand_per_table(problem.evaluate_schedules(t))[:, None] * total


def compute_mean_change(problem: Problem, t: FloatScalar, y: Array) -> Float[Array, " parameter"]:
    """Return the drift before the rates and the box."""
    p = problem.make_reader(t, y)
    return sum((compute_stream_mean(problem, stream, p) for stream in problem.spec.streams), jnp.zeros_like(y))


def estimate_jacobian(problem: Problem, t: FloatScalar, y: Array) -> Float[Array, "parameter parameter"]:
    """Return B by central differences, for functions whose automatic derivative is not their slope."""
    magnitudes = problem.expand_per_table(jnp.stack([jnp.abs(y[table.span]).mean() for table in problem.spec.tables]))
    steps = _RELATIVE_STEP * jnp.where(magnitudes > 0, jnp.abs(y) + 1e-3 * magnitudes, 1e-3)

    def compute_column(index: Array) -> Array:
        offsets = jnp.outer(jnp.array([1, -1]), steps * jax.nn.one_hot(index, len(y)))
        forward, backward = lax.map(functools.partial(compute_mean_change, problem, t), y + offsets)
        return (forward - backward) / (2 * steps[index])

    columns = lax.map(compute_column, jnp.arange(len(y)))
    return problem.expand_per_table(problem.evaluate_schedules(t))[:, None] * columns.T


def _add_stream_jacobian(problem: Problem, stream: StreamSpec, t: FloatScalar, y: Array, total: Array) -> Array:
    model = problem.model

    def evaluate_behaviour(y: Array) -> Array:
        return compute_behaviour(problem, stream, problem.make_reader(t, y))

    stationary, compute_vjp = jax.vjp(lambda y: solve_stationary(model, evaluate_behaviour(y), stream.restart), y)

    def compute_state_update(x: Array, single_update: StreamSpec, y: Array) -> tuple[Array, tuple[Array, Array]]:
        fields = enumerate_transitions(model)
        transitions = Step(*(jnp.asarray(field)[x, None] if len(field) > 1 else field for field in fields))
        behaviour = evaluate_behaviour(y)
        (update,) = enumerate_updates(problem.spec, single_update, problem.make_reader(t, y), transitions)
        probabilities = behaviour[x, None, :, None] * jnp.asarray(model.probability)[x]
        changes = compute_mean_update(update, transitions, probabilities, behaviour)
        return changes, (update.indices, changes)

    def add_state(x: Array, total: Array) -> Array:
        (stationary_gradient,) = compute_vjp(jax.nn.one_hot(x, len(stationary)))
        for update in stream.updates:
            compute_update = functools.partial(compute_state_update, x, stream._replace(updates=(update,)))
            gradients, (indices, changes) = jax.jacrev(compute_update, has_aux=True)(y)
            total = total.at[indices].add(stationary[x] * gradients + changes[..., None] * stationary_gradient)
        return total

    return lax.fori_loop(0, len(stationary), add_state, total)
