"""The predictive distribution: a mixture over a committee's networks, or over the draws of HMC."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fracbp.bayes.curvature import Covariance
from fracbp.bayes.posterior import Network, compute_chunk_size

_MODEL_CHUNK_SIZE = 64


def compute_student_log_density(squares: Tensor, freedom: Tensor) -> Tensor:
    """Return the log density of Student's t with scale 1, at points whose squares are `squares`."""
    half = (freedom + 1) / 2
    constant = half.lgamma() - (freedom / 2).lgamma() - (math.pi * freedom).log() / 2
    return constant - half * (squares / freedom).log1p()


class Mixture(NamedTuple):
    """The predictive distribution of one chunk of rows. All tensors are float64."""

    proportions: Tensor  # [models, 1, rows or 1], summing to 1
    means: Tensor  # [models, outputs, rows]: standardised values, or class probabilities
    variances: Tensor | None  # of a new target, the noise included; None for classes
    freedom: Tensor | None  # [models, outputs, 1] where the models are Student's t, not Gaussian

    def compute_mean(self) -> Tensor:
        return (self.proportions * self.means).sum(0)

    def compute_std(self) -> Tensor | None:
        if self.variances is None:
            return None
        deviations = self.means - self.compute_mean()
        return (self.proportions * (self.variances + deviations.square())).sum(0).sqrt()

    def compute_log_density(self, targets: Tensor) -> Tensor:
        """Return the log density of each row of `targets` [outputs, rows]."""
        if self.variances is None:
            return (self.compute_mean() * targets).sum(0).clamp(min=torch.finfo(torch.float64).tiny).log()
        scales = self.variances if self.freedom is None else self.variances * (1 - 2 / self.freedom)
        squares = (self.means - targets).square() / scales
        if self.freedom is None:
            terms = -(squares + math.log(2 * math.pi)) / 2
        else:
            terms = compute_student_log_density(squares, self.freedom)
        return (self.proportions[:, 0].log() + (terms - scales.log() / 2).sum(1)).logsumexp(0)


@dataclass(frozen=True)
class Ensemble:
    network: Network
    weights: Tensor  # [models, weights]
    noise: Tensor | None  # the noise precision, [models, outputs]; None for classes
    proportions: Tensor | None = None  # [models]; None: equal
    covariance: Covariance | None = None  # of each model's weights; None: the models are draws
    by_precision: bool = False  # in regression, weight each model per row by its inverse variance
    freedom: Tensor | None = None  # [models, outputs] where the noise is Student's t

    def iterate_mixtures(self, inputs: Tensor) -> Iterator[Mixture]:
        """Yield one mixture per `chunk_size` rows of `inputs` [rows, inputs + 1]."""
        for chunk in inputs.split(self.chunk_size):
            means, variances = self._predict_models(chunk.T.to(self.weights.dtype).contiguous())
            proportions = means.new_ones(len(means)) if self.proportions is None else self.proportions
            proportions = proportions[:, None, None]
            if self.by_precision and variances is not None:
                proportions = proportions * (-variances.log().mean(1, keepdim=True)).exp()
            freedom = None if self.freedom is None else self.freedom.double()[:, :, None]
            yield Mixture(proportions / proportions.sum(0), means, variances, freedom)

    @property
    def chunk_size(self) -> int:
        network = self.network
        per_model = network.output_count * (1 if self.covariance is None else network.weight_count)
        return compute_chunk_size(len(self.weights) * max(per_model, *network.sizes[1:]), self.weights.device)

    def _predict_models(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        network = self.network
        if self.covariance is None:
            chunks = map(network.get_layers, self.weights.split(_MODEL_CHUNK_SIZE))
            outputs = torch.cat([network.forward(layers, inputs)[0] for layers in chunks]).double()
            if self.noise is None:
                return outputs.softmax(1), None
            return outputs, 1 / self.noise.double()[:, :, None]
        outputs, covariance = self.covariance.compute_output_covariance(network, self.weights, inputs)
        if self.noise is None:
            return moderate_softmax(outputs, covariance), None
        return outputs, covariance.diagonal(0, 2, 3).mT.clamp(min=0) + 1 / self.noise[:, :, None]

    def export_model(self) -> dict[str, Any]:
        factor, diagonal = self.covariance or (None, None)
        tensors = {"weights": self.weights, "noise_precision": self.noise, "shares": self.proportions}
        tensors |= {"covariance_factor": factor, "covariance_diagonal": diagonal, "freedom": self.freedom}
        copies = {name: None if t is None else t.to("cpu", copy=True) for name, t in tensors.items()}
        architecture = {"sizes": list(self.network.sizes), "activation": self.network.activation}
        return {**architecture, "by_precision": self.by_precision, **copies}

    @classmethod
    def from_model(cls, model: dict[str, Any]) -> "Ensemble":
        factor = model["covariance_factor"]
        return cls(
            Network(tuple(model["sizes"]), model["activation"]),
            model["weights"].double(),
            model["noise_precision"],
            model["shares"],
            None if factor is None else Covariance(factor, model["covariance_diagonal"]),
            model["by_precision"],
            model["freedom"],
        )


def moderate_softmax(logits: Tensor, covariance: Tensor) -> Tensor:
    """Return class probabilities [models, classes, rows], closer to uniform where `logits` are uncertain.

    Softmax depends on the differences d between logits, and each becomes d / √(1 + π var(d) / 8). For two
    classes this is MacKay's formula.
    """
    logit_variances = covariance.diagonal(0, 2, 3)
    variances = (logit_variances[..., :, None] + logit_variances[..., None, :] - 2 * covariance).clamp(min=0)
    differences = logits.mT[..., None, :] - logits.mT[..., :, None]
    return (-(differences * (1 + math.pi / 8 * variances).rsqrt()).logsumexp(3)).softmax(2).mT


def predict_ensemble(model: dict[str, Any], inputs: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return standardised means and standard deviations [rows, outputs], or probabilities and None."""
    mixtures = Ensemble.from_model(model).iterate_mixtures(inputs)
    moments = [(mixture.compute_mean(), mixture.compute_std()) for mixture in mixtures]
    stds = [std for _, std in moments if std is not None]
    return torch.cat([mean for mean, _ in moments], 1).T, torch.cat(stds, 1).T if stds else None
