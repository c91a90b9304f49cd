"""Updates a tensor group with the compiled CPU kernel. Results do not depend on the thread count."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fracbp.kernels.coefficients import CoefficientTable
from fracbp.kernels.cpu.rules import NO_RANGE, CompiledRule, Range, Spans, compile_rule, run_in_threads
from fracbp.kernels.updaters.tensor_groups import TensorGroup, WeightRange, compute_finite_range, merge_ranges

SPAN_SIZE = 1 << 17  # the maximum number of weights in one work item
MIN_WEIGHTS_PER_THREAD = 1 << 18  # fewer would not amortise waking a thread
UPCAST_SPAN_SIZE = 1 << 15  # for half precision: torch copies this few elements on one thread
HALF_DTYPES = (torch.bfloat16, torch.float16)


def supports_group(group: TensorGroup) -> bool:
    """Return whether the kernel, which does not validate addresses, can read the flat `group`."""
    dtypes = [column[0].dtype for column in group.columns]
    is_float = {*dtypes[:2]} <= {torch.float32, *HALF_DTYPES} and {*dtypes[2:]} <= {torch.float32}
    return is_float and all(all(map(Tensor.data_ptr, column)) for column in group.columns)


class CpuUpdater:
    def __init__(self, group: TensorGroup, table: CoefficientTable, span_size: int | None = None) -> None:
        """With a `span_size`, all of torch's threads share the work, however few the weights."""
        self.group, self.table = group, table
        thread_count = torch.get_num_threads()
        if span_size is None:
            thread_count = min(thread_count, sum(map(Tensor.numel, group.weights)) // MIN_WEIGHTS_PER_THREAD)
        weights, gradients, *_ = group.columns
        self.is_half = weights[0].dtype in HALF_DTYPES or gradients[0].dtype in HALF_DTYPES
        self.spans = Spans(group.columns, span_size or SPAN_SIZE, thread_count)

    def compute_range(self) -> WeightRange:
        if self.is_half:
            lower, upper = merge_ranges([compute_finite_range(tensor) for tensor in self.group.weights])
            return lower.float(), upper.float()
        bounds = self.spans.find_finite_range()
        lower, upper = torch.tensor(bounds, dtype=torch.float32, device="cpu").unbind()
        return lower, upper

    def step(self, lr: Tensor | float, weight_range: WeightRange | Range | None) -> None:
        [trace], weights = self.table.traces, self.group.weights
        counts = list(map(int, self.group.step_counts)) if trace.varies_by_step else [1] * len(weights)
        rows = {count: self.table.get_row(count) for count in set(counts)}
        bounds = NO_RANGE if weight_range is None else (float(weight_range[0]), float(weight_range[1]))
        step = self._step_in_float32 if self.is_half else self.spans.step
        step(compile_rule(trace.program), [rows[count] for count in counts], float(lr), bounds)
        torch.autograd.graph.increment_version(weights)  # as an in-place operation would

    def _step_in_float32(
        self, rule: CompiledRule, coefficients: Sequence[Tensor], lr: float, weight_range: Range
    ) -> None:
        rows, pending = list(zip(*self.group.columns, strict=True)), iter(self.spans.table.tolist())

        @torch.inference_mode()  # each thread has its own mode
        def process_spans() -> None:
            for row, start, stop in pending:
                vectors = [tensor.as_strided((tensor.numel(),), (1,))[start:stop] for tensor in rows[row]]
                parts = [vector.split(UPCAST_SPAN_SIZE) for vector in vectors]
                for weights, gradient, *state in zip(*parts, strict=True):
                    upcast = weights.float()
                    rule.step(upcast, gradient.float(), state, coefficients[row], lr, weight_range)
                    weights.copy_(upcast)

        run_in_threads(process_spans, self.spans.threads)
