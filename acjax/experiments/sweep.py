"""E sup |chain - ODE| against N."""

import contextlib
import dataclasses
import functools

import numpy as np
from numpy.typing import ArrayLike

from acjax import checks
from acjax.algorithms.interface import Algorithm
from acjax.engine.host.driver import ErrorDriver
from acjax.engine.host.executor import ChainOverflowError
from acjax.engine.host.refinement import OdeSolutionCache
from acjax.engine.host.windows import NORM_ORDERS, count_steps
from acjax.experiments.arguments import make_time_grid, match_scale, validate_scales, validate_step_count
from acjax.experiments.checkpoint import Checkpoint
from acjax.experiments.context import ExperimentContext
from acjax.experiments.progress import ProgressCounter, ProgressLike, track_progress
from acjax.experiments.provenance import get_provenance
from acjax.experiments.sweep_state import ErrorStore, SweepDiagnostics
from acjax.experiments.termination import unwind_on_sigterm
from acjax.files import PathLike
from acjax.mdp.model import MDP
from acjax.results.summary import JsonObject
from acjax.results.sweep import Sweep

_MIN_CHAINS_FOR_RTOL = 32  # smaller samples often underestimate the standard error


def sweep(
    mdp: MDP,
    algorithm: Algorithm | None = None,
    n: ArrayLike = (100, 1000, 10_000),
    horizon: float = 1.0,
    chains: ArrayLike = 1024,
    seed: int = 0,
    norm: str = "l2",
    *,
    times: ArrayLike | None = None,
    rtol: float | None = None,
    max_chains: int = 1_000_000,
    engine: str = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
    mix: bool = False,
    progress: ProgressLike = False,
) -> Sweep:
    """Estimate E max_k sum over tables |table_k - ODE(k / N)|, for k up to N x horizon, at each N.

    A chain's path depends only on the seed, N and the chain's index.

    Args:
        algorithm: `OnlineActorCritic()` by default.
        n: the step scales, each at least 1.
        chains: how many to run: one number, or one for each N.
        norm: "l2", "l1" or "max".
        times: also record the error, and its running sup, at these times.
        rtol: add chains, up to `max_chains`, until each 95% interval is within this fraction of its mean,
            with enough chains for the skewness of the errors and for rare rewards.
        engine: "scan", "kernel" (GPU), or "auto" for the faster one that can run.
        out: save here while running. Chains that the file already holds are reused and kept.
        overwrite: replace any file at `out`.
        mix: reuse chains from another engine, kind of device or version.
        progress: True for a bar, or a function of (steps done, steps planned).

    Raises:
        OSError, ValueError: if the last save fails or the chains of some N overflow, after the rest has finished.
            The exception's `result` is the sweep of the finished N, or None if there are none.
    """
    scales, horizon = validate_scales(n), checks.validate_positive("horizon", horizon)
    if np.shape(chains) not in ((), scales.shape):
        raise ValueError(f"chains must be one number, or one for each of {len(scales)} values of N; got {chains!r}.")
    counts = [checks.validate_integer("chains", count) for count in np.broadcast_to(chains, scales.shape).tolist()]
    seed, norm = checks.validate_integer("seed", seed, 0), checks.validate_choice("norm", norm, NORM_ORDERS)
    times = None if times is None else make_time_grid(times, horizon)
    if rtol is not None:
        rtol, max_chains = checks.validate_positive("rtol", rtol), checks.validate_integer("max_chains", max_chains)
        counts = [max(count, min(_MIN_CHAINS_FOR_RTOL, max_chains)) for count in counts]
    validate_step_count(scales.max(), horizon)
    checkpoint = None if out is None else Checkpoint(out)
    context = ExperimentContext(mdp, algorithm, horizon, scales.min())
    settings = context.build_settings(horizon=horizon, seed=seed, norm=norm, times=times)
    store = ErrorStore(context.problem.spec, np.zeros(0) if times is None else times)
    store.validate_size(len(scales), max(counts))
    solutions = OdeSolutionCache(context.problem, horizon, norm)
    driver = ErrorDriver(solutions, engine, seed, max(counts), lambda: context.optimum)
    run = _SweepRun(context, settings, driver, store, SweepDiagnostics(context, driver))
    was_unfinished = is_complete = False
    with contextlib.ExitStack() as stack:
        if checkpoint:
            defer_sigterm = stack.enter_context(unwind_on_sigterm())
            stack.enter_context(checkpoint.lock_file())
            provenance = get_provenance(driver.engine)
            if not overwrite and (stored := checkpoint.load_sweep(mdp, settings, provenance, mix, context.algorithm)):
                store.load_sweep(stored)
                run.diagnostics.load_sweep(stored)
                was_unfinished = stored.settings["unfinished"]
        run.requested = {match_scale(n, store.counts): count for n, count in zip(scales.tolist(), counts, strict=True)}
        try:
            with track_progress(progress) as counter:
                while not is_complete:
                    run.run_missing_chains(counter, checkpoint)
                    is_complete = not (rtol and run.increase_counts(rtol, max_chains))
        finally:
            if checkpoint:
                defer_sigterm()
                if store.is_modified or (is_complete and was_unfinished):
                    checkpoint.save(lambda: run.build_snapshot(rtol, not is_complete or bool(run.failures)), now=True)

    if failures := [*filter(None, [checkpoint.error if checkpoint else None]), *run.failures]:
        vars(failures[0])["result"] = run.build_result(run.requested, rtol) if run.requested else None
        for other in failures[1:]:
            failures[0].add_note(str(other))
        raise failures[0]
    return run.build_result(run.requested, rtol)


