"""Chooses a dense network's bins, depth and width range by cross-validation, before the width search.

One hidden layer on binned features fits sharp effects of single features. Smooth interactions are fitted
better without bins, and the time that this saves pays for a second layer or for a wider one. The binned
network is tuned, and each alternative trains once per fold with the tuned values.
"""

import math
from dataclasses import dataclass, replace
from statistics import stdev
from typing import Any

from fracbp.config.job import JobSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import Trial, TrialGenerator
from fracbp.engine.cost_model import count_rows, estimate_seconds, find_max_width
from fracbp.jobs.model_selection import (
    Candidate,
    Replicate,
    create_final_trial,
    create_tuning_trials,
    evaluate_width,
    get_initial_optimizer,
)
from fracbp.rules.factory import get_tuning_ranges, replace_hyperparameters
from fracbp.search.ask_tell import merge_searches
from fracbp.storage.result import ArchitectureRecord

MIN_IMPROVEMENT = 0.03  # the relative reduction of the validation error that an alternative needs
MIN_STANDARD_ERRORS = 2  # it also needs this many standard errors of that reduction
WIDTH_FACTOR = 4  # the wide alternative's bounds are at most this multiple of the initial ones
WIDE_DECAY_FACTOR = 0.1  # it underfits at the weight decays that suit ramps


@dataclass
class Alternative:
    spec: JobSpec
    width: int  # at which it is compared
    decay_factor: float = 1.0  # scales the tuned weight decay and its range


def select_architecture(spec: JobSpec, replicate: Replicate, width: int) -> TrialGenerator[JobSpec]:
    """Return `spec` with the chosen values of the settings in `search.architecture`.

    `width` is the first that the width search tunes, so keeping `spec` costs one candidate per alternative.
    """
    alternatives = _list_alternatives(spec, replicate.seed, width)
    if not alternatives:
        return spec
    yield from evaluate_width(spec, replicate, width)
    initial = replicate.candidates[width]
    candidates = yield from merge_searches(
        _train_alternative(each, replicate.seed, initial) for each in alternatives
    )
    replicate.architectures, replicate.discarded = [initial, *candidates], candidates
    chosen, best = min(zip(alternatives, candidates, strict=True), key=lambda pair: pair[1].error)
    if not initial.error - best.error > _compute_margin(initial, best):
        return spec
    replicate.discarded = [*replicate.tried, *candidates]
    replicate.tried, replicate.candidates = [], {}
    return chosen.spec if chosen.spec.model.bins == spec.model.bins else _cap_weight_decay(chosen, best)


def _compute_margin(initial: Candidate, alternative: Candidate) -> float:
    """Return the reduction of the validation error that `alternative` must exceed."""
    if math.isinf(initial.error):
        return 0.0
    standard_error = _estimate_standard_error(initial, alternative)
    return max(MIN_IMPROVEMENT * initial.error, MIN_STANDARD_ERRORS * standard_error)


def _estimate_standard_error(initial: Candidate, alternative: Candidate) -> float:
    """Estimate the standard error of the difference of two candidates' errors, paired by fold.

    A few folds can agree by chance, so the result is at least the standard error that the difference of two
    RMSEs would have with independent Gaussian residuals on all validation rows.
    """
    minimum = initial.error / math.sqrt(sum(count_rows(trial, "validation") for trial in initial.trials))
    differences = [a - b for a, b in zip(initial.errors, alternative.errors, strict=True)]
    if len(differences) < 2 or not all(map(math.isfinite, differences)):
        return minimum
    return max(minimum, stdev(differences) / math.sqrt(len(differences)))


def _list_alternatives(spec: JobSpec, seed: int, width: int) -> list[Alternative]:
    """Return a deeper and a wider network without bins, as far as `search.architecture` allows each change.

    Neither gets a width whose estimated time exceeds that of the widest network of `spec`.
    """
    search, alternatives = spec.search, []
    widest = create_final_trial(spec, seed, search.max_hidden, get_initial_optimizer(spec))
    unbinned = replace(spec.model, bins=None) if "bins" in search.architecture else spec.model

    def is_affordable(trial: Trial) -> bool:
        return estimate_seconds(trial) <= estimate_seconds(widest)

    if "depth" in search.architecture:
        deeper = replace(unbinned, depth=unbinned.depth + 1)
        affordable_width = max(find_max_width(replace(widest, model=deeper), is_affordable), search.low or 1)
        capped = replace(search, max_hidden=min(search.max_hidden, affordable_width))
        deep_spec = replace(spec, model=deeper, search=capped)
        alternatives.append(Alternative(deep_spec, min(width, capped.high or capped.max_hidden)))
    if unbinned != spec.model and "width" in search.architecture and not (search.low or search.high):
        affordable_width = find_max_width(replace(widest, model=unbinned), is_affordable)
        high = min(WIDTH_FACTOR * search.max_hidden, affordable_width)
        widened = replace(search, low=math.ceil(high / WIDTH_FACTOR), high=high, max_hidden=high)
        wide_width = min(high, math.ceil(width * high / search.max_hidden))
        wide_spec = replace(spec, model=unbinned, search=widened)
        alternatives.append(Alternative(wide_spec, wide_width, WIDE_DECAY_FACTOR))
    elif unbinned != spec.model:
        alternatives.append(Alternative(replace(spec, model=unbinned), width))
    return alternatives


def _train_alternative(alternative: Alternative, seed: int, initial: Candidate) -> TrialGenerator[Candidate]:
    """Train `alternative` on each fold, with the values that were tuned for `initial`."""
    optimizer, tuned = initial.optimizer, initial.tuned
    if "weight_decay" in tuned and isinstance(optimizer, BuiltInOptimizerSpec):
        tuned = tuned | {"weight_decay": float(f"{tuned['weight_decay'] * alternative.decay_factor:.5g}")}
        optimizer = replace_hyperparameters(optimizer, tuned)
    trials = create_tuning_trials(alternative.spec, seed, alternative.width, optimizer)
    folds = yield trials
    return Candidate(alternative.width, optimizer, tuned=tuned, trials=trials, folds=folds)


def _cap_weight_decay(alternative: Alternative, candidate: Candidate) -> JobSpec:
    """Tune the weight decay only up to that of `candidate`, since ramps need more regularisation."""
    optimizer, high = alternative.spec.optimizer, candidate.tuned.get("weight_decay")
    if high is None or not isinstance(optimizer, BuiltInOptimizerSpec):
        return alternative.spec
    low = get_tuning_ranges(optimizer)["weight_decay"].low * alternative.decay_factor
    capped: dict[str, Any] = {"weight_decay": f"auto:{low}:{high}" if low < high else high}
    return replace(alternative.spec, optimizer=replace(optimizer, **capped))


def build_architecture_record(replicate: Replicate) -> ArchitectureRecord:
    initial, *alternatives = replicate.architectures
    best = min(alternatives, key=lambda candidate: candidate.error)
    models = [(candidate.trials[0].model, candidate.error) for candidate in replicate.architectures]
    return {
        "bins": replicate.trial.model.bins,
        "depth": replicate.trial.model.depth,
        "min_improvement": MIN_IMPROVEMENT,
        "min_standard_errors": MIN_STANDARD_ERRORS,
        "margin": _compute_margin(initial, best),
        "candidates": [
            {"bins": model.bins, "depth": model.depth, "hidden": model.hidden, "error": error}
            for model, error in models
        ],
    }
