"""The specification of one network to train, its evaluation steps and its result."""

import json
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fracbp.config import validation
from fracbp.config.data import DataSpec, Split
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import OptimizerSpec
from fracbp.config.revisions import FIRST_REVISION, LATEST_REVISION
from fracbp.config.task import TaskSpec
from fracbp.errors import UserError, require

LOSSES = ("auto", "squared", "cross_entropy")
SCHEDULES = ("constant", "cosine", "linear", "step")
MAX_EPOCHS = 100_000_000
CURVE_POINTS = 25


@dataclass(frozen=True)
class TrainSpec:
    epochs: int = 1000
    batch_size: int | str = "full"
    loss: str = "auto"  # squared for regression, cross-entropy for classes
    warmup: int | float = 0  # steps; below 1, a job takes it as a fraction of the steps
    patience: int = 0  # stop after this many epochs without a better validation error; 0: never
    averaging: float = 0.0  # keep the weights' running mean over about this last fraction of the steps
    precision: str = "highest"
    dtype: str = "float32"
    schedule: str = "constant"  # of the learning rate, after the warm-up
    crop: int = 0  # pad each training image by this many pixels, then crop it at a random offset
    flip: bool = False  # mirror half of the training images, left to right
    adjust_batch_size: bool = False  # raise batch_size for each split where it would leave a batch of one
    max_grad_norm: float | None = None  # clip the norm of all gradients together
    label_smoothing: float = 0.0
    param_groups: Any = None  # hyperparameters by pattern of names; held as JSON text, which keeps the order
    compile: bool | str = "auto"  # whether a module's loss goes through `torch.compile`
    revision: int = LATEST_REVISION  # of the training protocol: see `fracbp.config.revisions`
    max_steps: int | None = None  # end within an epoch after this many steps, which the schedule then spans

    def __post_init__(self) -> None:
        validation.check_integer("train.epochs", self.epochs, 1, MAX_EPOCHS)
        require(
            self.batch_size == "full" or (isinstance(self.batch_size, int) and self.batch_size > 0),
            f"train.batch_size={self.batch_size} is out of range: use an integer above 0, or full",
        )
        validation.check_choice("train.loss", self.loss, LOSSES)
        if not (isinstance(self.warmup, float) and 0 < self.warmup < 1):
            validation.check_integer(
                "train.warmup", self.warmup, 0, otherwise="a fraction of the steps, like 0.05"
            )
        validation.check_integer("train.patience", self.patience, 0)
        validation.check_fraction("train.averaging", self.averaging, or_zero=True)
        validation.check_choice("train.precision", self.precision, ("highest", "high", "bfloat16"))
        require(
            self.dtype == "float32" or not self.uses_autocast,
            "train.precision=bfloat16 has no effect on float64: use train.dtype=float32, or drop it",
        )
        require(
            self.compile == "auto" or isinstance(self.compile, bool),
            f"train.compile={self.compile} is unknown: use auto, true or false",
        )
        validation.check_choice("train.dtype", self.dtype, ("float32", "float64"))
        validation.check_choice("train.schedule", self.schedule, SCHEDULES)
        validation.check_integer("train.crop", self.crop, 0, 1000)
        validation.check_bool("train.flip", self.flip)
        validation.check_bool("train.adjust_batch_size", self.adjust_batch_size)
        validation.check_integer("train.revision", self.revision, FIRST_REVISION, LATEST_REVISION)
        if self.max_steps is not None:
            validation.check_integer("train.max_steps", self.max_steps, 1)
        if self.max_grad_norm is not None:
            validation.check_positive("train.max_grad_norm", self.max_grad_norm)
        validation.check_fraction("train.label_smoothing", self.label_smoothing, or_zero=True)
        object.__setattr__(self, "param_groups", _encode_param_groups(self.param_groups))

    def count_steps(self, steps_per_epoch: int) -> int:
        step_count = self.epochs * steps_per_epoch
        return min(step_count, self.max_steps or step_count)

    def get_param_groups(self) -> dict[str, dict[str, Any]]:
        return json.loads(self.param_groups or "{}")

    @property
    def uses_autocast(self) -> bool:
        return self.precision == "bfloat16"

    @property
    def augments(self) -> bool:
        return self.crop > 0 or self.flip


