"""Confidence intervals of means, and power-law fits. `dof` stands for degrees of freedom."""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy import special

CONFIDENCE = 0.95
SCALE_RTOL = 1e-12  # values of N this close differ only by rounding
_SIGNIFICANCE_LEVEL = 0.01
_MEASUREMENT_RTOL = 1e-3  # the accuracy of each chain's error


class Estimate(NamedTuple):
    """Means of independent samples. With one sample, only the mean is defined."""

    mean: np.ndarray
    standard_error: np.ndarray
    low: np.ndarray  # the bounds of the 95% interval
    high: np.ndarray
    skewness: np.ndarray  # of the samples

    @property
    def half_width(self) -> np.ndarray:
        """The distance from the mean to the farther bound."""
        return np.maximum(self.high - self.mean, self.mean - self.low)


def estimate_mean(samples: np.ndarray, axis: int = -1) -> Estimate:
    """Average over `axis`, where NaN marks a chain that was not run."""
    count, maximum = np.isfinite(samples).sum(axis), np.nanmax(samples, axis)
    # Identical samples must have zero variance, which the rounding of their sum would prevent.
    mean = np.clip(np.nanmean(samples, axis), np.nanmin(samples, axis), maximum)
    deviations = samples - np.expand_dims(mean, axis)
    exponent = np.frexp(np.nanmax(np.abs(deviations), axis))[1]  # normalize, so that powers stay in range
    deviations = np.ldexp(deviations, -np.expand_dims(exponent, axis))
    squares, dof = deviations**2, np.where(count > 1, count - 1, np.nan)
    variance = np.nansum(squares, axis) / dof
    standard_error = np.ldexp(np.sqrt(variance / count), exponent)
    skewness = np.nansum(squares * deviations, axis) / count / np.where(variance == 0, 1, variance) ** 1.5
    quantile, mean_skewness = _compute_t_quantile(dof), skewness / np.sqrt(count)
    low, high = (mean - standard_error * _invert_hall_transform(t, mean_skewness) for t in (quantile, -quantile))
    return Estimate(mean, standard_error, low, high, skewness)


def _invert_hall_transform(quantile: np.ndarray, skewness: np.ndarray) -> np.ndarray:
    """Return the t = (estimator - expectation) / standard error that Hall's transformation maps to `quantile`.

    With g the estimator's `skewness`, the transformation is the monotone cubic t + g t^2 / 3 + g^2 t^3 / 27 + g / 6,
    which has no skewness to first order.
    """
    shifted = quantile - skewness / 6
    root = np.cbrt(1 + skewness * shifted)
    return 3 * shifted / (root**2 + root + 1)  # 3 (root - 1) / g, without cancellation at g = 0


def _compute_t_quantile(dof: np.ndarray | int) -> np.ndarray:
    return special.stdtrit(dof, (1 + CONFIDENCE) / 2)


def compute_required_count(samples: np.ndarray, rtol: float) -> int:
    """Return len(samples) if they meet `rtol`, and otherwise a larger count that is expected to meet it.

    Both bounds must be within `rtol` of the mean. A skewed sample that lacks its tail has a narrow interval,
    so the count must also reach 100 + 25 skewness^2: Cochran's rule, plus enough samples to estimate the skewness.
    """
    count, estimate = len(samples), estimate_mean(samples)
    if not estimate.standard_error > 0:
        return count
    minimum_count, tolerance = 100 + 25 * estimate.skewness**2, rtol * estimate.mean
    if estimate.half_width <= tolerance and count >= minimum_count:
        return count
    # Extrapolate Student's half-width: the skewness correction shrinks faster than 1 / sqrt(count).
    growth = min(_compute_t_quantile(count - 1) * estimate.standard_error / estimate.mean / rtol, 1e6) ** 2
    return math.ceil(1.05 * max(count, growth * count, minimum_count))


class Rate(float):
    """The fitted slope of log error on log N: a number, which also carries its 95% interval.

    `poor_fit` says that the means deviate from a power law by more than sampling explains, at the 1% level.
    """

    def __new__(cls, slope: float, *_: object) -> Self:
        return super().__new__(cls, slope)

    def __init__(self, slope: float, low: float, high: float, poor_fit: bool) -> None:
        self.slope, self.low, self.high, self.poor_fit = slope, float(low), float(high), poor_fit

    @property
    def interval(self) -> tuple[float, float]:
        """(low, high)."""
        return self.low, self.high

    def _asdict(self) -> dict[str, float]:
        return vars(self)

    def __repr__(self) -> str:
        interval = f" (95% interval {self.low:.4f} to {self.high:.4f})" if np.isfinite(self.low) else ""
        return f"{self.slope:.4f}{interval}"


def fit_rate(n: np.ndarray, means: Estimate, counts: np.ndarray) -> Rate | None:
    """Fit log mean to log N by least squares. Return None unless two distinct values of N have a positive mean.

    Each N has the same weight, since weights estimated from few chains would bias the slope. The
    interval covers sampling error only: it does not widen when a power law fits poorly.
    """
    is_positive = means.mean > 0
    x, y = np.log(n[is_positive]), np.log(means.mean[is_positive])
    if len(x) < 2 or np.ptp(x) <= SCALE_RTOL:
        return None
    variances, dof = (means.standard_error[is_positive] / means.mean[is_positive]) ** 2, counts[is_positive] - 1
    weights = (x - x.mean()) / ((x - x.mean()) ** 2).sum()
    slope, terms = float(weights @ y), weights**2 * variances
    if np.isnan(terms).any():  # a single chain
        return Rate(slope, np.nan, np.nan, False)
    half_width = 0.0
    if terms.any():
        welch_dof = terms.sum() ** 2 / (terms**2 / dof).sum()
        half_width = float(_compute_t_quantile(welch_dof) * np.sqrt(terms.sum()))
    return Rate(slope, slope - half_width, slope + half_width, _is_poor_fit(x, y, variances, dof))


def _is_poor_fit(x: np.ndarray, y: np.ndarray, variances: np.ndarray, dof: np.ndarray) -> bool:
    """Test the lack of fit against the sampling error, or the measurement error where that is larger."""
    if len(x) < 3:
        return False
    min_variance = (_MEASUREMENT_RTOL / 2) ** 2
    is_sampled, variances = variances > min_variance, np.maximum(variances, min_variance)
    line = np.polynomial.Polynomial.fit(x, y, 1, w=variances**-0.5)
    f_statistic = ((y - line(x)) ** 2 / variances).sum() / (len(x) - 2)
    return bool(special.fdtrc(len(x) - 2, dof[is_sampled].min(initial=10**9), f_statistic) < _SIGNIFICANCE_LEVEL)


def compute_local_slopes(n: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return the log-log slope from the next smaller N to each N. It is NaN at the smallest."""
    order, slopes = np.argsort(n), np.full(len(n), np.nan)
    log_ratios = np.diff(np.log(n[order]))
    log_ratios[log_ratios <= SCALE_RTOL] = np.nan
    slopes[order[1:]] = np.diff(np.log(np.where(mean > 0, mean, np.nan))[order]) / log_ratios
    return slopes
