"""The definition of an algorithm: its tables, its sample streams, and the change that one transition causes.

The scan, the GPU kernel and the limit ODE all read this one definition.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree
from numpy.typing import ArrayLike

from acjax import checks
from acjax.algorithms.schedules import ScheduleLike
from acjax.array_types import IntScalar
from acjax.exact.regularizers import Regularizer
from acjax.mdp.model import MDP


class VariableReader(Protocol):
    """The `p` of an algorithm's functions: the tables before the step, the inputs, `p.states` and `p.actions`."""

    def __getattr__(self, name: str) -> Any:
        """Return a variable. An input can be any pytree, so its type is dynamic."""


class Step(NamedTuple):
    """One transition of one stream."""

    x: Int[Array, ""]
    a: Int[Array, ""]
    reward: Float[Array, ""]
    discount: Float[Array, ""]  # 0 where the episode ends
    x_next: Int[Array, ""]  # the successor in the MDP, even where the stream restarts
    a_next: Int[Array, ""]  # sampled from the stream's behaviour at x_next


type UpdateResult = tuple[IntScalar | tuple[IntScalar, ...], Array]  # (index, change)
type RowFunction = Callable[[VariableReader, Array], Float[Array, " action"]]  # of (p, x)
type UpdateFunction = Callable[[VariableReader, Step], UpdateResult]
type CacheFunction = Callable[[VariableReader, Array, Array], Mapping[str, Array]]  # of (p, x, row)


class Table(NamedTuple):
    """Parameters that move by rate(t) / N times the change that an update returns.

    Attributes:
        start: the values at step 0; a number fills the table, and None means 0.
        rate: a number, a named schedule or any function of t.
        box: L or (low, high); entries are clipped to it at the start and after each step.
        axes: the table's shape, as "state", "action" or sizes.
        cache: (p, x, row) -> named values that depend on one row alone, such as its softmax. They are read like
            tables, and recomputed only when the row changes. The update must write entire rows.
        max_step: a run with rate / N above this raises ValueError.
    """

    start: ArrayLike | None = None
    rate: ScheduleLike = 1.0
    box: float | tuple[float, float] | None = None
    axes: tuple[str | int, ...] = ("state", "action")
    cache: CacheFunction | None = None
    max_step: float = math.inf


class Stream(NamedTuple):
    """One sequence of transitions, and the tables that learn from it.

    Attributes:
        behaviour: (p, x) -> action probabilities. It must be continuous in the tables.
        updates: for each table, (p, step) -> (index, change); the index selects an entry or a row.
        restart: restart with probability 1 - discount at each step, to sample the visitation measure.
    """

    behaviour: RowFunction
    updates: Mapping[str, UpdateFunction]
    restart: bool = False


