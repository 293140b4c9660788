import json

import numpy as np
import pytest
from cases import EPISODIC, assert_close, load_case

import acjax

VALID_CSV = """state,action,next_state,probability,reward
0,0,0,0.25,1.5
0,0,1,0.75,-2
0,1,1,1,1200.5
1,0,0,1,0
1,1,1,1,0.125
"""
EXPECTED = acjax.MDP([[[0.25, 0.75], [0, 1]], [[1, 0], [0, 1]]], [[[1.5, -2], [0, 1200.5]], [[0, 0], [0, 0.125]]])
FOREST = acjax.forest()


@pytest.fixture
def load_file(tmp_path):
    def write_and_load(content, name="model.csv", **options):
        path = tmp_path / name
        if isinstance(content, dict):
            np.savez(path, **content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return acjax.load_mdp(path, **options)

    return write_and_load


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r"),
        VALID_CSV.replace(",", ";").replace(".", ","),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace(",", " , "),
        "My river\n\n" + VALID_CSV.replace("\n1,0", "\n,,,,\n# the far bank\n1,0") + "\n\n",
        VALID_CSV.replace("state,action,next_state", "idstatefrom,idaction,idstateto"),
        VALID_CSV.replace("state,action,next_state", "State,ACTION,Next State"),
        VALID_CSV.replace("0.25", "25%").replace("0.75", "3/4").replace("-", "\N{MINUS SIGN}"),
        VALID_CSV.replace("1200.5", '"1,200.5"').replace("\n1,0,0", "\n1.0,0.0,0.0"),
        VALID_CSV.replace("0,1,1,1,", "0,1,1,0.5,1200.5\n0,1,1,0.5,"),
        "".join(f"{i or ''},{line},\n" for i, line in enumerate(VALID_CSV.splitlines())),
    ],
)
def test_csv_dialects_are_parsed(load_file, text):
    assert load_file(text) == EXPECTED


def test_one_based_ids_and_names_are_preserved(load_file):
    header = "state,action,next_state,probability,reward,terminal\n"
    one_based = load_file(header + "2,1,1,1,5,\n1,1,2,1,0,\n", terminal=[1])
    assert one_based.state_names == ("1", "2")
    assert_close(acjax.exact.optimal_values(one_based), [0, 5])
    named = load_file(header + "NA,go,01,1,0,no\n01,go,1,1,0,no\n1,go,end,1,1,TRUE\n", discount=0.5)
    assert (named.state_names, named.action_names) == (("NA", "01", "1", "end"), ("go",))
    assert_close(acjax.exact.optimal_values(named), [0.25, 0.5, 1, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_CSV.replace("1,1,1,1,0.125\n", ""), "Action 1 is missing in state 1"),
        ("state,action,reward,next_state\n0,0,1,0\n", "log of samples"),
        (VALID_CSV + VALID_CSV, "Line 7 repeats the header.*several models"),
        ("idstatefrom,idaction,idstateto,idoutcome,probability,reward\n0,0,0,0,1,1\n0,0,0,1,1,2\n", "several models"),
        (VALID_CSV.replace("0.75", "most"), "Line 3: probability is 'most'"),
        (VALID_CSV.replace("0.75", "-0.75"), "Line 3: probability is '-0.75'"),
        (VALID_CSV.replace("-2", ""), "Line 3: reward is ''"),
        (VALID_CSV.replace("0.75", "0,75"), "Line 3 has 6 cells"),
        ("state;action;next_state;probability;reward\n0;0;0;1;1,234\n", "decimal or a thousands separator"),
        (VALID_CSV.partition("\n")[2], "no header"),
        (VALID_CSV.encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_csv_is_rejected(load_file, text, message):
    with pytest.raises(ValueError, match=rf"model\.csv.*{message}"):
        load_file(text)


def test_names_are_unicode_normalized(load_file):
    assert load_file("state,action,next_state,probability,reward\n\u00e9,go,e\u0301,1,0\n").state_names == ("\u00e9",)


def test_axis_order_is_inferred_and_keys_are_mapped(load_file):
    expected = acjax.MDP(FOREST.transitions, FOREST.rewards, 0.8)
    by_action = FOREST.transitions.transpose(1, 0, 2)
    assert load_file({"P": by_action, "R": FOREST.rewards, "gamma": 0.8}, "a.npz") == expected
    assert (
        load_file({"T": by_action, "R": FOREST.rewards}, "a.npz", discount=0.8, keys={"transitions": "T"}) == expected
    )
    text = json.dumps({"transitions": FOREST.transitions.tolist(), "rewards": FOREST.rewards.tolist(), "discount": 0.8})
    assert load_file(text, "a.json") == expected


def test_ambiguous_shape_requires_axes(load_file):
    arrays = {"transitions": EXPECTED.transitions[:, ::-1], "rewards": np.array([0.0, 1])}
    with pytest.raises(ValueError, match="--axes"):
        load_file(arrays, "a.npz")
    from_argument = load_file(arrays, "a.npz", axes="action,state,next")
    assert from_argument == load_file(arrays | {"axes": "action,state,next"}, "a.npz")
    assert from_argument != load_file(arrays, "a.npz", axes="state,action,next")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ({"transitions": np.array([{}]), "rewards": 0}, "a.npz", "transitions cannot be read"),
        ({"transitions": np.ones((2, 1, 1, 1)), "rewards": 0}, "a.npz", "several models"),
        ({"T": 0, "rewards": 0}, "a.npz", "no array for transitions; its keys are T, rewards"),
        ("not a zip", "a.npz", "not an npz file"),
        ('{"P": [[[null]]], "R": [0]}', "a.json", r"transitions\[0, 0, 0\] is None"),
        ('{"P": [[[1]]], "R": [0], "R": [1]}', "a.json", "key 'R' appears twice"),
        ("[{}, {}]", "a.json", "one model"),
        ('{"rewards": 1,\n}', "a.json", "not valid JSON.*line"),
        ("", "a.xlsx", "not a recognised MDP source"),
    ],
)
def test_invalid_array_file_is_rejected(load_file, content, name, message):
    with pytest.raises(ValueError, match=message):
        load_file(content, name)


