"""State and action names, and the alignment of labelled arrays (pandas, xarray, dict) with them."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from acjax import checks
from acjax.mdp.field_names import match_column

type LabelledArray = ArrayLike | Mapping[str | int, float]
type Names = Sequence[str]
type States = Sequence[int | str] | np.ndarray
type AxisLabels = tuple[str | None, list[str]]  # the field that the axis title matches, and the labels
_UNSTORABLE_CHARACTER = re.compile(r"[\x00\ud800-\udfff]")  # NUL or a surrogate


def decode_name(name: object) -> str:
    """Return `name` as text. Byte strings, as npz and HDF5 files hold them, are UTF-8."""
    return name.decode(errors="surrogateescape") if isinstance(name, bytes) else str(name)


def make_default_names(count: int) -> tuple[str, ...]:
    """Return the indices as names."""
    return tuple(map(str, range(count)))


def validate_names(kind: str, names: Iterable[object] | None, count: int | None = None) -> tuple[str, ...]:
    """Return distinct names that a result file can store: `count` of them, if it is set. None means the indices."""
    if names is None:
        return make_default_names(count or 0)
    if isinstance(names, set | frozenset | Mapping) or not isinstance(names, Iterable):
        raise ValueError(f"{kind}_names must be a list in the order of the {kind}s, got {names!r:.60}.")
    labels = tuple(name if type(name) is str else decode_name(name) for name in names)
    count = len(labels) if count is None else count
    if len(labels) != count or len(set(labels)) != count:
        raise ValueError(f"{kind}_names must be {count} different names, got {checks.format_list(labels)}.")
    if _UNSTORABLE_CHARACTER.search("".join(labels)):
        raise ValueError(
            f"{kind}_names has {next(filter(_UNSTORABLE_CHARACTER.search, labels))!r}, but a result file can store "
            f"only UTF-8 text without NUL characters. Rename that {kind}."
        )
    return labels


@dataclasses.dataclass
class Axis:
    """The states or the actions, as the target of an alignment."""

    kind: str
    names: tuple[str, ...]
    # Where the MDP has no names, the first labelled array of transitions or rewards defines the order.
    inferred_names: Names = ()

    def has_default_names(self) -> bool:
        """Return whether the names are the indices."""
        return self.names == make_default_names(len(self.names))

    def find_indices(self, labels: Names) -> list[int] | None:
        """Return the index of each label, or None if one is unknown. Numbers mean names if the names are numbers."""
        default_names = make_default_names(len(self.names))
        is_numbered = all(name.isdecimal() for name in self.names)
        allows_indices = not is_numbered or tuple(labels) == default_names
        for names in (self.names, self.inferred_names, default_names if allows_indices else ()):
            indices = {name: index for index, name in enumerate(names)}
            if indices.keys() >= set(labels):
                return [indices[label] for label in labels]
        return None


def get_labels(values: object) -> list[AxisLabels]:
    """Return the labels of each axis, or [] for a plain array. Duck typing avoids importing pandas and xarray."""
    if isinstance(values, Mapping):
        return [(None, list(map(_format_label, values)))]
    if hasattr(values, "get_index") and hasattr(values, "dims"):
        indexes = [(dimension, values.get_index(dimension)) for dimension in values.dims]
    else:
        indexes = [(index.name, index) for index in getattr(values, "axes", ())]
    return [(match_column(str(title)), list(map(_format_label, index))) for title, index in indexes]


def _format_label(label: object) -> str:
    return str(int(label)) if isinstance(label, float) and label.is_integer() else decode_name(label)


def has_labels(values: object) -> bool:
    """Return whether `values`, or the first of a list of arrays, has labelled axes."""
    if isinstance(values, list | tuple):
        return bool(values) and has_labels(values[0])
    return isinstance(values, Mapping) or hasattr(values, "axes") or hasattr(values, "get_index")


def align_labels(argument: str, values: LabelledArray, axes: Sequence[Axis], *, is_sparse: bool = False) -> ArrayLike:
    """Return `values` in the order of the names of `axes`. A plain array is returned unchanged.

    Args:
        is_sparse: whether omitted labels mean 0. Such an array cannot define the order of unnamed states.
    """
    if isinstance(values, list | tuple) and has_labels(values):
        return [np.asarray(align_labels(argument, item, axes[1:])) for item in values]
    labelled = get_labels(values)
    if not labelled and not isinstance(values, Mapping):
        return values
    array = np.asarray(list(values.values()) if isinstance(values, Mapping) else values)
    if not array.ndim == len(labelled) == len(axes):
        raise ValueError(f"{argument} has {len(labelled)} labelled axes and shape {array.shape}; expected {len(axes)}.")
    if [axis.kind for axis in axes] == ["state", "action"] and _is_transposed(labelled, *axes):
        array, labelled = array.T, labelled[::-1]
    indices = [_match_axis(argument, *pair, is_sparse) for pair in zip(labelled, axes, strict=True)]
    aligned = np.zeros([len(axis.names) for axis in axes], array.dtype)
    aligned[np.ix_(*indices)] = array
    return aligned


def _is_transposed(labelled: Sequence[AxisLabels], states: Axis, actions: Axis) -> bool:
    def count_matches(*axes: Axis) -> int:
        return sum(
            (field == axis.kind)
            + (len(labels) == len(axis.names))
            + (set(labels) == set(axis.names) and not axis.has_default_names())
            for (field, labels), axis in zip(labelled, axes, strict=True)
        )

    return count_matches(actions, states) > count_matches(states, actions)


def _match_axis(argument: str, labelled: AxisLabels, axis: Axis, is_sparse: bool) -> list[int]:
    field, labels = labelled
    if field in ("state", "next_state", "action") and not field.endswith(axis.kind):
        raise ValueError(f"{argument} has an axis titled {field} where {axis.kind}s are expected. Reorder its axes.")
    indices, is_complete = axis.find_indices(labels), len(labels) == len(axis.names)
    if indices is None and is_complete and axis.has_default_names() and not axis.inferred_names:
        is_numbered = all(label.isdecimal() for label in labels)
        if labels == sorted(labels, key=int) if is_numbered else not is_sparse:
            axis.inferred_names, indices = labels, list(range(len(labels)))
    if indices is None or len(set(labels)) < len(labels) or not (is_complete or is_sparse):
        raise ValueError(
            f"{argument} is labelled {checks.format_list(labels)}, but the {axis.kind}s are "
            f"{checks.format_list(axis.inferred_names or axis.names)}. Use each name once, set {axis.kind}_names=, or "
            "pass a plain array to read it by position."
        )
    return indices
