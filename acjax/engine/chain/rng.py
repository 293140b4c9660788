"""Each chain's random generator: SFC64, seeded only by the seed, N and the chain's index.

`jax.random` costs more than the rest of a step, and does not lower inside a GPU kernel.
"""

import numpy as np
from jax import Array, lax
from jaxtyping import UInt64

type GeneratorState = tuple[Array, Array, Array, Array]
GENERATOR_WORD_COUNT = 4
_PHILOX_WORD_COUNT = 4  # for each value of its counter


def _shift_right(word: Array, bit_count: int) -> Array:
    return lax.shift_right_logical(word, np.int64(bit_count))


def generate_word(state: GeneratorState) -> tuple[GeneratorState, Array]:
    """Take one step of Doty-Humphrey's SFC64, on signed 64-bit words."""
    a, b, c, count = state
    word = a + b + count
    return (b ^ _shift_right(b, 11), c + (c << 3), ((c << 24) | _shift_right(c, 40)) + word, count + 1), word


def split_uniforms(word: Array) -> tuple[Array, Array]:
    """Return two independent uniform numbers in (0, 1), one from each half of `word`."""
    high, low = (half.astype(np.int32).astype(float) for half in (_shift_right(word, 32), word))
    return high * 2.0**-32 + (0.5 + 2.0**-33), low * 2.0**-32 + (0.5 + 2.0**-33)


def generate_seed_words(
    seed: int, n: float, chain_indices: np.ndarray, word_count: int
) -> UInt64[np.ndarray, "chain word"]:
    """Return random words for increasing `chain_indices`. Philox is counter-based, so no chain needs another's."""
    first, draw_count = int(chain_indices[0]), -(-word_count // _PHILOX_WORD_COUNT)
    key = np.random.SeedSequence(seed, spawn_key=tuple(np.array([n], np.float64).view(np.uint32)))
    shape = int(chain_indices[-1]) - first + 1, draw_count * _PHILOX_WORD_COUNT
    return np.random.Philox(key, counter=first * draw_count).random_raw(shape)[chain_indices - first, :word_count]
