"""The compilation cache, a process-wide JAX setting that the command line may change and the library may not."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

MAX_CACHE_BYTES = 256 * 2**20
_CACHE_WARNING = re.compile(r"Error (?:reading|writing) persistent compilation cache entry for '(.*?)':")


@contextlib.contextmanager
def cache_compilations() -> Iterator[None]:
    """Enable JAX's persistent cache through the variables that it reads on import, unless the user has set them."""
    directory = Path(os.path.expanduser(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "acjax")))
    if os.access(next(path for path in (directory, *directory.parents) if os.path.exists(path)), os.W_OK):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(directory))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.02")
    warnings.filterwarnings("always", _CACHE_WARNING.pattern)  # each one must reach `remove_damaged_entries`
    initial_time = _get_modification_time(directory)
    try:
        yield
    finally:
        is_default_directory = os.environ.get("JAX_COMPILATION_CACHE_DIR") == str(directory)
        if is_default_directory and _get_modification_time(directory) != initial_time:
            evict_entries(directory, MAX_CACHE_BYTES)


def _get_modification_time(directory: Path) -> float | None:
    return os.path.getmtime(directory) if os.path.isdir(directory) else None


def evict_entries(directory: Path, max_bytes: int) -> None:
    """Delete the least recently used entries until the rest take at most `max_bytes`.

    JAX's size limit is not used, since it locks the directory at each read and scans it at each write.
    """
    file_stats = {}
    for path in (*directory.glob("*-cache"), *directory.glob("xla_gpu_per_fusion_autotune_cache_dir/*.*")):
        with contextlib.suppress(OSError):  # another process evicted it
            file_stats[path] = path.stat()
    byte_count = 0
    for path in sorted(file_stats, key=lambda path: -max(file_stats[path].st_atime, file_stats[path].st_mtime)):
        byte_count += file_stats[path].st_size
        if byte_count > max_bytes:
            with contextlib.suppress(OSError):
                path.unlink()


def remove_damaged_entries(warning_text: str) -> bool:
    """If JAX warns of a cache entry, delete that function's entries and return True.

    JAX never rewrites an entry that a full disk or a kill truncated. The warning names the function but not the key.
    """
    match, directory = _CACHE_WARNING.match(warning_text), os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if not (match and directory):
        return False
    for path in Path(directory).glob("*-cache"):
        if path.name.rsplit("-", 2)[0] == match[1]:
            with contextlib.suppress(OSError):
                path.unlink()
    return True
