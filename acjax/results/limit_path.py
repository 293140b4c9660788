"""The result of `solve_limit`."""

from acjax.results.learning import Learning
from acjax.results.summary import Summary


class LimitPath(Learning):
    """The limit ODE at the requested times. `params` are [time, ...]."""

    kind = "solve_limit"
    panels = ("params", "policy", "objective", "critic_error")

    def summary(self) -> Summary:
        return Summary(self._format_heading("the limit ODE"), self._make_columns(), self._make_remarks())
