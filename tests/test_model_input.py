"""Names, labels and options in the input of an MDP: each is read correctly or rejected, and never ignored."""

import collections
import json

import numpy as np
import pandas as pd
import pytest
import xarray
from cases import assert_close

import acjax
from acjax import checks

HEADER = "state,action,next_state,probability,reward"
ROWS = [(0, 0, 1, 0.25, 7.0), (0, 0, 2, 0.75, 1 / 3), (1, 0, 2, 1.0, 0.0), (2, 0, 0, 1.0, -2.0)]
FRAME = pd.DataFrame(ROWS, columns=HEADER.split(",")).iloc[:, ::-1]
TRANSITIONS = np.array([[[0.5, 0.5], [0.1, 0.9]], [[1.0, 0.0], [0.3, 0.7]]])
REWARDS = np.array([[1.0, 2.0], [3.0, 4.0]])
NAMES = {"state_names": ["low", "high"], "action_names": ["wait", "cut"]}
REWARD_FRAME = pd.DataFrame(REWARDS, *NAMES.values())


@pytest.fixture
def load_csv(tmp_path):
    def write_and_load(text, **options):
        (tmp_path / "mdp.csv").write_text(text, encoding="utf-8")
        return acjax.load_mdp(tmp_path / "mdp.csv", **options)

    return write_and_load


@pytest.fixture(params=["json", "npz"])
def load_arrays(request, tmp_path):
    def write_and_load(extra_arrays, **options):
        arrays = {"transitions": [[[0, 1, 0]], [[0, 0, 1]], [[0, 0, 1]]], "rewards": [1, 2, 0]} | extra_arrays
        path = tmp_path / f"mdp.{request.param}"
        if request.param == "json":
            path.write_text(json.dumps(arrays))
        else:
            np.savez(path, **arrays)
        return acjax.load_mdp(path, **options)

    return write_and_load


@pytest.mark.parametrize(
    ("field", "value", "headings"),
    [
        ("discount", "0.25", "disc_factor discount-rate DiscountRate discont dicsount gama disc beta mdp_discount"),
        ("terminal", "yes", "dones terminl dnoe is_end episode_over isAbsorbing final terminalflag not_done term"),
        ("initial", "1", "initial initial_prob start_probability is_start mu"),
    ],
)
def test_near_miss_column_is_rejected(load_csv, field, value, headings):
    for heading in headings.split():
        with pytest.raises(ValueError, match=f"'{heading}' is not recognised, but it resembles {field}"):
            load_csv(f"{HEADER},{heading}\ns,go,s,1,3,{value}\n")


def test_unrelated_columns_are_accepted(load_csv):
    extra_columns = {"note": "done", "count": "1", "account": "0.5", "node": "1", "weekend": "yes", "done_by": "Y"}
    extra_columns |= {"end_time": "1", "start": "2024-01-01", "discounted_return": "12.5", "reward_std": "0.5"}
    extra_columns |= {"truncated": "no", "initials": "N", "term": "spring", "distance": "0.5", "terminal_name": "B"}
    text = f"{HEADER},{','.join(extra_columns)}\ns,go,s,1,3,{','.join(extra_columns.values())}\n"
    assert load_csv(text) == load_csv(f"{HEADER}\ns,go,s,1,3\n")


def test_column_synonyms_are_read_and_an_override_resolves_a_near_miss(load_csv):
    mdp = load_csv(f"{HEADER},Is Done,gamma\ns,go,s,1,3,yes,0.25\n")
    assert (mdp.episodic, mdp.discount) == (True, 0.25)
    assert load_csv(f"{HEADER},disc\ns,go,s,1,3,0.25\n", discount=0.5).discount == 0.5


