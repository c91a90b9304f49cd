"""A = R Rᵀ + diag(α), the Gauss–Newton Hessian of the energy, and the Gaussian that it defines."""

from typing import NamedTuple

import torch
from torch import Tensor

from fracbp.bayes.posterior import Network, Posterior

_GRAM_BLOCK_SIZE = 64
# Rounding can make R Rᵀ indefinite if α is tiny relative to β, so this fraction of its diagonal is added.
_JITTER = 1e-13


class Covariance(NamedTuple):
    """A⁻¹ = Fᵀ F, or diag(d) − Fᵀ F where `diagonal` holds d."""

    factor: Tensor  # [networks, rank, weights]
    diagonal: Tensor | None  # [networks, weights]

    def compute_weight_variances(self) -> Tensor:
        """Return the diagonal of A⁻¹."""
        squares = self.factor.square().sum(1)
        return squares if self.diagonal is None else self.diagonal - squares

    def compute_output_covariance(
        self, network: Network, weights: Tensor, inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs [networks, outputs, rows], and Jᵀ A⁻¹ J [networks, rows, outputs, outputs]."""
        layers = network.get_layers(weights)
        outputs, hidden = network.forward(layers, inputs)
        identity = torch.eye(network.output_count, dtype=inputs.dtype, device=inputs.device)
        mixing = identity[:, :, None].expand(len(weights), -1, -1, 1)
        jacobian = network.compute_jacobian(layers, inputs, hidden, mixing)
        covariance = _sum_products((self.factor @ jacobian.flatten(2)).unflatten(2, jacobian.shape[2:]))
        if self.diagonal is not None:
            covariance = _sum_products(jacobian.mul_(self.diagonal.sqrt()[:, :, None, None])) - covariance
        return outputs, covariance


def _sum_products(vectors: Tensor) -> Tensor:
    """Sum the outer products over outputs of `vectors` [networks, i, outputs, rows] over i."""
    if vectors.shape[2] == 1:
        return vectors.square_().sum(1).mT[..., None]
    return torch.einsum("bikn,biln->bnkl", vectors, vectors)


class WeightSpace:
    """Holds R Rᵀ [weights, weights], accumulated in chunks, so memory is independent of the row count."""

    def __init__(self, posterior: Posterior, weights: Tensor, noise: Tensor) -> None:
        self.gradient = torch.zeros_like(weights)
        self.gram = weights.new_zeros(*weights.shape, weights.shape[1])
        for gradient, root in posterior.linearise_chunks(posterior.network.get_layers(weights), noise):
            self.gradient += gradient
            _add_gram(self.gram, root)

    def solve(self, diagonal: Tensor, vector: Tensor) -> Tensor:
        """Return (R Rᵀ + diag)⁻¹ vector."""
        return _solve_cholesky(_factorise_cholesky(self.gram, diagonal), vector[:, :, None])[:, :, 0]

    def invert(self, diagonal: Tensor) -> tuple[Covariance, Tensor]:
        """Return the inverse and the log determinant of R Rᵀ + diag."""
        lower = _factorise_cholesky(self.gram, diagonal)
        identity = torch.eye(lower.shape[1], dtype=lower.dtype, device=lower.device)
        factor = torch.linalg.solve_triangular(lower, identity, upper=False)
        return Covariance(factor, None), _compute_log_det(lower)


class RowSpace:
    """As `WeightSpace`, but factorises I + Rᵀ diag⁻¹ R (Woodbury), which is cheaper with few rows."""

    def __init__(self, posterior: Posterior, weights: Tensor, noise: Tensor) -> None:
        layers = posterior.network.get_layers(weights)
        gradients, roots = zip(*posterior.linearise_chunks(layers, noise), strict=True)
        self.gradient, self.root = torch.stack(gradients).sum(0), torch.cat(roots, 2)

    def solve(self, diagonal: Tensor, vector: Tensor) -> Tensor:
        scaled = vector / diagonal
        correction = self.root @ _solve_cholesky(self._factorise(diagonal), self.root.mT @ scaled[:, :, None])
        return scaled - correction[:, :, 0] / diagonal

    def invert(self, diagonal: Tensor) -> tuple[Covariance, Tensor]:
        lower = self._factorise(diagonal)
        factor = torch.linalg.solve_triangular(lower, self.root.mT / diagonal[:, None], upper=False)
        return Covariance(factor, 1 / diagonal), _compute_log_det(lower) + diagonal.log().sum(1)

    def _factorise(self, diagonal: Tensor) -> Tensor:
        networks, _, columns = self.root.shape
        kernel = self.root.new_zeros(networks, columns, columns)
        _add_gram(kernel, (self.root * diagonal.rsqrt()[:, :, None]).mT)
        return _factorise_cholesky(kernel, 1.0)


Curvature = WeightSpace | RowSpace


def compute_curvature(posterior: Posterior, weights: Tensor, noise: Tensor) -> Curvature:
    network = posterior.network
    has_few_rows = posterior.row_count * network.output_count < 0.75 * network.weight_count
    return (RowSpace if has_few_rows else WeightSpace)(posterior, weights, noise)


def _add_gram(gram: Tensor, root: Tensor) -> None:
    """Add root rootᵀ to the lower triangle only: Cholesky reads no more, and it halves the work."""
    block = _GRAM_BLOCK_SIZE if root.is_cpu else root.shape[1]
    for start in range(0, root.shape[1], block):
        end = start + block
        gram[:, start:end, :end] += root[:, start:end] @ root[:, :end].mT


def _factorise_cholesky(gram: Tensor, diagonal: Tensor | float) -> Tensor:
    """Factorise gram + diag. A network whose factorisation fails gets NaN; the others are unaffected."""
    matrix = gram.clone()
    matrix.diagonal(0, 1, 2).mul_(1 + _JITTER).add_(diagonal)
    # The transpose is already in LAPACK's order, which avoids a strided copy.
    upper, info = torch.linalg.cholesky_ex(matrix.mT, upper=True)
    upper[:, 0, 0].masked_fill_(info > 0, torch.nan)
    return upper.mT


def _solve_cholesky(lower: Tensor, columns: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(lower, columns, upper=False)
    return torch.linalg.solve_triangular(lower.mT, half, upper=True)


def _compute_log_det(lower: Tensor) -> Tensor:
    return 2 * lower.diagonal(0, 1, 2).log().sum(1)
