"""Applies a rule to parameter groups. `RuleOptimizer` adds the `torch.optim` interface to this code.

State tensors never alias their parameter, have its layout if they have its shape, and are never half
precision. Options are stored as built-in Python types, since `weights_only=True` rejects NumPy's.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fracbp.config import validation
from fracbp.errors import UserError, require
from fracbp.kernels.updaters import select_updater, tensor_groups
from fracbp.kernels.updaters.eager import create_tensor_updater
from fracbp.kernels.updaters.tensor_groups import (
    PLAIN_TENSOR_TYPES,
    Column,
    TensorGroup,
    Updater,
    get_compute_dtype,
    get_local_shard,
    group_tensors,
    is_sharded,
)
from fracbp.kernels.updaters.traces import TraceCache
from fracbp.rules import Rule, State, chain
from fracbp.rules.analysis import RuleAnalysis, get_analysis
from fracbp.rules.fields import get_hyperparameters, get_rule_name

ParamGroup = dict[str, Any]

STEP_COUNT_KEY = "step"  # as in torch.optim
SCALAR_TYPES = {type(None), bool, int, float, str}
# Group keys that torch or the optimizer uses.
_RESERVED_KEYS = {"params", "param_names", "lr", "initial_lr", "differentiable", "total_steps"}
_SGD_ANALYSIS = RuleAnalysis(chain())


def create_step_count(param: Tensor) -> Tensor:
    """Return a zero on the device of `param`, so that a CUDA graph can increment it."""
    return torch.zeros((), dtype=torch.float32, device=param.device)


def create_state(rule: Rule, param: Tensor) -> State:
    """Return copies of `rule.init`'s tensors, which may alias the weights or each other."""
    state = {}
    for name, values in rule.init(get_local_shard(param, param).to(get_compute_dtype(param.dtype))).items():
        state[name] = _allocate_state(values, param)
        get_local_shard(state[name], param).copy_(values)
    return state


def restore_state(name: str, saved: Any, param: Tensor, create_rule: Callable[[], Rule]) -> Any:
    if not isinstance(saved, Tensor):
        return saved  # a value that the user stored in the state
    if name == STEP_COUNT_KEY:
        state = create_step_count(param)
    elif saved.shape == param.shape:
        state = _allocate_state(saved, param)
    else:
        state = create_state(create_rule(), param.detach()).get(name, param.new_empty(param.shape))
    require(
        saved.shape == state.shape,
        f"state_dict has {name} of shape {tuple(saved.shape)} for a parameter of shape {tuple(param.shape)}: "
        "load one saved for the same model",
    )
    return state.copy_(saved)


def _allocate_state(values: Tensor, param: Tensor) -> Tensor:
    dtype = get_compute_dtype(param.dtype) if values.is_floating_point() else values.dtype
    if values.shape == param.shape or is_sharded(param):
        return torch.empty_like(param, dtype=dtype)
    return torch.empty(values.shape, dtype=dtype, device=param.device)


def get_rule_options(rule: Rule) -> ParamGroup:
    """Return the rule's fields as options, except those that a state dict cannot store, like functions."""
    options = {}
    for name, value in get_hyperparameters(rule).items():
        require(
            name not in _RESERVED_KEYS,
            f"{get_rule_name(rule)} has a hyperparameter {name}, which is an optimizer option: rename it",
        )
        try:
            options[name] = convert_option(name, value)
        except UserError:
            continue
    return options


