"""Checks that a rule keeps the contract of `Rule`, on the sample inputs of `analysis`."""

from dataclasses import fields

import torch
from torch import Tensor

from fracbp.errors import UserError, require
from fracbp.rules.analysis import (
    MATRIX_SHAPES,
    OTHER_SHAPES,
    Shape,
    are_close,
    create_inputs,
    create_weights,
    list_parts,
)
from fracbp.rules.base import Rule, State, Step
from fracbp.rules.fields import (
    cache_per_rule,
    get_rule_name,
    is_built_in,
)

_ALTERNATIVE = "or implement it as a torch.optim.Optimizer, which fracbp also accepts"


def check_contract(rule: Rule, cached: bool = True) -> None:
    """Raise UserError if the rule breaks the contract. Its own exceptions pass through.

    Outside an API call, pass `cached=False`: nothing would clear the cache when the rule's code changes.
    """
    for transform in list_parts(rule):
        _check_class(transform)
        if not is_built_in(transform):
            (_check_steps_cached if cached else _check_steps)(transform)


def _check_class(rule: Rule) -> None:
    rule_class, name = type(rule), get_rule_name(rule)
    declares_fields = "__init__" in vars(rule_class) or bool(rule_class.__annotations__)
    require(
        "__dataclass_fields__" in vars(rule_class) or not declares_fields,
        f"{name} is not a dataclass: add @dataclass(frozen=True), with its hyperparameters as fields",
    )
    for item in fields(rule):
        try:
            hash(getattr(rule, item.name))
        except TypeError:
            raise UserError(f"{name}.{item.name} is unhashable: use a number, string or tuple") from None


def _check_steps(rule: Rule) -> None:
    """Check the rule on the first shape that it accepts. If it accepts none, raise its first error."""
    errors: list[Exception] = []
    for shape in (*MATRIX_SHAPES, *OTHER_SHAPES):
        if shape in OTHER_SHAPES and isinstance(errors[0], UserError):
            break  # it takes a matrix, and breaks the contract there
        try:
            with torch.random.fork_rng(devices=[]):
                first, second = _run_checked_steps(rule, shape), _run_checked_steps(rule, shape)
        except Exception as error:
            errors.append(error)
            continue
        require(
            are_close(first, second),
            f"{get_rule_name(rule)}.update is not deterministic: keep all its state in `state` and draw "
            f"no random numbers, {_ALTERNATIVE}",
        )
        return
    raise errors[0]


_check_steps_cached = cache_per_rule(_check_steps)


@torch.no_grad()
def _run_checked_steps(rule: Rule, shape: Shape) -> Tensor:
    state, directions = rule.init(create_weights(shape)), []
    _check_state(rule, "init", state)
    for gradient, weights, step in create_inputs(shape):
        direction, state = _run_checked_update(rule, gradient, weights, state, step)
        directions.append(direction)
    return torch.stack(directions)


def _run_checked_update(
    rule: Rule, gradient: Tensor, weights: Tensor, state: State, step: Step
) -> tuple[Tensor, State]:
    name = get_rule_name(rule)
    arguments = {"gradient": gradient, "weights": weights, "step.count": step.count}
    arguments |= {f"state[{key!r}]": tensor for key, tensor in state.items()}
    copies = {argument: tensor.clone() for argument, tensor in arguments.items()}
    result = rule.update(gradient, weights, dict(state), step)
    for argument, tensor in arguments.items():
        require(
            torch.allclose(tensor, copies[argument], rtol=0, atol=0, equal_nan=True),
            f"{name}.update changes {argument} in place: return new tensors, as `a * b` does and "
            f"`a.mul_(b)` or `a *= b` do not, {_ALTERNATIVE}",
        )
    require(
        isinstance(result, tuple) and len(result) == 2,
        f"{name}.update must return the direction and the next state: end with `return direction, {{}}`",
    )
    direction, next_state = result
    require(isinstance(direction, Tensor), f"{name}.update's direction is not a tensor: return a tensor")
    _check_state(rule, "update", next_state)
    check_result_shapes(rule, weights, state, direction, next_state)
    for key, tensor in state.items():  # copying the next state into it must not truncate
        require(
            torch.can_cast(next_state[key].dtype, tensor.dtype),
            f"{name}.update returns the state {key!r} as {next_state[key].dtype}, and init as "
            f"{tensor.dtype}: make them the same",
        )
    return direction, next_state


def _check_state(rule: Rule, method: str, state: State) -> None:
    subject = f"{get_rule_name(rule)}.{method}'s state"
    require(isinstance(state, dict), f"{subject} must be a dict of tensors, got {type(state).__name__}")
    for key, tensor in state.items():
        require(isinstance(key, str), f"{subject} must have string keys, got {key!r}")
        require(isinstance(tensor, Tensor), f"{subject} {key!r} is not a tensor: wrap it in torch.tensor")


def check_result_shapes(
    rule: Rule, weights: Tensor, state: State, direction: Tensor, next_state: State
) -> None:
    """Raise UserError unless `direction` has the shape of `weights`, and `next_state` those of `state`."""
    if direction.shape != weights.shape:
        raise UserError(
            f"{get_rule_name(rule)}.update's direction has the shape {tuple(direction.shape)}, for weights "
            f"of the shape {tuple(weights.shape)}: return one value per weight"
        )
    if next_state.keys() != state.keys():
        raise UserError(
            f"{get_rule_name(rule)}.update returns the state {sorted(next_state)}, and init {sorted(state)}: "
            "make them the same"
        )
    for key, tensor in next_state.items():
        if tensor.shape != state[key].shape:
            raise UserError(
                f"{get_rule_name(rule)}.update returns the state {key!r} in the shape {tuple(tensor.shape)}, "
                f"and init in {tuple(state[key].shape)}: make them the same"
            )
