"""Records what a piece of torch code does while it runs, so that no decision rests on its type or source."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fracbp.randomness import global_state_lock

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_COPIES = (_aten.copy_, _aten._to_copy)
_UNDISPATCHED_READS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__"}
_VECTOR_LANE_COUNT = 16  # float32 values in an AVX-512 register


@dataclass
class Observation:
    """Each text field names the first operation of its kind, or is None if there was none.

    Attributes:
        value_read: Passes a tensor's value, or a shape that depends on it, to Python.
        host_copy: Moves data between the host and a GPU.
        random_draw: Draws from a torch generator.
        cpu_draw: Draws from a generator on the CPU.
        uses_gpu: An operation had a tensor on a GPU.
        has_unsafe_convolution: A narrow, strided 1×1 convolution ran. In the channels-last layout, oneDNN's
            backward pass for it writes out of bounds.
        has_padding_index: An embedding had a `padding_idx`.
        allocated_value_count: The number of elements in all newly allocated results.
        written_storages: The `_cdata` of each storage that was written in place.
    """

    value_read: str | None = None
    host_copy: str | None = None
    random_draw: str | None = None
    cpu_draw: str | None = None
    uses_gpu: bool = False
    has_unsafe_convolution: bool = False
    has_padding_index: bool = False
    allocated_value_count: int = 0
    written_storages: set[int] = field(default_factory=set)


@contextmanager
def observe_operations() -> Iterator[Observation]:
    """Record the operations of this thread, and of the backward passes that it starts."""
    observation = Observation()
    with use_dispatch_mode(_DispatchObserver(observation)):
        yield observation


class DispatchMode(TorchDispatchMode):
    """The base of the modes that fill an `Observation`."""

    def __init__(self, observation: Observation) -> None:
        super().__init__()
        self.observation = observation

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operation imports torch._dynamo, which takes over a second


@contextmanager
def use_dispatch_mode(mode: DispatchMode) -> Iterator[None]:
    """Enter `mode`, and add to its observation the value reads that the dispatcher does not see."""
    # A compiled module would trace the observers. Only code that has loaded the compiler can be compiled.
    is_compiler_loaded = "torch._dynamo" in sys.modules
    # A stance and a mode each restore a global on exit. Overlapping threads would leave `torch.compile` off.
    with (
        global_state_lock,
        torch.compiler.set_stance("force_eager") if is_compiler_loaded else nullcontext(),
        _FunctionObserver(mode.observation),
        mode,
    ):
        yield


def runs_python_in_backward(loss: Tensor) -> bool:
    """Call `loss.backward()` on the CPU, and return whether autograd called back into Python.

    Hooks, custom functions and activation checkpointing do. Only such code can use a global generator.
    """
    is_in_engine, has_run_python = False, False

    def profile(frame: FrameType, event: str, function: Any) -> None:
        nonlocal is_in_engine, has_run_python
        if event in ("c_call", "c_return") and function.__name__ == "run_backward":
            is_in_engine = event == "c_call"
        has_run_python |= is_in_engine and event == "call"

    previous = sys.getprofile()
    sys.setprofile(profile)
    try:
        loss.backward()
    finally:
        sys.setprofile(previous)
    return has_run_python


class _FunctionObserver(TorchFunctionMode):
    """On the CPU, these reads do not pass through the dispatcher."""

    def __init__(self, observation: Observation) -> None:
        super().__init__()
        self.observation = observation

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(function, "__name__", None)) in _UNDISPATCHED_READS:
            self.observation.value_read = self.observation.value_read or name
        return function(*args, **(kwargs or {}))


class _DispatchObserver(DispatchMode):
    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, observation, name = kwargs or {}, self.observation, str(operator)
        arguments = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
        result = operator(*args, **kwargs)
        if reads_value(operator, args):
            observation.value_read = observation.value_read or name
        tensors = _list_tensors((arguments, result))
        is_on_gpu = any(tensor.is_cuda for tensor in tensors)
        observation.uses_gpu |= is_on_gpu
        if is_on_gpu and _copies_with_host(operator, tensors):
            observation.host_copy = observation.host_copy or name
        if _draws_random(operator, arguments):
            observation.random_draw = observation.random_draw or name
            observation.cpu_draw = observation.cpu_draw or (None if is_on_gpu else name)
        observation.has_padding_index |= arguments.get("padding_idx", -1) >= 0
        observation.has_unsafe_convolution |= _is_unsafe_convolution(arguments)
        if all(each.alias_info is None for each in operator._schema.returns):
            # A tensor of bytes is a kernel's workspace, such as that of oneDNN's LSTM.
            values = (tensor for tensor in _list_tensors(result) if tensor.dtype != torch.uint8)
            observation.allocated_value_count += sum(map(Tensor.numel, values))
        for each in operator._schema.arguments:
            if each.alias_info is not None and each.alias_info.is_write:
                written = (
                    tensor for tensor in _list_tensors(arguments.get(each.name)) if not tensor.is_sparse
                )
                observation.written_storages.update(tensor.untyped_storage()._cdata for tensor in written)
        return result


def _list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def reads_value(operator: Any, args: Sequence[Any]) -> bool:
    """Return whether the call passes a tensor's value, or a shape that depends on it, to Python."""
    if operator.overloadpacket in _INDEXING:
        return any(index.dtype == torch.bool for index in _list_tensors(args[1]))
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def _copies_with_host(operator: Any, tensors: list[Tensor]) -> bool:
    if operator.overloadpacket is _aten.lift_fresh:  # the only visible part of `torch.tensor(data, device=)`
        return True
    # Other operations take a CPU tensor without dimensions as a kernel argument.
    is_copy = operator.overloadpacket in _COPIES
    return any(tensor.is_cpu and tensor.numel() and (is_copy or tensor.ndim) for tensor in tensors)


def _draws_random(operator: Any, arguments: dict[str, Any]) -> bool:
    """Attention and recurrent kernels carry the tag even when their dropout probability is 0."""
    names = [each.name for each in operator._schema.arguments if each.name in ("dropout", "dropout_p")]
    is_seeded = torch.Tag.nondeterministic_seeded in operator.tags
    return is_seeded and all(arguments.get(name, 0) > 0 for name in names)


def _is_unsafe_convolution(arguments: dict[str, Any]) -> bool:
    if not arguments.keys() >= {"weight", "stride", "groups"}:
        return False
    first_channels, second_channels, *kernel_size = arguments["weight"].shape
    is_narrow = min(first_channels // arguments["groups"], second_channels) < _VECTOR_LANE_COUNT
    return is_narrow and max(kernel_size) == 1 and max(arguments["stride"]) > 1
