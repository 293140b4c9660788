import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from cases import DENSE, EPISODIC, assert_close, load_case
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import acjax
from acjax import exact


def make_chain(matrix, initial=None):
    return acjax.MDP(np.asarray(matrix)[:, None], np.zeros(len(matrix)), initial=initial), np.ones((len(matrix), 1))


def make_random_problem(seed):
    rng = np.random.default_rng(seed)
    mdp = acjax.MDP(
        rng.dirichlet(np.ones(5) / 2, (5, 3)),
        rng.normal(size=(5, 3)),
        rng.uniform(0.3, 0.99),
        rng.dirichlet(np.ones(5)),
    )
    return mdp, *(softmax(2 * rng.normal(size=(5, 3)), 1) for _ in range(2))


@pytest.mark.parametrize("name", DENSE)
def test_reference_values(name):
    data, mdp, _ = load_case(name)
    expected, policy = data["exact"], data["exact"]["policy"]
    functions = {"v": exact.state_values, "q": exact.action_values, "j": exact.objective, "advantage": exact.advantage}
    functions |= {"stationary": exact.stationary_distribution, "visitation": exact.visitation_measure}
    functions |= {"gradient": exact.policy_gradient, "fundamental": exact.fundamental_matrix}
    for key, function in (functions | {"lojasiewicz": exact.lojasiewicz_bounds}).items():
        assert_close(function(mdp, policy), expected[key])
    assert_close(exact.doeblin(mdp, policy), [expected[f"doeblin_{key}"] for key in ("n0", "beta_min", "beta")])
    assert_close(exact.optimal_values(mdp), expected["v_star"])
    assert_close(exact.optimal_action_values(mdp), expected["q_star"])
    assert exact.optimal_policy(mdp).argmax(1).tolist() == expected["optimal_actions"]
    assert_close(exact.limiting_constants(mdp), [data["long_horizon"][f"{key}_constant"] for key in ("critic", "gap")])


def test_episodic_optimum():
    data, mdp, _ = load_case(EPISODIC)
    assert_close(exact.optimal_values(mdp), data["v_star"])


@pytest.mark.parametrize(("states", "coupling"), [(6, 1e-14), (28, 1e-15), (28, 1e-7)])
def test_nearly_reducible_chains(states, coupling):
    rng = np.random.default_rng(states)
    group = np.arange(states) * 3 // states
    matrix = rng.random((states, states)) * np.where(group[:, None] == group, 1, coupling)
    matrix /= matrix.sum(1, keepdims=True)
    np.testing.assert_allclose(
        exact.stationary_distribution(*make_chain(matrix))[:, 0], oracles.solve_rational_stationary(matrix), 1e-10
    )


@pytest.mark.parametrize("bottleneck", [0.3, 1e-15])
def test_long_sparse_chain_keeps_its_relative_accuracy(bottleneck):
    """A birth and death chain has a product form."""
    up, down = np.full(299, 0.3), np.full(299, 0.35)
    up[150], down[150] = bottleneck, bottleneck / 2
    matrix = np.diag(up, 1) + np.diag(down, -1)
    pi = np.cumprod(np.append(1, up / down))
    actual = exact.stationary_distribution(*make_chain(matrix + np.diag(1 - matrix.sum(1))))
    np.testing.assert_allclose(actual[:, 0], pi / pi.sum(), 1e-10)


def test_large_sparse_models_agree_with_dense_solves():
    mdp = acjax.garnet(600, 2, 3, discount=0.5)
    policy = softmax(np.random.default_rng(0).normal(size=(600, 2)), 1)
    assert_close(
        [exact.stationary_distribution(mdp, policy), exact.visitation_measure(mdp, policy)],
        oracles.compute_distributions(mdp, policy),
        1e-13,
    )
    values = exact.optimal_values(mdp)
    assert_close((mdp.rewards + 0.5 * mdp.transitions @ values).max(1), values)
    with jax.enable_x64(True):
        gradient = jax.grad(lambda theta: exact.objective(mdp, jax.nn.softmax(theta)))(np.log(policy))
    assert_close(exact.policy_gradient(mdp, policy), gradient, 1e-13)


def test_periodic_chain_has_exactly_zero_mass_on_transient_states():
    mdp, policy = make_chain([[0.5, 0.5, 0], [0, 0, 1], [0, 1, 0]])
    assert exact.stationary_distribution(mdp, policy)[:, 0].tolist() == [0, 0.5, 0.5]
    assert exact.doeblin(*make_chain([[0, 1], [1, 0]])) is None


def test_several_closed_classes_are_an_error_or_nan_under_a_trace():
    mdp, policy = make_chain([[0, 0.5, 0.5], [0, 1, 0], [0, 0, 1]])
    with pytest.raises(acjax.SeveralClassesError, match=r"\{1\}, \{2\}.*terminal=\[1, 2\]"):
        exact.stationary_distribution(mdp, policy)
    assert np.isnan(jax.jit(exact.stationary_distribution)(mdp, policy)).all()


