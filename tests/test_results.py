import copy
import csv
import errno
import functools
import json
import os
import zlib

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray
from cases import TESTS_DIRECTORY, assert_close, load_case

import acjax
from acjax.results.canvas import save_figure
from acjax.results.summary import Summary

CHECKSUM_FILE = TESTS_DIRECTORY / "stored" / "sweep_with_checksums.nc"
NAMES = {"state_names": ["=1+1", "$x_{$", "<b>\x1b[31m"], "action_names": ["_left", "NA"]}
MDP = acjax.MDP(load_case("dense_3x2")[1].transitions, load_case("dense_3x2")[1].rewards, **NAMES)
EXPERIMENTS = {
    "sweep": lambda: acjax.sweep(
        MDP, acjax.OnlineActorCritic(2, q0=np.eye(3, 2)), [10, 100], chains=[8, 5], times=[0.5, 1]
    ),
    "simulate": lambda: acjax.simulate(MDP, n=50, chains=4, seed=2**70),
    "solve_limit": lambda: acjax.solve_limit(MDP, acjax.OnlineActorCritic(exploration="power:0.5,2")),
    "predict": lambda: acjax.predict(MDP, paths=200),
    "convergence": lambda: acjax.convergence(MDP, times=[0, 10, 1e300]),
    "fluctuations": lambda: acjax.fluctuations(MDP, n=[10, 20], chains=100),
    "two_timescale": lambda: acjax.two_timescale(
        MDP, acjax.RegularizedActorCritic(box=5), [10, 100], 4, critic_step=0.1
    ),
    "inspect": lambda: acjax.inspect(MDP),
    "bandit": lambda: acjax.bandit([0, 1, 0], iterations=20, runs=5),
}


@functools.cache
def get_result(kind):
    return EXPERIMENTS[kind]()


@pytest.mark.parametrize("kind", EXPERIMENTS)
def test_every_result_reopens_equal_and_reruns_identically(kind, tmp_path):
    result = get_result(kind)
    result.save(tmp_path / "a.nc")
    reopened = acjax.load_result(tmp_path / "a.nc")
    assert reopened == result
    assert str(reopened) == str(result)
    assert json.loads(json.dumps(reopened.to_dict(), allow_nan=False)) == result.to_dict()
    assert reopened.to_xarray().identical(result.to_xarray())
    assert acjax.rerun(tmp_path / "a.nc").identical


@pytest.mark.parametrize("kind", EXPERIMENTS)
def test_every_view_has_labels_and_a_legend(kind):
    result = get_result(kind)
    for view in result.views():
        ax = plt.subplots()[1]
        assert result.plot(view, ax=ax) is ax
        assert ax.get_xlabel() and ax.get_ylabel() and ax.get_legend().get_texts()
        ax.figure.canvas.draw()


def test_a_prediction_is_drawn_with_a_sweep_or_with_chains():
    prediction = get_result("predict")
    assert len(get_result("simulate").plot(prediction=prediction).collections) == 6
    line = acjax.sweep(MDP, n=[10, 100], chains=4).plot(prediction=prediction).get_lines()[-1]
    assert_close(line.get_ydata(), prediction.error([10, 100]))
    with pytest.raises(ValueError, match="another algorithm"):
        get_result("sweep").plot(prediction=prediction)


@pytest.mark.parametrize(("name", "signature"), [("a.png", b"PNG"), ("a.pdf", b"%PDF"), ("a.svg", b"<svg")])
def test_figures_save_in_three_formats(name, signature, tmp_path):
    save_figure(get_result("sweep").figure(), tmp_path / name)
    assert signature in (tmp_path / name).read_bytes()[:400]


def test_user_labels_are_escaped(tmp_path):
    result = get_result("inspect")
    assert "\x1b" not in str(result)
    assert "<b>" not in result._repr_html_()
    assert "<td>&lt;b&gt;" in result._repr_html_()
    assert "<b>" not in Summary(["<b>"], {"<b>": ["<b>"]}, ["<b>"]).to_html()
    result.to_csv(tmp_path / "a.csv")
    with (tmp_path / "a.csv").open() as file:
        first_row = next(csv.DictReader(file))
    assert (first_row["state"], float(first_row["Q"])) == ("'=1+1", result.q[0, 0])
    assert result.to_xarray().state.values.tolist() == NAMES["state_names"]


