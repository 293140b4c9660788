"""The result of `convergence`."""

import numpy as np
from jaxtyping import Float

from acjax.results.base import declare_variable
from acjax.results.learning import Learning
from acjax.results.summary import JsonObject, Summary


class Convergence(Learning):
    """Theorem 3.6 along the ODE. Each curve is [time]."""

    kind = "convergence"
    panels = ("rates", "products", "gradient")

    gradient_norm: Float[np.ndarray, " time"] = declare_variable()
    lojasiewicz: Float[np.ndarray, "time 2"] = declare_variable()  # lower bounds (5.9) and (5.10) on gradient_norm
    critic_constant: float | None = declare_variable()  # the limit of critic error x log(t)^2, if known
    gap_constant: float | None = declare_variable()  # the limit of gap x log(t), if known

    def products(self) -> tuple[np.ndarray, np.ndarray]:
        """Return critic error x log(t)^2 and gap x log(t), which the theorem bounds. They are NaN for t <= 1."""
        log_time = np.log(np.where(self.time > 1, self.time, np.nan))
        return self.curves["critic_error"] * log_time**2, self.gap * log_time

    def views(self) -> tuple[str, ...]:
        return (*self.panels, *super().views())

    def _get_details(self) -> JsonObject:
        names = ("gradient_norm", "lojasiewicz", "critic_constant", "gap_constant")
        return super()._get_details() | {name: getattr(self, name) for name in names}

    def summary(self) -> Summary:
        critic, gap = self.products()
        columns = self._make_columns() | {"critic error x log^2 t": critic, "gap x log t": gap}
        columns |= {"|grad J|": self.gradient_norm, "Lojasiewicz": self.lojasiewicz[:, 0]}
        limits = (("Critic error x log^2 t", self.critic_constant), ("Gap x log t", self.gap_constant))
        remarks = [f"{name} tends to {value:.5g}, very slowly." for name, value in limits if value is not None]
        if self.gap_constant is None:
            remarks.append(
                "The limiting constants need the paper's schedules, an irreducible chain, unique optimal actions "
                "and, for the gap, no episode ends."
            )
        if not self.mdp.initial.all():
            remarks.append("The initial distribution has zeros, so the gap's rate 1 / log t is not guaranteed.")
        return Summary(self._format_heading("the limit ODE"), columns, remarks + self._make_remarks())
