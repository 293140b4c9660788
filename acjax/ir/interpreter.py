"""Evaluating a jaxpr one equation at a time, for the code that transforms one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

type Value = Any  # an array, or whatever represents one under the rule in use
type Atom = Var | Literal
type EquationRule = Callable[[JaxprEqn, list[Value]], Sequence[Value]]
CALL_PARAMETERS = {"jit": "jaxpr", **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr")}


def apply_primitive(eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    """Apply the primitive of `eqn` unchanged."""
    result = eqn.primitive.bind(*operands, **eqn.params)
    return list(result) if eqn.primitive.multiple_results else [result]


def read_atoms(values: Mapping[Var, Value], atoms: Sequence[Atom]) -> list[Value]:
    """Return the values of variables and literals."""
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


def interpret_jaxpr(closed: ClosedJaxpr, arguments: Sequence[Value], rule: EquationRule) -> list[Value]:
    """Evaluate a jaxpr with `rule`, inlining the functions that it calls."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))
    for eqn in jaxpr.eqns:
        operands, callee = read_atoms(values, eqn.invars), CALL_PARAMETERS.get(eqn.primitive.name)
        results = interpret_jaxpr(eqn.params[callee], operands, rule) if callee else rule(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return read_atoms(values, jaxpr.outvars)
