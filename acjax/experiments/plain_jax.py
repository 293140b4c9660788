"""The baseline that a JAX user writes first: `vmap` over a `scan`, `jax.random`, and a full norm at each step.

It runs `OnlineActorCritic()` on an MDP with no episode ends, against a precomputed ODE path.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.random import categorical
from jaxtyping import Float

from acjax.experiments.solve_limit import solve_limit
from acjax.mdp.model import MDP
from acjax.precision import float64_scope

_INTERVAL_COUNT = 20


def solve_limit_path(mdp: MDP, horizon: float) -> Float[np.ndarray, "time 2 state action"]:
    """Return q and theta of the ODE's solution at equally spaced times."""
    return np.stack(list(solve_limit(mdp, times=np.linspace(0, horizon, _INTERVAL_COUNT + 1)).params.values()), axis=1)


def build_baseline(mdp: MDP, n: int, horizon: float, chains: int) -> Callable[[], np.ndarray]:
    """Return a function that computes each chain's sup error. The ODE is solved beforehand."""
    arrays = mdp.transitions, mdp.rewards, mdp.initial, mdp.discount, solve_limit_path(mdp, horizon)

    def run() -> np.ndarray:
        with float64_scope():
            return np.asarray(_compute_sup_errors(*arrays, n, round(n * horizon), chains))

    return run


@functools.partial(jax.jit, static_argnames=("n", "steps", "chains"))
def _compute_sup_errors(
    p: Float[Array, "state action state"],
    r: Float[Array, "state action"],
    mu: Float[Array, " state"],
    discount: Float[Array, ""],
    path: Float[Array, "time 2 state action"],
    n: int,
    steps: int,
    chains: int,
) -> Float[Array, " chain"]:
    action_count, interval_steps = r.shape[1], steps // _INTERVAL_COUNT
    log_p, log_p_restart = jnp.log(p), jnp.log(discount * p + (1 - discount) * mu)

    def advance_step(carry: tuple[Array, ...], k: Array) -> tuple[tuple[Array, ...], None]:
        q, theta, x, a, y, b, key, sup_error = carry
        key, *keys = jax.random.split(key, 5)
        eta = 1 / (1 + jnp.log1p(k / n) ** 2)
        x_next, y_next = categorical(keys[0], log_p[x, a]), categorical(keys[1], log_p_restart[y, b])
        g = eta / action_count + (1 - eta) * jax.nn.softmax(theta[x_next])
        a_next, b_next = categorical(keys[2], jnp.log(g)), categorical(keys[3], theta[y_next])
        theta = theta.at[y].add(q[y, b] * (jax.nn.one_hot(b, action_count) - jax.nn.softmax(theta[y])) / (n + k))
        q = q.at[x, a].add((r[x, a] + discount * g @ q[x_next] - q[x, a]) / n)
        fraction = (k % interval_steps + 1) / interval_steps
        limit = (1 - fraction) * path[k // interval_steps] + fraction * path[k // interval_steps + 1]
        error = jnp.linalg.norm(q - limit[0]) + jnp.linalg.norm(theta - limit[1])
        return (q, theta, x_next, a_next, y_next, b_next, key, jnp.maximum(sup_error, error)), None

    def run_chain(key: Array) -> Array:
        key, *keys = jax.random.split(key, 5)
        zeros = jnp.zeros(r.shape)
        pairs = (categorical(*pair) for pair in zip(keys, [jnp.log(mu), zeros[0]] * 2, strict=True))
        return lax.scan(advance_step, (zeros, zeros, *pairs, key, zeros[0, 0]), jnp.arange(steps))[0][-1]

    return jax.vmap(run_chain)(jax.random.split(jax.random.key(0), chains))
