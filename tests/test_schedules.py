"""The ODE solvers integrate any schedule. With one state and discount 0, Q(T) = 1 - exp(-integral of alpha)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import load_case, make_single_state_mdp
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.special import softmax

import acjax
from acjax.ir.lowering import lower_algorithm
from acjax.ir.step_sizes import evaluate_schedules
from acjax.limit.breakpoints import find_breakpoints

MDP = make_single_state_mdp(0.0)
SQRT_PI = math.sqrt(math.pi)
DECAY = optax.exponential_decay(1.0, 1, 0.5)
CENTERS = np.linspace(1, 99, 50)


def make_pulse(start, end, value, baseline=0.0):
    return lambda t: jnp.where((t > start) & (t < end), value, baseline)


def convert_then_compare(t):
    return 1e4 if 61.2345 < float(t) < 61.2346 else 0.0


# name: (schedule, horizon, integral)
SCHEDULES = {
    "bursts": (lambda t: jnp.where(t % 2 < 1e-3, 1.0, 0.0), 2000, 1.0),
    "narrow pulse": (make_pulse(61.2345, 61.234501, 1e6), 100, 1e6 * (61.234501 - 61.2345)),
    "pulse in 1e300": (make_pulse(1e200, 1.001e200, 1e-197), 1e300, 1.0),
    "early pulse in 1e300": (make_pulse(5, 6, 1.0), 1e300, 1.0),
    "late pulse": (make_pulse(1e12, 1e12 + 1, 1.0), 1e13, 1.0),
    "pulse by abs": (lambda t: 500.0 * (jnp.abs(t - 7.7) < 1e-3), 100, 1.0),
    "pulse by square": (lambda t: 500.0 * (t * t - 14 * t + 49 < 1e-6), 100, 1.0),
    "pulses by sine": (lambda t: 1.0 * (jnp.sin(t) > math.cos(1e-3)), 200 * math.pi, 0.2),
    "triangle": (lambda t: 1e4 * jnp.maximum(0, 1 - jnp.abs(t - 33.3) / 1e-4), 100, 1.0),
    "parabola": (lambda t: jnp.maximum(0, (t / 1e100 - 1) * (2 - t / 1e100)) * 6e-100, 1e300, 1.0),
    "gaussian": (lambda t: 1e4 * jnp.exp(-(((t - 33.3) / 1e-4) ** 2)), 1e6, SQRT_PI),
    "gaussian on a decay": (
        lambda t: 1 / (1 + t) ** 2 + 10 * jnp.exp(-(((t - 33.3) / 1e-4) ** 2)), 99, 0.99 + 1e-3 * SQRT_PI
    ),
    "gaussian array": (lambda t: jnp.exp(-(((t - CENTERS) / 1e-2) ** 2)).sum(), 100, 0.5 * SQRT_PI),
    "lorentzian": (
        lambda t: 1e4 / (1 + ((t - 40) / 1e-5) ** 2), 100, 0.1 * (math.atan(4e6) + math.atan(6e6))
    ),
    "sigmoids": (lambda t: 500 * (jnp.tanh((t - 40) * 1e5) - jnp.tanh((t - 40.001) * 1e5)), 100, 1.0),
    "high power": (lambda t: jnp.sin(t) ** 2000, 10 * math.pi, 10 * math.pi * (math.comb(2000, 1000) / 2**2000)),
    "square root": (lambda t: jnp.sqrt(t), 1, 2 / 3),
    "correlated operands": (lambda t: jnp.clip(t / (1 + t), 0, 1) / (1 + t) ** 2, 1e100, 0.5),
    "inactive oscillation": (lambda t: jnp.where(t < math.tau, 0.1 + 0.1 * jnp.sin(t), 0), 1e300, 0.1 * math.tau),
    "interp": (lambda t: jnp.interp(t, jnp.array([0, 50, 50.001, 50.002, 60]), jnp.array([0, 0, 1e3, 0, 0])), 100, 1.0),
    "lookup": (lambda t: (jnp.arange(1000) == 777)[(t * 1000).astype(int)] * 1e3, 1, 1.0),
    "cond": (lambda t: jax.lax.cond(t > 40, lambda: 1e4 * (t < 40.0001), lambda: 0.0), 100, 1.0),
    "select": (lambda t: jnp.select([t < 40, t < 40.0001], [0.0, 1e4], 0.0), 100, 1.0),
    "loop": (
        lambda t: jax.lax.fori_loop(1, 5, lambda i, x: x + 2500.0 * (jnp.abs(t - 7.7 * i) < 5e-5), 0.0), 100, 1.0
    ),
    "float32": (lambda t: 1.0 * (jnp.float32(t) * 3 > 3000), 1001, 1 - 2**-15),
    "random": (lambda t: 1e3 * (t < 1e-3) * (jax.random.uniform(jax.random.key(t.astype(int))) < 2), 10, 1.0),
    "optax staircase": (optax.exponential_decay(0.05, 10, 0.5, staircase=True), 1e300, 1.0),
    "optax piecewise": (optax.piecewise_constant_schedule(1e-6, {500_000: 1e6, 500_001: 0.0}), 1e6, 1.5),
    "optax one cycle": (optax.linear_onecycle_schedule(100, 0.02, 0.3, 0.8, 10, 10), 100, 0.33 + 0.55 + 0.022),
    "optax warmup": (optax.warmup_cosine_decay_schedule(0, 0.1, 5, 20), 1e6, 1.0),
    "optax join": (
        optax.join_schedules([optax.constant_schedule(0.0), optax.linear_schedule(2.0, 0.0, 1)], [10**6]), 1e7, 1.0
    ),
    "python bursts": (lambda t: 10.0 if t % 2 < 1e-3 else 0.0, 200, 1.0),
    "python pulse": (lambda t: 1.0 if 2e5 < t < 2e5 + 1 else 0.0, 1e9, 1.0),
    "python gaussian": (lambda t: 1e4 * math.exp(-(((t - 100 / 3) / 1e-4) ** 2)), 100, SQRT_PI),
    "python float": (convert_then_compare, 100, 1.0),
    "python optax": (lambda t: float(DECAY(float(t))), 1, 0.5 / math.log(2)),
    "numpy interp": (lambda t: np.interp(t, [0, 50, 50.001, 50.002], [0, 0, 1e3, 0]), 100, 1.0),
}  # fmt: skip


def lower_with_breakpoints(algorithm, horizon):
    problem = lower_algorithm(algorithm, MDP)
    return problem, find_breakpoints(problem, float(horizon))


def recover_integral(result):
    return -math.log1p(-result.params["q"][-1].item())


@pytest.mark.parametrize("name", SCHEDULES)
def test_quadrature_between_breakpoints_gives_the_integral(name):
    schedule, horizon, expected = SCHEDULES[name]
    problem, breakpoints = lower_with_breakpoints(acjax.Sarsa(alpha=schedule), horizon)
    nodes, weights = np.polynomial.legendre.leggauss(24)
    times = breakpoints.get_interior_times((nodes + 1) / 2)
    values = evaluate_schedules(problem.schedules[:1], times.ravel()).reshape(times.shape)
    assert_allclose(values @ weights / 2 @ np.diff(breakpoints.edges), expected, 1e-7)


# Each schedule compiles the solvers again.
SOLVER_CASES = [pytest.param(name, marks=[pytest.mark.slow] * (name != "pulse in 1e300")) for name in SCHEDULES]


@pytest.mark.parametrize("name", SOLVER_CASES)
def test_explicit_solver_integrates_the_schedule(name):
    schedule, horizon, expected = SCHEDULES[name]
    assert_allclose(recover_integral(acjax.solve_limit(MDP, acjax.Sarsa(alpha=schedule), [horizon])), expected, 1e-7)


@pytest.mark.parametrize("name", SOLVER_CASES)
def test_stiff_solver_integrates_the_schedule(name):
    schedule, horizon, expected = SCHEDULES[name]
    assert_allclose(
        recover_integral(acjax.convergence(MDP, acjax.OnlineActorCritic(schedule), [horizon])), expected, 1e-4
    )


@pytest.mark.parametrize(
    ("schedule", "horizon", "expected"),
    [
        (acjax.PowerLaw(100, 2, 1e-6), 1e6, 1e-4),
        (acjax.PowerLaw(1e12, 2, 1e-12), 1e6, 1.0),
        (acjax.PowerLaw(1e-100, 2, 1e100), 1e300, 1.0),
        (acjax.PowerLaw(1e3, 1001, 1), 10, 1.0),
    ],
    ids=str,
)
def test_named_schedules_of_any_time_scale(schedule, horizon, expected):
    """The integral of s (1 + t / d)^-p is s d / (p - 1)."""
    algorithm = acjax.OnlineActorCritic(schedule)
    assert_allclose(recover_integral(acjax.convergence(MDP, algorithm, [horizon])), expected, 1e-4, 1e-6)
    assert_allclose(recover_integral(acjax.solve_limit(MDP, algorithm, [horizon])), expected, 1e-4, 1e-6)
    assert_allclose(recover_integral(acjax.solve_limit(MDP, acjax.Sarsa(schedule), [horizon])), expected, 1e-9)


def test_stiff_solver_crosses_a_jump_whose_transient_is_below_the_spacing_of_t():
    algorithm = acjax.OnlineActorCritic(lambda t: 1.0 * (t > 1e100))
    assert_allclose(acjax.solve_limit(MDP, algorithm, [0, 1e100, 1e101]).params["q"].ravel(), [0, 0, 1], 1e-7)


@pytest.mark.slow
def test_actor_and_exploration_pulses_agree_with_scipy():
    """The reference solves the three intervals of constant schedules one after another."""
    mdp = acjax.MDP([[[1.0], [1.0]]], rewards=[[1.0, 0.0]], discount=0.0)

    def compute_drift(t, y, actor_rate, exploration):
        q, policy = y[:2], softmax(y[2:])
        behaviour = exploration / 2 + (1 - exploration) * policy
        return np.append(1e-5 * behaviour * ([1, 0] - q), actor_rate * policy * (q - policy @ q))

    y = np.array([0.0, 0.0, -2.0, 0.0])
    algorithm = acjax.OnlineActorCritic(
        1e-5, theta0=[y[2:]], actor_rate=make_pulse(5e4, 5e4 + 2**-10, 4096.0), exploration=make_pulse(1e3, 2e3, 1.0)
    )
    for length, *values in [(1e3, 0, 0), (1e3, 0, 1), (4.8e4, 0, 0), (2**-10, 4096, 0), (5e4 - 2**-10, 0, 0)]:
        y = solve_ivp(compute_drift, (0, length), y, "DOP853", args=values, rtol=1e-12, atol=1e-14).y[:, -1]
    for solve, tolerance in ((acjax.solve_limit, 1e-9), (acjax.convergence, 3e-5)):
        assert_allclose(np.ravel(list(solve(mdp, algorithm, [1e5]).params.values())), y, 0, tolerance)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"alpha": make_pulse(7.001, 7.002, -1.0, 1.0)}, "The rate of q is -1 at t = 7.001"),
        ({"alpha": lambda t: (t - 7.01) ** 2 - 1e-8}, "The rate of q is -.* at t = 7.0"),
        ({"actor_rate": make_pulse(7.001, 7.002, np.nan, 1.0)}, "The rate of theta is nan at t = 7.001"),
        ({"exploration": lambda t: 0.5 + jnp.exp(-1e8 * (t - 7.01) ** 2)}, "exploration is 1.* between 0 and 1"),
        ({"exploration": lambda t: 2.0 if 7.001 < t < 7.0011 else 0.5}, "exploration is 2 at t = 7.001"),
        ({"exploration": lambda t: math.nan if 7.001 < t < 7.0011 else 0.5}, "exploration is nan at t = 7.001"),
        ({"alpha": lambda t: 1.0 * (t % 1e-9 < 5e-10)}, "The rate of q has more than 500,000 jumps"),
        ({"alpha": make_pulse(7.01, 7.01 + 1e-13, 1e13)}, "The rate of q has a window at t = 7.01 .* too narrow"),
    ],
)
def test_an_invalid_schedule_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        acjax.solve_limit(MDP, acjax.OnlineActorCritic(**arguments), [10])


def test_a_schedule_may_touch_the_end_of_its_range():
    lower_with_breakpoints(
        acjax.OnlineActorCritic(lambda t: t * t - 0.2 * t + 0.01, exploration=lambda t: jnp.sin(t) ** 2), 10
    )


def test_sweep_measures_the_error_inside_a_pulse():
    """The chain is deterministic, so its sup error follows from its path and the closed form."""
    n, algorithm = 100_000, acjax.Sarsa(alpha=make_pulse(0.70005, 0.70105, 1000.0))
    steps = np.arange(101)  # steps 70,006 to 70,104 are inside the pulse, and the two at its ends may be
    euler = acjax.simulate(MDP, algorithm, n, (70_005 + steps) / n, chains=1).params["q"].ravel()
    expected = np.abs(euler - (1 - np.exp(-steps / 100))).max()
    assert_allclose(acjax.sweep(MDP, algorithm, n, chains=2).sup_error, expected, 1e-3)


@pytest.mark.slow
def test_predicted_variance_across_jumps():
    """At Q = 1, with rewards 0 or 2 in two states, C' = -alpha C + alpha^2 / 2 in each state."""
    outcomes = np.broadcast_to([0.0, 2.0], (2, 1, 2))
    mdp = acjax.MDP(np.full((2, 1, 2), 0.5), outcomes, discount=0.0)
    algorithm = acjax.Sarsa(alpha=make_pulse(0.7, 0.701, 1000.0), q0=1.0)
    covariance = acjax.predict(mdp, algorithm, times=[1.0], paths=16).covariance[-1]
    assert_allclose(covariance.diagonal(), 500 * (1 - math.exp(-1)), 1e-6)