def convert_option(name: str, value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if type(value) in SCALAR_TYPES:
        return value
    if type(value) in (tuple, list):
        return tuple(convert_option(name, item) for item in value)
    require(
        isinstance(value, Real) and not isinstance(value, int),  # converting an IntEnum would lose its type
        f"{name}={value!r} cannot be saved in a state dict: use a number, a string or a tuple of them",
    )
    return float(value)


def parse_lr(lr: Any) -> float | Tensor:
    if not isinstance(lr, Tensor):
        return parse_non_negative("lr", lr)
    require(lr.numel() == 1, f"lr must be a number or a one-element tensor, got {lr.numel()} elements")
    parse_non_negative("lr", lr.item())
    return lr


def parse_non_negative(name: str, value: Any) -> float:
    validation.check_positive(name, value, or_zero=True)
    return float(value)


def parse_decay_rate(name: str, value: Any) -> float:
    validation.check_fraction(name, value, or_zero=True)
    return float(value)


def parse_bool(name: str, value: Any) -> bool:
    require(value in (True, False), f"{name} must be a bool, got {value!r}")
    return bool(value)


class BaseUpdater:
    """Updates `param_groups[index]` with `_analyses[index]`. A subclass provides both."""

    param_groups: list[ParamGroup]
    state: defaultdict[Tensor, Any]
    count_key = STEP_COUNT_KEY  # the key of the step count in a parameter's state
    _analyses: dict[int, RuleAnalysis]
    _traces: TraceCache
    # For rules that are not elementwise: by parameter and `RuleAnalysis.state_names`, its own state names.
    _state_names: dict[tuple[Tensor, tuple[str, ...]], tuple[str, ...]]
    _stores_step_counts: ClassVar[bool] = True

    def _get_state_key(self, name: str) -> str:
        """Return the key under which a parameter's state stores the rule's state `name`."""
        return name

    def _step_without_autograd(self) -> None:
        # Inference mode saves 10% of a tiny model's step on the CPU. Tensor subclasses may not support it.
        groups = self.param_groups
        is_plain = all(type(p) in PLAIN_TENSOR_TYPES and p.is_cpu for g in groups for p in g["params"])
        with torch.inference_mode() if is_plain else torch.no_grad():
            self._step()

    def _step(self) -> None:
        groups = self.param_groups
        active = [[param for param in group["params"] if param.grad is not None] for group in groups]
        weight_count = sum([sum(map(Tensor.numel, weights)) for weights in active])
        updaters: list[tuple[Updater, Any]] = []
        inactive: Column = []
        reads_range = False
        for index, group in enumerate(groups):
            analysis = self._analyses[index]
            reads_range |= analysis.reads_range
            lr = group["lr"]
            if analysis.is_elementwise:
                for tensor_group in self._create_tensor_groups(active[index], analysis):
                    updater = select_updater(tensor_group, analysis, lr, weight_count, self._traces)
                    updaters.append((updater, lr))
            else:
                updaters += [(each, lr) for each in self._create_tensor_updaters(active[index], analysis)]
            if len(active[index]) < len(group["params"]):
                inactive += [param for param in group["params"] if _is_inactive(param)]

        weight_range = None
        if reads_range:
            ranges = [updater.compute_range() for updater, _ in updaters]
            # Inactive weights are only read, so they also serve as placeholders for their gradients.
            for tensor_group in group_tensors([inactive, inactive], []):
                updater = select_updater(tensor_group, _SGD_ANALYSIS, 0.0, weight_count, self._traces)
                ranges.append(updater.compute_range())
            weight_range = tensor_groups.all_reduce_range(tensor_groups.merge_ranges(ranges), groups)
        for updater, lr in updaters:
            updater.step(lr, weight_range)

    def _create_tensor_updaters(self, weights: Column, analysis: RuleAnalysis) -> Iterator[Updater]:
        """Yield an updater for each nonempty tensor of `weights`, for a rule that is not elementwise."""
        for weight in filter(Tensor.numel, weights):
            if is_sharded(weight):
                raise UserError(
                    f"{get_rule_name(analysis.rule)} is not elementwise, so it needs whole tensors, and a "
                    "parameter is a DTensor: use DistributedDataParallel, or an elementwise rule"
                )
            if (key := (weight, analysis.state_names)) not in self._state_names:
                self._state_names[key] = self._initialize_state(self.state[weight], weight, analysis)
            tensor_analysis = replace(analysis, state_names=self._state_names[key])
            [tensor_group] = self._create_tensor_groups([weight], tensor_analysis)
            yield create_tensor_updater(tensor_group, tensor_analysis)

    def _create_tensor_groups(self, weights: Column, analysis: RuleAnalysis) -> list[TensorGroup]:
        """Increment the step counts, and group `weights` with their gradients and state."""
        gradients: list[Any] = [weight.grad for weight in weights]
        if {gradient.layout for gradient in gradients} != {torch.strided}:
            gradients = [gradient.to_dense() for gradient in gradients]  # a rule may move every weight
        if not (analysis.state_names or self._stores_step_counts):
            return group_tensors([weights, gradients], [])
        keys = [self._get_state_key(name) for name in analysis.state_names]
        required_keys = {*keys, self.count_key} if self._stores_step_counts else {*keys}
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state.keys() >= required_keys:
                self._initialize_state(state, weight, analysis)
        counts = [state[self.count_key] for state in states] if self._stores_step_counts else []
        if counts:
            torch._foreach_add_(counts, 1)
        state_columns = [[state[key] for state in states] for key in keys]
        return group_tensors([weights, gradients, *state_columns], counts)

    def _initialize_state(
        self, state: dict[str, Any], param: Tensor, analysis: RuleAnalysis
    ) -> tuple[str, ...]:
        """Add the missing entries to `state`, and return the rule's state names for `param`.

        They are created outside inference mode, so that users can modify them.
        """
        is_eager = not torch.compiler.is_compiling()
        with torch.inference_mode(False) if is_eager else nullcontext(), torch.no_grad():
            initial = create_state(analysis.rule, param)
            check_state_names(analysis.rule, initial, self.count_key)
            for name, tensor in initial.items():
                state.setdefault(self._get_state_key(name), tensor)
            if self._stores_step_counts:
                state.setdefault(self.count_key, create_step_count(param))
        return tuple(initial)


class RuleUpdater(BaseUpdater):
    """Updates like `RuleOptimizer`, without `torch.optim.Optimizer`, whose constructor imports the compiler.

    The caller may set each group's `lr` before each step. `state` maps a parameter to the rule's state,
    under the rule's own names, and to its step count under `count_key`.

    Args:
        parameters: Tensors, or dicts with `params` and optionally their own `lr` and `rule`.
            A tensor whose `.grad` is None is skipped.
        rule: The update rule. The caller must have checked its contract.
        lr: The learning rate.
        total_steps: The count at which `step.progress` is 1.
    """

    def __init__(
        self, parameters: Iterable[Any], rule: Rule, lr: float | Tensor, total_steps: int | None
    ) -> None:
        items = list(parameters)
        groups = items if items and isinstance(items[0], dict) else [{"params": items}]
        self.param_groups = [{"lr": lr, **group, "params": list(group["params"])} for group in groups]
        self.state, self._analyses, self._traces = defaultdict(dict), {}, TraceCache()
        self._state_names = {}
        for index, group in enumerate(self.param_groups):
            check_real_parameters(param for param in group["params"] if param.requires_grad)
            self._analyses[index] = get_analysis(group.get("rule", rule), total_steps)
        while any(self.count_key in analysis.state_names for analysis in self._analyses.values()):
            self.count_key += "_"

    def step(self) -> None:
        """Update the parameters in place, and leave `.grad` unchanged."""
        self._step_without_autograd()


def check_state_names(rule: Rule, names: Iterable[str], count_key: str) -> None:
    if count_key in names:
        name = get_rule_name(rule)
        raise UserError(f"{name} has a state named {count_key}, which is a reserved key: rename it")


def check_real_parameters(parameters: Iterable[Tensor]) -> None:
    """Raise UserError if a parameter is complex."""
    require(
        not any(parameter.dtype.is_complex for parameter in parameters),
        "params has a complex parameter, and a rule needs real numbers: "
        "store it as torch.view_as_real gives it, or give it to another optimizer",
    )


def _is_inactive(param: Tensor) -> bool:
    """Return whether `param` is trainable and has no gradient. A lazy parameter has no values yet."""
    return param.grad is None and param.requires_grad and not torch.nn.parameter.is_lazy(param)
