"""Output files: overwrite protection, independent write failures and corruption checks."""

import errno
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray
from cases import make_single_state_mdp, spawn_process, wait_for_process
from matplotlib.figure import Figure
from test_cli import run_cli  # noqa: F401

import acjax
from acjax.cli import cache
from acjax.files import write_atomically

# ruff: noqa: F811  (the imported fixture `run_cli` is also a parameter name)


@pytest.mark.parametrize(
    "command",
    [
        "limit mdp.npz --csv mdp.npz",
        "limit mdp.npz --csv symlink.csv",
        "limit mdp.npz --out hardlink.nc",
        "sweep ./mdp.npz --out mdp.npz",
        "limit forest --algorithm td --features mdp.npz --csv mdp.npz",
        "limit forest --initial mdp.npz --plot symlink.png",
        "inspect forest --policy symlink.csv --out mdp.npz",
        "bandit --reward mdp.npz --csv mdp.npz",
        "plot hardlink.nc --csv mdp.npz",
    ],
)
def test_input_is_never_replaced(run_cli, command):
    Path("mdp.npz").write_bytes(b"input")
    os.link("mdp.npz", "hardlink.nc")
    os.symlink("mdp.npz", "symlink.csv")
    os.symlink("mdp.npz", "symlink.png")
    status, _, err = run_cli(f"{command} --overwrite")
    assert status == 2
    assert "would replace the input file" in err
    assert Path("mdp.npz").read_bytes() == b"input"


@pytest.mark.parametrize("option", ["--csv run.nc", "--csv data.csv", "--plot a.png", "--plot a.pdf", "--plot a.svg"])
def test_overwrite_is_required_only_for_unrecognized_files(run_cli, option):
    path = Path(option.split()[1])
    if path.suffix == ".nc":
        acjax.inspect(acjax.forest()).save(path)
    elif path.suffix == ".csv":
        path.write_bytes(b"t,value\r\n1,2\r\n")
    else:
        Figure().savefig(path)
    content = path.read_bytes()
    status, out, err = run_cli(f"limit forest {option}")
    assert (status, out, path.read_bytes()) == (2, "", content)
    assert "--overwrite" in err
    assert run_cli(f"limit forest {option} --overwrite")[0] == 0
    assert path.read_bytes() != content
    assert run_cli(f"limit forest {option}")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "sweep forest --n 20 --chains 4",
        "simulate forest --n 20 --chains 4",
        "limit forest --algorithm td",
        "predict forest",
        "convergence forest --times 10",
        "fluctuations forest --n 20 --chains 4",
        "two-timescale forest --steps 10 --chains 4",
        "inspect forest",
        "bandit --iterations 20 --runs 4",
        "bench --shapes 3x2 --chains 400 --seconds 1e-6",
    ],
)
def test_each_commands_table_is_recognized(run_cli, command):
    assert run_cli(f"{command} --csv table.csv")[0] == 0
    assert run_cli("inspect forest --csv table.csv")[0] == 0


def test_failed_outputs_do_not_prevent_the_others(run_cli, monkeypatch):
    failures = [OSError(errno.ENOSPC, "No space left on device")] * 2

    def fail_twice(descriptor):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fail_twice)
    status, out, err = run_cli("limit forest --out a.nc --csv a.csv --plot a.png")
    assert (status, out) == (1, f"{acjax.solve_limit(acjax.forest())}\nWrote a.png\n")
    assert "Could not write a.nc" in err and "Could not write a.csv" in err
    assert os.listdir() == ["a.png"]


