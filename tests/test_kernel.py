"""The GPU engines: on the emulator under `make test-kernel`, and on a GPU under `make test-gpu`."""

import contextlib
import functools
import json
import os
import re
import warnings
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import (
    BUILTIN_NAMES,
    EPISODIC,
    TESTS_DIRECTORY,
    load_case,
    lower_backend,
    make_builtin_algorithms,
    spawn_process,
    wait_for_process,
)

import acjax
from acjax.engine.backends import scalarize
from acjax.engine.backends.gpu_scan import GpuScan
from acjax.engine.chain.state import prepare_problem
from acjax.engine.host import partition, selection, sharding
from acjax.ir.lowering import lower_algorithm
from acjax.precision import float64_scope

GPU_NAMES = ["T4", "A100", "L4", "H100", "B200"]
emulated = pytest.mark.emulated


def clear_kernel_caches():
    sharding.compile_advance.cache_clear()
    selection._FAILURES.clear()
    selection._REPORTED_FAILURES.clear()


@contextlib.contextmanager
def use_emulator(gpu_name):
    from gpu_emulator.emulator import emulate_gpu

    clear_kernel_caches()
    try:
        with emulate_gpu(gpu_name) as compiled_kernels:
            yield compiled_kernels
    finally:
        clear_kernel_caches()


@pytest.fixture(params=[pytest.param("emulated", marks=emulated), "real"])
def any_gpu(request):
    if request.param == "real":
        yield request.getfixturevalue("gpu")
    else:
        with use_emulator("H100"):
            yield


def run_on_cpu(experiment):
    with jax.default_device(jax.devices("cpu")[0]):
        return experiment(engine="scan")


def assert_sweeps_agree(mdp, algorithm=None, norm="l2", n=(100, 5000), chains=150):
    """Every chain agrees with the CPU scan. Rounding accumulates to about 1e-14; a changed path differs by 1e-2."""
    experiment = functools.partial(acjax.sweep, mdp, algorithm, n, 2, chains, norm=norm, times=[0.7])
    actual, expected = experiment(engine="kernel"), run_on_cpu(experiment)
    assert actual.engine == "kernel"
    for name, values in expected.get_group("").items():
        np.testing.assert_allclose(actual.get_group("")[name], values, 1e-9, err_msg=name)


def get_scaled_softmax(p, x):
    return jax.nn.softmax(p.q[x] / jnp.sqrt(1 + p.temperature))


def compute_expected_sarsa_update(p, s):
    value = get_scaled_softmax(p, s.x_next) @ p.q[s.x_next]
    return (s.x, s.a), jnp.tanh(s.reward + s.discount * value - p.q[s.x, s.a])


def compute_sorted_update(p, s):
    return (s.x, s.a), s.reward + s.discount * jnp.sort(p.q[s.x_next])[-1] - p.q[s.x, s.a]


def build_user_algorithm(update):
    streams = [acjax.Stream(get_scaled_softmax, {"q": update})]
    return acjax.Algorithm({"q": acjax.Table(rate=2, box=0.4)}, streams, {"temperature": lambda t: 1 / (1 + t)})


@pytest.mark.parametrize("name", BUILTIN_NAMES)
def test_every_built_in_algorithm_agrees_with_the_scan(any_gpu, name):
    mdp = load_case("dense_5x3")[1]
    assert_sweeps_agree(mdp, make_builtin_algorithms(mdp)[name])


def test_user_algorithm_agrees_with_the_scan(any_gpu):
    assert_sweeps_agree(load_case("dense_5x3")[1], build_user_algorithm(compute_expected_sarsa_update))


@pytest.mark.parametrize(
    ("shape", "norm"), [((64, 4), "l2"), ((13, 3), "max"), ((20, 16), "l1"), ((500, 6), "l2"), (None, "l2")]
)
def test_every_norm_and_size_agrees_with_the_scan(any_gpu, shape, norm):
    assert_sweeps_agree(acjax.garnet(*shape) if shape else load_case(EPISODIC)[1], norm=norm, n=(100, 2000))


def test_scaled_l2_norm_agrees_with_the_scan(any_gpu):
    mdp = load_case("dense_5x3")[1]
    assert_sweeps_agree(acjax.MDP(mdp.transitions, 1e-170 * mdp.rewards), acjax.Sarsa(), n=[300])


