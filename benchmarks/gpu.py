"""On a GPU: both engines beside plain JAX, and the headline sweep."""

import time

import acjax
from acjax.results.canvas import save_figure
from benchmarks.timing import print_table, run_in_new_process


def _run_headline_sweep() -> tuple[float, str | None, str, str]:
    start_time = time.perf_counter()
    result = acjax.sweep(acjax.garnet(5, 3), n=[10**k for k in range(2, 8)], chains=4096, engine="kernel")
    return time.perf_counter() - start_time, result.engine, result.device, str(result.rate)


def report_gpu() -> None:
    """Print the throughput against the chain count and the MDP's size, and draw it to gpu.png."""
    header = "seconds, with compilation", "engine", "device", "fitted rate"
    print_table("4,096 chains on 5x3 at N = 1e2 to 1e7", header, [run_in_new_process(_run_headline_sweep)[0]])
    result = acjax.bench(chains=[256, 4096, 131_072, 262_144])
    summary = result.summary()
    print_table(summary.heading[0], list(summary.columns), summary.format_rows())
    save_figure(result.figure(), "gpu.png")
