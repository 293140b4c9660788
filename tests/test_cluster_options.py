"""What --distributed passes to `jax.distributed.initialize`, which is a mock here: nothing opens a connection."""

import importlib.util
import os
from unittest import mock

import jax
import pytest

from acjax.cli.cluster import Cluster

ADDRESS = "127.0.0.1:1234"
SLURM = {
    "SLURM_JOB_ID": "1",
    "SLURM_STEP_NODELIST": "127.0.0.1",
    "SLURM_NTASKS": "8",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
}
OPEN_MPI_5 = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_LOCAL_RANK": "2"}


@pytest.fixture(autouse=True)
def initialize(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    monkeypatch.setattr(jax.config, "update", initialize.update_config)
    monkeypatch.setattr("acjax.engine.host.exchange.gather_bytes", mock.Mock())
    monkeypatch.setattr("acjax.engine.host.exchange.add_failure_callback", mock.Mock())
    return initialize


def join_job(environment, **options):
    with mock.patch.dict(os.environ, environment, clear=True):
        Cluster(distributed=True, **options)


@pytest.mark.parametrize(
    ("environment", "options", "expected", "method"),
    [
        ({}, {"coordinator": ADDRESS, "processes": 2, "process_id": 0}, (ADDRESS, 2, 0, None), "deactivate"),
        (SLURM, {"coordinator": ADDRESS}, (ADDRESS, 8, 5, [1]), "deactivate"),
        (SLURM | OPEN_MPI_5, {"coordinator": ADDRESS}, (ADDRESS, 4, 3, [2]), "deactivate"),
        (SLURM, {}, (None, 8, 5, [1]), "slurm"),
        (OPEN_MPI_5 | {"OMPI_MCA_orte_hnp_uri": "0.0;tcp://127.0.0.1:1"}, {}, (None, 4, 3, [2]), "ompi"),
    ],
)
def test_detection_is_limited_to_the_launcher(initialize, environment, options, expected, method):
    join_job(environment, **options)
    assert initialize.call_args.args == expected
    assert initialize.call_args.kwargs["cluster_detection_method"] == method
    initialize.update_config.assert_any_call("jax_enable_preemption_service", False)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "1"}, [0]),
        ({"SLURM_GPUS_PER_TASK": "1"}, [0]),
        ({"SLURM_GPUS_PER_TASK": "a100:2", "CUDA_VISIBLE_DEVICES": "2,3"}, [0, 1]),
        ({"SLURM_GPUS_PER_TASK": "2", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [2, 3]),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [1]),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7", "JAX_LOCAL_DEVICE_IDS": "0,3"}, [0, 3]),
    ],
)
def test_second_task_of_a_node_gets_visible_gpus(initialize, environment, expected):
    join_job(SLURM | environment, coordinator=ADDRESS)
    assert initialize.call_args.args[3] == expected


@pytest.mark.parametrize(
    ("environment", "options", "message"),
    [
        ({}, {}, "found no job to join"),
        ({}, {"coordinator": ADDRESS, "processes": 2}, "found no job to join"),
        ({}, {"coordinator": ADDRESS, "processes": 2, "process_id": 2}, "below --processes"),
        (SLURM, {"coordinator": "127.0.0.1"}, "must be HOST:PORT"),
        (OPEN_MPI_5, {}, "Add --coordinator .* or install mpi4py"),
    ],
)
def test_invalid_job_is_rejected(initialize, monkeypatch, environment, options, message):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=message):
        join_job(environment, **options)
    initialize.assert_not_called()
