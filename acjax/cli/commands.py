"""The commands. Each calls the Python function of the same name."""

import functools
from collections.abc import Callable
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated

import typer

import acjax
from acjax.cli.cluster import Cluster
from acjax.cli.options import Model, Setup, drop_unset, make_option, parse_array, parse_integer, parse_numbers
from acjax.cli.output import Csv, Json, Output, Overwrite, ResumableOutput, validate_inputs_preserved

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_GROUPS = Cluster, Output, ResumableOutput, Model, Setup
_GROUP_OPTIONS = {group: signature(group, eval_str=True).parameters for group in _GROUPS}

Scales = Annotated[str | None, make_option("The step scales N, as in 1e2,1e4.", "--n", "-n")]
Horizon = Annotated[float | None, make_option("The horizon T: 1, or 20 in the demonstration.")]
Times = Annotated[str | None, make_option("Times to record, as in 0.5,1,2.")]
_make_count_option = functools.partial(typer.Option, parser=parse_integer, metavar="INTEGER")
Chains = Annotated[int | None, _make_count_option(help="The number of chains.")]
MaxChains = Annotated[int | None, _make_count_option(help="The maximum number of chains for --rtol.")]
Rtol = Annotated[float | None, make_option("Add chains until each 95% interval is this fraction of its mean.")]
Policy = Annotated[str | None, make_option("A JSON or npz file; uniform by default.")]
Reward = Annotated[str | None, make_option("Rewards at equally spaced actions from -1 to 1, or a file of points.")]
Image = Annotated[Path | None, make_option("A PNG, PDF or SVG file; by default FILE as PNG.", "--out", "--plot", "-o")]
View = Annotated[str | None, make_option("One view only, such as error, policy or gap.")]
Seed = Annotated[int, make_option("The random seed.")]
Norm = Annotated[str, make_option("l2, l1 or max.")]
Engine = Annotated[str, make_option("auto, scan, or kernel (GPU).")]
Predict = Annotated[bool, make_option("Also predict the error, and plot it.", "--predict")]
ResultFile = Annotated[Path, typer.Argument(metavar="FILE", help="A stored result.")]


