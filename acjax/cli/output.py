"""Writing a command's result to standard output, an image, CSV and netCDF, and which files they may replace."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from acjax.cli.cluster import is_first_process
from acjax.cli.options import make_option
from acjax.cli.streams import print_message, print_output
from acjax.files import validate_writable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from acjax.results.base import Result
    from acjax.results.prediction import Prediction
    from acjax.results.summary import Report

_OUTPUT_OPTIONS = ("out", "csv", "plot")
_TABLE_HEADERS = (
    b"N,chains,E sup error,",
    b"N,E sup error,5% quantile,",
    b"N,actor visits,critic visits,",
    b"t,J,gap",
    b"steps,max |w - w*|,",
    b"state,action,policy,Q,advantage,",
    b"step,temperature,mean,sd,",
    b"MDP,chains,program,",
)
Json = Annotated[bool, make_option("Print only JSON.", "--json")]
Csv = Annotated[Path | None, make_option("Write the table as CSV.")]
Overwrite = Annotated[bool, make_option("Replace any existing output file.", "--overwrite")]


@dataclasses.dataclass(eq=False, repr=False)
class Output:
    """The output options. The constructor validates every path, so that a bad one fails before the computation."""

    as_json: Json = False
    plot: Annotated[Path | None, make_option("Plot to a PNG, PDF or SVG file.")] = None
    csv: Csv = None
    out: Annotated[Path | None, make_option("Save the result as netCDF. A sweep resumes from it.")] = None
    overwrite: Overwrite = False
    is_resumable = False

    def __post_init__(self) -> None:
        self._paths = {name: path for name in _OUTPUT_OPTIONS if (path := getattr(self, name))}
        if not is_first_process():  # the other processes may not share its file system
            return
        if len({validate_writable(path) for path in self._paths.values()}) < len(self._paths):
            raise ValueError("--plot, --csv and --out must name different files.")
        if self.plot:
            os.environ["MPLBACKEND"] = "agg"
            from acjax.results.canvas import get_image_format

            get_image_format(self.plot)
        if self.is_resumable:
            self._paths.pop("out", None)
        for name, path in self._paths.items():
            _validate_replaceable(name, path, self.overwrite)

    def write(self, result: Report, prediction: Prediction | None = None, view: str | None = None) -> None:
        """Print `result` and write the files. In a distributed job, only process 0 does."""
        saved_paths = [str(self.out)] if self.out and self.is_resumable else []
        if errors := self._write_outputs(result, prediction, view, saved_paths):
            for error in errors[:-1]:
                print_message("Error", error)
            raise errors[-1]

    @contextlib.contextmanager
    def write_partial_result(self, prediction: Prediction | None = None) -> Iterator[None]:
        """If the block raises an error with a `result` attribute, write that partial result and re-raise."""
        try:
            yield
        except (OSError, ValueError) as error:
            if (result := getattr(error, "result", None)) is not None:
                for output_error in self._write_outputs(result, prediction, None, []):
                    print_message("Error", output_error)
            raise

    def _write_outputs(
        self, report: Report, prediction: Prediction | None, view: str | None, written_paths: list[str]
    ) -> list[Exception]:
        """Attempt every output, even if some fail, and return the errors. Append each file to `written_paths`."""
        errors: list[Exception] = []
        result = cast("Result", report)  # `rerun` has no file options, and every other command produces a Result

        def write_figure(path: Path) -> None:
            from acjax.results.canvas import save_figure

            figure = result.plot(view, prediction=prediction).figure if view else result.figure(prediction)
            save_figure(cast("Figure", figure), path)

        for name in ("out", "report", "csv", "plot", "paths") if is_first_process() else ():
            try:
                if name == "report":
                    print_output(self._format_report(report, prediction))
                elif name == "paths" and written_paths and not self.as_json:
                    print_output(f"Wrote {', '.join(written_paths)}")
                elif path := self._paths.get(name):
                    _validate_replaceable(name, path, self.overwrite)  # the file may have been created during the run
                    {"out": result.save, "csv": result.to_csv, "plot": write_figure}[name](path)
                    written_paths.append(str(path))
            except (OSError, ValueError) as error:
                errors.append(error)
        return errors

    def _format_report(self, report: Report, prediction: Prediction | None) -> str:
        if self.as_json:
            predicted = {"predicted_constant": prediction.constant} if prediction else {}
            return json.dumps(report.to_dict() | predicted, allow_nan=False)
        if not prediction:
            return str(report)
        constant = f"{prediction.constant:.5g} +- {prediction.constant_standard_error:.2g}"
        return f"{report}\nPredicted sqrt(N) x error: {constant}"


class ResumableOutput(Output):
    """The output options of a sweep, which reads and writes `out` itself."""

    is_resumable = True


def validate_inputs_preserved(arguments: Mapping[str, object]) -> None:
    """Raise if an output option names a file that another argument reads, by any path or link."""
    paths = {
        name: os.path.expanduser(value)
        for name, value in arguments.items()
        if (isinstance(value, Path) or (isinstance(value, str) and Path(value).suffix))  # "forest" is no file name
        and os.path.isfile(os.path.expanduser(value))
    }
    for output in paths.keys() & _OUTPUT_OPTIONS:
        for name in paths.keys() - _OUTPUT_OPTIONS:
            if os.path.samefile(paths[output], paths[name]):
                target, source = arguments[output], arguments[name]
                raise ValueError(f"--{output} {target} would replace the input file {source}. Choose another path.")


def _validate_replaceable(option_name: str, path: Path, overwrite: bool) -> None:
    """Raise unless `path` is new, `overwrite` is set, or the file is an earlier output of --csv or --plot."""
    if overwrite or not (target := path.expanduser()).exists():
        return
    hint = "Choose another path, or pass --overwrite to replace it."
    if option_name == "out":
        raise ValueError(f"{path} exists. {hint}")
    if target.stat().st_size and not (_is_acjax_table if option_name == "csv" else _is_acjax_figure)(target):
        raise ValueError(f"{path} exists and is not an earlier output of --{option_name}. {hint}")


def _is_acjax_table(path: Path) -> bool:
    """Recognise a command's table by its header, since a marker line would break CSV readers."""
    with path.open("rb") as file:
        header = file.readline(1 << 16)
    return header.startswith(_TABLE_HEADERS) and header.endswith(b"\r\n")


def _is_acjax_figure(path: Path) -> bool:
    """Recognise the creator in Matplotlib's PNG, PDF or SVG metadata, but not in a paper that embeds the figure."""
    from acjax.results.canvas import FIGURE_CREATOR

    creator, content = FIGURE_CREATOR.encode(), path.read_bytes()
    if content.startswith(b"%PDF"):
        return set(re.findall(rb"/Creator\s*\((.*?)\)", content)) == {creator} and b"/PTEX." not in content
    return b"tEXtCreator\0" + creator in content[:4096] or b"<dc:title>%b</dc:title>" % creator in content[:4096]
