"""The result of `predict`: the distribution of the error for large N."""

import math

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import special

from acjax import checks
from acjax.mdp.assumptions import describe_structure
from acjax.mdp.model import MDP
from acjax.results.base import Result, declare_variable
from acjax.results.summary import JsonObject, Summary

VARIANCE_PREFIX = "variance_"


class Prediction(Result[MDP]):
    """The Gaussian limit U of sqrt(N) (chain - ODE). `params` holds the ODE itself, [time, ...]."""

    kind = "predict"
    panels = ("spread", "sup_law")

    time: Float[np.ndarray, " time"] = declare_variable()
    covariance: Float[np.ndarray, "time parameter parameter"] = declare_variable()  # tables flattened in order
    sups: Float[np.ndarray, " path"] = declare_variable()  # samples of sup |U|
    constant_standard_error: float = declare_variable()

    @property
    def constant(self) -> float:
        """c = E sup |U|, so that E sup error is about c / sqrt(N)."""
        return float(self.sups.mean())

    @property
    def variance(self) -> dict[str, np.ndarray]:
        """The covariance's diagonal for each table, [time, ...]."""
        return self.get_group(VARIANCE_PREFIX)

    def error(self, n: ArrayLike) -> np.ndarray:
        """Return the predicted mean sup error at `n`."""
        return self.constant / np.sqrt(checks.validate_distinct_values("n", n, 1).reshape(np.shape(n)))

    def quantile(self, level: float, n: float = 1.0) -> float:
        """Return the sup error that a fraction `level` of the chains stay below, at scale `n`."""
        level, n = checks.validate_number("level", level, 0, 1), checks.validate_positive("n", n)
        return float(np.quantile(self.sups, level)) / n**0.5

    def n_for(self, error: float, level: float | None = None) -> int:
        """Return the N at which the mean sup error, or its quantile at `level`, falls to `error`."""
        scaled_error = self.constant if level is None else self.quantile(level)
        return max(1, math.ceil((scaled_error / checks.validate_positive("error", error)) ** 2))

    def band(self, n: float, level: float = 0.95) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return (low, high) for each table: an entry at one time lies between them with probability `level`."""
        level, n = checks.validate_number("level", level, 0, 1), checks.validate_positive("n", n)
        factor = special.ndtri((1 + level) / 2) / n**0.5
        half_widths = {name: factor * np.sqrt(variance) for name, variance in self.variance.items()}
        return {name: (mean - half_widths[name], mean + half_widths[name]) for name, mean in self.params.items()}

    def compute_traces(self) -> dict[str, np.ndarray]:
        """Return the sum of each table's variances, [time]."""
        return {name: values.reshape(len(values), -1).sum(1) for name, values in self.variance.items()}

    def _get_details(self) -> JsonObject:
        details = {"constant": self.constant, "constant_standard_error": self.constant_standard_error}
        details["n_for_target"] = self.n_for(self.settings["target"])
        quantiles = {str(level): self.quantile(level) for level in (0.05, 0.5, 0.95, 0.99)}
        return (
            super()._get_details()
            | details
            | {"quantiles": quantiles, "time": self.time, "trace": self.compute_traces()}
        )

    def summary(self) -> Summary:
        n = 10.0 ** np.arange(2, 7)
        columns = {"N": n, "E sup error": self.error(n)}
        columns |= {f"{level:.0%} quantile": self.quantile(level) / np.sqrt(n) for level in (0.05, 0.5, 0.95)}
        remarks = [
            f"E sup error ~ c / sqrt(N), with c = {self.constant:.5g} +- {self.constant_standard_error:.2g}.",
            f"A mean error of {self.settings['target']:g} needs N = {self.n_for(self.settings['target']):,}.",
            "This limit is derived and checked, not proved. A chain that mixes slowly needs a larger N to reach it.",
        ]
        heading = self._format_heading("T = {horizon:g}, {norm} norm, predicted".format_map(self.settings))
        return Summary(heading, columns, remarks + describe_structure(self.mdp))
