"""The throughput of `sweep` on this machine, compared with a plain JAX program."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from acjax import checks
from acjax.engine.host.sharding import get_local_devices, get_unsupported_reason
from acjax.experiments.plain_jax import build_baseline
from acjax.experiments.provenance import get_provenance
from acjax.experiments.sweep import sweep
from acjax.mdp.families import garnet
from acjax.mdp.model import MDP
from acjax.results.benchmark import Benchmark

HORIZON = 2.0
_CPU_CHAINS, _GPU_CHAINS = (256, 1024), (256, 4096, 32_768, 262_144)
_CPU_SHAPES, _GPU_SHAPES = ("5x3x5", "64x4x4", "500x6x3", "20x16x5"), ("5x3x5", "64x4x4")

type ProgramBuilder = Callable[[MDP, int, float, int], Callable[[], np.ndarray]]  # of (mdp, n, horizon, chains)


class Timing(NamedTuple):
    """The measurements of one program on one workload. The field names are stored keys."""

    rate: float  # chain-steps per second, in the fastest call after the first
    first_call: float  # seconds
    scaled_error: float  # sqrt(N) x mean sup error


def make_workload(shape: str) -> MDP:
    """Return the Garnet named STATESxACTIONS or STATESxACTIONSxBRANCHING."""
    sizes = shape.split("x")
    if len(sizes) not in (2, 3) or not all(size.isdecimal() for size in sizes):
        raise ValueError(f"A shape is STATESxACTIONS or STATESxACTIONSxBRANCHING, as in 64x4x4; got {shape!r}.")
    return garnet(*map(int, sizes))


def time_calls(run: Callable[[], np.ndarray], n: float, repeat_count: int = 2) -> Timing:
    """Time a function that returns the sup errors of chains at scale `n`."""
    durations = []
    for _ in range(1 + repeat_count):
        start_time = time.perf_counter()
        errors = run()
        durations.append(time.perf_counter() - start_time)
    return Timing(len(errors) * n * HORIZON / min(durations[1:]), durations[0], float(errors.mean() * n**0.5))


def build_sweep(mdp: MDP, n: int, horizon: float, chains: int, **options: Any) -> Callable[[], np.ndarray]:
    """Return a function that runs `sweep` and returns each chain's sup error, as the baselines do."""
    return lambda: sweep(mdp, n=n, horizon=horizon, chains=chains, **options).sup_error[0]


def _time_program(mdp: MDP, chains: int, build: ProgramBuilder, target_seconds: float) -> Timing:
    """Increase N until a call takes about `target_seconds`, so that fixed costs are negligible."""
    n = 50
    timing = first_timing = time_calls(build(mdp, n, HORIZON, chains), n, 1)
    while (seconds := chains * n * HORIZON / timing.rate) < 0.7 * target_seconds:
        n = 10 * int(n * min(target_seconds / seconds, 300) / 10 + 1)
        timing = time_calls(build(mdp, n, HORIZON, chains), n, 1)
    return timing._replace(first_call=first_timing.first_call)


def bench(shapes: Sequence[str] | None = None, chains: Sequence[int] | None = None, seconds: float = 1.0) -> Benchmark:
    """Time `sweep` with each supported engine, and plain JAX, on calls of about `seconds`.

    Args:
        shapes: Garnets, such as "64x4x4" for states x actions x branching.
        chains: the chain counts to time.
    """
    device, seconds = get_local_devices()[0], checks.validate_positive("seconds", seconds)
    is_cpu = device.platform == "cpu"
    shapes = list(shapes or (_CPU_SHAPES if is_cpu else _GPU_SHAPES))
    counts = [checks.validate_integer("chains", count) for count in chains or (_CPU_CHAINS if is_cpu else _GPU_CHAINS)]
    mdps = [make_workload(shape) for shape in shapes]
    engines = ["scan"] if get_unsupported_reason(device) else ["scan", "kernel"]
    builders: list[ProgramBuilder] = [build_baseline, *(functools.partial(build_sweep, engine=e) for e in engines)]
    timings = np.array([_time_program(*case, seconds) for case in itertools.product(mdps, counts, builders)])
    timings = timings.reshape(len(mdps), len(counts), len(builders), -1)
    labels = {"shape": shapes, "chains": counts, "contender": ["plain JAX", *engines]}
    coordinates = {name: ((name,), np.array(values)) for name, values in labels.items()}
    measurements = {name: (tuple(labels), timings[..., i]) for i, name in enumerate(Timing._fields)}
    settings = {"shapes": shapes, "chains": counts, "seconds": seconds}
    return Benchmark(None, settings, get_provenance() | {"device": device.device_kind}, coordinates | measurements)
