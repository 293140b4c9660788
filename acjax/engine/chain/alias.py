"""Walker's alias tables: an outcome in constant time, from one random word and one load.

An entry packs a 34-bit threshold above two 15-bit codes: the column's primary outcome and its alias.
A code is twice the next state, plus 1 if the episode ends.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int64

from acjax.array_types import AnyArray, IntScalar
from acjax.ir.memory import load_slice
from acjax.mdp.model import Model

_CODE_BITS = 15
_CODE_MASK, _BOTH_CODES_MASK = (1 << _CODE_BITS) - 1, (1 << 2 * _CODE_BITS) - 1
_THRESHOLD_BITS = 64 - 2 * _CODE_BITS


class AliasSpec(NamedTuple):
    """The static part of an MDP's alias tables."""

    width: int  # columns for each state-action pair, a power of two
    initial_offset: int  # of the columns of the initial distribution
    initial_width: int
    is_episodic: bool
    has_sampled_rewards: bool


class AliasTables(NamedTuple):
    """The arrays of an MDP's alias tables."""

    entries: Int64[AnyArray, " column"]
    rewards: Float[AnyArray, " reward"]  # two for each column if they are sampled, otherwise one for each pair


class Outcome(NamedTuple):
    """One sample from the alias tables."""

    next_state: Array
    ends_episode: Array
    reward_index: Array  # if the rewards are sampled


def build_alias_tables(model: Model) -> tuple[AliasSpec, AliasTables]:
    """Build the tables of every state-action pair and of the initial distribution."""
    arrays = model.probability, 2 * model.next_state + model.ends, model.reward
    probability, codes, reward = (np.reshape(array, (-1, array.shape[-1])) for array in arrays)
    entries, outcomes = _pack_entries(probability, codes)
    initial_states = np.flatnonzero(model.initial)
    initial_entries, _ = _pack_entries(np.asarray(model.initial)[None, initial_states], 2 * initial_states[None])
    is_sampled = bool((reward != reward[:, :1]).any())
    rewards = np.take_along_axis(reward, outcomes.reshape(len(reward), -1), 1) if is_sampled else reward[:, 0]
    spec = AliasSpec(entries.shape[1], entries.size, initial_entries.size, bool(model.ends.any()), is_sampled)
    return spec, AliasTables(np.append(entries, initial_entries), rewards.ravel())


def sample_outcome(entries: AnyArray, offset: IntScalar, width: IntScalar, word: Array) -> Outcome:
    """Sample from the `width` columns that start at `offset`."""
    column = offset + (word.astype(jnp.int32) & (width - 1))
    entry = load_slice(entries, column, 1)[0]
    is_alias = ((word | _BOTH_CODES_MASK) >= entry).astype(jnp.int32)
    code = (entry.astype(jnp.int32) >> (is_alias * _CODE_BITS)) & _CODE_MASK
    return Outcome(code >> 1, (code & 1) == 1, 2 * column + is_alias)


def _pack_entries(probability: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the entries, [row, column], and their outcomes, [row, column, (primary, alias)]."""
    width = 1 << (probability.shape[1] - 1).bit_length()
    mass = np.pad(probability * width, ((0, 0), (0, width - probability.shape[1])))
    primary = np.argsort(mass, axis=1, kind="stable")
    fraction, donor = _pair_columns(np.take_along_axis(mass, primary, 1))
    alias = np.take_along_axis(primary, donor, 1)
    threshold = np.rint(np.clip(fraction, 0, 1) * 2.0**_THRESHOLD_BITS).astype(np.int64)
    # The threshold of a full column overflows, so it becomes its own alias. An empty one holds only its alias.
    alias = np.where(threshold == 2**_THRESHOLD_BITS, primary, alias)
    primary = np.where(threshold == 0, alias, primary)
    signed = np.minimum(threshold, 2**_THRESHOLD_BITS - 1) - 2 ** (_THRESHOLD_BITS - 1)
    primary_code, alias_code = (np.take_along_axis(codes, index, 1).astype(np.int64) for index in (primary, alias))
    return (signed << 2 * _CODE_BITS) | (alias_code << _CODE_BITS) | primary_code, np.stack([primary, alias], -1)


def _pair_columns(mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fill each underfull column from an overfull one, in all rows at once. Rows are sorted and have mean 1."""
    rows, width = np.arange(len(mass)), mass.shape[1]
    donor = np.tile(np.arange(width), (len(mass), 1))
    underfull, overfull = np.zeros(len(mass), int), np.full(len(mass), width - 1)
    for _ in range(width - 1):
        is_depleted = mass[rows, overfull] < 1
        target = np.where(is_depleted, overfull, underfull)
        underfull, overfull = underfull + ~is_depleted, overfull - is_depleted
        donor[rows, target] = overfull
        mass[rows, overfull] -= 1 - mass[rows, target]
    return mass, donor
