import numpy as np
import pytest
from cases import assert_close, spawn_process, wait_for_process
from hypothesis import given
from hypothesis import strategies as st

import acjax

TRANSITIONS = np.array(
    [[[0.5, 0.5, 0.0], [0.1, 0.2, 0.7]], [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]], [[0.3, 0.3, 0.4], [0.0, 1.0, 0.0]]]
)
REWARDS = np.arange(6.0).reshape(3, 2)


def replace_entry(index, value):
    array = TRANSITIONS.copy()
    array[index] = value
    return array


def test_rewards_by_state_pair_or_transition():
    assert_close(acjax.MDP(TRANSITIONS, [1, 2, 3]).rewards, [[1, 1], [2, 2], [3, 3]])
    assert_close(acjax.MDP(TRANSITIONS, REWARDS).rewards, REWARDS)
    by_transition = np.arange(18.0).reshape(3, 2, 3)
    assert_close(acjax.MDP(TRANSITIONS, by_transition).rewards, (TRANSITIONS * by_transition).sum(-1))


def test_axis_order_does_not_change_the_mdp():
    assert acjax.MDP(TRANSITIONS.transpose(1, 0, 2), REWARDS, axes="action,state,next") == acjax.MDP(
        TRANSITIONS, REWARDS
    )


def test_float32_rows_are_normalized():
    assert_close(acjax.MDP(TRANSITIONS.astype(np.float32), -5 * REWARDS).transitions.sum(-1), 1, 1e-15)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transitions": replace_entry((1, 0, 0), 0.8)}, "state 1, action 0 sum to 1.8"),
        ({"transitions": replace_entry((0, 0), [1.5, -0.5, 0])}, "state 0, action 0, next state 1 is -0.5"),
        ({"transitions": replace_entry((2, 1, 0), np.nan)}, r"transitions\[2, 1, 0\] is nan"),
        ({"transitions": replace_entry((2, 1), 0)}, "Action 1 is missing in state 2"),
        ({"transitions": TRANSITIONS.transpose(1, 0, 2)}, 'axes="action,state,next"'),
        ({"rewards": np.ones(4)}, r"rewards has shape \(4,\)"),
        ({"discount": 1}, "discount must be at least 0 and below 1"),
        ({"initial": [0.5, 0.2, 0.1]}, "initial is 0.8"),
        ({"terminal": [7]}, "terminal has 7"),
    ],
)
def test_error_names_the_invalid_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        acjax.MDP(**{"transitions": TRANSITIONS, "rewards": REWARDS} | arguments)


def test_oversized_mdp_is_rejected_before_allocation():
    with pytest.raises(ValueError, match="too large"):
        acjax.garnet(states=10**9)


@given(st.integers(1, 30), st.integers(1, 4), st.integers(0, 1000))
def test_garnets_are_irreducible(states, actions, seed):
    adjacency = acjax.garnet(states, actions, 1, seed).transitions.sum(1) + np.eye(states)
    assert (np.linalg.matrix_power(adjacency, states) > 0).all()


def test_terminal_states_end_episodes():
    corridor = acjax.gridworld(1, 3, slip=0, discount=0.5)
    assert_close(acjax.exact.optimal_values(corridor), [0.5, 1, 0])
    assert_close(corridor.initial, [0.5, 0.5, 0])


def test_replace_preserves_other_fields():
    mdp = acjax.riverswim()
    assert mdp.replace(discount=0.5) == acjax.riverswim(discount=0.5) != mdp


def test_import_has_no_side_effects():
    code = (
        "import sys, acjax, acjax.cli.main; assert 'jax' not in sys.modules\n"
        "import jax; before = dict(jax.config.values); [getattr(acjax, name) for name in acjax.__all__]\n"
        "jax.config.update('jax_num_cpu_devices', 2)  # fails once a back end has started\n"
        "acjax.exact.optimal_values(acjax.forest())\n"
        "print([name for name, value in before.items() if jax.config.values[name] != value])"
    )
    status, stdout, stderr = wait_for_process(spawn_process(program=("-c", code)))
    assert (status, stdout.strip()) == (0, "['jax_num_cpu_devices']"), stderr
