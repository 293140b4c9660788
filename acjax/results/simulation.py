"""The result of `simulate`."""

import functools

from acjax.results.learning import Learning
from acjax.results.limit_path import LimitPath
from acjax.results.summary import Summary

LIMIT_PREFIX = "limit_"


class Simulation(Learning):
    """Chains at the requested times. `params` are [chain, time, ...]."""

    kind = "simulate"
    panels = ("params", "policy", "objective", "critic_error")

    @functools.cached_property
    def limit(self) -> LimitPath | None:
        """The ODE at the same times, or None where the MDP has several closed classes."""
        if not (variables := {name: self.variables[LIMIT_PREFIX + name] for name in self.get_group(LIMIT_PREFIX)}):
            return None
        variables |= {name: self.variables[name] for name in ("time", "optimum")}
        settings = {name: self.settings[name] for name in ("algorithm", "times")}
        return LimitPath(self.mdp, settings, self.provenance | {"engine": None}, variables)

    def summary(self) -> Summary:
        n, chains, seed = (self.settings[name] for name in ("n", "chains", "seed"))
        columns = self._make_columns() | ({"J of the ODE": self.limit.objective} if self.limit else {})
        heading = self._format_heading(f"N = {n:g}", f"means of {chains} chains", f"seed {seed}")
        return Summary(heading, columns, self._make_remarks())
