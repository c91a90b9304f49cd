"""Runs a rule on sample inputs, to find its properties."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product, repeat
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fracbp.rules.base import Chain, Rule, State, Step, get_transforms
from fracbp.rules.fields import (
    cache_per_rule,
    get_float_fields,
    get_rule_structure,
    is_built_in,
    replace_float_fields,
)

DEFAULT_TOTAL = 100_000  # the total number of steps, if the real one is unknown
VALUE_READERS = {"__bool__", "__float__", "__int__", "__index__", "item", "tolist", "numpy", "__array__"}
_ELEMENT_COUNT = 2048
_GAIN_STEP_COUNT = 25
_GRADIENT_SIZE = 0.008  # the size of a typical gradient, half of which persists from step to step
_STEP_SIZE = 0.002  # the size of a typical step
# (step count, gradient scale) in the contract check. Clipping or a late phase affects only some of them.
_TEST_STEPS = ((1, 1.0), (2, 1e-4), (3, 1e4), (10, 1.0), (100, 1e-2), (1000, 1e8), (100_000, 1.0))
_TEST_SHAPE = (2, 3)
MATRIX_SHAPES = (_TEST_SHAPE, (64, 32))  # a rule with a rank or a block size may need the larger
OTHER_SHAPES = ((6,), (4, 2, 3, 3))  # for a rule that accepts no matrix
_LARGE_SHAPES = ((256, 256), (16, 64, 8, 8), (64, 32, 32), (16384, 4), (65536,))  # of equally many elements
_PREFIX_LENGTH = 128  # whole vectors, so that torch rounds them as it does in a larger tensor
_SHAPE_READERS = {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__"}

type Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class RuleAnalysis:
    """A rule and its observed properties. Those that take more than one step are measured at first use."""

    rule: Rule
    total: int | None = None
    state_names: tuple[str, ...] = ()
    irregular_state_names: tuple[str, ...] = ()  # of state with another shape or dtype than the weights
    # Keys of the state that copies earlier weights. An optimizer's step with lr=0 leaves it unchanged:
    # otherwise the next step would see a weight change of 0, on which a rule may stall.
    past_weight_keys: tuple[str, ...] = ()
    reads_range: bool = False
    has_branches: bool = False  # on a tensor's value in Python, as in `if step.count > 10`
    calls: tuple[str, ...] = ()  # the names of the torch functions that one step called
    reads_aggregates: bool = False  # such as a shape or a norm, with or without an effect
    # If False, the rule must get each parameter tensor whole. Its state's names may then depend on the shape.
    is_elementwise: bool = True

    @cached_property
    def accepts_tensor_fields(self) -> bool:
        """Whether tensors in the float fields give the same results. `math.gamma` or an `if` fails."""
        return self.is_elementwise and _accepts_tensor_fields(self.rule)

    @cached_property
    def gain(self) -> float:
        """The norm of the rule's directions divided by the norm of its gradients, or NaN if unknown."""
        if self.is_elementwise:
            return _measure_gain(self.rule, (64,))
        with suppress(Exception):  # the rule may need another shape
            return _measure_gain(self.rule, (8, 8))
        return math.nan


def analyze_rule(
    rule: Rule, total: int | None = DEFAULT_TOTAL, previous: RuleAnalysis | None = None
) -> RuleAnalysis:
    """Observe `rule` in a training of `total` steps. User code is never cached: its globals may change.

    `previous` is the analysis from before a scheduler changed a field. It saves most of the work.
    """
    if is_built_in(rule) and (shared := _analyze_structure(get_rule_structure(rule), total)):
        return replace(shared, rule=rule)
    analysis = _observe_any_shape(rule, total)
    if previous is not None and previous.calls == analysis.calls:
        # The new value may give a norm an effect that it did not have.
        elementwise = previous.is_elementwise and not analysis.reads_aggregates
    else:
        elementwise = all(is_built_in(part) or _probe_elementwise(part) for part in list_parts(rule))
    if elementwise:
        return analysis
    matrix = analysis
    with suppress(Exception):
        matrix = _observe_step(rule, total, create_weights(_TEST_SHAPE).float())
    return replace(
        analysis,
        state_names=tuple(dict.fromkeys(analysis.state_names + matrix.state_names)),
        past_weight_keys=tuple(dict.fromkeys(analysis.past_weight_keys + matrix.past_weight_keys)),
        reads_range=analysis.reads_range or not _SHAPE_READERS.isdisjoint(analysis.calls),  # at some shape
        is_elementwise=False,
    )


