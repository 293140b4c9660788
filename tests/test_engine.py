"""The chains themselves. With a GPU, the tests that take `engine` run on the kernel too."""

import jax
import numpy as np
import pytest
from cases import DENSE, EPISODIC, assert_close, assert_mean, load_case, make_single_state_mdp
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import acjax
from acjax.algorithms.row_ops import compute_exp_nonpositive, compute_log_above_one
from acjax.engine.backends import cpu_scan
from acjax.engine.chain import alias, rng
from acjax.engine.host import partition, selection
from acjax.engine.host.windows import count_steps


def compute_distances(runs, order):
    """Return the [table, chain, time] distances, by brute force."""
    differences = [values - runs.limit.params[name] for name, values in runs.params.items()]
    return np.array(
        [np.linalg.norm(difference.reshape(*difference.shape[:2], -1), order, axis=2) for difference in differences]
    )


@pytest.mark.parametrize("name", DENSE)
def test_two_step_mean(name, engine):
    expected, mdp = load_case(name)[0]["two_step_mean"], load_case(name)[1]
    algorithm = acjax.OnlineActorCritic(expected["alpha"], expected["q0"], expected["theta0"])
    runs = acjax.simulate(mdp, algorithm, expected["N"], [expected["T"]], chains=200_000, engine=engine)
    for table in ("q", "theta"):
        assert_mean(runs.params[table][:, 0], expected[table])


@pytest.mark.parametrize("name", [*DENSE, EPISODIC])
def test_reference_sup_error(name, engine):
    """Four combined standard errors: false positive rate 1 in 16,000 for each N."""
    data, mdp, algorithm = load_case(name)
    expected = data["sup_error"]
    result = acjax.sweep(mdp, algorithm, expected["N"], data["T"], chains=[8000, 2000, 400], engine=engine)
    assert (
        np.abs(result.mean - expected["mean"]) < 4 * np.hypot(result.standard_error, expected["standard_error"])
    ).all()


@pytest.mark.parametrize(("norm", "order"), [("l2", 2), ("l1", 1), ("max", np.inf)])
@pytest.mark.parametrize(
    ("states", "n"), [(13, 1), (13, 2.5), (13, 30), (13, 700), pytest.param(180, 700, marks=pytest.mark.slow)]
)
def test_the_sup_is_that_of_every_step(norm, order, states, n, engine):
    """At 180 states, a CPU skips the l1 and max norms that a bound rules out."""
    mdp, algorithm = acjax.garnet(states, 3), acjax.OnlineActorCritic(min(n, 5), actor_rate=1)
    every_step = np.arange(int(2 * n) + 1) / n
    table_distances = compute_distances(acjax.simulate(mdp, algorithm, n, every_step, chains=8, engine=engine), order)
    middle = len(every_step) // 2
    result = acjax.sweep(mdp, algorithm, n, 2, 8, norm=norm, times=[every_step[middle]], engine=engine)
    np.testing.assert_allclose(result.sup_error[0], table_distances.sum(0).max(1), 1e-3)
    np.testing.assert_allclose([result.critic_part[0], result.actor_part[0]], table_distances.max(2), 1e-3)
    np.testing.assert_allclose(result.running_sup[0, :, 0], table_distances.sum(0)[:, : middle + 1].max(1), 1e-3)
    np.testing.assert_allclose(result.pointwise_error[0, :, 0], table_distances.sum(0)[:, middle], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["l1", "max"])
def test_skipping_norms_changes_no_value(norm, monkeypatch):
    """At alpha = 300 the error peaks early, so the sup is far from any recorded time."""

    def run(skipping):
        monkeypatch.setattr(selection, "CpuScan", lambda _: cpu_scan.CpuScan(skipping))
        algorithm = acjax.OnlineActorCritic(acjax.PowerLaw(300, 2, 0.1), actor_rate=5)
        return acjax.sweep(acjax.garnet(6, 2), algorithm, [300, 20_000], 2, 300, norm=norm, times=[0, 0.01, 1.5])

    with jax.default_device(jax.devices("cpu")[0]):
        skipped, full = run(True), run(False)
    for name, values in full.get_group("").items():
        np.testing.assert_allclose(skipped.get_group("")[name], values, 1e-12)


def test_the_largest_tables_are_summed_inside_the_fused_loop():
    """XLA would give sums this long to a library or to threads. With no reward, only Q's start decays."""
    states = np.arange(10_000).repeat(4)
    rows = np.column_stack([states, np.tile(np.arange(4), 10_000), 0 * states, 1 + 0 * states, 0 * states])
    mdp = acjax.MDP.from_outcomes(rows, 0.0, initial=np.eye(1, 10_000)[0])
    result = acjax.sweep(mdp, acjax.OnlineActorCritic(q0=1.0, actor_rate=0), n=1, chains=2)
    limit = np.exp(-0.25)  # of the four entries of state 0; one step sets one of them to 0
    np.testing.assert_allclose(result.mean, np.sqrt(limit**2 + 3 * (1 - limit) ** 2), 1e-6)


