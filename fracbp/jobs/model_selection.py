"""Scores candidates by cross-validation, and tunes the optimizer at each width."""

__lazy_modules__ = ["fracbp.engine.scheduler"]

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from statistics import fmean

from fracbp.config.data import Split
from fracbp.config.defaults import avoid_batch_of_one
from fracbp.config.job import JobSpec, SearchSpec
from fracbp.config.model import Width as LayerWidths
from fracbp.config.optimizer import BuiltInOptimizerSpec, GradientOptimizerSpec, OptimizerSpec
from fracbp.config.revisions import LATEST_REVISION
from fracbp.config.trial import Trial, TrialGenerator, TrialResult
from fracbp.data.loading import load_dataset
from fracbp.engine.cost_model import count_rows, count_steps, count_training_rows, get_batch_size
from fracbp.engine.initial_lr import estimate_initial_lr
from fracbp.engine.plain_loop import get_default_lr
from fracbp.engine.scheduler import get_trainer
from fracbp.errors import require
from fracbp.jobs.ablation import Twin
from fracbp.rules.factory import get_tuning_ranges, replace_hyperparameters
from fracbp.search.ask_tell import AskTellGenerator, nest_search
from fracbp.search.coordinate_tuner import CoordinateTuner
from fracbp.search.multi_fidelity import MIN_SCREENING_STEPS, Screening, plan_screening, select_finalist
from fracbp.search.tuner import INSTABILITY_RATIO, STABILITY_TEST_FACTOR, Point, Tuner, is_stable, scale_error
from fracbp.search.width import WidthSelection

DEFAULT_BUDGET = 10  # candidates, if only the learning rate is tuned
BUDGET_PER_HYPERPARAMETER = 14
MIN_BUDGET = 3  # for one tuned hyperparameter or the learning rate alone; twice that for more
NEGLIGIBLE_ERROR_RATIO = 0.01  # of the RMSE of uniform probabilities: one confident mistake in 20,000 rows
LARGE_VALIDATION_ROWS = 2000  # with this many in a fold, multi-fidelity tuning uses one fold
PILOT_MARGIN = 0.03  # a smaller gain only moves the first width's lr to where other widths diverge
NEIGHBOUR_MARGIN = 0.01  # the relative gain for which a later width leaves its neighbours' lr
PRUNING_RATIO = 1.03  # a width with this multiple of the lowest error so far is not tuned further

type Width = LayerWidths | None  # None for a task whose model takes no `hidden`
type PointGenerator = AskTellGenerator[Point, float, Point]


