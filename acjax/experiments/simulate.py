"""Parameters over time along simulated chains."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from acjax import checks
from acjax.algorithms.interface import Algorithm
from acjax.engine.host.driver import Driver
from acjax.engine.host.windows import count_steps
from acjax.experiments.arguments import make_time_grid, validate_step_count
from acjax.experiments.context import ExperimentContext
from acjax.experiments.progress import ProgressLike, track_progress
from acjax.experiments.provenance import get_provenance
from acjax.experiments.solve_limit import compute_limit_values
from acjax.limit.errors import SolveError
from acjax.mdp.model import MDP
from acjax.results.simulation import LIMIT_PREFIX, Simulation
from acjax.results.summary import JsonObject
from acjax.results.variables import Variables

_ODE_TOLERANCE = 1e-9


def simulate(
    mdp: MDP,
    algorithm: Algorithm | None = None,
    n: float = 1000,
    times: ArrayLike | None = None,
    chains: int = 64,
    seed: int = 0,
    *,
    horizon: float | None = None,
    engine: str = "auto",
    progress: ProgressLike = False,
) -> Simulation:
    """Run chains at one step scale `n`, and record their parameters after floor(n t) steps for each t in `times`.

    They are the chains that `sweep` runs with the same seed. The other arguments are as in `sweep`
    and `solve_limit`. The result's `limit` is the ODE, where there is one.
    """
    n, times = checks.validate_number("N", n, 1), make_time_grid(times, horizon)
    context = ExperimentContext(mdp, algorithm, times[-1], n, needs_limit=False)
    variables, provenance = record_chains(context, n, times, chains, seed, engine, progress)
    if len(mdp.structure.closed_classes) == 1:
        try:
            limit = context.build_learning_variables(times, compute_limit_values(context, times, _ODE_TOLERANCE, n))
            variables |= {LIMIT_PREFIX + name: item for name, item in limit.items() if name not in ("time", "optimum")}
        except SolveError as error:
            warnings.warn(f"The chains are returned without their ODE. {error}", stacklevel=2)
    settings = context.build_settings(n=n, times=times, chains=int(chains), seed=int(seed))
    return Simulation(mdp, settings, provenance, variables)


def record_chains(
    context: ExperimentContext, n: float, times: np.ndarray, chains: int, seed: int, engine: str, progress: ProgressLike
) -> tuple[Variables, JsonObject]:
    """Run the chains. Return the variables of a `Learning` result, and their provenance."""
    chains, seed = checks.validate_integer("chains", chains), checks.validate_integer("seed", seed, 0)
    validate_step_count(n, times[-1])
    context.validate_record_size(chains * len(times))
    driver = Driver(context.problem, engine, seed)
    batch = driver.make_batch(n, np.arange(chains), [count_steps(n, t) for t in times])
    with track_progress(progress) as counter:
        used_engine, record = driver.record_parameters(batch, counter)
    return context.build_learning_variables(times, record), get_provenance(used_engine)
