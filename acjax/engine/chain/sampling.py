"""Sampling a stream's next transition. The order of the random draws defines every chain's path."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from acjax.algorithms.interface import Step, VariableReader
from acjax.engine.chain.alias import sample_outcome
from acjax.engine.chain.rng import GeneratorState, generate_word, split_uniforms
from acjax.engine.chain.state import ChainSpec, Constants
from acjax.ir import guards
from acjax.ir.index_checks import Taint, merge_taints
from acjax.ir.memory import load_slice
from acjax.ir.spec import AlgorithmSpec, StreamSpec
from acjax.ir.updates import compute_updates, find_used_fields

_MAX_UNROLLED_ACTIONS = 64
type _Search = tuple[Array, Array]  # the remaining probability, and the action reached


class StreamSample(NamedTuple):
    """One step of one stream."""

    generator: GeneratorState
    transition: Step  # which the updates see
    next_pair: tuple[Array, Array]  # differs from (x_next, a_next) after a restart
    taint: Taint  # whether a user's behaviour was invalid


def sample_transition(
    spec: ChainSpec,
    constants: Constants,
    stream: StreamSpec,
    p: VariableReader,
    generator: GeneratorState,
    pair: tuple[Array, Array],
) -> StreamSample:
    """Sample the transition from `pair`, and the pair from which the stream continues."""
    (algorithm, alias), (entries, rewards), discount = spec, constants.alias_tables, constants.load_discount()
    generator, outcome_word = generate_word(generator)
    generator, uniform_word = generate_word(generator)
    action_uniform, restart_uniform = split_uniforms(uniform_word)
    pair_index = pair[0] * algorithm.action_count + pair[1]
    x_next, ends_episode, reward_index = sample_outcome(entries, pair_index * alias.width, alias.width, outcome_word)
    a_next, next_taint = _sample_action(algorithm, stream, p, x_next, action_uniform)
    reward = load_slice(rewards, reward_index if alias.has_sampled_rewards else pair_index, 1)[0]
    step_discount = jnp.where(ends_episode, 0.0, discount) if alias.is_episodic else discount
    transition = Step(*pair, reward, step_discount, x_next, a_next)
    if not (stream.restart or alias.is_episodic):
        return StreamSample(generator, transition, (x_next, a_next), next_taint)

    # A restart reuses the random bits of the fields that no update reads.
    used_fields = find_used_fields(functools.partial(compute_updates, algorithm, stream, p))
    restarts = restart_uniform >= discount
    if used_fields <= {"x", "a"} and not alias.is_episodic:
        offset = jnp.where(restarts, alias.initial_offset, pair_index * alias.width)
        width = jnp.where(restarts, jnp.int32(alias.initial_width), alias.width)
        x = sample_outcome(entries, offset, width, outcome_word).next_state
    else:
        generator, initial_word = generate_word(generator)
        restarts = ends_episode | restarts if stream.restart else ends_episode
        x_initial = sample_outcome(entries, alias.initial_offset, alias.initial_width, initial_word).next_state
        x = jnp.where(restarts, x_initial, x_next)
    if "a_next" in used_fields:
        generator, action_word = generate_word(generator)
        action_uniform = jnp.where(restarts, split_uniforms(action_word)[0], action_uniform)
    a, taint = _sample_action(algorithm, stream, p, x, action_uniform)
    taint = merge_taints([taint, next_taint if "a_next" in used_fields else None])
    return StreamSample(generator, transition, (x, a), taint)


def _sample_action(
    spec: AlgorithmSpec, stream: StreamSpec, p: VariableReader, x: Array, uniform: Array
) -> tuple[Array, Taint]:
    """Return an action of the behaviour at `x`, and whether a user's behaviour is invalid there."""
    if not spec.code_hash:
        return _invert_distribution(stream.behaviour(p, x), uniform), None
    row = guards.call_guarded_row(spec, stream.behaviour, p, x)
    action = _invert_distribution(jnp.where(row < 0, 0.0, row), uniform * guards.compute_sampling_total(row))
    return action, ~guards.is_distribution(row)


def _invert_distribution(probabilities: Float[Array, " action"], uniform: Array) -> Array:
    last_action = len(probabilities) - 1

    def subtract_probability(search: _Search, probability: Array) -> _Search:
        remainder = search[0] - probability
        return remainder, search[1] + (remainder >= 0).astype(jnp.int32)

    search = uniform, jnp.int32(0)
    if last_action < _MAX_UNROLLED_ACTIONS:
        return functools.reduce(subtract_probability, [probabilities[a] for a in range(last_action)], search)[1]
    return lax.while_loop(
        lambda loop: (loop[0] < last_action) & (loop[1][0] >= 0),
        lambda loop: (loop[0] + 1, subtract_probability(loop[1], load_slice(probabilities, loop[0], 1)[0])),
        (jnp.int32(0), search),
    )[1][1]
