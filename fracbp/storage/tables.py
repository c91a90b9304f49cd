"""Reads and writes `trials.csv`, with a row for each trial, and `details.npz`. It needs no torch."""

__lazy_modules__ = ["numpy"]

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from fracbp.file_io import escape_formula
from fracbp.storage.directory import JobEntry
from fracbp.storage.manifest import FileManifest
from fracbp.storage.result import DETAILS_FILE, TRIALS_FILE

Row = dict[str, Any]
Arrays = dict[str, Any]


def read_trials(directory: Path) -> list[Row]:
    with _open_trials(directory) as file:
        return list(csv.DictReader(file))


def write_trials(manifest: FileManifest, rows: Sequence[Row]) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    _write_table(manifest, columns, map(_escape_formulas, rows))


def gather_trials(root: Path, jobs: Sequence[JobEntry], varied: Sequence[str]) -> None:
    """Write the sweep's `trials.csv` from those of its `jobs`."""
    _write_table(FileManifest(root), *collect_trial_rows(root, jobs, varied))


def collect_trial_rows(
    root: Path, jobs: Sequence[JobEntry], varied: Sequence[str]
) -> tuple[list[str], Iterator[Row]]:
    """Return the columns and rows of all `jobs`. Each row starts with its job and the `varied` settings."""
    columns: dict[str, None] = {}
    for job in jobs:
        with _open_trials(job.directory) as file:
            columns |= dict.fromkeys(next(csv.reader(file), []))

    def iterate_rows() -> Iterator[Row]:
        for job in jobs:
            name = job.directory.relative_to(root).as_posix()
            prefix = _escape_formulas({"job": name, **job.get_override_values(varied)})
            yield from (prefix | row for row in read_trials(job.directory))

    leading = ["job", *(key for key in varied if key not in columns)]
    return [*leading, *columns], iterate_rows()


def write_rows(file: TextIO, columns: Sequence[str], rows: Iterable[Row]) -> None:
    writer = csv.DictWriter(file, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


def _escape_formulas(row: Row) -> Row:
    return {column: escape_formula(cell) for column, cell in row.items()}


def _open_trials(directory: Path) -> TextIO:
    return (directory / TRIALS_FILE).open(encoding="utf-8", newline="")


def _write_table(manifest: FileManifest, columns: Sequence[str], rows: Iterable[Row]) -> None:
    with manifest.open_for_replacing(TRIALS_FILE) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        write_rows(text, columns, rows)
        text.detach()


def read_details(directory: Path) -> Arrays:
    """Return the learning curves and test predictions of `details.npz`, or {} if it was deleted."""
    if not (directory / DETAILS_FILE).exists():
        return {}
    with np.load(directory / DETAILS_FILE, allow_pickle=False) as archive:
        return dict(archive)


def write_details(manifest: FileManifest, arrays: Arrays) -> None:
    with manifest.open_for_replacing(DETAILS_FILE) as file:
        np.savez(file, **arrays)
