"""Whether a user's functions are valid at one point (t, y), on every transition that can occur there."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from acjax.algorithms.interface import RowFunction, Step, VariableReader
from acjax.ir.guards import call_guarded_cache, call_guarded_row, is_distribution
from acjax.ir.memory import make_reader
from acjax.ir.problem import Problem
from acjax.ir.spec import UpdateSpec, VariableSpec
from acjax.ir.updates import find_update_taint
from acjax.limit.transitions import enumerate_transitions, map_transitions


def compute_guarded_rows(problem: Problem, function: RowFunction, p: VariableReader) -> Float[Array, "state action"]:
    """Evaluate `function` at every state, with NaN where it reads out of range."""
    return problem.compute_rows(functools.partial(call_guarded_row, problem.spec, function), p)


def find_invalid_transitions(
    problem: Problem, behaviour: Array, update: UpdateSpec, p: VariableReader
) -> Bool[Array, "state action outcome next_action"]:
    """Return where `update` is out of range on a transition of positive probability."""

    def is_tainted(step: Step) -> Array:
        taint = find_update_taint(problem.spec, update, p, step)
        return jnp.asarray(False) if taint is None else taint

    model = problem.model
    transitions, is_taken = enumerate_transitions(model), behaviour > 0
    is_possible = (is_taken[..., None] & (model.probability > 0))[..., None] & is_taken[transitions.x_next[..., 0]]
    return is_possible & map_transitions(is_tainted, transitions)


def find_invalid_cache_rows(problem: Problem, table: VariableSpec, y: Array) -> Bool[Array, " row"]:
    """Return where the cache of `table` reads out of range."""
    inputs = make_reader(problem.spec, problem.inputs)

    def is_tainted(x: Array, row: Array) -> Array:
        taint = call_guarded_cache(problem.spec, table, inputs, x, row)[1]
        return jnp.asarray(False) if taint is None else taint

    return jax.vmap(is_tainted)(jnp.arange(table.shape[0], dtype=jnp.int32), problem.spec.split_tables(y)[table.name])


def is_valid_point(problem: Problem, t: ArrayLike, y: Array) -> Bool[Array, ""]:
    """Return whether every behaviour is a distribution and every index is in range."""
    problem, t, y = jax.lax.stop_gradient((problem, t, y))
    spec, p = problem.spec, problem.make_reader(t, y)
    violations = [find_invalid_cache_rows(problem, table, y) for table in spec.tables if table.cache in spec.guarded]
    for stream in spec.streams:
        behaviour = compute_guarded_rows(problem, stream.behaviour, p)
        violations.append(~jax.vmap(is_distribution)(behaviour))
        guarded_updates = [update for update in stream.updates if update.function in spec.guarded]
        violations += [find_invalid_transitions(problem, behaviour, update, p) for update in guarded_updates]
    return ~jnp.stack([violation.any() for violation in violations]).any()
