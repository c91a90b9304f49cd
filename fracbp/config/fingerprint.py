"""A digest of a user's class or function, and of all the user code and values that it refers to.

Where source exists, the digest is independent of the Python version, the machine and the files' location.
Source is used only if it compiles to the bytecode that runs. That excludes a file edited after its import,
and distinguishes lambdas on one line. Every string that enters a digest is part of the stored format.
"""

__lazy_modules__ = ["numpy"]

import __future__

import ast
import dis
import hashlib
import inspect
import linecache
import os
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import cached_property, partial, partialmethod
from importlib import import_module
from importlib.util import find_spec, resolve_name
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fracbp.caching import cache_per_call
from fracbp.errors import is_framework_module

type FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_FUTURE_FLAG = __future__.annotations.compiler_flag
_IGNORED_FIELDS = ("ctx", "kind", "type_comment", "returns")
_HEAP_TYPE = 1 << 9  # a flag of every class that a `class` statement has created
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


class Source(NamedTuple):
    tree: list[Any]  # the normalised syntax tree of the parameter names and the body
    annotation_names: frozenset[str]  # identifiers that occur only in the parts that `tree` omits


def find_source(code: CodeType) -> Source | None:
    """Return the source of the function that `code` belongs to, or None if no source compiles to `code`."""
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename))
    expected = describe_bytecode(code)
    matches = [
        (compiled, node)
        for compiled, node in _compile_functions(text, code.co_flags & _FUTURE_FLAG)
        if compiled.co_qualname == code.co_qualname and describe_bytecode(compiled) == expected
    ]
    if not matches:
        return None
    _, node = max(matches, key=lambda match: match[0] == code)  # equality also compares the positions
    # Defaults and decorators are evaluated outside `code`, so their source is unverified. Their values count.
    parameters = [_normalise(value) for name, value in ast.iter_fields(node.args) if "default" not in name]
    tree = [type(node).__name__, parameters, _normalise(node.body)]
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    names |= {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}
    return Source(tree, frozenset(names.difference(_iterate_strings(tree))))


def describe_bytecode(value: Any) -> object:
    """Describe a code object, or one of its constants, without file names and positions."""
    if isinstance(value, CodeType):
        counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
        names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
        return [value.co_code, value.co_exceptiontable, counts, names, describe_bytecode(value.co_consts)]
    if isinstance(value, tuple):
        return [describe_bytecode(item) for item in value]
    if isinstance(value, frozenset):  # its order depends on the hash seed
        return ("frozenset", sorted(ascii(describe_bytecode(item)) for item in value))
    return ascii(value)


def iterate_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of the functions and classes nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code(constant)


@cache_per_call
def _compile_functions(text: str, flags: int) -> list[tuple[CodeType, FunctionNode]]:
    """Return each function of a module or a notebook cell, as code and as a syntax tree."""
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
            # IPython compiles each statement alone, which changes the bytecode of calls on imported names.
            units = [module, *(ast.Module([statement], []) for statement in module.body)]
            compiled = [compile(unit, "<source>", "exec", flags, dont_inherit=True) for unit in units]
    except (SyntaxError, ValueError):
        return []
    nodes: dict[tuple[str, int], list[FunctionNode]] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.Lambda):
            nodes.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min(each.lineno for each in (node, *node.decorator_list))
            nodes.setdefault((node.name, first_line), []).append(node)
    functions = []
    for code in (code for unit in compiled for code in iterate_code(unit)):
        candidates = nodes.get((code.co_name, code.co_firstlineno), [])
        if len(candidates) > 1:  # `ast.walk` lists an inner lambda after the one that contains it
            candidates = [node for node in candidates if _contains_instructions(node.body, code)]
        if candidates:
            functions.append((code, candidates[-1]))
    return functions


def _contains_instructions(body: Any, code: CodeType) -> bool:
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    ]
    return bool(spans) and all(start <= first and last <= end for first, last in spans)


def _normalise(node: Any) -> Any:
    """Convert to nested lists. Empty fields are omitted, since later versions of Python add some."""
    if isinstance(node, list):
        return [_normalise(item) for item in node if not _has_no_effect(item)]
    if isinstance(node, ast.Constant):
        return ["Constant", ascii(node.value)]
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, ast.JoinedStr):  # some versions of Python insert empty strings
        return ["JoinedStr", [_normalise(part) for part in node.values if getattr(part, "value", 0) != ""]]
    if isinstance(node, ast.AST):
        fields = {name: _normalise(value) for name, value in ast.iter_fields(node)}
        kept = [[name, value] for name, value in fields.items() if value and name not in _IGNORED_FIELDS]
        return [type(node).__name__, sorted(kept)]
    return node


