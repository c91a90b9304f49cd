"""One network as a module that shares no state with any other."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fracbp.data.task_data import Batch, copy_batch
from fracbp.errors import UserCodeError, UserError, warn_once
from fracbp.models.objectives import Objective
from fracbp.object_graph import FlatState, Snapshot, copy_shared_objects, flatten_state
from fracbp.randomness import RandomStream


@dataclass(frozen=True)
class ModuleProperties:
    """What a module was observed to do. The defaults are safe for any module.

    Attributes:
        is_static: Every step runs the same operations and gives every trainable parameter a gradient. The
            module reads no tensor value in Python, and changes nothing but its buffers and torch's generator.
        draws_random: A forward pass draws from torch's generator.
        backward_runs_python: The backward pass calls hooks, custom functions or checkpointed blocks.
        training_mutates: A pass in training mode changes the module.
        evaluation_mutates: A pass in evaluation mode does, or the switch to that mode and back.
    """

    is_static: bool = False
    draws_random: bool = True
    backward_runs_python: bool = True
    training_mutates: bool = True
    evaluation_mutates: bool = True


class IsolatedModule:
    """The module that `objective` builds after seeding torch, NumPy and `random`, with its own stream."""

    properties = ModuleProperties()
    channels_last = False
    loss_needs_training_mode = False

    @torch.enable_grad()
    def __init__(self, objective: Objective, seed: int, dtype: torch.dtype, device: torch.device) -> None:
        self.objective, self.seed, self.dtype, self.device = objective, seed, dtype, device
        self.random = RandomStream(seed, device)
        self.shared_ids: set[int] = set()  # of the objects, such as hooks, that cannot be made private
        with self.random.activate():
            self.module = objective.build_module()
            if objective.user_code is not None:
                with RandomStream(seed, device).activate():
                    sibling = objective.build_module()
                self.module, self.shared_ids = copy_shared_objects(self.module, sibling)
        # `to(dtype)` would also cast complex tensors, and discard their imaginary parts.
        self.module.to(device)
        self.module.double() if dtype == torch.float64 else self.module.float()
        with self.random.activate():
            _enter_training_mode(self.module)
        if any(map(nn.parameter.is_lazy, (*self.module.parameters(), *self.module.buffers()))):
            with self.use_evaluation_mode(), self.random.activate():
                objective.initialize_lazy_layers(self.module, dtype, device)
        self.trainable = [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    def create_sibling(self) -> "IsolatedModule":
        """Return a module with this one's seed and properties, in its initial state."""
        sibling = IsolatedModule(self.objective, self.seed, self.dtype, self.device)
        sibling.properties, sibling.channels_last = self.properties, self.channels_last
        sibling.loss_needs_training_mode = self.loss_needs_training_mode
        return sibling

    def compute_outputs(self, inputs: Tensor) -> Tensor:
        """Call the module on a copy of `inputs`, which it may modify."""
        [inputs] = copy_batch([inputs], self.channels_last)
        with self._use_random_stream(self.properties.draws_random):
            return self.module(inputs)

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the loss on a copy of `batch`, which user code may modify."""
        batch = copy_batch(batch, self.channels_last)
        with self._use_random_stream(self.properties.draws_random):
            return self.objective.compute_loss(self.module, batch)

    @torch.enable_grad()
    def backpropagate(self, batch: Batch, create_graph: bool = False) -> Tensor:
        """Accumulate the gradient of the loss into each parameter's `grad`, and return that loss."""
        loss = self.compute_loss(batch)
        with self._use_random_stream(self.properties.backward_runs_python):
            loss.backward(create_graph=create_graph)
        return loss

    def copy_state_dict(self) -> dict[str, Tensor]:
        entries = self.module.state_dict().items()
        return {name: value.to("cpu", copy=True) for name, value in entries if isinstance(value, Tensor)}

    def list_untrained_tensors(self) -> list[Tensor]:
        """Return the buffers, and the frozen parameters if the module may change or unfreeze them."""
        tensors = list(self.module.buffers())
        if not self.properties.is_static:
            trainable = set(self.trainable)
            tensors += [parameter for parameter in self.module.parameters() if parameter not in trainable]
        return tensors

    def load_saved_tensors(self, state_dict: dict[str, Tensor], strict: bool) -> None:
        """Load a `state_dict` in which training may have filled or resized a buffer."""
        for prefix, submodule in self.module.named_modules():
            for name, buffer in submodule._buffers.items():
                saved = state_dict.get(f"{prefix}.{name}".removeprefix("."))
                if saved is not None and (buffer is None or buffer.shape != saved.shape):
                    submodule._buffers[name] = saved.clone()
        self.module.load_state_dict(state_dict, strict=strict)

    def take_snapshot(self) -> Snapshot:
        # A TorchScript module keeps its tensors outside Python.
        return Snapshot([self.module, *self.module.parameters(), *self.module.buffers()], self.shared_ids)

    def describe_attributes(self) -> FlatState:
        """Return the module's state, except its parameters and buffers."""
        tensors = (*self.module.parameters(), *self.module.buffers())
        return flatten_state(self.module, self.shared_ids | set(map(id, tensors)))

    @contextmanager
    def preserve_state(self, training: bool, is_observed: bool = True) -> Iterator[None]:
        """Run passes in training or evaluation mode without any effect on the steps that follow.

        Args:
            is_observed: False if the passes run code that `properties` do not describe, such as a metric.
        """
        mutates = self.properties.training_mutates if training else self.properties.evaluation_mutates
        is_static = self.properties.is_static and is_observed  # then only its buffers can change
        snapshot = self.take_snapshot() if (mutates or not is_observed) and not is_static else None
        buffers = [(each, each.clone()) for each in self.module.buffers()] if mutates and is_static else []
        random_state = self.random.state
        may_backpropagate = training or not is_observed
        gradients = {each: each.grad for each in self.module.parameters()} if may_backpropagate else {}
        for parameter in gradients:
            parameter.grad = None
        try:
            with nullcontext() if training else self.use_evaluation_mode():
                yield
        finally:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            self.random.state = random_state
            for buffer, values in buffers:
                buffer.data.copy_(values)
            if snapshot is not None:
                snapshot.restore()

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        """Switch to evaluation mode. An overridden `train` may change state or draw random numbers."""
        modes = {submodule: submodule.training for submodule in self.module.modules()}
        with self._use_random_stream(self.properties.evaluation_mutates):
            self.module.eval()
        try:
            yield
        finally:
            with self._use_random_stream(self.properties.evaluation_mutates):
                self.module.train()
            for submodule, training in modes.items():
                if submodule.training != training:
                    submodule.training = training

    def call_unless_diverged[Result](
        self, function: Callable[["IsolatedModule"], Result], default: Result
    ) -> Result:
        """Return `function(self)`, or `default` if it raises because of the values of the weights.

        A Cholesky factor, a distribution's validation or `math.exp` raises where other code gives NaN.
        """
        try:
            return function(self)
        except Exception as error:
            cause = _get_numerical_error(error)
            if cause is None:
                raise
            if all(parameter.isfinite().all() for parameter in self.trainable):
                if not self._fails_at_trained_weights_only(function):
                    raise
                warn_once(
                    f"{self.objective.subject} raised {type(cause).__name__} at some trained weights, "
                    "and not at the initial ones. Such trials count as diverged."
                )
            return default

    def _fails_at_trained_weights_only(self, function: Callable[["IsolatedModule"], object]) -> bool:
        initial, trained = self.create_sibling(), self.create_sibling()
        trained.load_saved_tensors(self.module.state_dict(), strict=False)
        failures = []
        for sibling in (initial, trained):
            try:
                function(sibling)
            except Exception:
                failures.append(sibling)
        return failures == [trained]

    def _use_random_stream(self, is_needed: bool) -> AbstractContextManager[None]:
        """Activate the random stream only if `is_needed`, because other threads wait while it is active."""
        return self.random.activate(torch_only=self.properties.is_static) if is_needed else nullcontext()


def _get_numerical_error(error: BaseException | None) -> BaseException | None:
    """Return the exception of user code behind `error`, if extreme values could have caused it."""
    error = error.__cause__ if isinstance(error, UserCodeError) else error
    is_numerical = isinstance(error, ArithmeticError | ValueError | RuntimeError | AssertionError)
    return error if is_numerical and not isinstance(error, UserError | torch.OutOfMemoryError) else None


def _enter_training_mode(module: nn.Module) -> None:
    """Call `train`, but keep in evaluation mode the submodules that the user put in it."""
    frozen = [submodule for submodule in module.modules() if module.training and not submodule.training]
    module.train()
    for submodule in frozen:
        submodule.training = False
