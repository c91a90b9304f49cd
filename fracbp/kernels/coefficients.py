"""A traced rule, and the table of its coefficients: the values that do not depend on any weight.

Torch computes the coefficients in float64, for many rules and steps at once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from fracbp.errors import require
from fracbp.kernels.ir import PRIMITIVES, Operand, Operation, Program

# Torch computes the last elements of a tensor, or of a thread's part, with scalar code that rounds
# differently. Whole blocks, in chunks too small to be split among threads, have no such elements.
_BLOCK_SIZE = 64
_CHUNK_SIZE = 2048
_PAGE_SIZE = 64  # the coefficients of this many steps cost no more than those of one
_MAX_PAGE_COUNT = 64  # an optimizer's parameters may have different step counts
# IEEE 754 defines the results of these, so vector and scalar code agree.
_EXACT_FUNCTIONS = {
    *("add", "subtract", "multiply", "divide", "negative", "abs", "floor", "minimum", "maximum", "where"),
    *("less", "less_equal", "eq", "signbit", "logical_and", "logical_or", "logical_not"),
}


@dataclass(frozen=True)
class Formulas:
    """Operations that compute `coefficients` from `count`, `total` and a rule's `input0`, `input1`, …"""

    operations: tuple[Operation, ...]
    coefficients: tuple[Operand, ...]

    @cached_property
    def step_variables(self) -> frozenset[Operand]:
        """The variables that depend on `count` or `total`."""
        variables: set[Operand] = {"count", "total"}
        for result, _, operands in self.operations:
            if not variables.isdisjoint(operands):
                variables.add(result)
        return frozenset(variables)

    @cached_property
    def reads_count(self) -> bool:
        return not self.step_variables.isdisjoint(self.coefficients)

    @cached_property
    def reads_total(self) -> bool:
        return "total" in self.coefficients or any("total" in item.operands for item in self.operations)

    def compute_constants(self, inputs: Sequence[float]) -> dict[int, float]:
        """Return, by column index, the coefficients for `inputs` that are the same at every step."""
        first_step = torch.ones(1, dtype=torch.float64, device="cpu")
        row = evaluate_table(self, [inputs], first_step, total=1).flatten().tolist()
        columns = enumerate(self.coefficients)
        return {column: row[column] for column, name in columns if name not in self.step_variables}


def evaluate_table(
    formulas: Formulas, inputs: Sequence[Sequence[float]], counts: Tensor, total: int | None
) -> Tensor:
    """Return float32 [rules, counts, coefficients]. `inputs` has a row for each rule."""
    require(
        total or not formulas.reads_total, "the rule reads step.progress: pass total_steps to the optimizer"
    )
    input_matrix = torch.tensor(inputs, dtype=torch.float64, device="cpu")
    variables = {f"input{index}": column[:, None] for index, column in enumerate(input_matrix.T)}
    variables |= {"count": counts[None, :], "total": counts.new_full((1, 1), total or math.nan)}

    def get_tensor(operand: Operand) -> Tensor:
        return variables[operand] if isinstance(operand, str) else counts.new_full((1, 1), operand)

    for result, function, operands in formulas.operations:
        variables[result] = _evaluate_elementwise(function, [get_tensor(operand) for operand in operands])
    shape = len(inputs), len(counts), len(formulas.coefficients)
    table = torch.empty(shape, dtype=torch.float32, device="cpu")
    for column, operand in enumerate(formulas.coefficients):
        table[:, :, column] = get_tensor(operand)
    return table


@lru_cache(maxsize=1024)
def _evaluate_scalar(function: str, values: tuple[float, ...], values_repr: str) -> float:
    """Apply a torch function. `values_repr` is in the cache key, since 0 == −0 and 1 == True."""
    dtypes = [torch.bool if isinstance(value, bool) else torch.float64 for value in values]
    pairs = zip(values, dtypes, strict=True)
    tensors = [torch.tensor(value, dtype=dtype, device="cpu") for value, dtype in pairs]
    return getattr(torch, function)(*tensors).item()


def _evaluate_elementwise(name: str, arguments: list[Tensor]) -> Tensor:
    function = getattr(torch, name)
    if name in _EXACT_FUNCTIONS:
        return function(*arguments)
    arguments = list(torch.broadcast_tensors(*arguments))
    shape, size = arguments[0].shape, arguments[0].numel()
    padded = [torch.nn.functional.pad(x.flatten(), (0, -size % _BLOCK_SIZE), value=1) for x in arguments]
    chunks = zip(*(tensor.split(_CHUNK_SIZE) for tensor in padded), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks])[:size].view(shape)


