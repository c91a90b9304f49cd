"""Times fracbp and its peers on the same workload, each in its own process, and compares their weights.

    python -m scripts.benchmarks.training [--device cuda] [--work NAME ...] [--peers NAME ...] [--rounds N]

fracbp's compiled kernels are already on the disk, as they are from a user's second run on. The peers keep
no cache. A time marked ~ is extrapolated from the first seconds of steps.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.linalg import norm

from fracbp.engine import scheduler
from fracbp.torch_runtime import select_devices
from scripts.benchmarks.contenders.harness import Problem, Result, sample_networks
from scripts.benchmarks.markdown import print_header, print_machine, print_row
from scripts.benchmarks.works import WORKLOADS, Workload, create_problem

PEERS = {"jax": "jax_scan", "loop": "loop", "vmap": "vmap", "compiled": "compiled"}
DEFAULT_WORKLOADS = {
    "cpu": [
        *("boston", "one-boston", "mnist", "one-mnist", "boston-momentum", "mnist-momentum"),
        *("boston-adam", "mnist-adam", "boston-own", "mnist-own", "lenets"),
    ],
    "cuda": [
        *("grid", "grid-batch-10", "grid-highest", "grid-momentum", "grid-adam"),
        *("grid-batch-10-momentum", "grid-batch-10-adam"),
        *("boston", "one-boston", "one-mnist", "128-lenets"),
    ],
}
TOLERANCE = {"highest": 1e-3, "high": 3e-2}  # of the weights' change, relative
MISMATCH_MESSAGE = "a contender failed, or its weights differ from fracbp's"


def run_contender(module: str, task: Workload | Problem, device: str, **environment: str) -> Result | None:
    """Run a `module` of `contenders` in a subprocess. Return None if it fails."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "exchange.pickle")
        file.write_bytes(pickle.dumps(task))
        if module != "engine":
            environment |= {"TRITON_CACHE_DIR": scratch, "TORCHINDUCTOR_CACHE_DIR": scratch}
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        command = [sys.executable, "-m", "scripts.benchmarks.contenders", module, device, str(file)]
        launched = time.time()
        process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        if process.returncode:
            print(f"{module} failed: {process.stderr[-2000:]}", file=sys.stderr)
            return None
        result: Result = pickle.loads(file.read_bytes())
    return result._replace(total_seconds=result.total_seconds - launched)


def fill_cache(workload: Workload, device: str) -> None:
    scheduler.train_trials(workload.create_trials(), select_devices(device, 0)[:1])


def select_fastest(results: Sequence[Result | None]) -> Result | None:
    """Return the minimum times, since other load on the machine can only increase them."""
    finished = [result for result in results if result is not None]
    if len(finished) < len(results):
        return None
    step_seconds = min(result.step_seconds for result in finished)
    total_seconds = min(result.total_seconds for result in finished)
    return finished[0]._replace(step_seconds=step_seconds, total_seconds=total_seconds)


def compute_weight_difference(problem: Problem, baseline: Result, peer: Result) -> float:
    """Return the median distance between the checked first layers, relative to their change in training."""
    sample = sample_networks(problem.seeds, len(problem.settings))
    initial_weights = [parameters[0][seed] for parameters in problem.initial_weights for seed, _ in sample]
    layers = zip(peer.first_layers, baseline.first_layers, initial_weights, strict=True)
    errors = [norm(actual - expected) / norm(expected - initial) for actual, expected, initial in layers]
    return float(np.median(errors))


def print_rows(name: str, device: str, peers: Sequence[str] | None, rounds: int) -> bool:
    """Print a row for each peer. Return False if a contender failed or its weights differ."""
    workload = WORKLOADS[name]
    problem, peers = create_problem(workload), peers or workload.peers
    fill_cache(workload, device)
    tasks: list[tuple[str, Workload | Problem]] = [("engine", workload)]
    tasks += [(PEERS[peer], problem) for peer in peers]
    round_results = [[run_contender(module, task, device) for module, task in tasks] for _ in range(rounds)]
    baseline, *peer_results = map(select_fastest, zip(*round_results, strict=True))
    agreed = True
    for peer, result in zip(peers, peer_results, strict=True):
        if baseline is None or result is None:
            agreed = False
            continue
        difference = compute_weight_difference(problem, baseline, result)
        agreed &= difference < TOLERANCE[workload.precision]
        print_row(
            name,
            len(workload.widths) * workload.seeds * len(problem.settings),
            peer,
            f"{baseline.step_seconds * 1e3:.3g} / {result.step_seconds * 1e3:.3g}",
            f"{result.step_seconds / baseline.step_seconds:.2f}",
            f"{baseline.total_seconds:.1f} / {'~' if result.extrapolated else ''}{result.total_seconds:.1f}",
            f"{result.total_seconds / baseline.total_seconds:.2f}",
            f"{baseline.peak_bytes / 1e9:.2f} / {result.peak_bytes / 1e9:.2f}",
            f"{difference:.0e}",
        )
    return agreed


def print_table(
    names: Sequence[str], device: str, peers: Sequence[str] | None = None, rounds: int = 1
) -> bool:
    times = ("ms per step, fracbp / reference", "speedup", "whole process, s", "speedup")
    print_header("workload", "networks", "reference", *times, "peak GB", "weight difference")
    agreed = [print_rows(name, device, peers, rounds) for name in names]
    return all(agreed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=DEFAULT_WORKLOADS, default="cpu")
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, metavar="NAME", help=", ".join(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="JAX by default; for LeNets the loop too")
    parser.add_argument("--rounds", type=int, default=1, choices=range(1, 10), help="the best one counts")
    options = parser.parse_args()
    print_machine(options.device)
    names = options.work or DEFAULT_WORKLOADS[options.device]
    sys.exit(None if print_table(names, options.device, options.peers, options.rounds) else MISMATCH_MESSAGE)


if __name__ == "__main__":
    main()
