"""Generates the Numba source of a traced rule.

A logarithm followed by an exponential is a dependency chain of about twenty instructions, too long for
out-of-order execution to overlap with the next. So the weights are processed in strips, and each logarithm
and exponential has its own loop over the strip, which stores its results in scratch memory. A power with one
exponent for the whole network uses the tables in `functions` instead.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from fracbp.kernels.cpu.host import CACHE_LINE, HAS_AVX2, LANES
from fracbp.kernels.ir import Operand, Operation, Program, emit_statements

MIN_TABLE_EXPONENT = -27  # the smallest binary exponent of a base in the power tables
_RANGE_DISTANCES = {("weight", "least"), ("greatest", "weight")}


def rewrite_powers(program: Program) -> tuple[list[Operation], list[Operation]]:
    """Rewrite powers as table lookups. Return the table-building and the per-weight operations."""
    rewriter = _PowerRewriter(program)
    rewriter.producers = {name: rewriter.rewrite_power(op) for name, op in rewriter.producers.items()}
    per_weight = [new for op in rewriter.producers.values() for new in rewriter.rewrite_power_sum(op)]
    return list(rewriter.tables.values()), per_weight


class _PowerRewriter:
    def __init__(self, program: Program) -> None:
        self.producers: dict[Operand, Operation] = {item.result: item for item in program.per_weight}
        self.tables: dict[tuple[Operand, ...], Operation] = {}
        states = (f"state{index}" for index in range(program.states))
        self._per_weight = {"weight", "gradient", *states, *self.producers}

    def rewrite_power(self, operation: Operation) -> Operation:
        """Rewrite exp2(p · log2(x)), with one p for all weights. The logarithm may have a lower bound."""
        factors = self._match_operands(operation.operands[0], "multiply")
        shared = [factor for factor in factors if factor not in self._per_weight]
        if operation.function != "exp2" or not shared:
            return operation
        (logarithm,) = set(factors) - set(shared)
        limit: Operand = "-inf"
        match self._match_operands(logarithm, "maximum"):
            case (unclamped, float(lower_bound)) if lower_bound <= MIN_TABLE_EXPONENT:
                logarithm, limit = unclamped, lower_bound
        base = self._match_operands(logarithm, "log2")
        if not base:
            return operation
        tables = self._add_table("build_tables", shared[0], limit)
        return Operation(operation.result, "power", (*base, tables, 0.0))

    def rewrite_power_sum(self, operation: Operation) -> list[Operation]:
        """Rewrite (weight − least)^p + (greatest − weight)^p. The larger term needs no table lookup."""
        powers = [self._match_operands(term, "power") for term in operation.operands]
        if operation.function != "add" or not all(powers):
            return [operation]
        (x, tables, _), (y, other_tables, _) = powers
        distances = {self._match_operands(base, "subtract") for base in (x, y)}
        if tables != other_tables or distances != _RANGE_DISTANCES:
            return [operation]
        smaller, max_power = f"{operation.result}_smaller", f"{operation.result}_max_power"
        return [
            Operation(smaller, "fast_min", (x, y)),
            Operation(max_power, "max_power", (x, y, self._add_table("fit_max_power", tables), tables)),
            Operation(operation.result, "power", (smaller, tables, max_power)),
        ]

    def _add_table(self, function: str, *operands: Operand) -> str:
        new = Operation(f"tables{len(self.tables)}", function, operands)
        return self.tables.setdefault((function, *operands), new).result

    def _match_operands(self, value: Operand, function: str) -> tuple[Operand, ...]:
        """Return the operands of `value` if `function` produced it, or else an empty tuple."""
        operation = self.producers.get(value)
        return operation.operands if operation and operation.function == function else ()


SIGNATURE = "NnnFfffF"

_WIDTH = 4 * LANES
_STRIP = 512
_STAGED_FUNCTIONS = ("log2", "exp2")

# `buffers` holds the addresses of the weights, the gradients and each state. `weight_range` is null, or a
# range that is extended to cover the updated weights.
_MODULE_TEMPLATE = """
from math import inf

from fracbp.kernels.cpu.vectors import *
from fracbp.kernels.cpu.memory import *
from fracbp.kernels.cpu.functions import *

WIDTH, STRIP = {width}, {strip}

def entry(buffers, start, stop, coefficients, lr, min_weight, max_weight, weight_range):
    least, greatest = splat(min_weight, WIDTH), splat(max_weight, WIDTH)
    {prologue}
    for first in range(start, stop, STRIP):
        length = min(STRIP, stop - first)
        {loops}
        if get_address(weight_range):
            extend_range(weight_range, offset(weights, first), length)
