"""The papers' closed forms in plain NumPy, sharing no code with acjax."""

from fractions import Fraction

import numpy as np
from scipy.special import softmax


def solve_stationary(matrix):
    return np.linalg.solve((np.eye(len(matrix)) - matrix + 1).T, np.ones(len(matrix)))


def solve_rational_stationary(matrix):
    """Solve in exact arithmetic, with each diagonal entry taken as one minus the rest of its row."""
    size = len(matrix)
    rates = [[Fraction(matrix[j, i]) * (i != j) for j in range(size)] for i in range(size)]
    for j in range(size):
        rates[j][j] = -sum(row[j] for row in rates)
    rows = [[*row, Fraction(0)] for row in rates[:-1]] + [[Fraction(1)] * (size + 1)]
    for i in range(size):
        pivot = rows.pop(next(k for k in range(i, size) if rows[k][i]))
        pivot = [entry / pivot[i] for entry in pivot]
        rows = [[a - row[i] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
        rows.insert(i, pivot)
    return np.array([float(row[-1]) for row in rows])


def compute_distributions(mdp, policy):
    """Return the stationary distribution and the normalised visitation measure, on pairs."""
    matrix = np.einsum("xa,xay->xy", policy, mdp.transitions)
    visits = np.linalg.solve(np.eye(mdp.states) - mdp.discount * matrix.T, (1 - mdp.discount) * mdp.initial)
    return solve_stationary(matrix)[:, None] * policy, visits[:, None] * policy


def compute_online_drift(mdp, alpha, t, q, theta, normalised=True):
    f, eta = softmax(theta, 1), 1 / (1 + np.log1p(t) ** 2)
    g = eta / mdp.actions + (1 - eta) * f
    sigma = compute_distributions(mdp, f)[1] / (1 if normalised else 1 - mdp.discount)
    return {
        "q": alpha
        * compute_distributions(mdp, g)[0]
        * (mdp.rewards + mdp.discount * mdp.transitions @ (g * q).sum(1) - q),
        "theta": sigma * (q - (f * q).sum(1, keepdims=True)) / (1 + t),
    }


def compute_entropy_drift(mdp, alpha, temperature, features, sampling, t, w, theta):
    f, q = softmax(theta, 1), features @ w
    pi, sigma = compute_distributions(mdp, f)
    delta = mdp.rewards + mdp.discount * mdp.transitions @ (f * (q - temperature * np.log(f))).sum(1) - q
    z = q - temperature * (1 + np.log(f))
    return {
        "w": alpha * np.einsum("xa,xak->k", pi * delta, features),
        "theta": (sigma if sampling == "restart" else pi) * (z - (f * z).sum(1, keepdims=True)) / (1 + t),
    }