def _encode_param_groups(groups: Any) -> str | None:
    """Return `train.param_groups`, which is a dict or its JSON, as canonical JSON. None if it is empty."""
    message = f"train.param_groups={groups} is invalid: write it like {{'*.bias': {{'weight_decay': 0}}}}"
    try:
        groups = json.loads(groups if isinstance(groups, str) else json.dumps(groups, allow_nan=False)) or {}
    except (TypeError, ValueError):
        raise UserError(message) from None
    require(isinstance(groups, dict) and all(isinstance(each, dict) for each in groups.values()), message)
    for values in groups.values():
        require("lr" not in values, "train.param_groups has lr, which is tuned per method: use lr_scale")
        validation.check_positive("lr_scale in train.param_groups", values.get("lr_scale", 1), or_zero=True)
    return (
        json.dumps({pattern: dict(sorted(each.items())) for pattern, each in groups.items()})
        if groups
        else None
    )


@dataclass(frozen=True)
class Trial:
    """One network to train. Its result depends only on these fields, up to rounding.

    `split.seed` also fixes the initialisation and the batch order. A `probe`, which is a tuning trial,
    never reads the test set.
    """

    data: DataSpec
    split: Split
    model: ModelSpec
    optimizer: OptimizerSpec
    train: TrainSpec
    role: str = "final"  # or "probe"; or "shadow", "twin_probe" and "twin": see `fracbp.jobs.ablation`
    keep_model: bool = False
    reference: str | None = None  # for a `torch.optim` class's "shadow": the `twin` whose steps it measures

    @property
    def task(self) -> TaskSpec | None:
        """`data`, unless that is a data set with a built-in loss."""
        return self.data if isinstance(self.data, TaskSpec) else None


@dataclass
class TrialResult:
    """Plain data, so that a checkpoint can store it as JSON and tensors.

    status   `ok`, or a failure: `underfit`, `collapsed` or `diverged`
    score    what a search minimises: the validation error, or minus the log evidence; else None
    metrics  named like `train_rmse`, `validation_error`, `test_accuracy`, `steps_to_converge`
    curves   for a final network: a TensorBoard tag's values at each of `steps`
    model    if `Trial.keep_model` is set: see `fracbp.prediction`
    notes    messages for the user
    untrained  for a final network of a `Task`: its `metrics` before the first step
    positive_control  for a final network: its held-out `metrics` after a twentieth of its steps
    blocks   for a final network: its test score by block of rows, from `fracbp.engine.block_scores`
    """

    status: str
    score: float | None
    metrics: dict[str, float]
    steps: list[int] = field(default_factory=list)
    curves: dict[str, list[float]] = field(default_factory=dict)
    model: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    untrained: dict[str, float] = field(default_factory=dict)
    seconds: float = field(default=0.0, compare=False)  # its fraction of its trial group's time
    positive_control: dict[str, float] = field(default_factory=dict)
    blocks: dict[str, list[float]] = field(default_factory=dict)

    @property
    def ranking_error(self) -> float:
        """`score`, or infinity for a failure. A NaN would make every comparison false."""
        score = self.score if self.status == "ok" else None
        return math.inf if score is None or math.isnan(score) else score


type TrialGenerator[Result] = Generator[list[Trial], list[TrialResult], Result]  # see `AskTellGenerator`


def compute_evaluation_steps(
    epochs: int,
    steps_per_epoch: int,
    patience: int,
    point_count: int = CURVE_POINTS,
    total_steps: int | None = None,
) -> Sequence[int]:
    """Return the steps to evaluate at: about `point_count`, and four within `patience` epochs.

    `total_steps` is the last one, if `train.max_steps` ends training before `epochs`.
    """
    total_steps = total_steps or epochs * steps_per_epoch
    epochs = math.ceil(total_steps / steps_per_epoch)
    if epochs < point_count:
        parts = min(math.ceil(point_count * steps_per_epoch / total_steps), steps_per_epoch)
        steps = (part * steps_per_epoch // parts for part in range(1, epochs * parts))
        return [*(step for step in steps if step < total_steps), total_steps]
    stride = min(epochs // point_count, max(1, patience // 4) if patience else epochs)
    return _EvaluationSteps(stride * steps_per_epoch, total_steps)


class _EvaluationSteps(Sequence[int]):
    """Every `stride`-th step and the `last` one, in constant memory. A slice is a list."""

    def __init__(self, stride: int, last: int) -> None:
        self._multiples = range(stride, last + stride, stride)
        self._last = last

    def __len__(self) -> int:
        return len(self._multiples)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [min(step, self._last) for step in self._multiples[index]]
        return min(self._multiples[index], self._last)
