"""The online actor-critic's ODE out to t = 1e300, in the time s = log(1 + t).

The critic's stiffness grows like t and stalls general-purpose solvers. But the critic's equation is linear
in Q, so a backward-difference step (BDF2) is one solve on states, whose condition number is at
most (1 + discount) / (1 - discount) at any s. The actor takes an explicit step (Adams-Bashforth).
With a user's schedule, s and the method's history are reset at each breakpoint.
"""

from typing import ClassVar, NamedTuple, cast

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from acjax.algorithms.online import compute_exploration_policy, get_actor_policy
from acjax.algorithms.schedules import LogDecay, PowerLaw
from acjax.array_types import AnyArray
from acjax.exact import operators
from acjax.exact.resolvent import solve_resolvent
from acjax.exact.stationary import solve_stationary
from acjax.ir.problem import Problem
from acjax.limit.breakpoints import Breakpoints, find_breakpoints
from acjax.limit.errors import SolveError
from acjax.limit.ode import solve_forward
from acjax.precision import float64_on_host

LATEST_TIME = 1e300
_TOLERANCE, _FIRST_STEP = 1e-8, 1e-7
_STEPS_PER_CALL, _MAX_STEPS = 2048, 500_000


class _History(NamedTuple):
    """The state of the two-step method. Initially, both previous steps have length 0."""

    velocities: Float[AnyArray, "2 state action"]  # dtheta/ds at the current and the previous step
    slopes: Float[AnyArray, "2 parameter"]  # (change in y) / (length), of the last two steps
    lengths: Float[AnyArray, " 2"]  # of the last two steps


class _TimeMap(NamedTuple):
    """t = origin + scale (e^s - 1), within one interval between breakpoints."""

    origin: Array
    scale: Array
    min_time: Array
    max_time: Array

    def compute_time(self, s: Array) -> Array:
        """Return the time at which to evaluate the schedules."""
        return jnp.clip(self.origin + self.scale * jnp.expm1(s), self.min_time, self.max_time)

    def compute_derivative(self, s: Array) -> Array:
        """Return dt/ds."""
        return self.scale * jnp.exp(s)


type _Arguments = tuple[Problem, _TimeMap]


def _compute_actor_velocity(problem: Problem, time_map: _TimeMap, s: Array, y: Array) -> Array:
    t = time_map.compute_time(s)
    policy, q = problem.compute_rows(get_actor_policy, problem.make_reader(t, y)), problem.spec.split_tables(y)["q"]
    # Subtract the most probable action's value, to avoid cancellation in a small advantage.
    q = q - jnp.take_along_axis(q, policy.argmax(-1, keepdims=True), -1)
    advantage = q - (policy * q).sum(-1, keepdims=True)
    rate = time_map.compute_derivative(s) * problem.evaluate_schedules(t)[1]
    return rate * solve_stationary(problem.model, policy, True)[:, None] * policy * advantage


class SemiImplicit(diffrax.AbstractAdaptiveSolver):
    """A second-order method with variable step sizes. It reads the ODE from `args`, and ignores `terms`."""

    term_structure: ClassVar = diffrax.ODETerm
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def order(self, terms: object) -> int:
        return 2

    def error_order(self, terms: object) -> int:
        return 3

    def init(self, terms: object, t0: object, t1: object, y0: Array, args: _Arguments) -> _History:
        velocity = _compute_actor_velocity(*args, jnp.asarray(t0), y0)
        return _History(jnp.stack([velocity] * 2), jnp.zeros((2, len(y0))), jnp.zeros(2))

    def step(  # type: ignore[override]  # Diffrax passes the times as arrays
        self, terms: object, t0: Array, t1: Array, y0: Array, args: _Arguments, solver_state: _History, made_jump: Array
    ) -> tuple[Array, Array, dict[str, Array], _History, diffrax.RESULTS]:
        (problem, time_map), (velocities, slopes, lengths), h = args, solver_state, t1 - t0
        spec, t = problem.spec, time_map.compute_time(t1)
        ratio = jnp.where(lengths[0] > 0, h / lengths[0], 0)
        q, theta = spec.split_tables(y0).values()
        theta = theta + h * (velocities[0] + ratio / 2 * (velocities[0] - velocities[1]))

        behaviour = problem.compute_rows(compute_exploration_policy, problem.make_reader(t, jnp.append(q, theta)))
        gain = h * (1 + ratio) / (1 + 2 * ratio) * problem.evaluate_schedules(t)[0]
        gain *= solve_stationary(problem.model, behaviour, False)[:, None] * behaviour
        weight = gain / (gain + 1 / time_map.compute_derivative(t1))  # of the Bellman target
        extrapolated = (1 - weight) * (q + h * ratio / (1 + 2 * ratio) * spec.split_tables(slopes[0])["q"])
        right_side = (behaviour * (extrapolated + weight * operators.compute_mean_reward(problem.model))).sum(-1)
        values = solve_resolvent(problem.model, behaviour * weight, right_side)
        y1 = jnp.append(extrapolated + weight * operators.apply_backup(problem.model, values), theta)

        # The error is about half the distance from the parabola through the last three points.
        curvature = jnp.where(lengths[1] > 0, (slopes[0] - slopes[1]) / lengths.sum(), 0)
        error = (y1 - y0 - h * (slopes[0] + (h + lengths[0]) * curvature)) / 2
        velocity = _compute_actor_velocity(problem, time_map, t1, y1)
        next_velocities, next_slopes = jnp.stack([velocity, velocities[0]]), jnp.stack([(y1 - y0) / h, slopes[0]])
        history = _History(next_velocities, next_slopes, jnp.stack([h, lengths[0]]))
        error = jnp.where(lengths[0] > 0, error, (y1 - y0) * jnp.sqrt(_TOLERANCE))
        # The actor's step ignores the velocity at t1; this term detects a rate that rises within the step.
        actor_error = h / 4 * (velocity - velocities[0] - ratio * (velocities[0] - velocities[1]))
        error = jnp.maximum(jnp.abs(error), jnp.append(jnp.zeros_like(q), jnp.abs(actor_error)))
        return y1, error, {"y0": y0, "y1": y1}, history, cast(diffrax.RESULTS, diffrax.RESULTS.successful)

    def func(self, terms: object, t0: object, y0: Array, args: _Arguments) -> Array:
        raise NotImplementedError("SemiImplicit cannot choose its first step size. Pass dt0.")


