"""The standard regression table: 20 splits of five data sets, with test RMSE and log-likelihood.

    python -m scripts.benchmarks.regression FOLDER [RECIPE ...] [--splits 20] [--validate] [--output FILE]

FOLDER holds concrete.csv, energy.csv, yacht.csv and wine_red.csv, with a header, the target last and the
rows in the order of Gal's benchmark. Boston ships with fracbp. A recipe is the overrides of one `fracbp`
command, in quotes; each is used unchanged on every set. `--validate` scores a fifth of each split's
training set instead of its test set. Use it to compare recipes.
"""

import argparse
import csv
import os
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hydra import compose, initialize_config_dir

from fracbp.cli import hydra_config
from fracbp.config.data import TableSpec
from fracbp.config.job import JobSpec
from fracbp.config.loader import CONF, PACKAGE
from fracbp.data.loading import load_dataset
from fracbp.jobs.runner import run_jobs

DATASETS = ("boston", "concrete", "energy", "yacht", "wine_red")
RECIPES = ["optimizer=hmc train.epochs=500", "optimizer=evidence model.hidden=10"]
# Test RMSE and log-likelihood, in the order of SETS. The HMC row may have used other splits.
PUBLISHED = {
    "HMC": [(2.76, -2.27), (4.12, -2.72), (0.48, -0.93), (0.56, -1.62), (0.63, -0.91)],
    "MC dropout": [(2.90, -2.40), (4.82, -2.93), (0.54, -1.21), (0.67, -1.25), (0.62, -0.93)],
}
METRICS = ("test_rmse", "test_log_likelihood", "test_coverage")


def create_standard_splits(rows: int, count: int) -> list[list[np.ndarray]]:
    random = np.random.RandomState(1)
    return [np.split(random.choice(rows, rows, replace=False), [round(0.9 * rows)]) for _ in range(count)]


def write_splits(source: Path, count: int, validate: bool, scratch: Path) -> list[TableSpec]:
    header, *lines = source.read_text().splitlines()
    specs = []
    for split_index, parts in enumerate(create_standard_splits(len(lines), count)):
        if validate:
            parts = np.split(parts[0], [round(0.8 * len(parts[0]))])
        paths = [scratch / f"{source.stem}_{split_index}_{part}.csv" for part in ("train", "test")]
        for path, rows in zip(paths, parts, strict=True):
            path.write_text("\n".join([header, *(lines[row] for row in rows)]))
        target = (header.split(",")[-1],)
        specs.append(TableSpec(path=str(paths[0]), test_path=str(paths[1]), target=target, task="regression"))
    return specs


def compose_job(recipe: str) -> JobSpec:
    builder = hydra_config.register_schemas()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return hydra_config.convert_to_spec(
            compose("config", [*recipe.split(), "save_model=false", "device=cpu"]), builder
        )


def measure_job(spec: JobSpec) -> dict[str, Any]:
    """Run one job as the command would, on one core, and return its metrics."""
    torch.set_num_threads(1)
    load_dataset(spec.dataset)
    started = time.process_time()
    [[replicate]], _ = run_jobs([spec])
    metrics = replicate.outcome.metrics
    measured = {name: metrics.get(name, np.nan) for name in (*METRICS, "median_r_hat")}
    return {**measured, "hidden": replicate.trial.model.hidden, "seconds": time.process_time() - started}


def print_table(records: list[dict[str, Any]], names: list[str], compare: bool) -> None:
    cells = defaultdict(list)
    for record in records:
        cells[record["recipe"], record["set"]].append([record[name] for name in (*METRICS, "seconds")])
    for recipe in dict.fromkeys(record["recipe"] for record in records):
        print(f"\n{recipe}\n{'':10}{'RMSE':>16}{'log-likelihood':>18}{'coverage':>10}{'core s/split':>14}")
        wins = dict.fromkeys(PUBLISHED, 0)
        for name in names:
            values = np.array(cells[recipe, name])
            rmse, likelihood, coverage, seconds = values.mean(0)
            errors = values.std(0, ddof=1) / np.sqrt(len(values))
            print(
                f"{name:10}{rmse:8.3f} ± {errors[0]:.3f}{likelihood:10.3f} ± {errors[1]:.3f}"
                f"{coverage:10.3f}{seconds:14.1f}"
            )
            for peer, row in PUBLISHED.items():
                their_rmse, their_likelihood = row[DATASETS.index(name)]
                wins[peer] += int(rmse < their_rmse) + int(likelihood > their_likelihood)
        if compare:
            print("; ".join(f"beats {peer} on {count} of {2 * len(names)}" for peer, count in wins.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    parser.add_argument("--sets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--splits", type=int, choices=range(2, 21), default=20, metavar="2..20")
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--output", type=Path, default=Path(os.devnull), help="a CSV of per-split results")
    args = parser.parse_args()
    directories = {"boston": PACKAGE / "data" / "files"}
    sources = {name: directories.get(name, args.folder) / f"{name}.csv" for name in args.sets}
    if missing := [str(path) for path in sources.values() if not path.is_file()]:
        parser.error(f"missing {', '.join(missing)}")

    jobs = {recipe: compose_job(recipe) for recipe in args.recipes}
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(args.workers, get_context("spawn")) as pool,
        args.output.open("w", buffering=1, newline="") as output,
    ):
        tables = {
            name: write_splits(path, args.splits, args.validate, Path(scratch))
            for name, path in sources.items()
        }
        keys = [(recipe, name, split) for split in range(args.splits) for name in tables for recipe in jobs]
        specs = [
            replace(jobs[recipe], dataset=tables[name][split], seed=split) for recipe, name, split in keys
        ]
        records, writer = [], csv.writer(output)
        for (recipe, name, split), measured in zip(keys, pool.map(measure_job, specs), strict=True):
            records.append({"recipe": recipe, "set": name, "split": split, **measured})
            writer.writerows(
                [records[0], records[0].values()] if len(records) == 1 else [records[-1].values()]
            )
    print_table(records, args.sets, compare=not args.validate)


if __name__ == "__main__":
    main()
