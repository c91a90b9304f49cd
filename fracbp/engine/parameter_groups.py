"""Creates the optimizer of one module under `train.param_groups`, in the same way for every method."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fracbp.config.optimizer import TUNABLE, BuiltInOptimizerSpec, CustomOptimizerSpec, GradientOptimizerSpec
from fracbp.errors import require
from fracbp.optim.updater import RuleUpdater
from fracbp.rules import Rule
from fracbp.rules.factory import get_rule
from fracbp.rules.fields import get_hyperparameters, replace_rule_fields


class ParameterGroup(NamedTuple):
    parameters: list[Tensor]
    hyperparameters: dict[str, Any]
    lr_scale: float


def group_parameters(
    parameters: Mapping[str, Tensor], patterns: Mapping[str, dict[str, Any]]
) -> list[ParameterGroup]:
    """Assign each of the named `parameters` to the first of `patterns` that matches. The rest come last."""
    remaining, groups = dict(parameters), []
    for pattern, values in patterns.items():
        names = [name for name in remaining if fnmatchcase(name, pattern)]
        require(
            names,
            f"the pattern {pattern} in train.param_groups selects no parameter: "
            f"match names like {', '.join(list(remaining or parameters)[:4])}, the specific ones first",
        )
        hyperparameters = {name: value for name, value in values.items() if name != "lr_scale"}
        groups.append(
            ParameterGroup(list(map(remaining.pop, names)), hyperparameters, values.get("lr_scale", 1))
        )
    return [*groups, ParameterGroup(list(remaining.values()), {}, 1)] if remaining else groups


def create_rule_updater(
    spec: GradientOptimizerSpec, groups: list[ParameterGroup], total_steps: int
) -> RuleUpdater:
    param_groups = [
        {"params": group.parameters, "lr": spec.lr * group.lr_scale, "rule": _create_group_rule(spec, group)}
        for group in groups
    ]
    return RuleUpdater(param_groups, param_groups[0]["rule"], spec.lr, total_steps)


def _create_group_rule(spec: GradientOptimizerSpec, group: ParameterGroup) -> Rule:
    if isinstance(spec, BuiltInOptimizerSpec) and group.hyperparameters:
        rule = get_rule(replace(spec, **_select_hyperparameters(spec, group, TUNABLE)))
        assert rule is not None
        return rule
    rule = get_rule(spec)
    assert rule is not None
    if not group.hyperparameters:
        return rule
    return replace_rule_fields(rule, _select_hyperparameters(spec, group, tuple(get_hyperparameters(rule))))


def _select_hyperparameters(
    spec: GradientOptimizerSpec, group: ParameterGroup, supported: tuple[str, ...]
) -> dict[str, Any]:
    """Return the values of `group` that the optimizer has. Without a weight decay, it already has 0."""
    for name, value in group.hyperparameters.items():
        require(
            name in supported or (name, value) == ("weight_decay", 0),
            f"train.param_groups sets {name}, which the optimizer {spec.name} lacks: "
            f"use one of {', '.join(['lr_scale', *supported])}",
        )
    return {name: value for name, value in group.hyperparameters.items() if name in supported}


def create_optimizer(spec: CustomOptimizerSpec, parameters: list[Any]) -> Any:
    """Return an instance of the user's class. `parameters` are tensors or dicts, as for `torch.optim`."""
    optimizer = spec.code(parameters, **({} if spec.lr is None else {"lr": spec.lr}))
    set_optimizer_mode(optimizer, "train")
    return optimizer


def set_optimizer_mode(optimizer: Any, mode: str) -> None:
    """Switch a schedule-free optimizer between its training weights and its evaluation weights."""
    if callable(switch := getattr(optimizer, mode, None)):
        switch()


def create_grouped_optimizer(spec: CustomOptimizerSpec, groups: list[ParameterGroup]) -> Any:
    definition = spec.code.definition
    is_muon = isinstance(definition, type) and issubclass(definition, torch.optim.Muon)
    if is_muon and any(parameter.ndim != 2 for group in groups for parameter in group.parameters):
        return MuonWithAdamW(spec, groups)
    if len(groups) == 1 and groups[0][1:] == ({}, 1):  # a class may accept no dicts
        return create_optimizer(spec, groups[0].parameters)
    optimizer = create_optimizer(spec, _create_param_groups(spec, groups))
    supported = tuple(name for name in getattr(optimizer, "defaults", ()) if name != "lr")
    for group in groups:
        _select_hyperparameters(spec, group, supported)
    return optimizer


def _create_param_groups(spec: CustomOptimizerSpec, groups: list[ParameterGroup]) -> list[dict[str, Any]]:
    require(
        spec.lr is not None or all(group.lr_scale == 1 for group in groups),
        f"{spec.code.target} has no lr parameter: remove lr_scale from train.param_groups",
    )
    return [
        {"params": group.parameters, **group.hyperparameters}
        | ({} if spec.lr is None else {"lr": spec.lr * group.lr_scale})
        for group in groups
    ]


class MuonWithAdamW:
    """`torch.optim.Muon` on the matrices, and AdamW with its lr and weight decay on all other parameters."""

    def __init__(self, spec: CustomOptimizerSpec, groups: list[ParameterGroup]) -> None:
        def select_groups(is_matrix: bool) -> list[ParameterGroup]:
            selected = (
                group._replace(
                    parameters=[each for each in group.parameters if (each.ndim == 2) == is_matrix]
                )
                for group in groups
            )
            return [group for group in selected if group.parameters]

        defaults = create_optimizer(spec, [torch.zeros(1, 1)]).defaults
        others = _create_param_groups(spec, select_groups(is_matrix=False))
        self.optimizers = [torch.optim.AdamW(others, defaults["lr"], weight_decay=defaults["weight_decay"])]
        if matrices := select_groups(is_matrix=True):
            self.optimizers.append(create_optimizer(spec, _create_param_groups(spec, matrices)))
        for group in groups:  # a hyperparameter needs an optimizer that has it and gets some of the group
            receivers = [self.optimizers[parameter.ndim == 2] for parameter in group.parameters]
            _select_hyperparameters(
                spec,
                group,
                tuple(dict.fromkeys(name for each in receivers for name in each.defaults if name != "lr")),
            )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def state_dict(self) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)
