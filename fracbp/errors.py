"""Errors that the commands print as one line, with a traceback of user code only."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from fracbp.caching import cache_per_call

__all__ = ["UserError"]


class UserError(ValueError):
    """A `ValueError` for bad input. The message names the cause and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


class UserCodeError(UserError):
    """An exception raised in user code. `get_user_traceback` returns its traceback."""

    frames = ""  # formatted text, which survives pickling from a worker process


@contextmanager
def attribute_to_user_code(description: str) -> Iterator[None]:
    """Re-raise exceptions as `UserCodeError`, naming the code by `description` (`the model mine.cnn`)."""
    try:
        yield
    except Exception as error:
        is_oom = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
        if isinstance(error, UserError) or is_oom:  # the engine retries OOM with smaller groups
            raise
        user_error = UserCodeError(f"{description} raised {summarize_error(error)}")
        user_error.frames = _format_user_traceback(error)
        raise user_error from error


def summarize_error(error: BaseException) -> str:
    """Return the exception's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


@cache_per_call
def warn_once(message: str) -> None:
    """Log `message`, unless this call of the API has already done so."""
    logging.getLogger("fracbp").warning(message)


def get_user_traceback(error: BaseException) -> str:
    """Return the traceback of the user's frames, to print before `error`, or "" if there is none."""
    return error.frames if isinstance(error, UserCodeError) else ""


def is_framework_module(module: str | None) -> bool:
    """Return whether `module` belongs to torch, the standard library or fracbp."""
    package = (module or "").partition(".")[0]
    return package in ("torch", "fracbp") or (package in sys.stdlib_module_names and package != "__main__")


def _format_user_traceback(error: Exception) -> str:
    all_frames = traceback.walk_tb(error.__traceback__)
    user_frames = [
        (frame, line)
        for frame, line in all_frames
        if not is_framework_module(frame.f_globals.get("__name__"))
    ]
    if not user_frames:
        return ""
    frames = traceback.StackSummary.extract(iter(user_frames)).format()
    return "".join(["Traceback (most recent call last):\n", *frames, *traceback.format_exception_only(error)])