@dataclass
class Tuning:
    """Converts between the tuner's points and a job's optimizer specs."""

    optimizer: GradientOptimizerSpec
    search: SearchSpec
    revision: int = LATEST_REVISION
    min_error: float = -math.inf  # lower errors are ties, which the lowest learning rate wins

    def __post_init__(self) -> None:
        self.ranges = get_tuning_ranges(self.optimizer)
        self._initial_values = {name: each.start for name, each in self.ranges.items()}
        self._initial_positions = tuple(each.normalize(each.start) for each in self.ranges.values())
        self._initial_lr = estimate_initial_lr(replace_hyperparameters(self.optimizer, self._initial_values))
        minimum = MIN_BUDGET * min(2, self.optimizer.tunes_lr + len(self.ranges))
        names = ", ".join(["lr"] * self.optimizer.tunes_lr + list(self.ranges))
        require(
            self.budget >= minimum,
            f"search.budget={self.budget} is too small to tune {names}: give {minimum} or more, or tune less",
        )

    @property
    def budget(self) -> int:
        return self.search.budget or DEFAULT_BUDGET + BUDGET_PER_HYPERPARAMETER * len(self.ranges)

    @property
    def start(self) -> Point:
        """A power of two for a built-in optimizer. Any other's learning rate follows its scale exactly."""
        if not self.optimizer.tunes_lr:
            return Point(None, self._initial_positions)
        if isinstance(self.optimizer, BuiltInOptimizerSpec):
            return Point(2.0 ** round(math.log2(self._initial_lr)), self._initial_positions)
        return Point(float(f"{self._initial_lr:.2g}"), self._initial_positions)

    @property
    def default_start(self) -> Point | None:
        """The class's default `lr`, which a self-scaling optimizer needs regardless of its first steps."""
        is_used = self.optimizer.tunes_lr and self.revision >= 3
        default_lr = get_default_lr(self.optimizer) if is_used else None
        return None if default_lr is None else Point(default_lr, self._initial_positions)

    def list_boundary_optimizers(self) -> list[GradientOptimizerSpec]:
        """Return the optimizer near each bound of each range. Raise UserError if a rule rejects a bound."""
        optimizers, initial = [], self._initial_positions
        for index, (name, each) in enumerate(self.ranges.items()):
            for bound in (each.low, each.high):
                replace_hyperparameters(self.optimizer, self._initial_values | {name: bound})
            for position in (0.001, 0.999):  # a class may exclude the bounds themselves
                positions = (*initial[:index], position, *initial[index + 1 :])
                optimizers.append(self.create_optimizer(Point(self.start.lr, positions)))
        return optimizers

    def tune_fixed_width(self, seed: int, budget: int | None = None) -> PointGenerator:
        return self._create_tuner(budget or self.budget, self.search.rate_margin).tune(seed)

    def select_finalist(self, screened: dict[Point, float]) -> PointGenerator:
        """Spend the budget that the `screened` candidates left."""
        return select_finalist(screened, self._initial_positions, self.budget - len(screened))

    def tune_pilot_width(self, seed: int) -> PointGenerator:
        """Tune a search's first width coarsely: a refined learning rate would not transfer to others."""
        if self.ranges or self.search.budget:
            return self.tune_fixed_width(seed)
        return self._create_tuner(None, max(self.search.rate_margin, PILOT_MARGIN)).find_lr_range()

    def _create_tuner(self, budget: int | None, margin: float) -> Tuner:
        kind = CoordinateTuner if self.search.tuner == "coordinate" else Tuner
        return kind(self.start, budget, self.search.rate_step, margin, alternative_start=self.default_start)

    def tune_later_width(
        self,
        neighbours: Iterable[Point],
        should_prune: Callable[[], bool],
        is_underfitting: Callable[[], bool],
    ) -> PointGenerator:
        """Tune a later width, starting from the point of the neighbour with the lower learning rate."""
        start = min(neighbours, key=lambda point: point.lr or 0)
        return self._create_fine_tuner(start, {}).confirm_start(should_prune, is_underfitting)

    def stabilize_lr(self, chosen: Point, errors: dict[Point, float]) -> PointGenerator:
        """Find a stable learning rate for the selected width, given its candidates' `errors` so far."""
        return self._create_fine_tuner(chosen, errors).confirm_start(lambda: is_stable(chosen, errors))

    def _create_fine_tuner(self, start: Point, errors: dict[Point, float]) -> Tuner:
        margin = max(self.search.rate_margin, NEIGHBOUR_MARGIN)
        return Tuner(start, None, STABILITY_TEST_FACTOR, margin, errors)

    def get_hyperparameters(self, point: Point) -> dict[str, float]:
        if point.positions == self._initial_positions:
            return self._initial_values
        positions = zip(self.ranges.items(), point.positions, strict=True)
        return {name: each.denormalize(position) for (name, each), position in positions}

    def create_optimizer(self, point: Point) -> GradientOptimizerSpec:
        """Return the optimizer at `point`. Values with longer steps than the initial ones reduce `lr`."""
        optimizer = replace_hyperparameters(self.optimizer, self.get_hyperparameters(point))
        if point.lr is None:
            return optimizer
        lr = point.lr * (estimate_initial_lr(optimizer) / self._initial_lr)
        return optimizer.replace_lr(lr if math.log2(lr).is_integer() else float(f"{lr:.3g}"))


@dataclass
class Candidate:
    """One width with one optimizer configuration, trained on each fold."""

    width: Width
    optimizer: OptimizerSpec
    point: Point | None = None  # if the tuner proposed it
    tuned: dict[str, float] = field(default_factory=dict)  # the values of its `auto` hyperparameters
    trials: list[Trial] = field(default_factory=list)
    folds: list[TrialResult] = field(default_factory=list)
    fidelity: float = 1.0  # the length of its trials, as a fraction of the full length
    min_error: float = -math.inf  # see `Tuning`

    @property
    def errors(self) -> list[float]:
        return [fold.ranking_error for fold in self.folds]

    @property
    def error(self) -> float:
        return fmean(self.errors)

    @property
    def train_error(self) -> float:
        return fmean(
            fold.metrics["train_loss" if self.trials[0].task else "train_error"] for fold in self.folds
        )


