"""Hydra's schemas, the raw settings of a Hydra config, and the composition of a sweep's jobs."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields, make_dataclass, replace
from functools import lru_cache, partial, reduce
from itertools import compress
from operator import getitem
from pathlib import Path
from typing import Any

import omegaconf
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from fracbp.caching import clear_call_caches
from fracbp.config.builder import SCHEMAS, TARGET, Builder, RawSettings
from fracbp.config.defaults import get_default_optimizer
from fracbp.config.job import JobSpec
from fracbp.config.model import ModelSpec
from fracbp.errors import UserError, require
from fracbp.jobs.sweep import format_directory_name
from fracbp.storage.directory import Job, get_override_key
from fracbp.storage.formats import read_protocol
from fracbp.storage.job_list import describe_directory_conflict

_SCALAR_KEYS = {item.name for item in fields(JobSpec) if isinstance(item.default, int | float | str)}


def _create_schema(name: str, spec: type) -> type:
    """Return a schema with the keys and defaults of `spec`. It has no types, which `Builder` applies."""
    defaults = {
        item.name: omegaconf.MISSING if item.default is MISSING else item.default
        for item in fields(spec)
        if item.name not in ("code", "options")  # built from `_target_` and its sibling keys
    } | {ModelSpec: {TARGET: None}, JobSpec: {"task": None}}.get(spec, {})
    return make_dataclass(name, [(key, Any, field(default=default)) for key, default in defaults.items()])


def register_schemas() -> Builder:
    """Register `schema/NAME` and the resolvers of conf/ for one command, and return its new builder."""
    builder = Builder()
    clear_call_caches()
    for name, spec in SCHEMAS.items():
        ConfigStore.instance().store(name, _create_schema(name, spec), group="schema")
    OmegaConf.register_new_resolver("recipe", partial(_resolve_recipe, builder), replace=True)
    OmegaConf.register_new_resolver("since_revision", partial(_resolve_revised_value, builder), replace=True)
    OmegaConf.register_new_resolver("usual_optimizer", get_default_optimizer, replace=True)
    return builder


def _resolve_recipe(builder: Builder, key: str, _root_: DictConfig) -> Any:
    """Resolve ${recipe:KEY}. Hydra also calls it before the data set is selected, and ignores the error."""
    return builder.get_recipe_value(_get_raw_settings(_root_), key)


def _resolve_revised_value(builder: Builder, revision: int, new: Any, old: Any, _root_: DictConfig) -> Any:
    return builder.get_revised_value(_get_raw_settings(_root_), revision, new, old)


def convert_to_spec(config: DictConfig, builder: Builder, overrides: Sequence[str] = ()) -> JobSpec:
    return builder.build_job(
        _get_raw_settings(config, overrides), [str(key) for key in config if key != "hydra"]
    )


def _get_raw_settings(config: DictConfig, overrides: Sequence[str] = ()) -> RawSettings:
    def get_schema(name: str) -> type | None:
        return SCHEMAS.get(getattr(OmegaConf.get_type(config, name), "__name__", ""))

    def resolve_key(key: str) -> Any:
        try:
            node = reduce(getitem, key.split("."), config)
            is_config = OmegaConf.is_config(node)
            return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if is_config else node
        except InterpolationResolutionError as error:
            raise _unwrap_error(error) from None

    def get_unresolved_value(key: str) -> Any:
        group, _, name = key.partition(".")
        return config[group]._get_node(name)._value()

    return RawSettings(get_schema, resolve_key, get_unresolved_value, list(map(get_override_key, overrides)))


def _unwrap_error(error: Exception) -> BaseException:
    """Return the UserError or OSError that OmegaConf has wrapped in `error`, or else `error`."""
    cause = error.__context__
    while cause is not None and not isinstance(cause, UserError | OSError):
        cause = cause.__context__
    return cause or error


# PyYAML has the faster C dumper only where it was built with libyaml.
class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Quotes text like 1e3, which OmegaConf would read back as a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d[\d_.]*[eE][-+]?\d+$"), list("-+0123456789")
)


def format_yaml(node: Any) -> str:
    return yaml.dump(node, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def convert_to_container(config: Any) -> Any:
    return OmegaConf.to_container(config, enum_to_str=True)


@lru_cache(maxsize=4096)
def parse_override(line: str) -> Override:
    return OverridesParser.create().parse_override(line)


def quote_param_groups(argument: str) -> str:
    """Write the values of `train.param_groups=` as JSON text. Hydra would merge a dict into a file's dict."""
    key, _, text = argument.partition("=")
    if key != "train.param_groups" or not re.search(r"(^|,)\{", text) or "${" in text:
        return argument
    try:
        values: Any = parse_override(f"{key}=[{text}]").value()
        texts = [each if isinstance(each, str) else json.dumps(each, allow_nan=False) for each in values]
    except (HydraException, TypeError, ValueError):  # Hydra or `TrainSpec` reports the original argument
        return argument
    return f"{key}={','.join(QuotedString(each, Quote.single).with_quotes() for each in texts)}"


