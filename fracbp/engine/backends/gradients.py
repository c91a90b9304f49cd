"""Computes the gradients of all static modules of a trial group: one network at a time, or under `vmap`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, grad_and_value, vmap
from torch.overrides import BaseTorchFunctionMode

from fracbp.caching import cache_per_call
from fracbp.data.task_data import Batch, copy_batch, map_batch
from fracbp.engine.backends.batching_rules import (
    AllowRequiresGrad,
    PaddedEmbedding,
    PerNetworkDraws,
    UnfoldedConvolutions,
    register_batching_rules,
)
from fracbp.engine.cost_model import get_probe
from fracbp.engine.cpu_graph import CpuGraphRunner, create_graph_runner
from fracbp.engine.cuda_graph import GraphRunner
from fracbp.engine.trial_group import TrialGroup
from fracbp.models.modules import ModuleGroup
from fracbp.models.objectives import Objective

NamedTensors = dict[str, Tensor]

ALIGNMENT_BYTES = 16
MAX_COMPILATIONS = 256  # of all objectives, widths and batch shapes, which share one code object


class Gradients(ABC):
    """Writes each network's gradient into its row of `flat`, of the shape [models, trainable weights]."""

    def __init__(self, trial_group: TrialGroup, networks: ModuleGroup) -> None:
        self.trial_group, self.networks = trial_group, networks
        self.batches = trial_group.create_batches(networks.objective)
        self.flat = torch.empty_like(networks.concatenate_weights())

    @abstractmethod
    def compute(self, step: int) -> None:
        """Compute the gradients on the batches of `step`, and update the modules' buffers."""

    @abstractmethod
    def reload_weights(self) -> None:
        """Take note that the parameters, unless they are views of one tensor, have changed or moved."""

    def clip_norms(self) -> None:
        """Apply `train.max_grad_norm`, as `clip_grad_norm_` does."""
        if (max_norm := self.trial_group.train.max_grad_norm) is not None:
            self.flat *= (max_norm / (self.flat.norm(dim=1, keepdim=True) + 1e-6)).clamp_max(1)


@cache_per_call
def compile_loss(objective: Objective) -> Callable[[nn.Module, Batch], Tensor]:
    """Return one compiled function for all networks of `objective`. It draws eager mode's random numbers."""
    compiled = torch.compile(objective.compute_loss, dynamic=False, options={"fallback_random": True})

    def compute_loss(module: nn.Module, batch: Batch) -> Tensor:
        with torch._dynamo.config.patch(recompile_limit=MAX_COMPILATIONS):
            return compiled(module, batch)

    return compute_loss


