"""The names, directions and scales of stored metrics, for built-in losses and tasks alike."""

import math
from dataclasses import dataclass
from typing import Literal

from fracbp.config.task import TaskSpec
from fracbp.storage.result import Metrics, TaskRecord
from fracbp.tasks.base import DEFAULT_METRIC, OBJECTIVE_METRIC, Task


@dataclass(frozen=True)
class MetricDefinition:
    name: str  # as in the stored metrics, after the split's name
    title: str
    sign: int = -1  # 1 where higher is better
    scale: int = 1  # 100 for a fraction that is shown in percent
    format_spec: str = "#.4g"
    default_margin: float | None = None  # in scaled units
    bounds: tuple[float, float] = (-math.inf, math.inf)  # of the scaled values
    axis: Literal["linear", "log", "unit"] = "log"  # of a learning curve. `unit` shows 0 to 1

    @property
    def axis_title(self) -> str:
        return self.title + " (%)" * (self.scale == 100)

    @property
    def subject(self) -> str:
        """The title at the start of a sentence. The case of a user's name is kept."""
        return "Error" if self is ERROR else f"The {self.title}"

    @property
    def superlative(self) -> str:
        """The word for the best value."""
        return "highest" if self.sign > 0 else "lowest"

    def describe_direction(self) -> str:
        return f"{'Higher' if self.sign > 0 else 'Lower'} {self.title} is better."

    def convert_error[Value](self, value: Value) -> Value:
        """Convert a value that tuning minimises to this metric's own sign, or back. None stays None."""
        return value if value is None or self.sign < 0 else 0.0 - value  # type: ignore[operator, return-value]


ACCURACY = MetricDefinition("accuracy", "accuracy", 1, 100, ".2f", 0.3, (0, 100), "linear")
R2 = MetricDefinition("r2", "R²", 1, 1, ".3f", 0.01, (-math.inf, 1), "unit")
RMSE = MetricDefinition("rmse", "RMSE", format_spec="#.3g", bounds=(0, math.inf))
ERROR = MetricDefinition(OBJECTIVE_METRIC, "error")
LOSS = MetricDefinition(DEFAULT_METRIC, "loss")
_COVERAGE = MetricDefinition("coverage", "95% interval coverage", scale=100)
_BUILT_IN = {each.name: each for each in (ACCURACY, R2, RMSE, _COVERAGE)}


@dataclass(frozen=True)
class MetricSet:
    """The metrics of a job. `task_metrics` is empty for a data set with a built-in loss."""

    task_metrics: tuple[MetricDefinition, ...] = ()

    @classmethod
    def from_record(cls, task: TaskRecord | None) -> "MetricSet":
        definitions = (
            MetricDefinition(
                each["name"],
                each["name"],
                sign=1 if each["maximize"] else -1,
                default_margin=None if each["margin"] is None else float(each["margin"]),
                axis="linear" if each["maximize"] else "log",
            )
            for each in (task["metrics"] if task else ())
        )
        return cls(tuple(definitions))

    @classmethod
    def from_spec(cls, task: TaskSpec | None) -> "MetricSet":
        return cls.from_record(None if task is None else create_task_record(task.definition))

    @property
    def is_task(self) -> bool:
        return bool(self.task_metrics)

    @property
    def objective(self) -> MetricDefinition:
        """The metric that tuning optimises. `validation_error` holds it, negated if it is maximised."""
        return self.task_metrics[0] if self.is_task else ERROR

    @property
    def training_objective(self) -> MetricDefinition:
        """What is minimised in place of `objective` without a validation set."""
        return LOSS if self.is_task else ERROR

    def find_definition(self, name: str) -> MetricDefinition | None:
        """Return the definition of a split's metric, or None if tables of results omit it."""
        if self.is_task:
            return {each.name: each for each in (LOSS, *self.task_metrics)}.get(name)
        if name in (LOSS.name, ERROR.name):
            return None
        return _BUILT_IN.get(name) or MetricDefinition(name, name.replace("_", " "))

    def is_redundant(self, key: str) -> bool:
        """Return whether the metric or curve `key` repeats a task's first metric under the name `error`."""
        return self.objective.name != ERROR.name and key in ("validation_error", "validation/error")

    def select_width_metrics(self, width: Metrics) -> Metrics:
        """Return what is shown of one entry of a width search's `widths`, with None for a missing value."""
        objective, train_key = self.objective, f"train_{self.training_objective.name}"
        return {
            "lr": width.get("lr"),
            train_key: width.get(train_key),
            f"validation_{objective.name}": objective.convert_error(width.get("validation_error")),
            f"smoothed_{objective.name}": objective.convert_error(width.get("smoothed_error")),
            **{key: width.get(key) for key in ("steps_to_converge", "log_evidence", "probability")},
        }


def create_task_record(task: Task) -> TaskRecord:
    metrics = [(each.name, each.maximize, each.margin) for each in task.metrics]
    return {
        "name": task.name,
        "metrics": [
            {"name": name, "maximize": maximize, "margin": margin}
            for name, maximize, margin in metrics or [(DEFAULT_METRIC, False, None)]
        ],
    }