@pytest.mark.parametrize(
    ("key", "value", "field"),
    [
        ("discount-rate", 0.25, "discount"),
        ("\N{GREEK SMALL LETTER GAMMA}", 0.25, "discount"),
        ("initial_state", 1, "initial"),
        ("mu0", [0.5, 0.5, 0], "initial"),
        ("start", 0, "initial"),
        ("terminals", [2], "terminal"),
        ("goal_states", [2], "terminal"),
        ("axis_order", "state,action,next", "axes"),
        ("state_labels", ["a", "b", "c"], "state_names"),
    ],
)
def test_near_miss_key_is_rejected(load_arrays, key, value, field):
    with pytest.raises(ValueError, match=f"'{key}' is not recognised, but it resembles {field}"):
        load_arrays({key: value})


def test_nested_json_key_is_rejected(tmp_path):
    (path := tmp_path / "mdp.json").write_text('{"P": [[[1]]], "R": [3], "parameters": {"gamma": 0.5}}')
    with pytest.raises(ValueError, match=r"'parameters\.gamma'.*top level"):
        acjax.load_mdp(path)


def test_unrelated_keys_are_accepted_and_synonyms_are_read(load_arrays):
    unrelated = {"name": "x", "seed": 1, "states": 3, "n_actions": 1, "initial_q": [[0], [0], [0]], "end_time": 2}
    assert load_arrays(unrelated | {"goal": "profit", "initial_values": [0, 0, 0], "beta": 7}) == load_arrays({})
    synonyms = {"Discount Factor": 0.5, "terminalStates": ["c"], "states": ["a", "b", "c"]}
    assert load_arrays(synonyms) == load_arrays({"discount": 0.5, "terminal": [2], "state_names": ["a", "b", "c"]})
    assert load_arrays({"disc": 0.5}, keys={"discount": "disc"}).discount == 0.5


@pytest.mark.parametrize(
    "notes", [('"safe', "risky", "x"), ('"safe', '"risky', "x"), ('"safe', '5 ft 2"', "x"), ("x", '"safe', "x")]
)
def test_open_quote_is_rejected_if_it_merges_rows(load_csv, notes):
    lines = [f"s,{action},s,1,1,{note}\n" for action, note in zip("abc", notes, strict=True)]
    with pytest.raises(ValueError, match=f"Line {notes.index('"safe') + 2} has an open quote"):
        load_csv(f"{HEADER},note\n{''.join(lines)}")


def test_quoted_line_break_and_quote_in_comment_keep_every_row(load_csv):
    text = f'{HEADER},note\ns,a,s,1,1,"one,\ntwo, 3, four, five, six"\n# next, "cut\ns,b,s,1,5,\n'
    assert load_csv(text).rewards.tolist() == [[1, 5]]


def test_commented_out_row_is_not_read_as_another_state(load_csv):
    with pytest.raises(ValueError, match="Line 3 starts with '# s'"):
        load_csv(f"{HEADER}\ns,go,s,1,1\n# s,go,s,1,5\n")


@pytest.mark.parametrize(
    "table",
    [
        FRAME,
        FRAME.astype(float).assign(note=None).rename(columns=str.upper),
        FRAME.convert_dtypes().set_index(["state", "action"]),
        FRAME.to_records(),
        FRAME.to_dict("list") | {"action": 0},
        FRAME.to_dict("series"),
        FRAME.to_dict("records"),
        list(FRAME.itertuples()),
        list(map(collections.namedtuple("Row", "s a t p r")._make, ROWS)),
        pd.DataFrame(ROWS),
        pd.DataFrame(ROWS).iloc[::-1],
    ],
)
def test_table_is_read_by_column_name(table):
    assert acjax.MDP.from_outcomes(table) == acjax.MDP.from_outcomes(ROWS)


def test_data_frame_equals_its_csv_file(load_csv, tmp_path):
    expected = load_csv(f"{HEADER},done,discount\nb,go,a,1,2,,0.5\na,go,end,1,3,True,0.5\n")
    frame = pd.read_csv(tmp_path / "mdp.csv")
    assert acjax.MDP.from_outcomes(frame) == expected
    assert acjax.MDP.from_outcomes(frame, state_names=["end", "a", "b"]).rewards.tolist() == [[0], [3], [2]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (FRAME.rename(columns={"next_state": "s2"}), "lacks next_state"),
        (FRAME.assign(is_end=True), "resembles terminal"),
        (FRAME.assign(state=[0, 0, None, 2]), "row 2: state is ''"),
        (FRAME.to_dict("list") | {"reward": [1]}, "equally long"),
        (FRAME.to_dict("series") | {"reward": FRAME.reward[::-1]}, "different indexes"),
        (FRAME.to_dict("list") | {"done": np.ma.masked_equal([0, 0, 1, 0], 1)}, "masked entries in done"),
        ([(0, 0, 0, 1, 3, 0.9)], r"outcomes\[0, 5\] is 0.9"),
    ],
)
def test_invalid_table_is_rejected(table, message):
    with pytest.raises(ValueError, match=message):
        acjax.MDP.from_outcomes(table)


