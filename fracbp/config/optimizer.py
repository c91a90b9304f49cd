"""The specifications of gradient optimizers, and the ranges of their tuned hyperparameters."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from fracbp.config import validation
from fracbp.config.user_code import Options, UserCode, convert_to_json, replace_digests
from fracbp.errors import require

LOG_RATIO = 20  # a range whose bounds differ by this factor is searched on a logarithmic scale

Scale = Callable[[float], float]


def is_auto(value: Any) -> bool:
    """Return whether `value` is left to the tuner: `auto`, or `auto:LOW:HIGH` with a range."""
    return isinstance(value, str) and value.partition(":")[0] == "auto"


def parse_tuning_range(name: str, value: str) -> tuple[float, float] | None:
    """Return the bounds in `auto:LOW:HIGH`, or None for plain `auto`."""
    bounds = [validation.parse_fraction(f"optimizer.{name}", bound) for bound in value.split(":")[1:]]
    if not bounds:
        return None
    is_range = len(bounds) == 2 and bounds[0] < bounds[1]
    require(is_range, f"optimizer.{name}={value} is not a range: write it like auto:0.1:0.9, lower end first")
    return bounds[0], bounds[1]


@dataclass(frozen=True)
class Range:
    """Maps a hyperparameter's values to positions from 0 to 1, and back."""

    low: float
    high: float
    default: float | None = None

    @property
    def start(self) -> float:
        """The value that is tried first."""
        inside = self.default is not None and self.low <= self.default <= self.high
        return self.default if inside and self.default is not None else self.denormalize(0.5)

    def normalize(self, value: float) -> float:
        scale, _ = self._get_scales()
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def denormalize(self, position: float) -> float:
        scale, inverse = self._get_scales()
        value = inverse(scale(self.low) + position * (scale(self.high) - scale(self.low)))
        return min(max(float(f"{value:.5g}"), self.low), self.high)

    def _get_scales(self) -> tuple[Scale, Scale]:
        if self.low > 0 and self.high >= LOG_RATIO * self.low:  # like a weight decay
            return math.log, math.exp
        if self.high < 1 and self.low >= 0 and 1 - self.low >= LOG_RATIO * (1 - self.high):  # like a momentum
            return (lambda value: math.log(1 - value)), (lambda scaled: 1 - math.exp(scaled))
        return float, float


DIRECTIONS = ("causal", "anticausal", "noncausal")
BLENDS = ("unit_gain", "sum", "mean")
RULES = ("sgd", "adam", "adamw", "rmsprop")
TERMINALS = ("range", "zero", "previous")
ORDINARY = {"alpha": 1, "terminal": "range", "lag": 1} | dict.fromkeys(
    ("eps", "final_alpha", "order", "memory")
)
MAX_LAG = 100
MAX_MEMORY = 100
# The hyperparameters of the built-in optimizers that accept `auto`.
TUNABLE = ("alpha", "final_alpha", "order", "momentum", "beta2", "weight_decay", "adam_eps")


def check_rule(
    alpha: float,
    direction: str,
    blend: str,
    terminal: str = "range",
    eps: float | None = None,
    prefix: str = "",
) -> None:
    validation.check_choice(f"{prefix}direction", direction, DIRECTIONS)
    validation.check_choice(f"{prefix}blend", blend, BLENDS)
    validation.check_choice(f"{prefix}terminal", terminal, TERMINALS)
    _check_order(f"{prefix}alpha", alpha, terminal)
    if eps is not None:
        validation.check_positive(f"{prefix}eps", eps, or_zero=terminal == "range")


def check_variants(terminal: str, lag: int, final_alpha: float | None, prefix: str = "") -> None:
    validation.check_integer(f"{prefix}lag", lag, 1, MAX_LAG)
    require(
        lag == 1 or terminal == "previous",
        f"{prefix}lag={lag} would be ignored: it needs {prefix}terminal=previous",
    )
    if final_alpha is not None:
        _check_order(f"{prefix}final_alpha", final_alpha, terminal)


