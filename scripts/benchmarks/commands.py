"""Times whole commands.

    python -m scripts.benchmarks.commands [cache] [grid]

cache   the default job, with an empty and then a warm kernel cache
grid    `experiment=mnist_orders` on a GPU
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.benchmarks.markdown import print_header, print_machine, print_row

CHECKOUT = Path(__file__).resolve().parents[2]


def time_command(*overrides: str, **environment: str) -> float:
    """Run `fracbp` with `overrides` in an empty directory, and return the elapsed seconds."""
    environment = os.environ | environment | {"PYTHONPATH": str(CHECKOUT)}
    with tempfile.TemporaryDirectory() as directory:
        command, start_time = [sys.executable, "-m", "fracbp", *overrides], time.perf_counter()
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - start_time
    if process.returncode:
        sys.exit(f"fracbp {' '.join(overrides)} failed: {process.stderr[-2000:]}")
    return seconds


def print_cache_table() -> None:
    with tempfile.TemporaryDirectory() as directory:
        empty, warm = (time_command("device=cpu", FRACBP_CACHE=directory) for _ in range(2))
    print_header("command", "empty cache, s", "warm cache, s", "difference")
    print_row("`fracbp device=cpu`", f"{empty:.1f}", f"{warm:.1f}", f"{empty - warm:.1f}")


def print_grid_table() -> None:
    seconds = [time_command("experiment=mnist_orders", "device=cuda") for _ in range(2)]
    print_header("command", "first run, s", "second run, s")
    print_row("`fracbp experiment=mnist_orders`", *(f"{value:.1f}" for value in seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=["cache", "grid"])
    parts = parser.parse_args().parts or ["cache"]
    print_machine("cuda" if "grid" in parts else "cpu")
    if "cache" in parts:
        print_cache_table()
    if "grid" in parts:
        print_grid_table()


if __name__ == "__main__":
    main()