def _get_tuner_errors(candidates: Iterable[Candidate]) -> dict[Point, float]:
    """Return the errors of the tuner's `candidates`, as it ranks them."""
    return {each.point: max(each.error, each.min_error) for each in candidates if each.point}


@dataclass
class Replicate:
    """The tuning, the width search and the final model of one seed."""

    seed: int
    tried: list[Candidate] = field(default_factory=list)  # in order of request
    candidates: dict[Width, Candidate] = field(default_factory=dict)  # the selected one of each width
    architectures: list[Candidate] = field(default_factory=list)  # those that `select_architecture` compared
    discarded: list[Candidate] = field(default_factory=list)  # those that served only that comparison
    search: WidthSelection | None = None
    twin: Twin | None = None
    trial: Trial = field(init=False)  # of the final model
    outcome: TrialResult = field(init=False)

    @property
    def tuned(self) -> dict[str, float]:
        """The final model's values of the `auto` hyperparameters."""
        chosen = [each for each in self.candidates.values() if each.optimizer == self.trial.optimizer]
        return chosen[0].tuned if chosen else {}

    def is_stable_candidate(self, candidate: Candidate) -> bool | None:
        """Return whether the tuner counts `candidate` as stable, or None if that is irrelevant to it."""
        if candidate.point is None or candidate.point.lr is None or self.screened:
            return None
        errors = _get_tuner_errors(each for each in self.tried if each.width == candidate.width)
        return is_stable(candidate.point, errors)

    @property
    def screened(self) -> list[Candidate]:
        """The candidates that were trained on short schedules."""
        return [each for each in self.tried if each.fidelity < 1]

    @property
    def fully_trained(self) -> list[Candidate]:
        return [each for each in self.tried if each.fidelity == 1]

    @property
    def trained(self) -> list[tuple[Trial, TrialResult]]:
        """Every trial with its outcome, the final one last."""
        candidates = [*self.discarded, *self.tried]
        tuning_trials = [pair for each in candidates for pair in zip(each.trials, each.folds, strict=True)]
        return [*tuning_trials, (self.trial, self.outcome)]


def create_tuning_trials(
    spec: JobSpec, seed: int, width: Width, optimizer: OptimizerSpec, fidelity: float = 1.0
) -> list[Trial]:
    """Return a trial for each fold, with a complete schedule of the fraction `fidelity` of the steps."""
    splits = [Split(seed, spec.dataset.validation or 0.0)]
    if spec.chooses_on_validation:
        splits = [Split(seed, spec.validation, fold) for fold in range(spec.search.repeats)]
    trials = [create_trial(spec, split, width, optimizer, "probe") for split in splits]
    if _is_multi_fidelity(spec, trials[0]) and count_rows(trials[0], "validation") >= LARGE_VALIDATION_ROWS:
        del trials[1:]
    return trials if fidelity == 1 else [shorten_trial(trial, fidelity) for trial in trials]


def _is_multi_fidelity(spec: JobSpec, trial: Trial) -> bool:
    """Return whether `search.step_fraction` applies to the job, given the `trial` of its first fold.

    With few steps per epoch, training is cheap and limited by overfitting, which a short schedule does not
    reach. Early stopping and a width search save steps in their own ways.
    """
    if spec.search.step_fraction == 1 or spec.searches_width or spec.train.patience:
        return False
    return count_training_rows(trial) > MIN_SCREENING_STEPS * get_batch_size(trial)


def shorten_trial(trial: Trial, fidelity: float) -> Trial:
    step_count = max(1, round(fidelity * count_steps(trial)))
    warmup = math.ceil(fidelity * trial.train.warmup)
    return replace(trial, train=replace(trial.train, max_steps=step_count, warmup=warmup))


