"""Runs a module on a real batch before anything trains, to find its faults, its size and its properties."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fracbp.caching import cache_per_call
from fracbp.config.trial import TrainSpec
from fracbp.data.task_data import Batch, copy_batch
from fracbp.errors import UserCodeError, attribute_to_user_code, require, warn_once
from fracbp.models.isolated_module import IsolatedModule, ModuleProperties
from fracbp.models.objectives import Objective
from fracbp.object_graph import FlatState, Snapshot, are_equal, find_differences
from fracbp.observation import Observation, observe_operations, runs_python_in_backward


@dataclass(frozen=True, eq=False)
class ModelProbe:
    """A model and one batch of its training set, on the CPU, for checks before training.

    It is unrelated to the `Trial.role` "probe", which marks a tuning trial.
    """

    objective: Objective
    batch: Batch = field(repr=False)
    row_count: int
    dtype: torch.dtype
    train: TrainSpec  # only the settings that change a step: clipping and parameter groups

    def create_module(self) -> IsolatedModule:
        return IsolatedModule(self.objective, 0, self.dtype, torch.device("cpu"))


class Inspection(NamedTuple):
    parameter_count: int
    values_per_row: int  # allocated by a forward pass
    has_unsafe_convolution: bool  # see `Observation`
    has_padding_index: bool
    loss_needs_training_mode: bool  # as where a head exists only in that mode
    properties: ModuleProperties
    attributes: FlatState  # `properties` hold for the seeds that give a module these attributes

    def get_properties(self, isolated: IsolatedModule) -> ModuleProperties:
        has_same_attributes = not find_differences(self.attributes, isolated.describe_attributes())
        return self.properties if has_same_attributes else ModuleProperties()


@cache_per_call
def inspect_module(probe: ModelProbe) -> Inspection:
    """Raise UserError if the module cannot be trained, or if networks would affect each other."""
    objective = probe.objective

    def observe() -> tuple[Inspection, list[Tensor]]:
        with suppress(Exception):
            return _observe_module(probe, observe_operations)
        # Some operators, such as `torch.cond`, cannot be observed. A fault of the module is raised again.
        return _observe_module(probe, lambda: nullcontext(Observation(value_read="an unobserved operation")))

    with attribute_to_user_code(objective.error_subject):
        if objective.user_code is None:
            return _observe_module(probe, observe_operations)[0]
        inspection, is_isolated = check_isolation(objective.subject, objective.user_code, observe)
    return inspection if is_isolated else inspection._replace(properties=ModuleProperties())


def check_isolation[Result](
    subject: str, definition: object, run: Callable[[], tuple[Result, list[Tensor]]]
) -> tuple[Result, bool]:
    """Check that user code leaves nothing behind that changes the next network, and undo what it leaves.

    Args:
        subject: Names the code in messages.
        definition: The user's class or function.
        run: Builds a network from one seed and uses it. Returns a result and the tensors that it computed.

    Returns:
        The first result, and whether the code was reproducible and changed no captured object.
    """
    captured = Snapshot(definition, follow_code=True)
    captured.clear_gradients()
    try:
        result, first = run()
        changes, has_gradients = captured.find_changes(), captured.has_new_gradients()
        is_reproducible = are_equal(first, run()[1])
    finally:
        captured.restore()
    require(
        not has_gradients,
        f"{subject} backpropagates into tensors outside its module, which all networks would share: "
        "make them attributes of the module, or freeze them with requires_grad_(False)",
    )
    if changes:
        names = [name for name in changes[0] if isinstance(name, str) and not name.startswith(("_", "cell_"))]
        description = f"{subject} changes state that all networks share ({'.'.join(names) or 'a closure'})"
        require(
            is_reproducible, f"{description}, and its results depend on it: keep that state on the instance"
        )
        warn_once(f"{description}. If training depends on that state, keep it on the instance.")
    elif not is_reproducible:
        warn_once(
            f"{subject} gives different results for the same seed. To make them reproducible, seed its "
            "generators from torch.initial_seed()."
        )
    return result, is_reproducible and not changes


@torch.enable_grad()
def _observe_module(
    probe: ModelProbe, observe: Callable[[], AbstractContextManager[Observation]]
) -> tuple[Inspection, list[Tensor]]:
    """Observe two training passes and one evaluation pass. Also return what the passes computed."""
    isolated = probe.create_module()
    module, objective, attributes = isolated.module, probe.objective, isolated.describe_attributes()
    require(isolated.trainable, f"{objective.subject} has no trainable parameter: unfreeze one")
    initial, initial_random = isolated.take_snapshot(), isolated.random.state
    training_batch, evaluation_batch = copy_batch(probe.batch), copy_batch(probe.batch)

    with isolated.random.activate():
        with observe() as training:
            loss = objective.compute_checked_loss(module, training_batch)
            forward_value_count = training.allocated_value_count
            loss.backward()
        gradients = [parameter.grad for parameter in isolated.trainable]
        backward_runs_python = runs_python_in_backward(isolated.compute_loss(probe.batch))
    training_mutates = bool(initial.find_changes())

    trained, evaluation_loss = isolated.take_snapshot(), None
    with (
        nullcontext() if objective.evaluates_loss else suppress(UserCodeError),
        observe() as evaluation,
        isolated.use_evaluation_mode(),
        isolated.random.activate(),
        torch.set_grad_enabled(objective.evaluation_needs_grad),
    ):
        evaluation_loss = objective.compute_checked_loss(module, evaluation_batch)
    evaluation_mutates, final_random = bool(trained.find_changes()), isolated.random.state

    buffer_storages = {_get_storage(buffer) for buffer in module.buffers()}
    state_storages = {_get_storage(tensor) for tensor in initial.tensors} - buffer_storages
    is_static = (
        initial.is_complete
        and not initial.has_moved_tensors()
        and not initial.find_changes(ignored=list(module.buffers()))
        and not evaluation_mutates
        and not (training.value_read or evaluation.value_read)
        and not state_storages & (training.written_storages | evaluation.written_storages)
        and all(are_equal(initial_random[name], final_random[name]) for name in ("numpy", "python"))
        and all(gradient is not None for gradient in gradients)
    )
    properties = ModuleProperties()  # a module that is not static may do anything in a later step
    if is_static:
        draws_random = bool(training.random_draw or evaluation.random_draw)
        writes_buffers = bool(buffer_storages & evaluation.written_storages)
        properties = ModuleProperties(
            True, draws_random, backward_runs_python, training_mutates, writes_buffers
        )
    inspection = Inspection(
        parameter_count=sum(parameter.numel() for parameter in module.parameters()),
        values_per_row=max(1, forward_value_count // probe.row_count),
        has_unsafe_convolution=training.has_unsafe_convolution or evaluation.has_unsafe_convolution,
        has_padding_index=training.has_padding_index,
        loss_needs_training_mode=evaluation_loss is None,
        properties=properties,
        attributes=attributes,
    )
    return inspection, [each for each in (loss, evaluation_loss, *gradients) if each is not None]


def _get_storage(tensor: Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None
