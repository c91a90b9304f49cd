"""Isolation of object graphs, without a model or a training."""

import pytest
import torch
from torch import nn

from fracbp.object_graph import copy_shared_objects


@pytest.mark.parametrize("count", [1, 4, 64])
def test_many_shared_containers_and_storages_are_copied_with_their_values(count):
    """Each copy frees temporary objects, and the next one allocates objects with the same ids."""
    options = [{"scale": [index]} for index in range(count)]
    tables = [torch.full((2,), float(index)) for index in range(count)]

    def create_root():
        return [[[option], nn.Parameter(table)] for option, table in zip(options, tables, strict=True)]

    root, shared_ids = copy_shared_objects(create_root(), create_root())

    assert not shared_ids
    for ((copied_option,), parameter), option, table in zip(root, options, tables, strict=True):
        assert copied_option == option
        assert copied_option["scale"] is not option["scale"]
        assert torch.equal(parameter, table)
        assert parameter.data_ptr() != table.data_ptr()
