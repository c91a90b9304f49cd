"""Reads the text of values as Hydra and OmegaConf do: literals, sweeps and interpolations."""

__lazy_modules__ = [
    "hydra.core.override_parser.overrides_parser",
    "hydra.core.override_parser.types",
    "hydra.errors",
]

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from os import PathLike
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from fracbp.errors import UserError, require

MAX_SWEEP_VALUE_COUNT = 100_000

# These follow Hydra's OverrideLexer.g4. Hydra's parser is slow to import, so plain tokens bypass it.
_PLAIN_TOKEN = re.compile(r"[\w./:+-]+", re.ASCII)
_OVERRIDE_SYNTAX = re.compile(r"""[][{}()'"\\]""")
_UNSIGNED = r"(?:0|[1-9](?:_?\d)*)"
_DIGITS = r"\d(?:_?\d)*"
_DECIMAL = rf"(?:{_UNSIGNED}\.|{_UNSIGNED}?\.{_DIGITS})"
_INTEGER = re.compile(rf"[+-]?{_UNSIGNED}")
_FLOAT = re.compile(rf"[+-]?(?:{_DECIMAL}|(?:{_UNSIGNED}|{_DECIMAL})e[+-]?{_DIGITS}|inf|nan)", re.IGNORECASE)
_CONSTANTS = {"true": True, "false": False, "null": None}


def parse_value(text: str) -> Any:
    """Return the value of the override `key=TEXT`, or `text` itself if that is not one valid value."""
    if _PLAIN_TOKEN.fullmatch(text):
        if _INTEGER.fullmatch(text):
            return int(text)
        return float(text) if _FLOAT.fullmatch(text) else _CONSTANTS.get(text.lower(), text)
    if text == text.strip() and not _OVERRIDE_SYNTAX.search(text):  # such as a label of several words
        return text
    try:
        override = _parse_override("key", text)
    except UserError:
        return text
    return text if override.is_sweep_override() else override.value()


def parse_sweep(key: str, text: str, list_options: Callable[[str], list[str]]) -> list[Any]:
    """Return the values that `key=TEXT` sweeps over. `list_options(key)` supplies those of a `glob`."""
    tokens: Iterable[str] = text.split(",")
    if not all(map(_PLAIN_TOKEN.fullmatch, tokens)):
        override = _parse_override(key, text)
        if not override.is_sweep_override():
            return [override.value()]
        require(override.is_discrete_sweep(), f"{key}={text} has no list of values: list them")
        if isinstance(pattern := override.value(), Glob):
            return pattern.filter(list_options(key))
        tokens = islice(override.sweep_string_iterator(), MAX_SWEEP_VALUE_COUNT + 1)
    values = list(map(parse_value, tokens))
    require(
        len(values) <= MAX_SWEEP_VALUE_COUNT,
        f"{key}={text} has more than {MAX_SWEEP_VALUE_COUNT:,} values: use fewer",
    )
    return values


def _parse_override(key: str, text: str) -> Any:
    try:
        return OverridesParser.create().parse_overrides([f"{key}={text}"])[0]
    except HydraException as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{key}={text} is not a valid override ({cause}): correct it, or quote it") from None


def parse_option(key: str, text: str, accepted_types: set[type]) -> Any:
    """Return the value of an option that was given as `text`.

    A parameter that accepts text keeps it, unless it also accepts the parsed value: for `str | None`,
    "null" is None and "12" stays text. Empty `accepted_types` accept any value.
    """
    value = parse_value(text)
    require(
        accepted_types - {NoneType} != {bool} or text.lower() not in ("yes", "no", "on", "off"),
        f"{key} must be a bool, got {text!r}: use true or false",
    )
    other_types = {each for each in accepted_types if not issubclass(each, str | PathLike)}
    if other_types == accepted_types:
        return value
    equivalents = {int: (int, float), list: (list, tuple)}.get(type(value), (type(value),))
    if isinstance(value, bool):  # which is also an int
        return value if bool in other_types else text
    with suppress(TypeError):  # a Protocol or a TypedDict supports no subclass check
        if not isinstance(value, str) and any(issubclass(each, tuple(other_types)) for each in equivalents):
            return value
    return text


def get_accepted_types(definition: Callable[..., Any], name: str) -> set[type]:
    """Return the types of the annotation and the default of parameter `name`. Empty if it has neither."""
    for owner in getattr(definition, "__mro__", [definition]):  # `**kwargs` may pass it to a base class
        try:
            parameter = inspect.signature(owner).parameters[name]
        except (KeyError, ValueError):  # a builtin may have no signature
            continue
        module = sys.modules.get(getattr(owner, "__module__", ""))
        namespace = getattr(owner, "__globals__", getattr(module, "__dict__", {}))
        types = set(expand_annotation(parameter.annotation, namespace))
        if parameter.default is not parameter.empty:
            types.add(type(parameter.default))
        return types if types != {NoneType} else set()
    return set()


