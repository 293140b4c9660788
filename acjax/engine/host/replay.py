"""Replaying one chain on the host, to name the fault in a user's function that made it NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acjax.algorithms.interface import Step
from acjax.engine.chain.state import ChainSpec, Constants, PreparedProblem, SamplerState, unpack_sampler
from acjax.engine.chain.step import Memory, apply_writes, compute_step
from acjax.ir.step_sizes import compute_step_sizes
from acjax.limit.validation import DIVERGED_MAGNITUDE, validate_caches, validate_rows, validate_update
from acjax.precision import float64_on_host

_CHUNK_STEPS = 1 << 14
type _State = tuple[Memory, SamplerState]


def explain_chain_failure(prepared: PreparedProblem, seed: int, chain_index: int, step_count: int) -> None:
    """Raise ValueError if a user's function is invalid in the first `step_count` steps. Return after an overflow."""
    problem, spec = prepared.problem, prepared.problem.spec
    if not spec.code_hash:
        return
    with float64_on_host():
        words = jnp.asarray(prepared.sample_initial_words(seed, np.array([chain_index]))[0])
        state = jnp.asarray(prepared.initial_memory), unpack_sampler(words)
        for first_step in range(0, step_count, _CHUNK_STEPS):
            count = min(_CHUNK_STEPS, step_count - first_step)
            times = np.arange(first_step, first_step + _CHUNK_STEPS).clip(max=step_count - 1) / problem.n
            finite_count, state, transitions, unchecked_memory = _advance_while_finite(
                prepared.spec, prepared.constants, compute_step_sizes(problem, times), count, state
            )
            if finite_count < count:
                break
        else:
            return
        t, y = (first_step + int(finite_count)) / problem.n, state[0][: spec.parameter_count]
        if not np.abs(y).max() < DIVERGED_MAGNITUDE:
            return
        prefix, p = f"At N = {problem.n:g}, in chain {chain_index} at t = {t:.6g}", problem.make_reader(t, y)
        for stream, transition in zip(spec.streams, transitions, strict=True):
            validate_rows(problem, "behaviour", stream.behaviour, p, prefix)
            for update in stream.updates:
                validate_update(problem, update, p, transition, prefix)
        validate_caches(problem, np.asarray(unchecked_memory[: spec.parameter_count]), prefix)


@functools.partial(jax.jit, static_argnums=0)
def _advance_while_finite(
    spec: ChainSpec, constants: Constants, step_sizes: Array, count: Array, state: _State
) -> tuple[Array, _State, list[Step], Memory]:
    """Take up to `count` steps, and stop before one that writes a non-finite value.

    Return the number taken, the state, and the next step's transitions and its memory without checks.
    """

    def is_next_step_finite(loop: tuple[Array, _State]) -> Array:
        writes = compute_step(spec, constants, *loop[1], step_sizes[loop[0]]).writes
        return (loop[0] < count) & jnp.isfinite(jnp.concatenate([write.new for write in writes])).all()

    def run_step(loop: tuple[Array, _State]) -> tuple[Array, _State]:
        sampler, writes, _ = compute_step(spec, constants, *loop[1], step_sizes[loop[0]])
        return loop[0] + 1, (apply_writes(loop[1][0], writes), sampler)

    i, state = lax.while_loop(is_next_step_finite, run_step, (jnp.int32(0), state))
    unchecked = spec._replace(algorithm=spec.algorithm._replace(code_hash="", guarded=frozenset()))
    memory = apply_writes(state[0], compute_step(unchecked, constants, *state, step_sizes[i]).writes)
    return i, state, compute_step(spec, constants, *state, step_sizes[i]).transitions, memory
