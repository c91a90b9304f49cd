"""Converts between an optimizer's specification, its tuned hyperparameters and its rule."""

import inspect
from dataclasses import replace
from functools import lru_cache
from numbers import Real
from typing import Any

from fracbp.config.optimizer import (
    BuiltInOptimizerSpec,
    CustomOptimizerSpec,
    GradientOptimizerSpec,
    OptimizerSpec,
    Range,
    is_auto,
    parse_tuning_range,
)
from fracbp.config.user_code import UserCode, freeze_options
from fracbp.errors import UserError, attribute_to_user_code, require
from fracbp.rules import Adam, Caputo, Grunwald, Momentum, RMSprop, Rule, WeightDecay, chain
from fracbp.rules.contract import check_contract
from fracbp.rules.fields import get_hyperparameters, get_rule_name, get_tunable_ranges, replace_rule_fields

# Ranges of the built-in hyperparameters, and of a torch.optim class's keywords with the same names.
_DEFAULT_RANGES = get_tunable_ranges(chain(Caputo(), Grunwald(), Momentum(), Adam(), WeightDecay())) | {
    "adam_eps": Range(1e-10, 1e-3, Adam.eps)
}


def get_rule(spec: OptimizerSpec) -> Rule | None:
    """Return the rule of `spec`, or None for a `torch.optim` class or a Bayesian optimizer."""
    if isinstance(spec, BuiltInOptimizerSpec):
        return _create_built_in_rule(spec)
    return spec.code.obj if isinstance(spec, CustomOptimizerSpec) and spec.is_rule else None


@lru_cache(maxsize=4096)
def _create_built_in_rule(spec: BuiltInOptimizerSpec) -> Rule:
    """Return the chain for `spec`, without identity transforms."""
    transforms: list[Rule] = []
    if spec.alpha != 1 or spec.blend == "sum" or spec.final_alpha not in (None, 1):
        variants = spec.terminal, spec.eps, spec.lag, spec.final_alpha
        transforms.append(Caputo(spec.alpha, spec.direction, spec.blend, *variants))
    if spec.order is not None and spec.memory is not None:
        transforms.append(Grunwald(spec.order, spec.memory))
    decay = [WeightDecay(spec.weight_decay)] if spec.weight_decay else []
    beta2 = {} if spec.beta2 is None else {"beta2": spec.beta2}
    if spec.rule in ("adam", "adamw"):
        beta1 = {} if spec.momentum is None else {"beta1": spec.momentum}
        eps = {} if spec.adam_eps is None else {"eps": spec.adam_eps}
        adam = Adam(**beta1, **beta2, **eps)
        return chain(*transforms, adam, *decay) if spec.rule == "adamw" else chain(*transforms, *decay, adam)
    transforms += decay
    if spec.rule == "rmsprop":
        transforms.append(RMSprop(**beta2))
    if spec.momentum:
        transforms.append(Momentum(spec.momentum, spec.nesterov))
    return chain(*transforms)


def create_optimizer_spec(optimizer: Any, /, name: str | None = None, **settings: Any) -> CustomOptimizerSpec:
    """Return the spec of a rule, a rule or `torch.optim` class, or a `partial` or `UserCode` of one.

    `settings` holds `lr` and overrides of the rule's fields or the class's keywords. Each may be `auto`.
    """
    code = optimizer if isinstance(optimizer, UserCode) else UserCode.from_object(optimizer)
    definition = code.definition
    if isinstance(definition, type) and issubclass(definition, Rule):
        return _create_rule_spec(code, name, settings)
    keywords = code.keywords | settings
    auto = _get_auto_settings(keywords)
    code.replace_options(**dict(auto))  # raises for an unknown name
    keywords = {key: value for key, value in keywords.items() if key not in dict(auto)}
    parameters = inspect.signature(definition).parameters
    accepts_lr = "lr" in parameters or any(item.kind is item.VAR_KEYWORD for item in parameters.values())
    lr = keywords.pop("lr", "auto")
    require(accepts_lr or lr == "auto", f"{code.target} has no lr parameter: remove optimizer.lr")
    code = replace(UserCode.from_object(definition), target=code.target).replace_options(**keywords)
    name = name or definition.__name__
    lr = lr if accepts_lr else None
    return CustomOptimizerSpec(name, lr=lr, code=code, is_rule=False, options=code.options, auto=auto)


def _get_auto_settings(settings: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    return tuple(sorted((key, value) for key, value in settings.items() if key != "lr" and is_auto(value)))


def _create_rule_spec(code: UserCode, name: str | None, settings: dict[str, Any]) -> CustomOptimizerSpec:
    auto = _get_auto_settings(settings)
    changes = {key: value for key, value in settings.items() if key != "lr" and not is_auto(value)}
    with attribute_to_user_code(f"the rule {code.target}"):
        if isinstance(code.obj, Rule):
            rule = replace_rule_fields(code.obj, changes) if changes else code.obj
        else:
            rule = code.replace_options(**changes)()
        check_contract(rule)
    fields = get_hyperparameters(rule)
    replace_rule_fields(rule, {key: fields.get(key) for key, _ in auto})  # raises for an unknown name
    for reserved in ("lr", "name"):
        require(
            reserved not in fields,
            f"{get_rule_name(rule)} has a hyperparameter {reserved}, which is a reserved name: rename it",
        )
    return CustomOptimizerSpec(
        name or get_rule_name(rule),
        lr=settings.get("lr", "auto"),
        code=replace(UserCode.from_object(rule), target=code.target),
        is_rule=True,
        options=freeze_options(code.target, fields),
        auto=auto,
    )


def get_tuning_ranges(spec: GradientOptimizerSpec) -> dict[str, Range]:
    declared_ranges = _DEFAULT_RANGES
    if isinstance(spec, CustomOptimizerSpec) and spec.is_rule:
        declared_ranges = get_tunable_ranges(spec.code.obj)
    ranges = {}
    for name, text in spec.auto_fields.items():
        if bounds := parse_tuning_range(name, text):
            low, high = bounds
        elif name in declared_ranges:
            low, high = declared_ranges[name].low, declared_ranges[name].high
        else:
            raise UserError(f"optimizer.{name} has no tuning range: set one, like {name}=auto:0.1:0.9")
        ranges[name] = Range(low, high, _get_default_value(spec, name))
    return ranges


def _get_default_value(spec: GradientOptimizerSpec, name: str) -> float | None:
    if not isinstance(spec, CustomOptimizerSpec):
        return _DEFAULT_RANGES[name].default if name in _DEFAULT_RANGES else None
    if spec.is_rule:
        value = get_hyperparameters(spec.code.obj)[name]
    else:
        parameter = inspect.signature(spec.code.definition).parameters.get(name)
        value = parameter and parameter.default
    return float(value) if isinstance(value, Real) else None


def replace_hyperparameters(spec: GradientOptimizerSpec, values: dict[str, float]) -> GradientOptimizerSpec:
    """Return `spec` with `values`, which must cover all of its `auto` fields."""
    if not values:
        return spec
    if not isinstance(spec, CustomOptimizerSpec):
        return replace(spec, **values)  # type: ignore[arg-type]
    if not spec.is_rule:
        code = spec.code.replace_options(**values)
        return replace(spec, code=code, options=code.options, auto=())
    rule = replace_rule_fields(spec.code.obj, values)
    code = replace(UserCode.from_object(rule), target=spec.code.target)
    options = freeze_options(code.target, get_hyperparameters(rule))
    return replace(spec, code=code, options=options, auto=()).replace_digests(spec.code.digests)