@dataclasses.dataclass
class _SweepRun:
    """Runs the chains that are requested but not yet in `store`."""

    context: ExperimentContext
    settings: JsonObject
    driver: ErrorDriver
    store: ErrorStore
    diagnostics: SweepDiagnostics
    requested: dict[float, int] = dataclasses.field(default_factory=dict)  # the chain count of each N
    failures: list[ValueError] = dataclasses.field(default_factory=list)  # raised after the other N have finished

    def run_missing_chains(self, counter: ProgressCounter, checkpoint: Checkpoint | None) -> None:
        """Run the missing chains, smallest N first. An N that overflows is removed from the request."""
        driver, store, times = self.driver, self.store, (*self.store.times, self.context.horizon)
        while requests := [
            driver.make_batch(n, np.arange(store.counts.get(n, 0), count), [count_steps(n, t) for t in times])
            for n, count in sorted(self.requested.items())
            if count > store.counts.get(n, 0)
        ]:
            try:
                for batch, record in driver.record_errors(requests, counter, has_checkpoint=checkpoint is not None):
                    self.diagnostics.compute_objectives()  # validates the final policy early in a long run
                    store.add_record(batch.n, record, get_provenance(driver.engine))
                    if checkpoint:
                        checkpoint.save(functools.partial(self.build_snapshot, None, is_unfinished=True))
            except ChainOverflowError as error:
                self.failures.append(error)
                del self.requested[error.n]

    def increase_counts(self, rtol: float, max_chains: int) -> bool:
        """Request more chains for each N that does not meet `rtol`. Return whether any count increased."""
        counts = {
            n: self.diagnostics.choose_chain_count(n, self.store.get_sup_errors(n, count), rtol, max_chains)
            for n, count in self.requested.items()
        }
        if counts == self.requested:
            return False
        try:
            self.store.validate_size(len(counts), max(counts.values()))
        except ValueError as error:
            self.failures.append(error)
            return False
        self.requested = counts
        return True

    def build_snapshot(self, rtol: float | None, is_unfinished: bool) -> Sweep:
        """Return the sweep to save: every finished chain, including stored ones that were not requested."""
        finished = self.store.counts
        scales = sorted(finished) if finished.keys() - self.requested.keys() else self.requested
        counts = {n: finished[n] for n in scales if n in finished}
        return self.build_result(counts, rtol if counts == self.requested else None, is_unfinished)

    def build_result(self, counts: dict[float, int], rtol: float | None, is_unfinished: bool = False) -> Sweep:
        """Return the sweep of the first `counts[n]` chains of each N."""
        sup_errors = {n: self.store.get_sup_errors(n, count) for n, count in counts.items()}
        variables = self.store.build_variables(counts) | self.diagnostics.build_variables(sup_errors)
        chain_counts = list(counts.values())
        chains = chain_counts if len(set(chain_counts)) > 1 else chain_counts[0]
        settings = self.settings | {"n": list(counts), "chains": chains, "rtol": rtol, "unfinished": is_unfinished}
        return Sweep(self.context.mdp, settings, self.store.provenance, variables)
