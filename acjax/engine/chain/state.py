"""The arrays of a chain: its state, the constants and the chunk that it reads, and their values at step 0."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int32, Int64

from acjax.array_types import AnyArray
from acjax.engine.chain.alias import AliasSpec, AliasTables, build_alias_tables
from acjax.engine.chain.rng import GENERATOR_WORD_COUNT, GeneratorState, generate_seed_words
from acjax.ir.guards import compute_sampling_total
from acjax.ir.memory import load_slice
from acjax.ir.problem import Problem, compute_caches
from acjax.ir.spec import AlgorithmSpec
from acjax.precision import float64_on_host


class ChainSpec(NamedTuple):
    """Everything static about a step."""

    algorithm: AlgorithmSpec
    alias: AliasSpec


class Constants(NamedTuple):
    """What all the chains of a problem read, and none writes."""

    alias_tables: AliasTables
    values: Float[AnyArray, " value"]  # the inputs, each table's box, then the discount

    def load_discount(self) -> Array:
        """Return the discount."""
        return load_slice(self.values, len(self.values) - 1, 1)[0]

    def load_box(self, table_index: int, table_count: int) -> Float[Array, " 2"]:
        """Return the (low, high) of a table."""
        return load_slice(self.values, len(self.values) - 1 - 2 * (table_count - table_index), 2)


class Chunk(NamedTuple):
    """Consecutive steps that many chains take. The arrays are flat, and padded so that one compilation serves all."""

    edges: Int32[AnyArray, " edge"]  # the number of windows, the first step of each, then the number of steps
    step_sizes: Float[AnyArray, " step_schedule"]
    lines: Float[AnyArray, " window_line"] | None  # the ODE in each window, if the recorder needs it
    is_coarse: Int32[AnyArray, " 1"]  # if set, a back end that can skip norms takes only a few

    def load_window_count(self) -> Array:
        """Return the number of windows."""
        return load_slice(self.edges, 0, 1)[0]

    def load_step_count(self) -> Array:
        """Return the number of steps."""
        return load_slice(self.edges, self.load_window_count() + 1, 1)[0]


class SamplerState(NamedTuple):
    """A chain's generator, and the current (x, a) of each stream."""

    generator: GeneratorState
    pairs: tuple[tuple[Array, Array], ...]

    def pack_words(self) -> Int64[Array, " word"]:
        """Return it as one array."""
        return jnp.stack([*self.generator, *(index.astype(jnp.int64) for pair in self.pairs for index in pair)])


def unpack_sampler(words: Int64[AnyArray, " word"]) -> SamplerState:
    """Invert `SamplerState.pack_words`."""
    a, b, c, count, *indices = words
    pairs = zip(indices[::2], indices[1::2], strict=True)
    return SamplerState((a, b, c, count), tuple((x.astype(jnp.int32), a.astype(jnp.int32)) for x, a in pairs))


class ChainState(NamedTuple):
    """The state of a chain between chunks. A back end adds the leading axes [problem, chain]."""

    memory: Float[AnyArray, "*batch memory"]  # the parameters, then the caches
    words: Int64[AnyArray, "*batch word"]  # the packed `SamplerState`
    statistics: Float[AnyArray, "*batch statistic"] | None  # the recorder's


@dataclasses.dataclass(frozen=True)
class PreparedProblem:
    """A problem with everything that its chains need before the first step."""

    problem: Problem
    spec: ChainSpec
    constants: Constants
    initial_memory: Float[np.ndarray, " memory"]
    initial_behaviours: Float[np.ndarray, "stream state action"]

    @property
    def word_count(self) -> int:
        """The length of `ChainState.words`."""
        return GENERATOR_WORD_COUNT + 2 * len(self.initial_behaviours)

    def replace_n(self, n: float) -> Self:
        """Return the same problem at step scale `n`."""
        return dataclasses.replace(self, problem=dataclasses.replace(self.problem, n=n))

    def sample_initial_words(self, seed: int, chain_indices: np.ndarray) -> Int64[np.ndarray, "chain word"]:
        """Return the generator and the first pairs of the chains with these increasing indices."""
        words = generate_seed_words(seed, self.problem.n, chain_indices, self.word_count)
        uniforms = (words[:, GENERATOR_WORD_COUNT:] >> np.uint64(11)) * 2.0**-53
        cumulative = np.cumsum(self.problem.model.initial)
        columns = [words[:, :GENERATOR_WORD_COUNT].view(np.int64)]
        for stream_index, behaviour in enumerate(self.initial_behaviours):
            x = np.searchsorted(cumulative, uniforms[:, 2 * stream_index] * cumulative[-1], side="right")
            a = (np.cumsum(behaviour, 1)[x, :-1] <= uniforms[:, 2 * stream_index + 1, None]).sum(1)
            columns += [x, a]
        return np.column_stack(columns)


def prepare_problem(problem: Problem) -> PreparedProblem:
    """Build the alias tables, and compute the caches and the behaviours at step 0."""
    with float64_on_host():
        caches, behaviours = jax.device_get(_evaluate_initial_rows(problem))
    alias_spec, alias_tables = build_alias_tables(problem.model)
    values = _concatenate_flat([*jax.tree.leaves(problem.inputs), problem.bounds, problem.model.discount])
    memory = _concatenate_flat([problem.initial_values, *(caches[v.name] for v in problem.spec.get_variables("cache"))])
    constants = Constants(alias_tables, values)
    return PreparedProblem(problem, ChainSpec(problem.spec, alias_spec), constants, memory, behaviours)


@jax.jit
def _evaluate_initial_rows(problem: Problem) -> tuple[dict[str, Array], Array]:
    spec, p = problem.spec, problem.make_reader(0.0, problem.initial_values)
    behaviours = [problem.compute_rows(stream.behaviour, p) for stream in spec.streams]
    if spec.code_hash:
        behaviours = [rows.clip(min=0) / jax.vmap(compute_sampling_total)(rows)[:, None] for rows in behaviours]
    return compute_caches(spec, problem.inputs, problem.initial_values), jnp.stack(behaviours)


def _concatenate_flat(arrays: Iterable[ArrayLike]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)