@jax.jit
def _take_steps(problem: Problem, y: Array, history: _History, scalars: Array) -> tuple[Array, Array, _History]:
    start, end, first_step, *time_map = scalars
    args = problem, _TimeMap(*time_map)
    solver, unused_term = SemiImplicit(), diffrax.ODETerm(lambda s, y, _: y)
    has_history = history.lengths[0] > 0
    velocities = jnp.where(has_history, history.velocities, solver.init(unused_term, start, end, y, args).velocities)
    reward = jnp.abs(problem.model.reward).max()
    atol = _TOLERANCE * jnp.where(reward > 0, jnp.minimum(reward, 1), 1)
    controller = diffrax.PIDController(_TOLERANCE, atol, factormax=2.0)  # larger factors make two-step methods unstable
    options = {"stepsize_controller": controller, "solver_state": history._replace(velocities=velocities)}
    options |= {"saveat": diffrax.SaveAt(t1=True, solver_state=True), "max_steps": _STEPS_PER_CALL}
    step_size = jnp.where(has_history, history.lengths[0], first_step)
    solution = solve_forward(unused_term, solver, start, end, step_size, y, args, **options)
    return solution.ts[0], solution.ys[0], solution.solver_state


def solve_long_horizon(
    problem: Problem, t: float, y: np.ndarray, times: np.ndarray, breakpoints: Breakpoints | None = None
) -> Float[np.ndarray, "time parameter"]:
    """Return the solution at increasing `times`, from the parameters `y` at time `t`."""
    breakpoints = breakpoints or find_breakpoints(problem, times[-1])
    # A power law changes near its decay time, and a user's schedule may be 0 at both ends of an interval.
    decay_times = [s.delay / max(abs(s.power), 1) for s in problem.schedules if isinstance(s, PowerLaw) and s.power]
    stop_groups: list[np.ndarray] = [times, np.array([time for time in decay_times if time > 100])]
    if not all(isinstance(schedule, PowerLaw | LogDecay) for schedule in problem.schedules):
        stop_groups += [breakpoints.edges, breakpoints.get_interior_times(np.array([1 / 3, 2 / 3])).ravel()]
    stop_times = np.unique(np.concatenate(stop_groups))
    values, output_times = {t: y}, set(times.tolist())
    with float64_on_host():
        device_problem = jax.device_put(problem)
        for index in np.flatnonzero(breakpoints.edges[1:] > t):
            origin, end = breakpoints.edges[index : index + 2]
            # A jump starts a transient, which may be far shorter than the float64 spacing of t.
            scale = 1.0 if breakpoints.is_jump[index] or not origin else min(end - origin, 1 + origin)
            first_step = _FIRST_STEP * min(1.0, min([end - origin, *(origin + time for time in decay_times)]) / scale)
            history = _History(np.zeros((2, *problem.model.shape)), np.zeros((2, len(y))), np.zeros(2))
            s, step_count = float(np.log1p((t - origin) / scale)), 0
            for stop in stop_times[slice(*np.searchsorted(stop_times, [t, end], side="right"))].tolist():
                while s < (target := np.log1p((stop - origin) / scale)):
                    scalars = np.array([s, target, first_step, origin, scale, *breakpoints.time_ranges[index]])
                    s_next, y, history = jax.device_get(_take_steps(device_problem, y, history, scalars))
                    step_count += _STEPS_PER_CALL * (s_next < target)
                    if not (s_next > s and np.isfinite(y).all() and step_count <= _MAX_STEPS):
                        raise SolveError(
                            f"The limit ODE stalled at t = {origin + scale * np.expm1(s_next):.6g} of {times[-1]:g} "
                            "under these schedules (alpha, actor_rate, exploration). Use earlier times, or an "
                            "actor_rate that decays faster."
                        )
                    s = float(s_next)
                if stop in output_times:
                    values[stop] = y
            t = end
    return np.array([values[time] for time in times.tolist()])
