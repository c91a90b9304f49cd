"""A job's TensorBoard event file, with its row of the HParams table.

The file is append-only: TensorBoard's Rust reader never notices a replaced file, and its Python reader stalls
on a deleted one. To change a curve, all curves are written again after a restart event. The Python reader
then drops the earlier points, as the Rust reader does when a tag's step decreases.
"""

__lazy_modules__ = ["numpy"]

import io
import math
import os
import struct
import time
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from fracbp.config.optimizer import is_auto
from fracbp.storage.formats import Settings, is_displayed_setting
from fracbp.storage.manifest import FileManifest
from fracbp.storage.result import JobResult, find_events_file

_HEADER_BYTES, _FOOTER_BYTES = 12, 4  # of a record: its length with a checksum, and the data's checksum
_BIN_COUNT = 30


class Point(NamedTuple):
    tag: str
    step: int
    value: float | HistogramProto
    time: float


@dataclass
class EventFileContents:
    points: list[Point] = field(default_factory=list)  # since the last restart
    has_hparams: bool = False


def read_events(manifest: FileManifest) -> EventFileContents:
    """Read the event file, truncating an incomplete last record (from a full disk) that hides later ones."""
    name = find_events_file(manifest.directory)
    contents, path = EventFileContents(), manifest.directory / name
    if not path.exists():
        return contents
    manifest.require_replaceable([name])
    data, valid_bytes = path.read_bytes(), 0
    for event, end in _parse_records(data):
        valid_bytes = end
        if event.session_log.status == SessionLog.START:
            contents.points.clear()
        for value in event.summary.value:
            if value.HasField("simple_value"):
                contents.points.append(Point(value.tag, event.step, value.simple_value, event.wall_time))
            elif value.HasField("histo"):
                contents.points.append(Point(value.tag, event.step, value.histo, event.wall_time))
            else:
                contents.has_hparams = True
    if valid_bytes < len(data):
        os.truncate(path, valid_bytes)
    return contents


def _parse_records(data: bytes) -> Iterator[tuple[Event, int]]:
    """Yield each complete event and its end offset. TensorBoard's reader checksums each byte in Python."""
    end = 0
    while end + _HEADER_BYTES <= len(data):
        [length] = struct.unpack_from("<Q", data, end)
        start = end + _HEADER_BYTES
        end = start + length + _FOOTER_BYTES
        if length == 0 or end > len(data):
            return
        try:
            yield Event.FromString(data[start : start + length]), end
        except DecodeError:
            return


def append_events(manifest: FileManifest, events: list[Event]) -> None:
    """A new file begins with a restart, which drops the points of a deleted run in the same directory."""
    name = find_events_file(manifest.directory)
    header = (
        [] if (manifest.directory / name).exists() else [_create_version_event(), *create_restart_events()]
    )
    manifest.append(name, _encode_events([*header, *events]))


def replace_events(manifest: FileManifest, events: list[Event]) -> None:
    manifest.write(find_events_file(manifest.directory), _encode_events([_create_version_event(), *events]))


def _create_version_event() -> Event:
    return Event(wall_time=time.time(), file_version="brain.Event:2")


def _encode_events(events: Iterable[Event]) -> bytes:
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()


def create_restart_events() -> list[Event]:
    """Return two start events, since the Python reader does not treat a file's first one as a restart."""
    return [Event(wall_time=time.time(), session_log=SessionLog(status=SessionLog.START))] * 2


def create_events(points: Iterable[Point]) -> list[Event]:
    events = []
    by_step = sorted(points, key=lambda point: (point.step, point.time))
    for (step, wall_time), group in groupby(by_step, lambda point: (point.step, point.time)):
        event = Event(wall_time=wall_time, step=step)
        add_value = event.summary.value.add
        for point in group:
            if isinstance(point.value, HistogramProto):
                add_value(tag=point.tag, histo=point.value)
            else:
                add_value(tag=point.tag, simple_value=point.value)
        events.append(event)
    return events


def build_histogram(values: np.ndarray) -> HistogramProto:
    """Build the histogram of `values`, a non-empty array of finite float64 numbers."""
    edges = np.linspace(values.min(), values.max(), _BIN_COUNT + 1)
    counts = np.bincount(np.searchsorted(edges[1:-1], values), minlength=_BIN_COUNT)
    return HistogramProto(
        min=edges[0], max=edges[-1], num=len(values), bucket_limit=edges[1:].tolist(), bucket=counts.tolist()
    )