def is_elementwise(rule: Rule | None) -> bool:
    """Return whether `rule` is a rule that may get any weights in one tensor. For use within an API call."""
    return rule is not None and (is_built_in(rule) or get_analysis(rule).is_elementwise)


get_analysis = cache_per_rule(analyze_rule)  # for use within an API call, whose end clears the cache


@lru_cache(maxsize=256)
def _analyze_structure(structure: Rule, total: int | None) -> RuleAnalysis | None:
    """Return one analysis for all float field values, which a scheduler may change at each step, or None."""
    rule = replace_float_fields(structure, repeat(torch.tensor(0.5, device="cpu")))
    try:
        analysis = _observe_step(rule, total, torch.tensor([0.3, 0.7], dtype=torch.float32, device="cpu"))
    except Exception:
        return None  # the rule needs plain floats, or has an error that the caller's analysis will raise
    return None if analysis.has_branches else analysis


class _CallObserver(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.reads_aggregates = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), function.__name__
        if name == "__get__":  # a property, such as `shape`
            name = function.__self__.__name__  # type: ignore[attr-defined]
        self.names.append(name)
        if type(result) is Tensor and args and type(args[0]) is Tensor and result.shape != args[0].shape:
            self.reads_aggregates |= result.numel() < args[0].numel() and name[:4] != "new_"
        self.reads_aggregates |= name in _SHAPE_READERS
        return result


def _observe_any_shape(rule: Rule, total: int | None) -> RuleAnalysis:
    try:
        return _observe_step(rule, total, torch.tensor([0.3, 0.7], dtype=torch.float32, device="cpu"))
    except Exception:  # the rule may need a matrix, hold a float64 tensor, or branch on a weight
        for shape in (*MATRIX_SHAPES, *OTHER_SHAPES, (1,)):
            with suppress(Exception):
                return _observe_step(rule, total, create_weights(shape))
        raise


def _observe_step(rule: Rule, total: int | None, weights: Tensor) -> RuleAnalysis:
    initial, dtype = rule.init(weights), weights.dtype
    irregular = tuple(name for name, x in initial.items() if x.shape != weights.shape or x.dtype != dtype)
    # All arguments have distinct values, so that a copy can be identified by its value.
    state = {
        name: weights + offset if tensor.is_floating_point() and tensor.shape == weights.shape else tensor
        for offset, (name, tensor) in enumerate(initial.items(), 1)
    }
    bounds, bounds_read = weights.aminmax(), []

    def get_bound(index: int) -> Tensor:
        bounds_read.append(index)
        return bounds[index]

    # At count 1, a running mean of the weights would be mistaken for a copy of them.
    step = Step(weights.new_tensor(2), total, lambda: get_bound(0), lambda: get_bound(-1))
    with _CallObserver() as observer:
        _, next_state = rule.update(-weights / 7, weights, dict(state), step)
    has_branches = not VALUE_READERS.isdisjoint(observer.names)
    return RuleAnalysis(
        rule,
        total,
        state_names=tuple(state),
        irregular_state_names=irregular,
        past_weight_keys=_find_weight_copies(weights, state, next_state),
        reads_range=bool(bounds_read) or has_branches,  # a branch that this step did not take may read it
        has_branches=has_branches,
        calls=tuple(observer.names),
        reads_aggregates=observer.reads_aggregates,
    )


def _find_weight_copies(weights: Tensor, state: State, next_state: State) -> tuple[str, ...]:
    """Return the keys of the state that copies `weights`, directly or through other state."""
    names: list[str] = []
    sources = [weights]
    while sources:
        source = sources.pop()
        for name, tensor in next_state.items():
            if name not in names and torch.equal(tensor, source):
                names.append(name)
                sources.append(state[name])
    return tuple(names)


