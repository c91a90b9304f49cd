import pytest
import torch

from fracbp.bayes.posterior import Network
from tests.bayes.helpers import build_module


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "relu"])
@pytest.mark.parametrize("sizes", [(3, 2), (3, 4, 1), (1, 1, 1), (2, 4, 3, 2)])
def test_derivatives_match_autograd(sizes, activation, device):
    network, generator = Network(sizes, activation), torch.Generator().manual_seed(0)
    weights, x, delta = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in [(2, network.weight_count), (7, sizes[0]), (2, sizes[-1], 7)]
    )
    inputs, layers = torch.cat([x.T, torch.ones(1, 7)]).to(device), network.get_layers(weights.to(device))
    outputs, hidden = network.forward(layers, inputs)
    gradient = network.compute_gradient(layers, inputs, hidden, delta.to(device))
    jacobian = network.compute_jacobian(layers, inputs, hidden, delta.to(device)[:, :, None])

    for index in range(2):
        module = build_module(network, weights[index])
        expected = module(x).T
        by_row = [
            torch.autograd.grad(value, list(module.parameters()), retain_graph=True)
            for value in (expected * delta[index]).sum(0)
        ]
        columns = torch.stack([torch.cat([part.t().flatten() for part in row]) for row in by_row], 1)
        torch.testing.assert_close(outputs[index].cpu(), expected)
        torch.testing.assert_close(jacobian[index, :, 0].cpu(), columns)
        torch.testing.assert_close(gradient[index].cpu(), columns.sum(1))
