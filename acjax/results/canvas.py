"""Figure styling and output. Each series differs in dashes and marker as well as in colour, for greyscale printing."""

import io
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from acjax import checks
from acjax.files import PathLike, write_atomically
from acjax.results.summary import escape_control_characters

FORMATS = ("png", "pdf", "svg")
FIGURE_CREATOR = "acjax figure writer"  # in each file's metadata, so that --plot recognises the files that acjax wrote
_COLORS = ("#003f88", "#d55e00", "#009e73", "#7b2d8e", "#c9a100", "#4aa3df")
_LINE_STYLES = ("-", "--", "-.", (0, (1, 1)), (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)), (0, (2, 3)))
_MARKERS = "os^Dv<>"
PANEL_INCHES = (5.2, 3.8)


def escape_label(text: str) -> str:
    """Prevent Matplotlib from parsing `text` as mathematics, or hiding it for a leading underscore."""
    text = escape_control_characters(text).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


class Canvas:
    """Assigns a style to each series on `ax`. In an overlay, `result_name` prefixes the legend entries."""

    def __init__(self, ax: Axes | None) -> None:
        self.ax = ax or plt.subplots(figsize=PANEL_INCHES, layout="constrained")[1]
        self.result_name = ""
        self._series_count = 0

    def make_style(self, label: str, has_markers: bool = False) -> dict[str, Any]:
        """Return Matplotlib's keyword arguments for the next series."""
        i, self._series_count = self._series_count, self._series_count + 1
        line = {"color": _COLORS[i % len(_COLORS)], "linestyle": _LINE_STYLES[i % len(_LINE_STYLES)]}
        marker = {"marker": _MARKERS[i % len(_MARKERS)], "markersize": 4} if has_markers else {}
        return line | marker | {"label": escape_label(", ".join(filter(None, (self.result_name, label))))}

    def draw_reference_line(self, x: ArrayLike, y: ArrayLike, label: str) -> None:
        """Draw a thin grey line. Lines with the same `label` have one legend entry."""
        is_in_legend = label in self.ax.get_legend_handles_labels()[1]
        self.ax.plot(x, y, color="0.4", linestyle=":", linewidth=1.2, label=None if is_in_legend else label)

    def finalize_axes(self) -> Axes:
        """Add the grid and the legend, and return the axes."""
        self.ax.grid(alpha=0.25)
        self.ax.legend(fontsize="small", ncols=1 + (len(self.ax.get_legend_handles_labels()[1]) > 6))
        return self.ax


def get_image_format(path: PathLike) -> str:
    """Return the image format that the extension of `path` names."""
    return checks.validate_choice(f"The extension of {path}", Path(path).suffix.lower().removeprefix("."), FORMATS)


def save_figure(figure: Figure, path: PathLike) -> None:
    """Write a PNG, PDF or SVG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=get_image_format(path), dpi=150, metadata={"Creator": FIGURE_CREATOR})
    write_atomically(path, buffer.getbuffer())
