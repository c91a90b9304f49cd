"""The data set sizes and the training length that the tasks of `suite=small` share."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

type Batch = Sequence[Tensor]

SPLIT_SIZES = (4096, 1024, 1024)  # training, validation and test rows
ROW_COUNT = sum(SPLIT_SIZES)
SETTINGS = {"train.epochs": 4, "train.batch_size": 32}  # 512 steps

# Seeds the constants that define a task. It is large so that it differs from every trial's seed.
DEFINITION_SEED = 2_718_281_828


def split_rows(*tensors: Tensor) -> tuple[TensorDataset, ...]:
    """Split tensors of `ROW_COUNT` rows, in order, into the training, validation and test sets."""
    return tuple(map(TensorDataset, *(tensor.split(list(SPLIT_SIZES)) for tensor in tensors)))


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Return one batch of all rows, so that a metric needs one forward pass."""
    return [torch.cat(tensors) for tensors in zip(*batches, strict=True)]
