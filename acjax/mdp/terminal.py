"""Terminal states: entering one ends the episode, its value is 0, and by default no episode starts there."""

import os
import warnings
from collections.abc import Mapping, Set

import numpy as np

from acjax import checks
from acjax.mdp.labels import Axis, LabelledArray, Names, States, align_labels, decode_name, has_labels
from acjax.mdp.outcomes import OutcomeRows, sum_probabilities

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


class TerminalUnion(tuple[States | None, ...]):
    """The union of several `terminal` arguments, such as a file's and the caller's."""


def parse_terminal(terminal: States | TerminalUnion | None, states: Axis) -> np.ndarray:
    """Return the boolean mask of the states that `terminal` lists by number, by name or as a mask."""
    names = states.names
    mask = np.zeros(len(names), bool)
    if terminal is None:
        return mask
    if isinstance(terminal, TerminalUnion):
        return np.logical_or.reduce([parse_terminal(part, states) for part in terminal])
    if np.ma.is_masked(terminal):
        raise ValueError("terminal has masked entries, which have no value. Fill them, as in terminal.filled(False).")
    entries = list(terminal.values()) if isinstance(terminal, Mapping) else terminal
    array: np.ndarray = np.array(list(entries) if isinstance(entries, Set) else entries, object, ndmin=1)
    is_binary = array.size > 0 and all(_convert_scalar(entry) in (0, 1) for entry in array.flat)
    is_boolean = is_binary and all(isinstance(entry, bool | np.bool) for entry in array.flat)
    # A list of 0 and 1 for every state can only be a mask, since it would otherwise repeat a state.
    is_mask = array.shape == mask.shape and (is_boolean or (is_binary and len(names) > 2))
    if has_labels(terminal) and (is_mask or (is_binary and isinstance(terminal, Mapping))):
        return np.asarray(align_labels("terminal", terminal, [states], is_sparse=True), bool)
    if isinstance(terminal, Mapping) and terminal:
        raise ValueError(f"terminal is the mapping {terminal!r:.60}, whose values must be booleans. Or pass a list.")
    if is_mask:
        return array.astype(bool)
    # Where the names are numbers, such as a file's ids from 1, a number means the state of that name.
    numbers = map(int, names) if all(name.isdecimal() for name in names) else range(len(names))
    lookup = {key: index for keys in (states.inferred_names, names, numbers) for index, key in enumerate(keys)}
    if array.ndim > 1 and is_binary:
        raise ValueError(f"terminal has shape {array.shape}, but a mask must have shape {mask.shape}, by state.")
    for entry in array.flat:
        state = _convert_scalar(entry)
        if isinstance(state, bool) or state not in lookup or mask[lookup[state]]:
            raise ValueError(
                f"terminal has {state!r}, which is repeated or is not one of the states ({checks.format_list(names)}). "
                f"Pass state numbers, names, or {len(names)} booleans."
            )
        mask[lookup[state]] = True
    return mask


def _convert_scalar(entry: object) -> object:
    value = entry.item() if hasattr(entry, "item") and getattr(entry, "shape", None) == () else entry
    return value if isinstance(value, int | float) else decode_name(value)


def infer_terminal(rows: OutcomeRows, state_count: int) -> np.ndarray:
    """Return the mask of states that only ending outcomes enter, and that have no outcome but a zero-reward loop."""
    mask = np.zeros(state_count, bool)
    is_loop, is_possible = rows.state == rows.next_state, rows.probability > 0
    if rows.ends.any() or not is_possible.all():
        mask[rows.next_state[~is_loop & rows.ends]] = True
        mask[np.setdiff1d(rows.next_state[~is_possible], rows.state)] = True
        mask[rows.next_state[is_possible & ~rows.ends]] = False
        mask[rows.state[is_possible & (~is_loop | (rows.reward != 0))]] = False
    return mask


def close_terminal_states(rows: OutcomeRows, states: Names, action_count: int, terminal: np.ndarray) -> OutcomeRows:
    """Make each outcome that enters or leaves a `terminal` state end the episode; leaving one has reward 0.

    A terminal state keeps its next states and probabilities, since the longest list of outcomes sets the width of
    the sampling tables, and so the paths of the chains. A missing action becomes a loop.
    """
    if not terminal.any():
        return rows
    if terminal.all():
        raise ValueError("Every state is terminal, so no episode can start. List fewer in terminal=.")
    is_leaving = terminal[rows.state]
    is_dropped = is_leaving & (rows.reward != 0) & (rows.probability > 0)
    if is_dropped.any():
        first = is_dropped.argmax()
        names = checks.format_list([states[x] for x in np.unique(rows.state[is_dropped])])
        warnings.warn(
            f"The rewards of terminal states {names} are never paid ({rows.reward[first]:g} in state "
            f"{states[rows.state[first]]}): the episode ends on entry, so their value is 0. To keep such a reward, "
            "add it to the rewards of the transitions into that state; otherwise set it to 0.",
            skip_file_prefixes=(_PACKAGE_DIRECTORY,),
        )
    ends = rows.ends | is_leaving | terminal[rows.next_state]
    rows = rows._replace(reward=np.where(is_leaving, 0.0, rows.reward), ends=ends)
    state, action = np.nonzero((sum_probabilities(rows, (len(states), action_count)) == 0) & terminal[:, None])
    loops = OutcomeRows(state, action, state, np.ones(len(state)), np.zeros(len(state)), np.ones(len(state), bool))
    return OutcomeRows(*(np.concatenate(parts) for parts in zip(rows, loops, strict=True)))


def make_initial(initial: LabelledArray | None, states: Axis, terminal: np.ndarray) -> np.ndarray:
    """Return the validated initial distribution; by default, uniform over the states that are not `terminal`."""
    if initial is None:
        return ~terminal / (~terminal).sum()
    aligned = align_labels("initial", initial, [states], is_sparse=True)
    if np.shape(aligned) != terminal.shape:
        raise ValueError(f"initial has shape {np.shape(aligned)}, but it needs {len(terminal)} probabilities.")
    distribution = checks.validate_distributions("initial", aligned)
    if not distribution[~terminal].any():
        raise ValueError(
            f"initial starts only in terminal states ({checks.format_list(np.array(states.names)[distribution > 0])}), "
            "so every episode is empty. Pass another initial=, or list fewer states in terminal=."
        )
    return distribution
