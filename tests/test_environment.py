"""JAX options, resource limits and NumPy input types must not change results."""

import contextlib
import json
import math
import os
import resource

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, make_single_state_mdp, spawn_process, wait_for_process

import acjax
from acjax import checks, precision, resources
from acjax.callbacks import call_on_host

NON_DEFAULT_OPTIONS = {
    "JAX_NUMPY_DTYPE_PROMOTION": "strict",
    "JAX_NUMPY_RANK_PROMOTION": "raise",
    "JAX_DEFAULT_MATMUL_PRECISION": "BF16_BF16_F32",
    "JAX_DEFAULT_PRNG_IMPL": "rbg",
    "JAX_THREEFRY_PARTITIONABLE": "0",
    "JAX_RANDOM_SEED_OFFSET": "7",
    "JAX_RANDOM_NORMAL_MODE": "highest",
    "JAX_LEGACY_RANDOM_UNIFORM": "0",
    "JAX_LEGACY_PRNG_KEY": "error",
    "JAX_DISABLE_JIT": "1",
    "JAX_DEBUG_NANS": "1",
    "JAX_DEBUG_INFS": "1",
    "JAX_DEBUG_KEY_REUSE": "1",
    "JAX_CHECK_TRACER_LEAKS": "1",
    "JAX_TRANSFER_GUARD": "disallow",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "sweep forest --n 20 --chains 4 --predict",
        "simulate forest --algorithm regularized --regularizer tsallis --n 20 --chains 4",
        "bandit --iterations 20 --runs 4",
        "inspect garnet:states=100",
    ],
)
def test_jax_options_do_not_change_results(command):
    outputs = []
    for environment in ({}, NON_DEFAULT_OPTIONS):
        status, out, err = wait_for_process(spawn_process(*command.split(), "--json", **environment))
        assert status == 0, err
        outputs.append(json.loads(out))
    assert outputs[0] == outputs[1]


def test_scope_restores_the_callers_options():
    with jax.numpy_rank_promotion("raise"), jax.enable_x64(False):
        with precision.float64_scope():
            assert (jnp.ones((2, 2)) + jnp.ones(2)).dtype == np.float64
        assert jnp.ones(2).dtype == np.float32
        with pytest.raises(ValueError, match="rank_promotion"):
            jnp.ones((2, 2)) + jnp.ones(2)


def test_scope_ignores_the_callers_mesh():
    with jax.set_mesh(jax.make_mesh((1,), ("data",), devices=jax.devices()[:1])):
        with precision.float64_scope():
            assert jax.sharding.get_abstract_mesh().empty
        assert jax.sharding.get_abstract_mesh().axis_names == ("data",)


@pytest.mark.slow
def test_sweep_runs_when_jax_platforms_excludes_the_cpu():
    """A second CPU client under another name stands in for JAX_PLATFORMS=cuda. The schedule needs a callback."""
    script = """
import math, jax, acjax
from jax._src import xla_bridge
xla_bridge.register_backend_factory("other", xla_bridge.make_cpu_client)
default_devices = jax.devices()
assert list(xla_bridge.backends()) == ["other"]
print(acjax.sweep(acjax.forest(), acjax.Sarsa(lambda t: math.exp(-t)), 100).mean[0])
assert jax.devices() == default_devices
"""
    status, output, errors = wait_for_process(spawn_process(program=("-c", script), JAX_PLATFORMS="other"))
    assert status == 0, errors
    expected = acjax.sweep(acjax.forest(), acjax.Sarsa(lambda t: jnp.exp(-t)), 100).mean[0]
    assert float(output) == pytest.approx(expected, rel=1e-6)


def test_callback_computes_in_float64():
    def divide_on_host(x):
        return x * call_on_host(lambda x: jnp.asarray(x) / 3, (), x)

    x = np.array([1.0, 2.0])
    with precision.float64_scope():
        assert_close(divide_on_host(jnp.asarray(2.0)), 4 / 3, 1e-15)
        values, derivatives = jax.jit(jax.vmap(jax.value_and_grad(divide_on_host)))(x)
    assert_close(values, x * x / 3, 1e-15)
    assert_close(derivatives, x / 3, 1e-15)  # the callback's result is a constant


def test_callback_is_mapped_over_any_axis():
    def subtract_on_host(x, y):
        return call_on_host(np.subtract, x.shape, x, y)

    x, y = np.arange(6.0).reshape(2, 3), np.array([0.1, 0.2])
    with precision.float64_scope():
        assert_close(jax.jit(jax.vmap(subtract_on_host, (1, None)))(x, y), x.T - y, 0)


