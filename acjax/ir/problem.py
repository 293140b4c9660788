"""One MDP, one set of algorithm values and one N, as a pytree."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PyTree

from acjax.algorithms.interface import RowFunction, VariableReader
from acjax.algorithms.schedules import Schedule
from acjax.array_types import AnyArray, Parameters
from acjax.ir.memory import make_reader
from acjax.ir.spec import AlgorithmSpec
from acjax.mdp.model import Model


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """The values that fill an `AlgorithmSpec`. Problems of one spec share their compilations, and can be stacked.

    It is not an Equinox module, since constructing one would be a sizeable part of the shortest calls.
    """

    spec: AlgorithmSpec = dataclasses.field(metadata={"static": True})
    model: Model
    initial_values: Float[np.ndarray, " parameter"]
    bounds: Float[np.ndarray, "table 2"]  # (low, high) of each box
    inputs: dict[str, PyTree]
    schedules: tuple[Schedule, ...]  # the tables' rates, then the timed inputs
    schedule_ranges: Float[np.ndarray, "schedule 2"]  # (low, high); a rate's high end applies to rate / n
    n: float = math.inf  # infinite for the limit

    def evaluate_schedules(self, t: ArrayLike) -> Float[Array, "*time schedule"]:
        """Return every schedule's value at the time or times `t`."""
        return jnp.stack([schedule(t) for schedule in self.schedules], axis=-1)

    def expand_per_table[T: AnyArray](self, values: Float[T, " table"]) -> Float[T, " parameter"]:
        """Repeat each table's value for each of its parameters."""
        sizes = [table.size for table in self.spec.tables]
        return values[np.repeat(np.arange(len(sizes)), sizes)]  # type: ignore[return-value]

    def get_parameter_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest and the highest value of each parameter."""
        return self.expand_per_table(self.bounds[:, 0]), self.expand_per_table(self.bounds[:, 1])

    def make_reader(self, t: ArrayLike, y: Parameters) -> VariableReader:
        """Return the `p` of time `t` and parameters `y`."""
        spec = self.spec
        timed_inputs = dict(zip(spec.timed_input_names, self.evaluate_schedules(t)[len(spec.tables) :], strict=True))
        caches = compute_caches(spec, self.inputs, y)
        return make_reader(spec, spec.split_tables(y) | caches | self.inputs | timed_inputs)

    def compute_rows(self, function: RowFunction, p: VariableReader) -> Float[Array, "state action"]:
        """Evaluate `function` at every state."""
        states = jnp.arange(self.spec.state_count, dtype=jnp.int32)
        return jax.vmap(lambda x: jnp.asarray(function(p, x), float))(states)


def compute_caches(spec: AlgorithmSpec, inputs: dict[str, PyTree], y: Parameters) -> dict[str, Array]:
    """Return every cache variable, computed from the parameters `y`."""
    p, values = make_reader(spec, inputs), spec.split_tables(y)
    caches: dict[str, Array] = {}
    for table in spec.tables:
        if table.cache:
            row_indices = jnp.arange(table.shape[0], dtype=jnp.int32)
            caches |= jax.vmap(functools.partial(table.cache, p))(row_indices, jnp.asarray(values[table.name]))
    return caches
