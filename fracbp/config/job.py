"""The specification of a job, with its width search and its Bayesian optimizers."""

import re
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, ClassVar, Literal

from fracbp.config import validation
from fracbp.config.data import DEFAULT_VALIDATION, DataSpec
from fracbp.config.model import MAX_HIDDEN, ModelSpec, Width
from fracbp.config.optimizer import BuiltInOptimizerSpec, GradientOptimizerSpec, OptimizerSpec
from fracbp.config.task import TaskSpec
from fracbp.config.trial import TrainSpec
from fracbp.errors import require

RULES = ("bracket", "paper")
TUNERS = ("quasi_random", "coordinate")
SIDES = ("contender", "baseline")
TWIN_NAMES = ("sgd", "sgd_nesterov", "adam", "adamw", "rmsprop")
COMMITTEES = ("precision", "equal", "evidence", "best")
MIN_DRAW_COUNT = 4  # R-hat splits each chain in two


@dataclass(frozen=True)
class SearchSpec:
    """The settings of the width search and of hyperparameter tuning."""

    name: str = "trisection"
    low: int | None = None  # None: from the heuristic bounds
    high: int | None = None  # None: from the heuristic bounds, and doubled while the error falls
    bounds: str = "rules"  # default bounds. 2n+1: from 1 to twice the features plus one; wide: 32 to 128
    rule: str = "bracket"
    repeats: int = 5  # folds that evaluate each width and learning rate
    budget: int | None = None  # candidates per method and seed; None: 10, plus 14 per auto hyperparameter
    tuner: str = "quasi_random"  # how the budget is spent once the learning rate is bracketed: one of TUNERS
    step_fraction: float = 1.0  # of the steps of `budget` × `repeats` full trainings: see `plan_tuning`
    rate_step: int = 2  # the ratio between the learning rates that optimizer.lr=auto tries
    rate_margin: float = 0.0  # extend the lr range only if its end cut the error by more than this fraction
    resolution: float = 0.2  # widths that differ by less than this fraction are not distinguished
    max_hidden: int = 512  # caps automatic bounds
    tolerance: float = 1.0  # take the smallest width within this many standard errors of the best
    widen_low: int = 0  # the published rule's adjustment factors
    widen_high: int = 0
    default_hidden: int = 10  # under search=none, where model.hidden is not given
    architecture: tuple[str, ...] = ()  # those of `bins`, `depth` and `width` that validation may change

    def __post_init__(self) -> None:
        validation.check_choice("search", self.name, ("trisection", "exhaustive", "none"))
        validation.check_choice("search.rule", self.rule, RULES)
        validation.check_choice("search.bounds", self.bounds, ("rules", "2n+1", "wide"))
        for name in ("low", "high", "max_hidden", "default_hidden"):
            if getattr(self, name) is not None:
                validation.check_integer(f"search.{name}", getattr(self, name), 1, MAX_HIDDEN)
        for name in self.architecture:
            validation.check_choice("search.architecture", name, ("bins", "depth", "width"))
        validation.check_integer("search.repeats", self.repeats, 1, 1000)
        if self.budget is not None:
            validation.check_integer("search.budget", self.budget, 1, 1000)
        validation.check_choice("search.tuner", self.tuner, TUNERS)
        require(
            isinstance(self.step_fraction, int | float) and 0 < self.step_fraction <= 1,
            f"search.step_fraction={self.step_fraction} is out of range: use a number above 0, up to 1",
        )
        validation.check_integer("search.rate_step", self.rate_step, 2, 8)
        validation.check_fraction("search.rate_margin", self.rate_margin, or_zero=True)
        validation.check_positive("search.resolution", self.resolution, or_zero=True)
        validation.check_integer("search.widen_low", self.widen_low, 0)
        validation.check_integer("search.widen_high", self.widen_high, 0)
        validation.check_positive("search.tolerance", self.tolerance, or_zero=True)
        require(
            (self.low or 1) <= (self.high or MAX_HIDDEN),
            f"search.low={self.low} is above search.high={self.high}: swap them",
        )
        require(
            self.high or (self.low or 1) <= self.max_hidden,
            f"search.low={self.low} is above search.max_hidden={self.max_hidden}: raise that",
        )
        require(
            self.rule == "bracket" or self.name == "trisection",
            f"search.rule={self.rule} would be ignored: it needs search=trisection",
        )
        require(
            self.rule == "paper" or not (self.widen_low or self.widen_high),
            "search.widen_low and search.widen_high would be ignored: they need search.rule=paper",
        )


