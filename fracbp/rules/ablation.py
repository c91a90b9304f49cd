"""Rules for the step-size-matched control (`twin`): one records step norms, and one replays them."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from fracbp.rules.base import Chain, Rule, State, Step, chain, get_transforms
from fracbp.rules.caputo import Caputo
from fracbp.rules.fields import FLOAT_TUPLE, is_built_in
from fracbp.rules.grunwald import Grunwald
from fracbp.rules.standard import Adam, Momentum, RMSprop, WeightDecay

SQUARED_NORM_KEYS = ("own_squares", "plain_squares")
_PREFIX = "plain_link"  # of the state keys of the reference rule

# The values of `twin=NAME`, which `fracbp.config.job.TWIN_NAMES` lists. They are part of the protocol.
REFERENCE_RULES = {
    "sgd": chain(),
    "sgd_nesterov": chain(Momentum(0.9, nesterov=True)),
    "adam": chain(Adam()),
    "adamw": chain(Adam(), WeightDecay(0.01)),
    "rmsprop": chain(RMSprop()),
}


def is_fractional(rule: Rule) -> bool:
    return any(isinstance(transform, Caputo | Grunwald) for transform in get_transforms(rule))


def get_default_reference(rule: Rule) -> Chain:
    """Return `rule` without its fractional transforms, or else without the user's, or else SGD."""
    transforms = get_transforms(rule)
    if is_fractional(rule):
        return chain(*(transform for transform in transforms if not is_fractional(transform)))
    built_in = list(filter(is_built_in, transforms))
    return chain(*built_in) if len(built_in) < len(transforms) else chain()


@dataclass(frozen=True)
class StepNormRecorder(Chain):
    """Updates as a `Chain` does, and runs its default reference rule on the same gradients.

    The state under `SQUARED_NORM_KEYS` accumulates the squared directions of the two.
    """

    _stored_name = "fracbp.rules.twin.Shadowed"

    def get_reference(self) -> Chain:
        return get_default_reference(self)

    def init(self, weights: Tensor) -> State:
        sums = {name: torch.zeros_like(weights) for name in SQUARED_NORM_KEYS}
        return sums | super().init(weights) | _add_prefix(self.get_reference().init(weights))

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        direction, new_state = super().update(gradient, weights, state, step)
        plain_state = {name.removeprefix(_PREFIX): state[name] for name in state if name.startswith(_PREFIX)}
        plain, plain_state = self.get_reference().update(gradient, weights, plain_state, step)
        sums = {
            name: state[name] + updates * updates
            for name, updates in zip(SQUARED_NORM_KEYS, (direction, plain), strict=True)
        }
        return direction, sums | new_state | _add_prefix(plain_state)


@dataclass(frozen=True)
class NamedReferenceRecorder(StepNormRecorder):
    """A `StepNormRecorder` whose reference rule is `REFERENCE_RULES[reference]`."""

    _stored_name = "fracbp.rules.twin.NamedReferenceRecorder"

    reference: str = "sgd"

    def get_reference(self) -> Chain:
        return REFERENCE_RULES[self.reference]


def _add_prefix(state: State) -> State:
    return {_PREFIX + name: tensor for name, tensor in state.items()}


@dataclass(frozen=True)
class Scheduled(Rule):
    """Multiplies the gradient by a schedule with the values `factors` at the increasing `steps`.

    The factor is interpolated linearly in log-log space, and is constant outside the range of `steps`.
    Schedules with the same `steps` train in one batch.
    """

    _stored_name = "fracbp.rules.twin.Scheduled"

    steps: tuple[float, ...] = (1.0,)
    factors: tuple[float, ...] = field(default=(1.0,), metadata={FLOAT_TUPLE: True})

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        points = list(zip(map(math.log, self.steps), map(_compute_log, self.factors), strict=True))
        log_count = step.count.log()
        log_factor = log_count * 0.0 + points[0][1]
        for (start, start_value), (stop, stop_value) in pairwise(points):
            fraction = ((log_count - start) / (stop - start)).clamp(0, 1)
            log_factor = log_factor + fraction * (stop_value - start_value)
        return gradient * log_factor.exp(), {}


def _compute_log(value: float | Tensor) -> float | Tensor:
    return value.log() if isinstance(value, Tensor) else math.log(value)
