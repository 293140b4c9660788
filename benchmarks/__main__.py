"""Run a section of the benchmarks, and print its tables as Markdown."""

import argparse
import platform

import jax

from acjax.resources import get_cpu_count
from benchmarks import commands, coverage, functions, gpu, solvers, sweeps

CPU_SECTIONS = {
    "workloads": sweeps.report_workloads,
    "sizes": sweeps.report_sizes,
    "growth": sweeps.report_growth,
    "algorithms": sweeps.report_algorithms,
    "solvers": solvers.report_solvers,
    "experiments": functions.report_experiments,
    "functions": functions.report_functions,
    "commands": commands.report_commands,
    "files": commands.report_files,
}
SECTIONS = CPU_SECTIONS | {"coverage": coverage.report_coverage, "gpu": gpu.report_gpu}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("section", nargs="?", default="workloads", choices=[*SECTIONS, "cpu"])
    section = parser.parse_args().section
    print(f"{get_cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, jax {jax.__version__}")
    for name in CPU_SECTIONS if section == "cpu" else [section]:
        SECTIONS[name]()
