"""The interface of a trial group's networks, and its implementation for any `torch.nn.Module`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from fracbp.models.inspection import Inspection
from fracbp.models.isolated_module import IsolatedModule, ModuleProperties
from fracbp.models.objectives import Objective, SupervisedObjective

_CHUNK_VALUES = {"cpu": 2**21, "cuda": 2**27}


class ModuleGroup:
    """The `Networks` of separate modules that differ only in seed. It supports any objective."""

    weight_block_count = 1

    def __init__(
        self,
        objective: Objective,
        inspection: Inspection,
        seeds: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.objective, self.dtype, self.device, self.inspection = objective, dtype, device, inspection
        self._weights: Tensor | None = None  # set if the parameters are views of it
        self.isolated_modules = [IsolatedModule(objective, seed, dtype, device) for seed in seeds]
        for isolated in self.isolated_modules:
            isolated.properties = inspection.get_properties(isolated)
            isolated.loss_needs_training_mode = inspection.loss_needs_training_mode
        self.is_static = all(isolated.properties.is_static for isolated in self.isolated_modules)
        if not self.is_static:  # all modules must list the same tensors
            for isolated in self.isolated_modules:
                if isolated.properties.is_static:
                    isolated.properties = ModuleProperties()

    def get_tensors(self) -> list[Tensor]:
        """Return the trainable weights, then each of `IsolatedModule.list_untrained_tensors`."""
        columns = zip(*(isolated.list_untrained_tensors() for isolated in self.isolated_modules), strict=True)
        stacks = (torch.stack([tensor.reshape(-1) for tensor in column]) for column in columns)
        return [self.concatenate_weights(), *stacks]

    def load_tensors(self, tensors: list[Tensor]) -> None:
        weights, *stacks = tensors
        self.load_weights(weights)
        for index, isolated in enumerate(self.isolated_modules):
            for tensor, stack in zip(isolated.list_untrained_tensors(), stacks, strict=True):
                tensor.copy_(stack[index].view_as(tensor))

    def flatten_weights(self) -> Tensor:
        """Make each trainable parameter a view of one [models, weights] tensor, and return that."""
        self._weights = self.concatenate_weights()
        for parameter, part in self._pair_with_parameters(self._weights):
            parameter.data = part
        return self._weights

    def concatenate_weights(self) -> Tensor:
        """Return the trainable weights as [models, weights]: a copy, unless they have been flattened."""
        if self._weights is not None:
            return self._weights
        flat = [
            parameter.reshape(-1) for isolated in self.isolated_modules for parameter in isolated.trainable
        ]
        return torch.cat(flat).view(len(self.isolated_modules), -1)

    def load_weights(self, weights: Tensor) -> None:
        if self._weights is not None:
            self._weights.copy_(weights)
            return
        for parameter, part in self._pair_with_parameters(weights):
            parameter.copy_(part)

    def _pair_with_parameters(self, weights: Tensor) -> list[tuple[Tensor, Tensor]]:
        parameters = [parameter for isolated in self.isolated_modules for parameter in isolated.trainable]
        parts = weights.reshape(-1).split([parameter.numel() for parameter in parameters])
        return [(each, part.view_as(each)) for each, part in zip(parameters, parts, strict=True)]

    def get_random_states(self) -> list[dict[str, Any]]:
        return [isolated.random.state for isolated in self.isolated_modules]

    def load_random_states(self, states: list[dict[str, Any]]) -> None:
        for isolated, state in zip(self.isolated_modules, states, strict=True):
            isolated.random.state = state

    def get_unpadded_weights(self, tensors: list[Tensor], model_slice: slice) -> Tensor:
        return tensors[0][model_slice].real  # curves and histograms omit a complex weight's imaginary part

    def count_layer_weights(self, model_index: int) -> dict[str, int]:
        """Return the number of trainable weights of each submodule that has its own, in their order."""
        isolated, counts = self.isolated_modules[model_index], Counter[str]()
        names = {parameter: name for name, parameter in isolated.module.named_parameters()}
        for parameter in isolated.trainable:
            name = names.get(parameter, "replaced")  # a forward pass may have reassigned it
            counts[name.rpartition(".")[0] or name] += parameter.numel()
        return counts

    def export_model(self, model_index: int) -> dict[str, Any]:
        isolated, model = self.isolated_modules[model_index], self.objective.model
        return {
            "kind": "module",
            "model": model.label,
            "hidden": model.hidden,
            "depth": model.depth,
            "activation": model.activation,
            "seed": isolated.seed,
            "dtype": str(self.dtype).removeprefix("torch."),
            "state_dict": isolated.copy_state_dict(),
        }


class SupervisedModuleGroup(ModuleGroup):
    """The `TorchNetworks` of modules that map inputs to logits or values."""

    objective: SupervisedObjective
    evaluates_by_width = True

    def iterate_outputs(
        self, model_slice: slice, inputs: Tensor, rows: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        with ExitStack() as stack:
            for isolated in self.isolated_modules[model_slice]:
                stack.enter_context(isolated.preserve_state(training=False))
            for chunk in rows.split(
                max(2, _CHUNK_VALUES[self.device.type] // self.inspection.values_per_row)
            ):
                shaped = self.objective.signature.reshape_inputs(inputs.index_select(0, chunk))
                outputs = [
                    isolated.compute_outputs(shaped).reshape(len(chunk), -1)
                    for isolated in self.isolated_modules[model_slice]
                ]
                yield torch.stack(outputs).mT, chunk

    def is_restorable(self, index: int, rows: Tensor) -> bool:
        """Return whether a new module, given this one's `state_dict`, predicts `rows` as this one does."""
        trained = self.isolated_modules[index]
        restored = trained.create_sibling()
        restored.load_saved_tensors(trained.copy_state_dict(), strict=False)
        restored.module.to(rows.device)
        restored.random.state = trained.random.state
        outputs = []
        for isolated in (trained, restored):
            with isolated.preserve_state(training=False):
                outputs.append(isolated.compute_outputs(self.objective.signature.reshape_inputs(rows)))
        return bool((outputs[0] - outputs[1]).norm() <= 1e-3 * outputs[0].norm())

    def export_model(self, model_index: int) -> dict[str, Any]:
        model = self.objective.model
        if model.name != "mlp":
            return super().export_model(model_index)
        layers = [
            {name: tensor.to("cpu", copy=True) for name, tensor in layer.state_dict().items()}
            for layer in self.isolated_modules[model_index].module.children()
            if isinstance(layer, nn.Linear)
        ]
        return {"kind": "network", "activation": model.activation, "layers": layers}


