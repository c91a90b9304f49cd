"""Opens a text file that may be compressed."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import Any, TextIO
from zipfile import BadZipFile, ZipFile

from fracbp.config.data import COMPRESSED, MAX_FILE_BYTES
from fracbp.errors import UserError, require, summarize_error

# zipfile raises RuntimeError for an encrypted member, and for an unknown compression method.
DECOMPRESSION_ERRORS = (OSError, EOFError, RuntimeError, BadZipFile, lzma.LZMAError, zlib.error)
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open `path` as seekable text, decompressed according to its suffix."""
    with ExitStack() as stack:
        is_compressed = path.suffix.lower() in COMPRESSED
        stream = _open_compressed(path, stack) if is_compressed else path.open("rb")
        yield stack.enter_context(TextIOWrapper(stream, encoding))


def _open_compressed(path: Path, stack: ExitStack) -> Any:
    """Return the decompressed stream, after one pass in constant memory that checks its size and checksum."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".zip":
            archive = stack.enter_context(ZipFile(path))
            names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
            require(len(names) == 1, f"{path} holds {len(names)} files: extract the table from it")
            stream = stack.enter_context(archive.open(names[0]))
        else:
            stream = stack.enter_context(_OPENERS[suffix](path))
        size = 0
        while chunk := stream.read(2**20):
            size += len(chunk)
            check_decompressed_size(path, size)
        stream.seek(0)
    except DECOMPRESSION_ERRORS as error:
        raise UserError(
            f"{path} is not a readable {suffix} file ({summarize_error(error)}): compress it again"
        ) from None
    return stream


def check_decompressed_size(path: Path, byte_count: int) -> None:
    require(
        byte_count <= MAX_FILE_BYTES,
        f"{path} decompresses to more than the limit of {MAX_FILE_BYTES // 2**20:,} MiB: "
        "keep fewer rows or columns",
    )
