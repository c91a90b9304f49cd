"""Builds a job's spec from raw settings, for the Python API and the command."""

__lazy_modules__ = ["fracbp.config.task_builder", "numpy", "torch", "torch.optim"]

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Integral
from types import NoneType
from typing import Any, get_args

import numpy as np
from torch import nn
from torch.optim import Optimizer

from fracbp.config import validation
from fracbp.config.data import (
    DataSpec,
    SurfaceSpec,
    TableSpec,
    get_default_preparation,
)
from fracbp.config.job import AutoRepeatsJobSpec, BayesSpec, EvidenceSpec, HMCSpec, JobSpec, SearchSpec
from fracbp.config.loader import (
    compose_files,
    flatten_settings,
    get_schema_defaults,
    list_group_options,
    list_groups,
)
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import (
    ORDINARY,
    RULES,
    BuiltInOptimizerSpec,
    OptimizerSpec,
    describe_missing_order,
    is_ordinary,
)
from fracbp.config.parsing import (
    Interpolator,
    expand_annotation,
    get_accepted_types,
    parse_option,
    parse_sweep,
)
from fracbp.config.recipe import compute_data_recipe, fit_batch_size
from fracbp.config.revisions import DATA_AS_GIVEN, FIRST_REVISION, LATEST_REVISION, REVISION_KEY
from fracbp.config.task import TaskSpec
from fracbp.config.task_builder import (
    compute_task_recipe,
    create_task_spec,
    find_ignored_settings,
    remove_width_search,
)
from fracbp.config.trial import TrainSpec
from fracbp.config.user_code import UserCode, import_target
from fracbp.errors import UserError, require
from fracbp.tasks.base import Task

TARGET = "_target_"  # a dotted name, or from Python the object itself
ORDER_KEYS = tuple(f"optimizer.{name}" for name in ORDINARY)
_OBJECT_GROUPS = ("optimizer", "model", "dataset", "task")
_BOOL_WORDS = {"yes": True, "y": True, "on": True, "no": False, "n": False, "off": False}


