"""The interface of an update rule, and chains of rules."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fracbp.errors import UserError, require

State = dict[str, Tensor]


@dataclass(frozen=True)
class Step:
    """Information about the current optimizer step. Its tensors broadcast against the weights.

    Attributes:
        count: The step number, starting at 1.
        total: The number of steps, or None if unknown.
    """

    count: Tensor
    total: int | None
    find_least: Callable[[], Tensor]
    find_greatest: Callable[[], Tensor]

    @property
    def progress(self) -> Tensor:
        """`count / total`, which is 1 at the last step."""
        if self.total is None:
            raise UserError("the rule reads step.progress: pass total_steps to the optimizer")
        return self.count / self.total

    @property
    def least(self) -> Tensor:
        """The minimum of the model's trainable weights before this step."""
        return self.find_least()

    @property
    def greatest(self) -> Tensor:
        """The maximum of those weights. Both are computed only for a rule that reads them."""
        return self.find_greatest()


@dataclass(frozen=True)
class Rule:
    """Transforms a gradient into an update direction: w ← w − lr · direction.

    A rule is a frozen dataclass of hyperparameters. Models that differ only in float hyperparameters
    are trained in one batch, so a float may arrive as a tensor. For example:

        @dataclass(frozen=True)
        class SignSGD(Rule):
            def update(self, gradient, weights, state, step):
                return gradient.sign(), {}
    """

    _stored_name = "fracbp.rules.base.Rule"

    def init(self, weights: Tensor) -> State:
        """Return the initial state: a dict of tensors, which keep their shapes during training."""
        return {}

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        """Return `(direction, new_state)`.

        It must not modify its arguments. If it is elementwise, the tensors can have any shape, and may hold
        the weights of several models. Otherwise it is called for each parameter tensor, in its real shape.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement update")


def tunable(default: float, low: float, high: float) -> Any:
    """Declare a float hyperparameter with this `default`, and a tuning range from `low` to `high`.

    A comparison tunes it unless the rule's constructor was given a value, even one that equals `default`.

    Example: `momentum: float = tunable(0.9, 0.5, 0.99)`.
    """
    require(low < high, f"tunable({default}, {low}, {high}) has an empty range: low must be below high")
    unique_default = float.fromhex(float(default).hex())  # a new object, which no passed value `is`
    return field(default=unique_default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Chain(Rule):
    """Applies the transforms in `links` in order. A state key has its transform's index: `1_exp_avg`."""

    _stored_name = "fracbp.rules.chaining.Chain"

    links: tuple[Rule, ...] = ()

    def init(self, weights: Tensor) -> State:
        state: State = {}
        for index, transform in enumerate(self.links):
            state |= _prefix_keys(transform.init(weights), index)
        return state

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        updates = gradient
        new_state: State = {}
        for index, transform in enumerate(self.links):
            updates, transform_state = transform.update(
                updates, weights, get_transform_state(state, index), step
            )
            new_state |= _prefix_keys(transform_state, index)
        return updates, new_state


def chain(*transforms: Rule) -> Chain:
    """Compose transforms into one rule: each receives the previous one's updates as its gradient.

    Args:
        transforms: Rule instances, in the order of application. With none, the chain is plain SGD.

    Example: `chain(Caputo(0.5), Adam(), WeightDecay(0.01))` is a Caputo AdamW.
    """
    flattened: list[Rule] = []
    for transform in transforms:
        if not isinstance(transform, Rule):  # `require` would format a rule's tensor fields at every step
            raise UserError(f"chain takes Rule instances like Momentum(), got {transform!r}")
        # A subclass of `Chain` is not flattened, since it may override `update`.
        flattened += transform.links if type(transform) is Chain else [transform]
    return Chain(tuple(flattened))


def get_transforms(rule: Rule) -> tuple[Rule, ...]:
    return rule.links if isinstance(rule, Chain) else (rule,)


def get_transform_state(state: State, index: int) -> State:
    """Return the state of the transform at `index` of a chain, with unprefixed keys."""
    prefix = f"{index}_"
    return {name[len(prefix) :]: tensor for name, tensor in state.items() if name.startswith(prefix)}


def _prefix_keys(state: State, index: int) -> State:
    return {f"{index}_{name}": tensor for name, tensor in state.items()}
