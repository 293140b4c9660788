"""Host callbacks from traced code."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array, lax

from acjax.precision import float64_on_host


def call_on_host(function: Callable[..., np.ndarray], shape: tuple[int, ...], *arrays: Array) -> Array:
    """Call a NumPy function of float64 `arrays` from traced code. Its result has `shape` and a zero derivative."""

    # JAX converts arguments and results in a thread without 64-bit mode, so each float is passed as two uint32 words.
    def call_with_words(*words: np.ndarray) -> np.ndarray:
        floats = (np.ascontiguousarray(pairs).view(np.float64)[..., 0] for pairs in words)
        with float64_on_host():
            return np.asarray(function(*floats), np.float64).reshape(*shape, 1).view(np.uint32)

    words = (lax.bitcast_convert_type(lax.stop_gradient(array), np.uint32) for array in arrays)
    result_type = jax.ShapeDtypeStruct((*shape, 2), np.uint32)
    result = jax.pure_callback(call_with_words, result_type, *words, vmap_method="sequential")
    return lax.bitcast_convert_type(result, np.float64)
