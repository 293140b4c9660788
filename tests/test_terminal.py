"""A terminal state has value 0 and starts no episode by default, whichever constructor names it."""

import json

import numpy as np
import pytest
from cases import TESTS_DIRECTORY, assert_close

import acjax
from acjax.mdp.assumptions import describe_transient_states, require_one_class

CYCLE = np.eye(3)[[1, 2, 0], None]  # 0 -> 1 -> 2 -> 0
HEADER = "state,action,next_state,probability,reward"


def iterate_constructors(directory, rewards, initial=None):
    """Yield functions that each build CYCLE with state 2 terminal."""
    rows = [(x, 0, (x + 1) % 3, 1, reward) for x, reward in enumerate(rewards)]
    mdp = acjax.MDP(CYCLE, rewards, 0.5, initial)
    mdp.save(directory / "saved.npz")
    np.savez(directory / "dense.npz", P=CYCLE, R=rewards)
    np.savetxt(directory / "table.csv", rows, delimiter=",", header=HEADER)
    (directory / "dense.json").write_text(json.dumps({"P": CYCLE.tolist(), "R": rewards, "terminal": [2]}))
    yield lambda: acjax.MDP(CYCLE, rewards, 0.5, initial, [2])
    yield lambda: acjax.MDP.from_outcomes(rows, 0.5, initial, {2})
    yield lambda: mdp.replace(discount=0.5).replace(terminal=[False, False, True])
    yield lambda: acjax.load_mdp(directory / "dense.json", 0.5, initial)
    for name in ("saved.npz", "dense.npz", "table.csv"):
        yield lambda name=name: acjax.load_mdp(directory / name, 0.5, initial, ["2"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("initial", [None, [0.5, 0.25, 0.25], [1 / 3] * 3])
def test_constructors_agree(tmp_path, initial):
    first, *others = (build() for build in iterate_constructors(tmp_path, [1, 4, 0], initial))
    assert_close(acjax.exact.optimal_values(first), [1 + 0.5 * 4, 4, 0])
    assert_close(first.initial, initial or [0.5, 0.5, 0])
    assert [mdp == first for mdp in others] == [True] * 6


def test_dropped_reward_is_reported(tmp_path):
    for build in iterate_constructors(tmp_path, [1, 4, 20]):
        with pytest.warns(UserWarning, match=r"terminal states 2 are never paid \(20 in state 2\)"):
            assert_close(acjax.exact.optimal_values(build()), [3, 4, 0])


@pytest.mark.parametrize("terminal_rows", [[], [(2, 0, 2, 1, 0, 1)]])
def test_state_that_only_ending_outcomes_enter_is_terminal(terminal_rows):
    mdp = acjax.MDP.from_outcomes([(0, 0, 1, 1, 1, 0), (1, 0, 2, 1, 4, 1), *terminal_rows])
    assert mdp == acjax.MDP(np.eye(3)[[1, 2, 2], None], [1, 4, 0], terminal=[2])


def test_terminal_states_accumulate_on_a_built_in():
    assert_close(acjax.load_mdp("gridworld:rows=1,columns=4", terminal=[0]).initial, [0, 0.5, 0.5, 0])


@pytest.mark.parametrize(
    ("initial", "terminal", "message"),
    [([1, 0, 0], [0, 1, 2], "Every state is terminal"), ([0, 0, 1], [2], "starts only in terminal states")],
)
def test_mdp_without_an_episode_is_rejected(initial, terminal, message):
    with pytest.raises(ValueError, match=message):
        acjax.MDP(CYCLE, [0, 0, 0], initial=initial, terminal=terminal)


def test_stored_mdp_keeps_the_outcomes_of_its_terminal_state():
    """acjax 0.1.2 saved the rows (0, 0, 1, 1, 5) and (1, 0, 0, 1, 2) with terminal=[1] and discount 0.6."""
    mdp = acjax.load_mdp(TESTS_DIRECTORY / "stored" / "terminal_mdp_format_1.npz")
    assert mdp == acjax.MDP.from_outcomes([(0, 0, 1, 1, 5, 1), (1, 0, 0, 1, 2, 0)], 0.6, [1, 0])


@pytest.mark.parametrize("reward", [0, -6])
def test_terminal_is_suggested_only_if_it_preserves_values(reward):
    is_suggested = reward == 0
    one_class = acjax.MDP(np.eye(2)[[1, 1], None], [2, reward])
    assert ("pass it in terminal=" in describe_transient_states(one_class)) == is_suggested
    with pytest.raises(acjax.SeveralClassesError) as error:
        require_one_class(acjax.MDP(np.eye(2)[:, None], [0, reward], state_names=["a", "b"]))
    assert ("pass terminal=['a', 'b']" in str(error.value)) == is_suggested
