"""Exact quantities of an MDP under a policy, as jitted functions.

Called directly they validate their input and return float64 NumPy arrays. Under `jit`, `vmap` or
`grad` they follow the caller's precision, and return NaN where they would have raised an error.
A `policy` is [state, action], or a batch of policies with leading axes.
"""

from acjax.exact.bounds import a_priori_bounds, limiting_constants, lojasiewicz_bounds
from acjax.exact.chains import (
    doeblin,
    fundamental_matrix,
    mixing_curve,
    poisson_solution,
    stationary_distribution,
    visitation_measure,
)
from acjax.exact.values import (
    action_bellman,
    action_values,
    advantage,
    bellman,
    objective,
    optimal_action_values,
    optimal_policy,
    optimal_values,
    performance_difference,
    policy_gradient,
    state_values,
    td_fixed_point,
)

__all__ = ["a_priori_bounds", "action_bellman", "action_values", "advantage", "bellman", "doeblin"]
__all__ += ["fundamental_matrix", "limiting_constants", "lojasiewicz_bounds", "mixing_curve", "objective"]
__all__ += ["optimal_action_values", "optimal_policy", "optimal_values", "performance_difference", "poisson_solution"]
__all__ += ["policy_gradient", "state_values", "stationary_distribution", "td_fixed_point", "visitation_measure"]
