"""Running batches through their chunks, with one worker thread for each shard at a time."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import NamedTuple

import jax
import numpy as np

from acjax.engine.backends.interface import Inputs
from acjax.engine.chain.recorders import Recorder
from acjax.engine.chain.state import ChainState, Chunk, Constants, PreparedProblem
from acjax.engine.host.chunks import STEP_ALIGNMENT, Batch, RecordValues, iterate_chunks
from acjax.engine.host.sharding import Engine, compile_advance
from acjax.precision import float64_scope

_PREFETCH_BYTES = 16 << 20
_WARMED_UP: set[tuple[object, ...]] = set()


class ChainOverflowError(ValueError):
    """The state of chain `chain_index` at scale `n` is not finite after `step` steps."""

    def __init__(self, n: float, chain_index: int, step: int) -> None:
        super().__init__(n, chain_index, step)
        self.n, self.chain_index, self.step = n, chain_index, step

    def __str__(self) -> str:
        return (
            f"At N = {self.n:g}, chain {self.chain_index} overflowed by t = {self.step / self.n:g}. "
            "Its steps are too large: lower the rates or raise N."
        )


class _Shard(NamedTuple):
    """Some chains of a batch, with their initial words and their rows of its record."""

    batch: Batch
    words: np.ndarray
    values: RecordValues


class _StackedChunk(NamedTuple):
    """The chunks of one call, on the devices."""

    end_steps: dict[int, int]  # for the index of each problem that is still running
    chunks: Chunk


@dataclasses.dataclass(frozen=True)
class Executor:
    """Runs batches whose problems share a `ChainSpec`."""

    engine: Engine
    recorder: Recorder
    seed: int
    report_progress: Callable[[int], None] = lambda _: None  # receives the chain-steps of each chunk
    buffer_pool: SimpleQueue[jax.Array] = dataclasses.field(default_factory=SimpleQueue)  # from finished shards

    def run_batches(self, batches: Sequence[Batch]) -> list[RecordValues]:
        """Run up to `problem_capacity` batches together, and return their recorded values."""
        partition, prepared = self.engine.partition, batches[0].prepared
        state = ChainState(prepared.initial_memory, np.zeros(0), self.recorder.make_initial_statistics())
        shapes = [(len(b.chain_indices), len(b.record_steps), len(self.recorder.read_values(state))) for b in batches]
        values = [
            np.empty(shape) if b.coarse_values is None else b.coarse_values
            for b, shape in zip(batches, shapes, strict=True)
        ]
        chain_count, worker_count = max(map(len, values)), partition.worker_count
        shard_count = min(chain_count, worker_count * -(-chain_count // (worker_count * partition.shard_capacity)))
        shards = [self._split_into_shards(*pair, shard_count) for pair in zip(batches, values, strict=True)]
        runners = [_ShardRunner(self, stacked) for stacked in zip(*shards, strict=True)]
        with float64_scope(), ThreadPoolExecutor(worker_count) as pool:
            constants = self.engine.put_arrays(self.stack_problems([batch.prepared.constants for batch in batches]))
            steps, source = [0] * len(batches), self._prefetch_chunks(batches)
            current = next(source, None)
            while current:
                tasks = [pool.submit(runner.advance, constants, current) for runner in runners]
                finished, current = current, next(source, None)  # built while the devices work
                for task in tasks:
                    task.result()
                for i, step in (item for chunk in finished for item in chunk.end_steps.items()):
                    self.report_progress((step - steps[i]) * len(batches[i].chain_indices))
                    steps[i] = step
        return values

    def warm_up(self, prepared: PreparedProblem) -> None:
        """Compile the engine by running it on no chains."""
        if (key := (self.engine, prepared.spec, self.recorder)) in _WARMED_UP:
            return
        _WARMED_UP.add(key)
        shard = _Shard(Batch(prepared, np.arange(0), [0]), np.zeros((0, prepared.word_count), np.int64), np.zeros(0))
        with float64_scope():
            inputs = [prepared.constants], [self.engine.partition.chunk_capacity.make_empty_chunk()]
            constants, chunks = self.engine.put_arrays((self.stack_problems(inputs[0]), self.stack_problems(inputs[1])))
            _ShardRunner(self, [shard]).advance(constants, [_StackedChunk({}, chunks)])

    def stack_problems[T](self, items: Sequence[T]) -> T:
        """Stack pytrees to `problem_capacity`, repeating the last. A problem with no active chain computes nothing."""
        padded = [*items, *[items[-1]] * (self.engine.partition.problem_capacity - len(items))]
        return jax.tree.map(lambda *arrays: np.stack(arrays) if len(arrays) > 1 else arrays[0][None], *padded)

    def _split_into_shards(self, batch: Batch, values: RecordValues, shard_count: int) -> list[_Shard]:
        arrays = batch.chain_indices, batch.prepared.sample_initial_words(self.seed, batch.chain_indices), values
        parts = zip(*(np.array_split(array, shard_count) for array in arrays), strict=True)
        return [_Shard(batch._replace(chain_indices=chain_indices), *rest) for chain_indices, *rest in parts]

    def _prefetch_chunks(self, batches: Sequence[Batch]) -> Iterator[list[_StackedChunk]]:
        """Yield short chunks several at a time, so that a worker takes them without synchronising."""
        capacity = self.engine.partition.chunk_capacity
        pending, first_step, empty_chunk = [], 0, capacity.make_empty_chunk()
        for items in itertools.zip_longest(*(iterate_chunks(batch, capacity) for batch in batches)):
            chunks = self.stack_problems([item[1] if item else empty_chunk for item in items])
            end_steps = {i: item[0] for i, item in enumerate(items) if item}
            pending.append(_StackedChunk(end_steps, self.engine.put_arrays(chunks)))
            byte_count = len(pending) * sum(array.nbytes for array in jax.tree.leaves(chunks))
            if byte_count >= _PREFETCH_BYTES or max(end_steps.values()) - first_step >= STEP_ALIGNMENT:
                yield pending
                pending, first_step = [], max(end_steps.values())
        if pending:
            yield pending


class _ShardRunner:
    """One shard of each stacked problem.

    They take memory only from their first chunk to their last, so short runs reuse the same pages.
    """

    def __init__(self, executor: Executor, shards: Sequence[_Shard]) -> None:
        self._executor, self._shards, self._spec = executor, shards, shards[0].batch.prepared.spec
        self._rows: list[np.ndarray] = []
        self._states: ChainState | None = None

    def advance(self, constants: Constants, chunks: list[_StackedChunk]) -> None:
        """Take `chunks`, and record the chains at each record step."""
        engine = self._executor.engine
        advance_chains = compile_advance(engine.backend, engine.devices, self._spec, self._executor.recorder)
        with float64_scope():
            states = self._start_chains() if self._states is None else self._states
            for end_steps, stacked in chunks:
                for i, step in end_steps.items():
                    states = self._apply_coarse_values(states, i, step)
                states = jax.block_until_ready(advance_chains(Inputs(constants, stacked, self._active_counts), states))
                for i, step in end_steps.items():
                    self._record_values(states, i, step)
        self._states = states
        if all(step == self._shards[i].batch.record_steps[-1] for i, step in end_steps.items()):
            self._executor.buffer_pool.put(states.memory)  # type: ignore[arg-type]
            self._states = None

    def _start_chains(self) -> ChainState:
        executor, engine, partition = self._executor, self._executor.engine, self._executor.engine.partition
        shape = partition.problem_capacity, partition.shard_capacity, self._shards[0].words.shape[1]
        words, active_counts = np.zeros(shape, np.int64), np.zeros((shape[0], len(engine.devices)), np.int32)
        for i, shard in enumerate(self._shards):
            rows, active_counts[i] = engine.assign_rows(len(shard.words))
            words[i, rows] = shard.words
            self._rows.append(rows)
        try:
            buffer = executor.buffer_pool.get_nowait()
        except Empty:
            buffer = None
        memory = executor.stack_problems([shard.batch.prepared.initial_memory for shard in self._shards])
        state = ChainState(memory[:, None], words, executor.recorder.make_initial_statistics())
        states, self._active_counts = engine.start_chains(state, active_counts, buffer)
        return states

    def _apply_coarse_values(self, states: ChainState, problem_index: int, step: int) -> ChainState:
        """Start from the sups that a coarse pass reached by the next record step. No smaller distance is needed."""
        batch, _, values = self._shards[problem_index]
        if batch.coarse_values is None:
            return states
        statistics, index = np.array(states.statistics), (problem_index, self._rows[problem_index])
        statistics[index] = statistics[index].clip(min=values[:, bisect.bisect_left(batch.record_steps, step)])
        return states._replace(statistics=self._executor.engine.put_arrays(statistics, by_chain=True))

    def _record_values(self, states: ChainState, problem_index: int, step: int) -> None:
        batch, _, values = self._shards[problem_index]
        if not (columns := np.flatnonzero(np.equal(batch.record_steps, step))).size:
            return
        current = self._executor.recorder.read_values(states)[problem_index, self._rows[problem_index]]
        if not np.isfinite(current).all():
            raise ChainOverflowError(batch.n, int(batch.chain_indices[np.isfinite(current).all(1).argmin()]), step)
        values[:, columns] = current[:, None]