def _has_no_effect(node: Any) -> bool:
    """Return whether `node` is a docstring, `...` or `pass`."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _iterate_strings(tree: Any) -> Iterator[str]:
    if isinstance(tree, str):
        yield tree
    elif isinstance(tree, list):
        for item in tree:
            yield from _iterate_strings(item)


class Fingerprint(NamedTuple):
    source: str  # the digest that is stored
    bytecode: str  # equal in a worker process, which has the same Python but may have no source


def compute_fingerprint(definition: Any) -> Fingerprint:
    """Return the fingerprint of a class or a function, with its captured values as they are now."""
    package = str(getattr(definition, "__module__", "")).partition(".")[0]
    if isinstance(definition, type) and is_framework_module(package) and package != "builtins":
        digest = compute_digest(get_stored_name(definition))
        return Fingerprint(digest, digest)
    array_digests: dict[int, tuple[Any, object]] = {}
    describers = (_Describer(package, uses_source, array_digests) for uses_source in (True, False))
    return Fingerprint(*(compute_digest(describer.describe(definition)) for describer in describers))


@cache_per_call
def get_fingerprint(definition: Any) -> Fingerprint:
    """Return the fingerprint as of its first use in this call. Training may mutate a captured value."""
    return compute_fingerprint(definition)


def compute_digest(description: object) -> str:
    return f"sha256-{hashlib.sha256(ascii(description).encode()).hexdigest()[:16]}"


def get_stored_name(definition: Any) -> str:
    """Return the dotted name. A class of fracbp declares `_stored_name`, which a rename leaves unchanged."""
    declared = getattr(definition, "__dict__", {}).get("_stored_name")
    return declared or f"{definition.__module__ or '__main__'}.{definition.__qualname__}"


def is_constant(value: object) -> bool:
    """Return whether `repr(value)` describes it fully, and is equal in every process."""
    plain = value is None or isinstance(value, str | bytes | Number | Enum | PurePath | range)
    return plain or get_stored_name(type(value)) in ("torch.dtype", "torch.device")


class _Describer:
    """Converts objects into nested lists of text. A definition of another installed package is its name."""

    def __init__(self, package: str, uses_source: bool, array_digests: dict[int, tuple[Any, object]]) -> None:
        self._package, self._uses_source = package, uses_source
        # Both are keyed by id. They keep each object alive, so that no other one can take its id.
        self._array_digests = array_digests
        self._digests: dict[int, tuple[Any, object]] = {}

    def describe(self, value: Any) -> object:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, PurePath) or (type(value) is str and PurePath(value).is_absolute()):
            return _describe_path(Path(value))
        if is_constant(value) and not isinstance(value, Enum):
            return repr(value)
        value = self._unwrap(value)
        is_array = isinstance(value, np.ndarray) or _is_torch_instance(value, "Tensor")
        digests = self._array_digests if is_array else self._digests
        if id(value) not in digests:
            digests[id(value)] = value, "cycle"
            description = self._describe_array(value) if is_array else self._describe_object(value)
            digests[id(value)] = value, compute_digest(description)
        return digests[id(value)][1]

    def _describe_all(self, *values: Any) -> list[object]:
        return [self.describe(value) for value in values]

    def _describe_object(self, value: Any) -> object:
        if isinstance(value, type):
            return self._describe_class(value) if self._is_user_code(value) else _get_library_name(value)
        if isinstance(value, FunctionType):
            return (
                self._describe_function(value) if self._is_user_code(value) else self._describe_library(value)
            )
        if isinstance(value, ModuleType):
            return "fracbp" if value.__name__.partition(".")[0] == "fracbp" else value.__name__
        if _is_process_state(value) or isinstance(value, Iterator):
            return "state"
        if type(value) in (tuple, list):
            return [type(value).__name__, self._describe_all(*value)]
        if type(value) is dict:
            return ["dict", [self._describe_all(*item) for item in value.items()]]
        if isinstance(value, set | frozenset):  # its order depends on the hash seed
            return ["set", sorted(map(ascii, self._describe_all(*value)))]
        if isinstance(value, partial | partialmethod):
            return ["partial", self._describe_all(value.func, value.args, value.keywords)]
        if isinstance(value, MethodType):
            return ["method", self._describe_all(value.__func__, value.__self__)]
        if isinstance(value, property):
            return ["property", self._describe_all(value.fget, value.fset)]
        if isinstance(value, cached_property):
            return ["property", self.describe(value.func)]
        if (inspect.isroutine(value) or isinstance(value, np.ufunc)) and hasattr(value, "__name__"):
            return ["builtin", self._describe_all(value.__name__, getattr(value, "__self__", None))]
        return ["instance", self._describe_all(type(value), _get_state(value))]

    def _describe_array(self, array: Any) -> object:
        if isinstance(array, np.ndarray):
            if array.dtype.hasobject or type(array) is np.ma.MaskedArray:
                return ["array", self.describe(array.tolist())]
            stored = np.ascontiguousarray(array[_index_without_broadcasts(array.strides)])
            return ["array", str(array.dtype), array.shape, _hash_bytes(stored.reshape(-1).view(np.uint8))]
        import torch

        if torch.nn.parameter.is_lazy(array):
            return "uninitialized"
        header = ["tensor", str(array.dtype), tuple(array.shape), array.requires_grad]
        tensor = array.detach().dequantize() if array.is_quantized else array.detach()
        if tensor.is_meta:
            return header
        if tensor.layout != torch.strided:
            sparse = tensor.to_sparse().coalesce()
            return [header, self._describe_all(sparse.indices(), sparse.values())]
        tensor = tensor[_index_without_broadcasts(tensor.stride())].resolve_conj().resolve_neg()
        flat = tensor.cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        return [header, _hash_bytes(flat.view(torch.uint8).numpy())]

    def _describe_class(self, kind: type) -> object:
        members = []
        for name, member in sorted(vars(kind).items()):
            member = self._unwrap(member)
            if self._is_authored(kind, name, member):
                members.append([name, self.describe(member)])
        if issubclass(kind, Enum):
            members.append(["members", self.describe({each.name: each.value for each in kind})])
        for item in fields(kind) if is_dataclass(kind) else ():
            # cloudpickle copies `MISSING`, so it is recognised by its type.
            defaults = [
                each for each in (item.default, item.default_factory) if type(each) is not type(MISSING)
            ]
            members.append([item.name, self._describe_all(defaults, dict(item.metadata))])
        return ["class", kind.__name__, self._describe_all(*kind.__bases__), members]

    def _is_authored(self, kind: type, name: str, member: Any) -> bool:
        """Return False for the members that Python and torch generate, which differ between versions."""
        if name.startswith(("__annotat", "_abc_")) or (issubclass(kind, Enum) and name in kind.__members__):
            return False
        is_special = name.startswith("_") and name.endswith("_")
        if not isinstance(member, FunctionType):
            return not is_special and not inspect.ismemberdescriptor(member)
        is_of_dataclass = member.__code__.co_qualname.startswith("__create_fn__")
        is_of_namedtuple = member.__globals__.get("__name__", "").startswith("namedtuple_")
        if is_special and (is_of_dataclass or is_of_namedtuple or not self._is_user_code(member)):
            return False
        # torch copies an inherited `step` into an optimizer's class when it creates the first instance.
        inherited = [self._unwrap(vars(base).get(name)) for base in kind.__mro__[1:]]
        return not any(getattr(other, "__code__", None) == member.__code__ for other in inherited)

    def _describe_function(self, function: FunctionType) -> object:
        code = function.__code__
        source = find_source(code) if self._uses_source else None
        ignored = source.annotation_names if source else frozenset()
        instructions = [
            instruction
            for nested in iterate_code(code)
            for instruction in dis.get_instructions(nested)
            if instruction.opname != "EXTENDED_ARG"
        ]
        global_names = {each.argval for each in instructions if each.opname in _GLOBAL_LOADS}
        captured = {name: function.__globals__[name] for name in global_names & function.__globals__.keys()}
        captured = {name: value for name, value in captured.items() if not name.endswith("__")}
        variables = [*captured.items(), *_get_closure(function).items()]
        variables = sorted((each for each in variables if each[0] not in ignored), key=lambda each: each[0])
        modules = [value for _, value in variables if isinstance(value, ModuleType)]
        modules += self._import_user_modules(function, instructions)
        names = {name for nested in iterate_code(code) for name in nested.co_names} - ignored
        values = variables, self._get_attributes(modules, sorted(names))
        defaults = function.__defaults__, function.__kwdefaults__
        attributes = {name: value for name, value in vars(function).items() if not name.startswith("_")}
        body = source.tree if source else describe_bytecode(code)
        return ["function", body, self._describe_all(values, defaults, attributes)]

    def _describe_library(self, function: FunctionType) -> object:
        """A library's factory returns functions of one name, which differ in their closures."""
        is_exported = getattr(sys.modules.get(function.__module__), function.__name__, None) is function
        closure = {} if is_exported else _get_closure(function)
        return [_get_library_name(function), self.describe(closure)]

    def _import_user_modules(
        self, function: FunctionType, instructions: list[dis.Instruction]
    ) -> list[ModuleType]:
        """Return the user's modules that `function` imports only when it runs."""
        modules = {}
        for index, instruction in enumerate(instructions):
            if instruction.opname != "IMPORT_NAME":
                continue
            level, members = instructions[index - 2].argval, instructions[index - 1].argval
            with suppress(Exception):  # the function raises the error itself, if it reaches the import
                name = resolve_name("." * level + instruction.argval, function.__globals__.get("__package__"))
                if self._is_user_module(name):
                    __import__(name, fromlist=members if isinstance(members, tuple) else ())
                    modules[name] = import_module(name)
        return [modules[name] for name in sorted(modules)]

    def _get_attributes(self, modules: list[ModuleType], names: list[str]) -> list[tuple[str, Any]]:
        """Return what `helpers.scale` or `mine.helpers.scale` may refer to, in the user's own modules."""
        attributes = []
        for module in modules:  # the loop appends submodules
            if not self._is_user_module(module.__name__):
                continue
            for name in names:
                if name.endswith("__") or name not in vars(module):
                    continue
                value = vars(module)[name]
                if not isinstance(value, ModuleType):
                    attributes.append((name, value))
                elif value not in modules:
                    modules.append(value)
        return attributes

    def _unwrap(self, value: Any) -> Any:
        """Remove the decorators of libraries, like `torch.no_grad()`, `staticmethod` and `cache`."""
        while not isinstance(value, type | MethodType):
            if isinstance(value, FunctionType) and self._is_user_code(value):
                break
            if isinstance(value, staticmethod | classmethod):
                value = value.__func__
            elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
                value = value.__wrapped__
            else:
                break
        return value

    def _is_user_code(self, definition: FunctionType | type) -> bool:
        if isinstance(definition, FunctionType):  # a decorator copies the `__module__` of what it wraps
            return self._is_user_module(definition.__globals__.get("__name__") or "__main__")
        if definition.__module__ == "builtins":  # as `exec` names the module of a class
            return bool(definition.__flags__ & _HEAP_TYPE)
        return self._is_user_module(definition.__module__)

    def _is_user_module(self, name: str) -> bool:
        package = name.partition(".")[0]
        if is_framework_module(package):
            return False
        if package in (self._package, "__main__"):
            return True
        if package in sys.modules:
            file = getattr(sys.modules[package], "__file__", None)
        else:
            file = getattr(find_spec(package), "origin", None)
        return not _INSTALL_DIRECTORIES.intersection(PurePath(file or "").parts)


