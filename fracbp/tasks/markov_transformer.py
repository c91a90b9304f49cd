"""A causal transformer that predicts the tokens of a fixed second-order Markov chain.

The model is one block of Vaswani et al. (NeurIPS 2017) with one head, learned positions, and layer
normalisation before each sublayer. Sequences are stationary and every scored token has two predecessors, so
the perplexity's floor is the exponential of the chain's entropy rate.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fracbp import Metric, Task
from fracbp.tasks.common import DEFINITION_SEED, ROW_COUNT, SETTINGS, Batch, concatenate_batches, split_rows

VOCABULARY_SIZE, CONTEXT_LENGTH = 12, 8
LOGIT_STD = 2.5


def create_transitions() -> Tensor:
    """Return the probability that token k follows the tokens i and j, at index [i, j, k]."""
    generator = torch.Generator().manual_seed(DEFINITION_SEED)
    return (LOGIT_STD * torch.randn([VOCABULARY_SIZE] * 3, generator=generator)).softmax(-1)


def compute_stationary_distribution(transitions: Tensor) -> Tensor:
    """Return the probability of each pair of consecutive tokens, by power iteration."""
    pairs = torch.full_like(transitions[0], VOCABULARY_SIZE**-2)
    for _ in range(100):
        pairs = (pairs[:, :, None] * transitions).sum(0)
    return pairs


def create_data(seed: int) -> tuple[TensorDataset, ...]:
    generator = torch.Generator().manual_seed(seed)
    transitions = create_transitions()
    pairs = compute_stationary_distribution(transitions).flatten()
    indices = torch.multinomial(pairs, ROW_COUNT, replacement=True, generator=generator)
    tokens = [indices // VOCABULARY_SIZE, indices % VOCABULARY_SIZE]
    while len(tokens) <= CONTEXT_LENGTH:
        tokens.append(torch.multinomial(transitions[tokens[-2], tokens[-1]], 1, generator=generator)[:, 0])
    return split_rows(torch.stack(tokens, 1))


class Transformer(nn.Module):
    causal_mask: Tensor

    def __init__(self, hidden: int = 16) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, hidden)
        self.positions = nn.Parameter(torch.randn(CONTEXT_LENGTH, hidden))
        self.attention_input = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden, bias=False))
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden), nn.Linear(hidden, 2 * hidden), nn.ReLU(), nn.Linear(2 * hidden, hidden)
        )
        self.head = nn.Linear(hidden, VOCABULARY_SIZE)
        self.register_buffer("causal_mask", torch.ones(CONTEXT_LENGTH, CONTEXT_LENGTH).triu(1).bool())

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.embedding(tokens) + self.positions
        queries, keys, values = self.attention_input(states).chunk(3, -1)
        scores = (queries @ keys.mT / math.sqrt(keys.shape[-1])).masked_fill(self.causal_mask, -math.inf)
        states = states + scores.softmax(-1) @ values  # with one head, an output projection is redundant
        return self.head(states + self.mlp(states))


def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
    [tokens] = batch
    logits = model(tokens[:, :-1])[:, 1:]
    return nn.functional.cross_entropy(logits.mT, tokens[:, 2:])


def compute_perplexity(model: nn.Module, batches: Sequence[Batch]) -> Tensor:
    return compute_loss(model, concatenate_batches(batches)).exp()


def create_task() -> Task:
    metric = Metric("perplexity", compute_perplexity, margin=0.05)
    return Task("markov_transformer", Transformer, create_data, compute_loss, metric, SETTINGS)
