"""Loops that XLA compiles to a single CPU function.

XLA normally dispatches each small operation of a loop separately, at tens of nanoseconds each. A call marked
`xla_cpu_small_call` becomes one function instead, but only if no part of it could use two threads, which holds when
each computation in it has at most eight operations. So a loop's body is split into fusion groups and rebuilt as a
tree of small calls, which LLVM inlines again. The marks are hints: they change the speed and never the result.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr

from acjax.array_types import IntScalar
from acjax.ir.interpreter import Atom, apply_primitive, interpret_jaxpr, read_atoms

_CALLS_PER_LEVEL, _MAX_RECOMPUTED_EQUATIONS = 6, 80
_EXPENSIVE_PRIMITIVES = ("div", "exp", "log", "log1p", "pow", "round", "tanh")
_UNFUSED_PREFIXES = ("while", "scan", "cond", "dot_general", "cum", "dynamic_update_slice")
_GROUP_END_PREFIXES = (*_UNFUSED_PREFIXES, "reduce_", "arg", "sqrt")


def call_fused[T](function: Callable[..., T], *arguments: object) -> T:
    """Call `function`, compiled to one CPU function."""
    return _call_in_groups(function, *arguments, is_outermost=True)


def run_fused_loop[T](count: IntScalar, body: Callable[[Array, T], T], carry: T) -> T:
    """Run a `Loop` inside `call_fused`."""
    # The counter is incremented last, so that XLA can update it in place.
    iterate = functools.partial(_call_in_groups, lambda carry, i: (body(i, carry), i + 1))
    start = carry, jnp.int32(0)
    return lax.while_loop(lambda state: state[1] < count, lambda state: _call_outlined(iterate, *state), start)[0]


def _call_outlined[T](function: Callable[..., T], *arguments: object, **metadata: str) -> T:
    return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false", **metadata)


def _call_in_groups[T](function: Callable[..., T], *arguments: object, is_outermost: bool = False) -> T:
    nested, result_shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    leaves = jax.tree.leaves(arguments)
    flat = jax.make_jaxpr(lambda *leaves: interpret_jaxpr(nested, leaves, apply_primitive))(*leaves)
    jaxpr, _ = dce_jaxpr(flat.jaxpr, [True] * len(flat.jaxpr.outvars), instantiate=True)
    values = dict(zip([*flat.jaxpr.constvars, *flat.jaxpr.invars], [*flat.consts, *leaves], strict=True))
    if is_outermost:
        _emit_call(_split_into_groups(jaxpr), values, set(_list_variables(jaxpr.outvars)), xla_cpu_small_call="true")
    else:
        _emit_call_tree(_split_into_groups(jaxpr), values, _list_variables(jaxpr.outvars))
    return jax.tree.unflatten(jax.tree.structure(result_shapes), read_atoms(values, jaxpr.outvars))


def _list_variables(atoms: Iterable[Atom]) -> list[Var]:
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal)))


class _FusionGroup(NamedTuple):
    """Equations that XLA will fuse into about one operation. Only the last one's results are stored."""

    eqns: list[JaxprEqn]
    depends_on_write: bool

    def list_inputs(self) -> list[Var]:
        defined = {atom for eqn in self.eqns for atom in eqn.outvars}
        used = _list_variables(atom for eqn in self.eqns for atom in eqn.invars)
        return [atom for atom in used if atom not in defined]


def _split_into_groups(jaxpr: Jaxpr) -> list[_FusionGroup]:
    """Split a jaxpr into fusion groups. Cheap shared values are recomputed, not stored: LLVM merges them again."""
    eqns, names = jaxpr.eqns, [eqn.primitive.name for eqn in jaxpr.eqns]
    producers = {atom: i for i, eqn in enumerate(eqns) for atom in eqn.outvars}
    parents = [[producers[atom] for atom in _list_variables(eqn.invars) if atom in producers] for eqn in eqns]
    stored = {producers[atom] for atom in _list_variables(jaxpr.outvars) if atom in producers}
    ancestors: list[set[int]] = []
    write_depths: list[int] = []
    for i, name in enumerate(names):
        if name.startswith(_GROUP_END_PREFIXES):
            stored.add(i)
        if name.startswith(_UNFUSED_PREFIXES):
            stored.update(parents[i])
        ancestors.append({i}.union(*(ancestors[j] for j in parents[i] if j not in stored)))
        write_depths.append(max((write_depths[j] for j in parents[i]), default=0) + (name == "dynamic_update_slice"))

    consumers: list[set[int]] = [set() for _ in eqns]
    for i in reversed(range(len(eqns))):
        is_long = len(ancestors[i]) > _MAX_RECOMPUTED_EQUATIONS
        is_expensive = is_long or any(names[j] in _EXPENSIVE_PRIMITIVES for j in ancestors[i])
        if i in stored or (is_expensive and len(consumers[i]) > 1):
            stored.add(i)
            consumers[i] = {i}
        for j in parents[i]:
            consumers[j] |= consumers[i]
    # Writes follow every read of the old memory; otherwise XLA would copy it.
    order = sorted(stored, key=lambda i: (write_depths[i], i))
    return [_FusionGroup([eqn for j, eqn in enumerate(eqns) if i in consumers[j]], write_depths[i] > 0) for i in order]


def _emit_call_tree(groups: list[_FusionGroup], values: dict[Var, Array], outputs: list[Var]) -> None:
    """Add `outputs` to `values`, through a few calls at each level."""
    read_count = sum(not group.depends_on_write for group in groups)
    even_starts = range(0, len(groups), max(1, -(-len(groups) // _CALLS_PER_LEVEL)))
    starts = [0, read_count] if 0 < read_count < len(groups) else even_starts
    for start, end in itertools.pairwise([*starts, len(groups)]):
        _emit_call(groups[start:end], values, set(outputs).union(*(group.list_inputs() for group in groups[end:])))


def _emit_call(groups: list[_FusionGroup], values: dict[Var, Array], required: set[Var], **metadata: str) -> None:
    inputs = _list_variables(atom for group in groups for atom in group.list_inputs() if atom in values)
    outputs = [atom for group in groups for atom in group.eqns[-1].outvars if atom in required]

    def evaluate_groups(*operands: Array) -> list[Array]:
        local_values = dict(zip(inputs, operands, strict=True))
        if len(groups) > 1:
            _emit_call_tree(groups, local_values, outputs)
        else:
            for eqn in groups[0].eqns:
                results = apply_primitive(eqn, read_atoms(local_values, eqn.invars))
                local_values.update(zip(eqn.outvars, results, strict=True))
        return read_atoms(local_values, outputs)

    values.update(zip(outputs, _call_outlined(evaluate_groups, *read_atoms(values, inputs), **metadata), strict=True))
