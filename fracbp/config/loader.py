"""Composes the files under conf/ as Hydra does, without the cost of importing it. Rejects other syntax."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from fracbp.config import validation
from fracbp.config.defaults import get_default_optimizer
from fracbp.errors import UserError, require

PACKAGE = Path(__file__).parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"  # wheel, or checkout
MANDATORY = "???"  # OmegaConf's marker of a value that a later file or the caller must give

_ENTRY = re.compile(r"(?P<keywords>(?:(?:optional|override) +)*)(?P<path>[\w./-]+)(?:@(?P<package>[\w.]*))?")
_CHOICE_REFERENCE = re.compile(r"\$\{([\w/]+)\}")
_DEFAULT_OPTIMIZER = re.compile(r"\$\{usual_optimizer:([\w-]+), *(\w+)\}")  # in config.yaml
_SELF = "_self_"


@dataclass
class ComposedConfig:
    """The composition of the selected files."""

    values: dict[str, Any]  # under dotted keys, with interpolations unresolved
    schemas: dict[str, str]  # for each group, the name of its settings' class
    choices: dict[str, str | None]  # each group's option
    sweep_parameters: dict[str, Any]  # hydra.sweeper.params
    is_multirun: bool


class _Entry(NamedTuple):
    """An item of a defaults list."""

    path: str  # of a group if `is_group`, else of a file; absolute if it begins with a slash
    package: str | None = None
    is_group: bool = False
    option: Any = None  # a name, a list of names, or None
    is_optional: bool = False
    is_override: bool = False


class _File(NamedTuple):
    package: str | None  # from the `# @package` header
    defaults: list[_Entry]
    content: dict[str, Any]


class _Layer(NamedTuple):
    """What one file merges into the config: its content, or the name of a schema."""

    path: str
    package: str
    content: dict[str, Any] | str


def list_groups() -> list[str]:
    entries = _read_file("config").defaults
    return [entry.path for entry in entries if entry.is_group and not entry.is_override]


def list_group_options(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def read_option_values(group: str, option: str) -> dict[str, Any]:
    """Return the values that the file itself sets, without those of its defaults list."""
    file = _read_file(f"{group}/{option}")
    return flatten_settings(_nest_in_package(file.content, group if file.package is None else file.package))


def compose_files(choices: Mapping[str, str | None], schema_classes: Mapping[str, type]) -> ComposedConfig:
    """Compose config.yaml with the option of each group in `choices`. Later files win."""
    defaults = _DefaultsList(dict(choices))
    layers = defaults.expand_file("config", "")
    for key, path in defaults.unused_overrides.items():
        raise UserError(f"{_describe_file(path)} overrides {key}, which no earlier entry selects: remove it")
    tree: dict[str, Any] = {}
    schemas: dict[str, str] = {}
    for path, package, content in layers:
        if isinstance(content, str):
            validation.check_choice("schema", content, schema_classes)
            require(
                schemas.setdefault(package, content) == content,
                f"{package} has two schemas, {schemas[package]} and {content}: "
                f"select its option with `override /{package}: NAME`",
            )
            # A schema resets the values of earlier files to its defaults.
            node = tree.setdefault(package, {}) if package else tree
            for name in get_schema_defaults(schema_classes[content]).keys() & node.keys():
                del node[name]
        else:
            _merge_into(tree, _nest_in_package(content, package), path)
    hydra = tree.pop("hydra", {})
    parameters = hydra.get("sweeper", {}).get("params") or {}
    is_multirun = hydra.get("mode") in ("MULTIRUN", "RunMode.MULTIRUN")
    return ComposedConfig(flatten_settings(tree), schemas, defaults.choices, parameters, is_multirun)


def get_schema_defaults(schema: type) -> dict[str, Any]:
    return {item.name: item.default for item in fields(schema) if item.default is not MISSING}


@dataclass
class _DefaultsList:
    """Expands defaults lists in Hydra's order: depth first, from the end."""

    overrides: dict[str, Any]  # the first one that is seen for a group wins, beginning with the caller's
    unused_overrides: dict[str, str] = field(default_factory=dict)  # with the path of the file of each
    choices: dict[str, Any] = field(default_factory=dict)

    def expand_file(
        self, path: str, package: str, has_explicit_package: bool = False, parents: tuple[str, ...] = ()
    ) -> list[_Layer]:
        """Return the layers of the file at `path` and of its defaults list, in merge order."""
        directory, _, name = path.rpartition("/")
        if directory == "schema":
            return [_Layer(path, package, name)]
        require(path not in parents, f"{_describe_file(path)} includes itself: remove that defaults entry")
        file = _read_file(path)
        if file.package is not None and not has_explicit_package:
            package = file.package

        expanded: dict[int, list[_Layer]] = {}
        pending = []
        for index, entry in enumerate(file.defaults):
            if entry.path == _SELF:
                expanded[index] = [_Layer(path, package, file.content)]
                continue
            target, key, entry_package = _locate_entry(entry, directory, package)
            if target.startswith("hydra/"):  # these configure the command, but a sweeper defines the jobs
                require(
                    entry.is_override and (target != "hydra/sweeper" or entry.option in ("grid", "basic")),
                    _describe_unsupported(path, f"the defaults entry {target}"),
                )
            elif not entry.is_override:
                pending.append((index, entry, target, key, entry_package))
            elif key not in self.overrides:
                self.overrides[key], self.unused_overrides[key] = entry.option, path

        def expand_entry(entry: _Entry, paths: list[str], entry_package: str) -> list[_Layer]:
            layers: list[_Layer] = []
            for each in reversed(paths):
                if not entry.is_optional or (CONF / f"{each}.yaml").is_file():
                    arguments = entry_package, entry.package is not None, (*parents, path)
                    layers = self.expand_file(each, *arguments) + layers
            return layers

        def expand_group(
            entry: _Entry, group: str, key: str, entry_package: str, option: Any
        ) -> list[_Layer]:
            require(key not in self.choices, f"{key} is selected twice: write `override /{key}: NAME`")
            require(option != MANDATORY, f"{_describe_file(path)} leaves {key} open: select an option")
            self.choices[key] = option
            names = [] if option is None else option if isinstance(option, list) else [option]
            return expand_entry(entry, [f"{group}/{name}" for name in names], entry_package)

        interpolated = []
        for index, entry, target, key, entry_package in reversed(pending):
            if not entry.is_group:
                expanded[index] = expand_entry(entry, [target], entry_package)
                continue
            self.unused_overrides.pop(key, None)
            option = self.overrides.get(key, entry.option)
            if isinstance(option, str) and "${" in option:  # it refers to other groups' choices
                interpolated.append((index, (entry, target, key, entry_package), option))
            else:
                expanded[index] = expand_group(entry, target, key, entry_package, option)
        for index, location, option in interpolated:
            expanded[index] = expand_group(*location, self._resolve_option(option, path))
        return [layer for index in sorted(expanded) for layer in expanded[index]]

    def _resolve_option(self, option: str, path: str) -> str:
        known = self.overrides | self.choices
        resolved = _CHOICE_REFERENCE.sub(lambda match: str(known.get(match[1], match[0])), option)
        resolved = _DEFAULT_OPTIMIZER.sub(lambda match: get_default_optimizer(match[1], match[2]), resolved)
        require("${" not in resolved, _describe_unsupported(path, f"the option {option}"))
        return resolved


