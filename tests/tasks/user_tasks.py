"""Tasks as a user would write them."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import TensorDataset

from fracbp import Metric, Task


def create_splits(create_set):
    return lambda seed: (create_set(44), create_set(20), create_set(19))


def create_tokens(count):
    tokens = (torch.arange(7) + torch.randint(5, (count, 1))) % 5
    mask = torch.arange(6) < torch.randint(2, 7, (count, 1))
    return [{"tokens": each, "mask": visible} for each, visible in zip(tokens, mask, strict=True)]


def create_language_model():
    return nn.Sequential(nn.Embedding(5, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 5))


def compute_token_losses(model, batch):
    logits = model(batch["tokens"][:, :-1])
    return F.cross_entropy(logits.mT, batch["tokens"][:, 1:], reduction="none")[batch["mask"]]


def compute_perplexity(model, batches):
    return math.exp(torch.cat([compute_token_losses(model, batch) for batch in batches]).mean().item())


MASKED_TOKENS = Task(
    "masked_tokens",
    create_language_model,
    create_splits(create_tokens),
    lambda model, batch: compute_token_losses(model, batch).mean(),
    Metric("perplexity", compute_perplexity, margin=0.05),
)


def create_labels(count):
    inputs = torch.randn(count, 4)
    return TensorDataset(inputs, (inputs[:, :3] + inputs[:, 1:] > 0).float())


def create_classifier(hidden=8):
    return nn.Sequential(nn.Linear(4, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, 3))


def compute_label_loss(model, batch):
    inputs, labels = batch
    return F.binary_cross_entropy_with_logits(model(inputs), labels)


def compute_accuracy(model, batches):
    return torch.cat([(model(inputs) > 0) == labels for inputs, labels in batches]).double().mean()


def compute_brier_score(model, batches):
    return torch.cat([model(inputs).sigmoid() - labels for inputs, labels in batches]).square().mean().item()


MULTI_LABEL = Task(
    "multi_label",
    create_classifier,
    create_splits(create_labels),
    compute_label_loss,
    [Metric("accuracy", compute_accuracy, maximize=True), Metric("brier", compute_brier_score)],
)


class VariationalAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(5, 4), nn.Linear(2, 5)


def compute_negative_elbo(model, batch):
    [inputs] = batch
    mean, log_scale = model.encoder(inputs).chunk(2, 1)
    posterior = torch.distributions.Normal(mean, log_scale.exp())
    divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0.0, 1.0))
    return (model.decoder(posterior.rsample()) - inputs).square().sum(1).mean() + divergence.sum(1).mean()


VAE = Task(
    "vae",
    VariationalAutoencoder,
    create_splits(lambda count: TensorDataset(torch.randn(count, 1) + torch.arange(5) / 4)),
    compute_negative_elbo,
)


def compute_residual(model, batch):
    """Solve u' = -u with u(0) = 1."""
    times = batch[0].requires_grad_()
    values = model(times)
    [slopes] = torch.autograd.grad(values.sum(), times, create_graph=True)
    return (slopes + values).square().mean() + (model(times.new_zeros(1, 1)) - 1).square().sum()


def compute_relative_error(model, batches):
    times = torch.cat([batch[0] for batch in batches])
    return (model(times) - (-times).exp()).norm() / (-times).exp().norm()


PINN = Task(
    "decay",
    lambda hidden=6: nn.Sequential(nn.Linear(1, hidden), nn.Tanh(), nn.Linear(hidden, 1)),
    create_splits(lambda count: TensorDataset(torch.rand(count, 1))),
    compute_residual,
    [
        Metric("relative_l2", compute_relative_error),
        Metric("residual", lambda model, batches: compute_residual(model, batches[0])),  # takes gradients
    ],
)


class SequenceRegressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrence, self.output = nn.GRU(1, 4), nn.Linear(4, 1)

    def forward(self, sequences):
        return self.output(self.recurrence(pack_sequence(sequences, enforce_sorted=False))[1][0])[:, 0]


def create_sequences(count):
    sequences = [torch.rand(int(torch.randint(1, 6, ())), 1) for _ in range(count)]
    return [(sequence, sequence.sum()) for sequence in sequences]


RAGGED = Task(
    "ragged",
    SequenceRegressor,
    create_splits(create_sequences),
    lambda model, batch: F.mse_loss(model(batch[0]), batch[1]),
    collate=lambda items: ([sequence for sequence, _ in items], torch.stack([total for _, total in items])),
)


class Point(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.tensor([2.0, -1.0]) + torch.rand(2))


BOWL = Task("bowl", Point, None, lambda model, _: (model.position.square() * torch.tensor([1, 4])).sum())

USER_TASKS = [MASKED_TOKENS, MULTI_LABEL, VAE, PINN, RAGGED, BOWL]
