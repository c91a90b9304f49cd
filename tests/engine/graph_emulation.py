"""A CUDA graph's semantics on the CPU: it repeats the recorded operations on the recorded memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fracbp.engine.backends import gradients, modules, verification
from fracbp.engine.cuda_graph import GraphRunner


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.originals = [], {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                self.originals.setdefault(storage.data_ptr(), (storage, storage.clone()))
        result = operator(*args, **kwargs or {})
        # Aliases keep the current storage, even if the tensor is later assigned another.
        self.calls.append(
            (operator, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result)))
        )
        return result

    def undo_writes(self):
        for storage, original in self.originals.values():
            storage.copy_(original)

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            if all(each.alias_info is None or each.alias_info.is_write for each in operator._schema.returns):
                results = tree_leaves(operator(*args, **kwargs))
                for target, result in zip(tree_leaves(recorded), results, strict=True):
                    if isinstance(target, torch.Tensor) and target.data_ptr() != result.data_ptr():
                        target.copy_(result)


class EmulatedGraphRunner(GraphRunner):
    """A `GraphRunner` whose graphs are recordings."""

    def __init__(self, device, is_enabled=True):
        super().__init__(device, is_enabled)
        self.is_enabled = is_enabled

    def _step_and_capture(self, step, static):
        step(static)
        random_state = torch.get_rng_state()
        with Recorder() as recorder:
            step(static)
        recorder.undo_writes()
        torch.set_rng_state(random_state)  # a capture draws nothing
        return recorder


def emulate_gpu(monkeypatch):
    """Make trials on the CPU take the backends and the graphs that they would take on a GPU."""
    list_optimizations = verification.list_optimizations
    monkeypatch.setitem(verification.STEPS_PER_SHAPE, "cpu", verification.STEPS_PER_SHAPE["cuda"])
    monkeypatch.setattr(gradients, "GraphRunner", EmulatedGraphRunner)
    for module in (modules, gradients):
        monkeypatch.setattr(module, "create_graph_runner", EmulatedGraphRunner)
    monkeypatch.setattr(
        verification,
        "list_optimizations",
        lambda trial_group, networks, _: list_optimizations(trial_group, networks, "cuda"),
    )


def describe_backend(backend):
    """Return the names of the backend and of its gradients, and whether graphs compute those."""
    computer = getattr(backend, "gradients", None)
    runners = computer and (getattr(computer, "graph_runners", None) or [computer.graph_runner])
    is_replayed = bool(runners) and all(runner.is_enabled and runner.graphs for runner in runners)
    return type(backend).__name__, computer and type(computer).__name__, is_replayed