def test_chains_expose_a_pulse_that_sampling_cannot_find():
    def get_hidden_rate(t):
        return 100.0 if f"{t:.5f}" == "0.33333" else 0.0

    algorithm, message = acjax.Sarsa(alpha=get_hidden_rate), "The rate of q has a narrow feature at t = 0.33333"
    with pytest.warns(UserWarning, match=message):
        acjax.simulate(MDP, algorithm, 100_000, [0.35], chains=1)
    with pytest.raises(acjax.SolveError, match=message):
        acjax.sweep(MDP, algorithm, 100_000, horizon=0.35, chains=2)


def test_a_pulse_inside_an_update_is_integrated():
    def update_in_pulse(p, s):
        return (s.x, s.a), jnp.where(jnp.abs(p.time - 7.7) < 5e-5, 1e4 * (s.reward - p.q[s.x, s.a]), 0.0)

    stream = acjax.Stream(lambda p, x: jnp.ones(1), {"q": update_in_pulse})
    algorithm = acjax.Algorithm({"q": acjax.Table()}, [stream], {"time": lambda t: t})
    assert_allclose(recover_integral(acjax.solve_limit(MDP, algorithm, [100])), 1, 1e-9)


@pytest.mark.slow
def test_the_papers_schedules_as_functions_give_the_named_result():
    mdp, times = load_case("dense_3x2")[1], [10, 1e8, 1e300]
    functions = {"actor_rate": lambda t: 1 / (1 + t), "exploration": lambda t: 1 / (1 + jnp.log1p(t) ** 2)}
    actual, expected = (
        acjax.convergence(mdp, acjax.OnlineActorCritic(**arguments), times) for arguments in (functions, {})
    )
    assert_allclose(actual.products(), expected.products(), 1e-4)
