"""Atomic file writes: a crash or a full disk leaves the previous content intact."""

import contextlib
import functools
import os
import shutil
from pathlib import Path

PathLike = str | os.PathLike[str]


def _make_temp_path(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}.tmp")  # names are limited to 255 bytes


def validate_writable(path: PathLike) -> Path:
    """Return the resolved `path`, or raise now if writing there later would fail."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise ValueError(f"Cannot write {path}: it is a directory, a device or read-only. Choose another path.")
    temp_path = _make_temp_path(target)
    try:
        temp_path.touch(exist_ok=False)
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    temp_path.unlink()
    return target


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the group, owner, mode and access control list, as far as this user and file system allow."""
    status = source.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(destination, owner, group)
    with contextlib.suppress(OSError):
        shutil.copystat(source, destination)
        os.utime(destination)


def write_atomically(path: PathLike, content: bytes | memoryview) -> None:
    """Replace the content of `path` by an atomic rename, and keep its permissions."""
    target = validate_writable(path)
    temp_path = _make_temp_path(target)
    try:
        is_replacing = target.exists()
        with open(temp_path, "xb", opener=functools.partial(os.open, mode=0o600 if is_replacing else 0o666)) as file:
            if is_replacing:
                _copy_permissions(target, temp_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(target)
    except OSError as error:
        message = f"Could not write {path} ({error.strerror}); any previous content is unchanged."
        raise OSError(error.errno, message) from error
    finally:
        temp_path.unlink(missing_ok=True)
