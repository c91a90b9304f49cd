"""Ensures that fracbp replaces or deletes only files that it wrote.

A hidden manifest in each directory has a line for every file that fracbp wrote there: its digest and its
name. A foreign or modified file matches no line. An append-only file is identified by the digest of its
prefix.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fracbp.errors import require
from fracbp.file_io import open_atomically
from fracbp.storage.migrations.format_1 import list_format_1_files

MANIFEST_FILE = ".fracbp-files"
_PREFIX_BYTES = 40  # an event file's first record, which holds its creation time


class FileManifest:
    """Writes to one directory. Names are relative to it, like `report/result.csv`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._exists = (directory / MANIFEST_FILE).exists()
        if self._exists:
            text = (directory / MANIFEST_FILE).read_text(encoding="utf-8", errors="replace")
            self._lines = set(text.splitlines())
        else:
            names = [name for name in list_format_1_files(directory) if _is_regular_file(directory / name)]
            self._lines = {_format_line(name, directory / name) for name in names}

    def is_replaceable(self, name: str) -> bool:
        """Return whether the file `name` is absent, or was written by fracbp and is unmodified."""
        path = self.directory / name
        if not os.path.lexists(path):
            return True
        if not _is_regular_file(path):
            return False
        prefix_line = _format_prefix_line(name, _read_prefix(path))
        return prefix_line in self._lines or _format_line(name, path) in self._lines

    def list_files(self, subdirectory: str) -> list[str]:
        """Return the unmodified files that fracbp wrote in `subdirectory`."""
        names = {line.partition(" ")[2] for line in self._lines}
        children = [name for name in names if name.rpartition("/")[0] == subdirectory]
        return sorted(
            name for name in children if (self.directory / name).exists() and self.is_replaceable(name)
        )

    def require_replaceable(self, names: Iterable[str]) -> None:
        for name in names:
            path = self.directory / name
            require(self.is_replaceable(name), describe_file_conflict(path))
            require_directory_or_absent(path.parent)

    @contextmanager
    def open_for_replacing(self, name: str) -> Iterator[BinaryIO]:
        self.require_replaceable([name])
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomically(path) as file:
            yield file
            file.flush()
            self._add_line(_format_line(name, Path(file.name)))  # before the rename, in case of a kill

    def write(self, name: str, content: str | bytes) -> None:
        with self.open_for_replacing(name) as file:
            file.write(content.encode() if isinstance(content, str) else content)

    def append(self, name: str, content: bytes) -> None:
        """Append in place, so that readers see the file grow. The file does not stay open."""
        self.require_replaceable([name])
        path = self.directory / name
        if not path.exists():
            self._add_line(_format_prefix_line(name, content))
            path.parent.mkdir(parents=True, exist_ok=True)
            with open_atomically(path) as file:
                file.write(content)
            return
        self._add_line(_format_prefix_line(name, _read_prefix(path)))
        with path.open("ab") as file:
            file.write(content)

    def delete(self, name: str) -> None:
        self.require_replaceable([name])
        (self.directory / name).unlink(missing_ok=True)

    def register_files(self, names: Iterable[str]) -> None:
        """Add files that a library has just written for fracbp to the manifest."""
        for name in names:
            self._add_line(_format_line(name, self.directory / name))

    def create_if_missing(self) -> None:
        """Create the manifest of a format-1 directory, before the markers that identify its files change."""
        if self._lines and not self._exists:
            self._add_line(min(self._lines))

    def _add_line(self, line: str) -> None:
        if line in self._lines and self._exists:
            return
        self._lines.add(line)
        new_lines = [line] if self._exists else sorted(self._lines)
        with (self.directory / MANIFEST_FILE).open("a", encoding="utf-8") as file:
            # The newline comes first, so that a line truncated by a full disk corrupts no later one.
            file.write("".join(f"\n{each}" for each in new_lines))
        self._exists = True


def require_directory_or_absent(path: Path) -> None:
    require(path.is_dir() or not os.path.lexists(path), describe_file_conflict(path))


def describe_file_conflict(path: Path) -> str:
    return (
        f"{path} would be replaced, but fracbp did not write it or it was changed since: "
        "move it away, or use another directory"
    )


def _is_regular_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _read_prefix(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_PREFIX_BYTES)


def _format_prefix_line(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content[:_PREFIX_BYTES]).hexdigest()[:32]}+ {name}"


def _format_line(name: str, path: Path) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()[:32]} {name}"
