"""A user's functions are checked wherever they run, and each error names its cause."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close
from jax import lax

import acjax
from acjax import Algorithm, Stream, Table
from acjax.experiments.context import ExperimentContext

# A walk on three states that moves at most one state at a time, with two equivalent actions.
WALK_MATRIX = np.array([[0.5, 0.5, 0], [0.25, 0.5, 0.25], [0, 0.5, 0.5]])
WALK = acjax.MDP(np.stack([WALK_MATRIX] * 2, 1), np.ones((3, 2)), 0.5)
PAIR_PROBABILITIES = np.outer([0.25, 0.5, 0.25], [0.5, 0.5])  # stationary, under the uniform policy
STATE_VALUES = np.array([1.0, 2.0, 4.0])


def get_uniform_row(p, x):
    return jnp.full(p.actions, 1 / p.actions)


def build_algorithm(
    get_target=lambda p, s: s.reward,
    behaviour=get_uniform_row,
    get_index=lambda p, s: (s.x, s.a),
    policy=get_uniform_row,
    **table_fields,
):
    """q tracks `get_target`, p.time is t, and p.v holds STATE_VALUES."""
    stream = Stream(behaviour, {"q": lambda p, s: (get_index(p, s), get_target(p, s) - p.q[s.x, s.a])})
    return Algorithm({"q": Table(**table_fields)}, [stream], {"time": lambda t: t, "v": STATE_VALUES}, policy=policy)


@pytest.mark.parametrize(
    ("get_target", "message"),
    [
        (lambda p, s: p.q[s.a_next, s.x_next], r"reads p.q\[0, 2\], outside its shape \(3, 2\)"),
        (lambda p, s: p.v[s.x - 1], r"reads p.v\[-1\]"),
        (lambda p, s: p.v[3], r"reads p.v\[3\]"),
        (lambda p, s: p.q[s.x + 1].argmax(), r"reads p.q\[3\]"),
        (lambda p, s: jnp.where(p.v[s.x + 1] > 0, 1.0, 0.0), r"reads p.v\[3\]"),
        (lambda p, s: p.q[s.a][s.x], "reads an array"),
        (lambda p, s: p.q[:, s.x].sum(), "reads an array"),
        (lambda p, s: p.v[s.x + jnp.arange(2)].sum(), "reads an array"),
        (jax.tree_util.Partial(lambda f, p, s: f(s.x), jax.jit(lambda x: jnp.arange(2.0)[x])), "reads an array"),
        (lambda p, s: lax.cond(s.x > 0, lambda: p.v[s.x + 1], lambda: 0.0), "reads"),
        (lambda p, s: lax.fori_loop(0, 4, lambda i, total: total + p.v[i], 0.0), "reads"),
        (lambda p, s: lax.fori_loop(0, s.x + 2, lambda i, total: total + p.v[i], 0.0), "reads"),
    ],
)
def test_out_of_range_read_is_rejected(get_target, message):
    with pytest.raises(ValueError, match=message):
        ExperimentContext(WALK, build_algorithm(get_target), 1.0)


@pytest.mark.parametrize(
    ("get_target", "expected"),
    [
        (lambda p, s: jnp.where(s.x > 0, jnp.exp(0 * p.v[s.x - 1]) * p.v[s.x - 1], 0), [0, 1, 2]),
        (lambda p, s: jnp.where(s.x + jnp.arange(2) < 3, p.v[s.x + jnp.arange(2)], 0).sum(), [3, 6, 4]),
        (lambda p, s: lax.cond(s.x < 2, lambda: p.v[s.x + 1], lambda: 0.0), [2, 4, 0]),
        (lambda p, s: lax.fori_loop(0, s.x + 1, lambda i, total: total + p.v[i], 0.0), [1, 3, 7]),
        (lambda p, s: p.v[-1] + p.v[np.int64(-3)] + p.v[()][s.x - 1], [9, 6, 7]),
        (lambda p, s: p.v[()].at[s.x + 1].get(mode="clip"), [2, 4, 4]),
        (lambda p, s: jnp.interp(s.x + 0.5, jnp.arange(3.0), p.v[()]), [1.5, 3, 4]),
        (lambda p, s: p.v[s.x_next - s.x + 1], [3, 2.25, 1.5]),  # out of range only on impossible transitions
    ],
)
def test_valid_read_is_accepted(get_target, expected):
    assert_close(acjax.drift(WALK, build_algorithm(get_target))["q"], PAIR_PROBABILITIES * np.c_[expected])


def test_provably_valid_indices_are_not_checked_at_run_time():
    algorithm = build_algorithm(lambda p, s: p.q[s.x_next, s.a_next] + p.q[s.x].max() + p.v[s.a] + p.v[-1])
    assert not ExperimentContext(WALK, algorithm, 1.0).problem.spec.guarded


def get_shift(p):
    return (p.time >= 0.5).astype(jnp.int32)


LATE_FAULTS = [
    ({"behaviour": lambda p, x: jnp.array([0.5, 0.5 - 0.25 * get_shift(p)])}, r"sum of the behaviour .* is 0.75"),
    ({"behaviour": lambda p, x: jnp.array([0.5, 0.5]) + get_shift(p) * np.array([1, -1])}, r"is \[ *1.5, -0.5\]"),
    ({"get_index": lambda p, s: (s.x + 3 * get_shift(p), s.a), "box": 5}, r"returns an index outside its shape"),
    ({"get_target": lambda p, s: p.q[s.x, s.a + 2 * get_shift(p)] > 0}, r"reads p.q\[\d, [23]\]"),
]


@pytest.mark.parametrize(("arguments", "message"), LATE_FAULTS)
def test_late_fault_is_reported_in_a_chain(arguments, message):
    with pytest.raises(ValueError, match=f"At N = 10, in chain 0 at t = 0.5, .*{message}"):
        acjax.simulate(WALK, build_algorithm(**arguments), 10, [1], 2)


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "message"), LATE_FAULTS)
def test_late_fault_is_reported_on_the_ode(arguments, message):
    with pytest.raises(ValueError, match=f"On the limit ODE at t = 0.5, .*{message}"):
        acjax.solve_limit(WALK, build_algorithm(**arguments), [1])


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["l2", "max"])
def test_fault_that_only_chains_reach_is_reported(norm):
    """On the ODE q stays below 1 - exp(-1 / 4) < 0.5. At N = 1 a chain's first step sets an entry to 1."""
    algorithm = build_algorithm(behaviour=lambda p, x: jnp.full(2, jnp.where(p.q[()].max() > 0.9, 0.4, 0.5)))
    with pytest.raises(ValueError, match=r"in chain 0 at t = 1, the sum of the behaviour .* is 0\.8"):
        acjax.sweep(WALK, algorithm, 1, horizon=3, chains=2, norm=norm)


