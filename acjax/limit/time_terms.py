"""The subexpressions of the drift that depend on t alone, such as a comparison on a timed input in an update."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn

from acjax.algorithms.schedules import PowerLaw
from acjax.ir.interpreter import apply_primitive, interpret_jaxpr
from acjax.ir.problem import Problem
from acjax.limit.drift import compute_drift

_MAX_TERM_SIZE = 256  # a larger array is a broadcast over transitions


def trace_time_terms(problem: Problem) -> ClosedJaxpr:
    """Return the jaxpr of t -> [term], without the rates. Call it with 64-bit mode on."""
    table_count = len(problem.spec.tables)
    constant_rates = (PowerLaw(1.0, 0.0),) * table_count
    problem = dataclasses.replace(problem, schedules=constant_rates + problem.schedules[table_count:])
    jaxpr = jax.make_jaxpr(lambda t, y, model: compute_drift(dataclasses.replace(problem, model=model), t, y))(
        np.float64(0), problem.initial_values, problem.model
    )

    def compute_terms(t: Array) -> Array:
        terms: dict[int, Array] = {}

        def evaluate_equation(eqn: JaxprEqn, operands: list[Array | None]) -> list[Array | None]:
            # None stands for a value that depends on the parameters or on the model.
            is_small = all(cast(ShapedArray, variable.aval).size <= _MAX_TERM_SIZE for variable in eqn.outvars)
            if is_small and all(x is not None for x in operands):
                with jax.ensure_compile_time_eval():  # so that only what depends on t is a tracer
                    return apply_primitive(eqn, operands)
            terms.update({id(x): x for x in operands if isinstance(x, jax.core.Tracer)})
            return [None] * len(eqn.outvars)

        interpret_jaxpr(jaxpr, [t] + [None] * (len(jaxpr.in_avals) - 1), evaluate_equation)
        numeric = [x for x in terms.values() if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)]
        return jnp.concatenate([x.astype(float).ravel() for x in (t, *numeric)])

    return jax.make_jaxpr(compute_terms)(np.float64(0))
