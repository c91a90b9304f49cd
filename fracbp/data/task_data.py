"""Loads and splits the data of a `Task`, and reads them in batches. Only indices are held in memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from fracbp.caching import cache_per_call
from fracbp.config.data import Split
from fracbp.config.task import TaskSpec
from fracbp.data.dataset import Dataset, LRUCache
from fracbp.data.splits import split_dataset
from fracbp.errors import attribute_to_user_code, require
from fracbp.object_graph import traverse
from fracbp.randomness import RandomStream
from fracbp.tasks.base import Task

type Batch = Any  # what the task's `collate` returns, or None for `data=None`

_DATA_CACHE_BYTES = 2**30  # of the data sets that a function of the seed has returned
_BATCH_CACHE_BYTES = 2**24  # of the batches that one `BatchSequence` keeps
DATA_SEED_MASK = 2**31  # with the seed itself, a teacher in the data function would equal the initial model
_READ_STREAM = 3  # distinct from the streams of splits, batch orders and augmentations


class _LoadedData(NamedTuple):
    datasets: tuple[Any, ...]
    byte_count: int


def has_data_function(task: Task) -> bool:
    """Return whether the data are a function of the seed. Statistics treat them as fresh in each seed."""
    return callable(task.data) and not _is_dataset(task.data)


def load_task_data(task: Task, seed: int) -> tuple[Any, ...]:
    """Return the task's one, two or three data sets for `seed`. For `data=None`, all three are None."""
    if task.data is None:
        return None, None, None
    if not has_data_function(task):
        return _list_datasets(task.name, task.data)

    def create_data() -> _LoadedData:
        with (
            attribute_to_user_code(f"the data function of the task {task.name}"),
            RandomStream(seed ^ DATA_SEED_MASK).activate(),
        ):
            datasets = _list_datasets(task.name, task.data(seed))
        return _LoadedData(datasets, _count_bytes([value for _, value, _ in traverse(datasets)]))

    return _get_data_cache().get((task, seed), create_data).datasets


@cache_per_call
def _get_data_cache() -> LRUCache[_LoadedData]:
    return LRUCache(_DATA_CACHE_BYTES, lambda loaded: loaded.byte_count)


def _count_bytes(values: list[Any]) -> int:
    arrays = [value for value in values if isinstance(value, np.ndarray | Tensor)]
    return 64 * len(values) + sum(math.prod(array.shape) * array.itemsize for array in arrays)


def _is_dataset(value: Any) -> bool:
    return hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def _list_datasets(name: str, data: Any) -> tuple[Any, ...]:
    """Distinguish a pair or a triple from a list of items. `random_split` returns its subsets in a list."""
    is_collection = isinstance(data, tuple) or (
        isinstance(data, list)
        and len(data) in (2, 3)
        and not any(isinstance(each, tuple | Mapping) for each in data)
    )
    datasets = tuple(data) if is_collection else (data,)
    subject = f"the data of the task {name}"
    require(
        len(datasets) in (1, 2, 3), f"{subject} has {len(datasets)} parts: give (train, validation, test)"
    )
    for dataset in datasets:
        kind = type(dataset).__name__
        require(not _is_array(dataset), f"{subject} is a bare {kind}: wrap your tensors in a TensorDataset")
        require(
            not isinstance(dataset, DataLoader),
            f"{subject} is a DataLoader: give its dataset and collate function, and set train.batch_size",
        )
        require(
            _is_dataset(dataset) and not isinstance(dataset, IterableDataset | str | dict),
            f"{subject} is of type {kind}: give a data set with __len__ and __getitem__",
        )
        with attribute_to_user_code(subject):
            require(len(dataset), f"{subject} has an empty data set: it needs items")
    require(
        len(set(map(id, datasets))) == len(datasets),
        f"{subject} holds one data set twice, so held-out items would not be held out: give distinct sets",
    )
    return datasets


class Rows(NamedTuple):
    """Some items of a data set."""

    dataset: Any
    indices: np.ndarray
    set_index: int = 0  # gives the random items of the training, validation and test sets different draws


def split_task_data(spec: TaskSpec, split: Split) -> dict[str, Rows]:
    """Return the `train`, `validation` and `test` items, without the sets that are empty."""
    datasets = load_task_data(spec.definition, split.seed)
    require(
        (len(datasets) == 3) == spec.has_validation_set,
        f"{spec.subject} has a validation set for some seeds only: return the same parts for each seed",
    )
    counts = [1 if dataset is None else len(dataset) for dataset in datasets]
    indices = list(map(np.arange, counts))
    if len(datasets) < 3:  # split as a data set with a built-in loss is split
        columns, test_count = np.empty((sum(counts), 0)), sum(counts[1:])
        indices = list(split_dataset(Dataset(columns, columns, [], [], test_rows=test_count), spec, split))
        indices[2] = indices[2] - counts[0] if test_count else indices[2]
        datasets = datasets[0], datasets[0], datasets[-1]
    parts = zip(("train", "validation", "test"), map(Rows, datasets, indices, range(3)), strict=True)
    return {name: rows for name, rows in parts if len(rows.indices)}


@cache_per_call
def count_task_rows(spec: TaskSpec, split: Split) -> dict[str, int]:
    return {name: len(rows.indices) for name, rows in split_task_data(spec, split).items()}


