"""The result of `two_timescale`."""

import numpy as np
from jaxtyping import Float

from acjax.results.base import PARAMETER_PREFIX, declare_variable
from acjax.results.learning import Learning
from acjax.results.serialization import format_value
from acjax.results.summary import Summary

REST_PREFIX = "rest_"


class TwoTimescale(Learning):
    """Chains with decaying step sizes. Here `time` counts steps, and `params` are [chain, time, ...]."""

    kind = "two_timescale"
    panels = ("distance", "objective")

    fixed_point_distance: Float[np.ndarray, "chain time"] = declare_variable()  # max |w - w*(the chain's policy)|
    rest_policy: Float[np.ndarray, "state action"] | None = declare_variable()  # if there is an actor
    rest_speed: float | None = declare_variable()  # of the mean ODE at the rest point

    @property
    def rest_point(self) -> dict[str, np.ndarray]:
        """The parameters that the chains should approach."""
        return self.get_group(REST_PREFIX + PARAMETER_PREFIX)

    @property
    def policy_distance(self) -> np.ndarray | None:
        """[chain, time]: the largest difference from `rest_policy`."""
        return None if self.rest_policy is None else np.abs(self.policy - self.rest_policy).max((2, 3))

    def views(self) -> tuple[str, ...]:
        return ("distance", *super().views())

    def summary(self) -> Summary:
        columns = {"steps": self.time, "max |w - w*|": self.fixed_point_distance.mean(0)}
        remarks = self._make_remarks()
        if self.policy_distance is not None:
            columns["max |policy - rest|"] = self.policy_distance.mean(0)
            remarks.insert(0, f"At the computed rest point, the mean ODE's speed is {self.rest_speed:.2g}.")
        step_sizes = [f"{name} {format_value(size)}" for name, size in self.settings.items() if name.endswith("_step")]
        heading = self._format_heading(*step_sizes, "t counts steps", f"means of {self.settings['chains']} chains")
        return Summary(heading, columns | {"J": self.objective.mean(0)}, remarks)
