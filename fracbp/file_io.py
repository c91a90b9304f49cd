"""Atomic file writes, and escaping of spreadsheet formulas."""

__lazy_modules__ = ["torch"]

import errno
import io
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER_OR_SIGN = re.compile(r" *[+-]((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?)?")


@contextmanager
def open_atomically(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` on success. Concurrent writers are not supported.

    If `durable`, the file is synced before the rename, so a power failure leaves the old or the new file.
    """
    temporary = path.with_name(f".{path.name.replace('tfevents', 'events')}.partial")  # TensorBoard skips it
    try:
        with temporary.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException as error:
        with suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def write_text(path: Path, text: str) -> None:
    with open_atomically(path) as file:
        file.write(text.encode())


def serialize_tensors(contents: object) -> bytes:
    """Serialise `contents` in memory: `torch.save` to a file reports a full disk as an internal error."""
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    return buffer.getvalue()


def write_tensors(path: Path, contents: object, durable: bool = False) -> None:
    with open_atomically(path, durable) as file:
        file.write(serialize_tensors(contents))


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """Open a user-supplied `path`: atomically and following symlinks, or directly for a pipe or a device."""
    if _is_stream(path):
        with path.open("ab") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    with open_atomically(target) as file:
        if target.exists():
            shutil.copymode(target, file.name)
        yield file


def _is_stream(path: Path) -> bool:
    try:
        status = path.stat()
    except FileNotFoundError:
        return False
    for descriptor in (1, 2):  # /dev/stdout and /dev/stderr, which may be redirected to a regular file
        with suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                return True
    return not stat.S_ISREG(status.st_mode)


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def escape_formula(cell: Any) -> Any:
    """Prefix a `cell` like `=1+1` with `'`, so that spreadsheets do not evaluate it as a formula."""
    if isinstance(cell, str) and _FORMULA_START.match(cell) and not _NUMBER_OR_SIGN.fullmatch(cell):
        return f"'{cell}"
    return cell
