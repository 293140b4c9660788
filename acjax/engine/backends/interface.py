"""What the host needs of a back end."""

import abc
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

from jaxtyping import Int32

from acjax.array_types import AnyArray
from acjax.engine.chain.loops import Loops
from acjax.engine.chain.state import ChainState, Chunk, Constants

type AdvanceChain = Callable[[Loops, Constants, Chunk, ChainState], ChainState]  # `advance_chain`, partly applied


class Inputs(NamedTuple):
    """What one call reads. Every array has the leading axis [problem]."""

    constants: Constants
    chunks: Chunk
    active_counts: Int32[AnyArray, "problem device"]


class Backend(abc.ABC):
    """Runs many chains on one device. It must be hashable, since it is part of the compilation key."""

    name: ClassVar[str] = "scan"  # the value of `engine=` that selects it
    compiler_options: ClassVar[Mapping[str, str | int | bool]] = {}

    @abc.abstractmethod
    def advance_chains(self, advance: AdvanceChain, inputs: Inputs, states: ChainState) -> ChainState:
        """Advance the first `active_counts` chains of each problem. `states` has the leading axes [problem, chain]."""
