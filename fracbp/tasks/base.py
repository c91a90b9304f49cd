"""`Task` and `Metric`: a model with its data, its loss and its metrics. See docs/tasks.md."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fracbp.config import validation
from fracbp.errors import require

DEFAULT_METRIC = "loss"
OBJECTIVE_METRIC = "error"  # `validation_error` is the value that tuning minimises


@dataclass(frozen=True)
class Metric:
    """A score of a model on a validation or test set.

    Args:
        name: The results have the columns `validation_NAME` and `test_NAME`.
        compute: A function `(model, batches) -> float`, where `batches` is an ordered sequence.
            The model is in evaluation mode, and the function may take gradients.
        maximize: Whether a higher value is better.
        margin: The absolute difference within which two methods are equivalent. The default is 1% of the
            magnitude of the best baseline's mean validation score.

    Example:
        Metric("perplexity", compute_perplexity, maximize=False, margin=0.05)
    """

    name: str
    compute: Callable[[Any, Sequence[Any]], Any]
    maximize: bool = False
    margin: float | None = None

    def __post_init__(self) -> None:
        require(
            isinstance(self.name, str) and re.fullmatch(r"\w[\w .@%+-]*", self.name),
            f"Metric name={self.name!r} is not a valid column name: use letters, digits and _ . @ % + -",
        )
        require(callable(self.compute), f"the metric {self.name} needs a function (model, batches) -> float")
        validation.check_bool(f"maximize of the metric {self.name}", self.maximize)
        if self.margin is not None:
            validation.check_positive(f"the metric {self.name}'s margin", self.margin)


@dataclass(frozen=True, eq=False)
class Task:
    """A model with its data, its loss and its metrics, on which optimizers are tuned and compared.

    Args:
        name: Identifies the task in results and reports.
        model: A function that returns a new `torch.nn.Module`. If it has a parameter `hidden`, its width
            can be searched.
        data: A data set, which is any object with `__len__` and `__getitem__`; a (train, test) pair or a
            (train, validation, test) triple of them; a function of the seed that returns one of those; or
            None, for which `batch` is None and an epoch is one step.
        loss: A function `(model, batch)` that returns a scalar tensor.
        metric: A `Metric`, or a list of them whose first is used for tuning and for the verdict. The default
            is the mean loss.
        settings: Defaults for the job's settings, like `{"train.epochs": 5}`. The caller may override them.
        collate: Like a `DataLoader`'s `collate_fn`. The default is `default_collate`.

    Example:
        task = Task("autoencoder", make_autoencoder, (train_set, test_set), compute_loss)
        study = fracbp.compare({"mine": MyRule()}, {"task": task})
    """

    name: str
    model: Callable[..., Any]
    data: Any = field(repr=False)
    loss: Callable[[Any, Any], Any]
    metric: Metric | Sequence[Metric] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    collate: Callable[[list[Any]], Any] | None = None

    def __post_init__(self) -> None:
        require(
            isinstance(self.name, str) and self.name.strip() and self.name.isprintable(),
            f"Task name={self.name!r} is not a name: use a non-empty line of text",
        )
        subject = f"the task {self.name}"
        require(
            callable(self.model) and (isinstance(self.model, type) or not hasattr(self.model, "parameters")),
            f"{subject} needs a new module for each network: give model a function that builds one",
        )
        require(callable(self.loss), f"{subject} needs loss: a function (model, batch) -> a scalar tensor")
        require(isinstance(self.settings, Mapping), f"{subject} needs settings like {{'train.epochs': 5}}")
        if self.collate is not None:
            require(callable(self.collate), f"{subject} needs collate: a function of a list of items")
            require(self.data is not None, f"{subject} has data=None, so collate would be ignored: drop it")
        self._check_metrics(subject)

    def _check_metrics(self, subject: str) -> None:
        require(
            all(isinstance(metric, Metric) for metric in self.metrics),
            f"{subject} needs metric: a fracbp.Metric(name, function), or a list of them",
        )
        names = [metric.name for metric in self.metrics]
        require(len(set(names)) == len(names), f"{subject} has two metrics with one name: rename one")
        for index, metric in enumerate(self.metrics):
            require(
                metric.name != OBJECTIVE_METRIC or (index == 0 and not metric.maximize),
                f"{subject} has a metric named {OBJECTIVE_METRIC}, the minimised first metric: rename it",
            )

    @property
    def metrics(self) -> list[Metric]:
        """The metrics as a list, which is empty for the default."""
        if isinstance(self.metric, list | tuple):
            return list(self.metric)
        return [] if self.metric is None else [self.metric]  # type: ignore[list-item]

    @property
    def width_parameter(self) -> inspect.Parameter | None:
        """The parameter `hidden` of `model`, unless it has none, or one whose default is not an integer."""
        parameter = inspect.signature(self.model).parameters.get("hidden")
        is_width = parameter and (parameter.default is parameter.empty or type(parameter.default) is int)
        return parameter if is_width else None
