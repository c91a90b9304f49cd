"""What a network minimises: a built-in loss on a data set, or the loss of a `Task`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fracbp.config.data import Split
from fracbp.config.model import ModelSpec
from fracbp.config.task import TaskSpec
from fracbp.data.task_data import Batch, BatchReader, split_task_data
from fracbp.errors import UserError, attribute_to_user_code, require
from fracbp.models.building import Signature, build_module
from fracbp.models.losses import compute_mean_loss


class Objective(ABC):
    """Builds a module and computes its loss. Equal objectives behave equally within one API call."""

    model: ModelSpec
    uses_autocast: bool  # to bfloat16, in training mode
    evaluation_needs_grad = False  # whether the loss may differentiate

    @property
    @abstractmethod
    def subject(self) -> str:
        """The name in messages."""

    @property
    def evaluates_loss(self) -> bool:
        """Whether scores need the loss in evaluation mode."""
        return True

    @property
    def error_subject(self) -> str:
        """The name in the message of an exception that its code raised."""
        return self.subject

    @property
    @abstractmethod
    def user_code(self) -> object | None:
        """The user's functions, whose captured objects all networks would share. None if there are none."""

    @abstractmethod
    def build_module(self) -> nn.Module:
        """Return a new module, initialised from the global generators."""

    @abstractmethod
    def initialize_lazy_layers(self, module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        """Run a forward pass, from which lazy layers infer their shapes."""

    def compute_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        if not (self.uses_autocast and module.training):
            return self._compute_loss(module, batch)
        # A CUDA graph cannot use the cache of cast weights.
        with torch.autocast(next(module.parameters()).device.type, torch.bfloat16, cache_enabled=False):
            return self._compute_loss(module, batch)

    @abstractmethod
    def _compute_loss(self, module: nn.Module, batch: Batch) -> Tensor: ...

    @abstractmethod
    def compute_checked_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        """Like `compute_loss`, but raise UserError if user code returns the wrong type or shape."""


@dataclass(frozen=True)
class SupervisedObjective(Objective):
    """A built-in loss. A batch is a pair of inputs in the module's shape and targets [rows, outputs]."""

    model: ModelSpec
    signature: Signature
    head: str = "linear"
    label_smoothing: float = 0.0
    uses_autocast: bool = False

    def __post_init__(self) -> None:
        if self.model.name == "mlp":  # token ids are plain numbers to a dense network
            object.__setattr__(self, "signature", self.signature._replace(integer_inputs=False))

    @property
    def subject(self) -> str:
        return f"model={self.model.label}"

    @property
    def error_subject(self) -> str:
        return f"the model {self.model.label}, at hidden={self.model.hidden},"

    @property
    def user_code(self) -> object | None:
        return self.model.code and self.model.code.obj

    def build_module(self) -> nn.Module:
        return build_module(self.model, self.signature)

    def initialize_lazy_layers(self, module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)  # as token ids, the values are all 0
        rows = torch.rand(2, *self.signature.input_shape, generator=generator, device="cpu").flatten(1)
        module(self.signature.reshape_inputs(rows.to(device, dtype)))

    def _compute_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        inputs, targets = batch
        return self._compute_output_loss(module(inputs), targets)

    def _compute_output_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.label_smoothing:
            targets = targets * (1 - self.label_smoothing) + self.label_smoothing / self.signature.outputs
        return compute_mean_loss(outputs.float() if self.uses_autocast else outputs, targets, self.head)

    def compute_checked_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        inputs, targets = batch
        shape, expected = tuple(inputs.shape), (len(inputs), self.signature.outputs)
        outputs = module(inputs)
        if not isinstance(outputs, Tensor):
            raise UserError(
                f"the model returns a {type(outputs).__name__}: return one tensor, [batch_size, outputs]"
            )
        has_one_value_per_row = expected[1] == 1 and outputs.numel() == expected[0]
        require(
            outputs.shape == expected or has_one_value_per_row,
            f"the model returns the shape {tuple(outputs.shape)} for inputs of the shape {shape}: "
            f"it must be {expected}, a logit for each class or a value for each target",
        )
        require(
            outputs.requires_grad or not torch.is_grad_enabled(),
            "the model's outputs have no gradient: do not detach them",
        )
        return self._compute_output_loss(outputs, targets)


@dataclass(frozen=True)
class TaskObjective(Objective):
    model: ModelSpec  # holds the width
    task: TaskSpec
    uses_autocast: bool = False

    evaluation_needs_grad = True

    @property
    def subject(self) -> str:
        return self.task.subject

    @property
    def evaluates_loss(self) -> bool:
        return not self.task.definition.metrics

    @property
    def user_code(self) -> object | None:
        return self.task.definition.model, self.task.definition.loss

    def build_module(self) -> nn.Module:
        hidden = self.model.hidden
        width = "" if hidden is None else f", at hidden={hidden},"
        with attribute_to_user_code(f"the model of {self.subject}{width}"):
            module = self.task.definition.model(**({} if hidden is None else {"hidden": hidden}))
        require(
            isinstance(module, nn.Module),
            f"the model of {self.subject} returns a {type(module).__name__}: return a torch.nn.Module",
        )
        return module

    def initialize_lazy_layers(self, module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        rows = split_task_data(self.task, Split())["train"]
        self.compute_loss(module, BatchReader(self.task, rows, 0, dtype, device).read(slice(2)))

    def _compute_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        return self.task.definition.loss(module, batch)

    def compute_checked_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        subject = f"the loss of {self.subject}{'' if module.training else ', in evaluation mode,'}"
        with attribute_to_user_code(subject):
            loss = self.compute_loss(module, batch)
        if not isinstance(loss, Tensor):
            raise UserError(f"{subject} returns a {type(loss).__name__}: return one scalar tensor")
        require(
            loss.numel() == 1 and not loss.is_complex(),
            f"{subject} returns a {loss.dtype} tensor of the shape {tuple(loss.shape)}: "
            "reduce it to a real scalar, as .mean() does",
        )
        require(
            loss.requires_grad or not module.training,
            f"{subject} has no gradient: compute it from the model's outputs, without detach() or no_grad()",
        )
        return loss
