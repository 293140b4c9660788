"""What a sweep accumulates and a checkpoint restores: the errors of the finished chains, and the diagnostics."""

import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

import acjax
from acjax import checks, exact
from acjax.engine.chain.recorders import ErrorRecord
from acjax.engine.host.driver import ErrorDriver
from acjax.engine.host.rounding import Resolution
from acjax.engine.host.windows import count_steps
from acjax.experiments.context import ExperimentContext
from acjax.ir.spec import AlgorithmSpec
from acjax.results.rare_rewards import find_rare_reward
from acjax.results.statistics import compute_required_count
from acjax.results.summary import JsonObject
from acjax.results.sweep import PART_PREFIX, Sweep
from acjax.results.variables import Variables, build_scalar_variables


class ErrorStore:
    """The errors of the finished chains of each N, in chain order, and the provenance of those chains.

    Attributes:
        counts: the number of chains of each N.
        is_modified: whether it has chains that were not loaded from a file.
    """

    def __init__(self, spec: AlgorithmSpec, times: Float[np.ndarray, " time"]) -> None:
        self.times, self.counts, self.is_modified = times, dict[float, int](), False
        self._sup_names = ["sup_error", *(PART_PREFIX + table.name for table in spec.tables)]
        self._timed_names = ["running_sup", "pointwise_error"] if len(times) else []
        # One row per chain: a column for each of `_sup_names`, then one per time for each of `_timed_names`.
        self._batches: dict[float, list[Float[np.ndarray, "chain column"]]] = {}
        self._sources: list[JsonObject] = []  # distinct, with the latest last

    @property
    def provenance(self) -> JsonObject:
        """The provenance of the latest chains, with that of any others under "mixed_with"."""
        *earlier, latest = self._sources
        return latest | {"mixed_with": earlier} if earlier else latest

    def validate_size(self, scale_count: int, chain_count: int) -> None:
        """Raise ValueError if `chain_count` chains for each N do not fit in memory."""
        float_count = 4.0 * scale_count * chain_count * (len(self._sup_names) + 1) * (1 + len(self.times))
        subject = f"Keeping {chain_count:,} chains for each N"
        checks.validate_memory(subject, float_count, "Ask for fewer chains or times.")

    def load_sweep(self, stored: Sweep) -> None:
        """Start from the chains of `stored`."""
        rows = np.dstack([stored.variables[name][1] for name in self._sup_names + self._timed_names])
        self.counts = dict(zip(stored.n.tolist(), stored.chains.tolist(), strict=True))
        self._batches = {n: [rows[i, :count]] for i, (n, count) in enumerate(self.counts.items())}
        latest = dict(stored.provenance)
        self._sources = [*latest.pop("mixed_with", []), latest]

    def add_record(self, n: float, record: ErrorRecord, provenance: JsonObject) -> None:
        """Append the next chains of `n`."""
        rows = np.hstack([record.sup[:, -1:], record.table_sups[:, -1], record.sup[:, :-1], record.distance[:, :-1]])
        self._sources = [*(source for source in self._sources if source != provenance), provenance]
        self._batches.setdefault(n, []).append(rows)
        # Counted last, so that a save after an interrupt finds every counted row.
        self.counts[n] = self.counts.get(n, 0) + len(rows)
        self.is_modified = True

    def get_sup_errors(self, n: float, count: int) -> Float[np.ndarray, " chain"]:
        """Return the sup errors of the first `count` chains of `n`."""
        return np.concatenate([rows[:, 0] for rows in self._batches[n]])[:count]

    def build_variables(self, counts: Mapping[float, int]) -> Variables:
        """Return the errors of the first `counts[n]` chains of each N, padded with NaN."""
        rows = np.full((len(counts), max(counts.values()), len(self._sup_names) + 2 * len(self.times)), np.nan)
        for i, (n, count) in enumerate(counts.items()):
            rows[i, :count] = np.concatenate(self._batches[n])[:count]
        variables: Variables = {"n": (("n",), np.array(list(counts)))}
        variables |= {name: (("n", "chain"), rows[..., i]) for i, name in enumerate(self._sup_names)}
        if self._timed_names:
            arrays = zip(self._timed_names, np.split(rows[..., len(self._sup_names) :], 2, axis=-1), strict=True)
            variables |= {name: (("n", "chain", "time"), values) for name, values in arrays}
            variables["time"] = ("time",), self.times
        return variables