"""

_FORMS = {
    "load": "{0} = load_up_to({0}s, first + index, stop, WIDTH)",
    "store": "store_up_to({0}s, first + index, stop, next_{0})",
    "abs": "absolute({})",
    "minimum": "minimum(splat({}, WIDTH), splat({}, WIDTH))",
    "maximum": "maximum(splat({}, WIDTH), splat({}, WIDTH))",
    "build_tables": "build_tables(splat({}, WIDTH), {})",
    "fit_max_power": "fit_max_power(greatest - least, {})",
}
_FAST_FORMS = _FORMS | {
    "load": "{0} = load({0}s, first + index, WIDTH)",
    "store": "store({0}s, first + index, next_{0})",
    "power": "fast_power({}, {}, {})",
    "max_power": "fast_max_power({}, {}, {}, {})",
}


def generate_source(program: Program) -> str:
    tables, operations = rewrite_powers(program) if HAS_AVX2 else ([], list(program.per_weight))
    writer = _LoopWriter(program, operations)

    prologue = [f"{name}s = as_floats(buffers[{index}])" for index, name in enumerate(writer.buffers)]
    prologue += [f"{name}s = allocate_stack(STRIP)" for name in writer.staged]
    prologue += [
        f"number{index} = splat(coefficients[{index}], WIDTH)" for index in range(program.coefficient_count)
    ]
    prologue += emit_statements([*program.per_network, *tables], _FORMS)

    bodies = [writer.emit_stage(stage) for stage in range(len(writer.staged))]
    bodies.append(writer.emit_fast_step(tables) + writer.emit_update(_FORMS) + writer.emit_stores(_FORMS))
    loops = []
    for stage, body in enumerate(bodies):
        prefetches = [  # the next strip
            f"prefetch({buffer}s, first + STRIP + index + {offset})"
            for buffer in writer.buffers[stage :: len(bodies)]
            for offset in range(0, _WIDTH, CACHE_LINE)
        ]
        loops += _indent_block("for index in range(0, length, WIDTH):", prefetches + body)

    return _MODULE_TEMPLATE.format(
        width=_WIDTH, strip=_STRIP, prologue="\n    ".join(prologue), loops="\n        ".join(loops)
    )


class _LoopWriter:
    """Emits the source lines that update one vector of WIDTH weights."""

    def __init__(self, program: Program, operations: Sequence[Operation]) -> None:
        self.program = program
        self.states = [f"state{index}" for index in range(program.states)]
        self.buffers = ["weight", "gradient", *self.states]
        self.outputs = ["weight", program.direction, *program.next_state]
        self.operations = _select_dependencies(self.outputs, operations)
        self.staged = [item.result for item in self.operations if item.function in _STAGED_FUNCTIONS]

    def emit_stage(self, stage: int) -> list[str]:
        name = self.staged[stage]
        return [*self._emit_values([name], self.staged[:stage], _FORMS), f"store({name}s, index, {name})"]

    def emit_update(self, forms: Mapping[str, str]) -> list[str]:
        lines = self._emit_values(self.outputs, self.staged, forms)
        lines.append(f"next_weight = weight - lr * splat({self.program.direction}, WIDTH)")
        pairs = zip(self.states, self.program.next_state, strict=True)
        return lines + [f"next_{name} = splat({result}, WIDTH)" for name, result in pairs]

    def emit_stores(self, forms: Mapping[str, str]) -> list[str]:
        return [forms["store"].format(name) for name in ("weight", *self.states)]

    def emit_fast_step(self, tables: Sequence[Operation]) -> list[str]:
        """Emit a branch-free step, with fewer spills, for a full vector whose bases are in the tables."""
        bases = [item.operands[0] for item in self.operations if item.function == "power"]
        if not bases or self.staged:
            return []
        are_valid = " & ".join(f"{item.result}.is_valid" for item in tables)
        are_in_tables = " & ".join(f"is_in_tables({base})" for base in bases)
        step = [*self.emit_update(_FAST_FORMS), *self.emit_stores(_FAST_FORMS), "continue"]
        checked = self._emit_values(bases, (), _FAST_FORMS)
        checked += _indent_block(f"if reduce_all({are_in_tables}):", step)
        return _indent_block(f"if reduce_all({are_valid}) and index + WIDTH <= length:", checked)

    def _emit_values(
        self, results: Sequence[Operand], staged: Collection[str], forms: Mapping[str, str]
    ) -> list[str]:
        """Emit the lines that compute `results` from the buffers and the `staged` values."""
        loads = {name: forms["load"].format(name) for name in self.buffers}
        loads |= {name: f"{name} = load({name}s, index, WIDTH)" for name in staged}

        def emit_pending_loads(names: Iterable[Operand]) -> list[str]:
            """Load each value at its first use, to reduce register pressure."""
            return [loads.pop(str(name)) for name in names if name in loads]

        lines = []
        for operation in _select_dependencies(results, self.operations, staged):
            lines += emit_pending_loads(operation.operands) + emit_statements([operation], forms)
        return lines + emit_pending_loads(results)


def _indent_block(header: str, lines: Iterable[str]) -> list[str]:
    return [header, *(f"    {line}" for line in lines)]


def _select_dependencies(
    results: Iterable[Operand], operations: Sequence[Operation], known: Collection[str] = ()
) -> list[Operation]:
    needed, selected = set(results), []
    for operation in reversed(operations):
        if operation.result in needed and operation.result not in known:
            needed.update(operation.operands)
            selected.append(operation)
    return selected[::-1]
