"""The base class of results that measure a quantity at several step scales N."""

import functools

import numpy as np
from jaxtyping import Float, Int

from acjax.engine.host.windows import count_steps
from acjax.mdp.model import MDP
from acjax.results.base import Result, declare_variable


class ScalingResult(Result[MDP]):
    """Measurements against N, up to the time `settings["horizon"]`."""

    n: Float[np.ndarray, " n"] = declare_variable()

    @functools.cached_property
    def _step_counts(self) -> Int[np.ndarray, " n"]:
        return np.array([count_steps(n, self.settings["horizon"]) for n in self.n.tolist()])

    def _format_scales(self, mask: np.ndarray) -> str:
        return f"N = {', '.join(f'{n:g}' for n in self.n[mask])}"

    def _describe_zero_steps(self) -> list[str]:
        if self._step_counts.all():
            return []
        scales, horizon = self._format_scales(self._step_counts == 0), self.settings["horizon"]
        return [
            f"At {scales} the chains take no step before T = {horizon:g}, so nothing is measured or fitted. "
            f"Use N of at least {1 / horizon:g}."
        ]
