"""Reads and replaces a rule's hyperparameters, and the float fields that may vary within a batch."""

import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import Field, fields, is_dataclass, replace
from functools import wraps
from itertools import repeat
from typing import Any, cast

from fracbp.caching import cache_per_call
from fracbp.config.fingerprint import get_stored_name
from fracbp.config.optimizer import Range
from fracbp.errors import require
from fracbp.rules.base import Chain, Rule, get_transforms

FLOAT_TUPLE = "is_float_tuple"  # in a field's metadata: each item of its tuple counts as a float field


def is_built_in(rule: Rule) -> bool:
    """Return whether the rule runs no user code. A user's subclass of a built-in rule is user code."""
    is_built_in_class = type(rule).__module__.startswith("fracbp.rules.")
    return is_built_in_class and (not isinstance(rule, Chain) or all(map(is_built_in, rule.links)))


def get_rule_key(value: Any) -> Hashable:
    """Return a key of a rule's classes and fields. Unlike `==`, it separates 1, 1.0 and True.

    It covers `compare=False` fields and what `__post_init__` stores, but no global that the rule reads.
    """
    if isinstance(value, float):
        return value.hex(), type(value).__name__
    if isinstance(value, tuple):
        return type(value), *map(get_rule_key, value)
    if is_dataclass(value) and not isinstance(value, type):
        attributes = {item.name: getattr(value, item.name) for item in fields(value)}
        return type(value), *map(get_rule_key, (attributes | getattr(value, "__dict__", {})).values())
    return (type(value), value) if isinstance(value, Hashable) else id(value)


def cache_per_rule[Function: Callable[..., Any]](function: Function) -> Function:
    """Memoise a function of a rule and positional arguments by `get_rule_key`, for one API call."""

    @cache_per_call
    def call_cached(key: Hashable, rule: Rule, *arguments: Hashable) -> Any:
        return function(rule, *arguments)

    @wraps(function)
    def call_with_key(rule: Rule, *arguments: Hashable) -> Any:
        return call_cached(get_rule_key(rule), rule, *arguments)

    return cast("Function", call_with_key)


def get_hyperparameters(rule: Rule) -> dict[str, Any]:
    """Return each field's value. A name that several transforms share is prefixed: `adam_eps`."""
    transforms = get_transforms(rule)
    locations = _locate_fields(transforms)
    return {key: getattr(transforms[index], name) for key, (index, name) in locations.items()}


def replace_rule_fields(rule: Rule, changes: dict[str, Any]) -> Rule:
    """Return `rule` with the hyperparameters in `changes`, validated by its constructor."""
    transforms = list(get_transforms(rule))
    locations = _locate_fields(transforms)
    transform_changes: list[dict[str, Any]] = [{} for _ in transforms]
    for key, value in changes.items():
        field_names = ", ".join(locations) or "none"
        require(
            key in locations,
            f"{get_rule_name(rule)} has no hyperparameter {key}: its hyperparameters are {field_names}",
        )
        index, name = locations[key]
        if get_rule_key(value) != get_rule_key(getattr(transforms[index], name)):
            transform_changes[index][name] = value
    # `replace` would reset an InitVar, so an unchanged transform is reused.
    pairs = zip(transforms, transform_changes, strict=True)
    changed = [replace(transform, **overrides) if overrides else transform for transform, overrides in pairs]
    return replace(rule, links=tuple(changed)) if isinstance(rule, Chain) else changed[0]


def get_tunable_ranges(rule: Rule) -> dict[str, Range]:
    """Return the range of each hyperparameter that is declared `tunable`."""
    transforms = get_transforms(rule)
    ranges = {}
    for key, (index, name) in _locate_fields(transforms).items():
        item = transforms[index].__dataclass_fields__[name]
        if "range" in item.metadata:
            low, high = item.metadata["range"]
            ranges[key] = Range(low, high, item.default)  # type: ignore[arg-type]
    return ranges


def list_unset_hyperparameters(rule: Rule) -> list[str]:
    """Return the `tunable` hyperparameters for which the constructor was given no value: see `tunable`."""
    transforms, names = get_transforms(rule), []
    locations = _locate_fields(transforms)
    for key in get_tunable_ranges(rule):
        index, name = locations[key]
        kind = type(transforms[index])
        # cloudpickle gives the constructor of a class its own copy of each default.
        defaults = [each.default for each in inspect.signature(kind).parameters.values()]
        defaults.append(kind.__dataclass_fields__[name].default)
        if any(getattr(transforms[index], name) is default for default in defaults):
            names.append(key)
    return names


def get_rule_name(rule: Rule) -> str:
    return "+".join(_get_class_name(transform) for transform in get_transforms(rule)) or "SGD"


def _get_class_name(transform: Rule) -> str:
    return get_stored_name(type(transform)).rpartition(".")[2]


def _locate_fields(transforms: Iterable[Rule]) -> dict[str, tuple[int, str]]:
    """Map each hyperparameter name to its transform's index and its field name."""
    entries = [
        (index, _get_class_name(transform).lower(), item.name)
        for index, transform in enumerate(transforms)
        for item in fields(transform)
        if item.init
    ]
    name_counts = Counter(name for _, _, name in entries)
    qualified_counts = Counter((class_name, name) for _, class_name, name in entries)
    locations = {}
    for index, class_name, name in entries:
        key = name
        if qualified_counts[class_name, name] > 1:
            key = f"{class_name}{index}_{name}"
        elif name_counts[name] > 1:
            key = f"{class_name}_{name}"
        locations[key] = index, name
    return locations


def get_float_fields(rule: Rule) -> list[float]:
    """Return the values of the float fields, in a fixed order."""
    return [
        float(value)
        for transform in get_transforms(rule)
        for item in fields(transform)
        for value in _list_float_values(transform, item)
    ]


def replace_float_fields(rule: Rule, values: Iterable[Any]) -> Rule:
    """Return `rule` with `values`, such as tensors, in its float fields, without validation.

    Attributes that were derived from the fields are not copied, since they would be stale.
    """
    remaining = iter(values)
    transforms = [_copy_with_values(transform, remaining) for transform in get_transforms(rule)]
    return replace(rule, links=tuple(transforms)) if isinstance(rule, Chain) else transforms[0]


def get_rule_structure(rule: Rule) -> Rule:
    """Return a key that is equal for rules that differ only in float fields. It is not a usable rule."""
    return replace_float_fields(rule, repeat(0.0))


def _copy_with_values(transform: Rule, values: Iterator[Any]) -> Rule:
    copy = object.__new__(type(transform))
    for item in fields(transform):
        value = getattr(transform, item.name)
        if replacements := tuple(next(values) for _ in _list_float_values(transform, item)):
            value = replacements if FLOAT_TUPLE in item.metadata else replacements[0]
        object.__setattr__(copy, item.name, value)
    return copy


def _list_float_values(transform: Rule, item: Field[Any]) -> tuple[float, ...]:
    value = getattr(transform, item.name)
    if FLOAT_TUPLE in item.metadata:
        return value
    return (value,) if isinstance(value, float) or (type(value) is int and "float" in str(item.type)) else ()
