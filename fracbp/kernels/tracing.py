"""Traces a rule into a program and coefficient formulas, by running it on symbolic tensors.

    trace = trace_rule(rule)                               # or UntraceableError, with the reason
    row = CoefficientTable([trace], total).get_row(count)  # the program's coefficients at that step

The trace of user code is verified against the rule's `update`. Nothing heavier than torch is imported.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fracbp.caching import cache_per_call
from fracbp.errors import warn_once
from fracbp.kernels.coefficients import Formulas, Trace
from fracbp.kernels.ir import (
    Level,
    Operand,
    Operation,
    Program,
    UntraceableError,
    Value,
    as_float,
    as_mask,
    as_value,
    collect_dependencies,
)
from fracbp.kernels.lowering import lower_call
from fracbp.kernels.verification import verify_on_samples
from fracbp.rules.analysis import VALUE_READERS, RuleAnalysis, analyze_rule, get_analysis
from fracbp.rules.base import Rule, Step
from fracbp.rules.fields import (
    cache_per_rule,
    get_float_fields,
    get_rule_name,
    get_rule_structure,
    is_built_in,
    replace_float_fields,
)

_CONVERSIONS = {
    *("detach", "contiguous", "as_tensor", "data", "to", "type", "type_as", "expand_as"),
    *("float", "double", "half", "bfloat16", "int", "long", "bool"),
}
# These give the same results on floats as on integers that a float represents exactly.
_INTEGER_FUNCTIONS = {
    *("add", "radd", "iadd", "sub", "subtract", "rsub", "isub", "mul", "multiply", "rmul", "imul", "neg"),
    *("abs", "sign", "minimum", "maximum", "clamp", "clamp_min", "clamp_max", "where", "clone"),
    *("remainder", "mod", "fmod", "floor_divide", "floordiv", "zeros_like", "ones_like"),
}
_RANDOM_NAME_PARTS = (
    "rand",
    "normal",
    "uniform",
    "bernoulli",
    "poisson",
    "multinomial",
    "exponential",
    "dropout",
)
_IGNORED_KEYWORDS = {"device", "memory_format", "requires_grad", "non_blocking", "inplace", "out", "dtype"}


class Symbol(Tensor):
    """A symbolic tensor. An in-place operation replaces its `value`."""

    value: Value
    example: Tensor  # has the dtype of the real tensor, and is a scalar if that is
    is_number: bool  # whether this is a Python number in eager mode


def create_symbol(value: Value, example: Tensor | None = None, is_number: bool = False) -> Symbol:
    if example is None:
        example = torch.ones((2,) if value.level == Level.WEIGHT else (), dtype=torch.float32, device="cpu")
    symbol = Symbol()
    symbol.value, symbol.example, symbol.is_number = value, example, is_number
    return symbol


class TracingMode(TorchFunctionMode):
    """A mode that records torch calls on symbols, and returns symbols.

    Each call also runs on small example tensors, so torch determines its dtype, aliasing and validity.
    With `hoist`, each float operand of a symbol becomes an input of the coefficient table, and is appended
    to `inputs`. So the program does not depend on the values of those floats.
    """

    def __init__(self, hoist: bool) -> None:
        super().__init__()
        self.hoist = hoist
        self.inputs: list[float] = []
        self.error: Exception | None = None  # the last one that an operation raised

    def add_input(self, number: float) -> Value:
        self.inputs.append(number)
        return Value("input", name=f"input{len(self.inputs) - 1}")

    def get_value(self, argument: object) -> Value:
        if isinstance(argument, Symbol):
            return argument.value
        if isinstance(argument, Tensor) and argument.numel() == 1:
            if not argument.is_cpu:
                raise UntraceableError(f"it reads a tensor of its own on {argument.device}")
            argument = argument.item()
        if not isinstance(argument, Real):
            raise UntraceableError(f"it passes a {type(argument).__name__} where the kernels take one number")
        is_hoisted = self.hoist and not isinstance(argument, int)
        return self.add_input(float(argument)) if is_hoisted else as_value(float(argument))

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        try:
            return self._record_call(function, args, kwargs or {})
        except Exception as error:
            self.error = error
            raise

    def _record_call(self, function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
        name = function.__name__
        if name == "__get__":  # a property, such as `shape`
            name = function.__self__.__name__  # type: ignore[attr-defined]
        if any(word in name for word in _RANDOM_NAME_PARTS) and name != "__rand__":
            raise UntraceableError("it draws random numbers")
        if not _contains_symbol([*args, *options.values()]):
            return function(*args, **options)
        if name in VALUE_READERS:
            raise UntraceableError(
                "it needs a tensor's value in Python, as `if` and `math` do: use torch.where"
            )
        if name in ("dtype", "device"):
            return function(args[0].example)
        is_conversion = name in _CONVERSIONS
        name = name.strip("_").removeprefix("special_")
        if is_conversion:
            source = [*args, *options.values()][0]
            value = self.get_value(source)
        elif function is Tensor.where:  # the method takes its condition second
            value = self._lower_call(name, [*args[1:2], args[0], *args[2:]], options)
        else:
            value = self._lower_call(name, args, options)

        arguments = [*args, *options.values()]
        examples = [_get_example(argument) for argument in arguments]
        if name == "tensor" and getattr(arguments[0], "is_number", False):
            examples[0] = examples[0].item()  # torch warns about a tensor here, and the rule passes a number
        result = function(*examples[: len(args)], **dict(zip(options, examples[len(args) :], strict=True)))
        if result.dtype in (torch.int32, torch.int64) and is_conversion and _is_floating_point(source):
            if result.dim():
                raise UntraceableError(
                    f"it converts weights to {result.dtype}, and the kernels have only floats"
                )
            value = lower_call("trunc", [value], {})
        value = _cast_value(value, result.dtype, is_conversion or name in _INTEGER_FUNCTIONS, name)

        for argument, example in zip(arguments, examples, strict=True):
            if not _is_same_tensor(result, example):
                continue
            if isinstance(argument, Symbol) and not argument.is_number:
                argument.value = value
                return argument
            if not is_conversion:  # `x *= 2` rebinds a Python number, and changes a tensor in place
                raise UntraceableError("it writes into a value that was not made from its tensors")
        is_number = all(arg.is_number for arg in arguments if isinstance(arg, Symbol))
        return create_symbol(value, result, is_number)

    def _lower_call(self, name: str, args: Sequence[Any], options: dict[str, Any]) -> Value:
        keywords = {
            key: arg for key, arg in options.items() if arg is not None and key not in _IGNORED_KEYWORDS
        }
        if name in ("min", "max") and not (len(args) == 2 and isinstance(args[1], Tensor)):
            raise UntraceableError(f"it takes the {name} over a tensor: use step.least or step.greatest")
        if not all(isinstance(arg, Tensor | Real | None) for arg in [*args, *keywords.values()]):
            raise UntraceableError(f"it uses {name} in a way that the kernels do not have")
        arguments: list[Any] = [None if arg is None else self.get_value(arg) for arg in args]
        return lower_call(name, arguments, {key: self.get_value(arg) for key, arg in keywords.items()})


def _get_example(argument: Any) -> Any:
    """Return a symbol's example tensor. A real tensor is copied, so that the call cannot modify it."""
    if isinstance(argument, Symbol):
        return argument.example
    return argument.detach().clone() if isinstance(argument, Tensor) else argument