def test_a_chain_depends_only_on_the_seed_n_and_its_index(engine):
    mdp = load_case("dense_3x2")[1]
    sup_errors = acjax.sweep(mdp, n=[50, 9000], chains=1100, seed=7, engine=engine).sup_error
    assert (acjax.sweep(mdp, n=[9000], chains=3, seed=7, engine=engine).sup_error == sup_errors[1, :3]).all()
    assert len(np.unique(sup_errors[1])) == 1100
    short, long = (acjax.simulate(mdp, n=50, times=times, chains=4, engine=engine) for times in ([1], [0.3, 1, 9]))
    assert (short.params["q"][:, 0] == long.params["q"][:, 1]).all()


@pytest.mark.parametrize("norm", ["l2", "max"])
def test_shard_and_chunk_sizes_change_no_value(norm, monkeypatch):
    """Shards of 7 chains reuse each other's memory, and take chunks of 4 windows, a few at a time."""

    def run():
        with jax.default_device(jax.devices("cpu")[0]):
            return acjax.sweep(load_case("dense_3x2")[1], n=[5, 3000], chains=300, norm=norm, times=[0, 0.4]).get_group(
                ""
            )

    expected = run()
    monkeypatch.setattr(partition, "_CPU_SHARD_BYTES", 7 * 18 * 8)
    monkeypatch.setattr(partition, "_CPU_LINE_BYTES", 0)
    monkeypatch.setattr("acjax.engine.host.executor._PREFETCH_BYTES", 1 << 20)
    for name, values in run().items():
        np.testing.assert_array_equal(values, expected[name])


def test_every_bit_of_a_large_seed_counts():
    errors = [
        acjax.sweep(load_case("dense_3x2")[1], n=50, chains=1, seed=seed).mean[0] for seed in (1, 1 + 2**32, 1 + 2**64)
    ]
    assert len(set(errors)) == 3


def test_small_steps_on_a_large_value_are_kept(engine):
    runs = acjax.simulate(
        make_single_state_mdp(0.9), acjax.OnlineActorCritic(q0=9.6), 1e5, [10], chains=1, engine=engine
    )
    assert_close(runs.params["q"], 10 - 0.4 * (1 - 1e-6) ** 1e6, 1e-9)


@pytest.mark.parametrize(("discount", "q0", "alpha", "horizon"), [(0.999, 900, 1, 1), (0.9, 0, 100, 2)])
def test_the_error_of_euler_steps_is_measured_however_small(discount, q0, alpha, horizon, engine):
    k, contraction = np.arange(10_000 * horizon + 1), alpha * (1 - discount) / 10_000
    exact = (1 / (1 - discount) - q0) * np.abs(
        np.exp(-contraction * k) * np.expm1(k * (np.log1p(-contraction) + contraction))
    ).max()
    result = acjax.sweep(
        make_single_state_mdp(discount), acjax.OnlineActorCritic(alpha, q0), 10_000, horizon, 2, engine=engine
    )
    np.testing.assert_allclose(result.mean, exact, 1e-3)


def test_a_deterministic_cycle_at_a_large_n(engine):
    mdp, n = acjax.MDP(np.roll(np.eye(3), 1, 1)[:, None], [1.0, 0.0, 0.5], initial=[1, 0, 0]), 1_000_000
    q, path, rewards = [0.0] * 3, [], [1.0, 0.0, 0.5]
    for k in range(n):
        q[k % 3] += (rewards[k % 3] + 0.9 * q[(k + 1) % 3] - q[k % 3]) / n
        path.extend(q)
    speeds, modes = np.linalg.eig((0.9 * mdp.transitions[:, 0] - np.eye(3)) / 3)
    weights = np.linalg.solve(modes, np.array(rewards) / 3) / speeds
    limit = ((np.expm1(np.outer(np.arange(1, n + 1) / n, speeds)) * weights) @ modes.T).real
    exact = np.linalg.norm(np.reshape(path, (n, 3)) - limit, axis=1).max()
    np.testing.assert_allclose(acjax.sweep(mdp, n=n, chains=1, engine=engine).mean, exact, 1e-3)


@pytest.mark.slow
def test_the_scaled_error_holds_at_a_million(engine):
    """Three combined standard errors: false positive rate 1 in 370."""
    _, mdp, algorithm = load_case("dense_5x3")
    result = acjax.sweep(mdp, algorithm, [1e4, 1e6], 0.5, [2000, 256], engine=engine)
    assert abs(np.diff(result.scaled_error)[0]) < 3 * np.hypot(*(np.sqrt(result.n) * result.standard_error))