def _locate_entry(entry: _Entry, directory: str, parent_package: str) -> tuple[str, str, str]:
    """Return the entry's absolute path, the key that overrides it, and its package."""
    relative = entry.path.removeprefix("/")
    target = relative if entry.path.startswith("/") or not directory else f"{directory}/{relative}"
    package = entry.package
    if package is None:
        package = (relative if entry.is_group else relative.rpartition("/")[0]).replace("/", ".")
    package = _join_packages(parent_package, package)
    return target, target if package == target.replace("/", ".") else f"{target}@{package}", package


def _join_packages(parent: str, child: str) -> str:
    joined = ".".join(filter(None, [parent, "" if child == "_here_" else child]))
    return joined.rpartition("_global_")[2].removeprefix(".")


def _nest_in_package(content: dict[str, Any], package: str) -> dict[str, Any]:
    for name in reversed(package.split(".") if package else []):
        content = {name: content}
    return content


def _merge_into(tree: dict[str, Any], content: dict[str, Any], path: str, depth: int = 0) -> None:
    """Merge as OmegaConf does: dicts recursively, and other values by replacement."""
    for key, value in content.items():
        require(
            depth > 1 or (isinstance(key, str) and "." not in key),
            f"{_describe_file(path)} has the key {key}, which YAML does not split: nest its parts",
        )
        if isinstance(value, dict):
            if not isinstance(tree.get(key), dict):
                tree[key] = {}
            _merge_into(tree[key], value, path, depth + 1)
        elif value != MANDATORY:
            require(
                depth > 0 or not isinstance(tree.get(key), dict),
                f"{_describe_file(path)} sets the group {key} to {value}: select it in the defaults list",
            )
            tree[key] = value