def expand_annotation(annotation: Any, namespace: dict[str, Any] | None = None) -> Iterator[type]:
    """Yield the classes that `annotation` admits. A string annotation is evaluated in `namespace`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, str):
        try:
            evaluated = eval(annotation, dict(namespace or {}))  # as `typing.get_type_hints` does
        except (NameError, SyntaxError, TypeError, AttributeError):  # such as a name for type checkers only
            return
        yield from expand_annotation(evaluated, namespace)
    elif isinstance(annotation, TypeAliasType):
        yield from expand_annotation(annotation.__value__, namespace)
    elif origin is Literal:
        yield from map(type, arguments)
    elif origin in (Union, UnionType, Annotated):
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from expand_annotation(argument, namespace)
    elif isinstance(origin or annotation, type) and annotation not in (Any, object, inspect.Parameter.empty):
        yield origin or annotation


_INTERPOLATION = re.compile(r"\$\{ *([^${}]*?) *\}")
_REFERENCE = re.compile(r"(?P<dots>\.*)(?P<key>\w+(?:\.\w+)*)")
_ENVIRONMENT = re.compile(r"oc\.env: *(?P<name>\w+)(?: *, *(?P<default>[\w./~-]+))?")

_SINCE_REVISION = re.compile(r"since_revision: *(?P<revision>\d+) *, *(?P<new>[\w.]+) *, *(?P<old>[\w.]+)")


@dataclass
class Interpolator:
    """Resolves `${KEY}`, `${oc.env:NAME,DEFAULT}`, `${recipe:KEY}` and `${since_revision:N,NEW,OLD}`.

    The results are those of OmegaConf.
    """

    file_values: Mapping[str, Any]
    given_values: Mapping[str, Any]  # the caller's, which win and are taken literally
    get_recipe_value: Callable[[str], Any]
    get_revised_value: Callable[[int, Any, Any], Any]
    _pending_keys: list[str] = field(default_factory=list)

    def resolve_key(self, key: str) -> Any:
        if key in self.given_values:
            return self.given_values[key]
        require(key not in self._pending_keys, f"{key} refers to itself through ${{...}}: give it a value")
        self._pending_keys.append(key)
        value = self._resolve_value(self.file_values[key], key)
        self._pending_keys.pop()
        return value

    def _resolve_value(self, value: Any, key: str, depth: int = 0) -> Any:
        """`depth` counts the containers between the setting `key` and `value`."""
        if isinstance(value, list):
            return [self._resolve_value(item, key, depth + 1) for item in value]
        if isinstance(value, dict):
            return {name: self._resolve_value(item, key, depth + 1) for name, item in value.items()}
        if not isinstance(value, str) or "${" not in value:
            return value
        is_supported = "\\" not in value and "${" not in _INTERPOLATION.sub("", value)
        require(is_supported, _describe_unsupported_interpolation(key, value))
        if match := _INTERPOLATION.fullmatch(value):
            return self._evaluate(match[1], key, depth)
        return _INTERPOLATION.sub(lambda match: str(self._evaluate(match[1], key, depth)), value)

    def _evaluate(self, expression: str, key: str, depth: int) -> Any:
        if expression.startswith("recipe:"):
            return self.get_recipe_value(expression.removeprefix("recipe:"))
        if match := _SINCE_REVISION.fullmatch(expression):
            values = (None if text == "null" else text for text in (match["new"], match["old"]))
            return self.get_revised_value(int(match["revision"]), *values)
        if match := _ENVIRONMENT.fullmatch(expression):
            name, default = match["name"], match["default"]
            require(name in os.environ or default, f"{key} needs the environment variable {name}: set it")
            return os.environ.get(name, None if str(default).lower() == "null" else default)
        target = None
        if match := _REFERENCE.fullmatch(expression):
            level_count = len(match["dots"]) - depth  # each leading dot leaves one container
            if not match["dots"]:
                target = match["key"]
            elif 0 < level_count <= key.count(".") + 1:
                target = ".".join([*key.split(".")[:-level_count], match["key"]])
        require(
            target in self.file_values or target in self.given_values,
            _describe_unsupported_interpolation(key, f"${{{expression}}}"),
        )
        return self.resolve_key(str(target))


def _describe_unsupported_interpolation(key: str, text: str) -> str:
    return (
        f"conf/ sets {key} to {text}, which the Python API cannot resolve: "
        "refer to one setting, like ${train.epochs}, or use the command"
    )