def test_policy_with_zeros_can_create_several_closed_classes():
    stay_or_swap = acjax.MDP([[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [0, 1])
    assert_close(exact.stationary_distribution(stay_or_swap, [[1, 0], [0, 1]]), [[1, 0], [0, 0]], 0)
    with pytest.raises(acjax.SeveralClassesError):
        exact.stationary_distribution(stay_or_swap, [[1, 0], [1, 0]])


@pytest.mark.parametrize("name", ["dense_5x3", EPISODIC])
def test_policy_gradient_matches_autodiff_of_objective(name):
    mdp = load_case(name)[1]
    thetas = np.random.default_rng(0).normal(size=(20, mdp.states, mdp.actions))
    with jax.enable_x64(True):
        gradients = jax.jit(jax.vmap(jax.grad(lambda theta: exact.objective(mdp, jax.nn.softmax(theta)))))(thetas)
    assert_close(exact.policy_gradient(mdp, softmax(thetas, 2)), gradients)


def test_stationary_distribution_is_differentiable_in_the_callers_precision():
    mdp, policy, other = make_random_problem(1)

    def compute_average_reward(fraction):
        return (exact.stationary_distribution(mdp, policy + fraction * (other - policy)) * mdp.rewards).sum()

    derivative = jax.grad(compute_average_reward)(jnp.float32(0.5))
    assert derivative.dtype == jnp.float32
    assert_close(derivative, (compute_average_reward(0.5001) - compute_average_reward(0.4999)) / 0.0002, 1e-5)


def test_optimal_values_are_differentiable_in_the_model():
    """By the envelope theorem, the derivatives are those of the optimal policy's values."""
    mdp = make_random_problem(1)[0]
    policy = exact.optimal_policy(mdp)
    with jax.enable_x64(True):
        actual = jax.grad(lambda mdp: exact.optimal_values(mdp).sum(), allow_int=True)(mdp).model
        expected = jax.grad(lambda mdp: exact.state_values(mdp, policy).sum(), allow_int=True)(mdp).model
    for name in ("reward", "probability", "discount"):
        assert np.any(getattr(expected, name))
        assert_close(getattr(actual, name), getattr(expected, name))


def test_concrete_calls_stay_float64_inside_a_callers_jit():
    mdp, policy, _ = make_random_problem(2)
    results = []
    jax.jit(lambda: results.append(exact.state_values(mdp, policy)))()
    assert_close(results[0], exact.state_values(mdp, policy), 0)


@given(st.integers(0, 10_000))
def test_identities_and_bounds_on_random_mdps(seed):
    mdp, policy, other = make_random_problem(seed)
    assert_close(
        exact.performance_difference(mdp, policy, other), exact.objective(mdp, other) - exact.objective(mdp, policy)
    )
    assert (exact.lojasiewicz_bounds(mdp, policy) <= np.linalg.norm(exact.policy_gradient(mdp, policy))).all()

    pi, u = exact.stationary_distribution(mdp, policy), exact.poisson_solution(mdp, policy, mdp.rewards)
    assert_close(u - mdp.transitions @ (policy * u).sum(1), mdp.rewards - (pi * mdp.rewards).sum())
    assert_close((pi * u).sum(), 0)

    pairs, steps = (mdp.transitions[..., None] * policy).reshape(15, 15), np.arange(9)
    distances = [np.abs(np.linalg.matrix_power(pairs, n) - pi.ravel()).sum(1).max() / 2 for n in steps]
    n0, _, beta = exact.doeblin(mdp, policy)
    assert_close(exact.mixing_curve(mdp, policy, 8), distances)
    assert (distances <= (1 - beta) ** (steps // n0) + 1e-12).all()
    assert (exact.mixing_curve(mdp, policy, 8, restart=True) <= mdp.discount**steps + 1e-12).all()


def test_doeblin_finds_the_maximal_primitive_exponent():
    """Wielandt's matrix is first positive at the power (n - 1)^2 + 1."""
    matrix = np.roll(np.eye(7), 1, 1)
    matrix[-1, :2] = 0.5
    assert exact.doeblin(*make_chain(matrix)).n0 == 37


@pytest.mark.parametrize(
    ("policy", "message"), [(np.ones((3, 2)), r"policy\[0\] is 2"), (np.ones((2, 3)) / 3, r"must have shape \(3, 2\)")]
)
def test_invalid_policy_error_names_the_argument(policy, message):
    with pytest.raises(ValueError, match=message):
        exact.state_values(acjax.forest(), policy)


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((None, None, None), {}), ((None,), {"policy": None}), ((None,), {"unknown": 1})]
)
def test_arguments_that_do_not_match_the_signature_raise_type_error(args, kwargs):
    with pytest.raises(TypeError, match="argument"):
        exact.state_values(acjax.forest(), *args, **kwargs)


@pytest.mark.slow
def test_sparse_mixing_curve_matches_matrix_powers():
    mdp = acjax.garnet(130, 2, 3)
    policy = np.random.default_rng(0).dirichlet(np.ones(2), 130)
    pairs = ((0.9 * mdp.transitions + 0.1 * mdp.initial)[..., None] * policy).reshape(260, 260)
    pi = np.linalg.matrix_power(pairs, 512)[0]
    distances = [np.abs(np.linalg.matrix_power(pairs, n) - pi).sum(1).max() / 2 for n in range(9)]
    assert_close(exact.mixing_curve(mdp, policy, 8, restart=True), distances)
    assert_close(exact.fundamental_matrix(mdp, policy, True), np.linalg.inv(np.eye(260) - pairs + pi))


def test_threaded_batch_preserves_order():
    mdp = acjax.garnet(20, 10)
    policies = np.random.default_rng(0).dirichlet(np.ones(10), (502, 2, 20))
    systems = np.eye(20) - mdp.discount * np.einsum("...xa,xay->...xy", policies, mdp.transitions)
    values = np.linalg.solve(systems, (policies * mdp.rewards).sum(-1, keepdims=True))[..., 0]
    assert_close(exact.state_values(mdp, policies), values)
