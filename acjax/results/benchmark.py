"""The result of `bench`."""

import numpy as np
from jaxtyping import Float, Int, Shaped

from acjax.results.base import Result, declare_variable
from acjax.results.summary import Summary


class Benchmark(Result[None]):
    """Throughput of `sweep` and of a plain JAX program, in chain-steps per second."""

    kind = "bench"
    panels = ("throughput",)

    shape: Shaped[np.ndarray, " shape"] = declare_variable()  # states x actions x branching
    chains: Int[np.ndarray, " chains"] = declare_variable()
    contender: Shaped[np.ndarray, " contender"] = declare_variable()  # the first is plain JAX
    rate: Float[np.ndarray, "shape chains contender"] = declare_variable()
    first_call: Float[np.ndarray, "shape chains contender"] = declare_variable()  # seconds, with compilation
    scaled_error: Float[np.ndarray, "shape chains contender"] = declare_variable()  # sqrt(N) x error, as a check

    def summary(self) -> Summary:
        shape, chains, contender = np.meshgrid(self.shape, self.chains, self.contender, indexing="ij")
        columns = {"MDP": shape, "chains": chains, "program": contender, "M steps/s": self.rate / 1e6}
        columns |= {"x plain JAX": self.rate / self.rate[..., :1], "first call (s)": self.first_call}
        columns["sqrt(N) x error"] = self.scaled_error
        heading = f"Chain-steps per second on {self.device}, jax {self.versions['jax']}: later calls, ODE included"
        return Summary([heading], {title: values.ravel() for title, values in columns.items()})
