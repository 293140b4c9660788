"""The result of `sweep`."""

import functools

import numpy as np
from jaxtyping import Float

from acjax.mdp.assumptions import describe_structure
from acjax.results import statistics
from acjax.results.base import declare_variable
from acjax.results.rare_rewards import compute_sufficient_steps, find_rare_reward
from acjax.results.scaling import ScalingResult
from acjax.results.statistics import Estimate, Rate
from acjax.results.storage import Variable
from acjax.results.summary import JsonObject, Summary

PART_PREFIX = "part_"
DIAGNOSTICS = ("resolution", "initial_behaviour", "restart_probability")  # variables that are not measurements


class Sweep(ScalingResult):
    """Sup errors of many chains at each N. Rows with fewer chains are padded with NaN."""

    kind = "sweep"
    panels = ("error", "running_sup")

    sup_error: Float[np.ndarray, "n chain"] = declare_variable()
    time: Float[np.ndarray, " time"] | None = declare_variable()  # this and the next two need `times=`
    pointwise_error: Float[np.ndarray, "n chain time"] | None = declare_variable()
    running_sup: Float[np.ndarray, "n chain time"] | None = declare_variable()
    objective_start: float = declare_variable()  # J(0)
    objective_end: float = declare_variable()  # J(T) along the ODE
    optimum: float = declare_variable()  # J*
    resolution: Float[np.ndarray, " n"] | None = declare_variable()  # the rounding level, or 0 if below the mean error
    initial_behaviour: Float[np.ndarray, "state action"] | None = declare_variable()  # of stream 0, unless uniform
    restart_probability: float | None = declare_variable()  # of stream 0 per step, unless 0

    @property
    def parts(self) -> dict[str, np.ndarray]:
        """The sup of each table, [n, chain]. They peak at different steps, so their sum is at least `sup_error`."""
        return self.get_group(PART_PREFIX)

    @property
    def critic_part(self) -> np.ndarray | None:
        """[n, chain]: the part of table q or w."""
        return self.parts.get("q", self.parts.get("w"))

    @property
    def actor_part(self) -> np.ndarray | None:
        """[n, chain]: the part of table theta."""
        return self.parts.get("theta")

    @property
    def chains(self) -> np.ndarray:
        """[n]: the number of chains."""
        return np.isfinite(self.sup_error).sum(1)

    @functools.cached_property
    def measured(self) -> np.ndarray:
        """[n]: whether the chains take a step, and their mean error is above the rounding level."""
        return (self._step_counts > 0) & (self.resolution is None or self.resolution == 0)

    @functools.cached_property
    def estimate(self) -> Estimate:
        """The mean, its standard error and its interval, each [n]. NaN where not `measured`."""
        estimate = Estimate(*np.where(self.measured, statistics.estimate_mean(self.sup_error), np.nan))
        return estimate._replace(mean=np.where(self._step_counts > 0, estimate.mean, 0.0))  # the error at step 0 is 0

    @property
    def mean(self) -> np.ndarray:
        """[n]: the estimate of E sup |chain - ODE|."""
        return self.estimate.mean

    @property
    def standard_error(self) -> np.ndarray:
        """[n]: the standard error of the mean."""
        return self.estimate.standard_error

    @property
    def interval(self) -> np.ndarray:
        """[n, (low, high)]: the mean's 95% interval."""
        return np.column_stack([self.estimate.low, self.estimate.high])

    @property
    def scaled_error(self) -> np.ndarray:
        """[n]: sqrt(N) x mean."""
        return np.sqrt(self.n) * self.mean

    @property
    def local_slopes(self) -> np.ndarray:
        """[n - 1]: the slopes between neighbouring N, from the smallest up."""
        return statistics.compute_local_slopes(self.n, self.mean)[np.argsort(self.n)][1:]

    @property
    def rate(self) -> Rate | None:
        """The fitted slope of log error on log N, with its interval; None for a single N."""
        return statistics.fit_rate(self.n, self.estimate, self.chains)

    def views(self) -> tuple[str, ...]:
        return ("error", "scaled_error", *(() if self.time is None else ("running_sup", "pointwise_error")))

    def _compute_derived_variables(self) -> dict[str, Variable]:
        return {name: (("n",), getattr(self, name)) for name in ("chains", "mean", "standard_error", "scaled_error")}

    def _get_details(self) -> JsonObject:
        names = "n chains measured mean standard_error interval scaled_error local_slopes rate"
        details = {name: getattr(self, name) for name in f"{names} objective_start objective_end optimum".split()}
        if self.time is not None:
            details["time"] = self.time
            for name in ("pointwise_error", "running_sup"):
                details[name] = np.where(self.measured[:, None], np.nanmean(getattr(self, name), 1), np.nan)
        return super()._get_details() | details

    def summary(self) -> Summary:
        columns = dict(zip(("E sup error", "std error", "95% low", "95% high"), self.estimate[:4], strict=True))
        columns |= {"sqrt(N) x error": self.scaled_error, "slope": statistics.compute_local_slopes(self.n, self.mean)}
        if len(self.parts) > 1:
            columns |= {f"{name} part": np.nanmean(part, 1) for name, part in self.parts.items()}
        columns = {title: np.where(self.measured, values, np.nan) for title, values in columns.items()}
        heading = self._format_heading("T = {horizon:g}, {norm} norm, seed {seed}".format_map(self.settings))
        return Summary(heading, {"N": self.n, "chains": self.chains} | columns, self._make_remarks())

    def _make_remarks(self) -> list[str]:
        rate, start, end = self.rate, self.objective_start, self.objective_end
        remarks = [] if rate is None else [f"Fitted rate: {rate}"]
        if rate is not None and rate.poor_fit:
            remarks.append("A single power law fits poorly: read the slopes between neighbouring N, or raise N.")
        remarks += [f"Along the ODE, J(0) = {start:.5g} and J(T) = {end:.5g}; the optimum is J* = {self.optimum:.5g}."]
        if self.settings["unfinished"]:
            remarks.append("This sweep was interrupted. Run it again with the same file to finish it.")
        elif self.settings["rtol"]:
            remarks += self._describe_unmet_rtol(self.settings["rtol"])
        remarks += self._describe_kernel_defect() + self._describe_zero_steps() + self._describe_rounding()
        return remarks + self._rare_reward_remarks + describe_structure(self.mdp)

    def _describe_unmet_rtol(self, rtol: float) -> list[str]:
        required_counts = [statistics.compute_required_count(row[np.isfinite(row)], rtol) for row in self.sup_error]
        if not (is_unmet := self.measured & (required_counts > self.chains)).any():
            return []
        is_wide = (2 * self.standard_error > rtol * self.mean)[is_unmet].any()
        cause = "reached max_chains" if is_wide else "has too few chains for the skewness of the errors"
        return [f"At {self._format_scales(is_unmet)} the sweep {cause}, and does not meet rtol = {rtol:g}."]

    def _describe_rounding(self) -> list[str]:
        if self.resolution is None or not (is_unresolved := ~self.measured & (self._step_counts > 0)).any():
            return []
        return [
            f"At {self._format_scales(is_unresolved)} the error is below the resolution of float64 for these "
            f"parameters and steps (up to {self.resolution[is_unresolved].max():.2g}), so it is neither reported "
            "nor fitted. Subtract any large offset from the rewards and the initial values, or lower N."
        ]

    @functools.cached_property
    def _rare_reward_remarks(self) -> list[str]:
        behaviour, remarks = self.initial_behaviour, []
        if behaviour is None:
            behaviour = np.full(self.mdp.model.shape, 1 / self.mdp.actions)
        sufficient_steps = compute_sufficient_steps(self.mdp, behaviour)
        for n, chain_count, step_count in zip(self.n, self.chains.tolist(), self._step_counts.tolist(), strict=True):
            if chain_count * step_count >= sufficient_steps:  # usually true, and the exact test is much slower
                continue
            rare = find_rare_reward(self.mdp, behaviour, self.restart_probability or 0.0, step_count)
            if rare and chain_count < rare.required_chains:
                remarks.append(
                    f"At N = {n:g} the reward {rare.reward:g} is rarely or never sampled: the {chain_count} chains "
                    f"are expected to sample it {chain_count * rare.samples_per_chain:.2g} times in total, so the "
                    f"mean and its interval may be too low. Use at least {np.ceil(rare.required_chains):.7g} chains."
                )
        return remarks
