"""`RuleOptimizer`, which implements the `torch.optim` interface for any rule."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from fracbp.config import validation
from fracbp.errors import UserError, require
from fracbp.kernels.updaters.traces import TraceCache
from fracbp.optim.updater import (
    SCALAR_TYPES,
    STEP_COUNT_KEY,
    BaseUpdater,
    ParamGroup,
    check_real_parameters,
    check_state_names,
    convert_option,
    get_rule_options,
    parse_lr,
    restore_state,
)
from fracbp.rules import Rule
from fracbp.rules.analysis import analyze_rule
from fracbp.rules.contract import check_contract
from fracbp.rules.fields import (
    get_hyperparameters,
    get_rule_key,
    is_built_in,
    replace_rule_fields,
)

# Groups with equal options share an analysis, and so its trace and coefficients. Options are plain numbers.
_analyze_built_in_rule = lru_cache(maxsize=256)(analyze_rule)


class RuleOptimizer(BaseUpdater, torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that applies a `fracbp.rules.Rule`.

    The rule's hyperparameters are options of each parameter group, which a scheduler may change.
    `step.least` and `step.greatest` cover the finite values of all trainable parameters, in every group
    and on every rank. `step.count` is per parameter, as in `torch.optim`.
    Example: `RuleOptimizer(model.parameters(), chain(Grunwald(0.3), Momentum()), lr=1e-3)`.

    Args:
        params: Parameters, named parameters or parameter groups.
        rule: A `Rule` instance, which supplies the default options.
        lr: The learning rate, as a number or a tensor of one element.
        total_steps: The count at which `step.progress` is 1. Required if the rule reads that.
    """

    _stored_name = "fracbp.optim.optimizer.RuleOptimizer"

    def __init__(
        self, params: ParamsT, rule: Rule, lr: float | Tensor, *, total_steps: int | None = None
    ) -> None:
        require(isinstance(rule, Rule), f"rule must be a Rule instance like Momentum(), got {rule!r}")
        check_contract(rule, cached=False)
        self.rule = rule
        self._initialize_groups(params, {"lr": lr, "total_steps": total_steps} | get_rule_options(rule))

    def _initialize_groups(self, params: ParamsT, defaults: ParamGroup) -> None:
        self._reset_analyses(defaults)
        super().__init__(params, defaults | self._validate_options(defaults))

    def _create_rule(self, options: ParamGroup) -> Rule:
        changes = {name: options[name] for name in options if name != "total_steps"}
        return replace_rule_fields(self.rule, changes)

    def _validate_options(self, group: ParamGroup) -> ParamGroup:
        """Validate the options of `group`, and return them in the types that a state dict stores."""
        total = convert_option("total_steps", group["total_steps"])
        if total is not None:
            validation.check_integer("total_steps", total, 1)
        overrides = {
            name: convert_option(name, group[name])
            for name in get_hyperparameters(self.rule)
            if name in group
        }
        unstorable = ", ".join(overrides.keys() - get_rule_options(self.rule).keys())
        require(
            not unstorable, f"{unstorable} cannot differ between groups, since a state dict cannot hold it"
        )
        rule = self._create_rule(overrides)
        if (key := (get_rule_key(rule), total)) not in self._checked_rules:
            check_contract(rule, cached=False)
            check_state_names(rule, analyze_rule(rule, total).state_names, STEP_COUNT_KEY)
            self._checked_rules.add(key)
        return {"lr": parse_lr(group["lr"]), "total_steps": total} | get_rule_options(rule)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: value for name, value in vars(self).items() if name == "rule"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset_analyses(self.defaults)

    def _reset_analyses(self, defaults: ParamGroup) -> None:
        self._analyses, self._state_names = {}, {}
        self._traces = TraceCache()
        self._checked_rules: set[Hashable] = set()
        self._analyzed_options: dict[int, ParamGroup] = {}  # the options from which each analysis was created
        # Torch adds `differentiable` to the defaults on loading.
        self._option_names = [name for name in defaults if name not in ("lr", "differentiable")]

    def add_param_group(self, param_group: ParamGroup) -> None:
        if isinstance(param_group, dict):  # torch rejects anything else
            param_group.update(self._validate_options(self.defaults | param_group))
        super().add_param_group(param_group)
        try:
            check_real_parameters(param_group["params"])
        except UserError:
            self.param_groups.pop()
            raise

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load `state_dict` as torch does, but keep the state of half-precision parameters in float32.

        Options are not validated: a scheduler may have set a value that the constructor would reject.
        """
        states = {}

        def extract_state(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            remaining = dict(saved["state"])
            for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=False):
                missing = ", ".join(sorted({"lr", *self._option_names} - saved_group.keys()))
                require(not missing, f"state_dict lacks {missing}: load one saved by the same optimizer")
                options = {name: saved_group[name] for name in self._option_names}
                create_rule = partial(self._create_rule, options)
                for param, key in zip(group["params"], saved_group["params"], strict=False):
                    if key in remaining:
                        items = remaining.pop(key).items()
                        states[param] = {
                            name: restore_state(name, value, param, create_rule) for name, value in items
                        }
            return saved | {"state": remaining}

        with (
            self.register_load_state_dict_pre_hook(extract_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Any]) -> Any: ...

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Perform one step, and return the loss from `closure`, if given. `.grad` is not modified."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            from fracbp.optim import compile

            # Branch here: the compiler would run a helper function with a graph break eagerly.
            with torch.no_grad():
                if compile.can_trace_groups(self) and compile.can_trace_analyses(self):
                    self._step()
                else:
                    compile.step_outside_graph(self)
            return loss

        self._update_analyses()
        self._step_without_autograd()
        return loss

    def _update_analyses(self) -> None:
        """Recreate the analysis of each group whose options changed. Schedulers change them in place."""
        for index, group in enumerate(self.param_groups):
            options = {name: group[name] for name in self._option_names}
            if not SCALAR_TYPES.issuperset(map(type, options.values())):
                options = {name: convert_option(name, value) for name, value in options.items()}
            if self._analyzed_options.get(index) != options:
                rule, total = self._create_rule(options), options.get("total_steps")
                if is_built_in(rule):
                    self._analyses[index] = _analyze_built_in_rule(rule, total)
                else:
                    self._analyses[index] = analyze_rule(rule, total, self._analyses.get(index))
                self._analyzed_options[index] = options