def _is_floating_point(argument: Any) -> bool:
    example = _get_example(argument)
    return example.is_floating_point() if isinstance(example, Tensor) else not isinstance(example, int)


def _is_same_tensor(result: Tensor, other: object) -> bool:
    return isinstance(other, Tensor) and result.data_ptr() == other.data_ptr() and result.shape == other.shape


def _cast_value(value: Value, dtype: torch.dtype, is_exact_on_integers: bool, name: str) -> Value:
    if dtype == torch.bool:
        return as_mask(value)
    if dtype == torch.float32 or (dtype == torch.float64 and value.level == Level.TABLE):
        return as_float(value)
    if dtype in (torch.int32, torch.int64) and is_exact_on_integers:
        return as_float(value) + 0  # an integer has no negative zero
    raise UntraceableError(f"it computes {name} in {dtype}, and the kernels compute in float32")


def _contains_symbol(argument: object) -> bool:
    if isinstance(argument, list | tuple):
        return any(_contains_symbol(item) for item in argument)
    return isinstance(argument, Symbol)


def trace_rule(rule: Rule, count_in_kernel: bool = False) -> Trace:
    """Return the trace of `rule`, or raise UntraceableError. The result is cached for one API call.

    With `count_in_kernel`, the program computes everything that depends on `step.count`. The count is then
    one of the coefficients, and all the others are the same at every step.
    """
    trace = _get_trace_or_reason(rule, count_in_kernel)
    if isinstance(trace, str):
        raise UntraceableError(trace)
    return trace


def get_untraceable_reason(rule: Rule) -> str | None:
    trace = _get_trace_or_reason(rule, False)
    return trace if isinstance(trace, str) else None


def is_compilable(rule: Rule) -> bool:
    """Return whether `rule` can be traced. If not, log the reason once."""
    trace = _get_trace_or_reason(rule, False)
    if isinstance(trace, str):
        log_fallback(rule, trace)
        return False
    if trace.warning:
        warn_once(trace.warning)
    return True


def describe_fallback(rule: Rule, reason: str) -> str:
    return f"{get_rule_name(rule)} is not compiled, because {reason}. It runs in eager mode, which is slower."


