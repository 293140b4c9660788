import json
import sys

import numpy as np
import pytest
from cases import assert_close, load_case

import acjax
from acjax.cli.main import main


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """Run the program in this process, in an empty directory. Return the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(command):
        monkeypatch.setattr(sys, "argv", ["acjax", *command.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command


def run_json(run_cli, command):
    status, out, err = run_cli(command + " --json")
    assert status == 0, err
    return json.loads(out)


def test_bare_sweep_runs_the_demonstration(run_cli):
    output = run_json(run_cli, "sweep")
    assert (output["n"], output["chains"][0]) == ([100, 300, 1000, 3000, 10_000], 256)
    rate = output["rate"]
    assert abs(rate["slope"] + 0.5) < 1.25 * (rate["high"] - rate["low"])  # 5 standard errors
    assert_close([output["objective_start"], output["objective_end"]], [7.97, 17.74], 0.005)


def test_sweep_matches_the_python_api_and_its_file_can_be_plotted_and_rerun(run_cli, tmp_path):
    command = "sweep forest --n 1e2,1e3 --horizon 2 --chains 1e1 --seed 3 --alpha 2 --actor-rate 5 --discount 0.8"
    status, out, _ = run_cli(command + " --out a.nc --csv a.csv --plot a.pdf")
    expected = acjax.sweep(acjax.forest(discount=0.8), acjax.OnlineActorCritic(2, actor_rate=5), [100, 1000], 2, 10, 3)
    assert (status, out) == (0, f"{expected}\nWrote a.nc, a.csv, a.pdf\n")
    assert acjax.load_result("a.nc") == expected
    assert_close(np.loadtxt("a.csv", delimiter=",", skiprows=1, usecols=2), expected.mean, 0)
    assert run_json(run_cli, "rerun a.nc")["identical"]
    assert run_cli("plot a.nc --out b.svg --what scaled_error")[0] == 0
    assert (tmp_path / "b.svg").exists()


@pytest.mark.parametrize(
    ("command", "key", "expected"),
    [
        ("limit forest --times 1,2", "objective", lambda: acjax.solve_limit(acjax.forest(), times=[1, 2]).objective),
        (
            "simulate forest --n 50 --chains 4",
            "gap",
            lambda: acjax.simulate(acjax.forest(), n=50, chains=4).gap.mean(0),
        ),
        ("convergence forest --times 1e9", "gap", lambda: acjax.convergence(acjax.forest(), times=[1e9]).gap),
        ("inspect forest:fire=0.3", "optimal_values", lambda: acjax.exact.optimal_values(acjax.forest(fire=0.3))),
    ],
)
def test_commands_match_the_python_api(run_cli, command, key, expected):
    assert_close(run_json(run_cli, command)[key], expected(), 0)


@pytest.mark.slow
def test_algorithm_options_read_array_files(run_cli, tmp_path):
    data, mdp, algorithm = load_case("dense_3x2")
    (tmp_path / "m.json").write_text(json.dumps(data))
    np.savez("f.npz", data["regularised"]["features"])
    (tmp_path / "t.json").write_text(json.dumps(data["exact"]["theta"]))
    command = "limit m.json --algorithm regularized --regularizer tsallis --temperature 0.3 --features f.npz"
    output = run_json(run_cli, f"{command} --theta0 t.json --alpha 2 --times 5")
    assert_close(output["params"]["w"][0], data["regularised"]["tsallis"]["ode"]["w"], 1e-8)
    assert run_json(run_cli, "predict m.json --alpha 2")["constant"] == acjax.predict(mdp, algorithm).constant


@pytest.mark.slow
def test_bench_programs_give_the_same_error(run_cli):
    table = run_json(run_cli, "bench --shapes 3x2 --chains 400 --seconds 1e-6")["table"]
    assert table["program"][:2] == ["plain JAX", "scan"]
    assert table["sqrt(N) x error"][0] == pytest.approx(table["sqrt(N) x error"][1], rel=0.12)  # 5 standard errors


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sweep --n ten", "--n must be numbers"),
        ("sweep --n 5", "alpha / N is 2"),
        ("sweep missing.csv", "missing.csv: No such file"),
        ("sweep garnet:size=3", "An option of garnet must be one of states"),
        ("sweep --box 3", "--box does not apply to the algorithm online"),
        ("sweep --algorithm ppo", "--algorithm must be one of online"),
        ("sweep --actor-rate fast", "actor_rate is 'fast'"),
        ("sweep --plot a.bmp", "must be one of png, pdf, svg"),
        ("sweep --out missing/a.nc", "Cannot write"),
        ("sweep --out existing.csv", "not a result saved by acjax"),
        ("sweep --csv existing.csv", "is not an earlier output of --csv"),
        ("limit --out existing.csv", "existing.csv exists"),
    ],
)
def test_invalid_input_prints_one_line_and_preserves_files(run_cli, tmp_path, command, message):
    (tmp_path / "existing.csv").write_text(text := "state,action,next_state,probability,reward")
    status, out, err = run_cli(command)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert (tmp_path / "existing.csv").read_text() == text


def test_version_is_printed(run_cli):
    assert run_cli("--version")[:2] == (0, f"acjax {acjax.__version__}\n")
