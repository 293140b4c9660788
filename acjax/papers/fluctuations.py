"""The online actor-critic's fluctuation terms, summed along the same chains that a sweep runs.

Each is (1 / N) sum_k (a sample - its mean under the stationary distribution of that step's policy),
so each step needs two stationary solves.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from acjax.algorithms.online import compute_exploration_policy, get_actor_policy
from acjax.engine.chain.state import ChainSpec, Constants, PreparedProblem, SamplerState, unpack_sampler
from acjax.engine.chain.step import apply_writes, compute_step, read_variables
from acjax.exact import operators
from acjax.exact.stationary import map_solves, solve_stationary
from acjax.ir.step_sizes import compute_step_sizes
from acjax.mdp.model import Model
from acjax.precision import float64_on_host

TERMS = ("actor visits", "critic visits", "M", "M1", "M2", "M3")
_CHUNK_STEPS = 1024

type _Carry = tuple[Array, SamplerState, Array]  # memory, sampler state and sums


def sum_fluctuations(
    prepared: PreparedProblem, seed: int, step_count: int, chain_count: int
) -> Float[np.ndarray, "chain term state action"]:
    """Return the sum of each of `TERMS` over `step_count` steps."""
    problem = prepared.problem
    with float64_on_host():
        samplers = jax.vmap(unpack_sampler)(prepared.sample_initial_words(seed, np.arange(chain_count)))
        sums = np.zeros((chain_count, len(TERMS), *problem.model.shape))
        state = np.tile(prepared.initial_memory, (chain_count, 1)), samplers, sums
        for first_step in range(0, step_count, _CHUNK_STEPS):
            count = min(_CHUNK_STEPS, step_count - first_step)
            times = np.arange(first_step, first_step + _CHUNK_STEPS).clip(0, step_count - 1) / problem.n
            inputs = prepared.constants, problem.model, problem.n, compute_step_sizes(problem, times)
            state = jax.block_until_ready(_advance_chains(prepared.spec, *inputs, count, state))
        return np.asarray(state[2])


@functools.partial(jax.jit, static_argnums=0)
def _advance_chains(
    spec: ChainSpec, constants: Constants, model: Model, n: Array, step_sizes: Array, count: Array, state: _Carry
) -> _Carry:
    states = jnp.arange(model.shape[0], dtype=jnp.int32)

    def take_step(k: Array, state: _Carry) -> _Carry:
        memory, sampler, sums = state
        actor_step, p = step_sizes[k, 1], read_variables(spec.algorithm, constants, memory, step_sizes[k])
        q, policy = p.q[()], jax.vmap(functools.partial(get_actor_policy, p))(states)
        behaviour = jax.vmap(functools.partial(compute_exploration_policy, p))(states)
        sampler, writes, transitions = compute_step(spec, constants, memory, sampler, step_sizes[k])
        critic_transition = transitions[0]

        pi = solve_stationary(model, behaviour, False)[:, None] * behaviour
        sigma = solve_stationary(model, policy, True)[:, None] * policy
        critic_visit, actor_visit = (jnp.zeros_like(q).at[s.x, s.a].set(1) for s in transitions)
        values, weighted = (behaviour * q).sum(-1), (actor_visit - sigma) * q
        expected_next = pi * model.discount * operators.compute_next_expectation(model, values)
        terms = [
            actor_step * (actor_visit - sigma),
            (critic_visit - pi) / n,
            actor_step * (weighted - policy * weighted.sum(-1, keepdims=True)),
            (pi - critic_visit) * q / n,
            (critic_visit * critic_transition.reward - pi * operators.compute_mean_reward(model)) / n,
            (critic_visit * critic_transition.discount * values[critic_transition.x_next] - expected_next) / n,
        ]
        return apply_writes(memory, writes), sampler, sums + jnp.stack(terms)

    return map_solves(lambda chain: lax.fori_loop(0, count, take_step, chain), state, len(states))
