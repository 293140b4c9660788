"""Messages between the processes of a `jax.distributed` job, through the coordinator's key-value store.

XLA's collectives are not used: on the CPU they time out after 30 minutes, they need the same number of devices in
each process, and no signal interrupts them.
"""

import atexit
import contextlib
import itertools
import threading
import time
from collections.abc import Callable

import jax
from jax._src.distributed import global_state

_POLL_SECONDS = 0.5
_HEARTBEAT_TIMEOUT_SECONDS = 40.0  # below JAX's timeout, which aborts process 0 before it can save
_FRAGMENT_BYTES = 1 << 26  # gRPC limits the size of a message
_STOPPED, _HEARTBEATS = "acjax/stopped", "acjax/heartbeats"
_NORMAL_EXIT = "exited"

_exchange_counter = itertools.count()
_is_stopping = threading.Event()
_stop_reasons: list[str] = []  # of other processes, appended by the monitor thread
_failure_callbacks: list[Callable[[ConnectionAbortedError], None]] = []


def gather_bytes(content: bytes) -> list[bytes]:
    """Return the `content` of every process, waiting without a timeout for the slowest."""
    client, process_index = global_state.client, jax.process_index()
    assert client is not None
    if (exchange_index := next(_exchange_counter)) == 0:
        _monitor.start()
    fragments = [content[start : start + _FRAGMENT_BYTES] for start in range(0, len(content) + 1, _FRAGMENT_BYTES)]
    try:
        for i, fragment in enumerate(fragments):
            marker = b"+" if i + 1 < len(fragments) else b"."  # "+" means that another fragment follows
            client.key_value_set_bytes(f"acjax/{exchange_index}/{process_index}/{i}", marker + fragment)
        messages = [
            content if index == process_index else _receive_message(f"acjax/{exchange_index}/{index}")
            for index in range(jax.process_count())
        ]
        # Every process has sent this message, so each has read those of the previous exchange.
        client.key_value_delete(f"acjax/{exchange_index - 1}/{process_index}")
    except RuntimeError as error:
        raise _make_stop_error(f"the coordinator is unreachable: {str(error).splitlines()[0]}") from error
    return messages


def raise_if_job_stopped() -> None:
    """Raise if another process has stopped, so that this one does not finish a batch that cannot be gathered."""
    if _stop_reasons:
        raise _make_stop_error(_stop_reasons[0])


def add_failure_callback(callback: Callable[[ConnectionAbortedError], None]) -> None:
    """Call `callback` in the monitor thread when another process stops other than by a normal exit."""
    _failure_callbacks.append(callback)


def announce_stop(reason: str, timeout_seconds: float = 0.0) -> None:
    """Make the other processes raise. Wait up to `timeout_seconds` for them to stop too."""
    if (client := global_state.client) is None:
        return
    _is_stopping.set()
    if _monitor.is_alive() and threading.current_thread() is not _monitor:
        _monitor.join(2 * _POLL_SECONDS)
    deadline = time.monotonic() + timeout_seconds
    _publish_stop(global_state.process_id, reason)
    with contextlib.suppress(RuntimeError):  # the coordinator has stopped
        while time.monotonic() < deadline and len(client.key_value_dir_get(_STOPPED)) < global_state.num_processes:
            time.sleep(0.05)


def _publish_stop(process_index: int, reason: str) -> None:
    assert global_state.client is not None
    text = f"process {process_index} {reason}".encode(errors="backslashreplace").decode()
    with contextlib.suppress(RuntimeError):  # the key exists, or the coordinator has stopped
        global_state.client.key_value_set(f"{_STOPPED}/{process_index}", text)


def _make_stop_error(reason: str) -> ConnectionAbortedError:
    return ConnectionAbortedError(
        f"Another host of this job has stopped ({reason}). If the job had an output file, "
        "run the same command again and it resumes from there."
    )


def _receive_message(prefix: str) -> bytes:
    """Poll for each fragment with short timeouts, between which Python runs signal handlers."""
    client, timeout_milliseconds = global_state.client, int(1000 * _POLL_SECONDS)
    assert client is not None
    fragments: list[bytes] = []
    while not fragments or fragments[-1].startswith(b"+"):
        had_stopped = bool(_stop_reasons)  # read first: a process that exits normally has set its keys by then
        try:
            fragments.append(client.blocking_key_value_get_bytes(f"{prefix}/{len(fragments)}", timeout_milliseconds))
        except RuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
            if had_stopped:
                raise_if_job_stopped()
    return b"".join(fragment[1:] for fragment in fragments)


def _monitor_processes() -> None:
    """Send heartbeats and watch for stopped processes. Process 0 also reports those whose heartbeats stop."""
    process_index = global_state.process_id
    last_seen: dict[str, tuple[str, float]] = {}
    with contextlib.suppress(RuntimeError):  # the coordinator has stopped, which the next exchange reports
        for heartbeat_index in itertools.count():
            if (client := global_state.client) is None:
                return
            client.key_value_set(f"{_HEARTBEATS}/{process_index}", str(heartbeat_index), allow_overwrite=True)
            for key, value in client.key_value_dir_get(_HEARTBEATS) if process_index == 0 else ():
                if key not in last_seen or last_seen[key][0] != value:
                    last_seen[key] = value, time.monotonic()
                elif time.monotonic() - last_seen[key][1] > _HEARTBEAT_TIMEOUT_SECONDS:
                    reason = f"sent no heartbeat for {_HEARTBEAT_TIMEOUT_SECONDS:g} s"
                    _publish_stop(int(key.rpartition("/")[2]), reason)
            if not _stop_reasons:
                _stop_reasons.extend(reason for _, reason in client.key_value_dir_get(_STOPPED))
                failures = [reason for reason in _stop_reasons if not reason.endswith(_NORMAL_EXIT)]
                for callback in _failure_callbacks if failures and not _is_stopping.is_set() else ():
                    callback(_make_stop_error(failures[0]))
            if _is_stopping.wait(_POLL_SECONDS):
                return


_monitor = threading.Thread(target=_monitor_processes, name="acjax-heartbeat", daemon=True)
# This runs before JAX's exit handler, which waits up to 300 s for every other process to exit.
atexit.register(announce_stop, _NORMAL_EXIT)