class Networks(Protocol):
    """The weights of all models of a trial group, in a backend's layout."""

    weight_block_count: int  # the number of leading entries of `get_tensors()` that are trainable

    def get_tensors(self) -> list[Tensor]:
        """Return all tensors that predictions depend on, each as [models, values], trainable ones first.

        They may be the networks' storage or copies, so modify them only to pass them to `load_tensors`.
        """

    def load_tensors(self, tensors: list[Tensor]) -> None: ...

    def get_unpadded_weights(self, tensors: list[Tensor], model_slice: slice) -> Tensor:
        """Return [models, trainable weights] for models of one width, from a `get_tensors()` layout."""

    def export_model(self, model_index: int) -> dict[str, Any]:
        """Return the entries of `model.pt` that describe one network."""


@runtime_checkable
class TorchNetworks(Networks, Protocol):
    """Networks that are evaluated with torch operations."""

    evaluates_by_width: bool  # False if `iterate_outputs` handles several widths at little cost

    def iterate_outputs(
        self, model_slice: slice, inputs: Tensor, rows: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield logits or values [models, outputs, rows] for chunks of `rows`, each with its chunk."""


def find_runs[Key](keys: Iterable[Key]) -> list[tuple[slice, Key]]:
    """Return each run of adjacent equal `keys` as a slice, with its key."""
    runs, start = [], 0
    for key, run in groupby(keys):
        stop = start + len(list(run))
        runs.append((slice(start, stop), key))
        start = stop
    return runs


def have_same_shapes(first: list[Tensor], second: list[Tensor]) -> bool:
    """Compare two results of `get_tensors`, between which a module may have added or resized buffers."""
    return [tensor.shape for tensor in first] == [tensor.shape for tensor in second]


def describe_resized_buffers(setting: str) -> str:
    return (
        f"the model adds or resizes a buffer during training, so {setting} cannot keep its earlier values: "
        f"allocate the buffer at its full size in __init__, or set {setting}=0"
    )
