"""Compiles a traced rule to a Triton function, and applies it to a tile of weights.

A kernel takes the function as a `tl.constexpr` argument, and calls it as

    direction, state = RULE(gradient, weight, state, coefficients, least, greatest)

`gradient`, `weight`, each item of the tuple `state` and the results are float32 tiles of one shape.
`coefficients` is a tuple of scalars: a row of the rule's table. `least` and `greatest` are scalars, whose
values are arbitrary if the rule does not read them. A tile's padding may be returned as NaN.
"""

import hashlib
import linecache
import uuid
import weakref
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

from fracbp.kernels.ir import Operand, Operation, Program, emit_statements

_HAS_PTX = tl.constexpr(torch.version.hip is None and not triton.knobs.runtime.interpret)

_ARGUMENTS = "gradient, weight, state, coefficients, least, greatest"
_FORMS = {name: f"tl.{name}({{}})" for name in ("abs", "floor", "sqrt", "exp2", "log2", "sin", "cos", "erf")}
_FORMS |= {
    "negative": "{} * -1.0",  # Triton's −x is 0 − x, which loses the sign of zero
    "where": "tl.where({}, {}, {})",
    "minimum": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "signbit": "{}.to(tl.int32, bitcast=True) < 0",
}
# Triton's `/` may be off by 2 ULPs. Exact division costs nothing when it runs once per tile.
_SCALAR_FORMS = _FORMS | {"divide": "tl.div_rn({}, {})"}
_ERROR_PRESERVING = {"add", "subtract", "multiply", "negative", "minimum", "maximum", "where", "eq"}
_ERROR_PRESERVING |= {"logical_and", "logical_or", "logical_not"}


@triton.jit
def approx_log2(x: tl.tensor) -> tl.tensor:
    """Return log₂ x within 2⁻²², in one instruction where `tl.log2` takes thirty. Denormals flush to 0."""
    if _HAS_PTX:
        logarithm = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        logarithm = tl.log2(x)
    return logarithm


@triton.jit
def make_opaque(x: tl.tensor, MOVE: tl.constexpr) -> tl.tensor:
    """Return `x` through an instruction that is opaque to the compiler, and that the assembler removes.

    The compiler would otherwise recompute `x` for each layout in which it is used. It would also merge
    branches with equal tails, at the cost of copying their operands, so each branch has a distinct MOVE.
    """
    if _HAS_PTX:
        x = tl.inline_asm_elementwise(MOVE, "=f,f", [x], tl.float32, False, 1)
    return x


@triton.jit
def load_coefficients(row: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Load a rule's coefficients from `row`, the address of a row of its table."""
    coefficients = ()
    for column in tl.static_range(COUNT):
        coefficients += (tl.load(row + column),)  # type: ignore[assignment]
    return coefficients


@lru_cache(maxsize=64)
def compile_rule_function(program: Program) -> Any:
    """Return the Triton function. Its name is a hash of its code, so that cache entries cannot collide."""
    return _compile_source(_ARGUMENTS, _generate_body(program), {"approx_log2": approx_log2})


@lru_cache(maxsize=64)
def compile_rule_switch(programs: tuple[Program, ...]) -> Any:
    """Return a function whose first argument selects one of `programs`, which have equal state counts."""
    functions = list(map(compile_rule_function, programs))
    lines = []
    for index, function in enumerate(functions):
        branch = [
            f"direction, state = {function.__name__}({_ARGUMENTS})",
            f"direction = make_opaque(direction, 'mov.f32 $0, $1; // program {index}')",
        ]
        if len(functions) == 1:
            lines += branch
        else:
            is_last = index == len(functions) - 1
            lines.append("else:" if is_last else f"{'elif' if index else 'if'} program == {index}:")
            lines += [f"    {line}" for line in branch]
    names = {function.__name__: function for function in functions} | {"make_opaque": make_opaque}
    return _compile_source(f"program, {_ARGUMENTS}", [*lines, "return direction, state"], names)


def _compile_source(arguments: str, lines: list[str], names: dict[str, Any]) -> Any:
    body = "".join(f"    {line}\n" for line in lines)
    name = f"rule_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source = f"def {name}({arguments}):\n{body}"

    # Triton reads a function's source through `inspect`, which looks here before it looks for a file.
    filename = f"<{name}-{uuid.uuid4().hex}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": __name__, "tl": tl, **names}
    exec(compile(source, filename, "exec"), namespace)
    weakref.finalize(namespace[name], linecache.cache.pop, filename, None)
    return triton.jit(namespace[name])


