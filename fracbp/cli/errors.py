"""Converts expected errors into one line and an exit status, and survives failed output streams."""

__lazy_modules__ = [
    "fracbp.jobs.sweep",
    "hydra.core.override_parser.types",
    "hydra.errors",
    "omegaconf.errors",
]

import difflib
import errno
import io
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from fracbp.errors import UserError, get_user_traceback
from fracbp.file_io import is_full_disk
from fracbp.jobs.sweep import describe_error
from fracbp.storage.signals import StopRequested


@contextmanager
def guard_streams(command: str) -> Iterator[None]:
    """Defer a write error on stdout until `command` has written its files. Ignore a broken pipe."""
    with ExitStack() as stack:
        output, errors = _GuardedStream(sys.stdout, stack), _GuardedStream(sys.stderr, stack)
        with redirect_stdout(output.wrap_as_text()), redirect_stderr(errors.wrap_as_text()):
            yield
    if output.error and not isinstance(output.error, BrokenPipeError):
        sys.exit(f"{command}: cannot write to standard output ({output.error.strerror}): send it elsewhere")


class _GuardedStream(io.BufferedIOBase):
    """Records the first write error, and discards all later output."""

    def __init__(self, stream: TextIO | None, stack: ExitStack) -> None:
        """Wrap `stream`, which is None if its descriptor was closed before Python started."""
        self.error: OSError | None = None
        self.was_closed = stream is None
        if stream is None:  # occupy the free descriptor, which an output file would otherwise get
            stream = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123, SIM115
        stream.flush()
        self.target: BinaryIO = stream.buffer
        self.encoding = stream.encoding

    def wrap_as_text(self) -> TextIO:
        # backslashreplace prints α and users' text in any locale.
        return io.TextIOWrapper(self, self.encoding, "backslashreplace", write_through=True)  # type: ignore[type-var]

    def write(self, data: Any) -> int:
        if self.was_closed and data:
            self.error = OSError(errno.EBADF, "it is closed")
        try:
            self.target.write(data)
            self.target.flush()
        except OSError as error:
            self.error = self.error or error
            with open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), self.fileno())  # also for the flush as Python exits
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.target.fileno()

    def isatty(self) -> bool:
        return self.target.isatty()


@contextmanager
def handle_command_errors(command: str, arguments: Sequence[str] = ()) -> Iterator[None]:
    """Wrap a whole command. `arguments` are its Hydra overrides, which select the remedy in a message."""
    with guard_streams(command), exit_on_error(command, arguments):
        yield


@contextmanager
def exit_on_error(command: str, arguments: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError, HydraException, OmegaConfBaseException, YAMLError) as error:
        sys.exit(f"{get_user_traceback(error)}{command}: {format_error(error, arguments)}")
    except ValueError as error:
        if not str(error).startswith(("Only one of --run", "The --resolve flag")):  # Hydra's own flags
            raise
        sys.exit(f"{command}: {error}")
    except KeyboardInterrupt:
        print(f"{command}: interrupted", file=sys.stderr)
        sys.exit(130)


@contextmanager
def suggest_resume(resume_command: str) -> Iterator[None]:
    """Show `resume_command` after a stop signal or a full disk."""
    try:
        yield
    except StopRequested as stop:
        hint = f"To resume:\n  {resume_command}"
        print(f"fracbp: saved and stopped on {stop.received.name}. {hint}", file=sys.stderr)
        sys.exit(128 + stop.received)
    except OSError as error:
        if not is_full_disk(error):
            raise
        raise UserError(
            f"cannot write {error.filename} ({error.strerror}). Finished jobs and the last checkpoint "
            f"are intact: free some space, and resume with {resume_command}"
        ) from None


def format_resume_command(arguments: Sequence[str], key: str, directory: Path) -> str:
    """Return the command line of `arguments`, with the setting `key` set to `directory`."""
    path = str(directory)
    if not re.fullmatch(r"[\w/.-]+", path, re.ASCII):
        path = QuotedString(path, Quote.double).with_quotes()
    flags = ("-m", "--multirun")
    words = [word for word in arguments if word not in flags and not word.startswith(f"{key}=")]
    # Hydra accepts overrides only as one contiguous sequence.
    end_indices = [index + 1 for index, word in enumerate(words) if "=" in word and word[0] != "-"]
    words.insert(max(end_indices, default=len(words)), f"{key}={path}")
    return shlex.join(["fracbp", *(word for word in arguments if word in flags), *words])


@contextmanager
def convert_hydra_errors(arguments: Sequence[str]) -> Iterator[None]:
    """Raise Hydra's errors as UserError, for callers that do not depend on Hydra."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise UserError(format_error(error, arguments)) from None


def format_error(error: BaseException, arguments: Sequence[str] = ()) -> str:
    """Return the cause and the remedy on one line. `arguments` are the command's overrides."""
    text = str(error)
    if isinstance(error, UserError | OSError) and not isinstance(error, HydraException):
        return describe_error(error)
    if isinstance(error, YAMLError):
        return " ".join(text.split())
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={option} is unknown: use one of {', '.join(error.options)}"
    if text.startswith("Ambiguous value"):
        return f"{text.splitlines()[0]}: add -m to sweep over it, or write a list as [a,b]"
    if isinstance(error, OverrideParseException):
        return f"cannot parse {error.override}: write key=value, and quote special characters as key=\"'…'\""
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is not set: give it a value"
    if unknown := re.match(r"Could not override '([^']*)'", text):
        return _describe_unknown_key(unknown[1], error.__cause__, arguments)
    if isinstance(error.__cause__, OmegaConfBaseException):
        text = f"{text.splitlines()[0]}: {error.__cause__}"
    return f"{text.splitlines()[0].rstrip('.')}: see fracbp --help"


def _describe_unknown_key(key: str, cause: BaseException | None, arguments: Sequence[str]) -> str:
    group, dot, name = key.rpartition(".")
    siblings = list(getattr(getattr(cause, "object_type", None), "__dataclass_fields__", ()))
    if f"{group}=custom" in arguments:
        remedy = f"write +{key} if your code takes it, or use one of {', '.join(siblings)}"
    elif close_matches := difflib.get_close_matches(name, siblings, 1):
        remedy = f"try {group}{dot}{close_matches[0]}, or see fracbp --help"
    elif any(re.match(r"\w+=.*[a-z].*,", argument) for argument in arguments):
        # A group is swept, and Hydra first composes a sweep with the swept groups at their defaults.
        remedy = f"write ++{key} if the swept options define it, or see fracbp --help"
    elif siblings and group:
        remedy = f"use one of {', '.join(siblings)}, or see fracbp --help"
    else:
        remedy = "see fracbp --help"
    return f"{key} is not a setting here: {remedy}"
