"""A job as an ask/tell generator: it yields trials and receives their outcomes, until it has its result.

It holds no other state, so the same outcomes always lead to the same trials.
"""

from dataclasses import replace
from functools import partial
from itertools import starmap
from statistics import median_high

from fracbp.config.data import Split
from fracbp.config.job import JobSpec
from fracbp.config.model import Width
from fracbp.config.trial import Trial, TrialGenerator
from fracbp.data.loading import fit_spec_to_seed, load_dataset
from fracbp.data.prepared import get_split_indices
from fracbp.engine.cost_model import count_training_rows
from fracbp.engine.scheduler import get_trainer
from fracbp.jobs.ablation import train_twin
from fracbp.jobs.architecture import select_architecture
from fracbp.jobs.model_selection import (
    Candidate,
    Replicate,
    create_final_trial,
    create_trial,
    create_tuning,
    create_tuning_trials,
    evaluate_width,
    get_initial_optimizer,
    screen_candidates,
    shorten_trial,
    stabilize_lr,
)
from fracbp.search import width_bounds
from fracbp.search.ask_tell import AskTellGenerator, merge_searches, nest_search
from fracbp.search.width import EVIDENCE_MARGIN, WidthBounds, WidthSelection, search_width
from fracbp.torch_runtime import check_device

WIDE_BOUNDS = (32, 128)  # weight decay or early stopping makes surplus units harmless
OVERSHOOT_FACTOR = 4  # the heuristic upper bound is often too low, so the search tries this multiple
TWIN_FIDELITY = 1 / 4  # the length of a control's tuning trials: its four candidates cost one training
MODULE_BOUNDS = (4, 16)  # the heuristic bounds apply to a dense layer's units, not to channels


def check_job(spec: JobSpec) -> None:
    """Raise UserError for any setting that would stop the job, before training starts."""
    check_device(spec.device)
    width = get_checked_width(spec)
    tuning, optimizer = create_tuning(spec), get_initial_optimizer(spec)
    optimizers = [optimizer, *(tuning.list_boundary_optimizers() if tuning else ())]
    trials = [create_final_trial(spec, spec.seed, width, variant) for variant in optimizers]
    if spec.searches_width or tuning:
        trials += create_tuning_trials(spec, spec.seed, width, optimizer)
    for trial in trials:
        count_training_rows(trial)  # raises if the split leaves too few
        get_trainer(trial.optimizer).check_trial(trial)


def get_checked_width(spec: JobSpec) -> Width | None:
    """Return the width at which the job's model is checked before training, if it has one."""
    if not spec.searches_width:
        return spec.width
    min_width = 1 if spec.model.name == "mlp" else MODULE_BOUNDS[0]
    return spec.search.high or spec.search.low or (spec.search.default_hidden if spec.task else min_width)


def create_job_generator(spec: JobSpec) -> TrialGenerator[list[Replicate]]:
    """Yield each round's trials, and return a `Replicate` for each seed."""
    seeds = range(spec.seed, spec.seed + spec.repeats)
    runs = [(replace(spec, dataset=fit_spec_to_seed(spec.dataset, seed)), Replicate(seed)) for seed in seeds]
    # All seeds finish screening first, so that their full-length trials share rounds and train in batches.
    yield from merge_searches(starmap(screen_candidates, runs))
    replicates = yield from merge_searches(starmap(_run_replicate, runs))
    yield from merge_searches(starmap(_add_twin, runs))  # likewise
    return replicates


def _run_replicate(spec: JobSpec, replicate: Replicate) -> TrialGenerator[Replicate]:
    seed, width = replicate.seed, spec.width
    if spec.searches_width:
        if spec.search.architecture:
            spec = yield from select_architecture(spec, replicate, _get_pilot_width(spec, seed))
        width = yield from _select_width(spec, replicate)
    elif spec.optimizer.is_tuned:
        yield from evaluate_width(spec, replicate, width)
    optimizer = spec.optimizer
    if spec.chooses_on_validation:
        optimizer = replicate.candidates[width].optimizer
        spec = _create_refit_spec(spec, replicate.candidates[width])
    replicate.trial = create_final_trial(spec, seed, width, optimizer)
    [replicate.outcome] = yield [replicate.trial]
    return replicate


