"""The section that compares each contender with its step-size-matched control (`twin`)."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fracbp.report import comparison, labels
from fracbp.report.blocks import Block, Cell, Plot, ResultTable, Section
from fracbp.report.formatting import format_count, format_list
from fracbp.report.plots import training
from fracbp.report.records import Run
from fracbp.report.sections import common
from fracbp.report.statistics import Metric

_DESCRIPTION = (
    "Each step-size-matched control has the seed and the width of its contender. Only a contender that beats "
    "its control benefits from its update direction. A network that failed has no control."
)


def build_control_section(runs: Sequence[Run], metric: Metric) -> Section | None:
    results = comparison.pair_with_controls(runs, metric)
    if not results:
        return None
    # The other columns of `study.twins` are shown as they are.
    records = comparison.build_control_rows(results, metric)
    formats = {"score": metric.format_spec, "twin": metric.format_spec, "seeds": "d", "failed twins": "d"}
    keys = [key for key in records[0] if key not in ("gain", "from", "to", "verdict", "explanation")]
    headings = {"score": metric.axis_label, "twin": "its control", "failed twins": "failed controls"}
    columns = {headings.get(key, key): formats.get(key, "") for key in keys}
    rows: list[list[Cell]] = [
        [*(record[key] for key in keys), *common.get_difference_cells(result.gain, result.outcome, metric)]
        for record, result in zip(records, results.values(), strict=True)
    ]
    caption = f"Each contender against its control: the paired {common.get_difference_label(metric)}."
    if len(results) > 1:
        caption += f" The CIs are corrected for {format_count(len(results), 'comparison')}."
    schedules = {
        name: [(np.array(control.steps), np.array(control.ratios)) for _, control in result.pairs.values()]
        for name, result in results.items()
    }
    draw = partial(
        training.plot_curves, content={"ratio of step norms": schedules}, metrics={}, log_steps=True
    )
    plot_caption = (
        "The schedule that the control replays: the contender’s step norm divided by that of the control’s "
        "optimizer on the same gradients. A line is the median over seeds."
    )
    columns |= common.get_difference_columns(metric)
    explanations = [record["explanation"] for record in records]
    blocks: list[Block] = [
        _DESCRIPTION,
        ResultTable("twins", caption, columns, rows, csv_columns={"explanation": explanations}),
        Plot("schedules", plot_caption, draw),
    ]
    return Section("Step-size-matched control", _describe_controls(results, metric), blocks)


def _describe_controls(results: dict[str, comparison.ControlComparison], metric: Metric) -> str:
    if len(results) == 1:
        [(name, result)] = results.items()
        return comparison.describe_control_comparison(name, result, metric)
    winners = [name for name, result in results.items() if result.outcome == "better"]
    schedule_count = sum(result.explanation == "schedule" for result in results.values())
    verb = labels.get_outcome_verb("better", len(winners))
    controls = "their controls" if len(winners) > 1 else "its control"
    prefix = f"of {len(results)} contenders, {format_list(winners) or 'none'} {verb} {controls}"
    return f"{prefix}, and a step-size schedule alone does as well as {schedule_count} of them"