class InapplicableSettingError(UserError):
    """The settings `keys` do not apply to this job, though they may to another job of its sweep."""

    def __init__(self, message: str, keys: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.keys = set(keys)


@dataclass
class CustomOptimizer:
    """The settings of `optimizer=custom`. Any other key is passed to the rule or the class."""

    _target_: str
    name: str | None = None
    lr: Any = "auto"


@dataclass
class CustomData:
    """The settings of `dataset=custom`. Any other key is passed to the function."""

    _target_: str
    test: float | None = None
    validation: float | None = None
    task: str = "auto"
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    group: str | None = None
    time: str | None = None


@dataclass
class CustomTask:
    """The settings of `task=custom`. Any other key is passed to the function that returns the task."""

    _target_: str


# The files under conf/, a user's included, name these as /schema/NAME, so a key outlives its class's name.
SCHEMAS: dict[str, type] = {
    "JobSpec": JobSpec,
    "ModelSpec": ModelSpec,
    "TrainSpec": TrainSpec,
    "SearchSpec": SearchSpec,
    "DataSpec": DataSpec,
    "SurfaceSpec": SurfaceSpec,
    "TableSpec": TableSpec,
    "CustomData": CustomData,
    "CustomTask": CustomTask,
    "GradientSpec": BuiltInOptimizerSpec,
    "EvidenceSpec": EvidenceSpec,
    "HMCSpec": HMCSpec,
    "CustomOptimizer": CustomOptimizer,
}


@dataclass
class RawSettings:
    """One job's settings as a front end supplies them, before any conversion."""

    get_schema: Callable[[str], type | None]  # of a top-level key; None unless it is a group
    resolve_key: Callable[[str], Any]  # returns a value, or a group's dict, with interpolations resolved
    get_unresolved_value: Callable[[str], Any]
    given_keys: Collection[str] = ()  # those that the user has set
    python_keys: Collection[str] = ()  # those whose values neither Hydra nor YAML has parsed
    parts: dict[str, Any] = field(default_factory=dict)  # by top-level key, what is already built


class Builder:
    """Builds specs. A sweep uses one builder, so that its data are loaded once."""

    def __init__(self, stored_protocol: Mapping[str, Any] | None = None) -> None:
        self.stored_protocol = stored_protocol or {}  # of the directory being continued: see `read_protocol`
        self._data_specs: dict[str, tuple[Any, DataSpec]] = {}
        self._recipes: dict[tuple[DataSpec, str, int], dict[str, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the cached data: Hydra's launchers pickle OmegaConf's resolvers, and so this, for each job."""
        return Builder, (self.stored_protocol,)

    def build_job(self, raw: RawSettings, names: Iterable[str]) -> JobSpec:
        """Build the spec from the top-level keys `names` of `raw`."""
        # A task is the job's `dataset`: see `_get_part`.
        parts = {name: self._get_part(raw, name) for name in names if name != "task"}
        if parts.get("repeats") == "auto":
            spec = _create_spec(AutoRepeatsJobSpec, parts | {"repeats": 1})
        else:
            spec = _create_spec(JobSpec, parts)
        if spec.task is not None:
            for key, reason in find_ignored_settings(spec, raw.given_keys).items():
                message = f"{key} would be ignored, as {spec.task.subject} {reason}: drop it"
                raise InapplicableSettingError(message, [key])
            return remove_width_search(spec)
        for key in raw.given_keys:
            if spec.model.code is not None and key in ("model.activation", "model.depth", "model.bins"):
                message = f"{key} would be ignored, as {spec.model.label} decides that: drop it"
                raise InapplicableSettingError(message, [key])
        return spec

    def get_recipe_value(self, raw: RawSettings, key: str) -> Any:
        """Return the value of ${recipe:KEY}."""
        has_own_batch_size = not _has_recipe_value(raw, "train.batch_size")
        is_bayesian = issubclass(raw.get_schema("optimizer") or object, BayesSpec)
        if is_bayesian or (key == "train.adjust_batch_size" and has_own_batch_size):
            return JobSpec().get_settings()[key]
        dataset, model = self._get_part(raw, "dataset"), str(raw.resolve_key("model.name"))
        cache_key = dataset, model, (revision := self._get_revision(raw))
        if cache_key not in self._recipes:
            is_task = isinstance(dataset, TaskSpec)
            recipe = compute_task_recipe(dataset) if is_task else compute_data_recipe(dataset, model)
            if revision >= DATA_AS_GIVEN and not is_task:
                recipe |= fit_batch_size(dataset, recipe["train.batch_size"])
            self._recipes[cache_key] = recipe
        value = self._recipes[cache_key][key]
        if key == "search.architecture":
            return [name for name in value if revision >= 4 and _may_search_architecture(raw, name)]
        return value

    def get_revised_value(self, raw: RawSettings, revision: int, new: Any, old: Any) -> Any:
        """Return the value of ${since_revision:REVISION,NEW,OLD}, so that a directory keeps its defaults."""
        return new if self._get_revision(raw) >= revision else old

    def _get_revision(self, raw: RawSettings) -> int:
        """Return the job's own `train.revision`, or else the directory's, or else the latest."""
        revision = raw.resolve_key(REVISION_KEY)
        if revision is None or revision == "null":
            revision = self.stored_protocol.get(REVISION_KEY, LATEST_REVISION)
        revision = convert_setting(TrainSpec, REVISION_KEY, revision, raw.python_keys)
        validation.check_integer(REVISION_KEY, revision, FIRST_REVISION, LATEST_REVISION)
        return revision

    def _get_part(self, raw: RawSettings, name: str) -> Any:
        """Return the top-level entry `name`: the spec of a group, or a plain value."""
        if name not in raw.parts:
            if name == "dataset" and raw.get_schema("task"):
                raw.parts[name] = self._build_task(raw)
            elif schema := raw.get_schema(name):
                raw.parts[name] = self._build_group(raw, name, schema)
            else:
                raw.parts[name] = convert_setting(JobSpec, name, raw.resolve_key(name), raw.python_keys)
        return raw.parts[name]

    def _build_group(self, raw: RawSettings, group: str, schema: type) -> Any:
        values = raw.resolve_key(group) | (
            {"revision": self._get_revision(raw)} if schema is TrainSpec else {}
        )
        for name, value in values.items():
            values[name] = convert_setting(schema, f"{group}.{name}", value, raw.python_keys)
        if schema is CustomData:
            return self._build_custom_data(values, raw.python_keys, self._get_revision(raw))
        if schema is CustomOptimizer:
            return _build_custom_optimizer(values, raw.python_keys)
        if schema is ModelSpec:
            return _build_model(values, raw.python_keys)
        if schema is TableSpec and values.get("preparation") is None:
            default = get_default_preparation(self._get_revision(raw))
            values["preparation"] = self.stored_protocol.get("dataset.preparation", default)
        if schema is BuiltInOptimizerSpec and values.get("name") in RULES and not is_ordinary(values):
            raise InapplicableSettingError(describe_missing_order(values["name"]), ORDER_KEYS)
        return _create_spec(schema, values, f"{group}.")

    def _build_task(self, raw: RawSettings) -> DataSpec:
        values = raw.resolve_key("task")
        target = _pop_target("task", values, "mine.make_task")
        name = target if isinstance(target, str) else None
        key = repr(("task", name or id(target), sorted(values.items())))
        if key not in self._data_specs:
            source = import_target(name) if name else target
            if isinstance(source, Task):
                for option in values:
                    message = (
                        f"task.{option} needs a function that takes {option} and returns the Task: drop it"
                    )
                    raise InapplicableSettingError(message, [f"task.{option}"])
            else:
                require(callable(source), f"task takes a fracbp.Task, not a {type(source).__name__}")
                source = _create_user_code(target)
                source = source.replace_options(
                    **values | _parse_options("task", source, values, CustomTask, raw.python_keys)
                )
            self._data_specs[key] = target, create_task_spec(source, name)
        keys = {name: f"dataset.{name}" for name in ("test", "validation")}
        split = {
            name: convert_setting(DataSpec, key, raw.resolve_key(key), raw.python_keys)
            for name, key in keys.items()
        }
        return replace(
            self._data_specs[key][1], **{name: each for name, each in split.items() if each is not None}
        )

    def _build_custom_data(
        self, values: dict[str, Any], python_keys: Collection[str], revision: int
    ) -> DataSpec:
        from fracbp.data.adapters import SPLIT_SETTINGS, create_custom_data_spec, create_data_spec

        target = _pop_target("dataset", values, "mine.load")
        split_settings = {key: values.pop(key) for key in SPLIT_SETTINGS if key in values}
        is_name = isinstance(target, str)
        if is_name and _select_text_options(values, CustomData):
            values |= _parse_options("dataset", UserCode.from_name(target), values, CustomData, python_keys)
        key = repr((target if is_name else id(target), sorted(values.items()), revision))
        if key not in self._data_specs:
            create_spec = create_custom_data_spec if is_name else create_data_spec
            spec = create_spec(target, revision, **values)
            self._data_specs[key] = target, spec  # keeps `target` alive, so that its id is not reused
        return create_data_spec(self._data_specs[key][1], **split_settings)


def _has_recipe_value(raw: RawSettings, key: str) -> bool:
    return raw.get_unresolved_value(key) == f"${{recipe:{key}}}"


def _may_search_architecture(raw: RawSettings, name: str) -> bool:
    """Return whether the entry `name` of `search.architecture` would change no setting that the user gave.

    There is no search at a fixed width, nor in a comparison, whose methods share one architecture.
    """
    unset_keys, recipe_keys = ["model.hidden", "side"], [f"model.{name}"]
    if name == "width":
        unset_keys += ["search.low", "search.high"]
        recipe_keys = ["model.bins", "search.bounds", "search.max_hidden", "optimizer.weight_decay"]
    return (
        raw.resolve_key("search.name") != "none"
        and all(raw.resolve_key(key) in (None, "null") for key in unset_keys)
        and all(_has_recipe_value(raw, key) for key in recipe_keys)
    )


def _create_spec(schema: type, values: dict[str, Any], prefix: str = "") -> Any:
    names = [item.name for item in fields(schema) if item.name != "code"]
    for name in values:
        if name not in names:
            message = f"{prefix}{name} is not a setting: use one of {', '.join(names)}"
            raise InapplicableSettingError(message, [prefix + name])
    return schema(**values)


def convert_setting(schema: Any, key: str, value: Any, python_keys: Collection[str] = ()) -> Any:
    """Return `value` in the type of its field in `schema`. An option of user code has none, and is kept."""
    name = key.rpartition(".")[2]
    if name == TARGET:
        return value if value is None or key in python_keys else str(value)
    if name == "code" or (item := schema.__dataclass_fields__.get(name)) is None:
        return value
    types = get_args(item.type) or (item.type,)
    if isinstance(item.default, tuple):
        return tuple(map(str, value if isinstance(value, list | tuple) else [value]))
    if key not in python_keys:  # a command or a file may write seed=007, report=no or report=0
        if isinstance(value, str) and set(types) - {NoneType} in ({int}, {float}, {bool}):
            with suppress(ValueError):
                value = float(value) if float in types else int(value)
        if bool in types:
            value = bool(value) if isinstance(value, int) else _BOOL_WORDS.get(str(value).lower(), value)
        elif isinstance(value, list | dict) or (isinstance(value, bool) and types[0] is not str):
            require(
                key in ("model.hidden", "train.param_groups"),
                f"{key}={value} has the wrong type: see fracbp --help",
            )
    if isinstance(value, str):
        value = parse_option(key, value, set(expand_annotation(item.type)))
    if value is None:
        require(NoneType in types or item.type is Any, f"{key} is not set: give it a value")
    elif item.type is bool:
        validation.check_bool(key, value)
    elif float in types and int not in types and isinstance(value, Integral) and not isinstance(value, bool):
        return float(value)
    elif str in types and not {int, bool} & set(types):
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    return value


def _select_text_options(values: dict[str, Any], schema: type) -> dict[str, str]:
    """Return the options of user code that are given as text. The fields of `schema` are fracbp's."""
    reserved = {item.name for item in fields(schema)}
    return {name: value for name, value in values.items() if isinstance(value, str) and name not in reserved}


def _parse_options(
    group: str, code: UserCode, values: dict[str, Any], schema: type, python_keys: Collection[str]
) -> dict[str, Any]:
    """Return the text options among `values`, parsed for the parameters of `code`."""
    from fracbp.rules import Rule
    from fracbp.rules.fields import get_hyperparameters

    # A chain's hyperparameters are those of its transforms, and are not in its signature.
    current = get_hyperparameters(code.obj) if isinstance(code.obj, Rule) else {}
    parsed = {}
    for name, text in _select_text_options(values, schema).items():
        types = get_accepted_types(code.definition, name)
        if not types and current.get(name) is not None:
            types = {type(current[name])}
        if types or f"{group}.{name}" in python_keys:  # otherwise it is text because the user quoted it
            parsed[name] = parse_option(f"{group}.{name}", text, types)
    return parsed


def _pop_target(group: str, values: dict[str, Any], example: str) -> Any:
    target = values.pop(TARGET, None)
    require(target is not None, f"{group}=custom needs your code: set {group}.{TARGET}={example}")
    return target


def _create_user_code(target: Any) -> UserCode:
    return UserCode.from_name(target) if isinstance(target, str) else UserCode.from_object(target)


def _build_custom_optimizer(values: dict[str, Any], python_keys: Collection[str]) -> OptimizerSpec:
    from fracbp.rules.factory import create_optimizer_spec

    code = _create_user_code(_pop_target("optimizer", values, "mine.MyRule"))
    return create_optimizer_spec(
        code, **values | _parse_options("optimizer", code, values, CustomOptimizer, python_keys)
    )


def _build_model(values: dict[str, Any], python_keys: Collection[str]) -> ModelSpec:
    if values.get("name") != "custom":
        if values.pop(TARGET, None) is not None:
            raise InapplicableSettingError(
                f"model.{TARGET} would be ignored: add model=custom", [f"model.{TARGET}"]
            )
        return _create_spec(ModelSpec, values, "model.")
    code = _create_user_code(_pop_target("model", values, "mine.create_cnn"))
    values |= _parse_options("model", code, values, ModelSpec, python_keys)
    model_fields = {item.name for item in fields(ModelSpec)}
    code = code.replace_options(**{name: value for name, value in values.items() if name not in model_fields})
    return ModelSpec(values.get("hidden"), values.get("depth", 1), name="custom", code=code)


def build_job_spec(settings: Mapping[str, Any], builder: Builder | None = None) -> JobSpec:
    """Build a spec from conf/ and Python's `settings`. Jobs that share a `builder` share their data."""
    builder = builder or Builder()
    choices, given_values = _split_choices_and_values(settings)
    files = compose_files(choices, SCHEMAS)
    schemas = {group: SCHEMAS[name] for group, name in files.schemas.items() if group}
    for group in ("dataset", "model", "optimizer", "train", "search"):
        require(files.choices[group], f"{group}=None leaves the job without one: name one, or leave it out")
    for key in given_values:
        group, dot, _ = key.partition(".")
        require(not dot or group in schemas, f"{key} is not a setting: begin it with {'., '.join(schemas)}.")

    defaults = {
        f"{group}.{name}".removeprefix("."): default
        for group, schema in files.schemas.items()
        for name, default in get_schema_defaults(SCHEMAS[schema]).items()
    }
    values = files.values | given_values

    def resolve_key(key: str) -> Any:
        if key not in schemas and (key in values or key in defaults):
            return interpolator.resolve_key(key)
        members = [each for each in values if each.startswith(f"{key}.")]
        return {each.partition(".")[2]: interpolator.resolve_key(each) for each in members}

    raw = RawSettings(schemas.get, resolve_key, values.get, [*given_values, *choices], given_values)
    resolvers = partial(builder.get_recipe_value, raw), partial(builder.get_revised_value, raw)
    interpolator = Interpolator(defaults | files.values, given_values, *resolvers)
    return builder.build_job(raw, ["dataset", *schemas, *(key.partition(".")[0] for key in values)])


def read_experiment_grid(settings: Mapping[str, Any], is_multirun: bool = True) -> dict[str, list[Any]]:
    """Return the values that `hydra.sweeper.params` sweeps over, without the keys that `settings` fix.

    As on the command line, they apply only if `is_multirun` or if a file sets `hydra.mode: MULTIRUN`.
    """
    files, fixed = compose_files(_split_choices_and_values(settings)[0], SCHEMAS), flatten_settings(settings)
    grid = {}
    for name, text in files.sweep_parameters.items() if is_multirun or files.is_multirun else ():
        key = name.lstrip("+")
        require(
            re.fullmatch(r"[\w.]+", key) and "${" not in str(text),
            f"the Python API does not support `{name}: {text}` in hydra.sweeper.params: use the command",
        )
        if key not in fixed:
            grid[key] = parse_sweep(key, str(text), list_group_options)
    return grid


def _split_choices_and_values(settings: Mapping[str, Any]) -> tuple[dict[str, str | None], dict[str, Any]]:
    choices: dict[str, str | None] = {}
    values, group_names = {}, list_groups()
    for key, raw_value in flatten_settings(settings).items():
        require(
            not key.startswith("hydra"),
            f"{key} applies only to the command: pass folder= to set the output directory",
        )
        value = raw_value.item() if isinstance(raw_value, np.generic) else raw_value
        if key not in group_names:
            values[key] = value
        elif value is None or isinstance(value, str):
            choices[key] = None if value == "null" else value
        else:
            _check_object(key, value)
            choices[key] = "custom"
            values[f"{key}.{TARGET}"] = value
    return choices, values


def _check_object(key: str, value: Any) -> None:
    require(key in _OBJECT_GROUPS, f"{key} takes the name of an option, not a {type(value).__name__}")
    if key == "dataset":
        return
    require(not isinstance(value, list | tuple), f"{key} is a list: put it in the grid of fracbp.sweep")
    if key == "task":
        return
    require(
        not isinstance(value, nn.Module),
        "each network needs a module of its own: give model a function (input_shape, outputs, hidden) "
        "that builds one",
    )
    require(
        not isinstance(value, Optimizer),
        f"each network needs an optimizer of its own: give the class {type(value).__name__}, "
        "or a functools.partial of it",
    )