@dataclass
class ComposedJob:
    job: Job
    config: dict[str, Any]
    shared_hydra: str  # the sections of hydra.yaml that do not vary
    job_hydra: dict[str, Any]

    def replace_job(self, job: Job) -> "ComposedJob":
        """Return a copy for `job`. In an extended sweep, its number differs from its command-line index."""
        job_hydra = self.job_hydra | {
            "job": self.job_hydra["job"] | {"id": str(job.number), "num": job.number},
            "runtime": self.job_hydra["runtime"] | {"output_dir": str(job.directory)},
        }
        return replace(self, job=job, job_hydra=job_hydra)

    def format_hydra_files(self) -> dict[str, str]:
        return {
            "config.yaml": format_yaml(self.config),
            "hydra.yaml": self.shared_hydra + format_yaml({"hydra": self.job_hydra}).removeprefix("hydra:\n"),
            "overrides.yaml": format_yaml(list(self.job.overrides)),
        }


class _Composition:
    """One composition by Hydra, into which each job's plain values are set."""

    def __init__(self, config: DictConfig, builder: Builder) -> None:
        self.config, self.builder = config, builder
        self.settings = convert_to_container(config)
        self.hydra = self.settings.pop("hydra")
        shared = {key: node for key, node in self.hydra.items() if key not in ("overrides", "job", "runtime")}
        self.shared_hydra = format_yaml({"hydra": shared})
        self.has_interpolations = _contains_interpolation(str(self.settings))
        self._cache: dict[tuple[str, ...], tuple[Any, Any]] = {}

    def set_current_job(self, job: dict[str, Any], task: list[str]) -> None:
        """Update `HydraConfig` for the interpolations that refer to the current job."""
        for key, value in job.items():
            self.config.hydra.job[key] = value
        self.config.hydra.overrides.task = task
        HydraConfig.instance().cfg = self.config  # type: ignore[assignment]  # set_config would copy it

    def apply_overrides(
        self, values: Sequence[str], task: Sequence[str], skip_cache: bool
    ) -> tuple[dict[str, Any], JobSpec]:
        """Set `values` of `task`, and return the config and spec. Groups are cached, unless `skip_cache`."""
        cache = {} if skip_cache else self._cache
        keys: dict[str, tuple[str, ...]] = {name: (name,) for name in self.settings}
        for line in values:
            keys[parse_override(line).key_or_group.partition(".")[0]] += (line,)
        uncached = {name: key for name, key in keys.items() if key not in cache}
        overrides = [parse_override(line) for _, *lines in uncached.values() for line in lines]
        # Private, but it raises Hydra's own errors without composing. tests/cli compares the two.
        ConfigLoaderImpl._apply_overrides_to_config(overrides, self.config)
        raw = _get_raw_settings(self.config, task)
        raw.parts = {name: cache[key][1] for name, key in keys.items() if key in cache}
        spec = self.builder.build_job(raw, keys)
        for name, key in uncached.items():
            node: Any = self.config._get_node(name)
            raw_value = convert_to_container(node) if OmegaConf.is_config(node) else node._value()
            cache[key] = raw_value, raw.parts.get(name)  # `task` has no part: it builds `dataset`
        return {name: cache[key][0] for name, key in keys.items()}, spec


