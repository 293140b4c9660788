"""The CPU baselines: compiled scalar loops that run on every core and cache the policy.

Each receives the ODE's solution at 21 times, and computes the l2 distance from it at every step.
"""

from collections.abc import Callable

import numba
import numpy as np

import acjax
from acjax.experiments.plain_jax import solve_limit_path

jit_inline = numba.njit(inline="always", fastmath=True)
jit_parallel = numba.njit(parallel=True, fastmath=True)


@jit_inline
def _sample_index(cumulative):
    return min(np.searchsorted(cumulative, np.random.random(), "right"), len(cumulative) - 1)


@jit_inline
def _sample_action(f, x, eta):
    u, total, a = np.random.random(), 0.0, 0
    for j in range(f.shape[1] - 1):
        total += eta / f.shape[1] + (1 - eta) * f[x, j]
        a += u >= total
    return a


@jit_inline
def _update_actor(theta, f, y, b, gain):
    """Update row y of theta and f. Return the maximum logit and the sum of exp(logit - maximum)."""
    maximum, total = -1e300, 0.0
    for j in range(f.shape[1]):
        theta[y, j] += gain * ((j == b) - f[y, j])
        maximum = max(maximum, theta[y, j])
    for j in range(f.shape[1]):
        f[y, j] = np.exp(theta[y, j] - maximum)
        total += f[y, j]
    for j in range(f.shape[1]):
        f[y, j] /= total
    return maximum, total


@jit_parallel
def _run_online(transition_cdf, restart_cdf, initial_cdf, r, discount, path, n, steps, chains):
    states, actions = r.shape
    interval_steps, etas, sup_errors = (
        steps // (len(path) - 1),
        1 / (1 + np.log1p(np.arange(steps) / n) ** 2),
        np.zeros(chains),
    )
    for chain in numba.prange(chains):
        q, theta, f = np.zeros(r.shape), np.zeros(r.shape), np.full(r.shape, 1 / actions)
        q_flat, theta_flat = q.ravel(), theta.ravel()
        x, y = _sample_index(initial_cdf), _sample_index(initial_cdf)
        a, b, sup = _sample_action(f, x, 1.0), _sample_action(f, y, 0.0), 0.0
        for k in range(steps):
            x_next, y_next = _sample_index(transition_cdf[x, a]), _sample_index(restart_cdf[y, b])
            a_next, b_next = _sample_action(f, x_next, etas[k]), _sample_action(f, y_next, 0.0)
            value = 0.0
            for j in range(actions):
                value += (etas[k] / actions + (1 - etas[k]) * f[x_next, j]) * q[x_next, j]
            _update_actor(theta, f, y, b, q[y, b] / (n + k))
            q[x, a] += (r[x, a] + discount * value - q[x, a]) / n
            x, a, y, b = x_next, a_next, y_next, b_next
            i, w, critic, actor = k // interval_steps, (k % interval_steps + 1) / interval_steps, 0.0, 0.0
            for j in range(states * actions):
                critic += (q_flat[j] - (1 - w) * path[i, 0, j] - w * path[i + 1, 0, j]) ** 2
                actor += (theta_flat[j] - (1 - w) * path[i, 1, j] - w * path[i + 1, 1, j]) ** 2
            sup = max(sup, np.sqrt(critic) + np.sqrt(actor))
        sup_errors[chain] = sup
    return sup_errors


@jit_inline
def _compute_distance(values, path, i, fraction):
    total = 0.0
    for j in range(len(values)):
        total += (values[j] - (1 - fraction) * path[i, j] - fraction * path[i + 1, j]) ** 2
    return np.sqrt(total)


@jit_parallel
def _run_regularized(
    transition_cdf, restart_cdf, initial_cdf, r, discount, features, tau, w_path, theta_path, n, steps, chains
):
    states, actions, feature_count = features.shape
    interval_steps, sup_errors = steps // (len(w_path) - 1), np.zeros(chains)
    for chain in numba.prange(chains):
        w, theta, f = np.zeros(feature_count), np.zeros(r.shape), np.full(r.shape, 1 / actions)
        log_total, penalty = np.full(states, np.log(actions)), np.full(states, -tau * np.log(actions))
        theta_flat, x, y = theta.ravel(), _sample_index(initial_cdf), _sample_index(initial_cdf)
        a, b, sup = _sample_action(f, x, 0.0), _sample_action(f, y, 0.0), 0.0
        for k in range(steps):
            x_next, y_next = _sample_index(transition_cdf[x, a]), _sample_index(restart_cdf[y, b])
            a_next, b_next = _sample_action(f, x_next, 0.0), _sample_action(f, y_next, 0.0)
            delta, z = r[x, a] - discount * penalty[x_next], -tau * (1 + theta[y, b] - log_total[y])
            for j in range(feature_count):
                delta += (discount * features[x_next, a_next, j] - features[x, a, j]) * w[j]
                z += features[y, b, j] * w[j]
            for j in range(feature_count):
                w[j] += delta * features[x, a, j] / n
            maximum, total = _update_actor(theta, f, y, b, z / (n + k))
            log_total[y], penalty[y] = maximum + np.log(total), 0.0
            for j in range(actions):
                penalty[y] += tau * f[y, j] * (theta[y, j] - log_total[y])
            x, a, y, b = x_next, a_next, y_next, b_next
            i, fraction = k // interval_steps, (k % interval_steps + 1) / interval_steps
            sup = max(
                sup, _compute_distance(w, w_path, i, fraction) + _compute_distance(theta_flat, theta_path, i, fraction)
            )
        sup_errors[chain] = sup
    return sup_errors


def _build_model_arrays(mdp: acjax.MDP) -> tuple:
    p, mu, discount = mdp.transitions, mdp.initial, mdp.discount
    return p.cumsum(2), (discount * p + (1 - discount) * mu).cumsum(2), mu.cumsum(), mdp.rewards, discount


def build_online(mdp: acjax.MDP, n: int, horizon: float, chains: int) -> Callable[[], np.ndarray]:
    """Return a function that computes the sup errors of `OnlineActorCritic()`."""
    path, arrays = solve_limit_path(mdp, horizon), _build_model_arrays(mdp)
    return lambda: _run_online(*arrays, path.reshape(len(path), 2, -1), n, round(n * horizon), chains)


def build_regularized(
    mdp: acjax.MDP, features: np.ndarray, n: int, horizon: float, chains: int
) -> Callable[[], np.ndarray]:
    """Return a function that computes the sup errors of `RegularizedActorCritic(features)`."""
    limit = acjax.solve_limit(mdp, acjax.RegularizedActorCritic(features), np.linspace(0, horizon, 21))
    paths, arrays = [np.array(path.reshape(21, -1)) for path in limit.params.values()], _build_model_arrays(mdp)
    return lambda: _run_regularized(*arrays, features, 0.5, *paths, n, round(n * horizon), chains)
