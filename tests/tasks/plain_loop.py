"""The oracle for tasks: a PyTorch loop that uses none of fracbp's training code."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from fracbp.rules import Rule


@dataclass(frozen=True)
class Lars(Rule):
    """A rule that reads each tensor's norms."""

    def init(self, weights):
        return {"velocity": torch.zeros_like(weights)}

    def update(self, gradient, weights, state, step):
        velocity = 0.9 * state["velocity"] + gradient * (weights.norm() + 0.1) / (gradient.norm() + 0.1)
        return velocity, {"velocity": velocity}


class PlainLars(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is not None:
                    velocity = self.state[weights].setdefault("velocity", torch.zeros_like(weights))
                    velocity.mul_(0.9).add_(
                        weights.grad * (weights.norm() + 0.1) / (weights.grad.norm() + 0.1)
                    )
                    weights -= group["lr"] * velocity


class PlainNoncausal(torch.optim.Optimizer):
    """The non-causal Caputo update of order 1/2, from its formula."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        values = torch.cat([weights.flatten() for group in self.param_groups for weights in group["params"]])
        low, high = values.min(), values.max()
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is not None:
                    distances = (weights - low).sqrt() + (high - weights).sqrt()
                    multiplier = (
                        distances / math.gamma(1.5) / (2 * math.sin(math.pi / 4)) if low < high else 1
                    )
                    weights -= group["lr"] * weights.grad * multiplier


# For each kind of optimizer: fracbp's settings, and the oracle's class.
OPTIMIZERS = {
    "rule": ({"optimizer": "noncausal", "optimizer.alpha": 0.5}, PlainNoncausal),
    "per-tensor rule": ({"optimizer": Lars()}, PlainLars),
    "class": ({"optimizer": torch.optim.AdamW}, torch.optim.AdamW),
}


def create_batches(task, dataset, order, batch_size):
    if dataset is None:
        return [None]
    collate = task.collate or default_collate
    batches = [
        collate([dataset[int(index)] for index in order[start : start + batch_size]])
        for start in range(0, len(order), batch_size)
    ]
    return tree_map_only(
        torch.Tensor, lambda each: each.double() if each.is_floating_point() else each, batches
    )


def train_plain_loop(
    task, create_optimizer, seed, epochs, batch_size, max_grad_norm=None, create_graph=False
):
    """Train in float64 at a constant learning rate. Return the model and its scores by column name."""
    torch.manual_seed(seed + 2**31)
    data = task.data(seed) if callable(task.data) else task.data
    train_set, *held_out = data or (None, None, None)
    torch.manual_seed(seed)
    model = task.model().double()
    optimizer = create_optimizer(model)
    row_count = 1 if train_set is None else len(train_set)
    batch_size = batch_size or row_count
    for epoch in range(epochs):
        shuffled = np.random.default_rng([seed, 2, epoch]).permutation(row_count)
        for batch in create_batches(
            task, train_set, shuffled if batch_size < row_count else range(row_count), batch_size
        ):
            optimizer.zero_grad()
            task.loss(model, batch).backward(create_graph=create_graph)
            if max_grad_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
            optimizer.step()

    model.eval()
    scores = {}
    for part, dataset in zip(("validation", "test")[-len(held_out) :], held_out, strict=True):
        indices = range(1 if dataset is None else len(dataset))
        for metric in task.metrics:
            torch.manual_seed(seed)
            value = metric.compute(model, create_batches(task, dataset, indices, batch_size))
            scores[f"{part}_{metric.name}"] = float(torch.as_tensor(value, dtype=torch.float64).detach())
        if not task.metrics:
            torch.manual_seed(seed)
            losses = [
                task.loss(model, batch).item() for batch in create_batches(task, dataset, indices, batch_size)
            ]
            sizes = [len(indices[start : start + batch_size]) for start in indices[::batch_size]]
            scores[f"{part}_loss"] = np.average(losses, weights=sizes)
    return model, scores


PLAIN_SETTINGS = {
    "train.dtype": "float64",
    "train.schedule": "constant",
    "train.warmup": 0,
    "search": "none",
    "device": "cpu",
    "report": False,
}


def assert_matches(directory, study, model, scores):
    """Compare a run of one seed with the result of `train_plain_loop`."""
    [row] = study.trials.to_dict("records")
    assert scores
    for name, expected in scores.items():
        assert math.isclose(row[name], expected, rel_tol=1e-9, abs_tol=1e-12), name
    assert row["status"] == "ok"
    actual = torch.load(directory / "model.pt")["state_dict"]
    torch.testing.assert_close(actual, dict(model.state_dict()), rtol=1e-9, atol=1e-12)
