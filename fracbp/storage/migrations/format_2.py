"""Tests user code against a job that has no identity record, by training one of its stored trials again.

Format 2 stored a digest of bytecode, which cannot be recomputed, and it trained some user code wrongly.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fracbp.config.job import JobSpec
from fracbp.config.optimizer import GradientOptimizerSpec
from fracbp.config.trial import Trial, TrialResult
from fracbp.data.loading import fit_spec_to_seed
from fracbp.engine.cost_model import count_steps
from fracbp.engine.scheduler import train_trials
from fracbp.jobs.job import create_job_generator
from fracbp.jobs.model_selection import create_final_trial
from fracbp.rules.factory import replace_hyperparameters
from fracbp.storage.checkpoint import read_stored_outcomes
from fracbp.storage.formats import compute_trial_key, read_former_data_location
from fracbp.storage.result import RESULT_FILE, read_result
from fracbp.storage.tables import read_details

_LOSS_CURVE = "train/loss"
_EARLY_POINT_COUNT = 3
_EARLY_TOLERANCE = {"cpu": 1e-4, "cuda": 5e-3}  # relative; format 2 allowed TF32 in cuDNN
_LATE_TOLERANCE = 0.05  # by then, one rounding error may have flipped a sign or a ReLU
_ABSOLUTE_TOLERANCE = 1e-5  # relative to the first loss, for losses near zero
_PERTURBATION = 1e-5  # of `lr`; it changes the weights about as much as rounding does
_SENSITIVITY_FACTOR = 20.0

_logger = logging.getLogger(__name__)


class Candidate(NamedTuple):
    """A job of this call that has the settings of the job stored in `directory`."""

    spec: JobSpec
    stored_spec: JobSpec  # the same, under the stored digests
    directory: Path


class _StoredTrial(NamedTuple):
    trial: Trial
    device_type: str
    values: dict[int | None, float]  # the training loss by step, or the final training error under None


def check_reproduction(root: Path, candidates: Sequence[Candidate]) -> list[bool | None]:
    """Return whether each candidate reproduces a stored trial, or None where no trial of it is stored."""
    if not candidates:
        return []
    device_type, outcomes = read_stored_outcomes(root)
    stored_trials = [
        [_find_final_trial(each)]
        if (each.directory / RESULT_FILE).exists()
        else _find_checkpointed_trials(each, device_type, outcomes)
        for each in candidates
    ]
    by_device: dict[str, list[Trial]] = defaultdict(list)
    for stored in itertools.chain(*stored_trials):
        by_device[stored.device_type] += [stored.trial, _perturb_lr(stored.trial)]
    repeated: dict[Trial, TrialResult] = {}
    for name, trials in by_device.items():
        _logger.warning("Training stored trials again, to check that their code is unchanged.")
        device = torch.device("cuda:0" if name == "cuda" and torch.cuda.is_available() else "cpu")
        trials = list(dict.fromkeys(trials))
        repeated |= zip(trials, train_trials(trials, [device]), strict=True)
    return [
        all(_matches_stored_trial(stored, repeated) for stored in group) if group else None
        for group in stored_trials
    ]


def _find_final_trial(candidate: Candidate) -> _StoredTrial:
    """Return the final trial of the first successful seed, or else of the first seed."""
    result, details = read_result(candidate.directory), read_details(candidate.directory)
    index, record = min(enumerate(result["replicates"]), key=lambda each: each[1]["status"] != "ok")
    spec = replace(
        candidate.spec, dataset=fit_spec_to_seed(candidate.spec.dataset, record["seed"]), save_model=False
    )
    optimizer = spec.optimizer
    if isinstance(optimizer, GradientOptimizerSpec):
        optimizer = replace(replace_hyperparameters(optimizer, record["tuned"]), lr=record["lr"])
    hidden = spec.width or record["hidden"]
    width = tuple(hidden) if isinstance(hidden, list) else hidden
    values: dict[int | None, float] = {None: (record["metrics"].get("train") or {}).get("error") or np.nan}
    if details:
        curves = details["curves"][:, index]
        steps = details["steps"][np.isfinite(curves).any(0)].tolist()
        losses = dict(
            zip(details["steps"].tolist(), curves[list(details["tags"]).index(_LOSS_CURVE)], strict=True)
        )
        values = {step: float(losses[step]) for step in steps}
        if spec.chooses_on_validation and spec.train.patience:  # it trained for the folds' median epoch count
            spec = replace(spec, train=replace(spec.train, epochs=1, patience=0))
            epoch_count = steps[-1] // count_steps(create_final_trial(spec, record["seed"], width, optimizer))
            spec = replace(spec, train=replace(spec.train, epochs=max(1, epoch_count)))
    device_type = "cuda" if result["device"].startswith("cuda") else "cpu"
    return _StoredTrial(create_final_trial(spec, record["seed"], width, optimizer), device_type, values)


def _find_checkpointed_trials(
    candidate: Candidate, device_type: str, outcomes: dict[str, TrialResult]
) -> list[_StoredTrial]:
    """Return the first round's trials on one split, up to the best `lr`: higher ones may be chaotic."""
    location = read_former_data_location(candidate.directory)
    trials, keyed_trials = (
        next(create_job_generator(candidate.spec)),
        next(create_job_generator(candidate.stored_spec)),
    )
    keys = [compute_trial_key(trial, location) for trial in keyed_trials]
    finished = {trial: outcomes[key] for trial, key in zip(trials, keys, strict=True) if key in outcomes}
    ordered = [trial for trial in finished if trial.split == next(iter(finished)).split]
    ordered.sort(key=lambda trial: getattr(trial.optimizer, "lr", None) or 0)
    errors = [finished[trial].score if finished[trial].status == "ok" else None for trial in ordered]
    best_index = min(range(len(errors)), key=lambda index: errors[index] or np.inf, default=0)
    stored_trials = []
    for trial in ordered[: best_index + 1]:
        values = _get_values(finished[trial])
        compared: dict[int | None, float] = {
            step: value for step, value in values.items() if step is not None
        }
        stored_trials.append(_StoredTrial(trial, device_type, compared or values))
    return stored_trials


