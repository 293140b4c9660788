"""Benchmarks of the command line and of file input and output."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import acjax
from acjax.experiments.bench import make_workload
from benchmarks.timing import print_table, run_in_new_process, time_call, time_first_and_later


def report_commands() -> None:
    """Time each command with a cold and then a warm compilation cache."""
    lines = ["--help", "sweep", "sweep gym:Taxi-v4 --n 1e3,1e4 --chains 1024", "simulate", "limit", "predict"]
    lines += ["convergence", "fluctuations", "two-timescale", "inspect", "bandit", "plot a.nc", "rerun a.nc"]
    lines += ["sweep garnet:states=2000,actions=4", "bench --shapes 13x7 --chains 256"]

    def time_command(line: str) -> tuple:
        with tempfile.TemporaryDirectory() as directory:
            result.save(Path(directory, "a.nc"))
            command = [sys.executable, "-m", "acjax", *line.split()]
            env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path(directory, "cache"))}
            run = functools.partial(subprocess.run, command, env=env, cwd=directory, check=True, capture_output=True)
            return f"`acjax {line}`", *time_first_and_later(run, 1)

    result = acjax.sweep(acjax.riverswim())
    print_table("Commands", ("command", "cold (s)", "again (s)"), map(time_command, lines))


def _time_large_sweep() -> float:
    return time_call(lambda: acjax.sweep(make_workload("5x3x5"), n=1e6, chains=10_000))


def report_files() -> None:
    """Measure CSV loading, checkpointing, and the peak memory of a large sweep."""

    def generate_rows(directory: Path) -> Iterator[tuple]:
        for states in (1000, 10_000):
            rows = acjax.garnet(states, 10, 10).outcomes.to_rows()
            header = "state,action,next_state,probability,reward"
            np.savetxt(
                directory / "a.csv", np.column_stack(rows[:5]), "%d,%d,%d,%.17g,%.17g", header=header, comments=""
            )
            yield (
                f"load a CSV of {len(rows.state):,} rows",
                f"{time_call(lambda: acjax.load_mdp(directory / 'a.csv')):.2f} s",
            )
        run = functools.partial(acjax.sweep, make_workload("5x3x5"), n=[1e3, 1e4, 1e5, 1e6], chains=512)
        run(n=10, out=directory / "a.nc")
        without_out, with_out = np.min(
            [[time_call(run), time_call(lambda: run(out=directory / "a.nc", overwrite=True))] for _ in range(3)], 0
        )
        yield (
            "a sweep without and with `out=`",
            f"{without_out:.2f} s, {with_out:.2f} s ({with_out / without_out - 1:+.1%})",
        )
        yield (
            "10,000 chains on 5x3 at N = 1e6, T = 1",
            "{:.0f} s, peak {:.0f} MB".format(*run_in_new_process(_time_large_sweep)),
        )

    with tempfile.TemporaryDirectory() as directory:
        print_table("Files and memory", ("task", "measured"), generate_rows(Path(directory)))