class SweepDiagnostics:
    """What a sweep reports besides its errors: the objective, the resolution and the effect of rare rewards."""

    def __init__(self, context: ExperimentContext, driver: ErrorDriver) -> None:
        self._context, self._solutions, self._resolution = context, driver.solutions, Resolution(driver.solutions)
        self._behaviour = driver.prepared.initial_behaviours[0]
        self._restart_probability = (1 - context.mdp.discount) * context.problem.spec.streams[0].restart
        self._objectives: Variables = {}
        self._stored_resolutions: dict[float, float] = {}

    def load_sweep(self, stored: Sweep) -> None:
        """Reuse the values of `stored`, so that the ODE is solved only if chains are missing."""
        self._objectives = {name: stored.variables[name] for name in ("objective_start", "objective_end", "optimum")}
        if stored.versions["acjax"] == acjax.__version__:  # an older version may not have computed the resolution
            resolutions = np.zeros(len(stored.n)) if stored.resolution is None else stored.resolution
            self._stored_resolutions = dict(zip(stored.n.tolist(), resolutions.tolist(), strict=True))

    def compute_objectives(self) -> None:
        """Compute the objective at both ends of the ODE's path, unless it is cached."""
        if not self._objectives:
            context, times = self._context, np.array([0, self._context.horizon])
            policies = np.array(context.compute_readout(times, self._solutions.get_bounds().solution(times))["policy"])
            start, end = exact.objective(context.mdp, policies, context.algorithm.regularizer)
            objectives = {"objective_start": start, "objective_end": end, "optimum": context.optimum}
            self._objectives = build_scalar_variables(objectives)

    def find_resolution(self, n: float, sup_errors: np.ndarray) -> float:
        """Return the resolution at `n` if the mean of `sup_errors` is below it, and otherwise 0."""
        mean_error, resolution = sup_errors.mean(), self._stored_resolutions.get(n)
        resolution = self._resolution.compute_bound(n, mean_error) if resolution is None else resolution
        return resolution if mean_error < resolution else 0.0

    def choose_chain_count(self, n: float, sup_errors: np.ndarray, rtol: float, max_chains: int) -> int:
        """Return the number of chains that `n` needs to meet `rtol`, estimated from the chains so far."""
        if self.find_resolution(n, sup_errors):
            return len(sup_errors)
        required = compute_required_count(sup_errors, rtol)
        step_count = count_steps(n, self._context.horizon)
        rare = find_rare_reward(self._context.mdp, self._behaviour, self._restart_probability, step_count)
        if rare and rare.required_chains <= max_chains:  # otherwise more chains do not help, and the result warns
            required = max(required, math.ceil(rare.required_chains))
        return max(len(sup_errors), min(required, max_chains))

    def build_variables(self, sup_errors: Mapping[float, np.ndarray]) -> Variables:
        """Return the objectives, and each diagnostic that differs from its default: each variable slows a save."""
        variables: Variables = {}
        if any(resolutions := [self.find_resolution(n, errors) for n, errors in sup_errors.items()]):
            variables["resolution"] = ("n",), np.array(resolutions)
        if np.ptp(self._behaviour) > 1e-12:
            variables["initial_behaviour"] = ("state", "action"), np.asarray(self._behaviour)
        if self._restart_probability:
            variables["restart_probability"] = (), np.array(self._restart_probability)
        return variables | self._objectives