def ignores_zero_gradient(program: Program, constants: dict[int, float]) -> bool:
    """Return whether constant propagation shows that a zero gradient changes no weight and no state.

    It assumes that unknown factors are finite, and that unknown divisors are not 0.
    """
    variables: dict[Operand, Operand] = {f"number{column}": value for column, value in constants.items()}
    variables["gradient"] = 0.0
    for result, function, operands in (*program.per_network, *program.per_weight):
        simplified = _simplify_operation(function, [variables.get(operand, operand) for operand in operands])
        if simplified is not None:
            variables[result] = simplified
    outputs = program.direction, *program.next_state
    direction, *next_state = (variables.get(name, name) for name in outputs)
    return direction == 0 and next_state == [f"state{index}" for index in range(program.states)]


def _simplify_operation(function: str, operands: list[Operand]) -> Operand | None:
    """Return the result if it is a constant or equals an earlier variable, else None."""
    if all(isinstance(operand, float) for operand in operands):
        type_codes, _ = PRIMITIVES[function].split()
        dtypes = [torch.bool if code == "m" else torch.float32 for code in type_codes]
        pairs = zip(operands, dtypes, strict=True)
        tensors = [torch.tensor(operand, dtype=dtype, device="cpu") for operand, dtype in pairs]
        return float(getattr(torch, function)(*tensors))
    match function, *operands:
        case ("multiply" | "logical_and", 0, _) | ("multiply" | "logical_and", _, 0) | ("divide", 0, _):
            return 0.0
        case ("multiply", 1, other) | ("multiply", other, 1):
            return other
        case ("add", 0, other) | ("add" | "subtract", other, 0):
            return other
        case ("where", float(condition), if_true, if_false):
            return if_true if condition else if_false
        case ("where", _, if_true, if_false) if if_true == if_false:
            return if_true
    return None


@dataclass(frozen=True, eq=False)
class Trace:
    """A traced rule: the program for the kernels, and the formulas of its coefficients."""

    program: Program
    state_names: tuple[str, ...]  # the keys of `state0`, `state1`, …
    formulas: Formulas
    inputs: tuple[float, ...]  # of the formulas: the rule's float fields, or floats computed from them
    has_symbolic_fields: bool  # whether the inputs are the fields, so that other values need no new trace
    allows_skipping: bool = True  # False if verification found an effect of a zero gradient
    warning: str = ""  # the log message about a fallback that produced this trace

    @property
    def varies_by_step(self) -> bool:
        """Whether a coefficient depends on the step. If not, one table row is valid for every step."""
        return self.formulas.reads_count

    @cached_property
    def ignores_zero_gradient(self) -> bool:
        """Whether a zero gradient leaves a weight and its state unchanged, so that a kernel may skip it."""
        constants = self.formulas.compute_constants(self.inputs)
        return self.allows_skipping and ignores_zero_gradient(self.program, constants)


class CoefficientTable:
    """Computes and caches the coefficients of `traces`, for every kernel.

    A count is a value of `step.count`, and `step.progress` is 1 at the count `total`. Each entry is
    bit-identical whatever other traces and counts are computed with it.
    """

    def __init__(self, traces: Sequence[Trace], total: int | None, page_size: int = _PAGE_SIZE) -> None:
        self.traces, self.total, self._page_size = traces, total, page_size
        self._indices: dict[Formulas, list[int]] = {}
        for index, trace in enumerate(traces):
            self._indices.setdefault(trace.formulas, []).append(index)
        self._latest: dict[int, Tensor] = {}  # by trace. Native code reads them by address.
        self._pages: dict[int, Tensor] = {}

    def tabulate(self, counts: Sequence[int] | Tensor) -> list[Tensor]:
        """Return float32 [counts, coefficients] for each trace, or one row if that serves every step."""
        for formulas, indices in self._indices.items():
            if formulas.reads_count or indices[0] not in self._latest:
                steps = torch.as_tensor(counts if formulas.reads_count else [1], device="cpu").double()
                inputs = [self.traces[index].inputs for index in indices]
                tables = evaluate_table(formulas, inputs, steps, self.total).unbind()
                self._latest.update(zip(indices, tables, strict=True))
        return [self._latest[index] for index in range(len(self.traces))]

    def get_row(self, count: int) -> Tensor:
        """Return the coefficients of the only trace. They are computed for `page_size` steps at once."""
        row = count % self._page_size
        if (start := count - row) not in self._pages:
            if len(self._pages) == _MAX_PAGE_COUNT:
                self._pages.clear()
            [page] = self.tabulate(torch.arange(start, start + self._page_size, device="cpu"))
            self._pages[start] = page.expand(self._page_size, -1)
        return self._pages[start][row]

    @cached_property
    def first_row(self) -> tuple[float, ...]:
        """The coefficients of the only trace at count 1. Only operations with new operands are computed."""
        [trace] = self.traces
        variables: dict[Operand, float] = {f"input{index}": value for index, value in enumerate(trace.inputs)}
        variables |= {"count": 1.0, "total": float(self.total or math.nan)}
        for result, function, operands in trace.formulas.operations:
            values = tuple(variables[item] if isinstance(item, str) else item for item in operands)
            variables[result] = _evaluate_scalar(function, values, repr(values))
        return tuple(float(variables[x] if isinstance(x, str) else x) for x in trace.formulas.coefficients)
