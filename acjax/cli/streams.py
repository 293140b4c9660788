"""Printing that handles a closed pipe or a full disk, so that the output files are still written."""

import os
import sys
from typing import TextIO


def _write_line(stream: TextIO | None, text: str) -> OSError | None:
    """Write `text`. After an error, return it and discard all later output, including the flush at exit."""
    if stream is not None:  # None if the shell closed its descriptor
        try:
            print(text, file=stream, flush=True)
        except OSError as error:
            with open(os.devnull, "w") as null_device:
                os.dup2(null_device.fileno(), stream.fileno())
            return error
    return None


def print_output(text: str) -> None:
    """Print to standard output. A reader that has closed its pipe, as `head` does, is not an error."""
    if (error := _write_line(sys.stdout, text)) and not isinstance(error, BrokenPipeError):
        _write_line(sys.stderr, text)
        raise OSError(error.errno, f"Could not write to standard output ({error.strerror}).")


def format_message(message: object) -> str:
    """Return a warning or an error as one line."""
    from acjax.results.summary import escape_control_characters

    notes = getattr(message, "__notes__", ())
    if isinstance(message, OSError) and message.strerror:
        message = f"{message.filename}: {message.strerror}." if message.filename else message.strerror
    return escape_control_characters(" ".join([str(message), *notes]))


def print_message(kind: str, message: object) -> None:
    """Print a warning or an error to standard error."""
    _write_line(sys.stderr, f"{kind}: {format_message(message)}")