@pytest.mark.parametrize(
    ("error", "expected_status"), [(OSError(errno.ENOSPC, "failed"), 1), (ValueError("failed"), 2)]
)
def test_partial_result_is_written_before_its_error(run_cli, monkeypatch, error, expected_status):
    error.result = acjax.sweep(acjax.forest(), n=20, chains=4)
    error.add_note("twice")

    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr("acjax.sweep", raise_error)
    expected = expected_status, f"{error.result}\nWrote a.csv\n", "Error: failed twice\n"
    assert run_cli("sweep forest --out a.nc --csv a.csv") == expected


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("RESOURCE_EXHAUSTED: Out of memory\nDetails")])
def test_allocation_failure_is_one_line(run_cli, monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr("acjax.load_mdp", raise_error)
    status, _, err = run_cli("limit forest")
    assert (status, err.count("\n")) == (1, 1)
    assert err.startswith("Error: Out of memory")


@pytest.mark.slow
def test_closed_pipe_skips_no_file(tmp_path):
    process = spawn_process("inspect", "forest", "--csv", path := tmp_path / "a.csv")
    process.stdout.close()
    assert (process.wait(240), process.stderr.read()) == (0, "")
    assert len(path.read_text().splitlines()) == 1 + acjax.forest().states * acjax.forest().actions


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_standard_output_falls_back_to_standard_error(tmp_path):
    command = [sys.executable, "-m", "acjax", "inspect", "forest", "--csv", path := tmp_path / "a.csv"]
    with open("/dev/full", "w") as full_device:
        process = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True, timeout=240)
    assert process.returncode == 1
    assert "advantage" in process.stderr and "Error: Could not write to standard output" in process.stderr
    assert path.exists()


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_replacing_a_file_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / ("long" * 63)).touch()
    path.chmod(mode)
    os.utime(path, (0, 0))
    write_atomically(path, b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", mode)
    assert path.stat().st_mtime > 0


def test_new_file_follows_the_umask(tmp_path):
    (tmp_path / "expected").touch()
    write_atomically(tmp_path / "actual", b"")
    assert (tmp_path / "actual").stat().st_mode == (tmp_path / "expected").stat().st_mode


@pytest.fixture
def stored_path(tmp_path):
    mdp = acjax.MDP([[[1.0]]], [3.25], 0.0, state_names=["first"])
    acjax.solve_limit(mdp, acjax.Sarsa(), [2.125]).save(path := tmp_path / "a.nc")
    return path


@pytest.mark.parametrize(
    ("old", "new"),
    [(np.float64(3.25).tobytes(), np.float64(3.5).tobytes()), (b"2.125", b"2.126"), (b"first", b"fIrst")],
    ids=["array", "settings", "name"],
)
@pytest.mark.parametrize("has_trailer", [True, False])
def test_corruption_is_detected(stored_path, old, new, has_trailer):
    content = stored_path.read_bytes().replace(old, new)
    stored_path.write_bytes(content if has_trailer else content[: content.rindex(b"acjax_crc32")])
    with pytest.raises(ValueError, match=r"damaged .*checksum"):
        acjax.load_result(stored_path)


def test_damaged_structure_is_detected_before_hdf5_reads_it(stored_path, monkeypatch):
    stored_path.write_bytes(stored_path.read_bytes().replace(b"GCOL", b"GCOM"))
    monkeypatch.delattr(xarray, "load_dataset")
    with pytest.raises(ValueError, match="checksum at its end"):
        acjax.load_result(stored_path)


@pytest.mark.parametrize("has_checksum", [True, False])
def test_recompressed_file_and_file_without_checksum_open(stored_path, has_checksum):
    expected, dataset = acjax.load_result(stored_path), xarray.load_dataset(stored_path, engine="h5netcdf")
    if not has_checksum:
        del dataset.attrs["acjax_sha256"]
    dataset.to_netcdf(stored_path, engine="h5netcdf", encoding={"params_q": {"zlib": True}})
    assert acjax.load_result(stored_path) == expected


@pytest.mark.slow
def test_truncated_cache_entries_are_replaced(tmp_path):
    make_single_state_mdp(0.5).save(model := tmp_path / "mdp.npz")
    environment = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    expected = wait_for_process(spawn_process("inspect", model, **environment))
    entries = list(tmp_path.glob("*-cache"))
    assert entries
    for path in entries:
        os.truncate(path, 20)
    assert wait_for_process(spawn_process("inspect", model, **environment)) == expected
    assert all(path.stat().st_size > 20 for path in tmp_path.glob("*-cache"))


def test_cache_evicts_least_recently_used_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")  # so that it is restored afterwards
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 250)
    with cache.cache_compilations():
        (directory := tmp_path / "acjax").mkdir()
        for name, times in {"a-cache": (9, 1), "b-cache": (2, 2), "c-cache": (3, 3), "notes": (0, 0)}.items():
            (directory / name).write_bytes(bytes(100))
            os.utime(directory / name, times)
    assert sorted(os.listdir(directory)) == ["a-cache", "c-cache", "notes"]
