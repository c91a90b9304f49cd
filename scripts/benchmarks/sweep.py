"""Times sweeps as whole processes: python -m scripts.benchmarks.sweep grid alone overhead scale kill"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

FRACBP = (sys.executable, "-m", "fracbp")
# Hydra's own launcher and sweeper on fracbp's configuration, with a task that does nothing.
STOCK = (
    sys.executable,
    "-c",
    "import hydra; from fracbp.config.loader import CONF\n"
    "from fracbp.cli.hydra_config import register_schemas; register_schemas()\n"
    "hydra.main(str(CONF), 'config', version_base='1.3')(lambda config: None)()",
    *("-m", "hydra/launcher=basic", "hydra/sweeper=basic", "~hydra.callbacks.fracbp"),
    *("hydra.output_subdir=.hydra", "hydra.sweep.subdir=${hydra.job.num}"),
)
OPTIMIZERS = ("causal", "anticausal", "noncausal")
ORDERS = (*(f"{ninths}/9" for ninths in range(1, 9)), "1")
BOSTON = ("search=none", "model.hidden=10", "optimizer.lr=0.08", "repeats=5", "device=cpu")
SEARCHES = ("optimizer=causal,noncausal", "optimizer.lr=auto,0.08", "seed=range(4)", "device=cpu")


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def measure_command(directory: Path, *command: str) -> Cost:
    start_time = time.perf_counter()
    process = start_command(directory, *command)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(directory.with_suffix(".log").read_text())
    return Cost(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def start_command(directory: Path, *command: str) -> subprocess.Popen[bytes]:
    with directory.with_suffix(".log").open("w") as log:
        return subprocess.Popen([*command, f"hydra.run.dir={directory}"], stdout=log, stderr=log)


def read_results(directory: Path) -> list[dict[str, Any]]:
    return [json.loads(path.read_bytes()) for path in sorted(directory.rglob("result.json"))]


def create_one_step_overrides(count: int) -> tuple[str, ...]:
    """Return overrides for `count` distinct one-step jobs, whose cost is nearly all overhead."""
    swept = ("optimizer=causal,noncausal", "model.hidden=range(1,11)", f"seed=range({count // 20})")
    return (*swept, "search=none", "optimizer.lr=0.08", "train.epochs=1", "device=cpu")


def time_grid(scratch: Path) -> None:
    swept = (f"optimizer={','.join(OPTIMIZERS)}", f"optimizer.alpha={','.join(ORDERS)}")
    cost = measure_command(scratch / "grid", *FRACBP, "-m", *swept, *BOSTON)
    print(f"Boston grid, 27 jobs of 5 repeats, with its report: {cost.seconds:.1f} s")


def compare_single_runs(scratch: Path) -> None:
    """Print how much each job of the grid differs from the same job as a single run."""
    time_grid(scratch)
    for index, sweep_result in enumerate(read_results(scratch / "grid")):
        overrides = (f"optimizer={OPTIMIZERS[index // 9]}", f"optimizer.alpha={ORDERS[index % 9]}")
        measure_command(scratch / f"alone{index}", *FRACBP, *overrides, *BOSTON, "report=false")
        [single] = read_results(scratch / f"alone{index}")
        pairs = zip(sweep_result["replicates"], single["replicates"], strict=True)
        difference = max(abs(a["metrics"]["test"]["r2"] - b["metrics"]["test"]["r2"]) for a, b in pairs)
        print(f"  {' '.join(overrides)}: test R² differs by {difference:.1e} at most")


def time_overhead(scratch: Path, jobs: int = 500) -> None:
    ours = measure_command(scratch / "ours", *FRACBP, "-m", *create_one_step_overrides(jobs))
    stock = measure_command(scratch / "stock", *STOCK, *create_one_step_overrides(jobs))
    costs = {"fracbp, with all its files and its report": ours, "stock Hydra, empty task": stock}
    for name, (seconds, cpu_seconds, _) in costs.items():
        print(f"{name}: {1000 * seconds / jobs:.1f} ms a job ({1000 * cpu_seconds / jobs:.1f} of CPU)")
    print(f"ratio: {ours.seconds / stock.seconds:.3f} ({ours.cpu_seconds / stock.cpu_seconds:.3f} of CPU)")


def time_large_sweeps(scratch: Path) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    for jobs in (500, 5000):
        cost = measure_command(scratch / str(jobs), *FRACBP, "-m", *create_one_step_overrides(jobs))
        finished = len(read_results(scratch / str(jobs)))
        print(f"{finished} of {jobs} jobs, 256 files open at most: ", end="")
        print(f"{cost.seconds:.1f} s ({cost.cpu_seconds:.1f} of CPU), {cost.megabytes:.0f} MB")


def check_kill_recovery(scratch: Path, max_kills: int = 20) -> None:
    command = (*FRACBP, "-m", *SEARCHES, "report=false")
    reference = measure_command(scratch / "whole", *command)
    rng, kill_count, sweep_count = random.Random(0), 0, 0
    while kill_count < max_kills:
        directory, sweep_count = scratch / f"killed{sweep_count}", sweep_count + 1
        while True:
            process = start_command(directory, *command)
            try:
                process.wait(rng.uniform(0, reference.seconds / 2) if kill_count < max_kills else None)
                break
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                kill_count += 1
            read_results(directory)  # each must parse
        tables = [(root / "trials.csv").read_bytes() for root in (directory, scratch / "whole")]
        if read_results(directory) != read_results(scratch / "whole") or tables[0] != tables[1]:
            sys.exit("the results of a killed and resumed sweep differ from those of an uninterrupted one")
    print(f"{kill_count} kills over {sweep_count} runs of a {reference.seconds:.0f} s sweep: ", end="")
    print("the same results, bit for bit")


PARTS: dict[str, Callable[[Path], None]] = {
    "grid": time_grid,
    "alone": compare_single_runs,
    "overhead": time_overhead,
    "scale": time_large_sweeps,
    "kill": check_kill_recovery,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Times sweeps as whole processes.")
    parser.add_argument("parts", nargs="+", choices=PARTS)
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch))


if __name__ == "__main__":
    main()
