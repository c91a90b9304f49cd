"""Compares a trace or a kernel with the rule's own `update`, one step at a time from the same arguments.

No fixed tolerance separates a wrong translation from rounding: a sign or a threshold turns the last bit into
a different result, and cancellation magnifies it. So where the results differ, the program is evaluated many
times with random rounding errors, and the rule's result must lie in the range that those errors span.
"""

import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from threading import Lock

import torch
from torch import Tensor

from fracbp.kernels.coefficients import CoefficientTable, Trace
from fracbp.kernels.ir import Operand, Operation
from fracbp.kernels.updaters.eager import EagerUpdater
from fracbp.kernels.updaters.tensor_groups import TensorGroup, Updater
from fracbp.rules.analysis import RuleAnalysis, Sample, apply_rule, generate_samples
from fracbp.rules.base import Rule
from fracbp.rules.fields import cache_per_rule

MAX_ELEMENT_COUNT = 4096  # of a sample of real weights
_RELATIVE_TOLERANCE = 1e-5
_ABSOLUTE_TOLERANCE = 1e-36  # near float32's subnormal numbers
_ROUNDING_ERROR = 4 * torch.finfo(torch.float32).eps
_REPLICA_COUNT = 48
_MAX_REPLICATED_ELEMENT_COUNT = 192
_KERNEL_TOLERANCE = 1e-6  # of an output's largest magnitude: the kernel approximates its primitives
_KERNEL_LR = 2.0**40  # so large that the change of a weight keeps all digits of the direction
_TEST_STEP_COUNT = 3
_TEST_LR = 0.1  # the user's lr may be too small to reveal a wrong step
_log = logging.getLogger(__name__)

type Rounding = Callable[[Tensor], Tensor]


class KernelVerifier:
    """Verifies a kernel at its first use for each shape, because correct source can be miscompiled.

    One instance serves one kernel, and is thread-safe. It caches the latest `capacity` results.
    """

    def __init__(self, name: str, capacity: int = 256) -> None:
        self.name, self.capacity = name, capacity
        self._results: dict[tuple[Hashable, torch.device], bool] = {}
        self._lock = Lock()

    def verify(self, key: Hashable, device: torch.device, check: Callable[[], bool]) -> bool:
        """Return whether the kernel is correct for `key` on `device`. A failure logs one warning.

        `check`, called once per key and device, compares the kernel with the PyTorch backend on copies.
        """
        is_correct = self._results.get((key, device))
        if is_correct is not None:
            return is_correct
        with self._lock:
            if (key, device) not in self._results:
                if len(self._results) >= self.capacity:
                    oldest = next(iter(self._results))
                    del self._results[oldest]
                self._results[key, device] = self._run_check(device, check)
            return self._results[key, device]

    def is_verified(self, key: Hashable, device: torch.device) -> bool:
        """Return whether the kernel has already passed, for a caller that cannot run a check now."""
        return self._results.get((key, device), False)

    def _run_check(self, device: torch.device, check: Callable[[], bool]) -> bool:
        try:
            if check():
                return True
            cause = "did not match the reference"
        except (torch.OutOfMemoryError, MemoryError):
            raise  # running out of memory does not imply a faulty kernel
        except Exception as error:
            lines = str(error).strip().splitlines() or [""]
            cause = f"could not run ({type(error).__name__}: {lines[-1].strip()[:200]})"
        _log.warning("%s %s on %s, so the slower PyTorch backend is used", self.name, cause, device)
        return False


def matches_eager_updater(
    create_updater: Callable[[TensorGroup], Updater],
    analysis: RuleAnalysis,
    template: TensorGroup,
    sizes: Sequence[int],
    lr: Tensor | float,
) -> bool:
    """Compare steps on random tensors of `sizes`, with the devices and dtypes of `template` and `lr`."""
    lr = torch.full_like(lr, _TEST_LR) if isinstance(lr, Tensor) else _TEST_LR
    actual, expected = (_create_test_group(analysis, template, sizes) for _ in range(2))
    for _ in range(_TEST_STEP_COUNT):
        compiled, reference = create_updater(actual), EagerUpdater(expected, analysis)
        weight_range = reference.compute_range()
        if compiled.compute_range() != weight_range:
            return False
        compiled.step(lr, weight_range)
        reference.step(lr, weight_range)
        for tensor, reference_tensor in zip(chain(*actual.columns), chain(*expected.columns), strict=True):
            tolerance = max(1e-4, 2 * torch.finfo(tensor.dtype).eps)
            if not torch.allclose(tensor, reference_tensor, tolerance, tolerance, equal_nan=True):
                return False
            tensor.copy_(reference_tensor)  # otherwise a rule could amplify rounding errors over the steps
        for count in (*actual.step_counts, *expected.step_counts):
            count.add_(1)
    return True


