"""The file that a sweep saves to periodically, and resumes from."""

import contextlib
import secrets
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from acjax.algorithms.interface import Algorithm
from acjax.engine.host.distributed import broadcast_bytes
from acjax.files import PathLike, validate_writable
from acjax.mdp.model import MDP
from acjax.results.base import KERNEL_DEFECT, Result
from acjax.results.registry import read_result
from acjax.results.serialization import compare_descriptions, describe_legacy_subclass
from acjax.results.summary import JsonObject, convert_to_json
from acjax.results.sweep import Sweep

_FIXED_SETTINGS = ("algorithm", "horizon", "seed", "norm", "times")  # must be equal for stored and new chains
_FIRST_SAVE_DELAY = 0.5  # seconds
_SAVE_INTERVAL_RATIO = 50  # the time between saves, relative to the duration of one
_OVERWRITE_HINT = "Choose another path, or pass overwrite=True (--overwrite) to replace it."


class Checkpoint:
    """The file of one sweep. Only process 0 of a job accesses it.

    Attributes:
        error: why the file lacks the chains of the latest save, if it does.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = path
        self._target = validate_writable(path) if jax.process_index() == 0 else None
        self._next_save_time = time.monotonic() + _FIRST_SAVE_DELAY
        self._version: tuple[int, int, int] | None = None
        self._is_writing = False
        self._conflict: ValueError | None = None
        self.error: OSError | ValueError | None = None

    @contextlib.contextmanager
    def lock_file(self) -> Iterator[None]:
        """Exclude other sweeps from the file. The operating system releases the lock of a killed process."""
        with contextlib.ExitStack() as stack:
            if self._target:
                import filelock

                lock_path = self._target.with_name(f".{self._target.name}.lock")
                try:
                    stack.enter_context(filelock.FileLock(lock_path, timeout=0))
                    stack.callback(_remove_lock_file, lock_path)
                except filelock.Timeout:
                    raise ValueError(
                        f"Another sweep is writing to {self.path} (it holds {lock_path}). Wait for it to finish, "
                        "or choose another path."
                    ) from None
                except OSError:
                    pass  # a file system without locks: `_write_sweep` still detects the other writer
                self._version = _read_version(self._target)
            yield

    def load_sweep(
        self, mdp: MDP, settings: JsonObject, provenance: JsonObject, mix: bool, algorithm: Algorithm | None = None
    ) -> Sweep | None:
        """Return the sweep in the file, if there is one. Raise if its chains are incompatible with the new ones."""
        content = broadcast_bytes(self._target.read_bytes() if self._target and self._target.exists() else b"")
        if not content:
            return None
        try:
            stored = read_result(self.path, content)
            settings = settings | describe_legacy_subclass(stored.settings, algorithm, mdp)
            return self._validate_sweep(stored, mdp, settings, provenance, mix)
        except ValueError as error:
            raise ValueError(f"{error} {_OVERWRITE_HINT}") from None

    def _validate_sweep(
        self, stored: Result, mdp: MDP, settings: JsonObject, provenance: JsonObject, mix: bool
    ) -> Sweep:
        if not isinstance(stored, Sweep):
            raise ValueError(f"{self.path} holds a result of {stored.kind}.")
        if stored.mdp != mdp:
            raise ValueError(f"{self.path} holds a sweep on another MDP.")
        if stored.has_kernel_defect:
            raise ValueError(f"{self.path} cannot be resumed. {KERNEL_DEFECT}")
        fixed_settings = convert_to_json({name: settings[name] for name in _FIXED_SETTINGS})
        difference = compare_descriptions(stored.settings, fixed_settings)
        if difference and difference.is_certain:
            raise ValueError(f"{self.path} holds a sweep with other settings: {difference.message}.")
        if difference and not mix:
            raise ValueError(
                f"{self.path} may hold a sweep of other code: {difference.message}. If only the versions changed, "
                "pass mix=True (--mix) to resume it."
            )
        versions = {name: version for name, version in provenance["versions"].items() if name in stored.versions}
        difference = compare_descriptions(stored.provenance, convert_to_json(provenance | {"versions": versions}))
        if difference and not mix:
            raise ValueError(
                f"{self.path} was computed differently: {difference.message}. Its errors agree with new ones within "
                "0.1%, so mix=True (--mix) can resume it."
            )
        return stored

    def save(self, build_sweep: Callable[[], Sweep], now: bool = False) -> None:
        """Save if `now` is set or the save interval has elapsed.

        A failure sets `error` and does not raise, so that the sweep continues.
        """
        if not self._target or not (now or time.monotonic() > self._next_save_time):
            return
        import h5netcdf  # noqa: F401  (excludes the import time from the duration of the save)
        import xarray  # noqa: F401

        start_time = time.monotonic()
        sweep, had_failed = build_sweep(), self.error is not None
        try:
            self._write_sweep(sweep)
            self.error = self._conflict
        except (OSError, ValueError) as error:
            self.error = error
        end_time = time.monotonic()
        self._next_save_time = end_time + _SAVE_INTERVAL_RATIO * (end_time - start_time)
        if self.error and not had_failed and sweep.settings["unfinished"]:
            warnings.warn(f"The sweep's finished chains are not in {self.path}: {self.error}", stacklevel=2)

    def _write_sweep(self, sweep: Sweep) -> None:
        """Write the file. If a writer without the lock has replaced it, keep that file and use a new one."""
        assert self._target
        if not self._is_writing and _read_version(self._target) not in (self._version, None):
            self._target = self._target.with_stem(f"{self._target.stem}.{secrets.token_hex(4)}")
            self._conflict = ValueError(
                f"Another job replaced {self.path} during this sweep, so this sweep is saved in {self._target}."
            )
        self._is_writing = True  # stays set if a signal arrives before the new version is recorded
        try:
            sweep.save(self._target)
        finally:
            self._version, self._is_writing = _read_version(self._target), False


def _read_version(path: Path) -> tuple[int, int, int] | None:
    """Return values that change whenever the file is written, or None if it does not exist."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _remove_lock_file(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot remove an open file
        path.unlink()
