"""A CNN with batch normalisation on MNIST, in a plain loop: python examples/mnist_cnn.py [DATA_DIR]"""

import sys
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torchvision.datasets import MNIST

from fracbp.optim import CaputoAdam, CaputoSGD

Digits = tuple[Tensor, Tensor]
OptimizerFactory = Callable[[Iterable[Tensor]], torch.optim.Optimizer]

OPTIMIZERS: dict[str, OptimizerFactory] = {
    "CaputoSGD": lambda params: CaputoSGD(params, lr=0.05, alpha=2 / 9, momentum=0.9),
    "CaputoAdam": lambda params: CaputoAdam(params, lr=0.01, alpha=2 / 9),
}


def load_mnist(directory: str, train: bool) -> Digits:
    data = MNIST(directory, train, download=True)
    return data.data[:, None] / 255, data.targets


def create_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 5 * 5, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)),
    )


def train_model(create_optimizer: OptimizerFactory, images: Tensor, labels: Tensor) -> nn.Module:
    """Train for one epoch, with a learning rate that decays linearly to zero."""
    model = create_model().to(images.device)
    optimizer = create_optimizer(model.parameters())
    batches = torch.randperm(len(images)).split(100)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for indices in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[indices]), labels[indices]).backward()
        optimizer.step()
        scheduler.step()
    return model.eval()


@torch.no_grad()
def compute_accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return (model(images).argmax(1) == labels).float().mean().item()


if __name__ == "__main__":
    directory = sys.argv[1] if len(sys.argv) > 1 else "outputs/data"
    train, test = load_mnist(directory, train=True), load_mnist(directory, train=False)
    for name, create_optimizer in OPTIMIZERS.items():
        torch.manual_seed(0)
        print(f"{name}: test accuracy {compute_accuracy(train_model(create_optimizer, *train), *test):.2%}")
