"""Running `finally` blocks on SIGTERM, whose default action skips them."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def unwind_on_sigterm() -> Iterator[Callable[[], None]]:
    """Raise SystemExit in the block on SIGTERM, and deliver the signal again after the block.

    Yield a function to call before cleanup: from then on, SIGTERM waits for the end of the block.
    Do nothing outside the main thread, or if the program has installed a handler.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield lambda: None
        return
    is_received, is_deferred = False, False

    def defer_sigterm() -> None:
        nonlocal is_deferred
        is_deferred = True

    def handle_sigterm(signal_number: int, _: FrameType | None) -> None:
        nonlocal is_received
        is_received = True
        if not is_deferred:
            defer_sigterm()
            raise SystemExit(128 + signal_number)

    try:
        signal.signal(signal.SIGTERM, handle_sigterm)
        yield defer_sigterm
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if is_received:
            signal.raise_signal(signal.SIGTERM)
            raise SystemExit(128 + signal.SIGTERM)  # Linux ignores the default action for PID 1