def _probe_elementwise(rule: Rule) -> bool:
    """Return whether each weight gets the same direction alone, and in tensors of any shape."""
    inputs, observer = create_inputs(_TEST_SHAPE), _CallObserver()
    try:
        expected = _compute_directions(rule, inputs, observer=observer)
        for row, column in product(*map(range, _TEST_SHAPE)):
            index = row, slice(column, column + 1)
            if not are_close(_compute_directions(rule, inputs, itemgetter(index)), expected[:, *index]):
                return False
    except Exception:
        return False
    if not observer.reads_aggregates:
        return True
    # A shape or a norm may take effect only above a threshold.
    inputs, previous = create_inputs(_LARGE_SHAPES[-1]), None
    selectors: list[Callable[[Tensor], Tensor]] = [itemgetter(slice(_PREFIX_LENGTH))]
    selectors += [methodcaller("view", shape) for shape in _LARGE_SHAPES]
    for select in selectors:
        try:
            directions = _compute_directions(rule, inputs, select).flatten(1)
        except _IrregularShapeError:
            return False
        except Exception:  # an elementwise rule never gets the shape of a parameter
            continue
        if previous is not None and not are_close(previous, directions[:, : previous.shape[1]]):
            return False
        previous = directions
    return True


def _accepts_tensor_fields(rule: Rule) -> bool:
    if isinstance(rule, Chain) and (type(rule) is Chain or is_built_in(rule)):
        return all(get_analysis(transform).accepts_tensor_fields for transform in rule.links)
    inputs, weights = create_inputs(_TEST_SHAPE), create_weights(_TEST_SHAPE)
    columns = [torch.full_like(weights[:, :1], number) for number in get_float_fields(rule)]
    try:
        actual = _compute_directions(replace_float_fields(rule, columns), inputs)
        if not are_close(actual, _compute_directions(rule, inputs)):
            return False
        if is_built_in(rule) or not columns:
            return True
        vectors = [weights.new_tensor([number]) for number in get_float_fields(rule)]
        with_tensors = replace_float_fields(rule, vectors)
        samples = generate_samples(rule, DEFAULT_TOTAL, weights.dtype)
        return all(are_close(apply_rule(with_tensors, sample), expected) for sample, expected in samples)
    except Exception:
        return False


def _measure_gain(rule: Rule, shape: Shape) -> float:
    """The problem is part of the protocol: stored directories replay their tuning from this value."""
    generator = torch.Generator().manual_seed(0)
    draws = torch.randn(2 + _GAIN_STEP_COUNT, *shape, generator=generator, dtype=torch.float64, device="cpu")
    weights, persistent, noise = 0.1 * draws[0], draws[1], draws[2:]
    gradients = _GRADIENT_SIZE * (persistent + noise)
    state, directions = rule.init(weights), []
    for count, gradient in enumerate(gradients, 1):
        step = Step(weights.new_tensor(count), 40 * _GAIN_STEP_COUNT, weights.amin, weights.amax)
        direction, state = rule.update(gradient, weights, state, step)
        directions.append(direction)
        weights = weights - _STEP_SIZE / _GRADIENT_SIZE * gradient
    return float(torch.stack(directions).norm() / gradients.norm())


