"""The result of `fluctuations`."""

import numpy as np
from jaxtyping import Float, Shaped

from acjax.results.base import declare_variable
from acjax.results.scaling import ScalingResult
from acjax.results.statistics import Estimate, Rate, estimate_mean, fit_rate
from acjax.results.summary import Summary

_TERM_RTOL = 1e-13  # the rounding error of a fluctuation term, relative to its summands


class Fluctuations(ScalingResult):
    """The fluctuation terms of Wang and Sirignano's Lemmas 4.2 and A.8 at the horizon."""

    kind = "fluctuations"
    panels = ("terms",)

    term: Shaped[np.ndarray, " term"] = declare_variable()  # the names
    values: Float[np.ndarray, "term n chain state action"] = declare_variable()

    @property
    def sizes(self) -> dict[str, Estimate]:
        """For each term, the mean over chains of its absolute values summed over all pairs: [n]."""
        totals = np.abs(self.values).sum((3, 4))
        return {str(name): estimate_mean(total) for name, total in zip(self.term, totals, strict=True)}

    @property
    def rates(self) -> dict[str, Rate | None]:
        """For each term, the fitted slope of log size on log N."""
        counts = np.full(len(self.n), self.values.shape[2])
        # The first two terms sum visit counts, and the others sum values.
        value_scale = np.abs(self.mdp.outcomes.reward).max() / (1 - self.mdp.discount)
        rates = {}
        for index, (name, size) in enumerate(self.sizes.items()):
            resolution = _TERM_RTOL * min(self.settings["horizon"], 1) * (1 if index < 2 else value_scale)
            rates[name] = fit_rate(self.n, size._replace(mean=size.mean * (size.mean > resolution)), counts)
        return rates

    def summary(self) -> Summary:
        heading = self._format_heading(f"T = {self.settings['horizon']:g}", "E |term|, summed over the pairs")
        remarks = [f"Fitted rate of {name}: {rate}" for name, rate in self.rates.items() if rate is not None]
        columns = {name: np.where(self._step_counts > 0, size.mean, np.nan) for name, size in self.sizes.items()}
        return Summary(heading, {"N": self.n} | columns, remarks + self._describe_zero_steps())
