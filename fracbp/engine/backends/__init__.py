"""The interface of the backends that step a trial group. `selection.select_backend` chooses one."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from torch import Tensor

from fracbp.models.modules import Networks
from fracbp.rules import State


class Backend(ABC):
    """Takes the optimizer steps of one `TrialGroup`. `GradientTraining` evaluates and checkpoints it.

    A subclass sets `networks` and implements `run`. `networks` must be a `TorchNetworks`, unless
    the subclass overrides `create_evaluation`. A backend with optimizer state must return it
    from `get_tensors` or `get_extra_state`, or a resumed run loses it.

    `batched.BatchedBackend` is the shortest example.
    """

    stored_name: ClassVar[str]  # unique to each subclass: a checkpoint resumes only under the same name
    networks: Networks  # between calls of `run`, callers may read them and load weights into them

    @abstractmethod
    def run(self, start: int, stop: int) -> None:
        """Take the steps in `range(start, stop)` for every model, and update `networks` in place.

        Steps count from 0 across all epochs, so a rule's `Step.count` is the index plus 1. After a resume,
        the first `start` is above 0. The calling thread has autograd disabled.
        """

    def create_evaluation(self) -> Any:  # noqa: B027
        """Return the `Evaluation` of `networks`, or None to evaluate them with torch."""

    def skip_models(self, mask: Tensor) -> None:  # noqa: B027
        """Mark the models in `mask` as stopped early, so that the backend may skip their steps."""

    def get_tensors(self) -> list[Tensor]:
        """Return the tensors, besides the networks', that the next step reads. Resuming copies into them."""
        return []

    def get_extra_state(self) -> dict[str, Any] | None:
        """Return all other state as plain data, or None if a checkpoint could not store all of it."""
        return {}

    def load_extra_state(self, state: dict[str, Any]) -> None:
        assert not state

    def get_rule_states(self) -> list[State]:
        """Return the rule's state in the layout of the weights, or an empty list if there is no rule."""
        return []

    def zero_rule_state(self, name: str) -> None:
        for state in self.get_rule_states():
            state[name].zero_()

    def get_model_rule_states(self, model_index: int) -> list[State]:
        """Like `get_rule_states`, but with the state names of `model_index`. Tensors cover all models."""
        return self.get_rule_states()

    def use_evaluation_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the networks hold the weights to evaluate and save."""
        return nullcontext()
