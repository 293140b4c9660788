"""The CPU loop must compile to one function: dispatching its operations separately is about 40 times slower."""

import pytest
from cases import lower_backend

import acjax
from acjax.engine.backends import cpu_scan
from acjax.engine.chain.loops import run_plain_loop
from acjax.precision import float64_on_host


def count_compiled_functions(algorithm, shape, norm, dump_directory):
    """XLA dumps one object file for each function that its runtime dispatches.

    The arrays have the sizes of a real run, since XLA fuses a loop over small arrays without being asked.
    """
    with float64_on_host():
        backend, mdp = cpu_scan.CpuScan(skips_norms=norm == "max"), acjax.garnet(*shape)
        lower_backend(backend, algorithm, mdp, norm, 1024, xla_dump_to=str(dump_directory)).compile()
    return len(list(dump_directory.glob("*.o")))


@pytest.mark.parametrize(
    ("algorithm", "shape", "norm"),
    [
        (acjax.OnlineActorCritic(), (5, 3), "l2"),
        (acjax.OnlineActorCritic(), (500, 6), "max"),
        (acjax.RegularizedActorCritic(box=3), (20, 16), "l2"),
        (acjax.QLearning(), (5, 3), None),
    ],
)
def test_cpu_loop_compiles_to_one_function(algorithm, shape, norm, tmp_path):
    """One more function converts the chain count, before the loop."""
    assert count_compiled_functions(algorithm, shape, norm, tmp_path) in (1, 2)


def test_unfused_loop_is_detected(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_scan, "run_fused_loop", run_plain_loop)
    monkeypatch.setattr(cpu_scan, "call_fused", lambda function, *arguments: function(*arguments))
    assert count_compiled_functions(acjax.OnlineActorCritic(), (5, 3), "l2", tmp_path) > 5
