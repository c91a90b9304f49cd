"""An MNIST sweep of 144 networks on 1, 2, 4, … cores: python -m scripts.benchmarks.cores"""

import sys
from dataclasses import replace

import torch

from scripts.benchmarks.markdown import print_header, print_machine, print_row
from scripts.benchmarks.training import fill_cache, run_contender
from scripts.benchmarks.works import WORKLOADS, Workload

SWEEP = replace(WORKLOADS["mnist"], seeds=4, timing=WORKLOADS["mnist"].timing._replace(run_all_steps=False))


def print_table(workload: Workload = SWEEP) -> None:
    max_threads = torch.get_num_threads()
    counts = sorted({2**power for power in range(max_threads.bit_length())} | {max_threads})
    fill_cache(replace(workload, seeds=1), "cpu")
    print_header("cores", "ms per step", "speedup", "whole process, s", "speedup")
    one_core = None
    for count in counts:
        result = run_contender("engine", workload, "cpu", OMP_NUM_THREADS=str(count))
        if result is None:
            sys.exit(f"the sweep failed on {count} cores")
        one_core = one_core or result
        steps = f"{result.step_seconds * 1e3:.3g}", f"{one_core.step_seconds / result.step_seconds:.2f}"
        totals = f"{result.total_seconds:.1f}", f"{one_core.total_seconds / result.total_seconds:.2f}"
        print_row(count, *steps, *totals)


if __name__ == "__main__":
    print_machine("cpu")
    print_table()