def map_batch(convert: Callable[[Any], Any], batch: Batch) -> Batch:
    """Apply `convert` to each tensor, and to each other object with a method `to`, like a PackedSequence."""
    if type(batch) in (list, tuple) and all(type(each) is Tensor for each in batch):  # the fast path
        return type(batch)(map(convert, batch))
    return tree_map(
        lambda leaf: convert(leaf) if hasattr(leaf, "to") else deepcopy(leaf),
        batch,
        is_leaf=lambda node: hasattr(node, "to"),
    )


def copy_batch(batch: Batch, channels_last: bool = False) -> Batch:
    """Return a copy that user code may modify. `channels_last` is the layout of its 4-D tensors."""

    def copy_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.is_nested:
            return deepcopy(leaf)
        layout = torch.channels_last if channels_last and leaf.ndim == 4 else torch.contiguous_format
        return leaf.detach().clone(memory_format=layout).requires_grad_(leaf.requires_grad)

    return map_batch(copy_leaf, batch)


class BatchReader:
    """Reads batches of `rows` onto `device`, with floating-point tensors cast to `dtype`."""

    def __init__(
        self, spec: TaskSpec, rows: Rows, seed: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.spec, self.seed, self.dtype, self.device = spec, seed, dtype, device
        self.dataset, self.indices, self.set_index = rows
        base, indices, _ = rows
        while type(base) is Subset:
            indices = np.asarray(base.indices)[indices]
            base = base.dataset
        self.tensors: Sequence[Tensor] | None = None  # if set, a batch is an indexing of each
        if type(base) is TensorDataset and spec.definition.collate is None:
            self.tensors, self.indices = base.tensors, indices

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, positions: np.ndarray | slice, batch_index: int = 0) -> Batch:
        """Return the batch of `rows.indices[positions]`. `batch_index` seeds random items."""
        if self.dataset is None:
            return None
        indices = self.indices[positions]
        if self.tensors is not None:
            index = torch.tensor(indices)
            return [self._convert_leaf(tensor[index]) for tensor in self.tensors]
        loader = DataLoader(
            self.dataset,
            batch_sampler=[indices.tolist()],
            collate_fn=self._collate,
            generator=torch.Generator(),
        )
        seed = int(
            np.random.SeedSequence([self.seed, _READ_STREAM, self.set_index, batch_index]).generate_state(1)[
                0
            ]
        )
        with attribute_to_user_code(f"the data set of {self.spec.subject}"), RandomStream(seed).activate():
            return map_batch(self._convert_leaf, next(iter(loader)))

    def _collate(self, items: list[Any]) -> Batch:
        collate, subject = self.spec.definition.collate, self.spec.subject
        if collate is None:
            description = f"{subject} needs a collate function for its items: default_collate"
            with attribute_to_user_code(description):
                return default_collate(items)
        with attribute_to_user_code(f"the collate function of {subject}"):
            return collate(items)

    def _convert_leaf(self, leaf: Any) -> Any:
        values = leaf.data if isinstance(leaf, torch.nn.utils.rnn.PackedSequence) else leaf
        is_floating = isinstance(values, Tensor) and values.is_floating_point()
        return leaf.to(self.device, self.dtype) if is_floating else leaf.to(self.device)


@cache_per_call
def describe_tensors(spec: TaskSpec, split: Split) -> tuple[tuple[torch.Size, torch.dtype], ...] | None:
    """Return the shape and dtype of each tensor of the training set, or None if it is read item by item."""
    reader = BatchReader(spec, split_task_data(spec, split)["train"], 0, torch.float32, torch.device("cpu"))
    if reader.tensors is None or any(each.layout != torch.strided for each in reader.tensors):
        return None
    return tuple((torch.Size([len(reader), *each.shape[1:]]), each.dtype) for each in reader.tensors)


class BatchSequence(Sequence[Batch]):
    """The batches of the reader's items at `positions`, in order. Each access returns a new copy."""

    def __init__(self, reader: BatchReader, batch_size: int, positions: np.ndarray | None = None) -> None:
        self._reader, self._batch_size = reader, batch_size
        self._positions = np.arange(len(reader)) if positions is None else positions
        self._cache: dict[int, Batch] = {}
        self._free_bytes = _BATCH_CACHE_BYTES

    def __len__(self) -> int:
        return math.ceil(len(self._positions) / self._batch_size)

    def __getitem__(self, index: int | slice) -> Any:
        batch_index = range(len(self))[index]
        if isinstance(batch_index, range):
            return [self[each] for each in batch_index]
        if batch_index in self._cache:
            return copy_batch(self._cache[batch_index])
        batch = self._reader.read(self._get_positions(batch_index), batch_index)
        if self._free_bytes > 0 and self._reader.tensors is None:
            self._free_bytes -= _count_bytes([value for _, value, _ in traverse(tree_leaves(batch))])
            self._cache[batch_index] = copy_batch(batch)
        return batch

    def __iter__(self) -> Iterator[Batch]:
        tensors = self._reader.tensors
        if (
            tensors is None
            or _count_bytes([each[0] for each in tensors]) * len(self._positions) > _BATCH_CACHE_BYTES
        ):
            return map(self.__getitem__, range(len(self)))
        # One indexing serves all batches. Each is copied, so that it is a leaf with its own storage.
        columns = (tensor.split(self._batch_size) for tensor in self._reader.read(self._positions))
        return ([tensor.clone() for tensor in batch] for batch in zip(*columns, strict=True))

    def list_row_counts(self) -> list[int]:
        return [len(self._get_positions(batch_index)) for batch_index in range(len(self))]

    def _get_positions(self, batch_index: int) -> np.ndarray:
        return self._positions[batch_index * self._batch_size : (batch_index + 1) * self._batch_size]