class Algorithm:
    """A stochastic approximation algorithm on a finite MDP.

    Write its functions at module level, in `jax.numpy`, for one chain, and pass every number
    through `inputs`: then one compilation serves all their values.

    Args:
        tables: the parameters, by name. The sup error sums one norm for each.
        streams: independent sample streams. Each table is updated by exactly one.
        inputs: numbers, arrays, pytrees of them, or functions of t, read as `p.name`.
        policy: (p, x) -> the policy that is learned; by default the last stream's behaviour.
        critic: (p, x) -> the estimated action values; by default `p.q[x]`, if there is a [state, action] table q.
        name: for tables, plots and stored results.
    """

    regularizer: Regularizer | None = None  # of the objective that the results report
    arguments: dict[str, PyTree] | None = None  # of a built-in algorithm's constructor, normalised
    builtin_components: list[object] | None = None  # `list_components()` when that constructor returned
    input_ranges: Mapping[str, tuple[float, float]] = {}  # within which inputs that depend on t must stay

    def __init__(
        self,
        tables: Mapping[str, Table],
        streams: Sequence[Stream],
        inputs: Mapping[str, PyTree] | None = None,
        *,
        policy: RowFunction | None = None,
        critic: RowFunction | None = None,
        name: str | None = None,
    ) -> None:
        _validate_type("tables", tables, Mapping, 'a dict such as {"q": acjax.Table()}')
        _validate_type("inputs", inputs, (Mapping, NoneType), 'a dict such as {"temperature": 0.5}')
        _validate_type("name", name, (str, NoneType), "a string")
        if isinstance(streams, Stream) or not isinstance(streams, Iterable):
            raise ValueError(f"streams must be a list of acjax.Stream, got {streams!r:.80}. Wrap it in a list.")
        self.tables, self.streams, self.inputs = dict(tables), list(streams), dict(inputs or {})
        if self.arguments is None:  # a built-in algorithm has validated its arguments
            self.validate_fields()
        self.policy = self.streams[-1].behaviour if policy is None else policy
        self.critic = get_q_row if critic is None and "q" in self.tables else critic
        self.name = name or type(self).__name__

    def validate_fields(self) -> None:
        """Raise ValueError for a table or a stream that is malformed."""
        for name, table in self.tables.items():
            _validate_table(f"tables[{name!r}]", table)
        for i, stream in enumerate(self.streams):
            _validate_type(f"streams[{i}]", stream, Stream, "an acjax.Stream")
            _validate_type(f"streams[{i}].updates", stream.updates, Mapping, 'a dict such as {"q": update}')
            if np.ndim(stream.restart) or stream.restart not in (False, True):
                raise ValueError(f"streams[{i}].restart must be True or False, got {stream.restart!r:.80}.")
        updated = [table for stream in self.streams for table in stream.updates]
        if not updated or sorted(updated) != sorted(self.tables):
            raise ValueError(
                f"Each table must be updated by exactly one stream, but the tables are {list(self.tables)} and "
                f"the streams update {updated}. Pass values that never change as inputs."
            )
        for name in (*self.tables, *self.inputs):
            is_in_use = name in ("states", "actions") or (name in self.tables and name in self.inputs)
            if is_in_use or not str(name).isidentifier():
                raise ValueError(f"{name!r} cannot be read as p.{name}: it is in use or not an identifier. Rename it.")

    def is_customized(self) -> bool:
        """Return whether it differs from the built-in algorithm that `arguments` would construct.

        It does if it is user-defined, if a subclass overrides anything but `__init__`, or if it was modified after
        construction.
        """
        if self.builtin_components is None:
            return True
        classes = type(self).__mro__
        base = next(cls for cls in classes if cls.__module__.startswith("acjax."))
        names = {name for owner in (self, *classes[: classes.index(base)]) for name in vars(owner)}
        overrides = names - {"arguments", "builtin_components", "regularizer"}
        original, current = self.builtin_components, self.list_components()
        return (
            any(hasattr(base, name) for name in overrides if not name.startswith("__"))
            or classes[classes.index(base) : classes.index(Algorithm)] != base.__mro__[:-2]  # a mixin in between
            or self.regularizer is not (self.arguments or {}).get("regularizer")
            or len(original) != len(current)
            or not all(_is_same_component(*pair) for pair in zip(original, current, strict=True))
        )

    def list_components(self) -> list[object]:
        """Return the objects that define the algorithm, as a flat list."""
        mappings = [self.tables, self.inputs, self.arguments or {}, *(stream.updates for stream in self.streams)]
        items = [component for mapping in mappings for item in mapping.items() for component in item]
        return [*items, *self.streams, self.policy, self.critic]

    def inputs_for(self, mdp: MDP) -> dict[str, PyTree]:
        """Return the inputs on `mdp`. A subclass may validate them here, or derive more."""
        return self.inputs

    def __repr__(self) -> str:
        return f"{self.name}(tables {', '.join(self.tables)})"


def get_q_row(p: VariableReader, x: Array) -> Array:
    """Return the action values of the default critic."""
    return p.q[x]


def _is_same_component(old: object, new: object) -> bool:
    # Pickling preserves the identity of everything but numbers and strings.
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new)


def _validate_type(name: str, value: object, expected_type: type | tuple[type, ...], description: str) -> None:
    if not isinstance(value, expected_type):
        raise ValueError(f"{name} must be {description}, got {value!r:.80}.")


def _validate_table(name: str, table: Table) -> None:
    _validate_type(name, table, Table, "an acjax.Table")
    _validate_type(f"{name}.axes", table.axes, (tuple, list, np.ndarray), 'a tuple such as ("state",) or ("state", 3)')
    if any(isinstance(axis, str) and axis not in ("state", "action") for axis in table.axes):
        raise ValueError(f'{name}.axes is {table.axes!r}, but each axis must be "state", "action" or a size.')
    if table.max_step != math.inf:
        checks.validate_positive(f"{name}.max_step", table.max_step)
    if table.cache is not None and not len(table.axes):
        raise ValueError(f"{name} has a cache, but its axes are (), so it has no rows. Remove the cache.")
