"""The control flow that a back end supplies. All back ends run the same loop bodies."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from acjax.array_types import IntScalar
from acjax.engine.chain.step import Memory, StepResult, apply_writes


class Loop(Protocol):
    """Applies `body(i, carry)` for each i below `count`."""

    def __call__[T](self, count: IntScalar, body: Callable[[Array, T], T], carry: T) -> T: ...


def run_plain_loop[T](count: IntScalar, body: Callable[[Array, T], T], carry: T) -> T:
    """Run the simplest `Loop`."""
    return lax.while_loop(
        lambda state: state[0] < count, lambda state: (state[0] + 1, body(*state)), (jnp.int32(0), carry)
    )[1]


def run_unrolled_loop[T](factor: int, count: IntScalar, body: Callable[[Array, T], T], carry: T) -> T:
    """Run a `Loop` with `factor` iterations at a time, and then the remainder."""
    if factor == 1:
        return run_plain_loop(count, body, carry)

    def run_group(group_index: Array, carry: T) -> T:
        for i in range(factor):
            carry = body(group_index * factor + i, carry)
        return carry

    group_count = lax.div(jnp.int32(count), jnp.int32(factor))
    carry, done_count = run_plain_loop(group_count, run_group, carry), group_count * factor
    return run_plain_loop(count - done_count, lambda i, carry: body(done_count + i, carry), carry)


def _commit_in_order(memory: Memory, result: StepResult) -> tuple[Memory, StepResult]:
    return apply_writes(memory, result.writes), result


class Loops(NamedTuple):
    """How one back end iterates and writes."""

    over_windows: Loop
    over_steps: Loop
    over_entries: Loop | None = None  # of a table; without it, a table is reduced as one array
    conditional: Loop | None = None  # with a count of 0 or 1; without it, no norm is skipped
    commit: Callable[[Memory, StepResult], tuple[Memory, StepResult]] = _commit_in_order