def create_final_trial(spec: JobSpec, seed: int, width: Width, optimizer: OptimizerSpec) -> Trial:
    """Use the whole training set, unless early stopping or `dataset.validation` needs a validation set."""
    is_requested = spec.dataset.validation and not spec.chooses_on_validation
    split = Split(seed, spec.validation if is_requested or spec.train.patience else 0.0)
    return create_trial(spec, split, width, optimizer, "final")


def create_trial(spec: JobSpec, split: Split, width: Width, optimizer: OptimizerSpec, role: str) -> Trial:
    keep_model = role == "final" and split.seed in spec.saved_seeds
    model = replace(spec.model, hidden=width)
    trial = Trial(spec.dataset, split, model, optimizer, spec.train, role, keep_model)
    if spec.train.adjust_batch_size and isinstance(spec.train.batch_size, int):
        batch_size = avoid_batch_of_one(spec.train.batch_size, [count_training_rows(trial)])
        spec = replace(spec, train=replace(spec.train, batch_size=batch_size, adjust_batch_size=False))
        trial = replace(trial, train=spec.train)
    if isinstance(optimizer, GradientOptimizerSpec) and optimizer.lr is None:  # no lr to schedule
        return replace(trial, train=replace(spec.train, warmup=0, schedule="constant"))
    if 0 < spec.train.warmup < 1:  # the engine expects a step count
        return replace(trial, train=replace(spec.train, warmup=round(spec.train.warmup * count_steps(trial))))
    return trial


def create_tuning(spec: JobSpec) -> Tuning | None:
    if isinstance(spec.optimizer, GradientOptimizerSpec) and spec.optimizer.is_tuned:
        return Tuning(spec.optimizer, spec.search, spec.train.revision, _compute_min_error(spec))
    return None


def _compute_min_error(spec: JobSpec) -> float:
    """Return the validation error below which a classifier counts as perfect.

    On separable data the error keeps falling as the learning rate rises, since larger weights only saturate
    the probabilities. The tuner would follow it to where the final model diverges.
    """
    if spec.train.revision < 4 or spec.task is not None or getattr(spec.optimizer, "lr", None) != "auto":
        return -math.inf
    dataset = load_dataset(spec.dataset)
    if dataset.classes is None:
        return -math.inf
    return NEGLIGIBLE_ERROR_RATIO * math.sqrt(dataset.outputs - 1) / dataset.outputs


def get_initial_optimizer(spec: JobSpec) -> OptimizerSpec:
    """Return the job's optimizer, with each tuned hyperparameter at its initial value."""
    tuning = create_tuning(spec)
    return tuning.create_optimizer(tuning.start) if tuning else spec.optimizer


def plan_tuning(spec: JobSpec, seed: int, tuning: Tuning) -> Screening | None:
    """Return how the job screens candidates on short schedules, or None if it trains all in full.

    Tuning may take `search.step_fraction` of the steps of training each candidate on each fold in full. If
    one fold suffices, it gets the other folds' steps. The plan does not depend on the optimizer.
    """
    trials = create_tuning_trials(spec, seed, spec.width, spec.optimizer)
    if not _is_multi_fidelity(spec, trials[0]):
        return None
    allowance = spec.search.step_fraction * tuning.budget * spec.search.repeats / len(trials)
    return plan_screening(tuning.budget, allowance, count_steps(trials[0]))


def screen_candidates(spec: JobSpec, replicate: Replicate) -> TrialGenerator[None]:
    """Train the job's candidates on short schedules, if it has any. `evaluate_width` trains the finalists."""
    tuning = None if spec.search.step_fraction == 1 or spec.searches_width else create_tuning(spec)
    if tuning and (plan := plan_tuning(spec, replicate.seed, tuning)):
        tuner = tuning.tune_fixed_width(replicate.seed, plan.candidate_count)
        yield from _evaluate_points(spec, replicate, spec.width, tuning, tuner, plan.fidelity)