def _register_command(command: Callable[..., None]) -> None:
    """Add `command` to `app`. A parameter that is an option group stands for the parameters of its constructor."""
    parameters = signature(command).parameters
    groups = {name: item.annotation for name, item in parameters.items() if item.annotation in _GROUPS}
    options = [item for name, item in parameters.items() if name not in groups]
    options += [item for group in groups.values() for item in _GROUP_OPTIONS[group].values()]

    @functools.wraps(command)
    def call_command(**values: object) -> None:
        validate_inputs_preserved(values)
        for name, group in groups.items():  # in order, so that a job is joined before JAX starts a back end
            values[name] = group(**{key: values.pop(key) for key in _GROUP_OPTIONS[group]})
        command(**values)

    vars(call_command)["__signature__"] = Signature([item.replace(kind=item.KEYWORD_ONLY) for item in options])
    call_command.__annotations__ = {item.name: item.annotation for item in options}
    app.command()(call_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"acjax {acjax.__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)]


@app.callback()
def declare_global_options(version: Version = False) -> None:
    """How closely a stochastic actor-critic algorithm follows its limit ODE. Start with: acjax sweep"""


@_register_command
def sweep(
    cluster: Cluster,
    output: ResumableOutput,
    setup: Setup,
    n: Scales = None,
    horizon: Horizon = None,
    chains: Chains = None,
    seed: Seed = 0,
    norm: Norm = "l2",
    times: Times = None,
    rtol: Rtol = None,
    max_chains: MaxChains = None,
    engine: Engine = "auto",
    predict: Predict = False,
    mix: Annotated[bool, make_option("Resume --out from another engine, device or version.", "--mix")] = False,
) -> None:
    """Estimate E sup |chain - ODE| for each step scale N."""
    horizon = setup.resolve_horizon(horizon, record_times := parse_numbers("times", times))
    algorithm = setup.build_algorithm()
    arguments = drop_unset(n=[100, 300, 1000, 3000, 10_000], chains=256) if setup.is_demo else {}
    arguments |= drop_unset(n=parse_numbers("n", n), chains=chains, times=record_times, max_chains=max_chains)
    arguments |= drop_unset(rtol=rtol, engine=engine, out=output.out, overwrite=output.overwrite, mix=mix)
    prediction = acjax.predict(setup.mdp, algorithm, horizon, norm) if predict else None
    with output.write_partial_result(prediction):
        result = acjax.sweep(setup.mdp, algorithm, horizon=horizon, seed=seed, norm=norm, progress=True, **arguments)
    output.write(result, prediction)


@_register_command
def simulate(
    cluster: Cluster,
    output: Output,
    setup: Setup,
    n: Annotated[float, make_option("The step scale N.", "--n", "-n")] = 1000,
    horizon: Horizon = None,
    times: Times = None,
    chains: Chains = None,
    seed: Seed = 0,
    engine: Engine = "auto",
    predict: Predict = False,
) -> None:
    """Simulate chains and compare their learning with the ODE's."""
    horizon = setup.resolve_horizon(horizon, record_times := parse_numbers("times", times))
    algorithm = setup.build_algorithm()
    prediction = acjax.predict(setup.mdp, algorithm, record_times[-1] if record_times else horizon) if predict else None
    arguments = drop_unset(chains=chains, seed=seed, horizon=horizon, engine=engine)
    output.write(acjax.simulate(setup.mdp, algorithm, n, record_times, progress=True, **arguments), prediction)


@_register_command
def limit(output: Output, setup: Setup, horizon: Horizon = None, times: Times = None) -> None:
    """Solve the limit ODE."""
    horizon = setup.resolve_horizon(horizon, record_times := parse_numbers("times", times))
    output.write(acjax.solve_limit(setup.mdp, setup.build_algorithm(), record_times, horizon=horizon))


@_register_command
def predict(
    output: Output,
    setup: Setup,
    horizon: Horizon = None,
    norm: Norm = "l2",
    times: Times = None,
    seed: Seed = 0,
    error: Annotated[float, make_option("Report the N that this mean error requires.")] = 0.01,
) -> None:
    """Predict the size of the error without simulating."""
    horizon = setup.resolve_horizon(horizon, record_times := parse_numbers("times", times))
    algorithm = setup.build_algorithm()
    output.write(acjax.predict(setup.mdp, algorithm, horizon, norm, times=record_times, seed=seed, target=error))


@_register_command
def convergence(output: Output, setup: Setup, times: Times = None) -> None:
    """Compute the critic error and the optimality gap along the ODE, up to t = 1e300."""
    output.write(acjax.convergence(setup.mdp, setup.build_algorithm(), parse_numbers("times", times)))


@_register_command
def fluctuations(
    output: Output, setup: Setup, n: Scales = None, horizon: float = 1.0, chains: Chains = None, seed: Seed = 0
) -> None:
    """Measure the fluctuation terms of the limit theorem's proof."""
    arguments = drop_unset(n=parse_numbers("n", n), horizon=horizon, chains=chains, seed=seed)
    output.write(acjax.fluctuations(setup.mdp, setup.build_algorithm(), **arguments))


@_register_command
def two_timescale(
    cluster: Cluster,
    output: Output,
    setup: Setup,
    steps: Annotated[str | None, make_option("Step counts to record, as in 1e3,1e6.")] = None,
    critic_step: Annotated[str | None, make_option("Schedule by step count; power:0.5,0.6,100 by default.")] = None,
    actor_step: Annotated[str | None, make_option("Schedule by step count; power:0.05,0.9,100 by default.")] = None,
    chains: Chains = None,
    seed: Seed = 0,
    engine: Engine = "auto",
) -> None:
    """Run the regularised algorithm, or td, with decaying step sizes."""
    arguments = drop_unset(steps=parse_numbers("steps", steps), critic_step=critic_step, actor_step=actor_step)
    arguments |= drop_unset(algorithm=setup.build_algorithm("regularized", default_alpha=1.0), chains=chains)
    output.write(acjax.two_timescale(setup.mdp, seed=seed, engine=engine, progress=True, **arguments))


@_register_command
def inspect(output: Output, model: Model, policy: Policy = None) -> None:
    """Report an MDP's exact quantities, and which of the paper's assumptions hold."""
    output.write(acjax.inspect(model.mdp, parse_array("policy", policy)))


@_register_command
def bandit(
    output: Output,
    reward: Reward = None,
    curvature: Annotated[float, make_option("Of the default reward, 1 - curvature (a - 0.5)^2.")] = 10.0,
    temperatures: Annotated[str | None, make_option("By default 0.1,0.2,0.5.")] = None,
    steps: Annotated[str | None, make_option("Step sizes; by default 0.005,0.001.")] = None,
    iterations: int = 1000,
    runs: int = 1000,
    seed: Seed = 0,
) -> None:
    """Run the continuous bandit of Suttle et al., and draw its two figures with --plot."""
    grid = drop_unset(temperatures=parse_numbers("temperatures", temperatures), steps=parse_numbers("steps", steps))
    rewards = parse_array("reward", reward)
    output.write(acjax.bandit(rewards, iterations=iterations, runs=runs, seed=seed, curvature=curvature, **grid))


@app.command()
def plot(
    file: ResultFile,
    out: Image = None,
    what: View = None,
    csv: Csv = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Print and plot a stored result."""
    image_path = out or file.with_suffix(".png")
    validate_inputs_preserved({"file": file, "plot": image_path, "csv": csv})
    Output(as_json, image_path, csv, overwrite=overwrite).write(acjax.load_result(file), view=what)


@app.command()
def rerun(file: ResultFile, as_json: Json = False) -> None:
    """Recompute a stored result and compare. The exit status is 1 if they differ."""
    output = Output(as_json)
    with output.write_partial_result():
        comparison = acjax.rerun(file, progress=True)
    output.write(comparison)
    raise typer.Exit(0 if comparison else 1)


@_register_command
def bench(
    output: Output,
    shapes: Annotated[str | None, make_option("Garnets, as states x actions x branching: 5x3x5,64x4x4.")] = None,
    chains: Annotated[str | None, make_option("Numbers of chains, as in 256,4096.")] = None,
    seconds: Annotated[float, make_option("The approximate duration of each timed call.")] = 1.0,
) -> None:
    """Measure this machine's throughput against plain JAX."""
    chain_counts = drop_unset(chains=parse_numbers("chains", chains))
    output.write(acjax.bench(shapes.split(",") if shapes else None, seconds=seconds, **chain_counts))
