"""Timing, and Markdown tables."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor


def time_call(function: Callable[[], object]) -> float:
    """Return the duration of one call in seconds."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_first_and_later(function: Callable[[], object], repeat_count: int = 2) -> tuple[float, float]:
    """Return the seconds of the first call, and the minimum over `repeat_count` later calls."""
    return time_call(function), min(time_call(function) for _ in range(repeat_count))


def _call_with_peak_memory[T](function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    result = function(*arguments)
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def run_in_new_process[T](function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    """Return the result, and the process's peak memory in MB. Nothing is compiled beforehand."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_call_with_peak_memory, function, *arguments).result()


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    """Print a Markdown table, flushing after each row."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        cells = (cell if isinstance(cell, str) else f"{cell:,.0f}" if cell >= 1000 else f"{cell:.3g}" for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
