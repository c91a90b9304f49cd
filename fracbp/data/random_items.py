"""A torch data set whose items change between reads: detection, and reproducible epochs."""

import hashlib
import math
import pickle
import random
import weakref
import zlib
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fracbp.caching import cache_per_call
from fracbp.data.arrays import TRAINING_SOURCE, ItemFormat, iterate_items
from fracbp.data.dataset import EpochSource, LazyInputs, LRUCache, Pixels, ReadEpoch, hash_values
from fracbp.errors import UserError, require
from fracbp.object_graph import (
    find_code_generators,
    get_generator_state,
    is_generator,
    preserve_generators,
    seed_generator,
)
from fracbp.randomness import RandomStream

MAX_CACHE_BYTES = 2**30
_MIN_ENTRY_BYTES = 2**12  # bounds the number of tiny entries too
_SAMPLE_SIZE = 1024
_RANDOM_STREAM = 8  # distinct from the streams of splits, batches, samplers and crops
_PLAIN_TYPES = {type(None), bool, int, float, str, bytes, tuple, list, dict, set, pickle.PickleBuffer}


class StateScan(pickle.Pickler):
    """Visits everything that pickling `root` would, without keeping the bytes.

    On a Dataset with many items, the pickler is about nine times as fast as `object_graph.traverse`.

    Attributes:
        digest: A hash of the state, without that of the generators. Comparable within one process.
        generators: The random generators that `root` holds, or that its code refers to.
        shared: By id, the objects that a copy must share, such as open files and memory maps.
    """

    def __init__(self, root: object) -> None:
        state_hash = hashlib.sha256()
        super().__init__(SimpleNamespace(write=state_hash.update), protocol=5)
        self.shared: dict[int, Any] = {}
        self.generators: list[Any] = []
        self._visited: dict[int, Any] = {}  # holds the objects, so that no id is reused
        self._storages: dict[int, tuple[Tensor, int]] = {}  # with its checksum, by address
        self.dump(root)
        self.clear_memo()
        self.digest = state_hash.digest()

    def persistent_id(self, value: Any) -> Any:
        """Return what stands for `value` in the digest, or None to visit its contents."""
        if type(value) in _PLAIN_TYPES:
            return None
        if isinstance(value, type | FunctionType | BuiltinFunctionType) or is_generator(value):
            self.generators += find_code_generators(value, self._visited)
            return 0
        if isinstance(value, Tensor) and value.is_leaf and value.layout == torch.strided:
            return self._compute_checksum(value)
        if _is_resource(value):
            self.shared[id(value)] = value
            return 0
        if hasattr(type(value), "__del__"):  # the finalizer of a copy would close the original's files
            self.shared[id(value)] = value
        return None

    def _compute_checksum(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._storages:
            contents = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            self._storages[storage.data_ptr()] = contents, zlib.crc32(contents.cpu().numpy().data)
        return self._storages[storage.data_ptr()][1]


def _is_resource(value: Any) -> bool:
    if isinstance(value, ModuleType | Tensor | np.memmap):
        return True
    if isinstance(value, np.ndarray):
        return not value.flags.writeable
    try:
        return isinstance(value.__reduce_ex__(5), str)  # the name of a global, such as a cached function
    except Exception:  # each library has its own exception for an object that cannot be pickled
        return True


def copy_dataset[Root](root: Root) -> Root:
    """Return a deep copy that shares resources with `root`, or `root` itself if it cannot be copied."""
    shared = StateScan(root).shared
    try:
        return deepcopy(root, shared)
    except Exception:  # such as the RecursionError of a wrapper whose `__getattr__` delegates
        return root


def hash_generator_states(generators: Sequence[Any]) -> int:
    states = [get_generator_state(generator) for generator in generators]
    with np.printoptions(threshold=2**31, legacy=False):
        text = repr([state.tolist() if isinstance(state, Tensor) else state for state in states])
    return int.from_bytes(hashlib.sha256(text.encode()).digest())


class Items(NamedTuple):
    inputs: np.ndarray  # [items, values]
    labels: list[Any]


def observe_state(scan: StateScan) -> tuple[bytes, int, Any]:
    """Return all the state that a read is known to be able to depend on."""
    generators = [*scan.generators, torch.default_generator, np.random.mtrand._rand]
    return scan.digest, hash_generator_states(generators), random.getstate()


def detect_random_items(dataset: Any, first_read: Items, item_format: ItemFormat, initial_state: Any) -> bool:
    """Return whether a later read of `dataset` can differ from `first_read`.

    The items are fixed if a whole read reproduces them and leaves the state as it was, since every later
    read then does the same. A transform that rarely applies still advances a generator, and so is detected.

    Args:
        initial_state: The result of `observe_state` before the first read.
    """
    item_count = len(first_read.labels)
    state = observe_state(StateScan(dataset))
    if state == initial_state:  # only state that cannot be observed, such as the clock, could matter
        return not _matches_read(dataset, _sample_indices(item_count), first_read, item_format)
    for _ in range(2):  # a cache, or a generator that is reseeded for each index, reaches a fixed point
        if not _matches_read(dataset, range(item_count), first_read, item_format):
            return True
        previous_state, state = state, observe_state(StateScan(dataset))
        if state == previous_state:
            return False
    return True


def _matches_read(dataset: Any, indices: Sequence[int], expected: Items, item_format: ItemFormat) -> bool:
    return all(
        np.array_equal(values, expected.inputs[index]) and label == expected.labels[index]
        for index, (values, label) in zip(indices, iterate_items(dataset, indices, item_format), strict=True)
    )


def _sample_indices(item_count: int) -> Sequence[int]:
    return sorted(np.random.default_rng(0).permutation(item_count)[:_SAMPLE_SIZE].tolist())


@cache_per_call
def _get_epoch_cache() -> LRUCache[tuple[np.ndarray, np.ndarray]]:
    return LRUCache(MAX_CACHE_BYTES, lambda arrays: max(_MIN_ENTRY_BYTES, sum(a.nbytes for a in arrays)))


@dataclass(eq=False)
class RandomItems(EpochSource):
    """An epoch is one read of all the items in index order, with every generator seeded by (seed, epoch)."""

    origin: object  # unpickled first: the `UserCode` of `dataset._target_` makes its module importable
    dataset: Any  # a private copy
    item_count: int
    item_format: ItemFormat
    class_indices: dict[Any, int] | None  # by label; None for regression
    target_count: int
    entropy: int  # from the initial states of the Dataset's own generators
    is_stateful: bool = False  # whether a read changes more than the generators, as a counter does
    digest: str = ""

    def verify_reproducibility(self, original: Any) -> None:
        """Set `is_stateful` and `digest`, or raise UserError if equal seeds give different items."""
        indices = _sample_indices(self.item_count)

        def hash_sample() -> str:
            dataset = copy_dataset(self.dataset) if self.is_stateful else self.dataset
            return hash_values(self._read_items(dataset, StateScan(dataset).generators, 0, 0, indices))

        state_digest = StateScan(self.dataset).digest
        self.digest = hash_sample()
        if StateScan(self.dataset).digest != state_digest:
            self.dataset, self.is_stateful = copy_dataset(original), True
            self.digest = hash_sample()
        require(
            hash_sample() == self.digest,
            f"{TRAINING_SOURCE} returns other items under the same seeds, so no result could be reproduced: "
            "draw from the global generators of torch, NumPy or random, "
            "or keep the state in attributes that can be copied, such as a seeded generator or an int",
        )
        # The sample may miss a rare transform, so the loader's options count too. Text may spell a path.
        options = [each for each in getattr(self.origin, "options", ()) if isinstance(each[1], int | float)]
        if options:
            self.digest = hash_values([self.digest, options])

    def create_reader(self, seed: int) -> ReadEpoch:
        dataset: Any = None
        generators: list[Any] = []
        stream, next_epoch = RandomStream(seed), 0

        def read_uncached(epoch: int) -> tuple[np.ndarray, np.ndarray]:
            nonlocal dataset, generators, next_epoch
            if dataset is None or (self.is_stateful and epoch < next_epoch):
                dataset = copy_dataset(self.dataset) if self.is_stateful else self.dataset
                generators, next_epoch = StateScan(dataset).generators, 0
            # The state of a stateful Dataset depends on all the earlier epochs, so those are replayed.
            for each in range(next_epoch if self.is_stateful else epoch, epoch + 1):
                items = self._read_items(dataset, generators, seed, each, range(self.item_count))
            next_epoch = epoch + 1
            return items.inputs, self._encode_labels(items.labels)

        def read_epoch(epoch: int) -> tuple[np.ndarray | LazyInputs, np.ndarray]:
            with stream.activate(torch_only=True):  # blocks other threads, which then find the epoch cached
                key = weakref.ref(self), seed, epoch
                inputs, targets = _get_epoch_cache().get(key, lambda: read_uncached(epoch))
            return Pixels(inputs) if self.item_format.is_image else inputs, targets

        return read_epoch

    def _read_items(
        self, dataset: Any, generators: Sequence[Any], seed: int, epoch: int, indices: Sequence[int]
    ) -> Items:
        sequence = np.random.SeedSequence([seed, _RANDOM_STREAM, epoch, self.entropy])
        global_seed, *private_seeds = sequence.generate_state(1 + len(generators)).tolist()
        items = Items(np.empty((len(indices), math.prod(self.item_format.shape)), self.item_format.dtype), [])
        with RandomStream(global_seed).activate(), preserve_generators(generators), torch.enable_grad():
            for generator, private_seed in zip(generators, private_seeds, strict=True):
                seed_generator(generator, private_seed)
            for row, (values, label) in enumerate(iterate_items(dataset, indices, self.item_format)):
                items.inputs[row] = values
                items.labels.append(label)
        return items

    def _encode_labels(self, labels: list[Any]) -> np.ndarray:
        try:
            if self.class_indices is not None:
                return np.array([self.class_indices[label] for label in flatten_labels(labels)], np.int64)
            targets = np.array(labels, np.float64).reshape(len(labels), self.target_count)
        except KeyError as error:
            raise UserError(
                f"{TRAINING_SOURCE} returned the label {error}, which did not occur in its first read: "
                "give each class items with a fixed label, or set dataset.task=regression"
            ) from None
        except (ValueError, TypeError):
            raise UserError(
                f"the labels of {TRAINING_SOURCE} change their shape or type between reads: keep both fixed"
            ) from None
        require(np.isfinite(targets).all(), f"{TRAINING_SOURCE} returned a NaN or infinite label: fill it in")
        return targets


def flatten_labels(labels: list[Any]) -> list[Any]:
    """Return class labels as scalars, also where each is a list of one."""
    return np.array(labels, object).reshape(len(labels)).tolist()