def check_grunwald(order: float, memory: int | str, prefix: str = "") -> None:
    require(-1 < order < 1, f"{prefix}order={order} is out of range: use -1 < order < 1")
    if memory != "full":
        validation.check_integer(f"{prefix}memory", memory, 1, MAX_MEMORY, otherwise="full")


def _check_order(name: str, alpha: float, terminal: str) -> None:
    if terminal == "range":
        require(0 < alpha <= 1, f"{name}={alpha:g} is out of range: use 0 < alpha <= 1")
    else:
        require(0 < alpha < 2, f"{name}={alpha:g} is out of range: use 0 < alpha < 2")


def is_ordinary(values: Mapping[str, Any]) -> bool:
    """Return whether the settings `values` of a built-in optimizer have no fractional component."""
    given = {name: values.get(name, default) for name, default in ORDINARY.items()}
    if not is_auto(given["alpha"]):
        given["alpha"] = validation.parse_fraction("optimizer.alpha", given["alpha"])
    return given == ORDINARY


def describe_missing_order(name: str) -> str:
    return f"optimizer={name} has no order, terminal or eps: use optimizer=noncausal, grunwald or caputo_adam"


def get_default_eps(alpha: float, terminal: str) -> float:
    """Return the default eps. Above order 1, 1e-8 would multiply a zero weight's step by thousands."""
    return 0.0 if terminal == "range" else 1e-8 if alpha <= 1 else 1e-2


