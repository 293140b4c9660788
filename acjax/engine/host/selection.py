"""Choosing a back end. A kernel can be miscompiled without failing, so each is first compared with the scan."""

import dataclasses
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from acjax import checks
from acjax.algorithms.schedules import PowerLaw
from acjax.engine.backends.cpu_scan import CpuScan
from acjax.engine.backends.gpu_scan import GpuScan
from acjax.engine.backends.interface import Backend
from acjax.engine.backends.scalarize import UnsupportedOperationError
from acjax.engine.chain.recorders import Recorder, SupErrorRecorder
from acjax.engine.chain.state import PreparedProblem
from acjax.engine.host import sharding
from acjax.engine.host.chunks import Batch
from acjax.engine.host.distributed import reduce_min
from acjax.engine.host.executor import ChainOverflowError, Executor
from acjax.engine.host.partition import plan_partition
from acjax.engine.host.sharding import Devices, Engine
from acjax.engine.host.windows import compute_chords
from acjax.ir.problem import Problem
from acjax.ir.step_sizes import evaluate_schedules

ENGINES = ("auto", "scan", "kernel")
_MAX_AUTO_ROW_WIDTH = 128  # the kernel unrolls rows, so wider ones take long to compile
_CHECK_CHAINS_PER_DEVICE = 300  # several thread blocks
_CHECK_N, _CHECK_RECORD_STEPS, _CHECK_WINDOW_STEPS = 1e4, [70, 150, 200], 23
_CHECK_RTOL = 1e-8
_FAILURES: dict[tuple[object, ...], str | None] = {}  # one entry for each compiled kernel
_REPORTED_FAILURES: set[str] = set()


def select_engine(requested: str, prepared: PreparedProblem, recorder: Recorder, chain_count: int) -> Engine:
    """Return the kernel if it is requested or preferred, and passes its check in every process. Otherwise the scan."""
    devices, spec = sharding.get_local_devices(), prepared.problem.spec
    row_width = max([spec.action_count, *(table.shape[-1] for table in spec.tables if table.shape)])
    requested = checks.validate_choice("engine", requested, ENGINES)
    if requested == "kernel" or (requested == "auto" and row_width <= _MAX_AUTO_ROW_WIDTH):
        failure = sharding.get_unsupported_reason(devices[0])
        if gpu := sharding.get_kernel_target(devices[0]):
            from acjax.engine.backends.gpu_kernel import GpuKernel  # slow to import

            kernel = _make_engine(GpuKernel(gpu), devices, prepared, recorder, chain_count)
            failure = _find_kernel_failure(kernel, prepared, recorder)
        if reduce_min(int(failure is None)):
            return kernel
        failure = failure or "it failed in another process"
        if requested == "kernel":
            raise ValueError(f'The kernel engine cannot run here: {failure}. Use engine="auto" or "scan".')
        if gpu and failure not in _REPORTED_FAILURES:
            _REPORTED_FAILURES.add(failure)
            warnings.warn(
                f"Using the scan engine, which is slower, instead of the GPU kernel: {failure}.", stacklevel=5
            )
    return _make_engine(_make_scan(devices, recorder, GpuScan()), devices, prepared, recorder, chain_count)


def _make_scan(devices: Devices, recorder: Recorder, gpu_scan: GpuScan) -> Backend:
    """On a CPU, skip the l1 and max norms if one costs so many steps that a second pass is faster."""
    is_expensive = recorder.spec.parameter_count > 100 * (recorder.spec.action_count + 4)
    skips_norms = is_expensive and isinstance(recorder, SupErrorRecorder) and recorder.norm in ("l1", "max")
    return CpuScan(skips_norms) if devices[0].platform == "cpu" else gpu_scan


def _make_engine(
    backend: Backend, devices: Devices, prepared: PreparedProblem, recorder: Recorder, count: int
) -> Engine:
    return Engine(backend, devices, plan_partition(backend, devices, prepared, recorder.line_size, count))


