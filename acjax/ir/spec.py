"""The static part of an algorithm on one MDP. It is hashable, and is the key of every compilation."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from jax.tree_util import PyTreeDef
from jaxtyping import Float

from acjax.algorithms.interface import CacheFunction, RowFunction, UpdateFunction
from acjax.array_types import AnyArray

type Role = Literal["parameter", "cache", "input", "timed_input"]


class VariableSpec(NamedTuple):
    """One array that the algorithm reads, and its location in flat memory.

    Parameters and then caches lie in each chain's memory. Inputs lie in one buffer that the chains share. Timed inputs
    lie in each step's row of step sizes, after those of the tables.
    """

    path: tuple[str, ...]  # the attribute of `p`, then the keys within its pytree
    role: Role
    shape: tuple[int, ...]
    offset: int
    axes: tuple[str | int, ...] = ()
    is_bounded: bool = False
    cache: CacheFunction | None = None  # of a table: computes its cache variables from one row

    @property
    def name(self) -> str:
        return self.path[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.size)


class UpdateSpec(NamedTuple):
    """An update function and the table that it writes."""

    table_index: int
    function: UpdateFunction


class StreamSpec(NamedTuple):
    """One sequence of transitions, and the updates that each causes."""

    behaviour: RowFunction
    updates: tuple[UpdateSpec, ...]
    restart: bool


class AlgorithmSpec(NamedTuple):
    """Everything about an algorithm that compiled code depends on."""

    state_count: int
    action_count: int
    variables: tuple[VariableSpec, ...]
    input_tree: PyTreeDef
    streams: tuple[StreamSpec, ...]
    policy: RowFunction
    critic: RowFunction | None
    code_hash: str = ""  # of the user's functions; if set, they are checked wherever they run
    guarded: frozenset[Callable[..., object]] = frozenset()  # the functions whose indices are not provably in range

    def get_variables(self, *roles: Role) -> tuple[VariableSpec, ...]:
        """Return the variables that have one of `roles`."""
        return tuple(variable for variable in self.variables if variable.role in roles)

    @property
    def tables(self) -> tuple[VariableSpec, ...]:
        return self.get_variables("parameter")

    @property
    def timed_input_names(self) -> tuple[str, ...]:
        return tuple(variable.name for variable in self.get_variables("timed_input"))

    @property
    def parameter_count(self) -> int:
        return self.tables[-1].span.stop

    @property
    def is_bounded(self) -> bool:
        """Whether any table has a box."""
        return any(variable.is_bounded for variable in self.variables)

    def split_tables[T: AnyArray](self, parameters: Float[T, "*batch parameter"]) -> dict[str, T]:
        """Split the last axis of `parameters` into named tables."""
        batch_shape = parameters.shape[:-1]
        return {table.name: parameters[..., table.span].reshape(batch_shape + table.shape) for table in self.tables}  # type: ignore[misc]
