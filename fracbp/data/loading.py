"""Loads and caches the data set of a spec."""

__lazy_modules__ = ["fracbp.data.tabular.loading"]

from collections.abc import Callable
from dataclasses import dataclass, field

from fracbp.config.data import DataSpec, InMemorySpec
from fracbp.config.task import TaskSpec
from fracbp.data import builtin
from fracbp.data.dataset import Dataset, SpecCache
from fracbp.data.tabular.loading import AnyTable, fit_table_to_seed, load_table
from fracbp.errors import UserError

BUILT_IN: dict[str, Callable[[DataSpec], Dataset]] = {
    "boston": builtin.load_boston,
    "wine": builtin.load_wine,
    "mnist": builtin.load_mnist,
    "fashion_mnist": builtin.load_fashion_mnist,
    "cifar10": builtin.load_cifar10,
    "cifar100": builtin.load_cifar100,
    "surface": builtin.load_surface,
}


@dataclass(frozen=True, kw_only=True)
class LoadedDataSpec(InMemorySpec):
    """A spec that holds its loaded `dataset`."""

    dataset: Dataset = field(repr=False, compare=False)
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "digest", self.dataset.get_digest())


def load_dataset(spec: DataSpec) -> Dataset:
    """Return the data set of `spec`, cached after the first call. A table's inputs are encoded lazily."""
    if isinstance(spec, LoadedDataSpec):
        return spec.dataset
    return _load_from_memory(spec) if _is_in_memory(spec) else _load_from_files(spec)


def register_dataset(spec: DataSpec, dataset: Dataset) -> None:
    """Let `load_dataset` return `dataset`, which another process has loaded."""
    (_load_from_memory if _is_in_memory(spec) else _load_from_files).add(spec, dataset)


def has_random_items(spec: DataSpec) -> bool:
    return isinstance(spec, LoadedDataSpec) and spec.dataset.epoch_source is not None


def fit_spec_to_seed(spec: DataSpec, seed: int) -> DataSpec:
    """Return `spec` for one seed: a table's categories are fitted on that seed's training set."""
    if isinstance(spec, LoadedDataSpec | TaskSpec) or _is_built_in(spec):
        return spec
    return fit_table_to_seed(spec, seed) if isinstance(spec, AnyTable) else spec


def _is_in_memory(spec: DataSpec) -> bool:
    return isinstance(getattr(spec, "table", spec), InMemorySpec)  # a FittedTable wraps its `table`


def _is_built_in(spec: DataSpec) -> bool:
    return spec.name in BUILT_IN and not _is_in_memory(spec) and not isinstance(spec, TaskSpec)


def _load_uncached(spec: DataSpec) -> Dataset:
    if _is_built_in(spec):
        return BUILT_IN[spec.name](spec)
    if isinstance(spec, AnyTable):
        return load_table(spec)
    raise UserError(f"dataset.name={spec.name} has no loader: use dataset=")


_load_from_files = SpecCache(_load_uncached, keep_latest=True)
_load_from_memory = SpecCache(_load_uncached, keep_latest=False)