class _Loader(yaml.SafeLoader):
    """Reads YAML as OmegaConf does: `1e-3` is a float, a date is text, and a duplicate key is an error."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith(":timestamp")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value if key.tag == self.DEFAULT_SCALAR_TAG]
        for key in keys:
            if keys.count(key) > 1:
                raise yaml.YAMLError(f"found duplicate key {key}")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?[0-9]+(?:_[0-9]+)*(?:\.[0-9_]*)?[eE][-+]?[0-9]+$"),
    list("-+0123456789"),
)


def _read_file(path: str) -> _File:
    """`path` is relative to conf/, without the suffix. The file is read on every call, so edits apply."""
    try:
        text = (CONF / f"{path}.yaml").read_text(encoding="utf-8")
    except (FileNotFoundError, NotADirectoryError):
        group, _, option = path.rpartition("/")
        validation.check_choice(group or "config", option, list_group_options(group))
        raise
    return _parse_file(path, text)


@lru_cache(maxsize=256)
def _parse_file(path: str, text: str) -> _File:
    try:
        content = yaml.load(text, _Loader) or {}
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{_describe_file(path)} is not valid YAML ({cause}): correct it") from None
    require(isinstance(content, dict), f"{_describe_file(path)} must hold a mapping: write `key: value`")
    items = content.pop("defaults", [])
    require(isinstance(items, list), f"{_describe_file(path)}: defaults must be a list")
    entries = [_parse_entry(item, path) for item in items]
    self_count = entries.count(_Entry(_SELF))
    require(self_count <= 1, f"{_describe_file(path)} lists {_SELF} twice: keep one")
    are_overrides = [entry.is_override for entry in entries if entry.path != _SELF]
    require(
        are_overrides == sorted(are_overrides),
        f"{_describe_file(path)} has an override before another entry: move it to the end of the list",
    )
    return _File(_parse_header(text, path), entries if self_count else [*entries, _Entry(_SELF)], content)


def _parse_header(text: str, path: str) -> str | None:
    """Return the package that the file declares. The header ends at the first line that is not `# @...`."""
    package = None
    for line in filter(str.strip, text.splitlines()):
        if not (match := re.match(r"\s*#\s*@(.*)", line)):
            break
        words = match[1].split()
        require(len(words) == 2, f"{_describe_file(path)} has the header {line!r}: write `# @package NAME`")
        if words[0] == "package":
            package = _join_packages("", words[1])
    return package


def _parse_entry(item: Any, path: str) -> _Entry:
    is_group = isinstance(item, dict) and len(item) == 1
    name, option = next(iter(item.items())) if is_group else (item, None)
    match = _ENTRY.fullmatch(name) if isinstance(name, str) else None
    names = [] if option is None else option if isinstance(option, list) else [option]
    is_valid = all(isinstance(each, str) for each in names) and ".." not in str(name)
    if not match or not is_valid or (match["keywords"] and not is_group):
        raise UserError(_describe_unsupported(path, f"the defaults entry {item}"))
    keywords = match["keywords"].split()
    target = match["path"].removesuffix(".yaml")
    return _Entry(target, match["package"], is_group, option, "optional" in keywords, "override" in keywords)


def _describe_file(path: str) -> str:
    return f"conf/{path}.yaml"


def _describe_unsupported(path: str, description: str) -> str:
    return f"{_describe_file(path)} has {description}, which the Python API does not support: use the command"


def flatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `{"train": {"epochs": 5}}` to `{"train.epochs": 5}`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and "." not in key:
            flat |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            flat[key] = value
    return flat


def nest_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `flatten_settings`."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        group, dot, name = key.partition(".")
        if dot:
            tree.setdefault(group, {})[name] = value
        else:
            tree[key] = value
    return tree
