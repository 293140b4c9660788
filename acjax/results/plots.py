"""Each view of a result, as a function that draws on a `Canvas`."""

import math
from collections.abc import Callable, Mapping

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from acjax import checks
from acjax.results.bandit import Bandit
from acjax.results.base import PARAMETER_PREFIX, Result
from acjax.results.benchmark import Benchmark
from acjax.results.canvas import PANEL_INCHES, Canvas, escape_label
from acjax.results.convergence import Convergence
from acjax.results.fluctuations import Fluctuations
from acjax.results.inspection import Inspection
from acjax.results.learning import Learning
from acjax.results.prediction import Prediction
from acjax.results.statistics import Estimate, estimate_mean
from acjax.results.sweep import Sweep
from acjax.results.two_timescale import TwoTimescale

_VIEWS: dict[str, Callable[..., None]] = {}
_MAX_ENTRIES, _MAX_CHAINS = 6, 32  # per plot
_SUP_LABEL = r"E sup$_t$ |chain $-$ ODE|"
_CURVE_LABELS = {"objective": "objective J", "gap": r"gap J* $-$ J", "critic_error": r"critic error |Q $-$ Q$^f$|"}


def _register_view(*names: str) -> Callable[[Callable[..., None]], None]:
    """Register a function of (canvas, result, view, prediction) for the views whose first word is in `names`."""
    return lambda function: _VIEWS.update(dict.fromkeys(names, function))


def draw_view(result: Result, view: str, ax: Axes | None, prediction: Prediction | None) -> Axes:
    """Draw one view. A `prediction` adds its line to errors and its bands to parameters."""
    checks.validate_choice("what", view, result.views())
    if prediction is not None:
        if getattr(prediction, "kind", None) != "predict" or prediction.mdp != result.mdp:
            raise ValueError("prediction must be the result of acjax.predict on the same MDP.")
        for name in ("algorithm", "horizon", "norm"):
            if result.settings.get(name, prediction.settings[name]) != prediction.settings[name]:
                raise ValueError(f"The prediction has another {name} than this result. Predict with the same settings.")
    _VIEWS[view.split()[0]](canvas := Canvas(ax), result, view, prediction)
    return canvas.finalize_axes()


def draw_panels(result: Result, prediction: Prediction | None) -> Figure:
    """Draw the main views side by side, at most three to a row."""
    views = [view for view in result.panels if view in result.views()]
    column_count = len(views) if len(views) <= 3 else 2
    row_count = math.ceil(len(views) / column_count)
    figure = plt.figure(figsize=(PANEL_INCHES[0] * column_count, PANEL_INCHES[1] * row_count), layout="constrained")
    for position, view in enumerate(views, 1):
        draw_view(result, view, figure.add_subplot(row_count, column_count, position), prediction)
    return figure


def draw_overlay(results: Mapping[str, Result], view: str | None, ax: Axes | None) -> Axes:
    """Draw the same view of several results."""
    default_view = next(iter(results.values())).views()[0]
    view, canvas = view or ("objective" if default_view == "params" else default_view), Canvas(ax)
    for canvas.result_name, result in results.items():
        _VIEWS[checks.validate_choice("what", view, result.views()).split()[0]](canvas, result, view, None)
    return canvas.finalize_axes()


def _draw_error_bars(canvas: Canvas, n: np.ndarray, means: Estimate, label: str, scale: np.ndarray | float = 1) -> None:
    order, style = np.argsort(n), canvas.make_style(label, has_markers=True)
    bar_lengths = np.nan_to_num(scale * np.array([means.mean - means.low, means.high - means.mean]))
    canvas.ax.errorbar(n[order], (scale * means.mean)[order], bar_lengths[:, order], capsize=3, **style)
    canvas.ax.set(xscale="log", xlabel="step scale N")