def _get_group_settings(spec: Any) -> dict[str, Any]:
    """Return a group's settings: its compared fields, unless it holds user code and defines `settings`."""
    if hasattr(spec, "get_settings"):
        return spec.get_settings()
    return {item.name: getattr(spec, item.name) for item in fields(spec) if item.compare}


@dataclass(frozen=True)
class JobSpec:
    """All settings of one job."""

    dataset: DataSpec = field(default_factory=DataSpec)
    model: ModelSpec = field(default_factory=ModelSpec)
    optimizer: OptimizerSpec = field(default_factory=BuiltInOptimizerSpec)
    train: TrainSpec = field(default_factory=TrainSpec)
    search: SearchSpec = field(default_factory=SearchSpec)
    seed: int = 0
    repeats: int = 1  # independent replicates, with seed, seed + 1, …
    device: str = "auto"
    save_model: bool | Literal["all"] = True  # True: only the first seed's
    report: bool = True
    label: str | None = None  # the method's name in a comparison
    side: str | None = None  # its role in the comparison: one of SIDES
    twin: bool | str = False  # add a step-size-matched control to each contender; or one of TWIN_NAMES

    has_auto_repeats: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require(
            self.label is None or (isinstance(self.label, str) and self.label.strip()),
            f"label={self.label!r} is not a name: use a non-empty string, or null",
        )
        if self.side is not None:
            validation.check_choice("side", self.side, SIDES)
        require(
            isinstance(self.save_model, bool) or self.save_model == "all",
            f"save_model={self.save_model} is unknown: use true, false or all",
        )
        require(
            isinstance(self.twin, bool) or self.twin in TWIN_NAMES,
            f"twin={self.twin} is unknown: use true, false or one of {', '.join(TWIN_NAMES)}",
        )
        validation.check_integer("seed", self.seed, 0, 2**32 - 1)
        validation.check_integer("repeats", self.repeats, 1, 100_000, otherwise="auto")
        require(
            re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", self.device),
            f"device={self.device} is unknown: use auto, cpu, cuda or one GPU, like cuda:1",
        )
        require(
            (self.task is not None) == (self.model.name == "task"),
            "model.name=task needs a task: select one with task=, and leave model.name unset",
        )
        require(
            self.task is None or isinstance(self.optimizer, GradientOptimizerSpec),
            f"optimizer={self.optimizer.name} needs a data set with a built-in loss: use dataset=, not task=",
        )
        require(
            self.model.bins is None or isinstance(self.optimizer, GradientOptimizerSpec),
            f"model.bins is for gradient optimizers, not optimizer={self.optimizer.name}: drop it",
        )
        require(
            self.model.bins is None or not self.train.augments,
            "train.crop and train.flip need images, which model.bins flattens: drop one of them",
        )
        search = self.search
        require(
            self.model.hidden is None or search.name != "exhaustive",
            f"model.hidden={self.model.hidden} leaves search=exhaustive nothing to choose: drop one of them",
        )
        require(
            self.searches_width or (search.low, search.high, search.rule) == (None, None, "bracket"),
            "search.low, search.high and search.rule would be ignored at a fixed width: drop them",
        )
        is_dense_search = self.model.name == "mlp" and self.searches_width and self.chooses_on_validation
        require(
            not search.architecture or (is_dense_search and self.side is None),
            "search.architecture needs a cross-validated width search for model=mlp, outside a comparison: "
            "set it to []",
        )
        require(
            self.dataset.validation != 0 or not self.chooses_on_validation,
            "dataset.validation=0 leaves no validation set: raise it, or set the width and each auto value",
        )

    @property
    def task(self) -> TaskSpec | None:
        """`dataset`, unless that is a data set with a built-in loss."""
        return self.dataset if isinstance(self.dataset, TaskSpec) else None

    @property
    def has_width(self) -> bool:
        """False for a task whose model takes no `hidden`."""
        return self.task is None or self.task.definition.width_parameter is not None

    @property
    def width(self) -> Width | None:
        """The fixed width, or None if it is searched or if the model has none."""
        is_default = self.search.name == "none" and self.has_width
        return self.model.hidden or (self.search.default_hidden if is_default else None)

    @property
    def searches_width(self) -> bool:
        return self.has_width and self.width is None

    @property
    def chooses_on_validation(self) -> bool:
        return self.optimizer.is_tuned or (self.searches_width and not self.optimizer.ranks_by_evidence)

    @property
    def requests_twin(self) -> bool:
        """Whether a step-size-matched control is to follow the final network. A baseline has none."""
        return bool(self.twin) and self.side != "baseline"

    @property
    def has_own_validation_set(self) -> bool:
        return self.task is not None and self.task.has_validation_set

    @property
    def has_validation_rows(self) -> bool:
        is_requested = bool(self.dataset.validation) or self.train.patience > 0
        return self.chooses_on_validation or is_requested or self.has_own_validation_set

    @property
    def validation(self) -> float:
        """The fraction of the training set to hold out, if a validation set is used."""
        return DEFAULT_VALIDATION if self.dataset.validation is None else self.dataset.validation

    @property
    def saved_seeds(self) -> range:
        """The seeds whose final model is saved."""
        return range(self.seed, self.seed + (self.repeats if self.save_model == "all" else self.save_model))

    def get_settings(self) -> dict[str, Any]:
        """Return every setting under its dotted key, in JSON's types."""
        flat: dict[str, Any] = {}
        for group in fields(self):
            value = getattr(self, group.name)
            if is_dataclass(value):
                flat |= {f"{group.name}.{key}": item for key, item in _get_group_settings(value).items()}
            else:
                flat[group.name] = value
        if self.task is not None:
            flat |= {f"task.{key}": value for key, value in self.task.code.get_settings().items()}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in flat.items()}