def _create_test_group(analysis: RuleAnalysis, template: TensorGroup, sizes: Sequence[int]) -> TensorGroup:
    generator = torch.Generator().manual_seed(0)
    rows = []
    for size in sizes:
        weights, gradient = torch.randn(2, size, generator=generator, dtype=torch.float32, device="cpu")
        state = analysis.rule.init(weights)
        values = [weights, gradient, *(state[name] for name in analysis.state_names)]
        rows.append([x.to(column[0], copy=True) for x, column in zip(values, template.columns, strict=True)])
    rows[-1] = [tensor[1:] for tensor in rows[-1]]  # not aligned
    counts = [torch.full_like(x, row + 1) for x in template.step_counts[:1] for row in range(len(rows))]
    return TensorGroup([list(column) for column in zip(*rows, strict=True)], counts, is_flat=True)


@cache_per_rule
def verify_trace(rule: Rule, trace: Trace, total: int) -> bool:
    """Return whether `trace`, including its zero-gradient skip, is valid for `total` steps."""
    verified = verify_on_samples(trace, rule, total)
    return verified is not None and verified.ignores_zero_gradient == trace.ignores_zero_gradient


def verify_on_samples(trace: Trace, rule: Rule, total: int | None) -> Trace | None:
    """Return the trace, with the zero-gradient skip disabled if that is wrong, or None on a mismatch."""
    try:
        for sample, expected in generate_samples(rule, total, torch.float32):
            if not _verify_program(trace, sample, expected):
                return None
            if trace.ignores_zero_gradient and not _verify_zero_gradient_skip(rule, sample):
                trace = replace(trace, allows_skipping=False)
    except Exception:  # the eager backend calls the rule, and raises any error in it
        return None
    return trace


def _verify_program(trace: Trace, sample: Sample, expected: Tensor) -> bool:
    """Return whether the program gives `expected`, the result of `apply_rule`, to float32's rounding."""
    actual = _evaluate_program(trace, sample, slice(None), lambda value: value, _round_to_float32)
    return _is_within_rounding(trace, sample, expected, actual[:, 0], _ABSOLUTE_TOLERANCE)


def verify_real_sample(trace: Trace, rule: Rule, sample: Sample, run_cpu_kernel: bool) -> bool:
    """Return whether the program, and the CPU kernel if requested, match `rule` on real weights."""
    sample = sample.select_elements(MAX_ELEMENT_COUNT)
    try:
        expected = apply_rule(rule, sample)
        if not _verify_program(trace, sample, expected):
            return False
        return not run_cpu_kernel or _verify_cpu_kernel(trace, sample, expected)
    except Exception:  # the eager backend calls the rule, and raises any error in it
        return False


def _verify_cpu_kernel(trace: Trace, sample: Sample, expected: Tensor) -> bool:
    largest = expected.nan_to_num(0.0, 0.0, 0.0).abs().amax(1, keepdim=True)
    tolerance = _KERNEL_TOLERANCE * largest + sample.weights.nan_to_num(0.0).abs().max() / _KERNEL_LR
    actual = _run_cpu_kernel(trace, sample)
    # The kernel's direction is read from the change of the weight, which may overflow or not be finite.
    is_readable = sample.weights.isfinite() & (expected[0].abs() * _KERNEL_LR < 1e38)
    actual[0] = actual[0].where(is_readable, expected[0])
    return _is_within_rounding(trace, sample, expected, actual, tolerance)


def _verify_zero_gradient_skip(rule: Rule, sample: Sample) -> bool:
    """Return whether a zero gradient gives a zero direction and leaves the sample's state unchanged."""
    zeros = torch.zeros_like(sample.gradient)
    outputs = apply_rule(rule, sample._replace(gradient=zeros))
    return torch.allclose(outputs, torch.stack([zeros, *sample.state.values()]), 0, 0, equal_nan=True)


def _run_cpu_kernel(trace: Trace, sample: Sample) -> Tensor:
    from fracbp.kernels.cpu.rules import compile_rule  # `fracbp.optim` must not load it, on 3.12 either

    weights, gradient, *state = torch.stack([sample.weights, sample.gradient, *sample.state.values()])
    coefficients = CoefficientTable([trace], sample.total).get_row(int(sample.step_count))
    step = sample.create_step()
    weight_range = step.least.item(), step.greatest.item()
    compile_rule(trace.program).step(weights, gradient, state, coefficients, _KERNEL_LR, weight_range)
    return torch.stack([(sample.weights - weights) / _KERNEL_LR, *state])


