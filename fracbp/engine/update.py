"""Applies each trial's rule to the stacked weights of a trial group."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fracbp.engine.lr_schedule import compute_lr_factor
from fracbp.engine.trial_group import TrialGroup, get_trial_lr, get_trial_rule
from fracbp.kernels.updaters.eager import update_in_place
from fracbp.rules import Rule, State, Step
from fracbp.rules.analysis import get_analysis
from fracbp.rules.fields import get_float_fields, get_rule_key, get_rule_structure, replace_float_fields


def get_rule_batch_key(rule: Rule) -> Hashable:
    """Return a key that is equal for rules that one call can apply, with a column in each float field."""
    is_shared = get_analysis(rule).accepts_tensor_fields
    return is_shared, get_rule_key(get_rule_structure(rule) if is_shared else rule)


def merge_rules(rules: Sequence[Rule], weights: Tensor) -> Rule:
    """Return one rule that applies `rules[i]` to row i of `weights`, of the shape [models, weights]."""
    if len(set(map(get_rule_key, rules))) == 1:
        return rules[0]
    indices_by_key = defaultdict(list)
    for index, rule in enumerate(rules):
        indices_by_key[get_rule_batch_key(rule)].append(index)
    if len(indices_by_key) == 1:
        values = weights.new_tensor([get_float_fields(rule) for rule in rules])
        return replace_float_fields(rules[0], values.T.contiguous().unsqueeze(2))
    groups = []
    for model_indices in indices_by_key.values():
        rule = merge_rules([rules[index] for index in model_indices], weights)
        state_names = get_analysis(rules[model_indices[0]]).state_names
        groups.append(_RuleGroup(torch.tensor(model_indices, device=weights.device), rule, state_names))
    return MixedRules(tuple(groups))


class _RuleGroup(NamedTuple):
    model_indices: Tensor
    rule: Rule
    state_names: tuple[str, ...]

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        """Apply the rule to the rows `model_indices` of the whole trial group's tensors."""
        rows = self.model_indices
        group_state = {name: state[name][rows] for name in self.state_names}
        group_step = replace(
            step, find_least=lambda: step.least[rows], find_greatest=lambda: step.greatest[rows]
        )
        return self.rule.update(gradient[rows], weights[rows], group_state, group_step)


@dataclass(frozen=True)
class MixedRules(Rule):
    """Different rules in a group that was formed for a kernel, but has none after halving or resuming."""

    groups: tuple[_RuleGroup, ...]

    def init(self, weights: Tensor) -> State:
        state = {name: torch.zeros_like(weights) for group in self.groups for name in group.state_names}
        for model_indices, rule, _ in self.groups:
            for name, initial in rule.init(weights[model_indices]).items():
                state[name][model_indices] = initial.to(weights)
        return state

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        direction = torch.empty_like(weights)
        next_state = {name: tensor.clone() for name, tensor in state.items()}
        for group in self.groups:
            group_direction, group_state = group.update(gradient, weights, state, step)
            direction[group.model_indices] = group_direction.to(weights)
            for name, tensor in group_state.items():
                next_state[name][group.model_indices] = tensor.to(weights)
        return direction, next_state


class Update:
    """Applies the rules in place, and reads no value on the host, so that a CUDA graph can capture it."""

    def __init__(self, trial_group: TrialGroup, blocks: list[Tensor], padding: Sequence[Tensor] = ()) -> None:
        """Each of `blocks` is a [models, weights] tensor. `padding` is empty, or masks unused entries."""
        self.blocks, self.padding = blocks, padding
        self.schedule, self.total = trial_group.train.schedule, trial_group.total_steps
        rules = list(map(get_trial_rule, trial_group.trials))
        self.rule = merge_rules(rules, blocks[0])
        self._has_branches = len(blocks) > 1 and any(get_analysis(rule).has_branches for rule in rules)
        self.lr = trial_group.create_column(get_trial_lr)
        self.warmup = trial_group.create_column(lambda trial: trial.train.warmup)
        has_warmup = any(trial.train.warmup for trial in trial_group.trials)
        self.lr_varies = self.schedule != "constant" or has_warmup
        self.count = torch.zeros((), dtype=torch.int64, device=trial_group.device)
        # Copy each state tensor to separate memory in the weights' layout, whatever the rule returned.
        self.states = [
            {name: _copy_state(initial, block) for name, initial in self.rule.init(block).items()}
            for block in blocks
        ]
        self._destinations = [{name: [tensor] for name, tensor in state.items()} for state in self.states]

    def get_tensors(self) -> list[Tensor]:
        return [self.count, *(tensor for state in self.states for tensor in state.values())]

    def can_be_captured(self) -> bool:
        """Return whether to try a graph. `GraphRunner` detects a rule that reads a tensor's value."""
        return not isinstance(self.rule, MixedRules)

    def prepare_step(self, step: int) -> None:
        """Run the host code that must precede `apply_gradients` at `step`, outside any CUDA graph."""

    def apply_gradients(self, gradients: list[Tensor]) -> None:
        """Take one step. `gradients` has a tensor for each of `blocks`, with the same shape."""
        count = self.count.add_(1).to(self.lr.dtype)
        lr = self.lr
        if self.lr_varies:
            lr = lr * compute_lr_factor(self.schedule, count, self.warmup, self.total)
        # Each bound is computed at its first use, which is before the first block changes.
        self._bounds: dict[Callable[..., Tensor], Tensor] = {}
        least = partial(self._get_bound, torch.amin, torch.minimum)
        greatest = partial(self._get_bound, torch.amax, torch.maximum)
        if self._has_branches:  # the rule may read them only for a later block
            least(), greatest()
        step = Step(count, self.total, least, greatest)
        tensors = zip(gradients, self.blocks, self.states, self._destinations, strict=True)
        for gradient, block, state, destinations in tensors:
            update_in_place(self.rule, gradient, block, state, step, lr, destinations)
        for block, padding in zip(self.blocks, self.padding, strict=False):
            block.masked_fill_(padding, 0)

    def _get_bound(self, within: Callable[..., Tensor], between: Callable[..., Tensor]) -> Tensor:
        if within not in self._bounds:
            # A block's first entry is never padding.
            filled = [x[:, :1].where(mask, x) for mask, x in zip(self.padding, self.blocks, strict=False)]
            bounds = [within(block, 1, keepdim=True) for block in filled or self.blocks]
            self._bounds[within] = reduce(between, bounds)
        return self._bounds[within]


def _copy_state(state: Tensor, block: Tensor) -> Tensor:
    """Copy `state`, casting floating-point state to the weights' dtype. Counters and masks keep theirs."""
    dtype = block.dtype if state.is_floating_point() else state.dtype
    return block.new_empty(block.shape, dtype=dtype).copy_(state)
