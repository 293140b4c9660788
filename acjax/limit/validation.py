"""Host-side diagnosis of errors in a user's functions, after a traced check has failed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acjax.algorithms.interface import RowFunction, Step, VariableReader
from acjax.code_hash import get_function_name
from acjax.ir.guards import clip_reader, find_row_taint, is_distribution, is_valid_index
from acjax.ir.memory import make_reader
from acjax.ir.problem import Problem
from acjax.ir.spec import UpdateSpec
from acjax.ir.updates import call_update, find_update_taint
from acjax.limit.drift import clip_to_box, compute_drift
from acjax.limit.transitions import enumerate_transitions
from acjax.limit.validity import compute_guarded_rows, find_invalid_cache_rows, find_invalid_transitions, is_valid_point
from acjax.precision import float64_on_host

DIVERGED_MAGNITUDE = 1e100  # beyond it a failed check is a consequence of overflow
_LOOKAHEAD_STEPS = np.append(0, np.geomspace(1e-15, 1e-4, 12))  # relative to max(t, 1)
_jitted_drift, _jitted_is_valid_point = jax.jit(compute_drift), jax.jit(is_valid_point)


def explain_ode_failure(problem: Problem, t: float, y: np.ndarray) -> None:
    """Raise ValueError if a user's function is invalid at or just after the last accepted point (t, y)."""
    if not problem.spec.code_hash or not np.abs(y).max() < DIVERGED_MAGNITUDE:
        return
    with float64_on_host():
        velocity = np.nan_to_num(_jitted_drift(problem, float(t), y))
        for step in max(t, 1) * _LOOKAHEAD_STEPS:
            # Near a blow-up the extrapolation is far from the solution.
            if np.abs(step * velocity).max() <= 1e-2 * max(1, np.abs(y).max()):
                point = np.asarray(clip_to_box(problem, y + step * velocity))
                validate_point(problem, float(t + step), point, f"On the limit ODE at t = {t + step:.6g}")


def validate_point(problem: Problem, t: float, y: np.ndarray, context: str) -> None:
    """Raise ValueError, with `context` as its prefix, unless `is_valid_point`."""
    with float64_on_host():
        if _jitted_is_valid_point(problem, t, y):
            return
        spec, p = problem.spec, problem.make_reader(t, jnp.asarray(y))
        validate_caches(problem, y, context)
        for stream in spec.streams:
            behaviour = validate_rows(problem, "behaviour", stream.behaviour, p, context)
            for update in stream.updates:
                is_invalid = find_invalid_transitions(problem, behaviour, update, p)
                for index in np.argwhere(is_invalid)[:1]:
                    transitions = enumerate_transitions(problem.model)
                    fields = (jnp.broadcast_to(field, is_invalid.shape)[*index] for field in transitions)
                    validate_update(problem, update, p, Step(*fields), context)


def validate_caches(problem: Problem, y: np.ndarray, context: str) -> None:
    """Raise ValueError if a table's cache reads out of range."""
    inputs = make_reader(problem.spec, problem.inputs)
    for table, values in zip(problem.spec.tables, problem.spec.split_tables(y).values(), strict=True):
        if table.cache:
            for x in np.flatnonzero(find_invalid_cache_rows(problem, table, jnp.asarray(y)))[:1]:
                label = f"{context}, for row {x}, the cache {get_function_name(table.cache)} of table {table.name}"
                raise _make_read_error(label, table.cache, inputs, jnp.int32(x), jnp.asarray(values[x]))


def validate_rows(problem: Problem, role: str, function: RowFunction, p: VariableReader, context: str) -> Array:
    """Return the [state, action] rows of a behaviour, policy or critic. Raise ValueError if one is invalid."""
    rows, name = compute_guarded_rows(problem, function, p), f"the {role} {get_function_name(function)}"
    is_valid = ~jnp.isnan(rows).any(1) if role == "critic" else jax.vmap(is_distribution)(rows)
    for x in np.flatnonzero(~is_valid)[:1]:
        if find_row_taint(function, len(rows), p, jnp.int32(x)):
            raise _make_read_error(f"{context}, in state {x}, {name}", function, p, jnp.int32(x))
        row = np.asarray(rows[x])
        values = np.array2string(row, precision=6, threshold=10, separator=", ")
        if not np.isfinite(row).all():
            raise ValueError(f"{context}, {name}[{x}] is {values}, but it must be finite.")
        fault = f"{name}[{x}] is {values}" if row.min() < 0 else f"the sum of {name}[{x}] is {row.sum():.10g}"
        raise ValueError(
            f"{context}, {fault}, but probabilities must be at least 0 and sum to 1. "
            "Normalise the row, for example with acjax.softmax."
        )
    return rows


def validate_update(problem: Problem, update: UpdateSpec, p: VariableReader, step: Step, context: str) -> None:
    """Raise ValueError if `update` reads or writes out of range, or returns NaN, on the concrete `step`."""
    table = problem.spec.tables[update.table_index]
    label = (
        f"{context}, for x = {step.x}, a = {step.a}, x_next = {step.x_next}, a_next = {step.a_next}, "
        f"the update {get_function_name(update.function)} of table {table.name}"
    )
    result = call_update(problem.spec, update, clip_reader(p), step)
    indices, values = result.index, result.value
    if not is_valid_index(indices, table.shape):
        raise ValueError(
            f"{label} returns an index outside its shape {table.shape}: ({', '.join(map(str, indices))}). "
            "Clip the index, or enlarge the table's axes."
        )
    if find_update_taint(problem.spec, update, p, step):
        raise _make_read_error(label, update.function, p, step)
    if jnp.isnan(values).any():
        raise ValueError(f"{label} returns a change of NaN. Check for 0 / 0 and for logarithms of negative values.")


def _make_read_error(label: str, function: Callable[..., object], p: VariableReader, *arguments: object) -> ValueError:
    violations: list[str] = []
    function(clip_reader(p, violations), *arguments)
    return ValueError(
        f"{label} reads {violations[0] if violations else 'an array at an index outside its shape'}. "
        "Check the order of the indices, clip them, or discard the value with jnp.where."
    )