def compute_alias_probabilities(probabilities):
    """Return the exact distribution that `sample_outcome` gives, from the threshold at which each column switches."""
    mdp = acjax.MDP(np.tile(probabilities, (len(probabilities), 1, 1)), np.zeros(len(probabilities)))
    spec, tables = alias.build_alias_tables(mdp.model)
    distribution = np.zeros(len(probabilities))
    with jax.enable_x64(True):
        for column, entry in enumerate(tables.entries[: spec.width].tolist()):
            fraction = ((entry >> 30) + 2**33) / 2**34
            below, above = (((entry >> 30) + shift << 30) + column for shift in (-1, 0))
            for word, mass in ((max(below, -(2**63) + column), fraction), (above, 1 - fraction)):
                distribution[int(alias.sample_outcome(tables.entries, 0, spec.width, np.int64(word))[0])] += (
                    mass / spec.width
                )
    return distribution


def test_a_rare_outcome_keeps_its_probability():
    assert compute_alias_probabilities([1e-8, 0.4, 0.6 - 1e-8])[0] == pytest.approx(1e-8, rel=0.002)


@given(st.lists(st.floats(0, 1), min_size=5, max_size=5).filter(lambda weights: sum(weights) > 0.01))
def test_alias_tables_give_the_outcome_distribution(weights):
    probabilities = np.array(weights) / sum(weights)
    assert_close(compute_alias_probabilities(probabilities), probabilities, 2.0**-34)


@pytest.mark.parametrize(
    ("n", "t", "steps"), [(1e7, 2.01, 20_100_000), (100, 0.29, 29), (3, 0.999, 2), (1e10, 3, 3 * 10**10)]
)
def test_steps_are_counted_without_rounding(n, t, steps):
    assert count_steps(n, t) == steps


def test_the_generator_is_sfc64():
    reference = np.random.SFC64(3)
    with jax.enable_x64(True):
        state = tuple(jax.numpy.asarray(reference.state["state"]["state"].view(np.int64)))
        words = jax.lax.scan(lambda state, _: rng.generate_word(state), state, length=1000)[1]
    assert (np.asarray(words).view(np.uint64) == reference.random_raw(1000)).all()


def test_the_branch_free_exponential():
    x = -np.geomspace(1e-12, 700, 10_000)
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(compute_exp_nonpositive)(x), np.exp(x), 1e-13)


def test_the_branch_free_logarithm():
    x = np.append(1 + np.geomspace(1e-16, 1e9, 10_000), 2 ** np.arange(0, 20, 0.5))
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(compute_log_above_one)(x), np.log(x), 1e-15)


@pytest.mark.parametrize(("enable_x64", "tolerance"), [(True, 1e-12), (False, 1e-5)])
def test_softmax_is_right_in_either_precision(enable_x64, tolerance):
    row = np.array([3, -20, 1, 2])
    with jax.enable_x64(enable_x64):
        np.testing.assert_allclose(acjax.softmax(row), special.softmax(row), tolerance)
        np.testing.assert_allclose(acjax.log_softmax(row), special.log_softmax(row), tolerance)


@pytest.mark.slow
def test_many_actions_are_drawn_by_their_probabilities():
    """With discount 0 and alpha = N, one step sets Q to 1 at the action sampled."""
    mdp, theta = acjax.MDP(np.ones((1, 70, 1)), [1.0], 0.0), np.linspace(0, 2, 70)[None]
    algorithm = acjax.OnlineActorCritic(theta0=theta, exploration=0, actor_rate=0)
    sampled = acjax.simulate(mdp, algorithm, 1, [2], chains=20_000).params["q"][:, 0]
    assert_mean(sampled, 1 - (1 - np.exp(theta) / np.exp(theta).sum()) ** 2)


def test_one_compilation_serves_every_n_seed_alpha_and_discount(caplog):
    mdp = load_case("dense_3x2")[1]
    acjax.sweep(mdp, n=10, chains=4)
    with jax.log_compiles():
        acjax.sweep(mdp.replace(discount=0.5), acjax.OnlineActorCritic(3, actor_rate=2), [77, 2e5], 0.5, 4, seed=9)
        jax.jit(lambda x: x + 1)(1)
    assert [message.split()[1] for message in caplog.messages if message.startswith("Compiling")] == ["jit(<lambda>)"]


@pytest.mark.parametrize("n", [None, 2])
def test_a_priori_bounds_hold(n):
    mdp, algorithm = acjax.forest(), acjax.OnlineActorCritic(2, q0=-3.0)
    params = (
        acjax.simulate(mdp, algorithm, n, horizon=200) if n else acjax.solve_limit(mdp, algorithm, horizon=200)
    ).params
    low, high, move = acjax.exact.a_priori_bounds(mdp, 200, n, q0=-3.0)
    assert (low, high) == pytest.approx((-3, 40))
    assert low <= params["q"].min() <= params["q"].max() <= high
    assert np.abs(params["theta"]).max() <= move
    assert_close(params["theta"].sum(-1), 0)
