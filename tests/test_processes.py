"""Subprocess tests of signals, multiple devices and multiple hosts. All run on the CPU, and listen only on loopback."""

import functools
import json
import signal
import socket
import time

import jax
import pytest
from cases import spawn_process, wait_for_process

import acjax

SWEEP = ("sweep", "forest", "--n", "1e2,1e3,2e3", "--chains", 101, "--json")
pytestmark = pytest.mark.slow

# Runs the command line, but never finishes the batch after the first save, whatever the machine's speed.
BLOCKING_PROGRAM = """
import os, sys, time
from acjax.cli.main import main
from acjax.engine.host import exchange
from acjax.experiments.progress import ProgressCounter

def block_after_first_save(self, steps, report=ProgressCounter.__call__):
    time.sleep(1)  # longer than the delay before the first save
    while os.path.exists(sys.argv[sys.argv.index("--out") + 1]):
        report(self, 0)
        time.sleep(0.05)

ProgressCounter.__call__ = block_after_first_save
exchange._HEARTBEAT_TIMEOUT_SECONDS = 10
main()
"""
# Calls the library after `jax.distributed.initialize`. Its arguments are the address, the index and some code.
LIBRARY_PROGRAM = """
import sys, time, jax, numpy as np, acjax
from acjax.engine.host import distributed, exchange
from acjax.engine.host.chunks import Batch

address, index = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address)
exec(sys.argv[3])
"""


@pytest.fixture
def start_process():
    """Start processes on the CPU, and kill those that a failed test leaves running."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children would ignore it
    processes = []

    def start_and_record(*arguments, **options):
        processes.append(spawn_process(*arguments, JAX_PLATFORMS="cpu", **options))
        return processes[-1]

    yield start_and_record
    for process in processes:
        process.kill()


@pytest.fixture
def start_hosts(start_process):
    def start_both(*command, **options):
        cluster = ("--coordinator", find_free_address(), "--processes", 2)
        return [start_process(*command, *cluster, "--process-id", i, **options) for i in range(2)]

    return start_both


@functools.cache
def compute_expected_sweep():
    with jax.default_device(jax.devices("cpu")[0]):
        return acjax.sweep(acjax.forest(), n=[100, 1000, 2000], chains=101)


def assert_prints_expected_sweep(process):
    status, out, err = wait_for_process(process)
    assert status == 0, err
    assert json.loads(out) == compute_expected_sweep().to_dict()


def wait_for_file(path, process):
    deadline = time.monotonic() + 240
    while not path.exists():
        assert process.poll() is None and time.monotonic() < deadline, wait_for_process(process)
        time.sleep(0.01)


def find_free_address():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_killed_sweep_resumes_to_an_identical_result(signal_number, status, tmp_path, start_process):
    process = start_process(*SWEEP, "--out", path := tmp_path / "a.nc", program=("-c", BLOCKING_PROGRAM))
    wait_for_file(path, process)
    process.send_signal(signal_number)
    assert wait_for_process(process)[0] == status
    assert acjax.load_result(path).settings["unfinished"]
    assert_prints_expected_sweep(start_process(*SWEEP, "--out", path))
    assert acjax.load_result(path) == compute_expected_sweep()


def test_multiple_devices_match_one_device(start_process):
    assert_prints_expected_sweep(start_process(*SWEEP, JAX_NUM_CPU_DEVICES="3"))


def test_two_hosts_match_one_host_and_resume_after_one_is_killed(tmp_path, start_hosts):
    first, second = start_hosts(*SWEEP, "--out", path := tmp_path / "a.nc", program=("-c", BLOCKING_PROGRAM))
    wait_for_file(path, first)
    second.kill()
    status, _, err = wait_for_process(first)
    assert status == 1
    assert "Another host of this job has stopped (process 1 sent no heartbeat" in err

    first, second = start_hosts(*SWEEP, "--out", path)
    assert_prints_expected_sweep(first)
    assert wait_for_process(second)[:2] == (0, "")
    assert acjax.load_result(path) == compute_expected_sweep()


def test_sigterm_stops_a_distributed_sweep(tmp_path, start_hosts):
    processes = start_hosts(*SWEEP, "--out", path := tmp_path / "a.nc", program=("-c", BLOCKING_PROGRAM))
    wait_for_file(path, processes[0])
    for process in processes:
        process.terminate()
    assert wait_for_process(processes[0])[0] == -signal.SIGTERM
    assert wait_for_process(processes[1])[0] != 0
    assert acjax.load_result(path).settings["unfinished"]


def test_open_mpi_5_ranks_with_unequal_device_counts_match_one_process(start_process):
    command = (*SWEEP, "--coordinator", find_free_address())
    first, second = [
        start_process(
            *command,
            OMPI_COMM_WORLD_SIZE="2",
            OMPI_COMM_WORLD_RANK=str(rank),
            OMPI_COMM_WORLD_LOCAL_RANK=str(rank),
            JAX_NUM_CPU_DEVICES=str(1 + 2 * rank),
        )
        for rank in range(2)
    ]
    assert_prints_expected_sweep(first)
    assert wait_for_process(second)[:2] == (0, "")


@pytest.mark.parametrize("failing_index", [0, 1])
def test_error_in_one_process_stops_both_with_its_message(failing_index, start_process):
    """`finish` times out before the 300 s that JAX's shutdown barrier would wait."""
    cluster = ("--coordinator", find_free_address(), "--processes", 2)
    models = ["missing.csv" if i == failing_index else "forest" for i in range(2)]
    processes = [start_process("sweep", model, *cluster, "--process-id", i) for i, model in enumerate(models)]
    for i, process in enumerate(processes):
        status, _, err = wait_for_process(process)
        assert status == (2 if i == failing_index else 1), err
        assert "missing.csv: No such file" in err


def run_library_job(start_process, code):
    address = find_free_address()
    processes = [start_process(address, i, code, program=("-c", LIBRARY_PROGRAM)) for i in range(2)]
    return [wait_for_process(process) for process in processes]


def test_exception_in_one_python_process_stops_the_other(start_process):
    first, second = run_library_job(start_process, "jax.devices(); 1 / (1 - index); distributed.reduce_min(1)")
    assert (first[0], second[0]) == (1, 1)
    assert "Another host of this job has stopped (process 1 exited)" in first[2]


def test_exchange_waits_for_a_slow_process_and_propagates_value_errors(start_process):
    code = """
exchange._FRAGMENT_BYTES, exchange._HEARTBEAT_TIMEOUT_SECONDS = 4, 5
for content in (b"", b"1234", b"123456789"):
    assert exchange.gather_bytes(content * index) == [b"", content]

def run_batches(batches):
    time.sleep(7 * index)  # longer than the heartbeat timeout
    if index:
        raise ValueError("shard 1 failed")
    return [np.zeros(1)]

batches = [Batch(None, np.arange(3), [1])]
try:
    distributed.run_on_all_processes(run_batches, batches)
except ValueError as error:
    print(error, distributed.run_on_all_processes(lambda shards: [shards[0].chain_indices / 4], batches)[0].tolist())
"""
    for status, out, err in run_library_job(start_process, code):
        assert (status, out) == (0, "shard 1 failed [0.0, 0.25, 0.5]\n"), err