def evaluate_width(spec: JobSpec, replicate: Replicate, width: Width) -> TrialGenerator[float]:
    """Tune the optimizer at `width` if it has `auto` values, and return the mean error over the folds."""
    if width in replicate.candidates:
        return replicate.candidates[width].error
    if spec.model.name != "mlp":  # a module may fail at one width only, which fails this job
        trial = create_final_trial(spec, replicate.seed, width, get_initial_optimizer(spec))
        get_trainer(spec.optimizer).check_trial(trial)
    if tuning := create_tuning(spec):
        yield from _run_tuner(spec, replicate, width, tuning, _start_tuner(spec, replicate, width, tuning))
    else:
        candidate = Candidate(width, spec.optimizer)
        replicate.candidates[width] = yield from _train_candidate(spec, replicate, candidate)
    return replicate.candidates[width].error


def stabilize_lr(spec: JobSpec, replicate: Replicate, width: Width) -> TrialGenerator[None]:
    """Try further learning rates at the selected `width`, unless its own is known to be stable."""
    tuning, chosen = create_tuning(spec), replicate.candidates[width]
    if tuning and chosen.point and math.isfinite(chosen.error):  # otherwise all candidates failed
        errors = _get_tuner_errors(each for each in replicate.tried if each.width == width)
        yield from _run_tuner(spec, replicate, width, tuning, tuning.stabilize_lr(chosen.point, errors))


def _start_tuner(spec: JobSpec, replicate: Replicate, width: Width, tuning: Tuning) -> PointGenerator:
    if screened := _get_tuner_errors(replicate.screened):
        return tuning.select_finalist(screened)
    if not spec.searches_width:
        return tuning.tune_fixed_width(replicate.seed)
    narrower, wider = _find_neighbours(replicate, width)
    if not (narrower or wider):
        return tuning.tune_pilot_width(replicate.seed)

    def get_first_candidate() -> Candidate:
        return next(each for each in replicate.tried if each.width == width)

    def should_prune() -> bool:
        min_error = min(each.error for each in replicate.tried if each.folds)
        return get_first_candidate().error > scale_error(min_error, PRUNING_RATIO)

    def is_underfitting() -> bool:
        """Compare training errors: more units should fit no worse, unless the learning rate is too high."""
        if narrower is None:
            return False
        return get_first_candidate().train_error > scale_error(narrower.train_error, INSTABILITY_RATIO)

    points = [each.point for each in (narrower, wider) if each and each.point]
    return tuning.tune_later_width(points, should_prune, is_underfitting)


def _run_tuner(
    spec: JobSpec, replicate: Replicate, width: Width, tuning: Tuning, tuner: PointGenerator
) -> TrialGenerator[None]:
    """Train the candidates that `tuner` requests at `width`, and store its choice in `replicate`."""
    best = yield from _evaluate_points(spec, replicate, width, tuning, tuner, fidelity=1.0)
    replicate.candidates[width] = next(
        each for each in replicate.fully_trained if (each.width, each.point) == (width, best)
    )


def _evaluate_points(
    spec: JobSpec, replicate: Replicate, width: Width, tuning: Tuning, tuner: PointGenerator, fidelity: float
) -> TrialGenerator[Point]:
    def evaluate_point(point: Point) -> TrialGenerator[float]:
        optimizer, tuned = tuning.create_optimizer(point), tuning.get_hyperparameters(point)
        candidate = Candidate(width, optimizer, point, tuned, fidelity=fidelity, min_error=tuning.min_error)
        yield from _train_candidate(spec, replicate, candidate)
        return _get_tuner_errors([candidate])[point]

    return nest_search(tuner, evaluate_point)


def _train_candidate(spec: JobSpec, replicate: Replicate, candidate: Candidate) -> TrialGenerator[Candidate]:
    replicate.tried.append(candidate)
    candidate.trials = create_tuning_trials(
        spec, replicate.seed, candidate.width, candidate.optimizer, candidate.fidelity
    )
    candidate.folds = yield candidate.trials
    return candidate


def _find_neighbours(replicate: Replicate, width: Width) -> tuple[Candidate | None, Candidate | None]:
    """Return the selected candidates of the nearest narrower and wider widths with a finite error."""
    if not isinstance(width, int):
        return None, None
    trained = {
        other: candidate
        for other, candidate in replicate.candidates.items()
        if isinstance(other, int) and math.isfinite(candidate.error)
    }
    narrower = max((other for other in trained if other < width), default=0)
    wider = min((other for other in trained if other > width), default=0)
    return trained.get(narrower), trained.get(wider)