def _draw_reference_slope(canvas: Canvas, n: np.ndarray, mean: np.ndarray) -> None:
    if (mean > 0).any():
        n, mean = n[mean > 0], mean[mean > 0]
        line = 0.8 * mean[n.argmax()] * np.sqrt(n.max() / np.sort(n))
        canvas.draw_reference_line(np.sort(n), line, r"slope $N^{-1/2}$")
        canvas.ax.set_yscale("log")


@_register_view("error", "scaled_error")
def _draw_error(canvas: Canvas, sweep: Sweep, view: str, prediction: Prediction | None) -> None:
    scale = np.sqrt(sweep.n) if view == "scaled_error" else np.ones(len(sweep.n))
    means = sweep.estimate._replace(mean=np.where(sweep.measured, sweep.mean, np.nan))
    _draw_error_bars(canvas, sweep.n, means, "" if canvas.result_name else "simulated, with 95% intervals", scale)
    if prediction:
        order = np.argsort(sweep.n)
        canvas.ax.plot(sweep.n[order], (scale * prediction.error(sweep.n))[order], **canvas.make_style("predicted"))
    elif view == "error":
        _draw_reference_slope(canvas, sweep.n, sweep.mean)
    label = f"{_SUP_LABEL}, {sweep.settings['norm']} norm"
    canvas.ax.set_ylabel(label if view == "error" else rf"$\sqrt{{N}}\ \times$ {label}")
    if view == "error" and (sweep.mean > 0).any():
        canvas.ax.set_yscale("log")


@_register_view("running_sup", "pointwise_error")
def _draw_error_over_time(canvas: Canvas, sweep: Sweep, view: str, _: object) -> None:
    time = sweep.variables["time"][1]
    for n, errors, is_measured in zip(sweep.n, getattr(sweep, view), sweep.measured, strict=True):
        means = Estimate(*np.where(is_measured, estimate_mean(np.sqrt(n) * errors, 0), np.nan))
        style = canvas.make_style(f"N = {n:g}", len(time) < 12)
        canvas.ax.plot(time, means.mean, **style)
        canvas.ax.fill_between(time, means.low, means.high, color=style["color"], alpha=0.15, lw=0)
    operator = r"sup$_{s \leq t}$ " if view == "running_sup" else ""
    canvas.ax.set(xlabel="time t", ylabel=rf"$\sqrt{{N}}\ \times$ E {operator}|chain $-$ ODE|")


@_register_view("terms")
def _draw_terms(canvas: Canvas, result: Fluctuations, *_: object) -> None:
    for name, size in result.sizes.items():
        _draw_error_bars(canvas, result.n, size, name)
    smallest_term = min(result.sizes.values(), key=lambda size: size.mean[-1] or np.inf)
    _draw_reference_slope(canvas, result.n, smallest_term.mean)
    canvas.ax.set_ylabel("E |fluctuation term|")


def _configure_time_axis(canvas: Canvas, result: Learning) -> np.ndarray:
    """Label and scale the x axis, and return the x coordinate of each time."""
    time = result.time
    if time[-1] > 1e12:  # Matplotlib's log axes overflow long before 1e300
        canvas.ax.set_xlabel(r"$\log_{10}(1 + t)$")
        return np.log10(1 + time)
    scale = "log" if time[0] > 0 and time[-1] >= 1000 * time[0] else "linear"
    canvas.ax.set(xlabel="steps" if result.kind == "two_timescale" else "time t", xscale=scale)
    return time


def _draw_paths(canvas: Canvas, result: Learning, values: np.ndarray, limit: np.ndarray | None, label: str) -> str:
    """Draw thin lines for chains, and a thick one for `limit` or else their mean. Return the colour."""
    time, style = _configure_time_axis(canvas, result), canvas.make_style(label, len(result.time) < 12)
    if values.ndim == 2:
        canvas.ax.plot(time, values[:_MAX_CHAINS].T, color=style["color"], linewidth=0.4, alpha=0.3)
        canvas.ax.set_title(f"thin: chains; thick: {'their mean' if limit is None else 'the ODE'}", fontsize="small")
    canvas.ax.plot(time, result.average_chains(values) if limit is None else limit, linewidth=2, **style)
    return style["color"]


