"""The `acjax` program: runs a command, and prints each error or warning as one line on standard error."""

import io
import re
import sys
import warnings

from acjax.cli.cache import cache_compilations, remove_damaged_entries
from acjax.cli.cluster import exit_job
from acjax.cli.commands import app
from acjax.cli.streams import format_message, print_message

_ALLOCATION_FAILURE = re.compile(r"RESOURCE_EXHAUSTED|[Oo]ut of memory|can't start new thread")


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if not remove_damaged_entries(str(message)):
        print_message("Warning", message)


def _report_error(error: Exception) -> tuple[int, str]:
    """Print `error` as one line, or with its traceback if it is a bug. Return the exit status and the message."""
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _ALLOCATION_FAILURE.search(str(error))):
        detail = f" ({format_message(str(error).splitlines()[0])})" if str(error) else ""
        status, message = 1, f"Out of memory{detail}. Use fewer chains or times, or raise the memory limit."
    elif isinstance(error, ValueError | OSError):
        status, message = 2 if isinstance(error, ValueError) or error.filename else 1, format_message(error)
    else:
        sys.excepthook(type(error), error, error.__traceback__)
        return 1, repr(error)
    print_message("Error", message)
    return status, message


def main() -> None:
    """Run a command. The exit status is 2 for bad input, 1 for a failure and 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an unencodable state name must not abort printing
    warnings.showwarning = _show_warning
    try:
        with cache_compilations():
            app(prog_name="acjax")
    except SystemExit as system_exit:
        if isinstance(system_exit.code, int) and system_exit.code:
            exit_job(system_exit.code, f"exited with status {system_exit.code}")
        raise
    except Exception as error:
        status, message = _report_error(error)
        exit_job(status, f"failed: {message}")
        sys.exit(status)
