"""The reference cases, and helpers that several test files share. tests/reference/README.md describes the cases."""

import functools
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import jax
import numpy as np
import pytest

import acjax
from acjax.engine.backends.interface import Inputs
from acjax.engine.chain.advance import advance_chain
from acjax.engine.chain.recorders import Recorder, SupErrorRecorder
from acjax.engine.chain.state import ChainState, prepare_problem
from acjax.engine.host.partition import plan_partition
from acjax.ir.lowering import lower_algorithm
from acjax.precision import float64_scope

TESTS_DIRECTORY = Path(__file__).parent
DENSE = ["dense_3x2", "dense_5x3", "riverswim_6x2"]
# Each shape needs its own compilation, so slow tests leave all but the first to `make test-slow`.
SLOW_DENSE = [DENSE[0], *(pytest.param(name, marks=pytest.mark.slow) for name in DENSE[1:])]
EPISODIC = "episodic_4x2"


@functools.cache
def load_case(name):
    """Return the reference values, the MDP and the online actor-critic that they were computed for."""
    data = json.loads((TESTS_DIRECTORY / "reference" / f"{name}.json").read_text())
    if name == EPISODIC:
        mdp = acjax.MDP.from_outcomes(data["outcomes"], data["discount"], data["initial"])
    else:
        mdp = acjax.MDP(data["transitions"], data["rewards"], data["discount"], data["initial"])
    return data, mdp, acjax.OnlineActorCritic(data["alpha"], data.get("q0"), data.get("theta0"))


def make_regularizer(name, block):
    temperature = block["temperature"]
    classes = {"entropy": acjax.Entropy, "tsallis": acjax.Tsallis}
    return acjax.KL(temperature, block["reference"]) if name == "kl" else classes[name](temperature)


def make_builtin_algorithms(mdp):
    """Return every built-in algorithm, with no ties and with rates large enough to matter."""
    rng = np.random.default_rng(5)
    shape = mdp.states, mdp.actions
    features, start = rng.normal(size=(*shape, 4)), rng.random(shape)
    policy = rng.dirichlet(np.full(mdp.actions, 3.0), mdp.states)
    return {
        "online": acjax.OnlineActorCritic(2),
        "natural": acjax.NaturalActorCritic(2, actor_rate=2),
        "single-stream": acjax.SingleStreamActorCritic(2, start, actor_rate=2),
        "q-learning": acjax.QLearning(2, 0.5, start),
        "sarsa": acjax.Sarsa(2, 0.5),
        "td": acjax.LinearTD(policy, features, acjax.Tsallis(0.3)),
        "regularized": acjax.RegularizedActorCritic(features),
        "regularized-shared": acjax.RegularizedActorCritic(None, acjax.KL(0.5, policy), 2, sampling="stationary"),
    }


BUILTIN_NAMES = list(make_builtin_algorithms(acjax.forest()))


def make_single_state_mdp(discount):
    return acjax.MDP([[[1.0]]], [1.0], discount)


def assert_close(actual, expected, tolerance=1e-10):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def assert_mean(samples, expected, error_count=5):
    """Each entry's mean over axis 0 is within 5 standard errors: each has a false positive rate of 6e-7."""
    tolerance = error_count * samples.std(0, ddof=1) / np.sqrt(len(samples)) + 1e-12
    assert (np.abs(samples.mean(0) - expected) <= tolerance).all()


def spawn_process(*arguments, program=("-m", "acjax"), **environment):
    """Start acjax, or another Python program, in a subprocess."""
    command = [sys.executable, *program, *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": str(TESTS_DIRECTORY.parent)} | environment
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def wait_for_process(process):
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    return process.returncode, output, errors


def lower_backend(backend, algorithm, mdp, norm, chain_count, describe_arrays=lambda arrays: arrays, **options):
    """Lower one call of `backend`, with the array sizes of a real run. With no `norm` it records the parameters."""
    prepared = prepare_problem(lower_algorithm(algorithm, mdp))
    recorder = SupErrorRecorder(prepared.problem.spec, norm) if norm else Recorder(prepared.problem.spec)
    partition = plan_partition(backend, jax.devices()[:1], prepared, recorder.line_size, chain_count)
    chunk = partition.chunk_capacity.make_empty_chunk()
    words, statistics = np.zeros(prepared.word_count, np.int64), recorder.make_initial_statistics()
    state = ChainState(prepared.initial_memory, words, statistics)
    states = jax.tree.map(lambda array: np.tile(array, (partition.shard_capacity, 1)), state)
    arguments = jax.tree.map(
        lambda array: array[None], (Inputs(prepared.constants, chunk, np.zeros(1, np.int32)), states)
    )

    def advance_chains(*arguments):
        return backend.advance_chains(functools.partial(advance_chain, prepared.spec, recorder), *arguments)

    advance_chains.__name__ += uuid.uuid4().hex  # so that it misses the compilation cache
    with float64_scope():
        advance = jax.jit(advance_chains, donate_argnums=1, compiler_options=backend.compiler_options | options)
        return advance.lower(*describe_arrays(arguments))