class Composer:
    """Composes a sweep's jobs as Hydra would, but faster.

    Hydra composes once for each choice of config groups. The jobs that share a choice differ only in plain
    values, which are set in that one config for each job in turn.
    """

    def __init__(self, loader: ConfigLoader, master: DictConfig, builder: Builder, job_count: int) -> None:
        self.loader, self.master, self.builder = loader, master, builder
        self.root = Path(master.hydra.sweep.dir).absolute()
        builder.stored_protocol = read_protocol(self.root)
        params = [f"{key}={value}" for key, value in (master.hydra.sweeper.get("params") or {}).items()]
        by_key = {
            each.get_key_element(): each
            for each in map(parse_override, params + convert_to_container(master.hydra.overrides.task))
        }
        self.varied = [
            get_override_key(key) for key, override in by_key.items() if override.is_sweep_override()
        ]
        self._format_name = register_job_name_resolver(self.varied, len(str(job_count - 1)))
        self._compositions: dict[tuple[str, ...], _Composition] = {}

    def compose_with_hydra(self, overrides: Sequence[str], number: int) -> DictConfig:
        config = self.loader.load_sweep_config(self.master, list(overrides))
        config.hydra.job.id = config.hydra.job.num = number
        return config

    def compose(self, overrides: Sequence[str], number: int) -> ComposedJob:
        is_plain = _mask_plain_overrides([parse_override(line) for line in overrides])
        values = list(compress(overrides, is_plain))
        key = tuple(parse_override(line).key_or_group if line in values else line for line in overrides)
        if key not in self._compositions:
            self._compositions[key] = _Composition(self.compose_with_hydra(overrides, number), self.builder)
        base = self._compositions[key]

        task = [line for line in overrides if not parse_override(line).is_hydra_override()]
        dirname = _format_dirname(task, **base.hydra["job"]["config"]["override_dirname"])
        job_fields = {"id": str(number), "num": number, "override_dirname": dirname}
        has_interpolations = (
            base.has_interpolations
            or _contains_interpolation(str(values))
            or base.hydra["sweep"]["subdir"] != "${job_name:}"
        )
        if has_interpolations:
            base.set_current_job(job_fields, task)
        config, spec = base.apply_overrides(values, task, skip_cache=has_interpolations)
        name = str(base.config.hydra.sweep.subdir) if has_interpolations else self._format_name(number, task)
        directory = self._get_job_directory(name, number)
        job_hydra = {
            "overrides": base.hydra["overrides"] | {"task": task},
            "job": base.hydra["job"] | job_fields,
            "runtime": base.hydra["runtime"] | {"output_dir": str(directory)},
        }
        job = Job(directory, number, tuple(task), spec=spec)
        return ComposedJob(job, config, base.shared_hydra, job_hydra)

    def _get_job_directory(self, name: str, number: int) -> Path:
        directory = self.root / name
        is_inside = self.root in directory.parents and ".." not in directory.relative_to(self.root).parts
        require(is_inside, describe_directory_conflict(number))
        return directory


def _format_dirname(lines: Sequence[str], exclude_keys: list[str], item_sep: str, kv_sep: str) -> str:
    """Return the value of hydra.job.override_dirname."""
    included = sorted(line for line in lines if parse_override(line).key_or_group not in exclude_keys)
    return item_sep.join(included).replace("=", kv_sep)


def _contains_interpolation(text: str) -> bool:
    """Return whether a value in `text` may depend on another setting, or on the job."""
    return "${" in text.replace("${oc.env:", "")


def _mask_plain_overrides(overrides: Sequence[Override]) -> list[bool]:
    """Return, for each override, whether it only sets a value that no other override affects."""
    keys = [f"{override.key_or_group}." for override in overrides]
    # A group choice applies before all values. Additions, deletions and dict merges apply in order.
    is_structural = [o.get_key_element() != o.key_or_group or isinstance(o.value(), dict) for o in overrides]
    affected = tuple(
        key for key, flag in zip(keys, is_structural, strict=True) if flag or keys.count(key) > 1
    )
    return [
        ("." in key[:-1] or key[:-1] in _SCALAR_KEYS) and not key.startswith((*affected, "hydra."))
        for key in keys
    ]


def register_job_name_resolver(
    varied: Sequence[str] = (), digits: int = 1
) -> Callable[[int, Sequence[str]], str]:
    """Register the resolver ${job_name:}, and return the function that formats the name."""

    def format_name(number: int, overrides: Sequence[str]) -> str:
        return format_directory_name(number, overrides, varied, digits)

    def resolve_name(_root_: DictConfig) -> str:
        return format_name(_root_.hydra.job.num, convert_to_container(_root_.hydra.overrides.task))

    OmegaConf.register_new_resolver("job_name", resolve_name, replace=True)
    return format_name