class EventLog:
    """Buffers points until `flush`. It keeps no file open, and ignores a repeated step of a tag."""

    def __init__(self, manifest: FileManifest) -> None:
        self.manifest = manifest
        self._last_steps = {point.tag: point.step for point in read_events(manifest).points}
        self._pending: list[Point] = []

    def add_points(self, points: Iterable[Point]) -> None:
        for point in points:
            if point.step > self._last_steps.get(point.tag, -1):
                self._last_steps[point.tag] = point.step
                self._pending.append(point)

    def flush(self) -> None:
        if self._pending:
            append_events(self.manifest, create_events(self._pending))
            self._pending = []


# The HParams table treats a column as text if any of its values is text.

_NAMES_WITH_AUTO = ("device", "dataset.task", "optimizer.noise", "train.loss")  # never numeric
_WIDTH_KEYS = ("hidden", "model.hidden")  # a number, or a list of them
_ASCII_REPLACEMENTS = str.maketrans('"’\\⁄−–—×', "''//---x") | str.maketrans({"ß": "ss"})


def create_hparams_event(directory: Path, result: JobResult) -> Event:
    now = time.time()
    trial_id = f"{directory.name} in {directory.resolve().parent}"  # the table shows only its prefix
    return Event(
        wall_time=now, summary=hparams_pb(build_hparams_columns(result), trial_id, start_time_secs=now)
    )


def build_hparams_columns(result: JobResult) -> dict[str, bool | float | str]:
    """Return the row's cells. None has no cell, and a value like `lr=auto` gets a separate text column."""
    settings = result["settings"]
    values: Settings = {key: result[key] for key in ("status", "hidden", "lr")}
    values |= {key: value for key, value in settings.items() if is_displayed_setting(key, settings)}
    if architecture := result["replicates"][0].get("architecture"):  # `settings` has the initial values
        values |= {"model.bins": architecture["bins"], "model.depth": architecture["depth"]}
    values |= {f"tuned.{name}": value for name, value in result["replicates"][0].get("tuned", {}).items()}
    values |= _build_comparison_columns(result) if settings.get("side") else {}
    columns: dict[str, bool | float | str] = {}
    for key, value in values.items():
        if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            columns[key] = value
        elif value is not None:
            text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
            is_keyword = (is_auto(text) and key not in _NAMES_WITH_AUTO) or key == "train.batch_size"
            columns[f"{key} (text)" if is_keyword or key in _WIDTH_KEYS else key] = transliterate_text(text)
    return columns


def _build_comparison_columns(result: JobResult) -> Settings:
    """Return columns that every method of a comparison has, under names that sort first.

    TensorBoard shows the first five columns that differ between jobs, and Parallel Coordinates omits a job
    that lacks one of them, as a method lacks another's hyperparameters.
    """
    settings, tuned = result["settings"], result["replicates"][0].get("tuned", {})
    chosen = {"lr": result["lr"], **tuned} if result["lr"] else tuned
    return {
        "comparison.method": settings.get("label") or settings["optimizer.name"],
        "comparison.optimizer": settings["optimizer.name"],
        "comparison.side": settings["side"],
        "comparison.task": settings["dataset.name"],
        "comparison.lr": result["lr"],
        "comparison.values": ", ".join(f"{name}={value:.3g}" for name, value in chosen.items()) or "none",
    }


def transliterate_text(text: str) -> str:
    """Transliterate to ASCII: TensorBoard's filters JSON-escape other characters, and then match no row."""
    translated = unicodedata.normalize("NFC", text).translate(_ASCII_REPLACEMENTS)
    return translated if translated.isascii() else "".join(map(_transliterate_character, translated))


def _transliterate_character(character: str) -> str:
    """Return the ASCII spelling of `character`, or the character itself if it has none."""
    parts = [part for part in unicodedata.normalize("NFKD", character) if not unicodedata.combining(part)]
    base = "".join(parts).translate(_ASCII_REPLACEMENTS)
    if base.isascii():
        return base
    if len(base) == 1 and (name := unicodedata.name(base, "")).startswith("GREEK"):
        letter = name.split()[-1].replace("LAMDA", "LAMBDA")
        return letter.capitalize() if base.isupper() else letter.lower()
    return character