@pytest.mark.slow
def test_behaviour_that_gradually_stops_summing_to_one_is_reported():
    """The row sums to 1 + q[x, 0] - 0.1 once q[1, 0] = 1 - exp(-t / 4) passes 0.1, at t = 0.4214."""
    algorithm = build_algorithm(behaviour=lambda p, x: jnp.array([0.5, 0.5 + jnp.maximum(p.q[x, 0] - 0.1, 0)]))
    with pytest.raises(ValueError, match=r"On the limit ODE at t = 0\.421\d*, the sum of the behaviour <lambda>\[1\]"):
        acjax.solve_limit(WALK, algorithm, [1])


def test_late_read_in_a_cache_is_reported():
    algorithm = build_algorithm(cache=lambda p, x, row: {"level": p.v[(4 * row.max()).astype(int)]})
    algorithm.streams[0].updates["q"] = lambda p, s: (s.x, jnp.ones(2))
    with pytest.raises(ValueError, match=r"the cache <lambda> of table q reads p.v\[4\]"):
        acjax.simulate(WALK, algorithm, 1, [1], 1)


def test_reported_policy_must_be_a_distribution():
    with pytest.raises(ValueError, match=r"At t = 0, the sum of the policy <lambda>\[0\] is 2"):
        ExperimentContext(WALK, build_algorithm(policy=lambda p, x: jnp.exp(p.q[x])), 1.0)
    context = ExperimentContext(WALK, build_algorithm(policy=lambda p, x: 0.5 + p.q[x]), 1.0)
    with pytest.raises(ValueError, match=r"At t = 2, the sum of the policy <lambda>\[0\] is 3"):
        context.build_learning_variables(np.array([0.0, 2.0]), np.stack([np.zeros(6), np.ones(6)]))