@pytest.mark.parametrize(
    "rewards",
    [
        REWARD_FRAME.iloc[::-1, ::-1],
        REWARD_FRAME.T,
        pd.DataFrame(REWARDS),
        pd.DataFrame(REWARDS).iloc[::-1],
        pd.DataFrame(REWARDS.T).rename_axis("action"),
        xarray.DataArray(REWARDS.T, dims=("action", "state")),
    ],
)
def test_labelled_rewards_are_aligned(rewards):
    assert_close(acjax.MDP(TRANSITIONS, rewards, **NAMES).rewards, REWARDS)


def test_labelled_vectors_and_transitions_are_aligned():
    expected = acjax.MDP(TRANSITIONS, [5, 0], initial=[0.25, 0.75], terminal=[1], **NAMES)
    rewards, initial = pd.Series({"high": 0, "low": 5}), pd.Series({"high": 0.75, "low": 0.25})
    frames = [pd.DataFrame(matrix, *[NAMES["state_names"]] * 2).iloc[:, ::-1] for matrix in TRANSITIONS.swapaxes(0, 1)]
    assert acjax.MDP(frames, rewards, 0.9, initial, rewards == 0, axes="action,state,next", **NAMES) == expected
    assert expected.replace(initial={"low": 1}).initial.tolist() == [1, 0]
    # Without names, the rewards define the order of the labels.
    assert acjax.MDP(TRANSITIONS, REWARD_FRAME, initial=initial).initial.tolist() == [0.25, 0.75]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rewards": REWARD_FRAME.rename({"low": "lo"})} | NAMES, "rewards is labelled lo, high"),
        ({"rewards": pd.Series([1, 2], ["cut", "wait"])} | NAMES, "the states are low, high"),
        ({"initial": pd.Series({"b": 0.75, "a": 0.25})}, "initial is labelled b, a"),
        ({"transitions": xarray.DataArray(TRANSITIONS, dims=("action", "state", "next"))}, "axis titled action"),
        ({"transitions": xarray.DataArray(TRANSITIONS, dims=("next", "action", "state"))}, "axes titled next_state"),
        ({"rewards": np.ma.masked_equal(REWARDS, 4)}, "rewards has masked"),
        ({"transitions": list(np.ma.masked_equal(TRANSITIONS, 0))}, "transitions has masked"),
        ({"initial": np.ma.masked_equal([1, 0], 0)}, "initial has masked"),
        ({"terminal": np.ma.array([False, True], mask=[False, True])}, "terminal has masked"),
        ({"terminal": pd.Series([True])}, "or 2 booleans"),
        ({"terminal": pd.Series([True, None], dtype="boolean")}, "or 2 booleans"),
        ({"state_names": ["a\0", "b"]}, "NUL"),
        ({"state_names": ["\ud800", "b"]}, "UTF-8"),
        ({"action_names": [b"\xff", b"b"]}, "UTF-8"),
        ({"action_names": {"wait", "cut"}}, "must be a list"),
    ],
)
def test_mismatched_labels_masks_and_unstorable_names_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        acjax.MDP(**{"transitions": TRANSITIONS, "rewards": REWARDS} | arguments)