def _find_kernel_failure(kernel: Engine, prepared: PreparedProblem, recorder: Recorder) -> str | None:
    """Return why the numbers of `kernel` cannot be used, or None. Each compiled kernel is checked once."""
    key = kernel, prepared.spec, recorder
    if key not in _FAILURES:
        try:
            _FAILURES[key] = _compare_with_scan(kernel, prepared, recorder)
        except ChainOverflowError:  # this depends on the values, so it is not cached
            return "the chains that compare it with the scan are not finite"
        except UnsupportedOperationError as error:
            _FAILURES[key] = str(error)
        except Exception as error:  # Pallas, MLIR, XLA and the driver each raise their own types
            summary = str(error).strip().partition("\n")[0][:300]
            _FAILURES[key] = f"it failed to compile or run ({type(error).__name__}: {summary})"
    return _FAILURES[key]


def _compare_with_scan(kernel: Engine, prepared: PreparedProblem, recorder: Recorder) -> str | None:
    """Run every stacked problem over several thread blocks, chunks and windows, on both back ends."""
    partition, problem = kernel.partition, _replace_schedules(prepared.problem)
    chain_indices = np.arange(min(partition.shard_capacity, _CHECK_CHAINS_PER_DEVICE * len(kernel.devices)))
    windows = _CheckWindows(problem, recorder.norm) if isinstance(recorder, SupErrorRecorder) else None
    prepared = dataclasses.replace(prepared, problem=problem)
    batches = [
        Batch(prepared.replace_n(_CHECK_N + 1e3 * i), chain_indices, _CHECK_RECORD_STEPS, windows)
        for i in range(partition.problem_capacity)
    ]
    scan = _make_scan(kernel.devices, recorder, GpuScan(unroll_factor=1))  # which compiles fastest
    scan_executor = Executor(_make_engine(scan, kernel.devices, prepared, recorder, len(chain_indices)), recorder, 0)
    with ThreadPoolExecutor(1) as pool:  # the two compile in parallel
        task = pool.submit(Executor(kernel, recorder, 0).run_batches, batches)
        expected = np.array([scan_executor.run_batches([batch])[0] for batch in batches])
        actual = np.array(task.result())
    largest_change = np.abs(expected - (0 if windows else problem.initial_values)).max()
    tolerance = _CHECK_RTOL * largest_change + 1e-13 * np.abs(problem.initial_values).sum()
    if mismatch_count := (np.abs(actual - expected) > tolerance).any((2, 3)).sum():
        return (
            f"it disagrees with the scan on {mismatch_count} of {len(batches) * len(chain_indices)} test chains, "
            f"with jax {jax.__version__} on this {kernel.devices[0].device_kind}"
        )
    return None


def _replace_schedules(problem: Problem) -> Problem:
    """Make every table move, even one whose rate is 0 in this run, since the verdict also serves later runs."""
    values, table_count = evaluate_schedules(problem.schedules, np.zeros(1))[0], len(problem.spec.tables)
    rates = [PowerLaw(min(value, 1.0) or 1.0, delay=0.01) for value in values[:table_count]]
    return dataclasses.replace(problem, schedules=(*rates, *(PowerLaw(value, 0.0) for value in values[table_count:])))


class _CheckWindows:
    """Short `Windows` along an arbitrary curve, which replaces the ODE so that the check need not wait for it."""

    def __init__(self, problem: Problem, norm: str) -> None:
        self._problem, self._norm, size = problem, norm, problem.spec.parameter_count
        rates = problem.expand_per_table(evaluate_schedules(problem.schedules, np.zeros(1))[0])
        self._direction = rates * np.abs(problem.model.reward).max() * np.cos(np.arange(size)) / size

    def iterate_edges(self) -> Iterator[np.ndarray]:
        yield np.arange(0, _CHECK_RECORD_STEPS[-1], _CHECK_WINDOW_STEPS)

    def compute_lines(self, edges: np.ndarray) -> np.ndarray:
        def evaluate_curve(steps: np.ndarray) -> np.ndarray:
            return self._problem.initial_values + np.outer(np.expm1(10 * steps / _CHECK_N) / 10, self._direction)

        return compute_chords(self._problem.spec, self._norm, evaluate_curve, edges)