def _perturb_lr(trial: Trial) -> Trial:
    optimizer = trial.optimizer
    if not isinstance(optimizer, GradientOptimizerSpec) or optimizer.lr is None:
        return trial
    return replace(trial, optimizer=optimizer.replace_lr(optimizer.lr * (1 - _PERTURBATION)))


def _get_values(outcome: TrialResult) -> dict[int | None, float]:
    losses = zip(outcome.steps, outcome.curves.get(_LOSS_CURVE, ()), strict=False)
    return {None: outcome.metrics.get("train_error", np.nan), **dict(losses)}


def _matches_stored_trial(stored: _StoredTrial, repeated: dict[Trial, TrialResult]) -> bool:
    """Compare within a tolerance that widens as far as training amplifies the perturbation."""
    expected = np.array(list(stored.values.values()))
    actual, perturbed = (
        np.array([values.get(step, np.nan) for step in stored.values])
        for values in map(_get_values, (repeated[stored.trial], repeated[_perturb_lr(stored.trial)]))
    )
    is_early = np.arange(len(expected)) < _EARLY_POINT_COUNT
    with np.errstate(all="ignore"):
        sensitivity = np.fmax.accumulate(np.nan_to_num(np.abs(actual - perturbed)))
        tolerance = np.where(is_early, _EARLY_TOLERANCE[stored.device_type], _LATE_TOLERANCE) * np.abs(
            expected
        )
        tolerance += _SENSITIVITY_FACTOR * sensitivity + _ABSOLUTE_TOLERANCE * np.abs(expected[0])
        is_close = np.abs(actual - expected) <= tolerance
    is_finite = np.isfinite(expected), np.isfinite(actual)
    # Rounding can move a late divergence or an early stop, so only early points must both exist.
    return bool(
        np.where(is_finite[0] & is_finite[1], is_close, ~is_early | (is_finite[0] == is_finite[1])).all()
    )