@pytest.mark.parametrize(
    ("permute", "axis"), [(lambda frame: frame.iloc[::-1], 0), (lambda frame: frame.iloc[:, ::-1], 1)]
)
def test_permuted_integer_labels_are_rejected(permute, axis):
    mdp, policy = acjax.MDP(TRANSITIONS, REWARDS), pd.DataFrame([[0.25, 0.75], [1, 0]])
    with pytest.raises(ValueError, match=rf"policy .* out of order \(1, 0\).*sort_index\(axis={axis}\).*to_numpy"):
        acjax.exact.objective(mdp, permute(policy))
    with pytest.raises(ValueError, match=r"q0 .* out of order"):
        acjax.simulate(mdp, acjax.OnlineActorCritic(q0=permute(policy)), n=1, times=[0])
    expected = acjax.exact.objective(mdp, policy.to_numpy())
    assert acjax.exact.objective(mdp, permute(policy).sort_index(axis=axis)) == expected


def test_only_permuted_series_labels_are_rejected():
    with pytest.raises(ValueError, match="out of order"):
        checks.validate_finite_array("v0", pd.Series([5, 6, 7], [0, 2, 1]))
    for labels in ([0, 1, 2], [7, 3, 5], ["b", "c", "a"]):
        assert checks.validate_finite_array("v0", pd.Series([5, 6, 7], labels)).tolist() == [5, 6, 7]
    # The labels of a list of values index nothing.
    assert checks.validate_increasing("times", pd.Series([2, 1]).sort_values()).tolist() == [1, 2]


def test_byte_strings_are_decoded(tmp_path):
    names = np.array([b"a", "\u00e9".encode()])
    np.savez(tmp_path / "a.npz", P=[[[0, 1]], [[0, 1]]], R=[1, 0], state_names=names, terminal=names[1:])
    mdp = acjax.load_mdp(tmp_path / "a.npz")
    assert (mdp.state_names, mdp.initial.tolist()) == (("a", "\u00e9"), [1, 0])


@pytest.mark.parametrize("option", [{"axes": "action,state,next"}, {"keys": {"rewards": "cost"}}])
@pytest.mark.parametrize("source", ["forest", "gym:FrozenLake-v1", "{}/saved.npz", "{}/table.csv"])
def test_inapplicable_option_is_rejected(tmp_path, source, option):
    acjax.forest().save(tmp_path / "saved.npz")
    FRAME.to_csv(tmp_path / "table.csv")
    with pytest.raises(ValueError, match=f"{next(iter(option))}=.* applies only to"):
        acjax.load_mdp(source.format(tmp_path), **option)


@pytest.mark.parametrize(
    ("source", "message"),
    [("garnet:seed=1,seed=2", "seed appears twice"), ("forest:wait_reward=yes", "wait_reward must be a finite")],
)
def test_invalid_option_is_rejected(source, message):
    with pytest.raises(ValueError, match=message):
        acjax.load_mdp(source)


@pytest.mark.parametrize(
    ("arguments", "expected_sums"),
    [
        ((3, 2, 2, 0), (97, 38.79279260760111, 51.6427840860173)),
        ((5, 3, None, 0), (5850, 565.588359844392, 1352.2795941573802)),
        ((64, 4, None, 1), (26173952, 163966.87191770168, 414036.9830121099)),
        ((1000, 10, 10, 7), (2511286086116, 500004980.7464531, 2506598141.5146112)),
    ],
)
def test_garnet_does_not_change_with_numpy(arguments, expected_sums):
    """The weighted sums are those of acjax 0.1.2. A failure means that a stream of NumPy's Generator changed."""
    rows = acjax.garnet(*arguments).outcomes.to_rows()
    weights = np.arange(1, len(rows.state) + 1)
    assert weights @ rows.next_state == expected_sums[0]
    np.testing.assert_allclose([weights @ rows.probability, weights @ rows.reward], expected_sums[1:], rtol=1e-12)


def test_inspection_has_no_negative_zero():
    inspection = acjax.inspect(acjax.MDP(TRANSITIONS, -np.zeros(2)))
    assert not any(np.signbit(values[values == 0]).any() for values in inspection.get_group("").values())
    assert "moves at most 0." in str(inspection)
