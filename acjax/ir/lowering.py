"""From an `Algorithm` and an `MDP` to a `Problem`. Every algorithm, built-in or not, takes this path."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping

import jax
import numpy as np
from jaxtyping import PyTree

from acjax import checks
from acjax.algorithms.interface import Algorithm, Table, get_q_row
from acjax.algorithms.schedules import Schedule, make_schedule
from acjax.ir.problem import Problem, compute_caches
from acjax.ir.spec import AlgorithmSpec, Role, StreamSpec, UpdateSpec, VariableSpec
from acjax.ir.user_code import attach_code_hash
from acjax.mdp.model import MDP, require_mdp
from acjax.precision import float64_on_host


def lower_algorithm(algorithm: Algorithm, mdp: MDP) -> Problem:
    """Lower `algorithm` for `mdp`, and validate its values, its shapes and any code from outside acjax."""
    require_mdp(mdp)
    if not isinstance(algorithm, Algorithm):
        raise ValueError(f"The second argument must be like acjax.OnlineActorCritic(), got {algorithm!r:.80}.")
    if is_customized := algorithm.is_customized():
        algorithm.validate_fields()
    with float64_on_host():
        values, tables = algorithm.inputs_for(mdp), algorithm.tables
        timed_inputs = {name: make_schedule(name, value) for name, value in values.items() if _is_schedule(value)}
        inputs = {name: _validate_input(name, value) for name, value in values.items() if name not in timed_inputs}
        spec = _build_spec(algorithm, mdp, inputs, timed_inputs)
        bounds = np.array([_validate_box(name, table) for name, table in tables.items()])
        initial_values = [
            np.clip(_validate_start(table, tables[table.name]), *box).ravel()
            for table, box in zip(spec.tables, bounds, strict=True)
        ]
        rates = [make_schedule(f"The rate of {name}", table.rate) for name, table in tables.items()]
        ranges = [(0.0, table.max_step) for table in tables.values()]
        ranges += [algorithm.input_ranges.get(name, (-math.inf, math.inf)) for name in timed_inputs]
        spec = _add_cache_variables(attach_code_hash(spec, inputs) if is_customized else spec)
    schedules = *rates, *timed_inputs.values()
    return Problem(spec, mdp.model, np.concatenate(initial_values), bounds, inputs, schedules, np.array(ranges, float))


def _build_spec(algorithm: Algorithm, mdp: MDP, inputs: dict[str, PyTree], timed_names: Iterable[str]) -> AlgorithmSpec:
    sizes: dict[str | int, int] = {"state": mdp.states, "action": mdp.actions}
    shapes = {
        name: tuple(sizes.get(axis) or checks.validate_integer(f"An axis of table {name}", axis) for axis in table.axes)
        for name, table in algorithm.tables.items()
    }
    allocated = _allocate_variables("parameter", {(name,): shape for name, shape in shapes.items()})
    tables = [
        variable._replace(axes=tuple(table.axes), is_bounded=table.box is not None, cache=table.cache)
        for variable, table in zip(allocated, algorithm.tables.values(), strict=True)
    ]
    leaves, input_tree = jax.tree.flatten_with_path(inputs)
    input_shapes = {(path[0].key, *map(str, path[1:])): leaf.shape for path, leaf in leaves}
    variables = (
        *tables,
        *_allocate_variables("input", input_shapes),
        *_allocate_variables("timed_input", {(name,): () for name in timed_names}, len(tables)),
    )
    table_indices = {name: i for i, name in enumerate(shapes)}
    streams = tuple(
        StreamSpec(behaviour, tuple(UpdateSpec(table_indices[name], updates[name]) for name in updates), bool(restart))
        for behaviour, updates, restart in algorithm.streams
    )
    critic = None if algorithm.critic is get_q_row and shapes.get("q") != mdp.model.shape else algorithm.critic
    return AlgorithmSpec(mdp.states, mdp.actions, variables, input_tree, streams, algorithm.policy, critic)


def _allocate_variables(
    role: Role, shapes: Mapping[tuple[str, ...], tuple[int, ...]], offset: int = 0
) -> Iterator[VariableSpec]:
    for path, shape in shapes.items():
        yield VariableSpec(path, role, shape, offset)
        offset += math.prod(shape)


@functools.lru_cache(256)
def _add_cache_variables(spec: AlgorithmSpec) -> AlgorithmSpec:
    """Trace the tables' cache functions for their shapes."""
    inputs = spec.input_tree.unflatten(jax.ShapeDtypeStruct(item.shape, float) for item in spec.get_variables("input"))
    caches = jax.eval_shape(functools.partial(compute_caches, spec), inputs, np.zeros(spec.parameter_count))
    shapes: dict[tuple[str, ...], tuple[int, ...]] = {(name,): array.shape for name, array in caches.items()}
    return spec._replace(variables=(*spec.variables, *_allocate_variables("cache", shapes, spec.parameter_count)))


def _is_schedule(value: object) -> bool:
    is_plain_function = callable(value) and jax.tree_util.all_leaves([value])
    return isinstance(value, Schedule) or is_plain_function


def _validate_input(name: str, value: PyTree) -> PyTree:
    return jax.tree.map(lambda x: checks.validate_finite_array(name, x), value, is_leaf=lambda x: isinstance(x, list))


def _validate_box(name: str, table: Table) -> tuple[float, float]:
    if table.box is None:
        return -math.inf, math.inf
    if isinstance(table.box, bool | np.bool):
        raise ValueError(f"The box of {name} must be None, L > 0 or (low, high), got {table.box}.")
    bounds = checks.validate_finite_array(f"The box of {name}", table.box)
    bounds = bounds * [-1, 1] if bounds.ndim == 0 else bounds
    if bounds.shape != (2,) or bounds[0] >= bounds[1]:
        raise ValueError(f"The box of {name} must be L > 0 or (low, high) with low < high, got {table.box}.")
    return bounds[0], bounds[1]


def _validate_start(variable: VariableSpec, table: Table) -> np.ndarray:
    name, shape = f"{variable.name}0", variable.shape
    start = checks.validate_finite_array(name, 0.0 if table.start is None else table.start)
    if start.shape not in ((), shape):
        raise ValueError(f"{name} has shape {start.shape}, but on this MDP it must be one number or {shape}.")
    return np.broadcast_to(start, shape)