@dataclass(frozen=True)
class OptimizerSpec:
    """The base class of all optimizer specs."""

    name: str

    # True if a trial is scored on its training set, so that a search needs no validation set.
    ranks_by_evidence: ClassVar[bool] = False

    @property
    def is_tuned(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class GradientOptimizerSpec(OptimizerSpec):
    """An optimizer that steps along gradients."""

    lr: Any = "auto"  # or a number

    def __post_init__(self) -> None:
        if not self.tunes_lr:
            validation.check_positive("optimizer.lr", self.lr)
            object.__setattr__(self, "lr", float(self.lr))

    @property
    def tunes_lr(self) -> bool:
        return self.lr == "auto"

    @property
    def auto_fields(self) -> dict[str, str]:
        """The tuned hyperparameters other than `lr`, each with its `auto` text."""
        return {}

    @property
    def is_tuned(self) -> bool:
        return self.tunes_lr or bool(self.auto_fields)

    def replace_lr(self, lr: float) -> Self:
        return replace(self, lr=lr)


@dataclass(frozen=True, kw_only=True)
class BuiltInOptimizerSpec(GradientOptimizerSpec):
    """The built-in optimizers: Caputo's multiplier, a Grünwald–Letnikov difference, then `rule`.

    At `alpha` 1 the multiplier is constant, and without an `order` there is no difference.
    """

    name: str = "noncausal"
    rule: str = "sgd"
    alpha: float = 2 / 9
    direction: str = "noncausal"
    blend: str = "unit_gain"
    terminal: str = "range"
    eps: float | None = None
    momentum: float | None = None  # None: 0.9 as Adam's β₁, and else 0
    weight_decay: float = 0.0
    nesterov: bool = False
    beta2: float | None = None  # None: 0.999 for Adam, and 0.99 for RMSprop
    lag: int = 1  # how many steps back the `previous` terminal lies
    final_alpha: float | None = None  # where `alpha` moves to over the training
    order: float | None = None  # of the Grünwald–Letnikov difference
    memory: int | str | None = None  # its number of past gradients, or `full`
    adam_eps: float | None = None  # Adam's ε; None: 1e-8. `eps` belongs to the Caputo derivative

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in TUNABLE:
            if (value := getattr(self, name)) is not None and not is_auto(value):
                object.__setattr__(self, name, validation.parse_fraction(f"optimizer.{name}", value))
        if self.auto_fields:
            for name, text in self.auto_fields.items():
                parse_tuning_range(name, text)
            any_values: dict[str, Any] = dict.fromkeys(self.auto_fields, 0.5)
            replace(self, **any_values)  # checks the other settings
        else:
            self._check_settings()

    @property
    def auto_fields(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in TUNABLE if is_auto(getattr(self, name))}

    def _check_settings(self) -> None:
        check_rule(self.alpha, self.direction, self.blend, self.terminal, self.eps, "optimizer.")
        check_variants(self.terminal, self.lag, self.final_alpha, "optimizer.")
        require(
            (self.order is None) == (self.memory is None),
            "optimizer.order and optimizer.memory need each other: use optimizer=grunwald, or give both",
        )
        if self.order is not None and self.memory is not None:
            check_grunwald(self.order, self.memory, "optimizer.")
        validation.check_choice("optimizer.rule", self.rule, RULES)
        for name in ("momentum", "beta2"):
            if getattr(self, name) is not None:
                validation.check_fraction(f"optimizer.{name}", getattr(self, name), or_zero=True)
        validation.check_positive("optimizer.weight_decay", self.weight_decay, or_zero=True)
        validation.check_bool("optimizer.nesterov", self.nesterov)
        if self.adam_eps is not None:
            validation.check_positive("optimizer.adam_eps", self.adam_eps, or_zero=True)
            require(
                self.rule in ("adam", "adamw"),
                f"optimizer={self.name} has no adam_eps: use optimizer=adam, adamw or caputo_adam",
            )
        require(
            self.name not in DIRECTIONS or self.name == self.direction,
            f"optimizer={self.name} has its own direction: use optimizer={self.direction}",
        )
        require(self.name not in RULES or is_ordinary(vars(self)), describe_missing_order(self.name))
        require(
            self.blend == "unit_gain" or (self.direction == "noncausal" and self.terminal == "range"),
            f"optimizer.blend={self.blend} would be ignored: it needs non-causal range terminals",
        )
        require(
            self.terminal == "range" or self.direction == "noncausal",
            f"optimizer.terminal={self.terminal} has no direction: use it with optimizer=noncausal",
        )
        require(
            not self.nesterov or (self.rule == "sgd" and self.momentum),
            "optimizer.nesterov=true needs SGD with momentum: add optimizer.momentum=0.9, or drop it",
        )
        require(
            self.beta2 is None or self.rule != "sgd",
            f"optimizer={self.name} has no beta2: use optimizer=adam, adamw, rmsprop or caputo_adam",
        )


@dataclass(frozen=True, kw_only=True)
class CustomOptimizerSpec(GradientOptimizerSpec):
    """A user's rule or `torch.optim` class. `fracbp.rules.factory.create_optimizer_spec` makes it."""

    code: UserCode
    is_rule: bool
    options: Options  # a rule's hyperparameters, or a class's keyword arguments
    auto: tuple[tuple[str, str], ...] = ()  # the tuned options

    def __post_init__(self) -> None:
        if self.lr is not None:  # a class may take no learning rate
            super().__post_init__()

    @property
    def auto_fields(self) -> dict[str, str]:
        return dict(self.auto)

    def replace_digests(self, digests: Mapping[str, str]) -> Self:
        """See `UserCode.replace_digests`."""
        return replace(
            self, code=self.code.replace_digests(digests), options=replace_digests(self.options, digests)
        )

    def get_settings(self) -> dict[str, Any]:
        options = {name: convert_to_json(value) for name, value in self.options} | self.auto_fields
        transforms = dict(self.code.options).get("links") if self.is_rule else None  # of a chain
        digest = "+".join(transform.digest for transform in transforms) if transforms else self.code.digest
        return {"name": self.name, "lr": self.lr, "_target_": self.code.target, "_digest_": digest, **options}
