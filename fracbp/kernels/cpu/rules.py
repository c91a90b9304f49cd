"""Runs a compiled rule over spans of float32 weights, on one thread or several."""

import ctypes
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fracbp.kernels.cpu.cache import NativeFunction, Source, load_functions
from fracbp.kernels.cpu.rule_source import SIGNATURE, generate_source
from fracbp.kernels.ir import Program

Range = tuple[float, float]  # the minimum and maximum finite value
NO_RANGE = (math.inf, -math.inf)  # the range when no value is finite


class CompiledRule:
    """Applies w ← w − lr · direction in place, without the GIL. Create it with `compile_rule`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        (self.function,) = load_functions("an update rule", Source(generate_source(program), SIGNATURE))
        self._array_type = ctypes.c_int64 * (2 + program.states)

    def step(
        self,
        weights: Tensor,
        gradient: Tensor,
        state: Sequence[Tensor],
        coefficients: Tensor,
        lr: float,
        weight_range: Range = NO_RANGE,
        start: int = 0,
        stop: int | None = None,
    ) -> None:
        """Update the weights `start:stop`, in memory order. Threads may update disjoint slices.

        Nothing is checked: the tensors must be dense float32 CPU tensors, and all but `coefficients` must
        have equal shapes and strides. `state` follows the trace's `state_names`, `coefficients` is a row of
        its table, and `weight_range` is (`step.least`, `step.greatest`). Version counters are not updated.
        """
        buffers = self._array_type(weights.data_ptr(), gradient.data_ptr(), *map(Tensor.data_ptr, state))
        stop = weights.numel() if stop is None else stop
        self.function.call(buffers, start, stop, coefficients.data_ptr(), lr, *weight_range, None)


@lru_cache(maxsize=64)
def compile_rule(program: Program) -> CompiledRule:
    return CompiledRule(program)


# Two functions of the OpenMP library that torch links to. This lookup fails on Windows.
_TORCH = ctypes.CDLL(torch._C.__file__)
GOMP_PARALLEL = getattr(_TORCH, "GOMP_parallel", None)
GET_THREAD_NUM_ADDRESS = ctypes.cast(getattr(_TORCH, "omp_get_thread_num", 0), ctypes.c_void_p).value or 0
_IMPORT_PID = os.getpid()  # OpenMP's threads do not survive a fork


def run_native(function: NativeFunction, argument: int, threads: int) -> None:
    """Run on torch's OpenMP threads, which spin for milliseconds after a backward pass and starve others."""
    if threads > 1 and GOMP_PARALLEL and os.getpid() == _IMPORT_PID:
        GOMP_PARALLEL(ctypes.c_void_p(function.address), ctypes.c_void_p(argument), threads, 0)
    else:
        run_in_threads(lambda: function.call(argument), threads)


def run_in_threads(task: Callable[[], None], threads: int) -> None:
    futures = [_get_thread_pool(os.getpid()).submit(task) for _ in range(threads - 1)]
    try:
        task()
    finally:
        for future in futures:
            future.result()


@lru_cache(maxsize=1)
def _get_thread_pool(pid: int) -> ThreadPoolExecutor:
    """Return the pool of process `pid`. A forked process inherits no threads, so it needs a new pool."""
    return ThreadPoolExecutor(os.cpu_count(), "fracbp-step")


class Span(NamedTuple):
    row: int
    start: int
    stop: int


class SpanTask(NamedTuple):
    """The argument of `memory.process_spans`. A field marked → holds an address."""

    spans: int  # → Span[]
    shard_count: int
    bounds: int  # → the first span of each shard, followed by the span count
    claimed_counts: int  # → for each shard, the number of spans that threads have claimed
    get_thread_index: int  # → omp_get_thread_num, or 0
    rows: int  # → addresses [rows, stride]: of the weights, gradient, each state and the coefficients
    stride: int
    floats: int  # → each span's range for a range search; lr and the weight range for a step
    rule: int  # → the compiled rule, or 0 for a range search


class Spans:
    """Tensors split into spans, which threads process without the GIL. No result depends on the split."""

    def __init__(self, columns: Sequence[Sequence[Tensor]], length: int, threads: int) -> None:
        """`columns` lists the weights, gradients and each state, as `CompiledRule.step` requires them.

        `length` is the maximum number of weights in a span.
        """
        self.threads = max(1, threads)
        self.table, self._bounds = _split_spans(tuple(map(Tensor.numel, columns[0])), length, self.threads)
        self._rows = np.zeros((len(columns[0]), len(columns) + 1), np.int64)
        self._rows.T[:-1] = [list(map(Tensor.data_ptr, column)) for column in columns]

    def set_gradients(self, gradients: Sequence[Tensor]) -> None:
        self._rows[:, 1] = list(map(Tensor.data_ptr, gradients))

    def find_finite_range(self) -> Range:
        weight_range = np.full((len(self.table), 2), NO_RANGE, np.float32)
        self._run_task(weight_range)
        return float(weight_range[:, 0].min()), float(weight_range[:, 1].max())

    def step(
        self, rule: CompiledRule, coefficients: Sequence[Tensor], lr: float, weight_range: Range
    ) -> None:
        """Update all tensors in place. `coefficients` has one row per tensor."""
        self._rows[:, -1] = list(map(Tensor.data_ptr, coefficients))
        with np.errstate(over="ignore"):  # as in torch, an lr that overflows float32 becomes infinite
            self._run_task(np.array([lr, *weight_range], np.float32), rule.function.address)

    def _run_task(self, floats: np.ndarray, rule: int = 0) -> None:
        claimed_counts = np.zeros(self.threads, np.int64)
        task = SpanTask(
            spans=self.table.ctypes.data,
            shard_count=self.threads,
            bounds=self._bounds.ctypes.data,
            claimed_counts=claimed_counts.ctypes.data,
            get_thread_index=GET_THREAD_NUM_ADDRESS,
            rows=self._rows.ctypes.data,
            stride=self._rows.shape[1],
            floats=floats.ctypes.data,
            rule=rule,
        )
        record = np.array(task, np.int64)
        run_native(_load_span_loop(), record.ctypes.data, self.threads)


@lru_cache(maxsize=16)
def _split_spans(sizes: tuple[int, ...], length: int, shard_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the spans, and the bounds of `shard_count` shards with about equally many weights."""
    spans = [
        Span(row, start, min(start + length, size))
        for row, size in enumerate(sizes)
        for start in range(0, size, length)
    ]
    starts = np.cumsum([0, *(span.stop - span.start for span in spans)])
    bounds = np.searchsorted(starts, np.arange(shard_count + 1) * sum(sizes) // shard_count)
    return np.array(spans, np.int64), bounds.astype(np.int64)


@cache
def _load_span_loop() -> NativeFunction:
    return load_functions("an optimizer's loop", Source.from_function("memory", "process_spans", "n"))[0]
