"""Progress reporting."""

import contextlib
from collections.abc import Callable, Iterator

import jax

from acjax.engine.host.exchange import raise_if_job_stopped

ProgressLike = bool | Callable[[int, int], None]


class ProgressCounter:
    """Counts completed and planned chain-steps, and passes both counts to `report`."""

    def __init__(self, report: Callable[[int, int], None]) -> None:
        self._report, self._done, self._planned = report, 0, 0

    def plan(self, steps: int) -> None:
        """Add `steps` to the planned count."""
        self._planned += steps
        self._report(self._done, self._planned)

    def __call__(self, steps: int) -> None:
        """Add the `steps` that each process has completed."""
        raise_if_job_stopped()
        self._done = min(self._planned, self._done + steps * jax.process_count())
        self._report(self._done, self._planned)


@contextlib.contextmanager
def track_progress(progress: ProgressLike) -> Iterator[ProgressCounter]:
    """Yield a counter that draws a bar on standard error if `progress` is True, or calls `progress(done, planned)`."""
    if callable(progress) or not progress or jax.process_index():
        yield ProgressCounter(progress if callable(progress) else lambda *_: None)
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter)) as bar:
        task = bar.add_task("Running chains", total=None)
        yield ProgressCounter(lambda done, planned: bar.update(task, completed=done, total=planned))
