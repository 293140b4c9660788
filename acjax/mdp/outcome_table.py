"""A table of outcomes with named columns, from a CSV file or from memory, as rows of outcomes."""

import contextlib
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction

import numpy as np

from acjax import checks
from acjax.mdp.field_names import FLAGS, find_columns, find_near_miss, match_column
from acjax.mdp.labels import Axis, Names, make_default_names, validate_names
from acjax.mdp.outcomes import OutcomeRows

REQUIRED_COLUMNS = ("state", "action", "next_state", "probability", "reward")
EXPECTED_HEADER = (
    "The columns must be headed state,action,next_state,probability,reward or "
    "idstatefrom,idaction,idstateto,probability,reward, with an optional terminal."
)
_INTEGER = re.compile(r"(0|-?[1-9][0-9]*)([.,]0+)?|[0-9]\.[0-9]+e\+[0-9]+")
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


class OutcomeTable:
    """Columns of text under their headings.

    Args:
        row_title, row_numbers: how an error locates a row, as in "Line" and 7.
    """

    def __init__(self, header: list[str], columns: list[list[str]], row_title: str, row_numbers: Sequence[int]) -> None:
        indices = find_columns(header)
        self.headings = {field: header[index].strip() for field, index in indices.items()}
        self.cells = {field: columns[index] for field, index in indices.items()}
        self.unknown_columns = [(name.strip(), columns[i]) for i, name in enumerate(header) if not match_column(name)]
        self.row_title, self.row_numbers = row_title, row_numbers

    def parse(
        self, overridden: Collection[str], state_names: Names | None, action_names: Names | None
    ) -> tuple[OutcomeRows, Names, Names, float | None]:
        """Return the rows, the state names, the action names and the table's discount.

        Args:
            overridden: which of discount and initial the caller supplies.
        """
        self._reject_near_misses(overridden)
        if len(models := set(self.cells.get("model", ()))) > 1:
            raise ValueError(
                f"It holds several models ({checks.format_list(sorted(models))}, in column {self.headings['model']}). "
                "Save the rows of one model to a separate file."
            )
        states, (state, next_state) = self._index_labels(state_names, "state", "next_state")
        actions, (action,) = self._index_labels(action_names, "action")
        has_flags = "terminal" in self.cells
        ends = np.array(self._parse_column("terminal", _parse_flag)) if has_flags else np.zeros(len(state), bool)
        probability = self._parse_numbers("probability")
        self._validate_column("probability", probability >= 0, "it must be at least 0")
        rows, discount = OutcomeRows(state, action, next_state, probability, self._parse_numbers("reward"), ends), None
        if "discount" in self.cells:
            discounts = self._parse_numbers("discount")
            discount = discounts[0]
            self._validate_column("discount", discounts == discount, f"an MDP has one discount, here {discount:g}")
        return rows, states, actions, discount

    def _reject_near_misses(self, overridden: Collection[str]) -> None:
        fields = [field for field in ("terminal", "discount", "initial") if field not in (*self.cells, *overridden)]
        for heading, cells in self.unknown_columns:
            if field := find_near_miss(heading, fields, cells.copy):
                hint = {
                    "terminal": "Rename it to terminal if it marks the transitions that end the episode",
                    "discount": "Rename it to discount if it holds the discount factor, or pass discount= (--discount)",
                    "initial": "A table has no column for the initial distribution: pass initial= (--initial)",
                }[field]
                raise ValueError(
                    f"The column {heading!r} is not recognised, but it resembles {field}. {hint}. "
                    "If it is unrelated, remove it."
                )

    def _make_error(self, column: str, row: int, requirement: str) -> ValueError:
        location, cell = f"{self.row_title} {self.row_numbers[row]}", self.cells[column][row][:40]
        return ValueError(f"{location}: {self.headings[column]} is {cell!r}, but {requirement}.")

    def _validate_column(self, column: str, is_valid: np.ndarray, requirement: str) -> None:
        if not is_valid.all():
            raise self._make_error(column, int(is_valid.argmin()), requirement)

    def _parse_column[T](self, column: str, parse: Callable[[str], T]) -> list[T]:
        """Parse each distinct cell once. A ValueError from `parse` states the requirement."""
        values = {}
        for cell in dict.fromkeys(self.cells[column]):
            try:
                values[cell] = parse(cell.strip())
            except ValueError as error:
                raise self._make_error(column, self.cells[column].index(cell), str(error)) from None
        return list(map(values.__getitem__, self.cells[column]))

    def _parse_numbers(self, column: str) -> np.ndarray:
        mark = self._infer_decimal_mark(column)
        with contextlib.suppress(ValueError):
            if mark != "," and np.isfinite(values := np.array(self.cells[column], float)).all():
                return values
        return np.array(self._parse_column(column, lambda cell: _parse_number(cell, mark)))

    def _infer_decimal_mark(self, column: str) -> str:
        """Return the decimal mark that the unambiguous numbers use, or "" if they do not determine it."""
        cells = self.cells[column] + self.cells["probability"]
        if "," not in "".join(cells):
            return "."
        unambiguous = (cell for cell in set(cells) if not _AMBIGUOUS_NUMBER.fullmatch(cell.strip()))
        marks = {max(",.", key=cell.rfind) for cell in unambiguous if re.search("[.,]", cell)}
        return marks.pop() if len(marks) == 1 else ""

    def _index_labels(self, requested_names: Names | None, *columns: str) -> tuple[Names, list[np.ndarray]]:
        """Return the names and each cell's index into them.

        Without `requested_names`, numbers are sorted and other names keep their order.
        """
        labels = [self._parse_column(column, _parse_label) for column in columns]
        distinct = list(dict.fromkeys(itertools.chain(*labels)))
        canonical = {label: label for label in distinct}
        if all(map(_INTEGER.fullmatch, distinct)):  # 1 and 1.0 are the same id
            canonical = {label: str(int(Fraction(label.replace(",", ".")))) for label in distinct}
        names: Names = list(dict.fromkeys(canonical.values()))
        names = sorted(names, key=int) if all(re.fullmatch("-?[0-9]+", name) for name in names) else names
        indices = {name: index for index, name in enumerate(names)}
        if requested_names is not None:
            kind, table_names, names = columns[0], names, validate_names(columns[0], requested_names)
            order = Axis(kind, make_default_names(len(names))).find_indices(table_names)
            if (order := order or Axis(kind, names).find_indices(table_names)) is None:
                raise ValueError(
                    f"outcomes has the {kind}s {checks.format_list(table_names)}, but {kind}_names is "
                    f"{checks.format_list(names)}. Use those names, or indices from 0."
                )
            indices = dict(zip(table_names, order, strict=True))
        lookup = {label: indices[name] for label, name in canonical.items()}
        return names, [np.array(list(map(lookup.__getitem__, column))) for column in labels]


