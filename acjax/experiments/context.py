"""The input of every experiment: a validated algorithm on a validated MDP."""

import dataclasses
import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from acjax import checks, exact
from acjax.algorithms.interface import Algorithm
from acjax.algorithms.online import OnlineActorCritic
from acjax.algorithms.schedules import CallableSchedule, Schedule
from acjax.array_types import Parameters
from acjax.exact.regularizers import Regularizer, compute_penalty_terms
from acjax.ir.guards import is_distribution, normalize_rows
from acjax.ir.lowering import lower_algorithm
from acjax.ir.problem import Problem
from acjax.ir.step_sizes import compute_step_sizes, make_sample_times
from acjax.limit.validation import validate_rows
from acjax.limit.validity import compute_guarded_rows
from acjax.mdp.assumptions import describe_transient_states, require_one_class
from acjax.mdp.model import MDP
from acjax.precision import float64_on_host
from acjax.results.serialization import describe_algorithm
from acjax.results.summary import JsonObject
from acjax.results.variables import Variables, build_row_variables, build_scalar_variables, build_table_variables


class ExperimentContext:
    """One algorithm on one MDP, up to a horizon.

    Args:
        n: the smallest step scale that will run.
        needs_limit: require one closed class of states, without which there is no limit ODE.
        rates: schedules that replace the rates of the first tables in `problem`, but not in `description`.
    """

    def __init__(
        self,
        mdp: MDP,
        algorithm: Algorithm | None,
        horizon: float,
        n: float = math.inf,
        needs_limit: bool = True,
        rates: tuple[Schedule, ...] = (),
    ) -> None:
        algorithm = OnlineActorCritic() if algorithm is None else algorithm
        problem = lower_algorithm(algorithm, mdp)
        if rates:
            problem = dataclasses.replace(problem, schedules=rates + problem.schedules[len(rates) :])
        self.mdp, self.algorithm, self.problem, self.horizon = mdp, algorithm, problem, horizon
        if problem.spec.code_hash and algorithm.regularizer:
            with float64_on_host():
                algorithm.regularizer.check(mdp.model.shape)
        if needs_limit:
            require_one_class(mdp)
        times = make_sample_times(horizon)
        compute_step_sizes(problem if n == problem.n else dataclasses.replace(problem, n=n), times)
        for schedule in problem.schedules:
            if isinstance(schedule, CallableSchedule):
                schedule.validate_purity(times)
        self.description = describe_algorithm(algorithm, problem, mdp, horizon)
        if problem.spec.code_hash:  # reject an invalid policy before a long run
            self.compute_readout(np.zeros(1), problem.initial_values[None])
        if warning := describe_transient_states(mdp):
            warnings.warn(warning, stacklevel=3)

    def build_settings(self, **arguments: object) -> JsonObject:
        """Return the settings to store: the algorithm's description, and the experiment's other `arguments`."""
        return {"algorithm": self.description, **arguments}

    @functools.cached_property
    def optimum(self) -> float:
        """J*, with the algorithm's regulariser."""
        return self.mdp.initial @ exact.optimal_values(self.mdp, self.algorithm.regularizer)

    def compute_readout(self, times: np.ndarray, parameters: Float[np.ndarray, "point parameter"]) -> dict[str, Array]:
        """Return "policy", "critic_values" and "penalty", where defined. Raise ValueError for a user's invalid row."""
        problem = self.problem
        with float64_on_host():
            arrays, is_valid = _evaluate_points(problem, self.algorithm.regularizer, times, parameters)
            if is_valid is not None and not np.all(is_valid):
                i = np.argmin(np.asarray(is_valid))
                p, location = problem.make_reader(times[i], jnp.asarray(parameters[i])), f"At t = {times[i]:.6g}"
                validate_rows(problem, "policy", problem.spec.policy, p, location)
                if problem.spec.critic:
                    validate_rows(problem, "critic", problem.spec.critic, p, location)
        return arrays

    def build_learning_variables(
        self, times: np.ndarray, parameters: Float[np.ndarray, "*batch parameter"]
    ) -> Variables:
        """Return the variables of a `Learning` result. The batch axes are [time] or [chain, time]."""
        axes, batch_shape = ("chain", "time")[3 - parameters.ndim :], parameters.shape[:-1]
        point_times = np.broadcast_to(times, batch_shape).ravel()
        readout = self.compute_readout(point_times, parameters.reshape(len(point_times), -1))
        return {
            "time": (("time",), times),
            **build_table_variables(self.problem.spec, parameters, axes),
            **build_row_variables(readout, dict(zip(axes, batch_shape, strict=True))),
            **build_scalar_variables({"optimum": self.optimum}),
        }

    def validate_record_size(self, point_count: float) -> None:
        """Raise ValueError if the parameters and the policy at `point_count` points do not fit in memory."""
        float_count = point_count * (2 * self.problem.spec.parameter_count + 5 * self.mdp.states * self.mdp.actions)
        checks.validate_memory("Recording the parameters", float_count, "Ask for fewer chains or fewer times.")


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, None, 0, 0))
def _evaluate_points(
    problem: Problem, regularizer: Regularizer | None, t: Float[Array, ""], y: Parameters
) -> tuple[dict[str, Array], Bool[Array, ""] | None]:
    spec, p, is_valid = problem.spec, problem.make_reader(t, y), None
    policy = compute_guarded_rows(problem, spec.policy, p)
    arrays = {"critic_values": compute_guarded_rows(problem, spec.critic, p)} if spec.critic else {}
    if spec.code_hash:
        is_valid = jax.vmap(is_distribution)(policy).all() & ~jnp.isnan(arrays.get("critic_values", 0)).any()
        policy = normalize_rows(policy)
    if regularizer:
        arrays["penalty"] = compute_penalty_terms(regularizer, policy)[0]
    return arrays | {"policy": policy}, is_valid