def test_invalid_user_index_is_reported(any_gpu):
    """The step turns the fault into NaN, which must survive the kernel's maximum over the entries."""

    def update_q(p, s):
        return (jnp.where((p.q[0, 0] > 0.5) & (s.x == 0), -7, s.x), s.a), s.reward + 1 - p.q[s.x, s.a]

    algorithm = acjax.Algorithm({"q": acjax.Table()}, [acjax.Stream(lambda p, x: jnp.full(3, 1 / 3), {"q": update_q})])
    with pytest.raises(ValueError, match=r"in chain \d+ .* index outside its shape"):
        acjax.sweep(load_case("dense_5x3")[1], algorithm, n=1, chains=100, norm="max", horizon=2, engine="kernel")


def test_recorded_parameters_agree_with_the_scan(any_gpu):
    experiment = functools.partial(acjax.simulate, load_case(EPISODIC)[1], n=3000, times=[0, 0.5, 2], chains=200)
    actual, expected = experiment(engine="kernel"), run_on_cpu(experiment)
    for name, values in expected.params.items():
        np.testing.assert_allclose(actual.params[name], values, 0, 1e-12)


def run_emulator_process(*arguments, program):
    """Mosaic keeps the first architecture of a process, so every GPU but the H100 is emulated in a subprocess."""
    path = os.pathsep.join([str(TESTS_DIRECTORY), str(TESTS_DIRECTORY.parent), os.environ.get("PYTHONPATH", "")])
    status, output, errors = wait_for_process(spawn_process(*arguments, program=program, PYTHONPATH=path))
    assert status == 0, errors
    return output


def print_shared_bytes(gpu_name):
    for shape in (5, 3), (64, 4):
        with use_emulator(gpu_name) as compiled_kernels:
            assert_sweeps_agree(acjax.garnet(*shape), n=(100, 2000))
        print(compiled_kernels[0].shared_bytes)


@emulated
@pytest.mark.parametrize("gpu_name", GPU_NAMES)
def test_each_gpu_agrees_with_the_scan_within_its_shared_memory_limit(gpu_name):
    """A 64x4 chain takes 6 KB, so the T4's 64 KB hold too few, and its tables stay in global memory."""
    output = run_emulator_process(program=("-c", f"import test_kernel; test_kernel.print_shared_bytes({gpu_name!r})"))
    assert [int(shared_bytes) > 1024 for shared_bytes in output.split()] == [True, gpu_name != "T4"]


@emulated
def test_command_line_runs_on_the_kernel_by_default():
    arguments = "sweep", "forest", "--n", "100,3000", "--chains", 200, "--json"
    report = json.loads(run_emulator_process("L4", *arguments, program=("-m", "gpu_emulator")))
    assert report["engine"] == "kernel"
    np.testing.assert_allclose(report["mean"], acjax.sweep(acjax.forest(), n=[100, 3000], chains=200).mean)


def raise_compiler_error(pointer):
    raise RuntimeError("ptxas failed")


@emulated
@pytest.mark.parametrize(
    ("replacement", "reason"), [(lambda pointer: pointer, "disagrees with the scan"), (raise_compiler_error, "ptxas")]
)
def test_faulty_kernel_is_never_used(replacement, reason):
    """Without `hide_aliasing`, LLVM really miscompiles the kernel."""
    experiment = functools.partial(acjax.sweep, acjax.garnet(5, 3), n=50, chains=20)
    with use_emulator("H100"), mock.patch("acjax.engine.backends.gpu_intrinsics.hide_aliasing", replacement):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            results = [experiment(), experiment()]
        with pytest.raises(ValueError, match=reason):
            experiment(engine="kernel")
    assert results == [experiment(engine="scan")] * 2
    assert [reason in str(warning.message) for warning in caught if warning.category is UserWarning] == [True]


def test_unsupported_operation_falls_back_to_the_scan(any_gpu):
    with pytest.warns(UserWarning, match="operation sort"):
        result = acjax.sweep(acjax.forest(), build_user_algorithm(compute_sorted_update), n=10, chains=2)
    assert result.engine == "scan"