@contextmanager
def use_aligned_copies(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Point each parameter that is a misaligned view of flat weights at a temporary copy.

    Inductor's GPU kernels assume the alignment that a parameter had at compilation, and never check it.
    """
    misaligned = [each for each in parameters if each.storage_offset() * each.itemsize % ALIGNMENT_BYTES]
    views = [parameter.data for parameter in misaligned]
    copies = list(map(torch.empty_like, views))
    if views:
        torch._foreach_copy_(copies, views)
    try:
        for parameter, copy in zip(misaligned, copies, strict=True):
            parameter.data = copy
        yield
    finally:
        for parameter, copy, view in zip(misaligned, copies, views, strict=True):
            # On a GPU, `flatten_parameters` moves an RNN's parameters. Verification must be able to see that.
            if parameter.data_ptr() == copy.data_ptr():
                parameter.data = view


class LoopGradients(Gradients):
    """Uses autograd on each module. On a GPU, each has its own CUDA graph, stream and generator."""

    def __init__(self, trial_group: TrialGroup, networks: ModuleGroup, is_compiled: bool = False) -> None:
        super().__init__(trial_group, networks)
        objective, properties = networks.objective, networks.inspection.properties
        self.compute_loss = compile_loss(objective) if is_compiled else objective.compute_loss
        self.may_draw_random = properties.draws_random or properties.backward_runs_python
        self.needs_alignment = is_compiled or self.flat.is_cuda  # cuBLAS is slower on misaligned weights
        self.rows = self.flat.unbind()
        self.graph_runners = [GraphRunner(trial_group.device) for _ in trial_group.trials]
        # A graph uses the cuBLAS workspace of the stream that captured it, so it is replayed on that stream.
        self.streams = [runner.stream for runner in self.graph_runners]
        self._addresses = self._list_addresses()

    def _list_addresses(self) -> list[list[int]]:
        return [
            [each.data_ptr() for each in isolated.trainable] for isolated in self.networks.isolated_modules
        ]

    def reload_weights(self) -> None:
        previous, self._addresses = self._addresses, self._list_addresses()
        for runner, old, new in zip(self.graph_runners, previous, self._addresses, strict=True):
            if old != new:
                runner.disable("the optimizer assigns new tensors to the parameters")

    def compute(self, step: int) -> None:
        batches, streams = self.batches.list_batches(step), set(filter(None, self.streams))
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        try:
            for index, split in enumerate(self.trial_group.split_indices):
                random = self.networks.isolated_modules[index].random
                with (
                    torch.cuda.stream(self.streams[index]) if streams else nullcontext(),
                    random.activate(torch_only=True) if self.may_draw_random else nullcontext(),
                ):
                    self.graph_runners[index](partial(self._compute_gradient, index), batches[split])
        finally:
            for stream in streams:
                torch.cuda.current_stream().wait_stream(stream)

    def _compute_gradient(self, index: int, batch: Batch) -> None:
        isolated = self.networks.isolated_modules[index]
        for parameter in isolated.trainable:
            parameter.grad = None
        with (
            use_aligned_copies(isolated.trainable) if self.needs_alignment else nullcontext(),
            torch.enable_grad(),
        ):
            self.compute_loss(isolated.module, copy_batch(batch, isolated.channels_last)).backward()
        gradients: list[Any] = [parameter.grad for parameter in isolated.trainable]
        torch.cat([gradient.to_dense().reshape(-1) for gradient in gradients], out=self.rows[index])


class _LossModule(nn.Module):
    """Gives `functional_call` a forward pass that computes the loss."""

    def __init__(self, objective: Objective, module: nn.Module) -> None:
        super().__init__()
        self.objective, self.module = objective, module

    def forward(self, batch: Batch) -> Tensor:
        return self.objective.compute_loss(self.module, batch).reshape(())


class VmapGradients(Gradients):
    """Runs each layer of all networks as one operation, on stacked weights and buffers."""

    def __init__(self, trial_group: TrialGroup, networks: ModuleGroup) -> None:
        super().__init__(trial_group, networks)
        register_batching_rules()
        wrappers = [_LossModule(networks.objective, each.module) for each in networks.isolated_modules]
        # No network is the template, since a module may keep `vmap`'s tensors, as recurrent layers do.
        self.sibling = networks.isolated_modules[0].create_sibling()
        self.template = _LossModule(networks.objective, self.sibling.module)
        self.weights = networks.concatenate_weights()
        named = {name: each for name, each in self.template.named_parameters() if each.requires_grad}
        parts = self.weights.split([parameter.numel() for parameter in named.values()], 1)
        self.trainable = {
            name: part.view(len(wrappers), *parameter.shape).detach().requires_grad_()
            for (name, parameter), part in zip(named.items(), parts, strict=True)
        }
        self.untrained: NamedTensors = {}
        untrained = [dict(each.named_parameters()) | dict(each.named_buffers()) for each in wrappers]
        for name in (name for name in untrained[0] if name not in named):
            self.untrained[name] = torch.stack([entry[name] for entry in untrained])
            for entry, row in zip(untrained, self.untrained[name], strict=True):
                entry[name].data = row  # so that the module sees the updates of its buffers
        self.batch_dimension = (
            0 if len(trial_group.splits) > 1 and get_probe(trial_group.trials[0]).batch is not None else None
        )
        self.graph_runner = create_graph_runner(trial_group.device)
        self._loss_runner = CpuGraphRunner(trial_group.device, self.flat.is_cpu)
        self._losses = self.flat.new_empty(len(wrappers), dtype=torch.float64)
        self.unfolds_convolutions = trial_group.device.type == "cpu" and any(
            isinstance(each, nn.Conv1d | nn.Conv2d) for each in self.template.modules()
        )
        draws_random = networks.inspection.properties.draws_random
        self.generators = [torch.Generator() for _ in wrappers] if draws_random else []
        self._uses_autograd: bool | None = None  # whether the loss calls `torch.autograd`

    def reload_weights(self) -> None:
        self.weights.copy_(self.networks.concatenate_weights())  # does nothing if they are one tensor

    def compute(self, step: int) -> None:
        self._run_gradient_graph(self.batches.stack_batches(step))
        for isolated, generator in zip(self.networks.isolated_modules, self.generators, strict=False):
            isolated.random.state = isolated.random.state | {"torch": [generator.get_state()]}

    def _load_generators(self) -> None:
        for isolated, generator in zip(self.networks.isolated_modules, self.generators, strict=False):
            generator.set_state(isolated.random.state["torch"][0])

    def _run_gradient_graph(self, batch: Batch) -> None:
        self._detect_autograd(batch)
        self._load_generators()
        self.graph_runner(self._write_gradients, batch)

    def _detect_autograd(self, batch: Batch) -> None:
        """At the first batch, try the faster way to differentiate, which fails if the loss uses autograd."""
        if self._uses_autograd is None:
            self._uses_autograd = False
            try:
                self._compute_gradients(self._copy_untrained(), batch)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                self._uses_autograd = True

    def _copy_untrained(self) -> NamedTensors:
        return {name: tensor.clone() for name, tensor in self.untrained.items()}

    def _write_gradients(self, batch: Batch) -> None:
        torch.cat(self._compute_gradients(self.untrained, batch), 1, out=self.flat)

    def compute_norms(self, batches: list[Batch]) -> Tensor:
        """Return each network's gradient norm on its split's batch, and leave the buffers unchanged."""
        self.reload_weights()
        untrained = self._copy_untrained()
        self._run_gradient_graph(self._stack_splits(batches))
        for name, tensor in untrained.items():
            self.untrained[name].copy_(tensor)
        return self.flat.norm(dim=1)

    def reads_template_tensors(self) -> bool:
        """Return whether the loss reaches the template's own tensors, as it does through a plain list."""
        tensors = [*self.template.parameters(), *self.template.buffers()]
        originals = [(tensor, tensor.data) for tensor in tensors if tensor.is_floating_point()]
        for tensor, original in originals:
            tensor.data = torch.full_like(original, math.nan)
        try:
            return bool(self._compute_losses(copy_batch(self.batches.stack_batches(0))).isnan().any())
        finally:
            for tensor, original in originals:
                tensor.data = original

    def compute_mean_losses(self, samples: Sequence[Sequence[Batch]]) -> Tensor:
        """Return each network's mean loss on its split's batches, which have one size, in evaluation mode."""
        self.reload_weights()
        batches = [self._stack_splits(list(each)) for each in zip(*samples, strict=True)]
        self._detect_autograd(batches[0])
        for isolated, generator in zip(self.networks.isolated_modules, self.generators, strict=False):
            generator.manual_seed(isolated.seed)
        self._losses.zero_()
        for batch in batches:
            self._loss_runner(self._add_losses, batch)
        return self._losses / len(batches)

    def _add_losses(self, batch: Batch) -> None:
        is_training = self.networks.inspection.loss_needs_training_mode
        # Under any function mode, torch's transformer layers skip their fused kernels, which `vmap` lacks.
        with nullcontext() if is_training else self.sibling.use_evaluation_mode(), BaseTorchFunctionMode():
            self._losses += self._compute_losses(batch)

    def _compute_losses(self, batch: Batch) -> Tensor:
        """Return each network's loss, and leave the buffers unchanged."""
        untrained = self._copy_untrained()
        if self._uses_autograd:
            return self._map(grad_and_value(self._compute_loss))(self.trainable, untrained, batch)[1]
        return self._map(self._compute_loss)(self.trainable, untrained, batch)

    def _stack_splits(self, batches: list[Batch]) -> Batch:
        if self.batch_dimension is None:
            return batches[0]
        indices = torch.tensor(self.trial_group.split_indices, device=self.flat.device)
        return [torch.stack(tensors)[indices] for tensors in zip(*batches, strict=True)]

    def _map(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return vmap(function, in_dims=(0, 0, self.batch_dimension))

    def _compute_loss(self, trainable: NamedTensors, untrained: NamedTensors, batch: Batch) -> Tensor:
        with ExitStack() as stack:
            if self._uses_autograd:  # under `grad`, a copy that is made here is a leaf of its graph
                batch = map_batch(lambda leaf: leaf.clone(), batch)
                stack.enter_context(AllowRequiresGrad())
            if self.networks.inspection.has_padding_index:
                stack.enter_context(PaddedEmbedding())
            if self.unfolds_convolutions:
                stack.enter_context(UnfoldedConvolutions())
            if self.generators:
                stack.enter_context(PerNetworkDraws(self.generators, next(iter(trainable.values()))))
            return functional_call(self.template, (trainable, untrained), (batch,))

    def _compute_gradients(self, untrained: NamedTensors, batch: Batch) -> list[Tensor]:
        """Return a [models, weights] tensor for each parameter."""
        if self._uses_autograd:
            gradients = self._map(grad(self._compute_loss))(self.trainable, untrained, batch).values()
        else:
            with torch.enable_grad():
                losses = self._map(self._compute_loss)(self.trainable, untrained, copy_batch(batch))
                gradients = torch.autograd.grad(losses.sum(), list(self.trainable.values()))
        return [gradient.to_dense().reshape(len(gradient), -1) for gradient in gradients]
