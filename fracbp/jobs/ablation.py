"""Tunes and trains a final model's step-size-matched control, which the settings and the result call `twin`.

The control is a reference optimizer whose learning rate replays the ratio of the method's step norms to its
own. The ratios are recorded in a separate trial, so the method's result does not depend on them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from fracbp.config.job import JobSpec
from fracbp.config.optimizer import (
    BuiltInOptimizerSpec,
    CustomOptimizerSpec,
    GradientOptimizerSpec,
    is_ordinary,
)
from fracbp.config.revisions import TUNED_TWIN
from fracbp.config.trial import Trial, TrialGenerator, TrialResult
from fracbp.engine.cost_model import count_steps
from fracbp.errors import warn_once
from fracbp.rules import Rule, chain
from fracbp.rules.ablation import (
    REFERENCE_RULES,
    NamedReferenceRecorder,
    Scheduled,
    StepNormRecorder,
    get_default_reference,
    is_fractional,
)
from fracbp.rules.base import Chain
from fracbp.rules.factory import create_optimizer_spec, get_rule
from fracbp.rules.fields import get_rule_name
from fracbp.storage.result import TwinRecord, nest_metrics

# Multiples of the matched learning rate, for each round of tuning. None exceeds 1: a short schedule favours
# high learning rates, and longer steps would no longer be the method's.
LR_SCALES = ((1, 1 / 2, 1 / 4, 1 / 8), (1 / 16, 1 / 32, 1 / 64, 1 / 128))
MAX_RETRY_COUNT = 2  # of a control that fails at full length, each at half the learning rate


@dataclass(frozen=True)
class Twin:
    schedule: Scheduled
    outcome: TrialResult
    optimizer: str
    matched_lr: float  # at which its step norms are the method's
    lr_scale: float = 1
    errors: dict[float, float] = field(default_factory=dict)  # on the validation set, by `lr_scale`

    def to_record(self) -> TwinRecord:
        """Return the `twin` entry of a replicate in `result.json`."""
        record: TwinRecord = {
            "status": self.outcome.status,
            "metrics": nest_metrics(self.outcome.metrics),
            "steps": list(self.schedule.steps),
            "ratios": list(self.schedule.factors),
            "optimizer": self.optimizer,
            "lr": self.matched_lr * self.lr_scale,
            "lr_scale": self.lr_scale,
            "candidates": [
                {"lr": self.matched_lr * scale, "validation_error": error}
                for scale, error in self.errors.items()
            ],
        }
        if self.outcome.blocks:
            record["blocks"] = self.outcome.blocks
        if self.outcome.untrained:
            record["untrained"] = nest_metrics(self.outcome.untrained)
        return record


def train_twin(
    spec: JobSpec, final: Trial, outcome: TrialResult, create_tuning_trial: Callable[[], Trial | None]
) -> TrialGenerator[Twin | None]:
    """Train the control if `spec.twin` is set and `final` is a contender's successful trial.

    `create_tuning_trial` returns a short version of `final` with a validation set, or None if it has none.
    """
    if not spec.requests_twin or outcome.status != "ok":
        return None
    reference = _select_reference(spec, final)
    if reference is None:
        return None
    name = next((name for name, rule in REFERENCE_RULES.items() if rule == reference), None)
    is_tuned = spec.train.revision >= TUNED_TWIN
    [recorded] = yield [_create_recording_trial(spec, final)]
    schedule = build_schedule(recorded, fill_gaps=is_tuned)
    if schedule is None:
        return None
    control = _replace_rule(final, chain(reference, schedule), "twin")
    errors: dict[float, float] = {}
    if is_tuned and (short := create_tuning_trial()):
        compressed = compress_schedule(schedule, count_steps(short) / count_steps(final))
        errors = yield from _tune_lr_scale(_replace_rule(short, chain(reference, compressed), "twin_probe"))
    lr_scale = min(errors, key=errors.__getitem__, default=1)
    [twin] = yield [_scale_lr(control, lr_scale)]
    # Only a successful method has a control, so keeping a failed control would bias their difference.
    for _ in range(MAX_RETRY_COUNT if is_tuned else 0):
        if _has_failed_in_training(spec, twin):
            lr_scale /= 2
            [twin] = yield [_scale_lr(control, lr_scale)]
    return Twin(schedule, twin, name or get_rule_name(reference), _get_lr(final), lr_scale, errors)


def _select_reference(spec: JobSpec, final: Trial) -> Chain | None:
    """Return the rule that the control schedules, or None if the method can have no control."""
    rule = get_rule(final.optimizer)
    has_fractional_transform = rule is not None and is_fractional(rule)
    if spec.twin is True and not has_fractional_transform:
        is_tuned_to_order_one = isinstance(spec.optimizer, BuiltInOptimizerSpec) and not is_ordinary(
            vars(spec.optimizer)
        )
        if spec.train.revision < TUNED_TWIN or is_tuned_to_order_one:
            return None
    if isinstance(spec.twin, str):
        reference = REFERENCE_RULES[spec.twin]
    else:
        reference = chain() if rule is None else get_default_reference(rule)
    groups = final.train.get_param_groups().values()
    if not isinstance(final.optimizer, GradientOptimizerSpec):
        reason = "takes no gradient steps"
    elif rule == reference:
        reason = "would be its own control: name another optimizer, as in twin=adamw"
    elif any(each.get("weight_decay") or each.keys() - {"lr_scale", "weight_decay"} for each in groups):
        reason = "has hyperparameters in train.param_groups, which a control cannot take"
    else:
        return reference
    name = spec.label or spec.optimizer.name
    warn_once(f"The step-size-matched control (twin) is skipped, since {name} {reason}.")
    return None


def _create_recording_trial(spec: JobSpec, final: Trial) -> Trial:
    # The control may stop early at a later epoch than the method, so the schedule covers all epochs.
    trial = replace(final, train=replace(final.train, patience=0, averaging=0.0))
    name, rule = spec.twin if isinstance(spec.twin, str) else None, get_rule(final.optimizer)
    if rule is None:
        return replace(trial, role="shadow", keep_model=False, reference=name or "sgd")
    transforms = chain(rule).links
    recorder = NamedReferenceRecorder(transforms, name) if name else StepNormRecorder(transforms)
    return _replace_rule(trial, recorder, "shadow")


def build_schedule(recorded: TrialResult, fill_gaps: bool = True) -> Scheduled | None:
    """Put each step-norm ratio at the geometric middle of its steps. Return None if no weight changed.

    A ratio that is 0 or undefined is interpolated. With `fill_gaps` it keeps its point, so that all seeds'
    schedules have the same steps and train in one batch.
    """
    middles = [math.sqrt((previous + 1) * last) for previous, last in pairwise([0, *recorded.steps])]
    ratios = zip(middles, recorded.curves["ratio"], strict=True)
    points = {middle: ratio for middle, ratio in ratios if 0 < ratio < math.inf}
    if points and fill_gaps:
        filled = np.exp(np.interp(np.log(middles), np.log(list(points)), np.log(list(points.values()))))
        points = dict(zip(middles, filled.tolist(), strict=True)) | points
    return Scheduled(tuple(points), tuple(points.values())) if points else None


def compress_schedule(schedule: Scheduled, fraction: float) -> Scheduled:
    """Return the schedule for a trial with `fraction` of the steps, which thus meets every ratio."""
    return replace(schedule, steps=tuple(step * fraction for step in schedule.steps))


def _tune_lr_scale(trial: Trial) -> TrialGenerator[dict[float, float]]:
    """Return the validation error of `trial` by multiple of its learning rate, infinite where it fails."""
    errors: dict[float, float] = {}
    for scales in LR_SCALES:
        outcomes = yield [_scale_lr(trial, scale) for scale in scales]
        errors |= zip(scales, (outcome.ranking_error for outcome in outcomes), strict=True)
        best_scale = min(errors, key=errors.__getitem__)
        if errors[best_scale] < math.inf and best_scale != scales[-1]:
            break
    return errors


def _has_failed_in_training(spec: JobSpec, outcome: TrialResult) -> bool:
    """Without a validation set, a task's test metric can decide whether it has collapsed."""
    if spec.task is not None and not spec.has_own_validation_set:
        return outcome.status == "diverged"
    return outcome.status in ("diverged", "collapsed")


def _get_lr(trial: Trial) -> float:
    assert isinstance(trial.optimizer, GradientOptimizerSpec)
    return trial.optimizer.lr or 1.0  # for a class without `lr`, the ratios are the whole learning rate


def _scale_lr(trial: Trial, scale: float) -> Trial:
    assert isinstance(trial.optimizer, GradientOptimizerSpec)
    return replace(trial, optimizer=trial.optimizer.replace_lr(trial.optimizer.lr * scale))


def _replace_rule(trial: Trial, rule: Rule, role: str) -> Trial:
    optimizer = create_optimizer_spec(rule, name=role, lr=_get_lr(trial))
    if isinstance(trial.optimizer, CustomOptimizerSpec):
        optimizer = optimizer.replace_digests(trial.optimizer.code.digests)
    return replace(trial, optimizer=optimizer, role=role, keep_model=False)
