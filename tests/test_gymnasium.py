"""`from_gymnasium` accepts an environment only if its `step` and `reset` are known to match its tables."""

import itertools
import types

import gymnasium
import numpy as np
import pytest
from cases import assert_close
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv

import acjax

CORRIDOR = {"desc": ["SFG"], "is_slippery": False}
RIGHT = 2


def make_corridor():
    return gymnasium.make("FrozenLake-v1", **CORRIDOR)


class DoubledStep(FrozenLakeEnv):
    def step(self, action):
        state, reward, *others = super().step(action)
        return state, 2 * reward, *others


class FixedReset(gymnasium.Wrapper):
    def reset(self, **options):
        self.env.reset(**options)
        self.unwrapped.s = 1
        return 1, {}


def patch_step(env):
    env.unwrapped.step = lambda action: (0, 1.0, False, False, {})
    return env


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: DoubledStep(**CORRIDOR),
        patch_step,
        lambda env: wrappers.TimeLimit(wrappers.RepeatAction(env, 4), 10),
        lambda env: wrappers.StickyAction(env, 0.5),
        lambda env: wrappers.TransformObservation(env, lambda state: 0, env.observation_space),
        wrappers.NormalizeReward,
    ],
)
def test_unknown_step_is_rejected(wrap):
    with pytest.raises(ValueError, match="step is not known to match the table P"):
        acjax.from_gymnasium(wrap(make_corridor()))


@pytest.mark.parametrize(
    "wrapper", [gymnasium.Wrapper, wrappers.RecordEpisodeStatistics, wrappers.Autoreset, wrappers.FlattenObservation]
)
def test_transparent_wrapper_is_accepted(wrapper):
    assert acjax.from_gymnasium(wrapper(make_corridor())) == acjax.from_gymnasium(make_corridor().unwrapped)


def test_random_or_stateful_reward_is_rejected():
    """The rare bonus is missed in 50,000 evaluations with probability exp(-50)."""
    rng, counter = np.random.default_rng(0), itertools.count()
    for transform in (lambda reward: reward + (rng.random() < 1e-3), lambda reward: reward * (next(counter) < 1000)):
        with pytest.raises(ValueError, match="random or stateful"):
            acjax.from_gymnasium(wrappers.TransformReward(make_corridor(), transform))


def test_reward_wrapper_reads_the_next_state():
    env = make_corridor()
    env.reset(seed=0)
    shaped = wrappers.ClipReward(wrappers.TransformReward(env, lambda reward: reward + 10 * env.unwrapped.s), 0, 20.5)
    rewards = acjax.from_gymnasium(shaped).rewards[:2, RIGHT]
    assert rewards.tolist() == [shaped.step(RIGHT)[1], shaped.step(RIGHT)[1]] == [10, 20.5]


def test_initial_distribution_is_required_if_unknown():
    for env in (FixedReset(make_corridor()), make_corridor().unwrapped.P):
        with pytest.raises(ValueError, match=r"initial distribution is unknown.*initial="):
            acjax.from_gymnasium(env)
        assert acjax.from_gymnasium(env, initial=[0, 1, 0]).initial.tolist() == [0, 1, 0]


def test_load_mdp_passes_initial_and_terminal(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Fixed-v0", lambda: FixedReset(FrozenLakeEnv(**CORRIDOR)))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    mdp = acjax.load_mdp("gym:Fixed-v0", 0.5, [0, 1, 0], [0])
    assert_close(acjax.exact.optimal_values(mdp), [0, 1, 0])
    assert (mdp.discount, mdp.initial.tolist()) == (0.5, [0, 1, 0])


def test_list_table_and_discrete_start():
    listed = acjax.from_gymnasium([[[(1.0, 1, 3.0, False)]], [[(1.0, 0, 8.0, False)]]], initial=[1, 0])
    env = types.SimpleNamespace(
        P={2: {-1: [(1.0, 1, 8.0, False)]}, 1: {-1: [(1.0, 2, 3.0, False)]}},
        observation_space=gymnasium.spaces.Discrete(2, start=1),
        initial_state_distrib=[1, 0],
    )
    shifted = acjax.from_gymnasium(env)
    assert (shifted.state_names, shifted.action_names) == (("1", "2"), ("-1",))
    assert listed.rewards.tolist() == shifted.rewards.tolist() == [[3], [8]]
    env.P = [[[(1.0, 1, 3.0, False)]], [[(1.0, 0, 8.0, False)]]]
    with pytest.raises(ValueError, match="observation_space starts at 1"):
        acjax.from_gymnasium(env)


@pytest.mark.parametrize("text", ["no", "Off", "FALSE", "0"])
@pytest.mark.parametrize("prefix", ["", "gymnasium.envs:"])
def test_options_are_parsed(prefix, text):
    mdp = acjax.load_mdp(f'gym:{prefix}FrozenLake-v1:desc=["SFG"],is_slippery={text},reward_schedule=(5,0,-1)')
    assert mdp.rewards[:, RIGHT].tolist() == [-1, 5, 0]


@pytest.mark.parametrize("text", ["flase", "n", "0.5", "none", '"false"'])
def test_other_value_of_a_boolean_option_is_rejected(text):
    with pytest.raises(ValueError, match="is_slippery of FrozenLake-v1 must be true or false"):
        acjax.load_mdp(f"gym:FrozenLake-v1:is_slippery={text}")
