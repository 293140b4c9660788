"""The engine's entry point: from a problem and the requested chains to their records."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import jax
import numpy as np

from acjax.engine.chain.recorders import ErrorRecord, Recorder, SupErrorRecorder
from acjax.engine.chain.state import prepare_problem
from acjax.engine.host.chunks import Batch, RecordValues
from acjax.engine.host.distributed import reduce_min, run_on_all_processes
from acjax.engine.host.executor import ChainOverflowError, Executor
from acjax.engine.host.partition import split_batch
from acjax.engine.host.refinement import OdeSolutionCache, measure_errors
from acjax.engine.host.replay import explain_chain_failure
from acjax.engine.host.selection import select_engine
from acjax.engine.host.sharding import Engine, get_local_devices
from acjax.ir.problem import Problem


class Progress(Protocol):
    """Counts chain-steps."""

    def plan(self, steps: int) -> None:
        """Add to the total."""

    def __call__(self, steps: int) -> None:
        """Add to those that are done."""


class Driver:
    """Runs the chains of one problem and seed, at any N. `engine_name` is "auto", "scan" or "kernel"."""

    def __init__(self, problem: Problem, engine_name: str, seed: int) -> None:
        self.prepared, self._engine_name, self._seed = prepare_problem(problem), engine_name, seed

    def make_batch(self, n: float, chain_indices: np.ndarray, record_steps: list[int]) -> Batch:
        """Return the request for these chains at step scale `n`."""
        return Batch(self.prepared.replace_n(n), chain_indices, record_steps)

    def record_parameters(self, batch: Batch, progress: Progress) -> tuple[Engine, RecordValues]:
        """Return the engine that ran `batch`, and its [chain, step, parameter] values."""
        recorder = Recorder(self.prepared.problem.spec)
        executor = Executor(self._select_engine(recorder, len(batch.chain_indices)), recorder, self._seed, progress)
        results = self._run_batches(executor.engine, executor.run_batches, [batch], progress, has_checkpoint=False)
        return executor.engine, np.concatenate([values for _, values in results])

    def _select_engine(self, recorder: Recorder, chain_count: int) -> Engine:
        return select_engine(self._engine_name, self.prepared, recorder, -(-chain_count // jax.process_count()))

    def _run_batches(
        self,
        engine: Engine,
        run: Callable[[Sequence[Batch]], list[RecordValues]],
        requests: Sequence[Batch],
        progress: Progress,
        has_checkpoint: bool,
    ) -> Iterator[tuple[Batch, RecordValues]]:
        """Split `requests` into batches, and yield each with its values. The chains of one N come in order."""
        progress.plan(sum(len(batch.chain_indices) * batch.record_steps[-1] for batch in requests))
        batches = [
            part for batch in requests for part in split_batch(batch, engine.partition, engine.devices, has_checkpoint)
        ]
        stack_size = reduce_min(engine.partition.problem_capacity)
        try:
            for start in range(0, len(batches), stack_size):
                stack = batches[start : start + stack_size]
                yield from zip(stack, run_on_all_processes(run, stack), strict=True)
        except ChainOverflowError as error:
            explain_chain_failure(self.prepared.replace_n(error.n), self._seed, error.chain_index, error.step)
            raise


class ErrorDriver(Driver):
    """A `Driver` that measures the chains against the ODE of `solutions`.

    `background_task` runs in another thread while the ODE is solved.
    """

    def __init__(
        self,
        solutions: OdeSolutionCache,
        engine_name: str,
        seed: int,
        chain_count: int,
        background_task: Callable[[], object],
    ) -> None:
        super().__init__(solutions.problem, engine_name, seed)
        self.solutions, self._background_task = solutions, background_task
        with ThreadPoolExecutor(1) as pool:
            # The ODE is solved while the kernel compiles. If that fails, `record_errors` repeats it and raises.
            if get_local_devices()[0].platform != "cpu":
                pool.submit(lambda: (solutions.get_bounds(), background_task()))
            self.engine = self._select_engine(SupErrorRecorder(solutions.problem.spec, solutions.norm), chain_count)

    def record_errors(
        self, requests: Sequence[Batch], progress: Progress, has_checkpoint: bool
    ) -> Iterator[tuple[Batch, ErrorRecord]]:
        """Yield each finished batch of `requests` with its errors. `engine` is the one that ran it."""
        if not self.solutions.bounds:
            # XLA compiles without the interpreter lock, so a second core need not wait for the ODE.
            executor = Executor(
                self.engine, SupErrorRecorder(self.solutions.problem.spec, self.solutions.norm), self._seed
            )
            with ThreadPoolExecutor(1) as pool:
                tasks = pool.submit(executor.warm_up, self.prepared), pool.submit(self._background_task)
                self.solutions.get_bounds()
                for task in tasks:
                    task.result()
        # Another chain count or norm compiles another kernel, which needs its own check.
        recorder = SupErrorRecorder(self.solutions.problem.spec, self.solutions.scaled_norm)
        self.engine = self._select_engine(recorder, max(len(batch.chain_indices) for batch in requests))
        run = functools.partial(measure_errors, Executor(self.engine, recorder, self._seed, progress), self.solutions)
        for batch, values in self._run_batches(self.engine, run, requests, progress, has_checkpoint):
            yield batch, ErrorRecord.from_values(values)
