"""Several results side by side."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from acjax.results.base import Result
from acjax.results.summary import Cell, Report, Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Comparison(Report):
    """One table and one overlaid plot of results of one kind."""

    def __init__(self, results: Mapping[str, Result]) -> None:
        if not isinstance(results, Mapping) or not all(isinstance(result, Result) for result in results.values()):
            raise ValueError('compare takes results by name, as in compare({"alpha 1": first, "alpha 10": second}).')
        if len(kinds := {result.kind for result in results.values()}) != 1:
            raise ValueError(f"compare needs results of one kind, got {', '.join(sorted(kinds)) or 'none'}.")
        self.results = {str(name): result for name, result in results.items()}

    def summary(self) -> Summary:
        summaries = {name: result.summary() for name, result in self.results.items()}
        titles = dict.fromkeys(title for summary in summaries.values() for title in summary.columns)
        columns: dict[str, list[Cell]] = {title: [] for title in ("result", *titles)}
        for name, summary in summaries.items():
            row_count = len(summary.format_rows())
            for title, cells in columns.items():
                cells.extend(summary.columns.get(title, [name if title == "result" else None] * row_count))
        heading = [f"{name}: {'; '.join(summary.heading)}" for name, summary in summaries.items()]
        remarks = [f"{name}: {remark}" for name, summary in summaries.items() for remark in summary.remarks]
        return Summary(heading, columns, remarks)

    def plot(self, what: str | None = None, ax: Axes | None = None) -> Axes:
        """Overlay one view of every result: by default the error against N, or J over time."""
        from acjax.results import plots

        return plots.draw_overlay(self.results, what, ax)


def compare(results: Mapping[str, Result]) -> Comparison:
    """Return a joint table and plot of results of one kind, each labelled with its name."""
    return Comparison(results)
