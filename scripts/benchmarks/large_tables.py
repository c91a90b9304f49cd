"""The whole command on large tables: python -m scripts.benchmarks.large_tables [--defaults]"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import csv, parquet

SCALE_EPOCHS = 10


def write_table(path: Path, rows: int) -> None:
    """Write 50 features and a target in chunks, since a child process inherits its parent's peak memory."""
    random = np.random.default_rng(0)
    schema = pyarrow.schema([(name, pyarrow.float64()) for name in (*(f"x{i}" for i in range(50)), "y")])
    with (csv.CSVWriter if path.suffix == ".csv" else parquet.ParquetWriter)(str(path), schema) as writer:
        for _ in range(rows // 50_000):
            x = random.normal(size=(50, 50_000))
            y = np.sin(x[0]) + x[1] * x[2] + x[3:13].mean(0) + 0.1 * random.normal(size=50_000)
            writer.write_table(pyarrow.table([*x.round(6), y.round(6)], schema=schema))


def time_large_tables(defaults: bool, suffix: str) -> None:
    """Time the whole command. Unless `defaults` is set, both tables use the same width and batch size."""
    fixed = (
        "model.hidden=64 model.bins=1 optimizer.weight_decay=0.01 "
        f"train.batch_size=512 train.epochs={SCALE_EPOCHS} train.patience=0"
    )
    print("| rows | whole command, CPU s | peak memory, GB | final network, s an epoch | test R² |")
    print("|---|---|---|---|---|")
    for rows in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            write_table(Path(scratch, f"table{suffix}"), rows)
            command = f"-m fracbp dataset=table dataset.path=table{suffix} dataset.target=y device=cpu"
            arguments = [*command.split(), "hydra.run.dir=run", *([] if defaults else fixed.split())]
            child = subprocess.Popen([sys.executable, *arguments], cwd=scratch, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            seconds = usage.ru_utime + usage.ru_stime
            if status:
                sys.exit("the run failed")
            result = json.loads(Path(scratch, "run", "result.json").read_bytes())
            with np.load(Path(scratch, "run", "details.npz")) as details:
                batches = -(-0.8 * rows // result["settings"]["train.batch_size"])
                per_epoch = details["seconds"][0] * batches / details["steps"][-1]
        memory, r2 = usage.ru_maxrss * 1024 / 1e9, result["metrics"]["test"]["r2"]
        print(f"| {rows:,} | {seconds:.1f} | {memory:.2f} | {per_epoch:.3f} | {r2:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--defaults", action="store_true", help="search for the width and the decay too")
    parser.add_argument("--suffix", choices=(".csv", ".parquet"), default=".csv")
    arguments = parser.parse_args()
    time_large_tables(arguments.defaults, arguments.suffix)


if __name__ == "__main__":
    main()
