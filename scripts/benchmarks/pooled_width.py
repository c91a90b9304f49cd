"""How often the pooled widths of two disjoint sets of five seeds agree within a factor of two.

    fracbp repeats=100 report=false hydra.run.dir=outputs/boston
    python -m scripts.benchmarks.pooled_width outputs/boston

It reads each directory's records, and trains nothing. Ten consecutive seeds form a pair, so no seed is in two
pairs. As that gives few pairs, it also draws random pairs, which share seeds with each other. For reference,
it compares the first seed's own choice in one set with that in the other.
"""

import argparse
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

from fracbp.errors import require
from fracbp.report.reading import read_records
from fracbp.report.records import Run
from fracbp.report.widths import pool_seed_curves
from scripts.benchmarks.markdown import print_header, print_row

SET_SIZE = 5
MAX_RATIO = 2
RANDOM_PAIR_COUNT = 1000


def compute_pooled_width(run: Run, seeds: Sequence[int]) -> int:
    curve = pool_seed_curves(replace(run, seeds={seed: run.seeds[seed] for seed in seeds}))
    assert curve is not None, f"fewer than two of the seeds {seeds} have a width search"
    return curve.sufficient_range[0]


def compute_width_pairs(run: Run, groups: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """Return the pooled widths of the first and the second half of each of `groups`."""
    return [
        (compute_pooled_width(run, seeds[:SET_SIZE]), compute_pooled_width(run, seeds[SET_SIZE:]))
        for seeds in groups
    ]


def count_agreements(pairs: Sequence[tuple[int, int]]) -> int:
    return sum(max(pair) <= MAX_RATIO * min(pair) for pair in pairs)


def print_run_row(name: str, run: Run) -> None:
    seeds, rng = list(run.seeds), random.Random(0)
    require(len(seeds) >= 2 * SET_SIZE, f"{name} has {len(seeds)} seeds: use repeats={2 * SET_SIZE} or more")
    groups = [group for group in batched(seeds, 2 * SET_SIZE, strict=False) if len(group) == 2 * SET_SIZE]
    random_groups = [rng.sample(seeds, 2 * SET_SIZE) for _ in range(RANDOM_PAIR_COUNT)]
    pairs = compute_width_pairs(run, groups)
    own = {seed: result.hidden for seed, result in run.seeds.items() if isinstance(result.hidden, int)}
    own_pairs = [(own[group[0]], own[group[SET_SIZE]]) for group in random_groups]
    print_row(
        name,
        len(seeds),
        compute_pooled_width(run, seeds),
        f"{min(map(min, pairs))} to {max(map(max, pairs))}",
        f"{count_agreements(pairs)} of {len(pairs)}",
        f"{count_agreements(compute_width_pairs(run, random_groups)) / RANDOM_PAIR_COUNT:.0%}",
        f"{count_agreements(own_pairs) / RANDOM_PAIR_COUNT:.0%}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "directories", nargs="+", type=Path, help="each with one configuration's width searches"
    )
    directories = parser.parse_args().directories
    agreements = ("disjoint pairs that agree", "random pairs that agree", "single seeds that agree")
    print_header("run", "seeds", "width of all seeds", "widths of five seeds", *agreements)
    for directory in directories:
        [run] = read_records(directory).runs
        print_run_row(directory.name, run)


if __name__ == "__main__":
    main()