def test_compare_joins_tables_and_overlays_plots():
    other = acjax.sweep(MDP, n=[20], chains=4)
    comparison = acjax.compare({"_first": get_result("sweep"), "$second": other})
    assert comparison.summary().columns["E sup error"] == [*get_result("sweep").mean, *other.mean]
    assert len(comparison.plot().get_legend().get_texts()) == 3
    with pytest.raises(ValueError, match="one kind"):
        acjax.compare({"a": other, "b": get_result("inspect")})


def test_format_1_still_opens_and_reruns():
    result = acjax.load_result(TESTS_DIRECTORY / "stored" / "sweep_format_1.nc")
    assert result.mdp == acjax.forest()
    assert (result.n.tolist(), result.sup_error.shape, result.settings["seed"]) == ([10, 100], (2, 8), 3)
    assert result.running_sup.shape == (2, 8, 2)
    assert acjax.rerun(result)


def test_file_with_checksums_opens_with_or_without_its_trailer(tmp_path):
    content = CHECKSUM_FILE.read_bytes()
    assert content[-15:] == b"acjax_crc32" + zlib.crc32(content[:-15]).to_bytes(4, "big")
    result = acjax.load_result(CHECKSUM_FILE)
    assert result.mdp == acjax.forest()
    assert (result.n.tolist(), result.chains.tolist(), result.settings["seed"]) == ([10, 100], [8, 5], 3)
    (tmp_path / "a.nc").write_bytes(content[:-15])  # now the attribute is verified
    assert acjax.load_result(tmp_path / "a.nc") == result


@pytest.mark.parametrize(("end", "message"), [(None, "checksum at its end"), (-15, "attribute acjax_sha256")])
def test_each_checksum_detects_a_changed_value(tmp_path, end, message):
    value = acjax.load_result(CHECKSUM_FILE).sup_error[0, 0]
    (tmp_path / "a.nc").write_bytes(CHECKSUM_FILE.read_bytes().replace(value.tobytes(), (2 * value).tobytes())[:end])
    with pytest.raises(ValueError, match=message):
        acjax.load_result(tmp_path / "a.nc")


def test_dataset_shares_its_arrays_with_the_attributes(tmp_path):
    original = acjax.load_result(CHECKSUM_FILE)
    result = type(original)(original.mdp, original.settings, original.provenance, copy.deepcopy(original.variables))
    assert result == original  # builds both datasets
    result.sup_error[1] *= 3
    result.n[0] = 20
    assert result != original
    np.testing.assert_array_equal(result.dataset.sup_error[1], 3 * original.sup_error[1])
    result.save(tmp_path / "a.nc")
    assert acjax.load_result(tmp_path / "a.nc").n.tolist() == [20, 100]


@pytest.mark.parametrize("kind", ["sweep", "simulate", "two_timescale"])
def test_results_of_the_miscompiled_kernel_have_a_remark(kind):
    result = copy.copy(get_result(kind))
    for engine, version, expected in (("kernel", "0.1.2", True), ("kernel", "0.1.10", False), ("scan", "0.1.2", False)):
        result.provenance = {"engine": engine, "device": "GPU", "versions": {"acjax": version}}
        assert ("miscompiled" in str(result)) == expected


def test_rerun_detects_changed_numbers(tmp_path):
    dataset = (
        get_result("sweep").to_xarray().drop_vars(["chains", "mean", "standard_error", "scaled_error"]).copy(deep=True)
    )
    dataset["sup_error"][0, 0] *= 1.1
    dataset.to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    outcome = acjax.rerun(tmp_path / "a.nc")
    assert not outcome
    assert [name for name, difference in outcome.differences.items() if difference] == ["sup_error"]


def test_rerun_requires_the_same_user_defined_functions():
    def make_algorithm(rate):
        return acjax.OnlineActorCritic(actor_rate=lambda t: rate + 0 * t)

    result = acjax.sweep(MDP, make_algorithm(2), 10, chains=4)
    with pytest.raises(ValueError, match="user-defined <lambda>"):
        acjax.rerun(result)
    with pytest.raises(ValueError, match="fingerprint"):
        acjax.rerun(result, make_algorithm(3))
    assert acjax.rerun(result, make_algorithm(2)).identical