def _parse_label(cell: str) -> str:
    if not cell:
        raise ValueError("a value is required. Add one, or remove the line")
    return unicodedata.normalize("NFC", cell)


def _parse_flag(cell: str) -> bool:
    if cell.casefold() not in FLAGS:
        raise ValueError("it must be 0 or 1, true or false, or yes or no")
    return FLAGS[cell.casefold()]


def _parse_number(cell: str, mark: str) -> float:
    if not mark and _AMBIGUOUS_NUMBER.fullmatch(cell):
        raise ValueError("its mark could be a decimal or a thousands separator. Write all decimals with a point")
    text, mark = cell.replace("\N{MINUS SIGN}", "-"), mark or max(",.", key=cell.rfind)
    if re.fullmatch(rf"[-+]?[1-9][0-9]{{0,2}}([^0-9eE/{mark}][0-9]{{3}})+([{mark}][0-9]*)?", text):
        text = re.sub(rf"(?<=[0-9])[^0-9{mark}]", "", text)
    text, is_percent = text.replace(mark, ".").removesuffix("%").strip(), text.endswith("%")
    with contextlib.suppress(ValueError, ZeroDivisionError):
        numerator, slash, denominator = text.partition("/")
        value = float(numerator + "e-2" * is_percent) / (float(denominator) if slash else 1)
        if math.isfinite(value):
            return value
    raise ValueError("it must be a finite number, such as 0.25, 25% or 1/4")
