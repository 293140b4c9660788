"""Operations on one row of a table, optimised for the loop over steps."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from acjax.array_types import FloatScalar, IntScalar

_MIN_EXPONENT = -708.0
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


def _evaluate_polynomial(coefficients: list[FloatScalar], x: Array) -> FloatScalar:
    """Evaluate by Estrin's scheme, which has half the latency of Horner's. The constant term comes first."""
    while len(coefficients) > 1:
        paired = [low + high * x for low, high in zip(coefficients[::2], coefficients[1::2], strict=False)]
        coefficients, x = [*paired, *coefficients[2 * len(paired) :]], x * x
    return coefficients[0]


@jax.custom_jvp
def compute_exp_nonpositive(x: Array) -> Array:
    """Return exp(x) for x <= 0 in float64, with a relative error below 1e-13. Below -708 the result is 3e-308.

    XLA's exp branches, which keeps it from vectorising in a fused loop. This one does not, and it
    gives every engine the same arithmetic.
    """
    x = jnp.where(x < _MIN_EXPONENT, _MIN_EXPONENT, x)
    power = lax.round(x * (1 / math.log(2)), lax.RoundingMethod.TO_NEAREST_EVEN)
    remainder = x - power * math.log(2)
    series = _evaluate_polynomial([1 / math.factorial(order) for order in range(12)], remainder)
    # Adding 2^52 leaves the biased exponent in the low bits, from where a shift moves it to the exponent field.
    biased = lax.bitcast_convert_type(power + (2.0**52 + 1023), jnp.int64)
    return series * lax.bitcast_convert_type(biased << 52, jnp.float64)


@compute_exp_nonpositive.defjvp
def _compute_exp_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = compute_exp_nonpositive(*primals)
    return value, tangents[0] * value


@jax.custom_jvp
def compute_log_above_one(x: Array) -> Array:
    """Return log(x) for x >= 1 in float64, within 1e-15. XLA's log is a call, which spills every register."""
    bits = lax.bitcast_convert_type(x, jnp.int64)
    power = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = lax.bitcast_convert_type(bits - (power << 52), jnp.float64)  # x / 2^power, in [sqrt(1/2), sqrt(2))
    z = (mantissa - 1) / (mantissa + 1)
    coefficients: list[FloatScalar] = [2 / order for order in range(1, 21, 2)]
    return power.astype(jnp.int32) * math.log(2) + z * _evaluate_polynomial(coefficients, z * z)


@compute_log_above_one.defjvp
def _compute_log_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return compute_log_above_one(*primals), tangents[0] / primals[0]


def compute_softmax_and_log(row: Array) -> tuple[Array, Array]:
    """Return `softmax` and `log_softmax`, which share most of their computation."""
    row = jnp.asarray(row, float)
    if row.dtype != jnp.float64:  # called directly, outside 64-bit mode
        return jax.nn.softmax(row, None), jax.nn.log_softmax(row, None)
    shifted = row - lax.stop_gradient(row.max())
    weights = compute_exp_nonpositive(shifted)
    total = weights.sum()
    return weights * (1 / total), shifted - compute_log_above_one(total)


def softmax(row: Float[Array, " action"]) -> Float[Array, " action"]:
    """Return the probabilities proportional to exp(row)."""
    return compute_softmax_and_log(row)[0]


def log_softmax(row: Float[Array, " action"]) -> Float[Array, " action"]:
    """Return the logarithm of `softmax`."""
    return compute_softmax_and_log(row)[1]


def one_hot(a: IntScalar, actions: int) -> Float[Array, " action"]:
    """Return the row that is 1 at action `a` and 0 elsewhere."""
    return jnp.where(jnp.arange(actions, dtype=jnp.int32) == a, 1.0, 0.0)