def test_zero_probability_action_is_never_sampled():
    """The row lacks 9e-6, so an action that absorbed the remainder would be drawn about 18 times."""
    row = np.array([1 - 9e-6, 0.0])
    stream = Stream(lambda p, x: row, {"count": lambda p, s: (s.a, 1.0)})
    algorithm = Algorithm({"count": Table(axes=("action",))}, [stream])
    counts = acjax.simulate(WALK, algorithm, 1, [20_000], 100).params["count"]
    assert (counts == [20_000, 0]).all()


def update_q(p, s):
    return (s.x, s.a), s.reward


@pytest.mark.parametrize(
    ("table", "stream", "message"),
    [
        (Table(), Stream(get_uniform_row, {"q": update_q}, "iid"), "restart must be True or False, got 'iid'"),
        (Table(), Stream(get_uniform_row, {"q": update_q}, 0.9), "restart must be True or False, got 0.9"),
        (Table(), Stream(get_uniform_row, update_q), "updates must be a dict"),
        (Table(), Stream(np.full((3, 2), 0.5), {"q": update_q}), r"behaviour must be a function of \(p, x\), got"),
        (Table(), Stream(lambda x: x, {"q": update_q}), r"function of \(p, x\), but <lambda> takes \(x\)"),
        (Table(), Stream(get_uniform_row, {"q": lambda p, s, t: 0}), r"function of \(p, s\), but"),
        (Table(), Stream(lambda p, x: None, {"q": update_q}), "must return an array"),
        (np.zeros((3, 2)), None, "must be an acjax.Table"),
        (Table(axes="state"), None, "axes must be a tuple"),
        (Table(axes=("states", "action")), None, 'each axis must be "state"'),
        (Table(box=True), None, "box of q must be None"),
        (Table(max_step=math.nan), None, "max_step must be a finite number"),
        (Table(cache=lambda row: row), None, r"cache must be a function of \(p, x, row\)"),
        (Table(cache=lambda p, x, row: row), None, "must return a dict"),
        (Table(cache=lambda p, x, row: {"q": row}), None, "p.q already exists"),
        (Table(rate=lambda: 1.0), None, r"The rate of q must be a function of \(t\), but <lambda> takes \(\)"),
        (Table(rate=lambda t, n: 1.0), None, r"takes \(t, n\)"),
        (Table(rate=lambda t: None), None, "must return one real number, got None"),
        (Table(rate=lambda t: "1"), None, "must return one real number, got '1'"),
        (Table(rate=lambda t: 1j + t), None, "must return one real number"),
        (Table(rate=lambda t: t * np.ones(2)), None, "must return one real number"),
        (Table(rate=lambda t: math.log(t)), None, r"raised ValueError.* at t = 0"),
    ],
)
def test_malformed_field_is_reported(table, stream, message):
    with pytest.raises(ValueError, match=message):
        ExperimentContext(WALK, Algorithm({"q": table}, [stream or Stream(get_uniform_row, {"q": update_q})]), 1.0)


def test_table_named_q_is_the_critic_only_with_state_and_action_axes():
    algorithm = Algorithm({"q": Table(axes=())}, [Stream(get_uniform_row, {"q": lambda p, s: ((), s.reward)})])
    assert ExperimentContext(WALK, algorithm, 1.0).problem.spec.critic is None
