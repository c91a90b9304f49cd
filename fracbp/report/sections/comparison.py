"""The details of one task's comparison of contenders with baselines. `summary` has what opens the page."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from statistics import median, median_low

from fracbp.report import comparison, labels
from fracbp.report.blocks import Block, Cell, Plot, ResultTable, Section
from fracbp.report.formatting import format_count, format_number
from fracbp.report.plots import comparisons
from fracbp.report.records import Archive, Curve, Run, SeedResult
from fracbp.report.sections import common
from fracbp.report.statistics import (
    RELATIVE_MARGIN,
    SPLIT_NAMES,
    Estimate,
    Metric,
    describe_selection_basis,
    select_best_runs,
    select_metric,
)

Methods = dict[str, list[Run]]

_TITLE = "Contenders against the baselines"


def has_comparison(sections: Sequence[Section]) -> bool:
    """Return whether one task's `sections` begin with a comparison of contenders with baselines."""
    return sections[0].title == _TITLE and bool(sections[0].blocks)


def _build_speed_table(
    methods: Methods, baselines: Sequence[Run], metric: Metric, archive: Archive
) -> list[Block]:
    """Count steps to the baseline's error: on `metric`'s split if a final network has no validation set."""
    runs = [run for group in methods.values() for run in group]
    validated = all(f"validation/{runs[0].objective.name}" in archive[run].curves for run in runs)
    split = "validation" if validated else metric.split
    objective = runs[0].training_objective if split == "train" else runs[0].objective
    key, tag = f"{split}_{objective.name}", f"{split}/{objective.name}"
    results = metric.select_results(baselines)
    targets = {number: seed.metrics.get(key, math.nan) for number, seed in results.items()}
    rows: list[list[Cell]] = []
    for name, group in methods.items():
        chosen = select_best_runs(group, metric.seeds)
        curves = {n: common.get_curves_by_seed(run, tag, archive).get(n) for n, run in chosen.items()}
        steps = [
            _count_steps_to_target(targets[number], curve, objective.sign) for number, curve in curves.items()
        ]
        # A tuned order of 1 removes the fractional transform, so costs may differ between seeds.
        costs = [run.seeds[number].step_cost for number, run in chosen.items()]
        cost = max(filter(None, costs), default=(None, None))
        rows.append([name, sum(map(math.isfinite, steps)), _drop_nonfinite(median_low(steps)), *cost])
    headings = ("seeds that reach it", "median steps", "operations", "buffers")
    columns = {"method": ""} | dict.fromkeys(headings, "d")
    caption = (
        f"The steps to reach the best baseline’s final {SPLIT_NAMES[split]} {objective.title} in the same "
        f"seed. Where most of the {len(targets)} seeds never do, there is no median. Operations and buffers "
        "are the optimizer’s arithmetic operations and state values per weight, beyond SGD’s."
    )
    return [ResultTable("speed", caption, columns, rows)]


def _count_steps_to_target(target: float, curve: Curve | None, sign: int) -> float:
    if curve is None:
        return math.inf
    steps, scores = curve
    reached = steps[sign * (target - scores) <= 1e-6 * abs(target)]  # curves are stored in float32
    return int(reached[0]) if len(reached) else math.inf


def _build_budget_blocks(methods: Methods, metric: Metric) -> list[Block]:
    lines, objective = {}, next(iter(methods.values()))[0].objective
    for name, group in methods.items():
        seeds = list(metric.select_results(group).values())
        if len(group) == 1 and len(line := compute_running_best(seeds)) > 1:
            lines[name] = list(map(objective.convert_error, line))
    if not lines:
        return []
    longest = max(map(len, lines.values()))
    counts = sorted({max(1, round(longest / divisor)) for divisor in (8, 4, 2, 1)})
    columns = {"method": ""} | {f"after {count}": "#.4g" for count in counts}
    rows: list[list[Cell]] = [
        [name, *(_drop_nonfinite(line[:count][-1]) for count in counts)] for name, line in lines.items()
    ]
    caption = (
        f"The {objective.superlative} validation {objective.title} so far during tuning, against the number "
        "of candidates tried: the median over the seeds."
    )
    if (fidelity := next(iter(methods.values()))[0].first_seed.candidate_fidelity) < 1:
        caption += (
            f" These candidates trained for {fidelity:.0%} of the steps. The few that then trained in full "
            "are not shown."
        )
    table_caption = (
        "Those validation scores after each number of candidates. They are medians over the seeds, where the "
        "main table has means. A dash means that all candidates so far failed in half of the seeds or more."
    )
    return [
        Plot(
            "budget", caption, partial(comparisons.plot_tuning_progress, content=lines, objective=objective)
        ),
        ResultTable("budget", table_caption, columns, rows, folded=True),
    ]


def compute_running_best(seeds: Sequence[SeedResult]) -> list[float]:
    """Return the median best error after each candidate. A seed with fewer candidates keeps its last best."""
    lines = [list(accumulate(seed.candidates, min)) for seed in seeds if seed.candidates]
    longest = max(map(len, lines), default=0)
    return [median(line[:count][-1] for line in lines) for count in range(1, longest + 1)]


