"""The memory and CPU limits of this process: hardware, cgroups (containers), Slurm and ulimit."""

import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROC_DIRECTORY = Path("/proc/self")


class MemoryLimit(NamedTuple):
    """The bytes that the arrays of one job may use, and a description of the source of that limit."""

    byte_count: float
    source: str


def get_memory_limit() -> MemoryLimit:
    """Return ACJAX_MEMORY_GB if it is set, and otherwise half of the smallest limit on this process."""
    if text := os.environ.get("ACJAX_MEMORY_GB"):
        if (gigabytes := _parse_limit(text, default=None)) is None:
            raise ValueError(f"ACJAX_MEMORY_GB must be a number of gigabytes above 0, such as 4 or 0.5; got {text!r}.")
        return MemoryLimit(1e9 * gigabytes, "ACJAX_MEMORY_GB")
    import psutil

    limits = {
        "this machine's memory": psutil.virtual_memory().total,
        "the cgroup's memory limit": _read_cgroup_limits(_PROC_DIRECTORY)[0],
        "the Slurm allocation": _read_slurm_memory(),
    }
    if sys.platform != "win32":
        import resource

        for name, resource_id in (("ulimit -d", resource.RLIMIT_DATA), ("ulimit -v", resource.RLIMIT_AS)):
            if (limit := resource.getrlimit(resource_id)[0]) != resource.RLIM_INFINITY:
                limits[name] = limit
    source = min(limits, key=limits.__getitem__)
    return MemoryLimit(limits[source] / 2, f"half of {source}, unless ACJAX_MEMORY_GB is set")


def get_cpu_count() -> int:
    """Return the number of cores that the affinity mask, the cgroup's CPU quota and Slurm all allow."""
    slurm_cpu_count = _parse_limit(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", ""))
    return math.ceil(min(os.process_cpu_count() or 1, _read_cgroup_limits(_PROC_DIRECTORY)[1], slurm_cpu_count))


def _parse_limit[T](text: str, default: float | T = math.inf) -> float | T:
    """Return `text` as a positive number. Cgroups and Slurm write "max", -1 or 0 for no limit."""
    try:
        return value if (value := float(text)) > 0 else default
    except ValueError:
        return default


def _read_slurm_memory() -> float:
    """Return the bytes that Slurm allocated on this node. Not every cluster enforces them with a cgroup."""

    def read_variable(name: str) -> float:
        return _parse_limit(os.environ.get(f"SLURM_{name}", ""))

    per_unit = (read_variable(f"MEM_PER_{unit}") * read_variable(f"{unit}S_ON_NODE") for unit in ("CPU", "GPU"))
    return 2**20 * min(read_variable("MEM_PER_NODE"), *per_unit)


@functools.cache
def _read_cgroup_limits(proc_directory: Path) -> tuple[float, float]:
    """Return the smallest memory limit in bytes and CPU quota in cores, for cgroup v1 and v2."""
    memory = cores = math.inf
    for directory in _find_cgroup_directories(proc_directory):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            memory = min(memory, _parse_limit(_read_text(directory / name)))
        fields = [_read_text(directory / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
        if len(values := " ".join(fields).split()) == 2:  # the quota and the period
            cores = min(cores, _parse_limit(values[0]) / _parse_limit(values[1], default=1))
    return memory, cores


def _find_cgroup_directories(proc_directory: Path) -> Iterator[Path]:
    """Yield the directories of this process's cgroups and of their ancestors, whose limits also apply."""
    memberships = [line.split(":", 2)[1:] for line in _read_text(proc_directory / "cgroup").splitlines()]
    for line in _read_text(proc_directory / "mountinfo").splitlines():
        if " - cgroup" not in line:
            continue
        fields = line.split()
        mount_root, mount_point, options = fields[3], fields[4], fields[-1].split(",")
        for controllers, name in memberships:
            if controllers.split(",")[0] in options if controllers else " - cgroup2 " in line:
                path = PurePosixPath(name)
                # A container mounts its cgroup as the root of the hierarchy.
                relative_path = path.relative_to(mount_root) if path.is_relative_to(mount_root) else PurePosixPath()
                yield from (Path(mount_point, ancestor) for ancestor in (relative_path, *relative_path.parents))


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
