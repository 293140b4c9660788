"""A sweep keeps its finished chains after a concurrent job, a signal, a failed save or an overflow."""

import errno
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from cases import spawn_process, wait_for_process

import acjax
from acjax.engine.host.executor import ChainOverflowError
from acjax.experiments.checkpoint import Checkpoint

MDP = acjax.MDP.from_outcomes([(0, 0, 0, 0.5, -1), (0, 0, 0, 0.5, 1)], 0.0)


def run_sweep(n, **options):
    return acjax.sweep(MDP, acjax.Sarsa(), n, chains=4, **options)


def call_once(function):
    """Return a progress callback that calls `function` the first time."""
    pending = [function]
    return lambda *_: pending and pending.pop()()


@pytest.mark.parametrize("overwrite", [False, True])
def test_second_sweep_on_a_file_is_rejected_until_the_first_ends(tmp_path, overwrite):
    def start_second_sweep():
        with pytest.raises(ValueError, match="Another sweep is writing"):
            run_sweep(70, out=tmp_path / "link.nc", overwrite=overwrite)

    (tmp_path / "link.nc").symlink_to(path := tmp_path / "a.nc")
    run_sweep(30, out=path, progress=call_once(start_second_sweep))
    run_sweep(70, out=path)
    assert acjax.load_result(path) == run_sweep([30, 70])
    assert sorted(os.listdir(tmp_path)) == ["a.nc", "link.nc"]


def test_file_written_without_the_lock_is_kept(tmp_path):
    other, path = run_sweep(70), tmp_path / "a.nc"
    with pytest.raises(ValueError, match="Another job replaced") as caught:
        run_sweep(30, out=path, progress=call_once(lambda: other.save(path)))
    (fallback_path,) = tmp_path.glob("a.*.nc")
    assert acjax.load_result(path) == other
    assert acjax.load_result(fallback_path) == caught.value.result == run_sweep(30)
    assert fallback_path.name in str(caught.value)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_chains_of_the_miscompiled_kernel_are_not_resumed(tmp_path, is_mixed):
    stored, path = run_sweep(30), tmp_path / "a.nc"
    provenance = {"engine": "kernel", "device": "GPU", "versions": {"acjax": "0.1.2"}}
    stored.provenance |= {"mixed_with": [provenance]} if is_mixed else provenance
    stored.save(path)
    assert "miscompiled" in str(acjax.load_result(path))
    with pytest.raises(ValueError, match=r"cannot be resumed.*overwrite=True"):
        run_sweep(30, out=path, mix=True)
    provenance["versions"]["acjax"] = "0.1.10"
    stored.save(path)
    assert run_sweep(30, out=path, mix=True).dataset.equals(stored.dataset)


def test_relative_path_is_resolved_at_the_start(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    result = run_sweep(30, out="a.nc", progress=call_once(lambda: os.chdir("other")))
    assert acjax.load_result(tmp_path / "a.nc") == result
    assert not os.listdir(tmp_path / "other")


@pytest.mark.parametrize("failure_count", [1, 100])
def test_sweep_continues_on_a_full_disk(tmp_path, monkeypatch, failure_count):
    failures, save = [OSError(errno.ENOSPC, "No space left on device")] * failure_count, Checkpoint.save

    def fail_fsync(_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fail_fsync)
    monkeypatch.setattr(Checkpoint, "save", lambda self, sweep, now=False: save(self, sweep, True))
    with pytest.warns(UserWarning, match="No space left"):
        if failure_count == 1:
            assert run_sweep([10, 20], out=tmp_path / "a.nc") == acjax.load_result(tmp_path / "a.nc")
        else:
            with pytest.raises(OSError, match="No space left") as caught:
                run_sweep([10, 20], out=tmp_path / "a.nc")
            assert caught.value.result == run_sweep([10, 20])


def test_overflow_at_one_n_keeps_the_others(tmp_path):
    """Each step multiplies q by 1 - 2000 / N: 200^200 overflows at N = 10, and N = 2000 is stable."""

    def get_behaviour(p, x):
        return p.probabilities[()]

    streams = [acjax.Stream(get_behaviour, {"q": lambda p, s: ((s.x, s.a), s.reward - p.q[s.x, s.a])})]
    algorithm = acjax.Algorithm({"q": acjax.Table(0, 2000)}, streams, {"probabilities": [1.0]}, policy=get_behaviour)
    arguments = {"mdp": MDP, "algorithm": algorithm, "horizon": 20, "chains": 4}
    with pytest.raises(ChainOverflowError, match="N = 10,") as caught:
        acjax.sweep(n=[10, 20, 2000, 4000], out=tmp_path / "a.nc", **arguments)
    assert caught.value.result == acjax.sweep(n=[2000, 4000], **arguments)
    assert acjax.load_result(tmp_path / "a.nc").dataset.equals(caught.value.result.dataset)
    with pytest.raises(ChainOverflowError) as caught:
        acjax.sweep(n=10, **arguments)
    assert caught.value.result is None


def test_sigterm_handler_is_installed_only_in_the_main_thread_with_out(tmp_path):
    def get_handlers(**options):
        handlers = set()
        run_sweep(10, progress=lambda *_: handlers.add(signal.getsignal(signal.SIGTERM)), **options)
        return handlers

    default = {signal.SIG_DFL}
    assert get_handlers() == default
    assert get_handlers(out=tmp_path / "a.nc") != default
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_handlers, out=tmp_path / "b.nc").result() == default
    assert signal.signal(signal.SIGTERM, print) == signal.SIG_DFL
    try:
        assert get_handlers(out=tmp_path / "c.nc") == {print}
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


SIGTERM_PROGRAM = """
import os, signal, sys, acjax
def send_signal(done, planned):
    if done > 2 * (10 + 20):
        os.kill(os.getpid(), signal.SIGTERM)
fsync = os.fsync  # a second signal, during the last save
os.fsync = lambda file: (sys.exc_info()[0] is SystemExit and signal.raise_signal(signal.SIGTERM), fsync(file))
mdp = acjax.MDP.from_outcomes([(0, 0, 0, 0.5, -1), (0, 0, 0, 0.5, 1)], 0.0)
acjax.sweep(mdp, acjax.Sarsa(), [10, 20, 1e9], chains=2, engine="scan", out=sys.argv[1], progress=send_signal)
"""


@pytest.mark.slow
def test_sigterm_saves_finished_batches_and_ends_the_process(tmp_path):
    process = spawn_process(tmp_path / "a.nc", program=("-c", SIGTERM_PROGRAM), JAX_PLATFORMS="cpu")
    wait_for_process(process)
    assert process.returncode == -signal.SIGTERM
    assert acjax.load_result(tmp_path / "a.nc").n.tolist() == [10, 20]
    assert os.listdir(tmp_path) == ["a.nc"]