def test_kernel_without_a_gpu_is_refused():
    with jax.default_device(jax.devices("cpu")[0]), warnings.catch_warnings(action="error", category=UserWarning):
        with pytest.raises(ValueError, match=r"needs an NVIDIA GPU.*JAX is using cpu"):
            acjax.sweep(acjax.forest(), engine="kernel")
        assert acjax.sweep(acjax.forest(), n=10, chains=2).engine == "scan"


@pytest.mark.parametrize("name", ["scan", "kernel"])
@pytest.mark.parametrize("free_bytes", [1 << 26, 1 << 34])
def test_gpu_work_is_sized_by_free_memory(name, free_bytes):
    statistics = {"bytes_limit": 1 << 36, "bytes_in_use": (1 << 36) - free_bytes}
    devices = [SimpleNamespace(memory_stats=lambda: statistics)]
    prepared = prepare_problem(lower_algorithm(acjax.OnlineActorCritic(), acjax.garnet(500, 6)))
    sizes = partition.plan_partition(SimpleNamespace(name=name), devices, prepared, 12_002, 10**6)
    used_bytes = sizes.problem_capacity * sizes.shard_capacity * prepared.initial_memory.nbytes
    assert free_bytes / 16 < used_bytes <= free_bytes / 4


@emulated
@pytest.mark.parametrize("norm", ["l2", "max", None])
def test_gpu_scan_never_copies_the_tables(norm):
    """Each of 4,096 chains has 768 values: q, theta and its softmax."""
    from gpu_emulator.emulator import describe_arrays

    on_h100 = functools.partial(describe_arrays, "H100")
    lowered = lower_backend(GpuScan(), acjax.OnlineActorCritic(), acjax.garnet(64, 4), norm, 4096, on_h100)
    operations = set(re.findall(r"= f64\[(?:1,)?4096,768\]\S* ([\w-]+)\(", lowered.compile().as_text()))
    assert "scatter" in operations
    assert operations <= {"parameter", "get-tuple-element", "bitcast", "fusion", "scatter"}


@pytest.mark.parametrize("norm", ["l2", pytest.param("l1", marks=pytest.mark.slow)])
def test_gpu_scan_agrees_with_the_cpu_scan(norm):
    """Without a GPU, the CPU runs the GPU's form of the scan."""
    experiment = functools.partial(acjax.sweep, load_case(EPISODIC)[1], n=[13, 700], chains=20, norm=norm)
    expected = run_on_cpu(experiment)
    with mock.patch.object(selection, "CpuScan", lambda _: GpuScan()):
        actual = experiment(engine="scan")
    np.testing.assert_allclose(actual.sup_error, expected.sup_error, 1e-9)


def test_sweep_runs_with_only_the_cuda_platform(gpu):
    """JAX then starts no CPU back end, which the ODE and a schedule that cannot be traced both use."""
    script = """import acjax, math
result = acjax.sweep(acjax.forest(), acjax.Sarsa(lambda t: math.exp(-t)), 100)
print(result.engine, result.mean[0])"""
    status, output, errors = wait_for_process(spawn_process(program=("-c", script), JAX_PLATFORMS="cuda"))
    assert status == 0, errors
    expected = run_on_cpu(functools.partial(acjax.sweep, acjax.forest(), acjax.Sarsa(lambda t: jnp.exp(-t)), 100))
    assert output.split()[0] == "kernel"
    np.testing.assert_allclose(float(output.split()[1]), expected.mean, 1e-6)


def apply_row_functions(row, i):
    matrix = jnp.outer(row, row[::-1])
    slope = jax.grad(lambda r: (r**1.5).sum() + jnp.log1p(r).sum())(row)
    product = jnp.where(row > 0.3, row, 0).prod()
    return [matrix @ row, matrix.T[1], row[i], row.argmax(), jax.nn.softmax(row), slope, product]


def test_scalar_evaluation_equals_array_evaluation():
    with float64_scope():
        row, i = jnp.array([0.2, 0.9, 0.4]), jnp.int32(2)
        arguments = [scalarize.pack_scalars(list(row), (3,)), scalarize.pack_scalars([i], ())]
        results = scalarize.evaluate_scalarized(apply_row_functions, (row, i), arguments)
        for cells, expected in zip(results, apply_row_functions(row, i), strict=True):
            np.testing.assert_allclose([float(cell) for cell in cells.flat], np.ravel(expected), 1e-14)