def _generate_body(program: Program) -> list[str]:
    states = [f"state{index}" for index in range(program.states)]
    lines = [f"{name} = state[{index}]" for index, name in enumerate(states)]
    lines += [f"number{i} = tl.cast(coefficients[{i}], tl.float32)" for i in range(program.coefficient_count)]
    lines += emit_statements(map(_cast_constants, program.per_network), _SCALAR_FORMS)
    lines += emit_statements(map(_cast_constants, _approximate_logarithms(program)), _FORMS)

    tiles = {"gradient", "weight", *states, *(operation.result for operation in program.per_weight)}

    def broadcast_to_tile(result: Operand) -> str:
        return str(result) if result in tiles else f"tl.zeros_like(weight) + {_cast_constant(result)}"

    next_state = "".join(f"{broadcast_to_tile(result)}, " for result in program.next_state)
    return [*lines, f"return {broadcast_to_tile(program.direction)}, ({next_state})"]


def _approximate_logarithms(program: Program) -> list[Operation]:
    """Use `approx_log2` where a logarithm only feeds a power, which tolerates its relative error near 0."""
    must_be_exact = {program.direction, *program.next_state}
    operations = []
    for result, function, operands in reversed(program.per_weight):
        may_approximate = result not in must_be_exact
        if function != "exp2" and not (may_approximate and function in _ERROR_PRESERVING):
            must_be_exact.update(operands)
        if may_approximate and function == "log2":
            function = "approx_log2"
        operations.append(Operation(result, function, operands))
    return operations[::-1]


def _cast_constants(operation: Operation) -> Operation:
    return operation._replace(operands=tuple(map(_cast_constant, operation.operands)))


def _cast_constant(operand: Operand) -> Operand:
    """Cast a constant outside float32's normal range, or Triton promotes its expression to float64."""
    limits = torch.finfo(torch.float32)
    if isinstance(operand, str) or operand == 0 or limits.smallest_normal <= abs(operand) <= limits.max:
        return operand
    return f"tl.cast({operand}, tl.float32)"


# Helpers for the kernels that train a trial group. A network's state is [states, weights], each laid out like
# the weights. `state_ref` is the first state's address and the stride to the next. `rule` is the network's
# program index, the learning rate, the coefficients, and the minimum and maximum weight.


@triton.jit
def load_rule(
    program: tl.tensor, row: tl.tensor, least: tl.tensor, greatest: tl.tensor, NUMBERS: tl.constexpr
) -> tl.tuple:
    """Load the `rule` tuple. `row` is the address of the learning rate, which the coefficients follow."""
    return program, tl.load(row), load_coefficients(row + 1, NUMBERS), least, greatest


@triton.jit
def load_state(state_ref: tl.tuple, offsets: tl.tensor, mask: tl.tensor, STATES: tl.constexpr) -> tl.tuple:
    address, stride = state_ref
    state = ()
    for state_index in tl.static_range(STATES):
        state += (tl.load(address + state_index * stride + offsets, mask, other=0.0),)  # type: ignore[assignment]
    return state


@triton.jit
def store_state(
    state_ref: tl.tuple, offsets: tl.tensor, state: tl.tuple, mask: tl.tensor, STATES: tl.constexpr
) -> None:
    address, stride = state_ref
    for state_index in tl.static_range(STATES):
        tl.store(address + state_index * stride + offsets, state[state_index], mask)


@triton.jit
def apply_rule(
    w: tl.tensor, gradient: tl.tensor, state: tl.tuple, rule: tl.tuple, RULES: tl.constexpr
) -> tuple[tl.tensor, tl.tuple]:
    """Return the updated weights and state. Padding may have any value, including NaN."""
    program, lr, coefficients, least, greatest = rule
    direction, state = RULES(program, gradient, w, state, coefficients, least, greatest)
    return w - lr * direction, state


@triton.jit
def empty_range() -> tuple[tl.tensor, tl.tensor]:
    return tl.full((), float("inf"), tl.float32), tl.full((), float("-inf"), tl.float32)


@triton.jit
def grow_range(bounds: tl.tuple, w: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Extend the range `bounds` to cover `w` where `mask` is set. NaN is skipped: it stays NaN anyway."""
    least, greatest = bounds
    least = tl.min(tl.where(mask, tl.minimum(w, least), least))
    greatest = tl.max(tl.where(mask, tl.maximum(w, greatest), greatest))
    return least, greatest
