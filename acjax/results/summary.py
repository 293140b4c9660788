"""A table with a heading and remarks, as text, HTML or CSV. Each format escapes users' labels."""

import csv
import dataclasses
import html
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from acjax.files import PathLike, write_atomically

type JsonObject = dict[str, Any]
type Cell = str | float | None


def escape_control_characters(text: str) -> str:
    """Replace control characters, which a terminal would interpret, by their escape sequences."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_cell(value: Cell) -> str:
    """Format a number to five significant digits, an integer in full, and None or NaN as a dash."""
    if isinstance(value, str):
        return escape_control_characters(value)
    if isinstance(value, bool | np.bool):
        return "yes" if value else "no"
    if value is None or math.isnan(value):
        return "-"
    return f"{value:z.0f}" if float(value).is_integer() and abs(value) <= 1e7 else f"{value:z.5g}"


def _escape_csv_cell(value: Cell) -> str | float:
    if isinstance(value, str):  # a spreadsheet would evaluate these prefixes as formulas
        return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return "" if value is None or math.isnan(value) else value


@dataclasses.dataclass(frozen=True)
class Summary:
    """The printed form of a result."""

    heading: Sequence[str]
    columns: Mapping[str, Sequence[Cell] | np.ndarray]
    remarks: Sequence[str] = ()

    def format_rows(self) -> list[list[str]]:
        """Return the formatted cells of each row."""
        return [[format_cell(value) for value in row] for row in zip(*self.columns.values(), strict=True)]

    def __str__(self) -> str:
        grid = [[escape_control_characters(title) for title in self.columns], *self.format_rows()]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        grid.insert(1, ["-" * width for width in widths])
        aligners = [str.ljust if isinstance(cells[0], str) else str.rjust for cells in self.columns.values()]
        table = [
            "  ".join(align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True)).rstrip()
            for row in grid
        ]
        return "\n".join(map(escape_control_characters, [*self.heading, "", *table, "", *self.remarks])).strip("\n")

    def to_html(self) -> str:
        """Return HTML for a notebook, marked so that MathJax does not typeset users' labels."""
        import pandas  # slow to import

        table = pandas.DataFrame(self.format_rows(), columns=list(self.columns)).to_html(
            index=False, border=0, escape=True
        )
        heading, remarks = (
            "".join(f"<div>{html.escape(line)}</div>" for line in lines) for lines in (self.heading, self.remarks)
        )
        return f'<div class="tex2jax_ignore">{heading}{table}{remarks}</div>'

    def to_csv(self, path: PathLike) -> None:
        """Write the table at full precision."""
        buffer = io.StringIO()
        rows = [self.columns, *zip(*self.columns.values(), strict=True)]
        csv.writer(buffer).writerows(map(_escape_csv_cell, row) for row in rows)
        write_atomically(path, buffer.getvalue().encode())


class Report:
    """The base class of objects that print as a `Summary`."""

    def summary(self) -> Summary:
        """Return the table that printing shows."""
        raise NotImplementedError

    def to_csv(self, path: PathLike) -> None:
        """Write the summary table as CSV."""
        self.summary().to_csv(path)

    def to_dict(self) -> JsonObject:
        """Return the summary as JSON data. An undefined number is None."""
        summary = self.summary()
        return convert_to_json(self._get_details() | {"table": summary.columns, "remarks": summary.remarks})

    def _get_details(self) -> JsonObject:
        """Return the entries of `to_dict` other than the table and the remarks."""
        return {}

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().to_html()


def convert_to_json(value: Any) -> Any:
    """Convert arrays to lists, named tuples to dictionaries, and non-finite numbers to None, recursively."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {name: convert_to_json(item) for name, item in value.items()}
    if hasattr(value, "tolist"):
        is_finite = value.dtype.kind == "f" and np.isfinite(value).all()
        return value.tolist() if is_finite else convert_to_json(value.tolist())
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
