"""The specification of a `Task`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from fracbp.config.data import DataSpec
from fracbp.config.user_code import UserCode
from fracbp.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class TaskSpec(DataSpec):
    """A `Task`, which takes the place of a data set with a built-in loss in a job and in its trials.

    `code.definition` is the `Task` itself, and `code.options` are the arguments that created it.
    """

    code: UserCode
    has_validation_set: bool = field(compare=False)  # the task's own, so there is one fold

    @property
    def definition(self) -> Task:
        return self.code.obj

    @property
    def subject(self) -> str:
        return f"the task {self.name}"

    def replace_digests(self, digests: Mapping[str, str]) -> Self:
        """See `UserCode.replace_digests`."""
        return replace(self, code=self.code.replace_digests(digests))

    def get_settings(self) -> dict[str, Any]:
        """Return the settings that are stored under `dataset.`. Those of `code` are stored under `task.`."""
        return {"name": self.name, "test": self.test, "validation": self.validation}
