"""Does Muon beat tuned baselines on a character-level language model? The verdict is in perplexity."""

import math
from collections.abc import Sequence
from pydoc_data.topics import topics  # Python's own manual, so nothing is downloaded

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fracbp

CONTEXT, VOCABULARY = 8, 128


def load_windows(seed: int) -> tuple[TensorDataset, ...]:
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    parts = torch.tensor(list(text)).chunk(3)  # no window spans two of the three sets
    windows = [part.unfold(0, CONTEXT + 1, CONTEXT + 1) for part in parts]
    return tuple(TensorDataset(each[torch.randperm(len(each))[:4096]]) for each in windows)


def make_model(hidden: int = 64) -> nn.Module:
    layers = nn.Linear(16 * CONTEXT, hidden), nn.GELU(), nn.Linear(hidden, VOCABULARY)
    return nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Flatten(), *layers)


def compute_loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    [tokens] = batch
    return nn.functional.cross_entropy(model(tokens[:, :-1]), tokens[:, -1])


def compute_perplexity(model: nn.Module, batches: Sequence[list[torch.Tensor]]) -> float:
    return math.exp(compute_loss(model, [torch.cat([tokens for [tokens] in batches])]))


perplexity = fracbp.Metric("perplexity", compute_perplexity, margin=0.1)
defaults = {"train.epochs": 4, "train.batch_size": 128, "train.max_grad_norm": 1.0}
task = fracbp.Task("char_lm", make_model, load_windows, compute_loss, perplexity, defaults)

if __name__ == "__main__":
    settings = {"task": task, "repeats": 5, "search.budget": 8}
    print(fracbp.compare({"Muon": torch.optim.Muon}, settings, folder="outputs/char_lm").verdict)
