"""Dense transition and reward arrays, in any axis order, as rows of outcomes."""

import itertools
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from acjax import checks
from acjax.mdp.labels import Axis, LabelledArray, Names, align_labels, get_labels, has_labels, validate_names
from acjax.mdp.outcomes import OutcomeRows, validate_size

STANDARD_AXES = "state,action,next"
AXIS_ORDERS = [",".join(order) for order in itertools.permutations(STANDARD_AXES.split(","))]


def _transpose_to_standard(array: np.ndarray, axes: str) -> np.ndarray:
    return array.transpose([axes.split(",").index(name) for name in STANDARD_AXES.split(",")])


def _is_stochastic(transitions: np.ndarray) -> bool:
    is_square = transitions.shape[0] == transitions.shape[2]
    return is_square and bool((np.abs(transitions.sum(-1) - 1) <= checks.ROW_SUM_TOLERANCE).all())


def find_valid_axes(transitions: np.ndarray) -> list[str]:
    """Return the axis orders under which `transitions` has a valid shape and rows that sum to 1."""
    return [axes for axes in AXIS_ORDERS if _is_stochastic(_transpose_to_standard(transitions, axes))]


def convert_dense(
    transitions: ArrayLike, rewards: LabelledArray, axes: str, state_names: Names | None, action_names: Names | None
) -> tuple[OutcomeRows, Axis, Axis]:
    """Return the outcomes, the states and the actions."""
    axes = checks.validate_choice("axes", str(axes).replace(" ", "").replace("next_state", "next"), AXIS_ORDERS)
    if isinstance(transitions, np.ndarray) and transitions.ndim == 3:
        validate_size(*_transpose_to_standard(transitions, axes).shape[:2])  # before the copy
    array = checks.validate_finite_array("transitions", transitions)
    if array.ndim != 3 or not array.size:
        raise ValueError(f"transitions must have three non-empty axes [{axes}], got shape {array.shape}.")
    state_count, action_count, next_count = _transpose_to_standard(array, axes).shape
    if state_count != next_count:
        options = _format_valid_axes(array)
        raise ValueError(
            f"transitions has shape {array.shape}, but under [{axes}] the state and next axes must be equally "
            "long. " + (f"Pass {options}." if options else 'Specify the order, as in axes="action,state,next".')
        )
    states = Axis("state", validate_names("state", state_names, state_count))
    actions = Axis("action", validate_names("action", action_names, action_count))
    if has_labels(transitions):
        array = _align_dense("transitions", transitions, axes, states, actions)
    if has_labels(rewards):
        rewards = _align_dense("rewards", rewards, axes, states, actions)
    probability = _transpose_to_standard(array, axes)
    if not _is_stochastic(probability) and (options := _format_valid_axes(array)):
        raise ValueError(f"Read as [{axes}], the rows of transitions do not sum to 1. They do with {options}.")
    validate_size(state_count, action_count, np.count_nonzero(probability, axis=-1).max())

    x, a, x_next = index = np.nonzero(probability)
    reward = np.broadcast_to(_expand_rewards(rewards, array.shape, axes), probability.shape)
    return OutcomeRows(x, a, x_next, probability[index], reward[index], np.zeros(len(x), bool)), states, actions


def _format_valid_axes(transitions: np.ndarray) -> str:
    return " or ".join(f'axes="{axes}"' for axes in find_valid_axes(transitions))


def _align_dense(argument: str, values: LabelledArray, axes: str, states: Axis, actions: Axis) -> np.ndarray:
    axis_count = 1 if isinstance(values, Mapping) else np.ndim(values)
    order = axes.split(",") if axis_count == 3 else ["state", "action"][:axis_count]
    fields = [field for field, _ in get_labels(values[0] if isinstance(values, list | tuple) else values)]
    if "next_state" in fields and order[fields.index("next_state") - len(fields)] != "next":
        raise ValueError(
            f"{argument} has axes titled {checks.format_list(fields)}, but it is read as [{','.join(order)}]. "
            "Reorder its axes, or pass axes=."
        )
    aligned = align_labels(argument, values, [actions if name == "action" else states for name in order])
    return checks.validate_finite_array(argument, aligned)


def _expand_rewards(rewards: LabelledArray, shape: tuple[int, ...], axes: str) -> np.ndarray:
    """Return `rewards` in a shape that broadcasts to [state, action, next]. `shape` is that of the transitions."""
    reward = checks.validate_finite_array("rewards", rewards)
    state_count, action_count = (shape[axes.split(",").index(name)] for name in ("state", "action"))
    if reward.shape == shape:
        return _transpose_to_standard(reward, axes)
    if reward.shape in ((state_count,), (state_count, action_count)):
        return reward.reshape(state_count, -1, 1)
    if reward.shape == (action_count, state_count) and axes.index("action") < axes.index("state"):
        return reward.T[..., None]
    raise ValueError(
        f"rewards has shape {reward.shape}, but it must be ({state_count},) by state, ({state_count}, {action_count}) "
        f"by state and action, or {shape} by transition, with the axes of transitions."
    )
