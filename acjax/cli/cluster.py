"""Joining the other processes of a Slurm, Open MPI or manually started job."""

import importlib.util
import os
import re
import sys
from typing import Annotated, NamedTuple

from acjax.cli.options import make_option
from acjax.cli.streams import print_message

_HEARTBEAT_SECONDS = 60
_EXIT_TIMEOUT_SECONDS = 5.0


class _Launcher(NamedTuple):
    """A cluster detection method of JAX, and the environment variables that describe a process under it."""

    method: str
    count_variable: str
    index_variable: str
    local_index_variable: str
    other_variables: tuple[str, ...] = ()


# Open MPI comes first, since its processes inherit Slurm's variables when mpirun runs inside an allocation.
_LAUNCHERS = (
    _Launcher("ompi", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    _Launcher("slurm", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID", ("SLURM_JOB_ID", "SLURM_STEP_NODELIST")),
)


class Cluster:
    """The options of a distributed job. The constructor joins the job, so it must run before JAX starts a back end."""

    def __init__(
        self,
        distributed: Annotated[bool, make_option("Run as one process of a Slurm or MPI job.", "--distributed")] = False,
        coordinator: Annotated[str | None, make_option("Process 0's HOST:PORT; Slurm needs none.")] = None,
        processes: Annotated[int | None, make_option("Without a scheduler: the number of processes.")] = None,
        process_id: Annotated[int | None, make_option("Without a scheduler: this process's index.")] = None,
    ) -> None:
        if distributed or (coordinator, processes, process_id) != (None, None, None):
            _join_job(coordinator, processes, process_id)


def _join_job(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    launcher = next((item for item in _LAUNCHERS if os.environ.keys() >= {*item[1:4], *item.other_variables}), None)
    if launcher:
        processes = int(os.environ[launcher.count_variable]) if processes is None else processes
        process_id = int(os.environ[launcher.index_variable]) if process_id is None else process_id
    address = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    if processes is None or process_id is None or not (address or launcher):
        raise ValueError(
            "--distributed found no job to join. Start it with srun or mpirun, or pass every process "
            "--coordinator HOST:PORT, --processes and a distinct --process-id."
        )
    if not 0 <= process_id < processes:
        raise ValueError(f"--process-id must be at least 0 and below --processes ({processes}), got {process_id}.")
    if address and not ((match := re.fullmatch(r".+:(\d+)", address)) and 0 < int(match[1]) < 2**16):
        raise ValueError(f"--coordinator must be HOST:PORT, with a port from 1 to 65535; got {address!r}.")
    is_open_mpi_5 = launcher and launcher.method == "ompi" and "OMPI_MCA_orte_hnp_uri" not in os.environ
    if is_open_mpi_5 and not address and importlib.util.find_spec("mpi4py") is None:
        raise ValueError(
            "Open MPI 5 does not publish the address of rank 0. Add --coordinator HOST:PORT, with rank 0's host "
            "and a free port, or install mpi4py."
        )
    import jax

    from acjax.engine.host.exchange import add_failure_callback, gather_bytes

    jax.config.update("jax_enable_preemption_service", False)  # its SIGTERM handler only sets a flag
    jax.config.update("jax_cpu_collectives_implementation", None)  # acjax uses none, so open no ports for them
    jax.distributed.initialize(
        address,
        processes,
        process_id,
        _select_device_ids(int(os.environ[launcher.local_index_variable])) if launcher else None,
        # Without a method JAX tries every kind of cluster, and some of those query the network.
        cluster_detection_method=launcher.method if launcher and not address else "deactivate",
        coordinator_bind_address=coordinator,  # listen only on this address, not on every interface
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )
    if process_id:  # it has nothing to save, so it need not finish a compilation or an ODE solve
        add_failure_callback(_exit_after_failure)
    gather_bytes(b"")  # the first exchange starts the heartbeats


def _exit_after_failure(error: ConnectionAbortedError) -> None:
    print_message("Error", error)
    exit_job(1, "stopped after another process")


def _select_device_ids(local_index: int) -> list[int] | None:
    """Return this task's GPUs as indices into the visible ones. JAX's default, `local_index`, may not be visible."""
    if text := os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return [int(item) for item in text.split(",")]
    per_task_text = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # "1" or "a100:1"
    gpus_per_task = int(per_task_text) if per_task_text.isdecimal() else 1
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return sorted({(local_index * gpus_per_task + i) % len(visible.split(",")) for i in range(gpus_per_task)})
    return list(range(gpus_per_task)) if per_task_text else [local_index]


def _get_process_index() -> int | None:
    """Return this process's index in a distributed job, or None, without importing JAX or starting a back end."""
    module = sys.modules.get("jax._src.distributed")
    return module.global_state.process_id if module and module.is_initialized() else None


def is_first_process() -> bool:
    """Return whether this process prints and writes the files."""
    return not _get_process_index()


def exit_job(status: int, reason: str) -> None:
    """Stop a distributed job and exit. An orderly exit would wait up to 300 s for the other processes."""
    if _get_process_index() is not None:
        from acjax.engine.host.exchange import announce_stop

        # Process 0 hosts the coordinator, without which the others abort before they can print the reason.
        announce_stop(reason, _EXIT_TIMEOUT_SECONDS if is_first_process() else 0)
        os._exit(status)