@dataclass(frozen=True)
class AutoRepeatsJobSpec(JobSpec):
    """A job with `repeats=auto`. Its sweep sets `repeats` for each look: see `fracbp.jobs.looks`."""

    has_auto_repeats = True


@dataclass(frozen=True)
class BayesSpec(OptimizerSpec):
    """A Bayesian optimizer. `model`, `search` and `train` are the defaults of its file in conf/."""

    relevance: bool = False  # a separate prior for each feature

    model: ClassVar[ModelSpec] = ModelSpec(activation="tanh")
    search: ClassVar[SearchSpec]
    train: ClassVar[TrainSpec]

    def __post_init__(self) -> None:
        validation.check_bool("optimizer.relevance", self.relevance)


@dataclass(frozen=True)
class EvidenceSpec(BayesSpec):
    """`train.epochs` counts Levenberg–Marquardt steps."""

    name: str = "evidence"
    relevance: bool = True
    restarts: int = 8
    committee: str = "precision"  # restarts differ by several nats, so "evidence" would keep only one

    ranks_by_evidence = True
    search = SearchSpec(max_hidden=32)
    train = TrainSpec(epochs=120, dtype="float64")

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.check_integer("optimizer.restarts", self.restarts, 1, 1000)
        validation.check_choice("optimizer.committee", self.committee, COMMITTEES)


@dataclass(frozen=True)
class HMCSpec(BayesSpec):
    """`train.epochs` counts trajectories, those of the burn-in included."""

    name: str = "hmc"
    noise: str = "auto"  # student for regression; classes have none
    chains: int = 4
    leapfrog_steps: int = 50
    burn_in: float = 0.3  # the fraction of trajectories that adapt the step size, and are discarded
    draws: int = 250  # the maximum that each chain keeps, evenly spaced
    target_acceptance: float = 0.85
    persistence: float = 0.9  # of the momentum, from one trajectory to the next

    model = ModelSpec(hidden=50, activation="tanh")
    search = SearchSpec("none", default_hidden=50)
    train = TrainSpec(epochs=2000)

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.check_choice("optimizer.noise", self.noise, ("auto", "student", "gaussian"))
        validation.check_integer("optimizer.chains", self.chains, 2, 1000)
        validation.check_integer("optimizer.leapfrog_steps", self.leapfrog_steps, 1, 10_000)
        validation.check_fraction("optimizer.burn_in", self.burn_in)
        validation.check_integer("optimizer.draws", self.draws, MIN_DRAW_COUNT)
        validation.check_fraction("optimizer.target_acceptance", self.target_acceptance)
        validation.check_fraction("optimizer.persistence", self.persistence, or_zero=True)
