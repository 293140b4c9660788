"""The coverage of the 95% intervals, by resampling the chains of one large sweep."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from scipy import special

import acjax
from acjax.results.rare_rewards import find_rare_reward
from acjax.results.statistics import compute_required_count, estimate_mean, fit_rate
from benchmarks.timing import print_table

SCALES = (100, 1000)
POPULATION_SIZE, REPEAT_COUNT = 100_000, 2000


def _compute_student_half_width(samples: np.ndarray) -> np.ndarray:
    count = samples.shape[-1]
    return special.stdtrit(count - 1, 0.975) * samples.std(-1, ddof=1) / math.sqrt(count)


def _compute_student_count(samples: np.ndarray, rtol: float) -> int:
    """Return the sample count at which Student's interval is within `rtol` of the mean (the baseline rule)."""
    ratio = _compute_student_half_width(samples) / (rtol * samples.mean())
    return math.ceil(1.05 * len(samples) * ratio**2) if ratio > 1 else len(samples)


def _sample_until_stop(population: np.ndarray, choose_count: Callable[[np.ndarray], int]) -> Iterator[np.ndarray]:
    for seed in range(REPEAT_COUNT):
        rng, samples, count = np.random.default_rng(seed), np.zeros(0), 32
        while count > len(samples):
            samples = np.append(samples, rng.choice(population, count - len(samples)))
            count = choose_count(samples)
        yield samples


def _is_covered_by_student(samples: np.ndarray, expected: float) -> np.ndarray:
    return np.abs(samples.mean(-1) - expected) <= _compute_student_half_width(samples)


def _is_covered_by_acjax(samples: np.ndarray, expected: float) -> np.ndarray:
    estimate = estimate_mean(samples)
    return (estimate.low <= expected) & (expected <= estimate.high)


def _measure_mean_coverage(mdp: acjax.MDP, n: int, population: np.ndarray) -> Iterator[str]:
    expected = population.mean()
    for count in (8, 32, 128, 1024):
        samples = np.random.default_rng(0).choice(population, (REPEAT_COUNT, count))
        fractions = (
            is_covered(samples, expected).mean() for is_covered in (_is_covered_by_student, _is_covered_by_acjax)
        )
        yield " / ".join(f"{100 * fraction:.1f}" for fraction in fractions)
    rare_reward = find_rare_reward(mdp, np.full(mdp.model.shape, 1 / mdp.actions), 0, n)
    minimum_count = math.ceil(rare_reward.required_chains) if rare_reward else 0
    for rtol in (0.2, 0.1):
        rules = {
            _is_covered_by_student: lambda samples, rtol=rtol: _compute_student_count(samples, rtol),
            _is_covered_by_acjax: lambda samples, rtol=rtol: max(minimum_count, compute_required_count(samples, rtol)),
        }
        outcomes = (
            np.mean(
                [(is_covered(samples, expected), len(samples)) for samples in _sample_until_stop(population, rule)], 0
            )
            for is_covered, rule in rules.items()
        )
        yield " / ".join(f"{100 * fraction:.1f} ({count:.0f})" for fraction, count in outcomes)


def _measure_rate_coverage(result: acjax.Sweep) -> Iterator[str]:
    expected, rng = result.rate, np.random.default_rng(0)
    for count in (8, 32, 128, 1024):
        resamples = (np.array([rng.choice(row, count) for row in result.sup_error]) for _ in range(REPEAT_COUNT))
        rates = (fit_rate(result.n, estimate_mean(samples), np.full(len(result.n), count)) for samples in resamples)
        yield f"{100 * np.mean([rate.low <= expected <= rate.high for rate in rates]):.1f}"


def report_coverage() -> None:
    """Compare the mean's interval with Student's, at fixed chain counts and under `rtol=`; then measure the rate's."""

    def generate_rows() -> Iterator[tuple[str, ...]]:
        for name, mdp in {"RiverSwim": acjax.riverswim(), "FrozenLake": acjax.load_mdp("gym:FrozenLake-v1")}.items():
            result = acjax.sweep(mdp, n=SCALES, chains=POPULATION_SIZE)
            for n, population in zip(SCALES, result.sup_error, strict=True):
                yield f"{name}, N = {n}", *_measure_mean_coverage(mdp, n, population)
            yield f"{name}, rate", *_measure_rate_coverage(result), "", ""

    title = "Coverage in %: Student's t / acjax (the mean number of chains in parentheses)"
    print_table(title, ("estimate", "8 chains", "32", "128", "1024", "rtol=0.2", "rtol=0.1"), generate_rows())
