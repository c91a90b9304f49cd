"""CUDA graphs, so that a step costs one launch instead of dozens."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from fracbp.errors import summarize_error, warn_once
from fracbp.observation import observe_operations

Step = Callable[[Any], None]  # its argument is None, a tensor, or a tree of tensors such as a batch

MAX_SHAPE_COUNT = 8  # each has its own graph and memory


class GraphRunner:
    """Calls `step(argument)`. On a GPU, it replays one graph for each shape of `argument`.

    The first step of each shape is observed, and the second compiles what `torch.compile` has deferred. If a
    step involves the host, or if the capture fails, all later steps run eagerly too.

    `step` is not stored: it is a method of the owner, and the cycle would keep a finished trial group alive.
    """

    graph_name = "a CUDA graph"
    observes_first_step = True

    def __init__(self, device: torch.device, is_enabled: bool = True) -> None:
        self.stream = torch.cuda.Stream() if is_enabled and device.type == "cuda" else None
        self.is_enabled = self.stream is not None
        self.graphs: dict[Hashable, tuple[Any, list[Tensor]]] = {}
        self._observed: set[Hashable] = set()

    def __call__(self, step: Step, argument: Any) -> None:
        if not self.is_enabled:
            step(argument)
            return
        leaves, structure = tree_flatten(argument) if argument is not None else ([], None)
        if not all(type(leaf) is Tensor for leaf in leaves):
            self.disable("its batch holds more than tensors")
            step(argument)
            return
        key = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        if key in self.graphs:
            graph, static = self.graphs[key]
            for destination, leaf in zip(static, leaves, strict=True):
                destination.copy_(leaf)
            graph.replay()
        elif key not in self._observed and len(self._observed) == MAX_SHAPE_COUNT:
            step(argument)
        elif key not in self._observed and self.observes_first_step:
            self._observed.add(key)
            if obstacle := find_capture_obstacle(step, argument):
                self.disable(obstacle)
        else:
            self._observed.add(key)
            static = [leaf.clone() for leaf in leaves]
            static_argument = None if structure is None else tree_unflatten(static, structure)
            if graph := self._step_and_capture(step, static_argument):
                self.graphs[key] = graph, static

    def disable(self, reason: str) -> None:
        if self.is_enabled:
            warn_once(f"A training step runs without {self.graph_name}, because {reason}.")
        self.is_enabled = False

    def _step_and_capture(self, step: Step, static: Any) -> Any:
        """Take the step, which also sets up cuBLAS on the stream. Return its graph, or None."""
        stream, graph = self.stream, None
        assert stream is not None
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(static)
            torch.cuda.empty_cache()  # a capture can neither reuse nor free what the eager steps cached
            try:
                with _pause_garbage_collection():
                    graph = _capture_graph(step, static)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self.disable(f"its capture raised {summarize_error(error)}")
        torch.cuda.current_stream().wait_stream(stream)
        return graph


def find_capture_obstacle(step: Step, argument: Any) -> str | None:
    """Take the step eagerly, and return why a graph could not repeat it, or None."""
    with observe_operations() as observation:
        step(argument)
    if observation.value_read:
        return f"{observation.value_read} reads a value on the host"
    if observation.host_copy:
        return f"{observation.host_copy} copies between the host and the GPU"
    if observation.cpu_draw and observation.uses_gpu:
        return f"{observation.cpu_draw} draws random numbers on the host"
    return None


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """A collection may destroy an unreachable graph, which invalidates a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _capture_graph(step: Step, static: Any) -> torch.cuda.CUDAGraph:
    """Record `step` without executing it. If `step` raises, that error propagates, not the capture's."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        step(static)
    except BaseException:
        try:
            graph.capture_end()
        except RuntimeError:
            _reset_after_invalid_capture(pool)
        raise
    graph.capture_end()
    return graph


def _reset_after_invalid_capture(pool: Any) -> None:
    """`capture_end` raises before it takes the allocator and the random generator out of capture mode."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros((), device="cuda")
    graph.capture_end()
