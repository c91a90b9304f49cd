"""The verified traces of an optimizer's rules, each with the table of its coefficients."""

import logging
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fracbp.kernels.coefficients import CoefficientTable, Trace
from fracbp.kernels.ir import UntraceableError
from fracbp.kernels.tracing import (
    CallLog,
    CallLogger,
    create_trace,
    describe_fallback,
    record_trace,
    trace_rule,
)
from fracbp.kernels.updaters.tensor_groups import TensorGroup
from fracbp.kernels.verification import MAX_ELEMENT_COUNT, verify_real_sample
from fracbp.rules.analysis import RuleAnalysis, Sample
from fracbp.rules.fields import (
    get_float_fields,
    get_rule_key,
    get_rule_structure,
    is_built_in,
)

_MAX_ENTRY_COUNT = 1024  # a scheduled field gives a new analysis at every step
_STALE_TRACE_REASON = (
    "a value that is not one of its hyperparameters has changed between steps "
    "(to schedule a value in compiled code, make it a float hyperparameter)"
)


class _Entry(NamedTuple):
    analysis: RuleAnalysis
    table: CoefficientTable | None  # None if the rule is not compiled
    calls: CallLog | None = None  # of user code, when it was traced


class TraceCache:
    """One optimizer's traces. Each is verified at first use, and checked for staleness at later uses."""

    def __init__(self) -> None:
        self._by_analysis: dict[tuple[RuleAnalysis, bool], _Entry] = {}
        self._by_structure: dict[Hashable, _Entry] = {}  # verified once for all values of the float fields
        self._logger = CallLogger()
        self._has_changed = False
        self._messages: set[str] = set()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return TraceCache, ()

    def get_table(
        self, analysis: RuleAnalysis, group: TensorGroup, count_in_kernel: bool
    ) -> CoefficientTable | None:
        """Return the table, or None if `group` needs the eager backend. The reason is logged once."""
        if self._has_changed:
            return None
        key = analysis, count_in_kernel
        try:
            if key in self._by_analysis:
                self._check_unchanged(self._by_analysis[key])
            else:
                if len(self._by_analysis) == _MAX_ENTRY_COUNT:
                    self._by_analysis.clear()
                self._by_analysis[key] = _Entry(analysis, None)
                self._by_analysis[key] = self._create_entry(analysis, group, count_in_kernel)
        except UntraceableError as error:
            self._log_once(describe_fallback(analysis.rule, str(error)))
            return None
        return self._by_analysis[key].table

    def _check_unchanged(self, entry: _Entry) -> None:
        """Raise if the rule's calls changed. The fallback is permanent, to avoid compiling at every step."""
        if entry.calls is not None and self._logger.log_calls(entry.analysis) != entry.calls:
            self._has_changed = True
            raise UntraceableError(_STALE_TRACE_REASON)

    def _create_entry(self, analysis: RuleAnalysis, group: TensorGroup, count_in_kernel: bool) -> _Entry:
        def create_entry(trace: Trace, calls: CallLog | None = None) -> _Entry:
            return _Entry(analysis, CoefficientTable([trace], analysis.total), calls)

        rule = analysis.rule
        if is_built_in(rule):
            return create_entry(trace_rule(rule, count_in_kernel))
        calls = self._logger.log_calls(analysis)
        functions = None if calls is None else tuple(function for function, *_ in calls)
        structure = get_rule_key(get_rule_structure(rule)), functions, analysis.total, count_in_kernel
        if verified := self._by_structure.get(structure):
            if verified.table is None:
                return _Entry(analysis, None)
            self._check_unchanged(verified)
            [previous] = verified.table.traces
            if previous.has_symbolic_fields:
                return create_entry(replace(previous, inputs=tuple(get_float_fields(rule))), calls)
            trace = record_trace(analysis, count_in_kernel, plain_floats=True)
            if (trace.program, trace.formulas) == (previous.program, previous.formulas):
                return create_entry(trace, calls)

        self._by_structure[structure] = _Entry(analysis, None)
        trace = create_trace(analysis, count_in_kernel)
        if calls is None:
            raise UntraceableError(
                "its torch calls cannot be logged, so a change of its constants would be missed"
            )
        # A CUDA graph capture cannot read the weights.
        if not (group.weights[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            sample = _take_sample(group, analysis)
            if not verify_real_sample(trace, rule, sample, run_cpu_kernel=not count_in_kernel):
                raise UntraceableError("its compiled code and its update method differ on the real gradients")
        if trace.warning:
            self._log_once(trace.warning)
        self._by_structure[structure] = create_entry(trace, calls)
        return self._by_structure[structure]

    def _log_once(self, message: str) -> None:
        if message not in self._messages:
            self._messages.add(message)
            logging.getLogger(__name__).warning(message)


def _take_sample(group: TensorGroup, analysis: RuleAnalysis) -> Sample:
    """Return evenly spaced elements of the flat `group`, in float32 on the CPU."""
    stride = -(-sum(map(Tensor.numel, group.weights)) // MAX_ELEMENT_COUNT)
    weights, gradient, *state = (
        torch.cat([tensor.as_strided((tensor.numel(),), (1,))[::stride] for tensor in column]).float().cpu()
        for column in group.columns
    )
    count = weights.new_tensor(group.step_counts[0].item())
    named_state = dict(zip(analysis.state_names, state, strict=True))
    return Sample(gradient, weights, named_state, count, analysis.total)
