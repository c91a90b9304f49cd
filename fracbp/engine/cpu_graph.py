"""The CPU's counterpart of a CUDA graph: a step's kernel calls, recorded once and replayed on fixed buffers.

A replay skips the module's Python code, `vmap`, autograd, every view and most allocations, which take most
of a small network's step. It runs the same kernels, so its results are those of the eager step.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fracbp.engine.cuda_graph import GraphRunner, Step
from fracbp.observation import DispatchMode, Observation, reads_value, use_dispatch_mode

_aten = torch.ops.aten
_COPIES = (_aten.clone.default, _aten._to_copy.default)
_CONSTANTS = (_aten.zeros, _aten.ones, _aten.scalar_tensor, _aten.ones_like, _aten.new_zeros, _aten.new_ones)
_ARITHMETIC = tuple(getattr(_aten, name + end) for name in ("add", "sub", "mul", "div") for end in ("", "_"))


class _TensorView(NamedTuple):
    """A tensor's geometry at the time of a call. A later operation may change the tensor's own."""

    storage_id: int
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


class _Call(NamedTuple):
    operator: Any
    args: list[Any]  # each tensor in these three is a `_TensorView`
    kwargs: dict[str, Any]
    results: list[_TensorView | None]  # None where a result is not a new tensor
    storage_ids: set[int]


def _map_leaves(function: Callable[[Any], Any], leaf_type: type, value: Any) -> Any:
    """Map over an operator's argument, which is at most a list. It is ten times as fast as `tree_map`."""
    if isinstance(value, leaf_type):
        return function(value)
    if isinstance(value, list | tuple):
        return [function(each) if isinstance(each, leaf_type) else each for each in value]
    return value


