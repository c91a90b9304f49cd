"""A user's class or function with its keyword arguments, as frozen data."""

import inspect
import math
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fracbp.config.fingerprint import (
    Fingerprint,
    compute_fingerprint,
    get_fingerprint,
    get_stored_name,
    is_constant,
)
from fracbp.errors import UserError, attribute_to_user_code, require

Options = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class UserCode:
    """A hashable class or function of the user's. Calling it passes `options` as keyword arguments.

    In `options` a list is a tuple, and a class, a function or a dataclass instance is a nested `UserCode`.
    """

    target: str
    options: Options
    digest: str  # identifies this version: `fingerprint.source`, unless `replace_digests` changed it
    # The bare class or function. It is compared, since two with one fingerprint may read different files.
    definition: Callable[..., Any] = field(repr=False)
    obj: Any = field(compare=False, repr=False)  # the original; a partial if options were added
    fingerprint: Fingerprint = field(compare=False, repr=False)  # of the code, without the options

    @classmethod
    def from_object(cls, obj: Any) -> "UserCode":
        """Wrap a class, a function, a `functools.partial` of one, or a dataclass instance."""
        definition, keywords = _split_definition(obj)
        target, fingerprint = get_stored_name(definition), get_fingerprint(definition)
        return cls(target, freeze_options(target, keywords), fingerprint.source, definition, obj, fingerprint)

    @classmethod
    def from_name(
        cls, target: str, options: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()
    ) -> "UserCode":
        """Import a dotted name like `mine.create_cnn`. Also searches the working directory."""
        code = replace(cls.from_object(import_target(target)), target=target)
        return code.replace_options(**dict(options))

    @property
    def keywords(self) -> dict[str, Any]:
        """The options as keyword arguments."""
        return {name: _unfreeze_value(value) for name, value in self.options}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.definition(*arguments, **self.keywords | keywords)

    def replace_options(self, **changes: Any) -> "UserCode":
        if not changes:
            return self
        _check_keywords(self.target, self.definition, changes)
        options = freeze_options(self.target, dict(self.options) | changes)
        keywords = {name: _unfreeze_value(value) for name, value in options}
        if _is_dataclass_instance(self.obj):
            with attribute_to_user_code(self.target):
                return replace(self, options=options, obj=self.definition(**keywords))
        return replace(self, options=options, obj=partial(self.definition, **keywords))

    def walk(self) -> Iterator["UserCode"]:
        """Yield this code, and each one among its options."""
        yield self
        yield from _walk_options(self.options)

    @property
    def digests(self) -> dict[str, str]:
        """The digest of each code in `walk`, by its source fingerprint."""
        return {code.fingerprint.source: code.digest for code in self.walk()}

    def replace_digests(self, digests: Mapping[str, str]) -> "UserCode":
        """Return the same code under other digests, which `digests` gives by source fingerprint."""
        digest = digests.get(self.fingerprint.source, self.digest)
        return replace(self, digest=digest, options=replace_digests(self.options, digests))

    def get_settings(self) -> dict[str, Any]:
        """Return `_target_`, `_digest_` and each option, in JSON's types."""
        return {
            "_target_": self.target,
            "_digest_": self.digest,
            **convert_to_json(_FrozenDict(self.options)),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        # Code from a file is pickled by name, so the worker must find that file, unchanged.
        # Running may have mutated a list or a counter that the digest covers, so both digests are valid.
        accepted = self.fingerprint.bytecode, compute_fingerprint(self.definition).bytecode
        return _unpickle_code, (_ImportPath(), vars(self), accepted)


def _walk_options(value: Any) -> Iterator[UserCode]:
    if isinstance(value, UserCode):
        yield from value.walk()
    elif isinstance(value, tuple):
        for item in value:
            yield from _walk_options(item)


def replace_digests(value: Any, digests: Mapping[str, str]) -> Any:
    """Apply `UserCode.replace_digests` to each `UserCode` in the frozen options `value`."""
    if isinstance(value, UserCode):
        return value.replace_digests(digests)
    if isinstance(value, tuple):
        return type(value)(replace_digests(item, digests) for item in value)
    return value


class _FrozenDict(tuple[tuple[Any, Any], ...]):
    """A dict among the options, as a tuple of its items."""


class _ImportPath:
    """Carries `sys.path` to a worker process: unpickling it appends the missing directories there."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _extend_import_path, ([str(Path(directory).absolute()) for directory in sys.path],)


def _extend_import_path(directories: Sequence[str]) -> None:
    present = {str(Path(entry).absolute()) for entry in sys.path}
    sys.path.extend([directory for directory in directories if directory not in present])


@contextmanager
def restore_import_path() -> Iterator[None]:
    """Wrap an API call or a command: on exit, undo the addition of the working directory to `sys.path`.

    Importing a `_target_` adds it, and user code needs it until training ends, for its own later imports.
    """
    original = list(sys.path)
    try:
        yield
    finally:
        with suppress(OSError, ValueError):  # the directory was deleted, or was not added
            if (directory := str(Path.cwd())) not in original:
                sys.path.remove(directory)


def _unpickle_code(_: None, attributes: dict[str, Any], accepted: tuple[str, str]) -> UserCode:
    code = UserCode(**attributes)
    require(
        compute_fingerprint(code.definition).bytecode in accepted,
        f"{code.target} has changed since this job was set up: undo the edit, or start the job again",
    )
    return code


def _is_dataclass_instance(obj: Any) -> bool:
    return is_dataclass(obj) and not isinstance(obj, type)


def _split_definition(obj: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the class or function behind `obj`, and its keyword arguments."""
    if isinstance(obj, partial):
        require(not obj.args, "a functools.partial has positional arguments: give each as a keyword argument")
        definition, keywords = _split_definition(obj.func)
        return definition, keywords | obj.keywords
    if _is_dataclass_instance(obj):
        return type(obj), {item.name: getattr(obj, item.name) for item in fields(obj) if item.init}
    require(
        callable(obj) and hasattr(obj, "__qualname__"),
        f"an object of type {type(obj).__name__} cannot be recorded: "
        "give a class, a function, a functools.partial of one, or a dataclass instance",
    )
    return obj, {}


def import_target(target: str) -> Any:
    module = str(target).rpartition(".")[0]
    require(
        module and all(part.isidentifier() for part in target.split(".")),
        f"_target_={target} is not a dotted name: write it like mine.create_cnn, for create_cnn in mine.py",
    )
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that it shadows no library. See `restore_import_path`
    invalidate_caches()
    with attribute_to_user_code(f"importing {module}"):
        try:
            return pkgutil.resolve_name(target)
        except ModuleNotFoundError as error:
            if not f"{target}.".startswith(f"{error.name}."):
                raise
            raise UserError(
                f"_target_={target} cannot be imported: put {error.name}.py in {Path.cwd()}, or install it"
            ) from None
        except AttributeError as error:
            if error.name not in target.split(".")[1:]:
                raise
            owner = getattr(error.obj, "__name__", module)
            if hasattr(error.obj, "__path__"):  # `resolve_name` hides why a package's module failed
                _import_if_present(f"{owner}.{error.name}")
            location = getattr(error.obj, "__file__", None) or owner
            raise UserError(f"_target_={target} is unknown: {location} defines no {error.name}") from None


def _import_if_present(module: str) -> None:
    if find_spec(module):
        import_module(module)


def _check_keywords(target: str, definition: Callable[..., Any], names: Iterable[str]) -> None:
    parameters = inspect.signature(definition).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for name in names:
        known = f"use {', '.join(parameters)}" if parameters else "it has none"
        require(name in parameters, f"{name} is not a setting of {target}: {known}")


def freeze_options(target: str, keywords: Mapping[str, Any]) -> Options:
    return tuple((name, _freeze_value(keywords[name], f"{name} of {target}")) for name in sorted(keywords))


def _freeze_value(value: Any, description: str) -> Any:
    if type(value).__module__ == "numpy" and value.shape == ():
        value = value.item()
    if is_constant(value) or isinstance(value, UserCode | _FrozenDict):
        return value
    if isinstance(value, Mapping):
        return _FrozenDict((key, _freeze_value(item, description)) for key, item in value.items())
    if isinstance(value, Sequence):
        return tuple(_freeze_value(item, description) for item in value)
    require(
        isinstance(value, partial) or _is_dataclass_instance(value) or hasattr(value, "__qualname__"),
        f"the setting {description} is of type {type(value).__name__}, which cannot be recorded: "
        "use numbers, text, lists, classes or functions, and build the rest inside your code",
    )
    return UserCode.from_object(value)


def _unfreeze_value(value: Any) -> Any:
    if isinstance(value, UserCode):
        return value.obj
    if isinstance(value, _FrozenDict):
        return {key: _unfreeze_value(item) for key, item in value}
    return tuple(map(_unfreeze_value, value)) if isinstance(value, tuple) else value


def convert_to_json(value: Any) -> Any:
    """Convert an option's value, or a `UserCode`, to JSON's types."""
    if isinstance(value, UserCode):
        return value.get_settings()
    if isinstance(value, _FrozenDict):
        return {str(key): convert_to_json(item) for key, item in value}
    if isinstance(value, tuple):
        return [convert_to_json(item) for item in value]
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if value is None or is_finite or isinstance(value, str | int) else str(value)
