"""The optimizers' Triton kernels, each of which processes all tensors of a `TensorGroup` in one launch.

`table` is int64, with one column per tensor and these rows: the cumulative block count, the size, and the
addresses of the weight, the gradient, each state and, if the rule reads it, the step count.
"""

import triton
import triton.language as tl


@triton.jit
def _locate_block(
    table: tl.tensor, count: tl.tensor, block: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return the column of `block`'s tensor, its first element's index, and the remaining element count."""
    low = 0
    high = count - 1
    while low < high:
        middle = (low + high) // 2
        is_later = tl.load(table + middle) <= block
        low = tl.where(is_later, middle + 1, low)
        high = tl.where(is_later, high, middle)
    start = (block - tl.load(table + low - 1, mask=low > 0, other=0)) * BLOCK
    return table + low, start, tl.load(table + count + low) - start


@triton.jit
def _get_address(
    column: tl.tensor, count: tl.tensor, row: tl.tensor, start: tl.tensor,
    DTYPE: tl.constexpr, FULL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    address = tl.load(column + (2 + row) * count).to(tl.pointer_type(DTYPE)) + start
    if FULL:
        address = tl.multiple_of(address, 16)
    return address


@triton.jit
def _load_block(
    column: tl.tensor, count: tl.tensor, row: tl.tensor, start: tl.tensor, length: tl.tensor,
    DTYPE: tl.constexpr, FULL: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load a block as float32. FULL blocks are complete and aligned, which allows 16-byte loads."""
    lanes = tl.arange(0, BLOCK)
    address = _get_address(column, count, row, start, DTYPE, FULL) + lanes
    values = tl.load(address) if FULL else tl.load(address, mask=lanes < length, other=float("nan"))
    return values.to(tl.float32)


@triton.jit
def _store_block(
    column: tl.tensor, count: tl.tensor, row: tl.tensor, start: tl.tensor, length: tl.tensor,
    values: tl.tensor, DTYPE: tl.constexpr, FULL: tl.constexpr,
) -> None:  # fmt: skip
    lanes = tl.arange(0, values.shape[0])
    address = _get_address(column, count, row, start, DTYPE, FULL) + lanes
    if FULL:
        tl.store(address, values.to(DTYPE))
    else:
        tl.store(address, values.to(DTYPE), mask=lanes < length)


@triton.jit
def _is_full_block(
    column: tl.tensor, count: tl.tensor, length: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    is_full = length >= BLOCK
    for row in tl.static_range(ROWS):
        is_full &= tl.load(column + (2 + row) * count) % 16 == 0
    return is_full


@triton.jit
def _extend_range(lower: tl.tensor, upper: tl.tensor, weight: tl.tensor) -> None:
    finite = tl.abs(weight) < float("inf")
    tl.atomic_min(lower, tl.min(tl.where(finite, weight, float("inf"))), sem="relaxed")
    tl.atomic_max(upper, tl.max(tl.where(finite, weight, -float("inf"))), sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def find_range(
    table: tl.tensor, count: tl.tensor, lower: tl.tensor, upper: tl.tensor,
    WEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # Iterate backwards, so that the step finds its first blocks still cached.
    column, start, length = _locate_block(table, count, tl.num_programs(0) - 1 - tl.program_id(0), BLOCK)
    if _is_full_block(column, count, length, 1, BLOCK):
        _extend_range(lower, upper, _load_block(column, count, 0, start, length, WEIGHT, True, BLOCK))
    else:
        _extend_range(lower, upper, _load_block(column, count, 0, start, length, WEIGHT, False, BLOCK))


@triton.jit
def _step_block(
    column: tl.tensor, count: tl.tensor, start: tl.tensor, length: tl.tensor, least: tl.tensor,
    greatest: tl.tensor, lr: tl.tensor, coefficients: tl.tuple,
    RULE: tl.constexpr, STATES: tl.constexpr, PAST_WEIGHTS: tl.constexpr, WEIGHT: tl.constexpr,
    GRAD: tl.constexpr, FULL: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    weight = _load_block(column, count, 0, start, length, WEIGHT, FULL, BLOCK)
    gradient = _load_block(column, count, 1, start, length, GRAD, FULL, BLOCK)
    state = ()
    for state_index in tl.static_range(STATES):
        values = _load_block(column, count, 2 + state_index, start, length, tl.float32, FULL, BLOCK)
        state += (values,)  # type: ignore[assignment]
    direction, next_state = RULE(gradient, weight, state, coefficients, least, greatest)
    for state_index in tl.static_range(STATES):
        values = next_state[state_index]
        if (PAST_WEIGHTS >> state_index) & 1:
            values = tl.where(lr != 0, values, state[state_index])
        _store_block(column, count, 2 + state_index, start, length, values, tl.float32, FULL)
    _store_block(column, count, 0, start, length, weight - lr * direction, WEIGHT, FULL)


@triton.jit
def _replace_item(coefficients: tl.tuple, value: tl.tensor, COLUMN: tl.constexpr) -> tl.tuple:
    changed = ()
    for index in tl.static_range(len(coefficients)):
        changed += (value if index == COLUMN else coefficients[index],)  # type: ignore[assignment]
    return changed


@triton.jit(do_not_specialize=["count"])
def step(
    table: tl.tensor, count: tl.tensor, lower: tl.tensor, upper: tl.tensor, lr_arg: tl.tensor,
    coefficients: tl.tuple, RULE: tl.constexpr, STATES: tl.constexpr, COUNT_COLUMN: tl.constexpr,
    PAST_WEIGHTS: tl.constexpr, HAS_RANGE: tl.constexpr, LR_ON_DEVICE: tl.constexpr, WEIGHT: tl.constexpr,
    GRAD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Update one block. If the learning rate is 0, each state whose bit is set in PAST_WEIGHTS is kept."""
    lr = tl.load(lr_arg).to(tl.float32) if LR_ON_DEVICE else lr_arg
    least = tl.load(lower) if HAS_RANGE else 0.0
    greatest = tl.load(upper) if HAS_RANGE else 0.0
    column, start, length = _locate_block(table, count, tl.program_id(0), BLOCK)
    if COUNT_COLUMN >= 0:
        steps = tl.load(_get_address(column, count, 2 + STATES, 0, tl.float32, False))
        coefficients = _replace_item(coefficients, steps, COUNT_COLUMN)
    if _is_full_block(column, count, length, 2 + STATES, BLOCK):
        _step_block(
            column, count, start, length, least, greatest, lr, coefficients,
            RULE, STATES, PAST_WEIGHTS, WEIGHT, GRAD, True, BLOCK,
        )  # fmt: skip
    else:
        _step_block(
            column, count, start, length, least, greatest, lr, coefficients,
            RULE, STATES, PAST_WEIGHTS, WEIGHT, GRAD, False, BLOCK,
        )  # fmt: skip
