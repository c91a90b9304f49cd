"""`CaputoSGD` and `CaputoAdam`: chains that start with a Caputo transform, with `torch.optim`'s options."""

from collections.abc import Collection
from numbers import Real

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fracbp.caputo import compute_gains
from fracbp.config import validation
from fracbp.config.optimizer import check_rule
from fracbp.errors import require
from fracbp.optim.optimizer import RuleOptimizer
from fracbp.optim.updater import ParamGroup, parse_bool, parse_decay_rate, parse_lr, parse_non_negative
from fracbp.rules import Adam, Caputo, Momentum, Rule, WeightDecay, chain
from fracbp.rules.standard import Ascent


class CaputoPreset(RuleOptimizer):
    """A base class. A subclass creates each group's chain, and validates its additional options."""

    _stored_name = "fracbp.optim.preset.CaputoPreset"

    def _validate_options(self, group: ParamGroup) -> ParamGroup:
        alpha, eps = group["alpha"], group["eps"]
        alpha = float(alpha) if isinstance(alpha, Real) else validation.parse_fraction("alpha", alpha)
        check_rule(alpha, group["direction"], group["blend"], group["terminal"], eps)
        for name in ("dampening", "amsgrad"):
            require(not group.get(name), f"{name} is not supported: remove it from the parameter group")
        return {
            "lr": parse_lr(group["lr"]),
            "alpha": alpha,
            "eps": None if eps is None else float(eps),
            "weight_decay": parse_non_negative("weight_decay", group["weight_decay"]),
            "maximize": parse_bool("maximize", group["maximize"]),
        } | {name: str(group[name]) for name in ("direction", "blend", "terminal")}

    def _get_state_key(self, name: str) -> str:
        """Return torch's key, without the transform's index, which depends on the options."""
        return name.partition("_")[2]


def create_scaling(options: ParamGroup) -> list[Rule]:
    """Return the transforms that map g to ±g · s(w)."""
    transforms: list[Rule] = [Ascent()] if options["maximize"] else []
    caputo = Caputo(*(options[name] for name in ("alpha", "direction", "blend", "terminal", "eps")))
    is_identity = caputo.alpha == 1 and sum(compute_gains(1.0, caputo.direction, caputo.blend)) == 1
    if not is_identity or caputo.terminal == "previous":  # a scheduled order will need the previous weights
        transforms.append(caputo)
    return transforms


def create_decay(options: ParamGroup) -> list[Rule]:
    return [WeightDecay(options["weight_decay"])] if options["weight_decay"] else []


class CaputoSGD(CaputoPreset):
    """`torch.optim.SGD` with each gradient g scaled by the multiplier s(w) of `fracbp.rules.Caputo`.

        d ← g · s(w) + weight_decay · w
        b ← momentum · b + d
        w ← w − lr · b                     (d + momentum · b in place of b, with `nesterov`)

    It is a `RuleOptimizer`, so each option can be set for each parameter group.
    Example: `CaputoSGD(model.parameters(), lr=0.02, alpha=2 / 9, momentum=0.9)`.

    Args:
        params, lr: As for `RuleOptimizer`.
        alpha, direction, blend, terminal, eps: As for `Caputo`. At α = 1 this is `torch.optim.SGD`.
        momentum: The momentum factor, in [0, 1).
        weight_decay: The L2 penalty's factor. s does not scale it.
        nesterov, maximize: As in `torch.optim.SGD`.
    """

    _stored_name = "fracbp.optim.sgd.CaputoSGD"

    _stores_step_counts = False  # as in `torch.optim.SGD`

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        alpha: float,
        direction: str = "noncausal",
        blend: str = "unit_gain",
        terminal: str = "range",
        momentum: float = 0,
        weight_decay: float = 0,
        *,
        eps: float | None = None,
        nesterov: bool = False,
        maximize: bool = False,
    ) -> None:
        caputo = {"alpha": alpha, "direction": direction, "blend": blend, "terminal": terminal, "eps": eps}
        update = {"momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
        self._initialize_groups(params, {"lr": lr, "maximize": maximize} | caputo | update)

    def _validate_options(self, group: ParamGroup) -> ParamGroup:
        momentum, nesterov = (
            parse_decay_rate("momentum", group["momentum"]),
            parse_bool("nesterov", group["nesterov"]),
        )
        require(momentum or not nesterov, "nesterov=True requires momentum > 0")
        return super()._validate_options(group) | {"momentum": momentum, "nesterov": nesterov}

    def _create_rule(self, options: ParamGroup) -> Rule:
        momentum = [Momentum(options["momentum"], options["nesterov"])] if options["momentum"] else []
        return chain(*create_scaling(options), *create_decay(options), *momentum)


class CaputoAdam(CaputoPreset):
    """`torch.optim.Adam` with each gradient g scaled by the multiplier s(w) of `CaputoSGD`.

        d ← g · s(w) + weight_decay · w
        m ← β₁ m + (1 − β₁) d
        v ← β₂ v + (1 − β₂) d²
        w ← w − lr · m / (1 − β₁ᵗ) / (√(v / (1 − β₂ᵗ)) + adam_eps)

    Dividing by √v cancels an s that changes slowly, so with `range` terminals this is close to Adam.
    Example: `CaputoAdam(model.parameters(), lr=1e-3, alpha=8 / 9)`.

    Args:
        params, lr, alpha, direction, blend, terminal, weight_decay, maximize: As for `CaputoSGD`.
        betas: (β₁, β₂), each in [0, 1).
        eps: As for `Caputo`. It is not Adam's `eps`.
        adam_eps: What `torch.optim.Adam` calls `eps`.
        decoupled_weight_decay: Subtract lr · weight_decay · w from w instead of adding to d, as in AdamW.
    """

    _stored_name = "fracbp.optim.adam.CaputoAdam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        alpha: float,
        direction: str = "noncausal",
        blend: str = "unit_gain",
        terminal: str = "range",
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        *,
        eps: float | None = None,
        adam_eps: float = 1e-8,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
    ) -> None:
        caputo = {"alpha": alpha, "direction": direction, "blend": blend, "terminal": terminal, "eps": eps}
        adam = {"betas": betas, "adam_eps": adam_eps}
        penalty = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        self._initialize_groups(params, {"lr": lr, "maximize": maximize} | adam | caputo | penalty)

    def _validate_options(self, group: ParamGroup) -> ParamGroup:
        betas = group["betas"]
        require(isinstance(betas, Collection) and len(betas) == 2, f"betas must be a pair, got {betas!r}")
        return super()._validate_options(group) | {
            "betas": tuple(parse_decay_rate(f"betas[{index}]", beta) for index, beta in enumerate(betas)),
            "adam_eps": parse_non_negative("adam_eps", group["adam_eps"]),
            "decoupled_weight_decay": parse_bool("decoupled_weight_decay", group["decoupled_weight_decay"]),
        }

    def _create_rule(self, options: ParamGroup) -> Rule:
        beta1, beta2 = options["betas"]
        adam = Adam(beta1, beta2, options["adam_eps"])
        if options["decoupled_weight_decay"]:
            return chain(*create_scaling(options), adam, *create_decay(options))
        return chain(*create_scaling(options), *create_decay(options), adam)