def _drop_nonfinite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def build_comparison_section(
    all_runs: Sequence[Run], archive: Archive, margin: float | None = None
) -> Section | None:
    """Compare contenders with baselines. If they are incomparable, the section has only a finding on why."""
    contenders, baselines = labels.split_by_side(all_runs)
    if not (contenders and baselines):
        return None
    verdict = comparison.compute_verdict(all_runs, margin)
    if not verdict.seeds:
        return Section(_TITLE, verdict.message)
    runs = baselines + contenders
    metric = select_metric(runs, margin)
    methods = labels.group_by_method(runs)
    finding = verdict.message
    contender_count = sum(group[0] in contenders for group in methods.values())
    result = comparison.pair_with_controls(runs, metric).get(best_name := str(verdict.contender))
    if result and verdict.outcome and (contender_count == 1 or verdict.outcome == "better"):
        finding += f"; {comparison.describe_control_comparison(best_name, result, metric)}"
    failed = [name for name, group in methods.items() if metric.have_all_failed(group)]
    blocks: list[Block] = [
        _describe_selection(runs, metric, is_margin_given=margin is not None),
        *(f"Every network of {name} failed, so it loses to each method that trained." for name in failed),
        _build_methods_table(baselines, contenders, methods, metric),
        _build_pair_table(runs, metric),
        *_build_speed_table(methods, baselines, metric, archive),
        common.build_seed_plot(methods, metric),
        *_build_budget_blocks(methods, metric),
    ]
    return Section(_TITLE, finding, blocks, verdict.gist)


def _describe_selection(runs: Sequence[Run], metric: Metric, is_margin_given: bool) -> str:
    basis, margin = describe_selection_basis(runs), f"{metric.margin:.3g}{metric.unit}"
    if metric.is_task:
        margin = format_number(metric.margin, ".3g")
        if not is_margin_given and metric.default_margin is None:
            is_validated = basis.startswith("validation") and metric.split != "train"
            score = f"validation {metric.title}" if is_validated else metric.label
            margin += f", which is {RELATIVE_MARGIN:.0%} of the magnitude of the best baseline’s mean {score}"
    lr_note = "In each seed, every method has its own learning rate, tuned on validation data."
    if not all(map(labels.is_tuned, runs)):
        lr_note = (
            "Not every learning rate was tuned. A method may also rescale the step, so a difference may be "
            "due to a better learning rate: optimizer.lr=auto controls for that."
        )
    return (
        f"{lr_note} "
        + f"Each seed selects the best contender and the best baseline on {basis}. " * bool(basis)
        + f"The equivalence margin is {margin}."
        + common.describe_shared_seeds(runs, metric)
    )


def _build_methods_table(
    baselines: Sequence[Run], contenders: Sequence[Run], methods: Methods, metric: Metric
) -> ResultTable:
    selected = [
        run for side in (baselines, contenders) for run in select_best_runs(side, metric.seeds).values()
    ]
    rows: list[list[Cell]] = []
    for name, group in methods.items():
        side = "contender" if group[0] in contenders else "baseline"
        lr = median_low(seed.lr for seed in metric.select_results(group).values())
        scores = metric.select_scores(group)
        cells = [*common.get_score_cells(scores), median(scores.values()), sum(map(selected.count, group))]
        rows.append([name, side, lr, *cells, *common.count_failures(group)])
    columns = {"method": "", "role": "", "median learning rate": ".4g", **common.get_score_columns(metric)}
    columns |= {"median": metric.format_spec, "seeds that select it": "d"} | common.FAILED_COLUMNS
    caption = (
        "Each method’s mean and median score, in how many seeds it was selected as the best in its role, and "
        "in how many it failed."
    )
    return ResultTable("methods", caption, columns, rows, csv_columns={"side": [row[1] for row in rows]})


def compare_pairs(runs: Sequence[Run], metric: Metric) -> dict[tuple[str, str], tuple[Estimate, str]]:
    """Return the difference and the outcome of each (contender, baseline), corrected for their number."""
    methods, (contender_runs, _) = labels.group_by_method(runs), labels.split_by_side(runs)
    contenders = [name for name, group in methods.items() if group[0] in contender_runs]
    pairs = [(first, second) for first in contenders for second in methods if second not in contenders]
    return {(a, b): comparison.compare_runs(methods[a], methods[b], metric, len(pairs)) for a, b in pairs}


def _build_pair_table(runs: Sequence[Run], metric: Metric) -> ResultTable:
    pairs = compare_pairs(runs, metric)
    rows: list[list[Cell]] = [
        [*names, *common.get_difference_cells(difference, outcome, metric)]
        for names, (difference, outcome) in pairs.items()
    ]
    caption = f"Each contender against each baseline: the paired {common.get_difference_label(metric)}."
    if len(pairs) > 1:
        caption += f" The CIs are corrected for {format_count(len(pairs), 'comparison')}."
    columns = {"method": "", "baseline": "", **common.get_difference_columns(metric)}
    return ResultTable("gains", caption, columns, rows)