def log_fallback(rule: Rule, reason: str) -> None:
    """Log once per API call that `rule` is not compiled."""
    warn_once(describe_fallback(rule, reason))


def create_trace(analysis: RuleAnalysis, count_in_kernel: bool) -> Trace:
    """Return a new, verified trace, with symbolic float fields if possible, or raise UntraceableError."""
    rule, warning = analysis.rule, ""
    try:
        trace = record_trace(analysis, count_in_kernel, plain_floats=False)
    except UntraceableError:
        pass  # `math.gamma` or an `if` needs plain floats
    else:
        if verified := verify_on_samples(trace, rule, analysis.total):
            return verified
        warning = (
            f"{get_rule_name(rule)} gives different results with tensor-valued hyperparameters, "
            "so it is compiled with plain floats."
        )
    trace = record_trace(analysis, count_in_kernel, plain_floats=True)
    if verified := verify_on_samples(trace, rule, analysis.total):
        return replace(verified, warning=warning)
    raise UntraceableError("its trace and its update method give different results")


@cache_per_rule
def _get_trace_or_reason(rule: Rule, count_in_kernel: bool) -> Trace | str:
    try:
        if not is_built_in(rule):
            with _convert_errors():
                analysis = get_analysis(rule)
            return create_trace(analysis, count_in_kernel)
        if shared := _trace_structure(get_rule_structure(rule), count_in_kernel):
            return replace(shared, inputs=tuple(get_float_fields(rule)))
        return record_trace(analyze_rule(rule), count_in_kernel, plain_floats=True)
    except UntraceableError as reason:
        return str(reason)


@cache_per_call
def _trace_structure(structure: Rule, count_in_kernel: bool) -> Trace | None:
    """Return one trace of a built-in rule for all float field values, or None if it needs plain floats."""
    try:
        with _convert_errors():
            return record_trace(analyze_rule(structure), count_in_kernel, plain_floats=False)
    except UntraceableError:
        return None


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except UntraceableError:
        raise
    except Exception as error:  # the eager backend calls the rule, and raises any error in it
        summary = str(error).partition("\n")[0]
        raise UntraceableError(f"tracing it raised {type(error).__name__}: {summary}") from error


@_convert_errors()
def record_trace(analysis: RuleAnalysis, count_in_kernel: bool, plain_floats: bool) -> Trace:
    """Return a new trace that is not verified, or raise UntraceableError."""

    def create_input(name: str, level: Level) -> Symbol:
        value = Value("input", level=level, name=name)
        if count_in_kernel and level == Level.TABLE:  # `abs` is a no-op that moves it to the kernel
            value = Value("abs", (value,), Level.NETWORK)
        return create_symbol(value, is_number=name == "total")

    for name in analysis.irregular_state_names:
        raise UntraceableError(f"its state {name!r} differs from the weights in shape or type")
    rule, state_names, mode = analysis.rule, analysis.state_names, TracingMode(hoist=plain_floats)
    if not plain_floats:
        inputs = map(mode.add_input, get_float_fields(rule))
        rule = replace_float_fields(rule, [create_symbol(value, is_number=True) for value in inputs])
    gradient, weights = create_input("gradient", Level.WEIGHT), create_input("weight", Level.WEIGHT)
    state = {name: create_input(f"state{index}", Level.WEIGHT) for index, name in enumerate(state_names)}
    count, total = create_input("count", Level.TABLE), create_input("total", Level.TABLE)
    least, greatest = create_input("least", Level.NETWORK), create_input("greatest", Level.NETWORK)
    step = Step(count, total if analysis.total else None, lambda: least, lambda: greatest)  # type: ignore[arg-type]
    arguments = [gradient, weights, count, least, greatest, *state.values()]
    initial_values = [argument.value for argument in arguments]

    with mode:
        direction, next_state = rule.update(gradient, weights, dict(state), step)
    if mode.error:  # the rule caught it, and took a branch that it would not take on real tensors
        raise mode.error
    if [argument.value for argument in arguments] != initial_values:
        raise UntraceableError("it changes its arguments in place")
    results = [direction, *(next_state[name] for name in state_names)]
    program, formulas = _build_program([as_float(mode.get_value(result)) for result in results])
    return Trace(program, state_names, formulas, tuple(mode.inputs), not plain_floats)


def _build_program(results: list[Value]) -> tuple[Program, Formulas]:
    """Partition the operations that `results` depend on by level, and name their variables."""
    builder = _ProgramBuilder()
    for value in collect_dependencies(results):
        builder.add_value(value)
    direction, *next_state = (builder.get_kernel_operand(result) for result in results)
    program = Program(
        states=len(next_state),
        coefficient_count=len(builder.coefficients),
        per_network=tuple(builder.operations[Level.NETWORK]),
        per_weight=tuple(builder.operations[Level.WEIGHT]),
        direction=direction,
        next_state=tuple(next_state),
        reads_least="least" in builder.operands.values(),
        reads_greatest="greatest" in builder.operands.values(),
    )
    return program, Formulas(tuple(builder.operations[Level.TABLE]), tuple(builder.coefficients))


