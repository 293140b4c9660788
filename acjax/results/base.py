"""The base class of every result: labelled arrays, with the MDP, the settings and the versions that produced them."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from acjax.files import PathLike
from acjax.mdp.model import MDP
from acjax.results import storage
from acjax.results.serialization import format_algorithm
from acjax.results.storage import Variable
from acjax.results.summary import JsonObject, Report, convert_to_json

if TYPE_CHECKING:
    import xarray
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from acjax.results.prediction import Prediction

PARAMETER_PREFIX = "params_"
KERNEL_DEFECT = "The GPU kernel of acjax 0.1.2 and earlier was miscompiled, so the results of its chains are wrong."
type Metadata = Mapping[str, object]
type VariablesLike = Mapping[str, tuple[Sequence[str], ArrayLike]]


class _VariableDescriptor:
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, result: Result | None, owner: type) -> object:
        if result is None:
            return self
        return result.variables[self.name][1][()] if self.name in result.variables else None


def declare_variable() -> Any:
    """Return a class attribute that reads the variable of the same name, or None if the result has none.

    As with `dataclasses.field`, the attribute's annotation gives its type.
    """
    return _VariableDescriptor()


class Result[MDPType: MDP | None](Report):
    """The outcome of one experiment.

    Attributes:
        mdp: the MDP, or None for an experiment without one.
        settings: the experiment's other arguments, as JSON data.
        provenance: the engine, the device and the versions.
        variables: every stored array, as (axis names, values). `dataset` is the labelled view of these.
    """

    kind: ClassVar[str]  # the name of the function that returns this type
    panels: tuple[str, ...] = ()  # the views that `figure` draws

    def __init__(self, mdp: MDPType, settings: Metadata, provenance: Metadata, variables: VariablesLike) -> None:
        self.mdp = mdp
        self.settings: JsonObject = convert_to_json(settings)
        self.provenance: JsonObject = convert_to_json(provenance)
        self.variables = {name: (tuple(axes), np.asarray(values)) for name, (axes, values) in variables.items()}

    @functools.cached_property
    def dataset(self) -> xarray.Dataset:
        """The stored arrays, which it shares with the attributes. Built on first use, since xarray imports slowly."""
        return storage.build_dataset(self.variables, self.mdp)

    def get_group(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the variables whose names start with `prefix`, keyed by name without the prefix."""
        return {name.removeprefix(prefix): item[1] for name, item in self.variables.items() if name.startswith(prefix)}

    @property
    def params(self) -> dict[str, np.ndarray]:
        """Each table of parameters, by name."""
        return self.get_group(PARAMETER_PREFIX)

    @property
    def engine(self) -> str | None:
        """The engine that ran the chains, or None for an experiment without chains."""
        return self.provenance.get("engine")

    @property
    def device(self) -> str:
        """The kind of device that computed the result."""
        return self.provenance["device"]

    @property
    def versions(self) -> dict[str, str]:
        """The versions of acjax and of the libraries that its numbers depend on."""
        return self.provenance["versions"]

    @property
    def has_kernel_defect(self) -> bool:
        """Whether any chain ran on the kernel that `KERNEL_DEFECT` describes."""
        return any(
            source.get("engine") == "kernel"
            and [*map(int, re.findall(r"\d+", source["versions"]["acjax"]))][:3] <= [0, 1, 2]
            for source in (self.provenance, *self.provenance.get("mixed_with", []))
        )

    def _describe_kernel_defect(self) -> list[str]:
        return [f"{KERNEL_DEFECT} Run {self.kind} again."] if self.has_kernel_defect else []

    def _format_heading(self, *details: str) -> list[str]:
        engine = [f"{self.engine} engine on {self.device}"] if self.engine else []
        return [f"{format_algorithm(self.settings['algorithm'])} on {self.mdp}", ", ".join([*details, *engine])]

    def _get_details(self) -> JsonObject:
        mdp: MDP | None = self.mdp
        mdp_details = mdp and {"states": mdp.states, "actions": mdp.actions, "discount": mdp.discount}
        return {"kind": self.kind, "mdp": mdp_details, "settings": self.settings, **self.provenance}

    def _compute_derived_variables(self) -> dict[str, Variable]:
        """Return the variables that `to_xarray` adds to the stored ones."""
        return {}

    def _add_metadata(self, dataset: xarray.Dataset) -> xarray.Dataset:
        return storage.add_metadata(dataset, self.kind, self.mdp, self.settings, self.provenance)

    def to_xarray(self) -> xarray.Dataset:
        """Return `dataset` with the derived variables, the MDP, the settings and the provenance."""
        return self._add_metadata(self.dataset.assign(self._compute_derived_variables()))

    def save(self, path: PathLike) -> None:
        """Write a netCDF file, atomically replacing any file at `path`. `acjax.load_result` reopens it."""
        storage.write_dataset(self._add_metadata(self.dataset), path)

    def views(self) -> tuple[str, ...]:
        """Return the names of the views that `plot` can draw."""
        return self.panels

    def plot(self, what: str | None = None, ax: Axes | None = None, *, prediction: Prediction | None = None) -> Axes:
        """Draw one of `views()`, by default the first, on `ax` or a new figure. Return the axes."""
        from acjax.results import plots

        return plots.draw_view(self, what or self.views()[0], ax, prediction)

    def figure(self, prediction: Prediction | None = None) -> Figure:
        """Draw the main views side by side in a new figure."""
        from acjax.results import plots

        return plots.draw_panels(self, prediction)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Result):
            return NotImplemented
        names = ("kind", "mdp", "settings", "provenance")
        return all(getattr(self, name) == getattr(other, name) for name in names) and self.dataset.equals(other.dataset)