def test_other_files_and_later_formats_are_rejected(tmp_path):
    (tmp_path / "text.nc").write_text("hello")
    with pytest.raises(ValueError, match="not a result saved by acjax"):
        acjax.load_result(tmp_path / "text.nc")
    xarray.Dataset(attrs={"acjax_format": 2}).to_netcdf(tmp_path / "later.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match="Upgrade acjax"):
        acjax.load_result(tmp_path / "later.nc")


class TestCheckpointing:
    @staticmethod
    def run_sweep(path, **overrides):
        """Return the result, and the number of chain-steps that it ran."""
        progress_calls = [(0, 0)]
        arguments = {
            "n": [10, 100],
            "chains": 20,
            "times": [0.5],
            "progress": lambda *state: progress_calls.append(state),
        }
        return acjax.sweep(MDP, out=path, **arguments | overrides), progress_calls[-1][0]

    def test_extending_a_sweep_reuses_and_keeps_stored_chains(self, tmp_path):
        path = tmp_path / "a.nc"
        assert self.run_sweep(path)[0] == acjax.load_result(path)
        result, steps = self.run_sweep(path, n=[100, 30], chains=25)
        assert steps == 5 * 100 + 25 * 30
        assert result == self.run_sweep(None, n=[100, 30], chains=25)[0]
        assert acjax.load_result(path) == self.run_sweep(None, n=[10, 30, 100], chains=[20, 25, 25])[0]
        assert self.run_sweep(path, chains=3) == (self.run_sweep(None, chains=3)[0], 0)

    def test_an_interrupted_sweep_resumes(self, tmp_path):
        def raise_interrupt(done, planned):
            if done > 200:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            self.run_sweep(tmp_path / "a.nc", progress=raise_interrupt, engine="scan")
        assert "interrupted" in str(acjax.load_result(tmp_path / "a.nc"))
        assert self.run_sweep(tmp_path / "a.nc", engine="scan") == (self.run_sweep(None, engine="scan")[0], 2000)
        assert "interrupted" not in str(acjax.load_result(tmp_path / "a.nc"))

    @pytest.mark.parametrize(
        ("overrides", "message"),
        [
            ({"seed": 1}, "seed is 0 there and 1 here"),
            ({"algorithm": acjax.OnlineActorCritic(2)}, "in alpha"),
            ({"times": None}, "times"),
        ],
    )
    def test_other_settings_require_overwrite(self, tmp_path, overrides, message):
        self.run_sweep(path := tmp_path / "a.nc")
        original = path.read_bytes()
        with pytest.raises(ValueError, match=f"{message}.*--overwrite"):
            self.run_sweep(path, **overrides)
        assert path.read_bytes() == original
        assert self.run_sweep(path, **overrides, overwrite=True)[0] == acjax.load_result(path)

    def test_other_versions_require_mix(self, tmp_path):
        result, path = self.run_sweep(None)[0], tmp_path / "a.nc"
        result.versions["jax"] = "0.0.1"
        result.save(path)
        with pytest.raises(ValueError, match=r"jax is 0\.0\.1 there.*--mix"):
            self.run_sweep(path, chains=30)
        assert self.run_sweep(path, chains=30, mix=True)[0].provenance["mixed_with"] == [result.provenance]

    def test_an_unwritable_path_fails_before_any_chain_runs(self, tmp_path):
        with pytest.raises(ValueError, match="Cannot write"):
            self.run_sweep(tmp_path / "missing" / "a.nc", progress=pytest.fail)

    def test_a_full_disk_leaves_the_previous_file(self, tmp_path, monkeypatch):
        def fail_fsync(_):
            raise OSError(errno.ENOSPC, "No space left on device")

        original = self.run_sweep(path := tmp_path / "a.nc")[0]
        monkeypatch.setattr(os, "fsync", fail_fsync)
        with pytest.raises(OSError, match="No space left"):
            self.run_sweep(path, chains=30)
        assert acjax.load_result(path) == original
        assert os.listdir(tmp_path) == ["a.nc"]
