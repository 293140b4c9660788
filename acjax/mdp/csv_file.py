"""CSV text as a table of outcomes."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator

from acjax.mdp.field_names import find_columns, match_column
from acjax.mdp.outcome_table import EXPECTED_HEADER, REQUIRED_COLUMNS, OutcomeTable

_SEPARATORS = ",;\t|"
_MAX_LINES_BEFORE_HEADER = 100
_NUMERIC_CELL = re.compile(r"[\W_]*[0-9][\W0-9eE]*")


def read_table(text: str) -> OutcomeTable:
    """Split `text` into columns, skipping titles, comments and blank lines."""
    source = io.StringIO(text, newline=None)
    header_line, separator, header = _find_header(source)
    indices, width = find_columns(header), len(header)
    probability_index, has_quotes = indices["probability"], '"' in text
    columns: list[list[str]] = [[] for _ in header]
    lines = _blank_comments(source, separator, probability_index) if has_quotes else source
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    targets, line_numbers = [(cells.append, index) for index, cells in enumerate(columns)], []
    try:
        for row in reader:
            line_number = header_line + reader.line_num
            if has_quotes and "\n" in (record := separator.join(row)):
                _reject_merged_rows(record, separator, line_number)
            is_regular = len(row) == width and row[probability_index] and row != header and row[0][:1] != "#"
            if is_regular or (row := _normalize_row(row, header, probability_index, line_number)):
                line_numbers.append(line_number)
                for append, index in targets:
                    append(row[index])
    except csv.Error as error:
        line_number = header_line + reader.line_num
        raise ValueError(f"Line {line_number} is not CSV ({error}). Check for an open quote.") from None
    if not line_numbers:
        raise ValueError(f"It has a header on line {header_line}, but no transitions below it.")
    if "#" in text and 0 in indices.values():
        _reject_commented_rows(columns[0], line_numbers)
    return OutcomeTable(header, columns, "Line", line_numbers)


def _find_header(lines: io.StringIO) -> tuple[int, str, list[str]]:
    """Skip any title lines, and return the header's line number, separator and cells."""
    best_match: set[str | None] = set()
    for line_number, line in enumerate(itertools.islice(lines, _MAX_LINES_BEFORE_HEADER), 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            if (columns := set(map(match_column, cells))) >= set(REQUIRED_COLUMNS):
                return line_number, separator, cells
            best_match = max(best_match, columns - {None}, key=len)
    missing = [column for column in REQUIRED_COLUMNS if column not in best_match]
    if missing == ["probability"]:
        raise ValueError(
            "It has no probability column, so it appears to be a log of samples and not a model. Count how often "
            "each outcome follows each state and action, and divide by their total."
        )
    cause = f"Its header lacks {', '.join(missing)}" if len(best_match) > 1 else "It has no header"
    raise ValueError(f"{cause}. {EXPECTED_HEADER}")


def _is_comment(row: list[str], probability_index: int) -> bool:
    probability = "".join(row[probability_index : probability_index + 1])
    return bool(row) and row[0].startswith("#") and not any(character.isdigit() for character in probability)


def _blank_comments(lines: Iterable[str], separator: str, probability_index: int) -> Iterator[str]:
    """Replace comments by empty lines, so that a quote in one does not start a quoted cell."""
    for line in lines:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if "#" in line else []
        yield "\n" if line.lstrip().startswith("#") and _is_comment(cells, probability_index) else line


def _reject_merged_rows(record: str, separator: str, last_line: int) -> None:
    """Raise if a record with a multi-line cell contains several rows: lines with enough cells and two numbers."""
    lines = [line.split(separator) for line in record.removesuffix("\n").split("\n")]
    rows = [cells for cells in lines if len(cells) >= len(REQUIRED_COLUMNS)]
    number_counts = [sum(bool(_NUMERIC_CELL.fullmatch(cell)) for cell in cells) for cells in rows]
    if sum(count >= 2 for count in number_counts) > 1:
        raise ValueError(
            f"Line {last_line - len(lines) + 1} has an open quote, which makes the lines up to {last_line} part of "
            "one cell. Close the quote or remove it."
        )


def _reject_commented_rows(first_cells: list[str], line_numbers: list[int]) -> None:
    """Raise if both "#x" and "x" start rows, since "#x" could be a name or a row that is commented out."""
    distinct = {cell.strip() for cell in first_cells}
    for cell, line_number in zip(first_cells, line_numbers, strict=True):
        if cell.startswith("#") and cell.lstrip("#").strip() in distinct:
            raise ValueError(f"Line {line_number} starts with {cell!r}, which could be a name or a comment. Remove it.")


def _normalize_row(row: list[str], header: list[str], probability_index: int, line_number: int) -> list[str]:
    """Return the row with the header's width, or [] for a blank line or a comment."""
    if not "".join(row).strip() or _is_comment(row, probability_index):
        return []
    if row == header:
        raise ValueError(f"Line {line_number} repeats the header, which suggests several models. Keep one.")
    if "".join(row[len(header) :]).strip():
        raise ValueError(
            f"Line {line_number} has {len(row)} cells, but the header has {len(header)}. Quote any cell that holds "
            "the separator, and write decimals with a point."
        )
    return row + [""] * (len(header) - len(row))
