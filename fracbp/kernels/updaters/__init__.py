"""Selects the updater for a tensor group. A compiled backend is imported only if it is selected."""

from typing import TYPE_CHECKING

from torch import Tensor

from fracbp.kernels.updaters.eager import EagerUpdater
from fracbp.kernels.updaters.tensor_groups import TensorGroup, Updater
from fracbp.rules.analysis import RuleAnalysis
from fracbp.torch_runtime import supports_triton

if TYPE_CHECKING:
    from fracbp.kernels.updaters.traces import TraceCache

# On the CPU, compiling for fewer weights takes too many steps to amortise. The backends round differently,
# and a resumed run must select the same one, so the selection must not depend on timing or the disk cache.
MIN_COMPILED_WEIGHT_COUNT = 1 << 13


def select_updater(
    group: TensorGroup, analysis: RuleAnalysis, lr: Tensor | float, weight_count: int, traces: "TraceCache"
) -> Updater:
    first = group.weights[0]
    if group.is_flat and supports_triton(first.device):
        from fracbp.kernels.updaters import cuda

        if cuda.supports_group(group) and (table := traces.get_table(analysis, group, count_in_kernel=True)):
            updater = cuda.CudaUpdater(group, analysis, table)
            if cuda.verify_updater(updater, lr):
                return updater
    elif group.is_flat and first.is_cpu and weight_count >= MIN_COMPILED_WEIGHT_COUNT:
        from fracbp.kernels.updaters import cpu

        must_freeze_state = analysis.past_weight_keys and lr == 0  # which the CPU kernel does not support
        is_supported = cpu.supports_group(group) and not must_freeze_state
        if is_supported and (table := traces.get_table(analysis, group, count_in_kernel=False)):
            return cpu.CpuUpdater(group, table)
    return EagerUpdater(group, analysis)
