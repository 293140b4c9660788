"""The canonical representation of an MDP: a list of outcomes for each state and action."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from acjax import checks

MAX_STATES = 10_000
MAX_OUTCOME_SLOTS = 50_000_000


class OutcomeRows(NamedTuple):
    """Outcomes as columns of equal length, in any order."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    ends: np.ndarray


class Outcomes(NamedTuple):
    """Outcomes as [state, action, outcome] arrays. Short lists are padded with outcomes of probability 0."""

    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    ends: np.ndarray

    def to_rows(self) -> OutcomeRows:
        """Return the outcomes with positive probability."""
        is_possible = self.probability > 0
        state, action, _ = np.nonzero(is_possible)
        return OutcomeRows(state, action, *(column[is_possible] for column in self))


def validate_size(state_count: int, action_count: int, outcome_count: int = 1) -> None:
    """Raise if an MDP exceeds the size limits. Call it before allocating the arrays."""
    if state_count > MAX_STATES or state_count * action_count * outcome_count > MAX_OUTCOME_SLOTS:
        raise ValueError(
            f"An MDP with {state_count:,} states, {action_count:,} actions and up to {outcome_count:,} outcomes each "
            f"is too large: the limits are {MAX_STATES:,} states and {MAX_OUTCOME_SLOTS:,} for the product of the "
            "three. Merge states or remove negligible outcomes."
        )


def pack_outcomes(rows: OutcomeRows, states: Sequence[str], actions: Sequence[str]) -> Outcomes:
    """Group `rows`, which have passed `validate_entries`, by state and action. Duplicate outcomes are summed."""
    shape = len(states), len(actions)
    if not (is_possible := rows.probability > 0).all():
        rows = OutcomeRows(*(column[is_possible] for column in rows))
    _validate_sums(rows, states, actions)
    rows = _merge_duplicates(rows)

    counts = np.bincount(rows.state * shape[1] + rows.action).reshape(*shape, 1)
    validate_size(*shape, int(counts.max()))
    offsets = np.arange(counts.max())
    # Padding repeats a pair's first outcome, so that it adds no next state or reward.
    indices = np.cumsum(counts).reshape(counts.shape) - counts + np.where(offsets < counts, offsets, 0)
    probability = checks.normalize_rows(np.where(offsets < counts, rows.probability[indices], 0.0))
    return Outcomes(rows.next_state[indices].astype(np.int32), probability, rows.reward[indices], rows.ends[indices])


def validate_entries(rows: OutcomeRows, states: Sequence[str], actions: Sequence[str]) -> None:
    """Raise unless every probability and reward is finite, and no probability is negative."""
    for name, is_valid, requirement in (
        ("probability", np.isfinite(rows.probability) & (rows.probability >= 0), "finite and at least 0"),
        ("reward", np.isfinite(rows.reward), "finite"),
    ):
        if not is_valid.all():
            i = np.argmin(is_valid)
            raise ValueError(
                f"The {name} of state {states[rows.state[i]]}, action {actions[rows.action[i]]}, next state "
                f"{states[rows.next_state[i]]} is {getattr(rows, name)[i]:g}, but it must be {requirement}."
            )


def sum_probabilities(rows: OutcomeRows, shape: tuple[int, int]) -> np.ndarray:
    """Return the total probability of each [state, action] pair."""
    pair = rows.state * shape[1] + rows.action
    return np.bincount(pair, rows.probability, shape[0] * shape[1]).reshape(shape)


def _validate_sums(rows: OutcomeRows, states: Sequence[str], actions: Sequence[str]) -> None:
    totals = sum_probabilities(rows, (len(states), len(actions)))
    invalid_pairs = np.argwhere(np.abs(totals - 1) > checks.ROW_SUM_TOLERANCE)
    if not len(invalid_pairs):
        return
    x, a = invalid_pairs[0].tolist()
    others = f" ({len(invalid_pairs)} pairs are invalid)" if len(invalid_pairs) > 1 else ""
    if totals[x, a] == 0:
        hint = (
            "Add its outcomes; a copy of another action's leaves the optimal values unchanged."
            if totals[x].any()
            else "Add its outcomes or, if episodes end in that state, list it in terminal= (--terminal)."
        )
        raise ValueError(
            f"Action {actions[a]} is missing in state {states[x]}: its probabilities sum to 0{others}. Every "
            f"action must be available in every state. {hint} Also check for a misspelt name. "
            f"The states are {checks.format_list(states)}, and the actions are {checks.format_list(actions)}."
        )
    raise ValueError(
        f"The probabilities of state {states[x]}, action {actions[a]} sum to {totals[x, a]:.10g}, but they "
        f"must sum to 1{others}. Check for an incorrect or duplicate entry; if they are counts or were rounded, "
        "divide each row by its total."
    )


def _merge_duplicates(rows: OutcomeRows) -> OutcomeRows:
    keys = [rows.reward, rows.ends, rows.next_state, rows.action, rows.state]
    order = np.lexsort(keys)
    is_distinct = np.logical_or.reduce([key[order][1:] != key[order][:-1] for key in keys])
    starts = np.flatnonzero(np.append(True, is_distinct))
    merged = OutcomeRows(*(column[order[starts]] for column in rows))
    return merged._replace(probability=np.add.reduceat(rows.probability[order], starts))