def _is_within_rounding(
    trace: Trace, sample: Sample, expected: Tensor, actual: Tensor, tolerance: Tensor | float
) -> bool:
    expected, actual = expected.double(), actual.double()
    margin = tolerance + _RELATIVE_TOLERANCE * expected.nan_to_num(0.0, 0.0, 0.0).abs()
    is_close = (actual == expected) | ((actual - expected).abs() <= margin)
    is_close |= actual.isnan() & expected.isnan()
    if is_close.all():
        return True

    # The largest relative differences first: rounding is least likely to explain them.
    differences = ((actual - expected).abs() / margin).nan_to_num(torch.inf).masked_fill(is_close, 0).amax(0)
    mismatch_count = int((~is_close).any(0).sum())
    order = differences.argsort(descending=True, stable=True)[:mismatch_count]
    half = _MAX_REPLICATED_ELEMENT_COUNT // 2
    indices = torch.cat([order[:half], order[half :: -(-mismatch_count // half)]])

    perturb = _create_random_rounding(len(indices))
    replicas = _evaluate_program(trace, sample, indices, perturb, perturb)
    is_nan = replicas.isnan()
    lower = replicas.masked_fill(is_nan, torch.inf).amin(1)
    upper = replicas.masked_fill(is_nan, -torch.inf).amax(1)
    margin = margin[:, indices] + (upper - lower).nan_to_num(0.0, 0.0, 0.0)

    def is_spanned(values: Tensor) -> Tensor:
        return ((lower - margin <= values) & (values <= upper + margin)) | (values.isnan() & is_nan.any(1))

    is_explained = is_spanned(expected[:, indices]) & is_spanned(actual[:, indices])
    return bool((is_close[:, indices] | is_explained).all())


def _round_to_float32(value: Tensor) -> Tensor:
    return value.float().double()


def _create_random_rounding(element_count: int) -> Rounding:
    """Return a function that gives each replica its own error. Values that float32 holds stay exact."""
    generator = torch.Generator().manual_seed(0)
    factors = torch.empty(_REPLICA_COUNT, element_count, dtype=torch.float64, device="cpu")

    def round_randomly(value: Tensor) -> Tensor:
        is_exact = value.float() == value
        if is_exact.all():
            return value
        factors.uniform_(1 - _ROUNDING_ERROR, 1 + _ROUNDING_ERROR, generator=generator)
        return value.where(is_exact, _round_to_float32(value * factors))

    return round_randomly


def _evaluate_program(
    trace: Trace, sample: Sample, indices: Tensor | slice, round_table: Rounding, round_kernel: Rounding
) -> Tensor:
    """Return float64 [1 + states, replicas, elements]. Each constant and result is rounded as given."""
    program, step = trace.program, sample.create_step()
    vectors = {"gradient": sample.gradient, "weight": sample.weights}
    vectors |= {f"state{index}": sample.state[name] for index, name in enumerate(trace.state_names)}
    scalars = {"count": step.count, "least": step.least, "greatest": step.greatest}
    variables = {
        name: (tensor[None, indices] if tensor.dim() else tensor).double()
        for name, tensor in (vectors | scalars).items()
    }
    create_constant = variables["weight"].new_tensor
    variables["total"] = create_constant(sample.total or torch.nan)
    for index, number in enumerate(trace.inputs):
        variables[f"input{index}"] = round_table(create_constant(number))

    def get_value(operand: Operand, rounding: Rounding) -> Tensor:
        return variables[operand] if isinstance(operand, str) else rounding(create_constant(operand))

    def run_operations(operations: Iterable[Operation], rounding: Rounding) -> None:
        for result, function, operands in operations:
            value = getattr(torch, function)(*(get_value(operand, rounding) for operand in operands))
            variables[result] = rounding(value) if value.is_floating_point() else value

    run_operations(trace.formulas.operations, round_table)
    for index, operand in enumerate(trace.formulas.coefficients):
        variables[f"number{index}"] = round_kernel(get_value(operand, round_table).double())
    run_operations((*program.per_network, *program.per_weight), round_kernel)
    outputs = [get_value(operand, round_kernel) for operand in (program.direction, *program.next_state)]
    return torch.stack(torch.broadcast_tensors(variables["weight"], *outputs)[1:])
