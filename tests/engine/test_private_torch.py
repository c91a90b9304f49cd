"""The private functions of torch that fracbp calls. A release of torch that changes one fails here."""

import pytest
import torch

from fracbp.kernels.updaters.eager import _flatten_tensors, _unflatten_into
from fracbp.models.mlp import _multiply_with_onednn


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednns_product_is_the_matrix_product():
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randn(1, 5, 40, generator=generator), torch.randn(40, 3, generator=generator)
    torch.testing.assert_close(_multiply_with_onednn(left, right), left @ right)


def test_tensors_are_flattened_in_order_and_restored_to_their_shapes():
    tensors = [torch.tensor([[0.0, 1], [2, 3]]), torch.tensor([4.0])]
    joined = _flatten_tensors(tensors)
    assert joined.tolist() == [0, 1, 2, 3, 4]
    _unflatten_into(tensors, joined + 1)
    assert [tensor.tolist() for tensor in tensors] == [[[1, 2], [3, 4]], [5]]