def _get_library_name(definition: Any) -> str:
    """Omit the modules that move between releases: private ones, and all of fracbp's."""
    package, *parts, name = get_stored_name(definition).split(".")
    public_parts = [] if package == "fracbp" else [part for part in parts if not part.startswith("_")]
    return ".".join([package, *public_parts, name])


def _describe_path(path: Path) -> object:
    """Omit the machine's own prefix. What the code reads from a file shows in its behaviour."""
    if not path.is_absolute():
        return ["path", path.as_posix()]
    with suppress(OSError):  # text that begins with a slash may be too long for a path
        if path.is_dir():
            return "directory"
    return ["path", path.name]


def _get_closure(function: FunctionType) -> dict[str, Any]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is still empty
            closure[name] = cell.cell_contents
    return closure


def _get_state(value: Any) -> object:
    """Return the values that an instance holds."""
    if isinstance(value, Enum):
        return value.name
    if _is_torch_instance(value, "nn", "Module"):
        return _get_module_state(value)
    attributes = dict(sorted(getattr(value, "__dict__", {}).items()))
    if is_dataclass(value):
        values = {item.name: getattr(value, item.name, None) for item in fields(value)}
        # The class describes the names of its fields, and computes its cached properties.
        others = [each for each in attributes.items() if each[0] not in (*values, *dir(type(value)))]
        return list(values.values()), others
    with suppress(Exception):  # an open file or a lock has no state that pickle could copy
        if isinstance(value, Mapping) and not isinstance(value, dict):
            return list(value.items())
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
    return attributes


def _get_module_state(module: Any) -> dict[str, Any]:
    """Omit torch's empty registries, which differ between its versions, and the numbers of hooks."""
    import torch

    registries = vars(torch.nn.Module())
    state = {}
    for name, value in sorted(vars(module).items()):
        if name not in registries:
            state[name] = value
        elif value and isinstance(value, dict):
            state[name] = list(value.values() if "hooks" in name else value.items())
        elif value:
            state[name] = value
    return state


def _is_torch_instance(value: Any, *names: str) -> bool:
    """Check the type without importing torch, since reports import this module."""
    kind: Any = sys.modules.get("torch")
    for name in names:
        kind = getattr(kind, name, None)
    return kind is not None and isinstance(value, kind)


def _is_process_state(value: Any) -> bool:
    """Return whether `value` is the environment or a global generator, which each trial seeds."""
    generators = random.seed.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
    torch_generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return any(value is each for each in (os.environ, torch_generator, *generators))


def _index_without_broadcasts(strides: tuple[int, ...]) -> tuple[Any, ...]:
    return (*(slice(None) if stride else slice(1) for stride in strides), ...)


def _hash_bytes(array: np.ndarray) -> str:
    return hashlib.sha256(array.data).hexdigest()