@pytest.mark.parametrize("mdp", [acjax.gridworld(), acjax.garnet(3, 3), load_case(EPISODIC)[1]])
def test_save_and_load_round_trip(mdp, tmp_path):
    mdp.save(tmp_path / "a.npz")
    assert acjax.load_mdp(tmp_path / "a.npz") == mdp


def test_built_in_names_take_options():
    assert acjax.load_mdp("garnet:states=8,actions=2,seed=3", 0.5) == acjax.garnet(8, 2, seed=3, discount=0.5)


@pytest.mark.parametrize(
    ("name", "discount", "state", "value"),
    [("FrozenLake-v1", 0.99, 0, 0.542026), ("CliffWalking-v1", 0.9, 36, -7.458134)],
)
def test_gymnasium_values(name, discount, state, value):
    gymnasium = pytest.importorskip("gymnasium")
    mdp = acjax.load_mdp(f"gym:{name}", discount)
    assert mdp == acjax.from_gymnasium(gymnasium.make(name).unwrapped, discount)
    assert_close(acjax.exact.optimal_values(mdp)[state], value, 5e-7)
    doubled = gymnasium.wrappers.TransformReward(gymnasium.make(name), lambda reward: 2 * reward)
    assert_close(acjax.from_gymnasium(doubled, discount).rewards, 2 * mdp.rewards)


@pytest.mark.slow
def test_frozen_lake_objective_approaches_optimum():
    pytest.importorskip("gymnasium")
    mdp, algorithm = acjax.load_mdp("gym:FrozenLake-v1"), acjax.OnlineActorCritic(200, actor_rate=1000)
    runs = acjax.simulate(mdp, algorithm, 10_000, [0, 200], chains=8)
    assert runs.objective[:, 0].max() < 0.02
    assert min(runs.limit.objective[1], runs.objective[:, 1].mean()) > 0.85 * runs.optimum


def test_environment_without_table_is_rejected():
    pytest.importorskip("gymnasium")
    with pytest.raises(ValueError, match="no table P"):
        acjax.load_mdp("gym:CartPole-v1")
