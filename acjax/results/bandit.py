"""The result of `bandit`."""

import numpy as np
from jaxtyping import Float

from acjax.results.base import Result, declare_variable
from acjax.results.summary import Summary


class Bandit(Result[None]):
    """The truncated normal policy's mean and standard deviation, averaged over the runs."""

    kind = "bandit"

    step: Float[np.ndarray, " step"] = declare_variable()
    temperature: Float[np.ndarray, " temperature"] = declare_variable()
    mean: Float[np.ndarray, "step temperature iteration"] = declare_variable()  # from iteration 0
    deviation: Float[np.ndarray, "step temperature iteration"] = declare_variable()
    final: Float[np.ndarray, "step temperature run 2"] = declare_variable()  # mean and deviation
    choice: Float[np.ndarray, " choice"] = declare_variable()  # a grid of actions on [-1, 1]
    reward: Float[np.ndarray, " choice"] = declare_variable()

    @property
    def panels(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*(f"step {step:g}" for step in self.step), "reward", "deviation")

    def describe_reward(self) -> str:
        """Return a sentence that identifies the reward function."""
        if self.settings["reward"] is None:
            return f"Stand-in reward 1 - {self.settings['curvature']:g} (a - 0.5)^2: the paper's curve is not given."
        return "User-defined reward."

    def summary(self) -> Summary:
        step, temperature = np.meshgrid(self.step, self.temperature, indexing="ij")
        columns = {"step": step, "temperature": temperature, "mean": self.mean[..., -1], "sd": self.deviation[..., -1]}
        columns["spread of the mean"] = self.final[..., 0].std(-1)
        if self.settings["reward"] is None:
            columns["optimal sd"] = np.clip(np.sqrt(temperature / (2 * self.settings["curvature"])), 0.1, 2)
        heading = "The bandit after {iterations} iterations, averaged over {runs} runs".format_map(self.settings)
        flat_columns = {title: values.ravel() for title, values in columns.items()}
        return Summary([heading], flat_columns, [self.describe_reward()])
