"""The MDP that users build, and the arrays that jitted code reads."""

import dataclasses
import functools
import io
from collections.abc import Mapping
from typing import Self, cast

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from acjax import checks
from acjax.files import PathLike, write_atomically
from acjax.mdp.dense import STANDARD_AXES, convert_dense
from acjax.mdp.labels import Axis, LabelledArray, Names, States, validate_names
from acjax.mdp.memory_table import convert_outcomes
from acjax.mdp.outcome_table import OutcomeTable
from acjax.mdp.outcomes import OutcomeRows, pack_outcomes, validate_entries, validate_size
from acjax.mdp.structure import Structure, classify_states
from acjax.mdp.terminal import TerminalUnion, close_terminal_states, infer_terminal, make_initial, parse_terminal

SAVED_FORMAT = 1
DEFAULT_DISCOUNT = 0.9
type _Initial = LabelledArray | None
type _Terminal = States | TerminalUnion | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """An MDP as a pytree. The leaves are JAX arrays under a transformation, and NumPy arrays in `MDP.model`.

    It is not an Equinox module, since JAX flattens a registered dataclass faster, and does so on every jitted call.
    """

    next_state: Int[Array, "state action outcome"]
    probability: Float[Array, "state action outcome"]
    reward: Float[Array, "state action outcome"]
    ends: Bool[Array, "state action outcome"]
    initial: Float[Array, " state"]
    discount: Float[Array, ""]
    recurrent: Bool[Array, " state"]  # the closed class of a policy with full support; empty if there are several
    dense: bool = dataclasses.field(metadata={"static": True})  # whether each outcome's index is its next state

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of states and actions."""
        return self.probability.shape[0], self.probability.shape[1]


@jax.tree_util.register_pytree_node_class
class MDP:
    """A finite discounted Markov decision process. It is validated on construction and immutable.

    Args:
        transitions: probabilities, [state, action, next] unless `axes` specifies another order.
        rewards: by state, by [state, action], or by transition with the axes of `transitions`.
            A reward that depends on the next state is sampled with it.
        discount: in [0, 1).
        initial: [state]; the initial state distribution. Uniform over non-terminal states by default.
        terminal: numbers, names or a boolean mask of the states whose entry ends the episode. Their value is 0.
        axes: the order of the axes, such as "action,state,next".
        state_names, action_names: labels for tables, plots and stored results.

    Labelled arrays (pandas, xarray, dict) are matched to the names by label.

    Example:
        >>> MDP([[[0.5, 0.5]], [[1.0, 0.0]]], rewards=[1.0, 0.0], discount=0.9)
        MDP(2 states, 1 action, discount 0.9)
    """

    def __init__(
        self,
        transitions: ArrayLike,
        rewards: LabelledArray,
        discount: float = DEFAULT_DISCOUNT,
        initial: LabelledArray | None = None,
        terminal: States | None = None,
        *,
        axes: str = STANDARD_AXES,
        state_names: Names | None = None,
        action_names: Names | None = None,
    ) -> None:
        rows, states, actions = convert_dense(transitions, rewards, axes, state_names, action_names)
        self._initialize(rows, states, actions.names, discount, initial, terminal)

    @classmethod
    def from_outcomes(
        cls,
        outcomes: ArrayLike | Mapping[str, ArrayLike] | OutcomeRows | OutcomeTable,
        discount: float | None = None,
        initial: LabelledArray | None = None,
        terminal: States | None = None,
        *,
        state_names: Names | None = None,
        action_names: Names | None = None,
    ) -> Self:
        """Build an MDP from rows of (state, action, next state, probability, reward, ends).

        States and actions are indices from 0. The last column is optional. A DataFrame, a structured array, a
        dict of columns or a list of dicts is read by column name, like a CSV file. `discount` defaults to the
        table's discount column, or to 0.9.
        """
        rows = outcomes if isinstance(outcomes, OutcomeRows | OutcomeTable) else convert_outcomes(outcomes)
        if isinstance(rows, OutcomeTable):
            overridden = [name for name, value in (("discount", discount), ("initial", initial)) if value is not None]
            rows, state_names, action_names, table_discount = rows.parse(overridden, state_names, action_names)
            discount = table_discount if discount is None else discount
        max_state = int(max(rows.state.max(), rows.next_state.max()))
        state_count = max(max_state + 1, 0 if state_names is None else len(state_names))
        action_count = max(int(rows.action.max()) + 1, 0 if action_names is None else len(action_names))
        validate_size(state_count, action_count)
        state_axis = Axis("state", validate_names("state", state_names, state_count))
        actions = validate_names("action", action_names, action_count)
        implicit = infer_terminal(rows, state_count)
        if initial is not None:
            implicit[rows.state] = False  # being terminal would affect only their default initial probability
        mdp = object.__new__(cls)
        discount = DEFAULT_DISCOUNT if discount is None else discount
        mdp._initialize(rows, state_axis, actions, discount, initial, TerminalUnion((implicit, terminal)))
        return mdp

    def _initialize(
        self,
        rows: OutcomeRows,
        state_axis: Axis,
        actions: Names,
        discount: float,
        initial: _Initial,
        terminal: _Terminal,
    ) -> None:
        if not 0 <= (discount := checks.validate_number("discount", discount)) < 1:
            raise ValueError(f"discount must be at least 0 and below 1, got {discount}. For long episodes try 0.99.")
        self.state_names, self.action_names = states, actions = state_axis.names, tuple(actions)
        validate_entries(rows, states, actions)
        is_terminal = parse_terminal(terminal, state_axis)
        self.outcomes = pack_outcomes(close_terminal_states(rows, states, len(actions), is_terminal), states, actions)
        distribution = make_initial(initial, state_axis, is_terminal)
        self._has_explicit_initial = initial is not None
        self.structure: Structure = classify_states(self.outcomes.to_rows(), distribution)
        recurrent = np.zeros(len(states), bool)
        recurrent[self.structure.closed_classes[0]] = len(self.structure.closed_classes) == 1
        for array in (*self.outcomes, distribution, recurrent):
            array.flags.writeable = False
        next_state = self.outcomes.next_state
        dense = next_state.shape[2] == len(states) and bool((next_state == np.arange(len(states))).all())
        self.model = Model(*self.outcomes, distribution, np.float64(discount) + 0.0, recurrent, dense)  # type: ignore[arg-type]

    @property
    def states(self) -> int:
        """The number of states."""
        return self.model.shape[0]

    @property
    def actions(self) -> int:
        """The number of actions."""
        return self.model.shape[1]

    @property
    def discount(self) -> float:
        """The discount factor."""
        return cast(float, self.model.discount)

    @property
    def initial(self) -> np.ndarray:
        """[state]: the initial state distribution."""
        return cast(np.ndarray, self.model.initial)

    @property
    def rewards(self) -> np.ndarray:
        """[state, action]: the mean reward."""
        return cast(np.ndarray, (self.model.probability * self.model.reward).sum(-1))

    @property
    def transitions(self) -> np.ndarray:
        """[state, action, next]: the probabilities as a dense array, ending outcomes included."""
        dense, rows = np.zeros((self.states, self.actions, self.states)), self.outcomes.to_rows()
        np.add.at(dense, rows[:3], rows.probability)
        return dense

    @functools.cached_property
    def episodic(self) -> bool:
        """Whether any outcome ends the episode."""
        return bool(self.outcomes.ends.any())

    def replace(
        self, *, discount: float | None = None, initial: LabelledArray | None = None, terminal: States | None = None
    ) -> Self:
        """Return a copy with another discount or initial distribution, or with more terminal states.

        As in the constructor, a default initial distribution excludes the new terminal states, and an explicit one
        is kept.
        """
        rows, has_explicit_initial = self.outcomes.to_rows(), self._has_explicit_initial or initial is not None
        if terminal is not None and not has_explicit_initial:
            support = self.initial > 0
            # The default is uniform over all states but those whose entry ends the episode.
            if np.ptp(self.initial[support]) == 0 and support[rows.next_state[~rows.ends]].all():
                support &= ~parse_terminal(terminal, Axis("state", self.state_names))
                initial = support / support.sum() if support.any() else None
        discount = self.discount if discount is None else discount
        initial = self.initial if initial is None else initial
        names = {"state_names": self.state_names, "action_names": self.action_names}
        mdp = self.from_outcomes(rows, discount, initial, terminal, **names)
        mdp._has_explicit_initial = has_explicit_initial
        return mdp

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that define this MDP, as `from_arrays` takes them."""
        keys = ("initial", "discount", "state_names", "action_names")
        return self.outcomes.to_rows()._asdict() | {key: np.asarray(getattr(self, key)) for key in keys}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Build an MDP from the output of `to_arrays`."""
        rows = np.column_stack([arrays[key] for key in OutcomeRows._fields])
        names = {key: np.asarray(arrays[key]).tolist() for key in ("state_names", "action_names")}
        mdp = cls.from_outcomes(rows, float(arrays["discount"]), arrays["initial"], **names)
        mdp._has_explicit_initial = False  # not stored, so `replace` infers it from the values
        return mdp

    def save(self, path: PathLike) -> None:
        """Write an npz file that `load_mdp` reads as an equal MDP."""
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, acjax_mdp_format=SAVED_FORMAT, **self.to_arrays())
        write_atomically(path, buffer.getbuffer())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MDP):
            return NotImplemented
        other_arrays = other.to_arrays()
        return all(np.array_equal(array, other_arrays[name]) for name, array in self.to_arrays().items())

    def __hash__(self) -> int:
        return hash(self.model.probability.shape)

    def __repr__(self) -> str:
        sizes = (f"{n} {noun}{'s' * (n != 1)}" for n, noun in ((self.states, "state"), (self.actions, "action")))
        return f"MDP({', '.join(sizes)}, discount {self.discount})"

    def tree_flatten(self) -> tuple[tuple[Model], None]:
        """Return `model` as the only child: no other attribute exists under a JAX transformation."""
        return (self.model,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Model]) -> Self:
        """Rebuild without validation, which cannot run on tracers."""
        mdp = object.__new__(cls)
        (mdp.model,) = children
        return mdp


def require_mdp(mdp: object) -> MDP:
    """Return `mdp`, or raise if it is not an `MDP`."""
    if not isinstance(mdp, MDP):
        raise ValueError(f"The first argument must be an acjax.MDP, got {mdp!r:.60}. See acjax.load_mdp.")
    return mdp
