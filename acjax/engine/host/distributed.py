"""Sharing batches among the processes of a `jax.distributed` job. With one process nothing is exchanged."""

import io
import json
import sys
from collections.abc import Callable, Sequence

import jax
import numpy as np

from acjax.engine.host.chunks import Batch, RecordValues
from acjax.engine.host.exchange import announce_stop, gather_bytes

type _RunFunction = Callable[[Sequence[Batch]], list[RecordValues]]


def reduce_min(value: int) -> int:
    """Return the minimum over all processes. Hosts may differ, but all must partition the work equally."""
    return value if jax.process_count() == 1 else min(map(int, gather_bytes(b"%d" % value)))


def broadcast_bytes(content: bytes) -> bytes:
    """Return the `content` of process 0."""
    return content if jax.process_count() == 1 else gather_bytes(b"" if jax.process_index() else content)[0]


def run_on_all_processes(run: _RunFunction, batches: Sequence[Batch]) -> list[RecordValues]:
    """Run one shard of each batch here, and return the values of all. A ValueError is raised in every process."""
    if (process_count := jax.process_count()) == 1:
        return run(batches)

    def select_shard(batch: Batch) -> Batch:
        # Repeating the last chain gives every process a shard, however few the chains.
        padded = np.pad(batch.chain_indices, (0, -len(batch.chain_indices) % process_count), mode="edge")
        return batch._replace(chain_indices=padded.reshape(process_count, -1)[jax.process_index()])

    try:
        messages = gather_bytes(_run_and_encode(run, [select_shard(batch) for batch in batches]))
    except BaseException as error:
        announce_stop(f"raised {error!r}")
        raise
    shards = zip(*map(_decode_values, messages), strict=True)
    return [np.concatenate(parts)[: len(batch.chain_indices)] for batch, parts in zip(batches, shards, strict=True)]


def _run_and_encode(run: _RunFunction, batches: Sequence[Batch]) -> bytes:
    """Return the values as npz, or a ValueError as JSON. Pickle would execute data from the network."""
    try:
        values = run(batches)
    except ValueError as error:
        fields = [type(error).__module__, type(error).__name__, error.args]
        return json.dumps(fields, default=lambda x: x.item() if isinstance(x, np.generic) else str(x)).encode()
    np.savez(buffer := io.BytesIO(), *values)
    return buffer.getvalue()


def _decode_values(message: bytes) -> list[RecordValues]:
    if not message.startswith(b"["):
        return list(np.load(io.BytesIO(message)).values())
    module, name, arguments = json.loads(message)
    error_type = getattr(sys.modules.get(module), name, None) if module.startswith("acjax.") else None
    is_known = isinstance(error_type, type) and issubclass(error_type, ValueError)
    raise error_type(*arguments) if error_type and is_known else ValueError(*arguments)
