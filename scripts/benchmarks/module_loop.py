"""The plain loop that `modules` times fracbp against, and four tasks that are not in `suite=small`.

python -m scripts.benchmarks.module_loop NAME NETWORKS loop|fracbp
"""

import multiprocessing
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fracbp

LR = 0.003
SETTINGS = {"train.schedule": "constant", "train.warmup": 0}


class TokenClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.gru, self.head = (
            nn.Embedding(20, 12),
            nn.GRU(12, 24, batch_first=True),
            nn.Linear(24, 4),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.gru(self.embedding(tokens))[0][:, -1])


def create_dropout_mlp() -> nn.Module:
    blocks = [(nn.Linear(size, 48), nn.LayerNorm(48), nn.SiLU(), nn.Dropout(0.1)) for size in (20, 48)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Linear(48, 4))


class AttentionClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(20, 16), nn.Parameter(torch.randn(6, 16))
        self.encoder, self.head = nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True), nn.Linear(16, 4)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(tokens) + self.positions).mean(1))


def create_cnn() -> nn.Module:
    first = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
    return nn.Sequential(*first, nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4))


def create_data(shape: tuple[int, ...], are_tokens: bool, seed: int) -> tuple[TensorDataset, ...]:
    inputs = torch.randint(20, (5120, *shape)) if are_tokens else torch.randn(5120, *shape)
    labels = inputs.flatten(1)[:, -4:].argmax(1)
    return tuple(map(TensorDataset, inputs.split([4096, 512, 512]), labels.split([4096, 512, 512])))


def compute_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def compute_test_loss(model: nn.Module, batches: Sequence[Sequence[Tensor]]) -> Tensor:
    return compute_loss(model, [torch.cat(parts) for parts in zip(*batches, strict=True)])


OTHER_TASKS = {
    "dropout_mlp": (create_dropout_mlp, partial(create_data, (20,), False)),
    "batch_norm_cnn": (create_cnn, partial(create_data, (1, 8, 8), False)),
    "attention": (AttentionClassifier, partial(create_data, (6,), True)),
    "gru": (TokenClassifier, partial(create_data, (10,), True)),
}


def create_task(name: str) -> fracbp.Task:
    if name not in OTHER_TASKS:
        return import_module(f"fracbp.tasks.{name}").create_task()
    metric, settings = fracbp.Metric("loss", compute_test_loss), {"train.epochs": 8, "train.batch_size": 32}
    return fracbp.Task(name, *OTHER_TASKS[name], compute_loss, metric, settings)


def train_network(name: str, optimizer_name: str, seed: int) -> float:
    """Train one network on one core, score it on both held-out sets, and return the validation score."""
    torch.set_num_threads(1)
    task = create_task(name)
    torch.manual_seed(seed)
    training_set, *held_out = task.data(seed)
    torch.manual_seed(seed)
    model = task.model()
    options = {"fused": True} if optimizer_name == "AdamW" else {}
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), lr=LR, **options)
    for _ in range(task.settings["train.epochs"]):
        for indices in torch.randperm(len(training_set)).split(task.settings["train.batch_size"]):
            optimizer.zero_grad()
            task.loss(model, [tensor[indices] for tensor in training_set.tensors]).backward()
            optimizer.step()
    with torch.no_grad():
        scores = [float(task.metrics[0].compute(model.eval(), [list(each.tensors)])) for each in held_out]
    return scores[0]


def main(name: str, network_count: str, side: str) -> None:
    if side == "fracbp":
        settings = {
            "task": create_task(name),
            "optimizer": "adamw",
            "optimizer.lr": LR,
            "repeats": int(network_count),
        }
        print(fracbp.run(settings | SETTINGS | {"device": "cpu"}).trials.validation_error.mean())
        return
    # Forked processes share this one's import of torch, which is the loop's fastest start.
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        print(pool.map(partial(train_network, name, "AdamW"), range(int(network_count)), 1))


if __name__ == "__main__":
    main(*sys.argv[1:])
