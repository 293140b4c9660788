"""The values that determine the stored fingerprint of a user's algorithm, which must never change."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acjax.algorithms.interface import Step
from acjax.code_hash import ImpureFunctionError
from acjax.ir.problem import Problem
from acjax.ir.updates import IndexedUpdate, call_update
from acjax.limit.drift import clip_to_box
from acjax.limit.transitions import enumerate_transitions, map_transitions, map_update
from acjax.limit.validation import validate_point
from acjax.precision import float64_on_host


def sample_fingerprint_values(problem: Problem) -> np.ndarray:
    """Return values that distinguish this algorithm from others. Raise ValueError if it is invalid at the start."""
    validate_point(problem, 0.0, problem.initial_values, "At the start")
    perturbed = problem.initial_values + np.random.default_rng(0).standard_normal(problem.spec.parameter_count)
    # Stored fingerprints depend on the axes of the transitions.
    problem = dataclasses.replace(problem, model=dataclasses.replace(problem.model, dense=False))
    with float64_on_host():
        first, second = (jax.device_get(_evaluate_functions(problem, y)) for y in (problem.initial_values, perturbed))
        repeated = jax.device_get(_evaluate_functions(problem, problem.initial_values))
    if not jax.tree.all(jax.tree.map(functools.partial(np.array_equal, equal_nan=True), first, repeated)):
        raise ImpureFunctionError("A callback in the algorithm")
    for table_index, table in enumerate(problem.spec.tables):
        if not np.isfinite(first[2][table_index]).all():
            raise ValueError(f"The update of table {table.name} is NaN or infinite at the start, on some transition.")
    return np.concatenate([np.ravel(part) for part in jax.tree.leaves((first, second))])


@jax.jit
def _evaluate_functions(problem: Problem, y: Array) -> tuple[list[Array], dict[int, Array], dict[int, Array]]:
    """Return the behaviours, and for each table whether its indices are in range and a checksum of its updates."""
    spec, p = problem.spec, problem.make_reader(0.0, clip_to_box(problem, y))
    behaviours = [problem.compute_rows(stream.behaviour, p) for stream in spec.streams]
    in_range, sums, transitions = {}, {}, enumerate_transitions(problem.model)
    for stream in spec.streams:
        for update in stream.updates:
            compute_update = functools.partial(call_update, spec, update, p)

            def is_in_range(step: Step, compute_update: Callable[[Step], IndexedUpdate] = compute_update) -> Array:
                result = compute_update(step)
                pairs = zip(result.index, result.variable.shape, strict=False)
                checks = [(i >= (-size if isinstance(i, int) else 0)) & (i < size) for i, size in pairs]
                return jnp.array(checks, bool).all()

            in_range[update.table_index] = map_transitions(is_in_range, transitions).all()
            indices, values = map_update(compute_update, transitions)
            weights = 1 + jnp.sin(jnp.arange(values.size)).reshape(values.shape) ** 2
            checksum = (weights * jnp.exp(jnp.arcsinh(values)) * (1 + indices)).sum()
            sums[update.table_index] = jnp.stack([checksum, stream.restart])
    return behaviours, in_range, sums