def _list_results(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else [result]


class _Recorder(DispatchMode):
    """Runs a step, and records each call that writes memory."""

    def __init__(self, observation: Observation) -> None:
        super().__init__(observation)
        self.calls: list[_Call] = []
        self.storages: dict[int, UntypedStorage] = {}  # kept alive, so that no id is reused
        self.temporary_ids: set[int] = set()  # of the storages that the step allocates
        self.has_unsupported_tensor = False

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator is _aten.lift_fresh.default:  # `torch.tensor(data)`, which the step may then modify
            operator = _aten.clone.default
        result = operator(*args, **kwargs)
        if reads_value(operator, args):
            self.observation.value_read = self.observation.value_read or str(operator)
        if torch.Tag.inplace_view not in operator.tags:
            self._record_call(operator, args, kwargs, _list_results(result))
        return result

    def _record_call(self, operator: Any, args: Any, kwargs: dict[str, Any], results: Sequence[Any]) -> None:
        storage_ids: set[int] = set()
        describe = partial(_map_leaves, partial(self._describe_tensor, storage_ids), Tensor)
        args, kwargs = list(map(describe, args)), {name: describe(each) for name, each in kwargs.items()}
        argument_ids = set(storage_ids)
        views = [
            view if isinstance(view, _TensorView) and view.storage_id not in argument_ids else None
            for view in describe(results)
        ]
        self.has_unsupported_tensor |= any(isinstance(each, list | tuple) for each in results)
        self.temporary_ids |= storage_ids - argument_ids
        is_check = not operator._schema.returns  # such as the one that raises for a singular matrix
        if any(views) or operator._schema.is_mutable or is_check:  # any other call only creates views
            self.calls.append(_Call(operator, args, kwargs, views, storage_ids))

    def _describe_tensor(self, storage_ids: set[int], tensor: Tensor) -> _TensorView | None:
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
            self.has_unsupported_tensor = True
            return None
        storage = tensor.untyped_storage()
        self.storages[storage._cdata] = storage
        storage_ids.add(storage._cdata)
        return _TensorView(
            storage._cdata, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()
        )


class CpuGraph:
    """The calls of a `_Recorder`, bound to their tensors."""

    @torch.inference_mode()  # calls on inference tensors skip autograd's dispatch
    def __init__(self, recorder: _Recorder) -> None:
        storages = recorder.storages | dict(_allocate_temporaries(recorder))

        @cache
        def create_tensor(view: _TensorView) -> Tensor:
            tensor = torch.empty(0, dtype=view.dtype, device="cpu")
            return tensor.set_(storages[view.storage_id], view.offset, view.shape, view.strides)

        convert = partial(_map_leaves, create_tensor, _TensorView)
        self._calls = []
        for call in recorder.calls:
            args, kwargs = list(map(convert, call.args)), {k: convert(v) for k, v in call.kwargs.items()}
            self._calls.append(_bind_call(call.operator, args, kwargs, convert(call.results)))

    @torch.inference_mode()
    def replay(self) -> None:
        for call in self._calls:
            call()


def _allocate_temporaries(recorder: _Recorder) -> Iterator[tuple[int, UntypedStorage]]:
    """Yield a buffer for each temporary. One is reused after its last use, while it is still in the cache."""
    temporary_ids = [call.storage_ids & recorder.temporary_ids for call in recorder.calls]
    last_uses = {each: index for index, ids in enumerate(temporary_ids) for each in ids}
    live: dict[int, UntypedStorage] = {}
    free: dict[int, list[UntypedStorage]] = defaultdict(list)
    for index, ids in enumerate(temporary_ids):
        for each in ids - live.keys():
            byte_count = recorder.storages[each].nbytes()
            live[each] = free[byte_count].pop() if free[byte_count] else UntypedStorage(byte_count)
            yield each, live[each]
        for each in ids:
            if last_uses[each] == index:
                free[live[each].nbytes()].append(live.pop(each))


def _bind_call(
    operator: Any, args: list[Any], kwargs: dict[str, Any], outputs: list[Tensor | None]
) -> Callable[[], object]:
    """Return a function that calls `operator`, and leaves its new results in `outputs`."""
    tensors = [each for each in outputs if each is not None]
    if not kwargs:
        operator, args = _convert_number(operator, args)
        if binding := _find_python_binding(operator, args):
            return partial(binding, *args, out=tensors[0]) if tensors else partial(binding, *args)
    if not tensors:
        return partial(operator._op, *args, **kwargs)
    if operator.overloadpacket in _CONSTANTS:  # their results depend on no tensor's values
        return partial(tensors[0].copy_, operator._op(*args, **kwargs))
    if operator in _COPIES:
        return partial(tensors[0].copy_, args[0])
    overload, names = _find_out_overload(operator)
    # A loss with a reduction resizes its output to that of its input and back, which `out=` warns of.
    is_compact = all(each.nbytes == each.untyped_storage().nbytes() for each in tensors)
    if is_compact and len(names) == len(tensors) == len(outputs):
        return partial(overload._op, *args, **kwargs, **dict(zip(names, tensors, strict=True)))

    def call_and_copy() -> None:
        for output, result in zip(outputs, _list_results(operator._op(*args, **kwargs)), strict=True):
            if output is not None:
                output.copy_(result)

    return call_and_copy


def _convert_number(operator: Any, args: list[Any]) -> tuple[Any, list[Any]]:
    """Convert the number in an arithmetic call to a tensor once, which torch would do at every call."""
    match args:
        case [Tensor(dtype=torch.float32 | torch.float64) as tensor, int() | float() as number] if (
            abs(number) <= 2**53
        ):
            if operator.overloadpacket in _ARITHMETIC:
                return operator.overloadpacket.Tensor, [tensor, tensor.new_tensor(number)]
            if operator.overloadpacket is _aten.rsub:
                return _aten.sub.Tensor, [tensor.new_tensor(number), tensor]
    return operator, args


def _find_python_binding(operator: Any, args: list[Any]) -> Callable[..., object] | None:
    """Return torch's own function for an arithmetic call on tensors, which has less overhead."""
    if operator.overloadpacket not in _ARITHMETIC or not all(isinstance(each, Tensor) for each in args):
        return None
    return getattr(Tensor if operator._schema.is_mutable else torch, operator.overloadpacket.__name__)


@cache
def _find_out_overload(operator: Any) -> tuple[Any, list[str]]:
    """Return the overload that writes into given tensors, and their argument names, or else `(None, [])`."""

    def list_inputs(schema: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in schema.arguments if not each.is_out]

    packet = operator.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        outputs = [each for each in overload._schema.arguments if each.is_out]
        is_tensor_only = outputs and all(str(each.type) == "Tensor" for each in outputs)
        if is_tensor_only and list_inputs(overload._schema) == list_inputs(operator._schema):
            return overload, [each.name for each in outputs]
    return None, []


class CpuGraphRunner(GraphRunner):
    """Records the first step of each shape. All its arithmetic must pass through torch's dispatcher."""

    graph_name = "a CPU graph"
    observes_first_step = False

    def __init__(self, device: torch.device, is_enabled: bool = True) -> None:
        super().__init__(device, is_enabled=False)
        self.is_enabled = is_enabled

    def _step_and_capture(self, step: Step, static: Any) -> CpuGraph | None:
        recorder = _Recorder(Observation())
        with use_dispatch_mode(recorder):
            step(static)
        if name := recorder.observation.value_read:
            self.disable(f"{name} reads a value")
        elif recorder.has_unsupported_tensor:
            self.disable("it uses a tensor that is not a plain dense one")
        return CpuGraph(recorder) if self.is_enabled else None


def create_graph_runner(device: torch.device, is_enabled: bool = True) -> GraphRunner:
    return (CpuGraphRunner if device.type == "cpu" else GraphRunner)(device, is_enabled)
