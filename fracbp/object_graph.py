"""The mutable state that is reachable from a Python object: snapshots, comparison and isolation.

A `state_dict` omits plain attributes, private generators and captured variables. These functions traverse the
objects themselves, so they need no knowledge of how user code stores its state.
"""

import logging
import random
import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fracbp.errors import is_framework_module, require

type ObjectPath = tuple[str | int, ...]
type FlatState = dict[ObjectPath, Any]

_CONSTANT_TYPES = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)
_GENERATOR_TYPES = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
_SKIPPED_TYPES = (ModuleType, logging.Logger)
_REFERENCE_ATTRIBUTES = {
    CellType: ("cell_contents",),
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__", "__dict__"),
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def is_generator(value: Any) -> bool:
    """Return whether `value` is a random generator whose state can be read and set."""
    return isinstance(value, _GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)


def get_generator_state(generator: Any) -> Any:
    """Return the state of a random generator of torch, NumPy or `random`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


@contextmanager
def preserve_generators(generators: Sequence[Any]) -> Iterator[None]:
    states = [get_generator_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_generator_state(generator, state)


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


# For the types whose contents are not Python objects: a function that copies them, and one that writes them.
_ACCESSORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    np.ndarray: (np.copy, np.copyto),
    set: (frozenset, lambda values, saved: values.symmetric_difference_update(values ^ saved)),
    **dict.fromkeys(_GENERATOR_TYPES, (get_generator_state, set_generator_state)),
    random.Random: (random.Random.getstate, random.Random.setstate),  # SystemRandom's overrides raise
}
_LEAF_TYPES = (Iterator, *_ACCESSORS)


@dataclass(eq=False)
class _Globals:
    """The global variables that one function names."""

    namespace: dict[str, Any]
    names: list[str]


def traverse(
    root: object, excluded_ids: Container[int] = (), follow_code: bool = False
) -> Iterator[tuple[ObjectPath, Any, dict[Any, Any]]]:
    """Yield the path, the object and its references, once for each object that `root` can reach.

    Args:
        root: Where to start.
        excluded_ids: The ids of objects that are neither yielded nor entered.
        follow_code: Also enter the user's classes, and the global variables of the user's functions.
    """
    visited: dict[int, object] = {}  # holds the objects, so that no id is reused
    pending: deque[tuple[ObjectPath, Any]] = deque([((), root)])
    while pending:
        path, value = pending.popleft()
        if id(value) in visited or id(value) in excluded_ids or isinstance(value, _SKIPPED_TYPES):
            continue
        visited[id(value)] = value
        if isinstance(value, type) and not (follow_code and _is_user_module(value.__module__)):
            continue
        references = _get_references(value)
        yield path, value, references
        for name, child in _name_references(references):
            if not isinstance(child, _CONSTANT_TYPES):
                pending.append(((*path, name), child))
        if follow_code:
            pending.extend((path, child) for child in _get_code_references(value))


def find_code_generators(root: object, visited: dict[int, object]) -> Iterator[Any]:
    """Yield the generators behind classes, closures, globals and bound methods, and extend `visited` by id.

    Unlike `traverse`, it enters only callables, so its time is independent of the size of global data. The
    order is part of the stored format: it determines each generator's seed, and so a data set's digest.
    """
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) not in visited:
            visited[id(value)] = value
            if is_generator(value):
                yield value
            else:
                pending += _iterate_callable_references(value)


def _iterate_callable_references(value: Any) -> Iterator[Any]:
    if isinstance(value, MethodType | BuiltinFunctionType | staticmethod | classmethod):
        yield from (getattr(value, name, None) for name in ("__self__", "__func__"))
    elif isinstance(value, FunctionType | type) and is_framework_module(value.__module__):
        return
    elif isinstance(value, FunctionType):
        yield from value.__defaults__ or ()
        yield from (child for cell in value.__closure__ or () for child in _get_references(cell).values())
        yield from map(value.__globals__.get, _list_names(value))
    elif isinstance(value, type):
        yield from (*value.__bases__, *vars(value).values())
    elif callable(value):  # such as a transform, or a list of them in a `Compose`
        yield type(value)
        for attribute in list(getattr(value, "__dict__", {}).values()):
            yield from attribute if isinstance(attribute, list | tuple) else [attribute]


class Snapshot:
    """The state of every object that `traverse` yields, for detecting changes and undoing them in place."""

    def __init__(self, root: object, excluded_ids: Container[int] = (), follow_code: bool = False) -> None:
        self._entries = [
            (path, value, references, _copy_contents(value))
            for path, value, references in traverse(root, excluded_ids, follow_code)
        ]
        # Each alias keeps its storage alive, so a new storage cannot take the same address.
        self._tensors = [(value, value.data, value.requires_grad, value.grad) for value in self.tensors]

    @property
    def tensors(self) -> list[Tensor]:
        return [value for _, value, _, _ in self._entries if _is_leaf_tensor(value)]

    @property
    def is_complete(self) -> bool:
        """False if the state includes an iterator, whose position can be neither read nor restored."""
        return not any(isinstance(value, Iterator) for _, value, _, _ in self._entries)

    def find_changes(self, ignored: Iterable[Tensor] = ()) -> list[ObjectPath]:
        """Return the paths that changed since the snapshot, except gradients and the `ignored` values.

        A replaced method is no change of state: torch wraps `step` on an optimizer's class at its first use.
        """
        changes, ignored_ids = [], set(map(id, ignored))
        for path, value, references, contents in self._entries:
            changes += [
                (*path, name)
                for name in _find_changed_references(value, references)
                if not (isinstance(value, type) and isinstance(getattr(value, str(name), None), FunctionType))
            ]
            if id(value) not in ignored_ids and not are_equal(contents, _copy_contents(value)):
                changes.append(path)
        return changes

    def has_moved_tensors(self) -> bool:
        """Whether a tensor has another storage, or another `requires_grad`."""
        return any(
            _get_address(tensor) != _get_address(alias) or tensor.requires_grad != requires_grad
            for tensor, alias, requires_grad, _ in self._tensors
        )

    def has_new_gradients(self) -> bool:
        return any(tensor.grad is not None for tensor, _, _, _ in self._tensors)

    def clear_gradients(self) -> None:
        """Set each `grad` to None until `restore`, so that a backward pass cannot accumulate into it."""
        for tensor, _, _, _ in self._tensors:
            tensor.grad = None

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, alias, requires_grad, gradient in self._tensors:
            tensor.data, tensor.requires_grad, tensor.grad = alias, requires_grad, gradient
        for _, value, references, contents in self._entries:
            if _find_changed_references(value, references):
                _set_references(value, references)
            if not are_equal(contents, _copy_contents(value)):
                _write_contents(value, contents)


def flatten_state(root: object, excluded_ids: Container[int] = ()) -> FlatState:
    """Return a copy of each reachable value by its path, for comparing two instances."""
    values: FlatState = {}
    for path, value, references in traverse(root, excluded_ids):
        if isinstance(value, Iterator):
            values[path] = object()  # its position is unknown, so it equals nothing
        else:
            values[path] = len(value) if isinstance(value, list | deque) else _copy_contents(value)
        if isinstance(value, Tensor):
            hooks = value._backward_hooks or (), value._post_accumulate_grad_hooks or ()
            values[*path, "autograd"] = value.requires_grad, *map(len, hooks)
        for name, child in _name_references(references):
            # Two instances can hold different callables, such as an activation that is drawn at random.
            label = getattr(child, "__qualname__", None) if callable(child) else None
            description = child if isinstance(child, _CONSTANT_TYPES) else (type(child).__qualname__, label)
            values[*path, name, "reference"] = description
    return values


def find_differences(expected: FlatState, actual: FlatState) -> set[ObjectPath]:
    """Return the paths of `expected` at which `actual` has another value, or none."""
    return {
        path for path, value in expected.items() if path not in actual or not are_equal(value, actual[path])
    }


def are_equal(first: Any, second: Any) -> bool:
    """Compare nested containers of tensors, arrays and constants exactly. NaN equals NaN."""
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
            return False
        first, second = first.to_dense(), second.to_dense()
        return torch.equal(first, second) or bool(torch.isclose(first, second, 0, 0, equal_nan=True).all())
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray):
        return (first.shape, first.tobytes()) == (second.shape, second.tobytes())
    if isinstance(first, dict):
        return are_equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    return bool(first == second or (first != first and second != second))


def copy_shared_objects[Root](root: Root, sibling: object) -> tuple[Root, set[int]]:
    """Replace each object that `root` shares with `sibling` by a copy, and give its tensors their own memory.

    Objects that are private to `root` are kept, so hooks and closures that refer to them stay valid.

    Returns:
        The isolated root, and the ids of the objects that remain shared: functions, and resources such as
        open files.
    """
    foreign = {id(value): value for _, value, _ in traverse(sibling)}
    addresses = {_get_address(value) for value in foreign.values()} - {None}
    holder = [root]
    private = list(traverse(holder, foreign))
    # `deepcopy` returns what its memo holds. It must rebuild the containers that cannot be assigned to.
    memo: dict[int, Any] = {
        id(value): value
        for _, value, _ in private
        if not isinstance(value, tuple | partial | MethodType)
        and not (isinstance(value, np.ndarray) and _get_address(value) in addresses)
    }
    for _, value, references in private:
        if _is_leaf_tensor(value) and _get_address(value) in addresses:
            value.data = deepcopy(value.detach(), memo)
        elif isinstance(value, dict | list | deque | CellType) or hasattr(value, "__slots__"):
            copies = {key: _copy_shared(child, memo) for key, child in references.items()}
            if not isinstance(value, tuple) and _find_changed_references(value, copies):
                _set_references(value, copies)
    return holder[0], {id(value) for _, value, _ in traverse(holder)} & foreign.keys()


def _copy_shared(value: Any, memo: dict[int, Any]) -> Any:
    if id(value) in memo or isinstance(value, _CONSTANT_TYPES):
        return memo.get(id(value), value)
    tensors = [each for _, each, _ in traverse(value, memo) if isinstance(each, Tensor)]
    # torch refuses to copy a computed tensor, such as the weight that `weight_norm` keeps on its layer.
    extended = memo | {id(tensor): tensor.detach().clone() for tensor in tensors if not tensor.is_leaf}
    try:
        result = deepcopy(value, extended)
    except Exception as error:
        require(
            not tensors,
            f"every network would share one {type(value).__name__}, which cannot be copied ({error}): "
            "create it inside the model function",
        )
        return value
    # `deepcopy` lists its originals under the id of its memo, which is reused once `extended` is freed.
    originals = extended.pop(id(extended), [])
    memo.update(extended)
    memo.setdefault(id(memo), []).extend(originals)
    for tensor in filter(_is_leaf_tensor, tensors):  # `deepcopy` drops a tensor's hooks and attributes
        duplicate = memo.get(id(tensor), tensor)
        if duplicate is not tensor:
            vars(duplicate).update(vars(tensor) | vars(duplicate))
            for hook in (tensor._backward_hooks or {}).values():
                duplicate.register_hook(hook)
            for hook in (tensor._post_accumulate_grad_hooks or {}).values():
                duplicate.register_post_accumulate_grad_hook(hook)
    return result


def _name_references(references: dict[Any, Any]) -> list[tuple[str | int, Any]]:
    """Replace keys that differ between instances, such as parameters and hook ids, by their indices."""
    return [
        (key if isinstance(key, str) else index, child)
        for index, (key, child) in enumerate(references.items())
    ]


def _get_references(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, _LEAF_TYPES):
        return {}
    if isinstance(value, _Globals):
        return {name: value.namespace[name] for name in value.names if name in value.namespace}
    if isinstance(value, type):
        return {
            name: member
            for name, member in vars(value).items()
            if not name.startswith(("__", "_abc_")) or isinstance(member, FunctionType)
        }
    names = _REFERENCE_ATTRIBUTES.get(type(value), ("__dict__",))
    if isinstance(value, FunctionType) and is_framework_module(value.__globals__.get("__name__")):
        names = ("__closure__",)  # it may wrap the user's code, but its attributes are torch's own caches
    if hasattr(type(value), "__slots__"):
        members = (member for base in type(value).__mro__ for member in vars(base).values())
        names += tuple(member.__name__ for member in members if isinstance(member, MemberDescriptorType))
    references = {}
    for name in names:
        with suppress(AttributeError, ValueError):  # an unset slot, or an empty cell
            references[name] = object.__getattribute__(value, name)
    return references


def _set_references(value: Any, references: dict[Any, Any]) -> None:
    if isinstance(value, dict):
        value.clear()
        for key, child in references.items():
            value[key] = child
    elif isinstance(value, list | deque):
        value.clear()
        value.extend(references.values())
    elif isinstance(value, _Globals):
        value.namespace.update(references)
    else:
        current, set_attribute = (
            _get_references(value),
            setattr if isinstance(value, type) else object.__setattr__,
        )
        for name, child in references.items():
            if name not in current or current[name] is not child:
                set_attribute(value, name, child)


def _find_changed_references(value: Any, references: dict[Any, Any]) -> list[str | int]:
    before, after = dict(_name_references(references)), dict(_name_references(_get_references(value)))
    return [
        name
        for name in before | after
        if name not in before or name not in after or not _is_same_reference(before[name], after[name])
    ]


def _is_same_reference(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, _CONSTANT_TYPES) and are_equal(first, second))


def _get_code_references(value: Any) -> list[Any]:
    if isinstance(value, type):
        return list(value.__bases__)
    if isinstance(value, FunctionType) and _is_user_module(value.__globals__.get("__name__")):
        names = [name for name in _list_names(value) if not name.startswith("__")]
        namespaces = [value.__globals__]
        for namespace in namespaces:  # it grows by the user's modules, for state such as `config.step`
            for module in map(namespace.get, names):
                is_followed = isinstance(module, ModuleType) and _is_user_module(module.__name__)
                if is_followed and not any(vars(module) is each for each in namespaces):
                    namespaces.append(vars(module))
        return [_Globals(namespace, names) for namespace in namespaces]
    return [type(value)]


def _list_names(function: FunctionType) -> list[str]:
    codes = [function.__code__]
    for code in codes:  # it grows by the nested functions
        codes += [constant for constant in code.co_consts if isinstance(constant, type(code))]
    return [name for code in codes for name in code.co_names]


def _is_user_module(name: str | None) -> bool:
    file = getattr(sys.modules.get(name or ""), "__file__", None) or ""
    return not is_framework_module(name) and {"site-packages", "dist-packages"}.isdisjoint(
        PurePath(file).parts
    )


def _is_leaf_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and value.is_leaf


def _copy_contents(value: Any) -> Any:
    if isinstance(value, Tensor):
        return None if is_lazy(value) else value.detach().clone()
    return next((read(value) for cls, (read, _) in _ACCESSORS.items() if isinstance(value, cls)), None)


def _write_contents(value: Any, contents: Any) -> None:
    if isinstance(value, Tensor) and contents is not None:
        value.data.copy_(contents)
    for cls, (_, write) in _ACCESSORS.items():
        if isinstance(value, cls):
            write(value, contents)


def _get_address(value: Any) -> int | None:
    """The address of the memory that backs a tensor or an array, which all its views share."""
    if isinstance(value, np.ndarray) and value.size:
        return (value.base if isinstance(value.base, np.ndarray) else value).ctypes.data
    if _is_leaf_tensor(value) and value.layout == torch.strided and value.numel():
        return value.untyped_storage().data_ptr()
    return None