@_register_view("params", "policy")
def _draw_entries(canvas: Canvas, result: Learning, view: str, prediction: Prediction | None) -> None:
    tables = {name: PARAMETER_PREFIX + name for name in result.params} if view == "params" else {"f": "policy"}
    limit, labels = getattr(result, "limit", None), {"state": result.mdp.state_names, "action": result.mdp.action_names}
    bands = prediction.band(result.settings["n"]) if prediction and view == "params" and "n" in result.settings else {}
    for name, variable_name in tables.items():
        axes, values = result.variables[variable_name]
        path = result.average_chains(values)
        displacements = np.abs(path - path[0]).max(0) + 1e-9 * np.abs(path[-1])
        for flat_index in np.sort(np.argsort(-displacements.ravel())[: max(1, _MAX_ENTRIES // len(tables))]):
            index = np.unravel_index(flat_index, displacements.shape)
            entry, axis_indices = (..., *index), zip(axes[result.policy.ndim - 2 :], index, strict=True)
            subscript = ", ".join(labels[axis][i] if axis in labels else str(i) for axis, i in axis_indices)
            limit_path = limit and limit.variables[variable_name][1][entry]
            color = _draw_paths(canvas, result, values[entry], limit_path, f"{name}[{subscript}]")
            if prediction and bands:
                low, high = bands[name]
                canvas.ax.fill_between(prediction.time, low[entry], high[entry], color=color, alpha=0.15, linewidth=0)
    if bands:
        canvas.ax.set_title(f"{canvas.ax.get_title()}; shaded: predicted 95% bands", fontsize="small")
    canvas.ax.set_ylabel(f"{'parameters' if view == 'params' else 'action probabilities'} that move most")


@_register_view(*_CURVE_LABELS)
def _draw_learning_curve(canvas: Canvas, result: Learning, view: str, _: object) -> None:
    limit = getattr(result, "limit", None)
    label = "" if canvas.result_name else "objective J" if view == "objective" else view.replace("_", " ")
    _draw_paths(canvas, result, getattr(result, view), limit and getattr(limit, view), label)
    if view == "objective":
        canvas.draw_reference_line(_configure_time_axis(canvas, result)[[0, -1]], [result.optimum] * 2, "optimum J*")
    canvas.ax.set_ylabel(_CURVE_LABELS[view])


@_register_view("distance")
def _draw_distances(canvas: Canvas, result: TwoTimescale, *_: object) -> None:
    _draw_paths(canvas, result, result.fixed_point_distance, None, "w, from the TD fixed point")
    if result.policy_distance is not None:
        _draw_paths(canvas, result, result.policy_distance, None, "policy, from the rest point")
    canvas.ax.set(xscale="log", yscale="log", ylabel="largest difference")


@_register_view("rates", "products", "gradient")
def _draw_asymptotics(canvas: Canvas, result: Convergence, view: str, _: object) -> None:
    is_drawn = result.time > 1
    log_time, (critic, gap), bounds = np.log(result.time[is_drawn]), result.products(), result.lojasiewicz.T
    curves = {
        "rates": {"critic error": result.curves["critic_error"], "gap": result.gap},
        "products": {r"critic error x log² t": critic, "gap x log t": gap},
        "gradient": {"|grad J|": result.gradient_norm, "bound (5.9)": bounds[0], "bound (5.10)": bounds[1]},
    }[view]
    for label, values in curves.items():
        canvas.ax.plot(log_time, values[is_drawn], **canvas.make_style(label, int(is_drawn.sum()) < 20))
    for constant, power in ((result.critic_constant, 2), (result.gap_constant, 1)):
        if constant and view == "rates":
            canvas.draw_reference_line(log_time, constant / log_time**power, r"limits: c / log$^2$ t and c / log t")
        elif constant and view == "products":
            canvas.draw_reference_line(log_time, np.full(len(log_time), constant), "limiting constants")
    label = {"rates": "error along the ODE", "products": "error / the paper's rate", "gradient": "gradient norm"}[view]
    canvas.ax.set(xlabel="log t", ylabel=label)
    if any((values[is_drawn] > 0).any() for values in curves.values()):
        canvas.ax.set(xscale="log", yscale="log")


@_register_view("spread")
def _draw_spread(canvas: Canvas, result: Prediction, *_: object) -> None:
    for name, trace in result.compute_traces().items():
        canvas.ax.plot(result.time, np.sqrt(trace), **canvas.make_style(name, len(trace) < 12))
    canvas.ax.set(xlabel="time t", ylabel=r"$\sqrt{N}\ \times$ root mean square error, predicted")


@_register_view("sup_law")
def _draw_sup_distribution(canvas: Canvas, result: Prediction, *_: object) -> None:
    canvas.ax.ecdf(result.sups, **canvas.make_style("predicted distribution"))
    canvas.draw_reference_line([result.constant] * 2, [0, 1], "its mean c")
    canvas.ax.set(xlabel=r"$\sqrt{N}\ \times$ sup error", ylabel="fraction of chains below")


@_register_view("visits")
def _draw_visits(canvas: Canvas, result: Inspection, *_: object) -> None:
    for name in [name for name in ("stationary", "visitation") if name in result.variables]:
        canvas.ax.plot(getattr(result, name).sum(1), **canvas.make_style(name, result.mdp.states <= 50))
    if result.mdp.states <= 12:
        canvas.ax.set_xticks(range(result.mdp.states), map(escape_label, result.mdp.state_names))
    canvas.ax.set(xlabel="state", ylabel="probability", ylim=(0, None))


@_register_view("mixing")
def _draw_mixing(canvas: Canvas, result: Inspection, *_: object) -> None:
    canvas.ax.plot(np.maximum(result.mixing, 1e-14), **canvas.make_style("from the worst start"))
    if "doeblin_n0" in result.variables:
        steps = np.arange(len(result.mixing))
        bound = (1 - result.doeblin_beta) ** (steps // result.doeblin_n0)
        canvas.draw_reference_line(steps, np.maximum(bound, 1e-14), "Doeblin bound")
    canvas.ax.set(xlabel="steps", ylabel="total variation from stationarity", yscale="log")


@_register_view("step", "deviation")
def _draw_bandit_policy(canvas: Canvas, result: Bandit, view: str, _: object) -> None:
    index = 0 if view == "deviation" else result.panels.index(view)
    curves = (result.deviation if view == "deviation" else result.mean)[index]
    for temperature, curve in zip(result.temperature, curves, strict=True):
        canvas.ax.plot(curve, **canvas.make_style(f"temperature {temperature:g}"))
    if view != "deviation":
        canvas.draw_reference_line([0, curves.shape[1] - 1], [result.choice[result.reward.argmax()]] * 2, "best action")
    suffix = ", stand-in reward" * (result.settings["reward"] is None)
    canvas.ax.set_title(f"step size {result.step[index]:g}{suffix}", fontsize="small")
    canvas.ax.set(xlabel="iteration", ylabel=f"the policy's {'standard deviation' if view == 'deviation' else 'mean'}")


@_register_view("reward")
def _draw_reward(canvas: Canvas, result: Bandit, *_: object) -> None:
    canvas.ax.plot(result.choice, result.reward, **canvas.make_style("reward"))
    canvas.ax.set_title(result.describe_reward(), fontsize="small")
    canvas.ax.set(xlabel="action a", ylabel="reward r(a)")


@_register_view("throughput")
def _draw_throughput(canvas: Canvas, result: Benchmark, *_: object) -> None:
    for i, j in np.ndindex(len(result.shape), len(result.contender)):
        style = canvas.make_style(f"{result.shape[i]}, {result.contender[j]}", has_markers=True)
        canvas.ax.plot(result.chains, result.rate[i, :, j], **style)
    canvas.ax.set(xscale="log", yscale="log", xlabel="chains", ylabel="chain-steps per second", title=result.device)
