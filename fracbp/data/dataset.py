"""A loaded data set, and the bounded caches that hold data sets."""

__lazy_modules__ = ["numpy"]

import hashlib
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

CHECK = "Check: "  # the prefix of a note about a suspected data problem and its remedy


class LazyInputs(ABC):
    """Inputs that are stored compactly, and expanded only for the rows that are indexed."""

    shape: tuple[int, int]
    stored_name: ClassVar[str]  # enters the digest, so it never changes

    @abstractmethod
    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def get_stored_arrays(self) -> list[np.ndarray]:
        """Return the compact representation."""

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Pixels(LazyInputs):
    """Pixels that are stored as uint8, and indexed as float32 in [0, 1]."""

    stored_name = "Pixels"

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels, self.shape = pixels, (len(pixels), pixels.shape[1])

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return np.divide(self._pixels[rows], 255, dtype=np.float32)

    def get_stored_arrays(self) -> list[np.ndarray]:
        return [self._pixels]


type ReadEpoch = Callable[[int], tuple[np.ndarray | LazyInputs, np.ndarray]]


class EpochSource(ABC):
    """Training data that differ in each epoch."""

    digest: str

    @abstractmethod
    def create_reader(self, seed: int) -> ReadEpoch:
        """Return a function from an epoch to its inputs and targets, for all rows but the `test_rows`."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """All the rows of a data set, unscaled."""

    inputs: np.ndarray | LazyInputs  # [rows, inputs]
    targets: np.ndarray  # [rows, outputs] floating, or [rows] of indices into `classes`
    input_names: Sequence[str]
    target_names: Sequence[str]
    classes: Sequence[Any] | None = None
    test_rows: int = 0  # the number of final rows that form a predefined test set
    standardise: bool = True  # False: the inputs are not scaled
    encoding: dict[str, Any] = field(default_factory=dict)  # JSON-like column metadata, saved with a model
    groups: np.ndarray | None = None  # [rows]: no split separates rows with the same value
    times: np.ndarray | None = None  # [rows]: the latest rows form the validation and test sets
    notes: Sequence[str] = ()  # how the loader interpreted the data, for the user to check
    input_shape: tuple[int, ...] = ()  # of one row, as a module takes it. Default: (inputs,)
    integer_inputs: bool = False  # token ids, which a module takes as int64
    robust: bool = False  # scaling ignores outliers, and clips the inputs
    copies: np.ndarray | None = None  # [rows]: ids of duplicate rows, which no split separates
    scale_targets: bool = True  # False: gradient optimizers get unscaled regression targets
    epoch_source: EpochSource | None = None  # if set, `inputs` and `targets` serve evaluation only
    outliers: np.ndarray | None = None  # indices of rows with extreme targets, which only a test set keeps
    _digest: str = field(default="", init=False, repr=False)

    def __post_init__(self) -> None:
        if not self.input_shape:
            object.__setattr__(self, "input_shape", (self.inputs.shape[1],))

    @property
    def outputs(self) -> int:
        return self.targets.shape[1] if self.classes is None else len(self.classes)

    @property
    def checks(self) -> list[str]:
        return [note for note in self.notes if note.startswith(CHECK)]

    def get_digest(self) -> str:
        """Return a hash of the contents that is equal in every process. It is computed once."""
        if not self._digest:
            object.__setattr__(self, "_digest", hash_values(self._list_digest_parts()))
        return self._digest

    def _list_digest_parts(self) -> list[object]:
        inputs = self.inputs.get_stored_arrays() if isinstance(self.inputs, LazyInputs) else [self.inputs]
        stored_name = self.inputs.stored_name if isinstance(self.inputs, LazyInputs) else None
        classes = None if self.classes is None else list(map(str, self.classes))
        names = [list(self.input_names), list(self.target_names), classes]
        layout = [
            stored_name,
            self.test_rows,
            self.standardise,
            self.robust,
            self.encoding,
            self.input_shape,
            self.integer_inputs,
        ]
        # These are appended only where they apply, so that other data keep the digests of format 2.
        if not self.scale_targets:
            layout.append("unscaled targets")
        if self.epoch_source is not None:
            layout.append(self.epoch_source.digest)
        if self.outliers is not None:
            layout.append(self.outliers.tolist())
        return [*inputs, self.targets, self.groups, self.times, self.copies, names, layout]


def hash_values(parts: Iterable[object]) -> str:
    """Return a digest of numeric arrays and plain Python values."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype.str}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(ascii(part).encode())
    return f"sha256-{digest.hexdigest()[:16]}"


# These caches take no lock, because a forked child could inherit it in the locked state.


class SpecCache[Spec, Value]:
    """Caches `load(spec)` for the lifetime of the specs that requested it. Equal specs share one value.

    A running job therefore never loads its data twice, whatever their size. With `keep_latest` the
    last value outlives its specs, since a command inspects the data before it builds its jobs.
    """

    def __init__(self, load: Callable[[Spec], Value], keep_latest: bool) -> None:
        self._load, self._keep_latest = load, keep_latest
        self._by_identity: dict[int, Value] = {}
        self._by_equality: weakref.WeakValueDictionary[Spec, Value] = weakref.WeakValueDictionary()
        self._latest: Value | None = None

    def add(self, spec: Spec, value: Value) -> None:
        """Use `value`, which another process has loaded, for as long as the caller keeps it alive."""
        self._by_equality.setdefault(copy(spec), value)

    def __call__(self, spec: Spec) -> Value:
        if id(spec) not in self._by_identity:
            value = self._by_equality.get(spec)
            if value is None:
                self._latest = None  # frees memory before the load
                value = self._by_equality.setdefault(copy(spec), self._load(spec))
            self._by_identity[id(spec)] = value
            self._latest = value if self._keep_latest else None
            weakref.finalize(spec, self._by_identity.pop, id(spec), None)
        return self._by_identity[id(spec)]


class LRUCache[Value]:
    """A least-recently-used cache of at most `max_bytes`, which always keeps the latest value."""

    def __init__(self, max_bytes: int, count_bytes: Callable[[Value], int]) -> None:
        self._max_bytes, self._count_bytes = max_bytes, count_bytes
        self._entries: dict[Hashable, Value] = {}  # the least recently used first

    def get(self, key: Hashable, create_value: Callable[[], Value]) -> Value:
        value = self._entries.pop(key, None)
        if value is None:
            value = create_value()
            self._evict_entries(self._count_bytes(value))
        self._entries[key] = value
        return value

    def _evict_entries(self, required_bytes: int) -> None:
        entries = self._entries.copy()  # other threads may be changing it
        total_bytes = required_bytes + sum(map(self._count_bytes, entries.values()))
        for key, value in entries.items():
            if total_bytes <= self._max_bytes:
                break
            self._entries.pop(key, None)
            total_bytes -= self._count_bytes(value)