class _ProgramBuilder:
    """Collects the operations of each level, and eliminates common subexpressions."""

    def __init__(self) -> None:
        self.operations: dict[Level, list[Operation]] = {level: [] for level in Level}
        self.operands: dict[Value, Operand] = {}
        self.coefficients: list[Operand] = []  # the table's columns
        self._results: dict[str, str] = {}

    def add_value(self, value: Value) -> None:
        if value.constant is not None:
            self.operands[value] = value.constant
        elif value.function == "input":
            self.operands[value] = value.name
        else:
            get_operand = self.operands.__getitem__ if value.level == Level.TABLE else self.get_kernel_operand
            operands = tuple(get_operand(argument) for argument in value.arguments)
            self.operands[value] = self._add_operation(value.level, value.function, operands)

    def get_kernel_operand(self, value: Value) -> Operand:
        """Return the program's operand for `value`. A value at `Level.TABLE` becomes a table column."""
        operand = self.operands[value]
        is_literal = isinstance(operand, float) and math.isfinite(operand)
        if value.level != Level.TABLE or is_literal:
            return operand
        if operand not in self.coefficients:
            self.coefficients.append(operand)
        number = f"number{self.coefficients.index(operand)}"
        return self._add_operation(Level.NETWORK, "less", (0.0, number)) if value.is_mask else number

    def _add_operation(self, level: Level, function: str, operands: tuple[Operand, ...]) -> str:
        key = f"{function}{operands}"  # a string, so that 0 and −0 differ
        if key not in self._results:
            self._results[key] = f"{level.name.lower()}_{len(self.operations[level])}"
            self.operations[level].append(Operation(self._results[key], function, operands))
        return self._results[key]


type CallLog = list[tuple[Any, ...]]  # each entry is a function and descriptions of its arguments

_PROPERTIES = {Tensor.dtype.__get__: torch.float32, Tensor.device.__get__: torch.device("cpu")}  # type: ignore[attr-defined]


class CallLogger:
    """Logs a rule's torch calls, to detect a change of a captured value such as a global.

    Python state can affect the result only through those calls. The rule runs on placeholders that log each
    call and compute nothing. They are reused, since an optimizer logs at every step.
    """

    def __init__(self) -> None:
        self._placeholders: list[_Placeholder] = []
        self._log: CallLog = []

    def log_calls(self, analysis: RuleAnalysis) -> CallLog | None:
        """Return the calls of the rule's `update`, or None if it raises."""
        self._log, state_names = [], analysis.state_names
        gradient, weights, count, least, greatest = [self.add_entry((None,)) for _ in range(5)]
        state = {name: self.add_entry((None,)) for name in state_names}
        step = Step(count, analysis.total, lambda: least, lambda: greatest)
        try:
            direction, next_state = analysis.rule.update(gradient, weights, state, step)
            self.add_entry((None, *map(_describe_argument, [direction, *map(next_state.get, state_names)])))
        except Exception:
            return None
        return self._log

    def add_entry(self, entry: tuple[Any, ...]) -> Tensor:
        """Append `entry` to the log, and return the placeholder for its result."""
        index = len(self._log)
        self._log.append(entry)
        if index == len(self._placeholders):
            placeholder = _Placeholder()
            placeholder.logger, placeholder.entry_index = self, index
            self._placeholders.append(placeholder)
        return self._placeholders[index]


class _Placeholder(Tensor):
    logger: CallLogger
    entry_index: int

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in _PROPERTIES:
            return _PROPERTIES[function]
        if kwargs:
            args = [*args, *kwargs, *kwargs.values()]
        for argument in args:
            if type(argument) is _Placeholder:
                return argument.logger.add_entry((function, *map(_describe_argument, args)))
        return NotImplemented


def _create_operator(name: str) -> Callable[[_Placeholder, Any], Tensor]:
    return lambda left, right: left.logger.add_entry((name, left.entry_index, _describe_argument(right)))


# Most calls are operators, and torch's dispatch takes several times longer than logging one.
for _name in ("add", "sub", "mul", "truediv", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(_Placeholder, _method, _create_operator(_method))


def _describe_argument(argument: Any) -> int | str:
    """Return a placeholder's index, or else a repr, so that NaN equals NaN and 1 differs from 1.0."""
    if type(argument) is _Placeholder:
        return argument.entry_index
    return repr(argument.tolist() if isinstance(argument, Tensor) else argument)
