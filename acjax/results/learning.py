"""The base class of results that record parameters over time and evaluate the policy."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from acjax.exact import operators
from acjax.exact.resolvent import solve_policy_values
from acjax.exact.stationary import map_solves
from acjax.mdp.assumptions import describe_structure
from acjax.mdp.model import MDP, Model
from acjax.precision import float64_on_host
from acjax.results.base import Result, declare_variable
from acjax.results.storage import Variable
from acjax.results.summary import JsonObject

_CURVE_TITLES = {"objective": "J", "gap": "gap", "critic_error": "critic error"}
_MAX_LISTED_STATES = 8


@jax.jit
def _evaluate_policies(
    model: Model,
    policies: Float[Array, "policy state action"],
    penalties: Float[Array, "policy state"] | None,
    critics: Float[Array, "policy state action"] | None,
) -> Float[Array, "policy 2"]:
    """Return J and the critic error of each policy."""
    chex.assert_shape(policies, (None, *model.shape))

    def evaluate_policy(arrays: tuple[Array, Array | None, Array | None]) -> Array:
        policy, penalty, critic = arrays
        values = solve_policy_values(model, policy, 0.0 if penalty is None else penalty)
        error = 0.0 if critic is None else jnp.linalg.norm(critic - operators.apply_backup(model, values))
        return jnp.array([model.initial @ values, error])

    return map_solves(evaluate_policy, (policies, penalties, critics), model.shape[0])


class Learning(Result[MDP]):
    """Parameters over time. The leading axes are [time] for the ODE and [chain, time] for chains."""

    time: Float[np.ndarray, " time"] = declare_variable()
    policy: Float[np.ndarray, "*chain time state action"] = declare_variable()
    critic_values: Float[np.ndarray, "*chain time state action"] | None = declare_variable()  # if there is a critic
    penalty: Float[np.ndarray, "*chain time state"] | None = declare_variable()  # Omega(policy), if regularized
    optimum: float = declare_variable()  # J*

    @functools.cached_property
    def _evaluations(self) -> Float[np.ndarray, "2 *chain time"]:
        """J and the critic error. Lazy, since a linear solve for each chain and time can cost more than the run."""
        shape, arrays = self.policy.shape[:-2], (self.policy, self.penalty, self.critic_values)
        flat = jax.tree.map(lambda array: array.reshape(-1, *array.shape[len(shape) :]), arrays)
        with float64_on_host():
            return np.array(_evaluate_policies(self.mdp.model, *flat)).T.reshape(2, *shape)

    @property
    def objective(self) -> np.ndarray:
        """J of the policy, with the algorithm's regulariser if it has one."""
        return self._evaluations[0]

    @property
    def gap(self) -> np.ndarray:
        """J* - J."""
        return np.maximum(self.optimum - self.objective, 0)

    @property
    def critic_error(self) -> np.ndarray | None:
        """The Euclidean distance of the critic from the policy's true action values."""
        return None if self.critic_values is None else self._evaluations[1]

    @property
    def curves(self) -> dict[str, np.ndarray]:
        """`objective`, `gap` and, if there is a critic, `critic_error`, by name."""
        return {name: values for name in _CURVE_TITLES if (values := getattr(self, name)) is not None}

    def views(self) -> tuple[str, ...]:
        return ("params", "policy", "objective", "gap", *(() if self.critic_values is None else ("critic_error",)))

    def _compute_derived_variables(self) -> dict[str, Variable]:
        return {name: (self.variables["policy"][0][:-2], values) for name, values in self.curves.items()}

    def average_chains(self, values: np.ndarray) -> np.ndarray:
        """Return the mean over the chain axis, if this result has one."""
        return values.mean(0) if self.policy.ndim == 4 else values

    def _make_columns(self) -> dict[str, np.ndarray]:
        return {"t": self.time} | {_CURVE_TITLES[name]: self.average_chains(item) for name, item in self.curves.items()}

    def _get_details(self) -> JsonObject:
        means = {name: self.average_chains(values) for name, values in (self.curves | {"policy": self.policy}).items()}
        params = {name: self.average_chains(values) for name, values in self.params.items()}
        return super()._get_details() | {"time": self.time, "optimum": self.optimum, "params": params, **means}

    def _make_remarks(self) -> list[str]:
        mdp, final_policy = self.mdp, self.average_chains(self.policy)[-1]
        actions = [
            f"{mdp.state_names[x]}: {mdp.action_names[row.argmax()]} ({row.max():.3f})"
            for x, row in enumerate(final_policy[:_MAX_LISTED_STATES])
        ] + ["..."] * (mdp.states > _MAX_LISTED_STATES)
        optimum = f"The optimum is J* = {self.optimum:.5g}."
        policy = f"Likeliest last action in each state: {', '.join(actions)}"
        return [optimum, policy, *self._describe_kernel_defect(), *describe_structure(mdp)]
