"""Each section on synthetic scores with known conclusions."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from fracbp.report import labels
from fracbp.report.blocks import Plot, ResultTable
from fracbp.report.plots.style import render_plot
from fracbp.report.records import Archive, Details, Search
from fracbp.report.sections import papers
from fracbp.report.statistics import select_metric
from fracbp.search import trisection
from tests.report.simulated import build_first_section, create_run

RANDOM = np.random.default_rng(0)
JITTER = RANDOM.normal(0, 1e-3, (8, 10))


def get_claim_statuses(section):
    return [str(claim.status) for claim in section.claims]


def get_table_rows(section, name):
    [table] = [block for block in section.blocks if isinstance(block, ResultTable) and block.name == name]
    return [dict(zip(table.columns, row, strict=True)) for row in table.rows]


@pytest.mark.parametrize("validated", [True, False])
def test_selection_never_uses_the_test_set(validated):
    runs = [
        create_run(0.8 + JITTER[0], validated=validated),
        create_run(0.9 + JITTER[1], 0.5 + JITTER[1], validated, name="causal", alpha=0.5),
        create_run(0.7 + JITTER[2], 0.9 + JITTER[2], validated, name="noncausal", alpha=0.5),
    ]
    section = build_first_section(runs)
    expected = (
        "loses to tuned SGD: −0.10" if validated else "no validation set selects the best of 2 contenders"
    )
    assert expected in section.finding
    assert bool(select_metric(runs).select_scores(runs)) == validated


def test_each_seed_makes_its_own_choice():
    runs = [create_run([0.1, 0.2], [0.9, 0.0]), create_run([0.3, 0.4], [0.0, 0.9])]
    assert select_metric(runs).select_scores(runs) == {0: 0.1, 1: 0.4}


def test_failed_networks_are_counted_as_constant_predictions():
    unstable = create_run(
        [0.9] * 8 + [-1e30, 0.9], statuses={8: "collapsed", 9: "diverged"}, name="causal", alpha=0.5
    )
    section = build_first_section([create_run(0.8 + JITTER[0]), unstable])
    row = get_table_rows(section, "methods")[1]
    assert (row["test R²"], row["diverged"], row["collapsed"]) == (pytest.approx(0.72), 1, 1)
    assert "cannot be told apart" in section.finding
    assert labels.format_failure_counts([unstable]) == "1 of 10 final networks collapsed and 1 diverged"


def test_one_seed_gives_no_verdict_and_a_fixed_lr_gives_a_warning():
    section = build_first_section(
        [create_run([0.1], lr=3.0), create_run([0.9], name="noncausal", alpha=0.5, lr=3.0)]
    )
    assert [row["verdict"] for row in get_table_rows(section, "gains")] == ["no verdict"]
    assert "untuned" in section.finding and "one seed" in section.finding


def test_data_sets_are_never_compared_with_each_other():
    runs = [create_run([0.5], settings={"dataset.name": "surface", "dataset.c3": c3}) for c3 in (1.2, 1.7)]
    assert list(labels.group_by_dataset([*runs, create_run([0.5])])) == [
        "the surface (c3 = 1.2)",
        "the surface (c3 = 1.7)",
        "Boston",
    ]


def compute_paper_score(direction, ninths, hidden, lr):
    score = 0.8 + 0.004 * lr
    if direction != "noncausal":
        return score + 0.01 * (ninths < 9) + 0.02 * ((ninths, hidden, lr) == (8, 100, 4))
    return score + 0.05 + 0.03 * (ninths < 8) + 0.04 * ((ninths, hidden, lr) == (2, 150, 3))


def create_mnist_grid(score, blend="sum"):
    rng, runs = np.random.default_rng(1), []
    for cell in product(("causal", "anticausal", "noncausal"), (2, 5, 8, 9), (100, 150), (2.0, 3.0, 4.0)):
        direction, ninths, hidden, lr = cell
        test, train = score(*cell) + rng.normal(0, 5e-4, (2, 5))
        settings = {"dataset.name": "mnist", "model.hidden": hidden}
        options = {"blend": blend} if direction == "noncausal" else {}
        runs.append(
            create_run(test, train, False, (), settings, name=direction, alpha=ninths / 9, lr=lr, **options)
        )
    return runs


def test_the_order_claims_hold_on_a_matching_grid_and_fail_on_its_inverse():
    section = build_first_section(create_mnist_grid(compute_paper_score))
    assert get_claim_statuses(section) == ["holds"] * 8
    assert (
        get_claim_statuses(
            build_first_section(create_mnist_grid(lambda *cell: 1.6 - compute_paper_score(*cell)))
        )[0::2]
        == ["fails"] * 4
    )
    plots = {block.name: block for block in section.blocks if isinstance(block, Plot)}
    assert list(plots) == ["order_by_direction", "order_by_rate", "order_by_width", "heat_maps"]
    for plot in plots.values():
        assert "order α".encode() in render_plot(plot.draw).panels[0]["svg"]


@pytest.mark.parametrize(
    ("claim", "cell", "change"),
    [
        (0, ("noncausal", 9, None, 2), -0.1),
        (1, ("anticausal", 9, None, None), 0.04),
        (2, ("causal", 5, 150, 2), 0.2),
        (3, ("anticausal", 5, 150, 2), 0.05),
        (4, ("causal", None, 100, 3), -0.02),
        (5, ("noncausal", 5, 100, 2), 0.1),
        (6, ("noncausal", 5, None, None), -0.1),
        (7, ("noncausal", 8, 100, 4), -0.04),
    ],
)
def test_each_claim_fails_on_its_own_counterexample(claim, cell, change):
    def score(*point):
        return compute_paper_score(*point) + change * all(
            w in (None, h) for w, h in zip(cell, point, strict=True)
        )

    assert get_claim_statuses(build_first_section(create_mnist_grid(score)))[claim] == "fails"


def test_a_grid_of_noise_upholds_no_claim():
    assert "holds" not in get_claim_statuses(build_first_section(create_mnist_grid(lambda *cell: 0.8)))


def test_claims_about_cells_that_a_sweep_lacks_are_undecided():
    runs = [
        result for result in create_mnist_grid(compute_paper_score) if result.settings["model.hidden"] == 150
    ]
    assert [get_claim_statuses(build_first_section(runs))[claim] for claim in (3, 4, 7)] == ["undecided"] * 3


def create_search_run(compute_error, name, low, high, has_upper_bound=True):
    """Run a real width search on `compute_error(width, seed)` for 20 seeds."""
    settings = {"search.name": "trisection" if name == "paper" else name, "search.rule": name}
    result = create_run(
        0.8 + np.zeros(20), settings=settings | {"search.high": high if has_upper_bound else None}
    )
    for number, seed in result.seeds.items():
        curve = {width: compute_error(width, number) for width in range(low, high + 1)}
        tried = trisection(curve.get, low, high, "paper").evaluated if name == "paper" else curve
        widths = {width: {"score": score, "standard_error": 0.0} for width, score in tried.items()}
        best = min(tried, key=tried.get)
        result.seeds[number] = replace(seed, hidden=best, search=Search(widths, [], best, "", ""))
    return result


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        (lambda width: (width - 10.2) ** 2, ["holds", "holds", "holds"]),  # the paper's own trace
        (lambda width: (width - 5) ** 2, ["holds", "fails", "holds"]),  # the published rule discards 5
        (lambda width: 100 * (width == 1) + (width != 3), ["fails", "holds", "fails"]),
    ],
)
def test_the_trisection_claims(curve, expected):
    def compute_error(width, seed):
        return (1 + seed / 100) * curve(width) + seed * 1e-3 * (width == 8)

    assert (
        get_claim_statuses(
            build_first_section(
                [create_search_run(compute_error, name, 1, 20) for name in ("paper", "exhaustive")]
            )
        )
        == expected
    )


@pytest.mark.parametrize(("best", "verdict"), [(9, "holds"), (20, "fails")])
def test_the_bounds_claims(best, verdict):
    def compute_error(width, seed):
        return abs(width - best)

    section = build_first_section(
        [
            create_search_run(compute_error, "exhaustive", 3, 14, has_upper_bound=False),
            create_search_run(compute_error, "exhaustive", 1, 27),
        ]
    )
    assert get_claim_statuses(section) == [verdict, "holds"]
    assert [row["widths"] for row in get_table_rows(section, "searches")] == [12, 27]


@pytest.mark.parametrize(("score", "seconds", "verdict"), [(0.9, 5.0, "holds"), (0.5, 0.1, "fails")])
def test_the_bayesian_claims(score, seconds, verdict):
    plain, bayesian = create_run(0.7 + JITTER[0]), create_run(score + JITTER[1], name="evidence")
    del bayesian.settings["optimizer.alpha"]
    archive = Archive([])
    archive.cache = {
        plain: Details({"test/r2": [(np.array([250, 500]), np.array([0.6, 0.7]))] * 10}, seconds=1.0),
        bayesian: Details({"test/r2": [(np.array([10, 20]), np.array([0.4, score]))] * 10}, seconds=seconds),
    }
    assert (
        get_claim_statuses(
            papers.build_bayes_section([plain, bayesian], select_metric([plain, bayesian]), archive)
        )
        == [verdict] * 3
    )
    archive.cache[bayesian].seconds = math.nan
    assert (
        get_claim_statuses(
            papers.build_bayes_section([plain, bayesian], select_metric([plain, bayesian]), archive)
        )[2]
        == "undecided"
    )
