"""Modules that use randomness, hidden state or the host. Each takes rows of five features."""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class TwoLayers(nn.Module):
    def __init__(self, input_shape, outputs, hidden):
        super().__init__()
        self.first, self.last = nn.Linear(input_shape[0], hidden), nn.Linear(hidden, outputs)
        self.set_up(hidden)

    def set_up(self, hidden):
        pass

    def transform(self, features):
        return features

    def forward(self, inputs):
        return self.last(self.transform(self.first(inputs).tanh()))


class BatchNormalized(TwoLayers):
    def set_up(self, hidden):
        self.norm = nn.BatchNorm1d(hidden)

    def transform(self, features):
        return self.norm(features)


class FrozenNormalization(BatchNormalized):
    def set_up(self, hidden):
        self.norm = nn.BatchNorm1d(hidden).eval()


class HostNoise(TwoLayers):
    def set_up(self, hidden):
        self.first.bias.data += torch.tensor(np.random.normal(size=hidden), dtype=torch.float32)

    def transform(self, features):
        return features * np.random.normal(1, 0.1) + random.gauss(0, 0.1)


class CheckpointedDropout(TwoLayers):
    def transform(self, features):
        return checkpoint(lambda x: nn.functional.dropout(x, 0.3).sin(), features, use_reentrant=False)


class GradientNoise(TwoLayers):
    def set_up(self, hidden):
        self.last.weight.register_hook(lambda gradient: gradient + 0.1 * torch.randn_like(gradient))


class LateDropout(TwoLayers):
    def set_up(self, hidden):
        self.statistics = {"calls": 0}

    def transform(self, features):
        self.statistics["calls"] += 1
        return nn.functional.dropout(features, 0.5 if self.statistics["calls"] > 9 else 0.0)


class TensorCounter(TwoLayers):
    def set_up(self, hidden):
        self.count = torch.zeros(())

    def transform(self, features):
        self.count += 1
        return features * (self.count / 10).clamp_min(1)


class IteratorCounter(TwoLayers):
    def set_up(self, hidden):
        self.counter = itertools.count(1)

    def transform(self, features):
        return features * max(1, next(self.counter) / 10) if self.training else features


@dataclass(slots=True)
class Counter:
    count: int = 0


class SlotsCounter(TwoLayers):
    def set_up(self, hidden):
        self.counter = Counter()

    def transform(self, features):
        self.counter.count += 1
        return features * max(1, self.counter.count / 10)


class OwnGenerator(TwoLayers):
    def set_up(self, hidden):
        self.generator = torch.Generator().manual_seed(torch.initial_seed())

    def transform(self, features):
        return features + 0.1 * torch.randn(features.shape, generator=self.generator).to(features.device)


class ReassignedBuffer(TwoLayers):
    def set_up(self, hidden):
        self.register_buffer("mean", torch.zeros(hidden))

    def transform(self, features):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * features.detach().mean(0)
        return features - self.mean


class ReassignedData(TwoLayers):
    def transform(self, features):
        self.last.weight.data = self.last.weight.data.clamp(-0.6, 0.6)
        return features


class ClampedInPlace(TwoLayers):
    """The bound is not reached in the first steps."""

    def transform(self, features):
        self.last.bias.data.clamp_(-0.6, 0.6)
        return features


class SeededPermutation(TwoLayers):
    def set_up(self, hidden):
        self.order = torch.randperm(hidden).tolist()

    def transform(self, features):
        return torch.stack([features[:, index] for index in self.order], 1)


class SkippedLayer(TwoLayers):
    def set_up(self, hidden):
        self.middle = nn.Linear(hidden, hidden)

    def transform(self, features):
        return features + self.middle(features) if random.random() < 0.7 else features


class UnfrozenLater(TwoLayers):
    def set_up(self, hidden):
        self.first.requires_grad_(False)
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def transform(self, features):
        self.count += self.training
        if self.count == 5:
            self.first.requires_grad_(True)
        return features


class LatePhase(TwoLayers):
    """Its plain attribute first changes long after any probe has ended."""

    def set_up(self, hidden):
        self.gain = 1.0
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def transform(self, features):
        self.count += self.training
        if self.count == 20:
            self.gain = 2.0
        return self.gain * features


class LateGradientNoise(TwoLayers):
    """Its backward pass first runs Python code after any probe has ended."""

    def set_up(self, hidden):
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def transform(self, features):
        self.count += self.training
        if self.training and self.count > 18:
            features.register_hook(lambda gradient: gradient * torch.rand_like(gradient))
        return features


class FrozenLater(LateGradientNoise):
    def transform(self, features):
        self.count += self.training
        if self.count == 20:
            self.first.requires_grad_(False)
        return features


class ParameterAttribute(LateGradientNoise):
    def transform(self, features):
        self.count += self.training
        if self.count == 20:
            self.first.weight.gain = 2.0
        return features * getattr(self.first.weight, "gain", 1.0)


class ResetOnEvaluation(TwoLayers):
    """Its state changes in `train`, and in no forward pass."""

    def set_up(self, hidden):
        self.register_buffer("noise", torch.randn(hidden))

    def train(self, mode=True):
        if not mode:
            self.noise.normal_()
        return super().train(mode)

    def transform(self, features):
        return features + self.noise


class ModifiedInputs(TwoLayers):
    def forward(self, inputs):
        return super().forward(inputs.mul_(2))


class ComplexRotation(TwoLayers):
    def set_up(self, hidden):
        self.register_buffer("rotation", torch.polar(torch.ones(hidden), torch.arange(1.0, hidden + 1)))

    def transform(self, features):
        return (features * self.rotation).imag


class CachedActivations(TwoLayers):
    def transform(self, features):
        self.features = features.detach()
        return features


class HostZeros(TwoLayers):
    def transform(self, features):
        return features + torch.ones(features.shape[1]).to(features.device)


class HostConstant(TwoLayers):
    def transform(self, features):
        return features * torch.tensor([2.0], device=features.device)


class ListIndex(TwoLayers):
    def transform(self, features):
        return features[:, [1, 0, *range(2, features.shape[1])]]


class SpectralScale(TwoLayers):
    """On a GPU the decomposition synchronises inside its kernel, which no observer sees."""

    def transform(self, features):
        return features / torch.linalg.svdvals(self.last.weight.detach())[0]


MODULES = [
    *(TwoLayers, BatchNormalized, FrozenNormalization, HostNoise, CheckpointedDropout, GradientNoise),
    *(LateDropout, TensorCounter, IteratorCounter, SlotsCounter, OwnGenerator, ReassignedBuffer),
    *(ReassignedData, ClampedInPlace, SeededPermutation, SkippedLayer, UnfrozenLater, LatePhase),
    *(ModifiedInputs, ComplexRotation, CachedActivations, HostZeros, HostConstant, ListIndex, SpectralScale),
    *(LateGradientNoise, ResetOnEvaluation),
]