@pytest.fixture
def proc_directory(tmp_path, monkeypatch):
    """An empty /proc/self, on a machine with 64 cores and no Slurm."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "ACJAX_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(resources, "_PROC_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    return tmp_path


@pytest.mark.parametrize(
    "files",
    [
        {
            "cgroup": "0::/job/step\n",
            "mountinfo": "1 0 0:1 / ROOT/v2 rw shared:4 - cgroup2 cgroup2 rw\n",
            "v2/job/memory.max": "200000000\n",
            "v2/job/cpu.max": "250000 100000\n",
            "v2/job/step/memory.max": "max\n",
            "v2/job/step/cpu.max": "max 100000\n",
        },
        {
            "cgroup": "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n",
            "mountinfo": "1 0 0:1 /docker/a ROOT/memory ro - cgroup cgroup rw,memory\n"
            "2 0 0:2 /docker ROOT/cpu ro - cgroup cgroup rw,cpu,cpuacct\n",
            "memory/memory.limit_in_bytes": "200000000\n",
            "cpu/cpu.cfs_quota_us": "-1\n",
            "cpu/cpu.cfs_period_us": "100000\n",
            "cpu/a/cpu.cfs_quota_us": "150000\n",
            "cpu/a/cpu.cfs_period_us": "50000\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_apply(proc_directory, files):
    for name, text in files.items():
        (path := proc_directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace("ROOT", str(proc_directory)))
    assert resources.get_cpu_count() == 3
    checks.validate_memory("The job", 1e8 / 8, "")
    with pytest.raises(ValueError, match=r"limit is 0\.1 GB \(half of the cgroup"):
        checks.validate_memory("The job", 1.01e8 / 8, "")


@pytest.mark.parametrize(
    "variables",
    [
        {"MEM_PER_NODE": "200", "CPUS_PER_TASK": "4", "CPUS_ON_NODE": "8"},
        {"MEM_PER_NODE": "0", "MEM_PER_CPU": "50", "CPUS_ON_NODE": "4"},
        {"MEM_PER_GPU": "100", "GPUS_ON_NODE": "2", "CPUS_ON_NODE": "4"},
    ],
)
def test_slurm_limits_apply(proc_directory, monkeypatch, variables):
    assert resources.get_cpu_count() == 64
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (resources.get_memory_limit().byte_count, resources.get_cpu_count()) == (100 * 2**20, 4)


@pytest.mark.parametrize(
    ("resource_id", "name"), [(resource.RLIMIT_DATA, "ulimit -d"), (resource.RLIMIT_AS, "ulimit -v")]
)
def test_ulimit_applies(proc_directory, monkeypatch, resource_id, name):
    monkeypatch.setattr(
        resource, "getrlimit", lambda key: (10**8 if key == resource_id else resource.RLIM_INFINITY,) * 2
    )
    with pytest.raises(ValueError, match=name):
        checks.validate_memory("The job", 1e7, "")


@pytest.mark.parametrize("text", ["4G", "nan", "-1", "0"])
def test_invalid_memory_variable_is_named(monkeypatch, text):
    monkeypatch.setenv("ACJAX_MEMORY_GB", text)
    with pytest.raises(ValueError, match=f"ACJAX_MEMORY_GB must be .* got '{text}'"):
        checks.validate_memory("The job", 1, "")


@pytest.mark.parametrize("wrap", [lambda row: row, lambda row: [row], lambda row: [([0, 0], row)]])
@pytest.mark.parametrize("is_masked", [True, False])
def test_masked_entries_are_rejected_at_any_depth(wrap, is_masked):
    values = wrap(np.ma.array([1, 9999], mask=[False, is_masked]))
    with pytest.raises(ValueError, match="rewards has masked") if is_masked else contextlib.nullcontext():
        assert checks.validate_finite_array("rewards", values).max() == 9999


def test_masked_scalar_is_rejected():
    with pytest.raises(ValueError, match="horizon must be a finite number"):
        checks.validate_number("horizon", np.ma.array(1.0, mask=True))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, jnp.float32])
def test_narrow_floats_are_read_as_decimals(dtype):
    assert checks.validate_positive("horizon", dtype(0.7)) == 0.7
    assert checks.validate_distinct_values("times", [dtype(0.7), 1, 1 / 3], 0).tolist() == [0.7, 1, 1 / 3]
    assert checks.validate_distinct_values("times", np.array([0.1, 0.7, 2**15], dtype), 0).tolist() == [0.1, 0.7, 2**15]


def test_float32_grids_and_counts_are_read_as_decimals():
    times = jnp.linspace(0.01, 1, 100, dtype=jnp.float32)
    assert checks.validate_distinct_values("times", times, 0).tolist() == [k / 100 for k in range(1, 101)]
    assert checks.validate_integer("steps", np.float32(1e12)) == 10**12
    assert checks.validate_number("t", np.float32(math.pi)) == 3.1415927


def test_float32_horizon_loses_no_step():
    """With one state and discount 0, Q_k = 1 - (1 - 1/N)^k; the error grows until t = 1, so its sup is at step 7."""
    result = acjax.sweep(make_single_state_mdp(0.0), acjax.Sarsa(), n=10, horizon=np.float32(0.7), chains=2)
    np.testing.assert_allclose(result.mean, math.exp(-0.7) - 0.9**7, rtol=1e-3)
