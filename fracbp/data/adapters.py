"""Converts a user's arrays, DataFrames and torch data sets into data specifications."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data import Dataset as TorchDataset

from fracbp.config.data import DataSpec, InMemorySpec, TableSpec
from fracbp.config.revisions import DATA_AS_GIVEN, LATEST_REVISION
from fracbp.config.user_code import UserCode
from fracbp.data.arrays import (
    TEST_SOURCE,
    TRAINING_SOURCE,
    ItemFormat,
    create_array_spec,
    create_names,
    create_skeleton,
    create_target_frame,
    iterate_items,
    read_item,
)
from fracbp.data.dataset import Dataset, Pixels
from fracbp.data.loading import LoadedDataSpec, load_dataset
from fracbp.data.random_items import (
    Items,
    RandomItems,
    StateScan,
    copy_dataset,
    detect_random_items,
    flatten_labels,
    hash_generator_states,
    observe_state,
)
from fracbp.data.tabular.cells import pluralize
from fracbp.errors import UserError, attribute_to_user_code, require
from fracbp.object_graph import preserve_generators
from fracbp.randomness import RandomStream

SPLIT_SETTINGS = ("test", "validation")
SETTINGS = (*SPLIT_SETTINGS, "task", "drop", "categorical", "keep", "group", "time")
MAX_VALUES = 1_000_000_000
MAX_TOKEN = 2**24  # token ids pass through float32, which is exact for integers up to this value


def create_torch_spec(
    datasets: Sequence[Any], settings: InMemorySpec, revision: int, origin: object = None
) -> LoadedDataSpec:
    """Read torch Datasets into memory, unscaled. Copies are read, so the caller's objects do not change.

    Args:
        datasets: The training set, followed by the test set if there is one.
        revision: The job's `train.revision`.
        origin: The `UserCode` of the function that returned `datasets`, if any.
    """
    settings.reject_column_settings()
    sets = dict(zip((TRAINING_SOURCE, TEST_SOURCE), copy_dataset(list(datasets)), strict=False))
    sizes = {source: _count_items(part, source) for source, part in sets.items()}
    training_set, item_count = sets[TRAINING_SOURCE], sizes[TRAINING_SOURCE]
    scan = StateScan(training_set)
    initial_state, entropy = observe_state(scan), hash_generator_states(scan.generators)
    with preserve_generators(StateScan(sets).generators if len(sets) > 1 else scan.generators):
        values, labels, item_format = _read_sets(sets, sizes)
        skeleton = _create_label_skeleton(labels, settings.task, revision)
        first_read = Items(values, labels[TRAINING_SOURCE])
        is_random = revision >= DATA_AS_GIVEN and detect_random_items(
            training_set, first_read, item_format, initial_state
        )
    epoch_source = None
    if is_random:
        class_indices = None
        if skeleton.classes is not None:
            all_labels = [label for set_labels in labels.values() for label in flatten_labels(set_labels)]
            class_indices = dict(zip(all_labels, skeleton.targets.tolist(), strict=True))
        epoch_source = RandomItems(
            origin, training_set, item_count, item_format, class_indices, skeleton.outputs, entropy
        )
        epoch_source.verify_reproducibility(datasets[0])

    shape, _, are_images = item_format
    are_tokens = not are_images and _are_token_ids(values)
    kind = "pixels from 0 to 1" if are_images else "token ids" if are_tokens else "values"
    note = f"Data set: {pluralize(len(values), 'item')} of {' × '.join(map(str, shape))} {kind}, not scaled"
    if is_random:
        note += ". The items are random: each epoch reads them again, and evaluation uses the first read"
    dataset = replace(
        skeleton,
        inputs=Pixels(values) if are_images else values,
        input_names=create_names("x", values.shape[1]),
        input_shape=shape,
        integer_inputs=are_tokens,
        classes=_get_class_names(datasets[0], skeleton.classes),
        standardise=False,
        scale_targets=skeleton.classes is not None or revision < DATA_AS_GIVEN,
        epoch_source=epoch_source,
        notes=[note, *skeleton.notes],
    )
    if settings.name == InMemorySpec.name:
        settings = replace(settings, name=type(datasets[0]).__name__)
    return LoadedDataSpec(**vars(settings), dataset=dataset)


def _count_items(dataset: Any, source: str) -> int:
    require(
        not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__"),
        f"{source} can only be iterated over: give it __len__ and __getitem__, or use a TensorDataset",
    )
    with attribute_to_user_code(source):
        size = len(dataset)
    require(size, f"{source} is empty: it needs items")
    return size


def _read_sets(
    sets: dict[str, Any], sizes: dict[str, int]
) -> tuple[np.ndarray, dict[str, list[Any]], ItemFormat]:
    """Return all the inputs as the rows of one array, each set's labels, and the inputs' format."""
    first, _, item_format = read_item(sets[TRAINING_SOURCE], 0, TRAINING_SOURCE)
    total = sum(sizes.values())
    require(
        total * first.size <= MAX_VALUES,
        f"the data set makes {total:,} × {first.size:,} values, over the limit of {MAX_VALUES:,}: "
        "take a torch.utils.data.Subset of it, make its items smaller, "
        "or use a fracbp.Task, which streams data of any size",
    )
    inputs = np.empty((total, first.size), first.dtype)
    labels: dict[str, list[Any]] = {source: [] for source in sets}
    row = 0
    for source, dataset in sets.items():
        for values, label in iterate_items(dataset, range(sizes[source]), item_format, source):
            inputs[row] = values
            labels[source].append(label)
            row += 1
    return inputs, labels, item_format


def _are_token_ids(values: np.ndarray) -> bool:
    """Return whether `values` has an integer dtype wider than a byte. Bytes are image pixels."""
    if values.dtype.kind not in "iu" or values.dtype.itemsize == 1:
        return False
    require(
        values.min() >= -MAX_TOKEN and values.max() <= MAX_TOKEN,
        f"the data set's inputs are integers, and so token ids, but exceed {MAX_TOKEN:,}: "
        "number the tokens from 0, or give floats",
    )
    return True


def _create_label_skeleton(labels: dict[str, list[Any]], task: str, revision: int) -> Dataset:
    frames = {
        source: create_target_frame(set_labels, f"the array of {source}'s labels")
        for source, set_labels in labels.items()
    }
    training = frames[TRAINING_SOURCE]
    require(
        len({frame.shape[1] for frame in frames.values()}) == 1,
        "the labels of the test set and of the data set differ in shape: give them the same shape",
    )
    # As in torch, integer labels are class indices, whatever the number of classes.
    is_class = training.shape[1] == 1 and training.dtypes.iloc[0].kind in "iu"
    if task == "auto" and is_class:
        return create_skeleton(frames, "classification", revision, "the labels are of an integer type")
    return create_skeleton(frames, task, revision)


def _get_class_names(dataset: Any, classes: Sequence[str] | None) -> Sequence[str] | None:
    """Return `dataset.classes`, as torchvision defines it, if it names the indices in `classes`."""
    names = getattr(dataset, "classes", None)
    if classes is None or not isinstance(names, list) or list(classes) != create_names("", len(names)):
        return classes
    names = list(map(str, names))
    return names if len(set(names)) == len(names) else classes


def create_data_spec(obj: Any, revision: int = LATEST_REVISION, /, **settings: Any) -> DataSpec:
    """Create a spec from `(X, y)`, a torch Dataset, or a (train, test) pair of Datasets.

    `settings` are the `dataset.*` settings. Each call reads all the data, unless `obj` is already a spec:
    then only `test` and `validation` are replaced, and both specs share the data.
    """
    allowed = SPLIT_SETTINGS if isinstance(obj, DataSpec) else (*SETTINGS, "name")
    for key in settings:
        require(key in allowed, f"dataset.{key} is not a setting of these data: use {', '.join(allowed)}")
    if isinstance(obj, DataSpec):
        return replace(obj, **settings)
    with RandomStream(0).activate():  # makes random transforms and splits deterministic
        return _convert_to_spec(obj, parse_data_settings(settings), revision, "the data set is")


def create_custom_data_spec(target: str, revision: int = LATEST_REVISION, /, **options: Any) -> DataSpec:
    """Create the spec of `dataset=custom` by calling `target` with the `options` that are not in SETTINGS.

    The result is not cached, so a sweep should reuse the spec for jobs with the same `options`.
    """
    settings = {key: options.pop(key) for key in SETTINGS if key in options}
    arguments = ", ".join(f"{key}={options[key]!r}" for key in sorted(options))
    base_spec = parse_data_settings(settings | {"name": "custom", "source": f"{target}({arguments})"})
    function = UserCode.from_name(target, options)
    with RandomStream(0).activate():
        with attribute_to_user_code(target):
            obj = function.definition(**options)
        return _convert_to_spec(obj, base_spec, revision, f"{target} returns an object", function)


def is_table(spec: DataSpec) -> bool:
    """Return whether `spec` is tabular, so that the defaults of `fracbp.config.defaults` apply."""
    return isinstance(spec, TableSpec) or (isinstance(spec, InMemorySpec) and load_dataset(spec).standardise)


def parse_data_settings(settings: dict[str, Any]) -> InMemorySpec:
    for key in settings.keys() & {"drop", "categorical", "keep"}:
        names = settings[key]
        settings[key] = tuple(map(str, names if isinstance(names, list | tuple) else [names]))
    return InMemorySpec(**settings)


def _convert_to_spec(
    obj: Any, settings: InMemorySpec, revision: int, subject: str, origin: UserCode | None = None
) -> InMemorySpec:
    if isinstance(obj, Dataset):
        settings.reject_column_settings()
        require(settings.task == "auto", "this data set defines its task: leave dataset.task unset")
        return LoadedDataSpec(**vars(settings), dataset=obj)
    if isinstance(obj, TorchDataset):
        return create_torch_spec([obj], settings, revision, origin)
    is_pair = isinstance(obj, tuple | list) and len(obj) == 2
    parts = obj if is_pair else [obj]
    require(
        not any(isinstance(part, DataLoader) for part in parts),
        "fracbp makes its own batches: give the DataLoader's .dataset, and set train.batch_size",
    )
    torch_dataset_count = sum(isinstance(part, TorchDataset) for part in parts)
    if torch_dataset_count == 2:
        return create_torch_spec(parts, settings, revision, origin)
    if is_pair and not torch_dataset_count:
        X, y = parts
        return create_array_spec(X, y, settings, revision)
    raise UserError(
        f"{subject} of type {type(obj).__name__}: "
        "give (X, y), a torch.utils.data.Dataset, or a (train, test) pair of Datasets"
    )