class Sample(NamedTuple):
    """Arguments of `Rule.update`, as CPU vectors. `step_count` is a scalar or a vector."""

    gradient: Tensor
    weights: Tensor
    state: State
    step_count: Tensor
    total: int | None

    def create_step(self) -> Step:
        finite = self.weights.nan_to_num(0.0, 0.0, 0.0)
        return Step(self.step_count.clone(), self.total, finite.amin, finite.amax)

    def select_elements(self, limit: int) -> "Sample":
        """Return at most `limit` evenly spaced elements. `step_count` must be a scalar."""
        stride = -(-len(self.weights) // limit)
        state = {name: tensor[::stride] for name, tensor in self.state.items()}
        return self._replace(gradient=self.gradient[::stride], weights=self.weights[::stride], state=state)


def apply_rule(rule: Rule, sample: Sample) -> Tensor:
    """Return the direction and the next state, as [1 + states, elements]."""
    state = {name: tensor.clone() for name, tensor in sample.state.items()}
    gradient, weights = sample.gradient.clone(), sample.weights.clone()
    direction, next_state = rule.update(gradient, weights, state, sample.create_step())
    outputs = [direction, *(next_state[name] for name in sample.state)]
    return torch.stack([output.to(weights.dtype).expand_as(weights) for output in outputs])


def generate_samples(rule: Rule, total: int | None, dtype: torch.dtype) -> Iterator[tuple[Sample, Tensor]]:
    """Yield deterministic samples, each with the result of `apply_rule`.

    They cover early and late steps, zeros, and gradients from 1e-20 to 1e12. The state starts at `rule.init`
    and is updated by the rule. In the last sample it is random, to cover every entry of a long history.
    """
    generator = torch.Generator().manual_seed(0)
    last_count = total or DEFAULT_TOTAL

    def draw_uniform(low: float = 0.0, high: float = 1.0) -> Tensor:
        return torch.empty(_ELEMENT_COUNT, dtype=dtype, device="cpu").uniform_(low, high, generator=generator)

    def draw_values(scale: Tensor) -> Tensor:
        return torch.where(draw_uniform() < 0.05, 0.0, draw_uniform(-1, 1) * scale)

    gradient_scale = 10 ** torch.where(draw_uniform() < 0.6, draw_uniform(-5, 1), draw_uniform(-20, 12))
    weight_scale = 10 ** torch.where(draw_uniform() < 0.8, draw_uniform(-1, 0.5), draw_uniform(-8, 2))
    weights = draw_values(weight_scale)
    state = rule.init(weights.clone())
    # Some counts exceed `total`, since an optimizer may take more than `total_steps` steps.
    count_vectors = [
        torch.arange(_ELEMENT_COUNT, dtype=dtype, device="cpu") % (2 * last_count) + 1,
        draw_uniform(0, math.log(2 * last_count)).exp().round(),
        draw_uniform(1, last_count).round(),
    ]
    counts = [*map(weights.new_tensor, (1, 2, last_count)), *count_vectors]
    for count in counts:
        if count is counts[-1]:
            state = {name: draw_uniform(0.1, 1).to(tensor.dtype) for name, tensor in state.items()}
        sample = Sample(draw_values(gradient_scale), weights, state, count, total)
        outputs = None
        if count.dim():
            with suppress(RuntimeError, TypeError, ValueError):  # the rule needs a scalar count
                outputs = apply_rule(rule, sample)
        if outputs is None:
            sample = sample._replace(step_count=count.median())
            outputs = apply_rule(rule, sample)
        yield sample, outputs
        state = {name: row.to(state[name].dtype) for name, row in zip(state, outputs[1:], strict=True)}
        weights = weights + draw_values(weight_scale) / 10


def list_parts(rule: Rule) -> tuple[Rule, ...]:
    """Return the transforms of `rule`, and also `rule` if it is a subclass of `Chain`."""
    is_chain_subclass = isinstance(rule, Chain) and type(rule) is not Chain
    return (*get_transforms(rule), rule) if is_chain_subclass else get_transforms(rule)


def create_weights(shape: Shape) -> Tensor:
    if shape == _TEST_SHAPE:
        return torch.tensor([[0.3, -0.7, 0.05], [-0.2, 0.9, 0.6]], dtype=torch.float64, device="cpu")
    return torch.randn(shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64, device="cpu")


class _Inputs(NamedTuple):
    gradient: Tensor
    weights: Tensor
    step: Step


def create_inputs(shape: Shape) -> list[_Inputs]:
    """Return the arguments of `update` at each of `_TEST_STEPS`."""
    generator = torch.Generator().manual_seed(0)
    weights, inputs = create_weights(shape), []
    for count, scale in _TEST_STEPS:
        gradient, drift = torch.randn(2, *shape, generator=generator, dtype=weights.dtype, device="cpu")
        step = Step(weights.new_tensor(count), DEFAULT_TOTAL, weights.min().clone, weights.max().clone)
        inputs.append(_Inputs(scale * gradient, weights, step))
        weights = weights + drift / 10
    return inputs


class _IrregularShapeError(Exception):
    """A rule's direction or state has another shape than the weights."""


@torch.no_grad()
def _compute_directions(
    rule: Rule,
    inputs: list[_Inputs],
    select: Callable[[Tensor], Tensor] = Tensor.detach,
    observer: _CallObserver | None = None,
) -> Tensor:
    """Return the directions for the weights that `select` returns, as [steps, …]."""
    initial, directions = select(inputs[0].weights).clone(), []
    with observer or nullcontext():
        state = rule.init(initial)
    for gradient, weights, step in inputs:
        arguments = select(gradient), select(weights), dict(state), step
        with observer or nullcontext():
            direction, next_state = rule.update(*arguments)
        if any(
            tensor.shape != initial.shape for tensor in (direction, *state.values(), *next_state.values())
        ):
            raise _IrregularShapeError
        directions.append(direction)
        state = next_state
    return torch.stack(directions)


def are_close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first.double(), second.double(), rtol=1e-6, atol=1e-12, equal_nan=True)