def _add_twin(spec: JobSpec, replicate: Replicate) -> TrialGenerator[None]:
    create_tuning_trial = partial(_create_twin_tuning_trial, spec, replicate.trial)
    replicate.twin = yield from train_twin(spec, replicate.trial, replicate.outcome, create_tuning_trial)


def _create_twin_tuning_trial(spec: JobSpec, final: Trial) -> Trial | None:
    """Return a short trial of `final` on the first fold, even if the job itself tunes nothing."""
    if spec.dataset.validation == 0:
        return None
    spec = replace(spec, train=replace(spec.train, epochs=final.train.epochs, patience=final.train.patience))
    first_fold = Split(final.split.seed, spec.validation)
    trial = create_trial(spec, first_fold, final.model.hidden, final.optimizer, "probe")
    return shorten_trial(trial, TWIN_FIDELITY)


def _create_refit_spec(spec: JobSpec, chosen: Candidate) -> JobSpec:
    """Replace early stopping by the folds' median best epoch, so the final model needs no validation set."""
    best_epochs = [
        fold.metrics["best_epoch"] for fold in chosen.folds if fold.status == "ok" and spec.train.patience
    ]
    if not best_epochs or spec.has_own_validation_set:
        return spec
    return replace(spec, train=replace(spec.train, epochs=int(median_high(best_epochs)), patience=0))


def _compute_width_bounds(spec: JobSpec, seed: int) -> WidthBounds:
    trial = create_final_trial(spec, seed, 1, get_initial_optimizer(spec))
    limit = get_trainer(spec.optimizer).get_width_limit(trial)
    if spec.task is not None:
        return WidthBounds(max(1, spec.search.default_hidden // 4), spec.search.default_hidden, limit)
    dataset = load_dataset(spec.dataset)
    input_count = dataset.inputs.shape[1]
    if spec.search.bounds == "2n+1":
        return WidthBounds(1, 2 * input_count + 1, limit)
    if spec.search.bounds == "wide":
        return WidthBounds(*WIDE_BOUNDS, limit)
    if spec.model.name != "mlp":
        return WidthBounds(*MODULE_BOUNDS, limit)
    row_count = len(get_split_indices(spec.dataset, Split(seed)).train)
    low, high = width_bounds(input_count, dataset.outputs, row_count)
    return WidthBounds(
        low, high, limit, explore_up_to=0 if spec.optimizer.ranks_by_evidence else OVERSHOOT_FACTOR * high
    )


def _select_width(spec: JobSpec, replicate: Replicate) -> TrialGenerator[int]:
    bounds = _compute_width_bounds(spec, replicate.seed)
    margin = EVIDENCE_MARGIN if spec.optimizer.ranks_by_evidence else 0.0
    search = search_width(spec.search, bounds, lambda width: replicate.candidates[width].errors, margin)
    replicate.search = yield from nest_search(
        _prepend_pilot_width(search) if spec.optimizer.is_tuned else search,
        lambda width: evaluate_width(spec, replicate, width),
    )
    stabilized = set()
    while (
        choice := replicate.search.curve.selected_width
    ) not in stabilized:  # a stable lr may change the choice
        yield from stabilize_lr(spec, replicate, choice)
        replicate.search = replicate.search.replace_errors(choice, replicate.candidates[choice].errors)
        stabilized.add(choice)
    return choice


def _get_pilot_width(spec: JobSpec, seed: int) -> int:
    """Return the width that `_select_width` tunes first."""
    search = search_width(spec.search, _compute_width_bounds(spec, seed), lambda width: [])
    return next(_prepend_pilot_width(search))[0]


def _prepend_pilot_width(
    search: AskTellGenerator[int, float, WidthSelection],
) -> AskTellGenerator[int, float, WidthSelection]:
    """Request one of the first widths alone. It gets the coarse tuning, from which the others start."""
    widths = next(search)
    pilot = median_high(widths)
    yield [pilot]
    try:
        while True:
            widths = search.send((yield widths))
    except StopIteration as finished:
        return finished.value
