"""The `outcomes` argument of `MDP.from_outcomes`: rows by position, or a table with named columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from acjax import checks
from acjax.mdp.field_names import match_column
from acjax.mdp.labels import decode_name
from acjax.mdp.outcome_table import EXPECTED_HEADER, REQUIRED_COLUMNS, OutcomeTable
from acjax.mdp.outcomes import OutcomeRows

_MISSING_VALUES = {"None", "nan", "<NA>", "NaT"}


def convert_outcomes(outcomes: ArrayLike | Mapping[str, ArrayLike]) -> OutcomeRows | OutcomeTable:
    """Read `outcomes` by column name if it has names, and otherwise by position."""
    named_columns = _get_named_columns(outcomes)
    if named_columns is None:
        return _read_by_position(outcomes)
    header = [decode_name(heading) for heading, _ in named_columns]
    if missing := [field for field in REQUIRED_COLUMNS if field not in map(match_column, header)]:
        raise ValueError(
            f"outcomes has the columns {checks.format_list(header)}, and lacks {', '.join(missing)}. {EXPECTED_HEADER} "
            "A plain array is read by position."
        )
    indexes = [column.index for _, column in named_columns if hasattr(column, "iloc") and hasattr(column, "index")]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise ValueError("The columns of outcomes have different indexes. Align them in one DataFrame.")
    if masked := [name for name, column in named_columns if match_column(str(name)) and np.ma.is_masked(column)]:
        raise ValueError(f"outcomes has masked entries in {checks.format_list(masked)}. Fill them.")
    columns = [_format_cells(column) for _, column in named_columns]
    lengths = {len(cells) for cells in columns if isinstance(cells, list)} or {1}
    if len(lengths) > 1 or not (row_count := lengths.pop()):
        raise ValueError(f"The columns of outcomes ({checks.format_list(header)}) must be non-empty and equally long.")
    cells_by_column = [cells if isinstance(cells, list) else [cells] * row_count for cells in columns]
    return OutcomeTable(header, cells_by_column, "outcomes, row", range(row_count))


def _get_named_columns(outcomes: Any) -> list[tuple[object, object]] | None:
    """Return (heading, column) pairs, or None if there are no headings. Duck typing avoids importing pandas."""
    if isinstance(outcomes, Mapping):
        return list(outcomes.items())
    if hasattr(outcomes, "columns"):
        if list(outcomes.columns) == list(range(len(outcomes.columns))):
            return None
        if hasattr(outcomes, "reset_index"):
            levels = [name for name in outcomes.index.names if match_column(str(name)) and name not in outcomes]
            return list((outcomes.reset_index(levels) if levels else outcomes).items())
        return [(heading, outcomes[heading]) for heading in outcomes.columns]
    if isinstance(outcomes, np.ndarray) and outcomes.dtype.names:
        return [(heading, outcomes[heading]) for heading in outcomes.dtype.names]
    if isinstance(outcomes, list | tuple) and outcomes:
        # A named tuple is also a valid row by position, so its fields count only if they are known.
        if set(map(match_column, getattr(outcomes[0], "_fields", ()))) >= set(REQUIRED_COLUMNS):
            outcomes = [row._asdict() if hasattr(row, "_asdict") else row for row in outcomes]
        if hasattr(outcomes[0], "keys"):
            if not all(hasattr(row, "keys") for row in outcomes):
                raise ValueError("outcomes mixes rows with and without column names. Use one form for every row.")
            headings = dict.fromkeys(heading for row in outcomes for heading in row.keys())  # noqa: SIM118
            return [(heading, [row.get(heading) for row in outcomes]) for heading in headings]
    return None


def _format_cells(column: object) -> list[str] | str:
    """Return the cells as text, which is exact for floats. A missing value becomes an empty cell."""
    values = column.tolist() if hasattr(column, "tolist") else column
    return list(map(_format_cell, values)) if isinstance(values, list | tuple | range) else _format_cell(values)


def _format_cell(value: object) -> str:
    text = decode_name(value)
    return "" if text in _MISSING_VALUES and not isinstance(value, str | bytes) else text


def _read_by_position(outcomes: object) -> OutcomeRows:
    table = checks.validate_finite_array("outcomes", outcomes, check_labels=False)  # the row order is irrelevant
    if table.ndim != 2 or table.shape[1] not in (5, 6) or not len(table):
        raise ValueError(
            "outcomes must be rows of (state, action, next state, probability, reward) and, optionally, a flag "
            f"that ends the episode; got shape {table.shape}."
        )
    ids, flags = table[:, :3], table[:, 5:]
    if (is_invalid := (ids < 0) | (ids != np.floor(ids)) | (ids >= 2**31)).any():
        raise ValueError(f"{checks.describe_first_entry('outcomes', ids, is_invalid)}, but ids are integers from 0.")
    if flags.size and (is_invalid := (flags != 0) & (flags != 1)).any():
        row = is_invalid.argmax()
        raise ValueError(f"outcomes[{row}, 5] is {flags[row, 0]:g}, but the flag that ends the episode must be 0 or 1.")
    state, action, next_state = ids.T.astype(np.int64)
    return OutcomeRows(state, action, next_state, table[:, 3], table[:, 4], flags.any(1))
