"""The report's sections. Each builder takes the runs on one data set, and returns a section if it applies.

Builders inspect the runs' settings, never an experiment's name, so a user's sweep gets the same report.
"""

import re
from collections.abc import Sequence

from fracbp.report import labels
from fracbp.report.blocks import Section
from fracbp.report.records import Archive, Run
from fracbp.report.sections import common, comparison, control, orders, papers, single, sweep
from fracbp.report.statistics import select_metric
from fracbp.report.tuning import explain_objective


def build_sections(
    runs: Sequence[Run], archive: Archive, margin: float | None = None
) -> dict[str, list[Section]]:
    by_dataset = labels.group_by_dataset(runs)
    return {data: build_dataset_sections(group, archive, margin) for data, group in by_dataset.items()}


def build_dataset_sections(
    runs: Sequence[Run], archive: Archive, margin: float | None = None
) -> list[Section]:
    """Build the sections for `runs` on one data set. The first section's finding is the page's headline."""
    metric = select_metric(runs, margin)
    controls = [section] if (section := control.build_control_section(runs, metric)) else []
    if len(runs) == 1:
        sections = single.build_run_sections(runs[0], archive) + controls
    else:
        candidates = [
            orders.build_order_section(runs, metric, archive)
            or comparison.build_comparison_section(runs, archive, margin),
            papers.build_search_section(runs, metric),
            papers.build_bayes_section(runs, metric, archive),
        ]
        specific = [section for section in candidates if section]
        has_details = any(section.blocks for section in specific)
        sections = [*specific, sweep.build_sweep_section(runs, metric, archive, brief=has_details)]
        if all(run.failed_count == len(run.seeds) for run in runs):
            for section in (sections[0], sections[-1]):
                section.finding = section.summary = f"every run failed: {labels.format_failure_counts(runs)}"
        sections[1:1] = controls
        baseline_sections = common.build_baseline_sections(runs, metric)
        if comparison.has_comparison(sections):  # the page opens with its summary
            for section in (sections[0], *controls, *baseline_sections):
                section.folded = True
        sections += baseline_sections
    sections += common.build_trajectory_sections(runs, archive)
    title_pattern = re.compile(rf"(?<!\w){re.escape(runs[0].objective.title)}(?!\w)")
    for section in sections:
        if any(title_pattern.search(getattr(block, "caption", "")) for block in section.blocks):
            section.footnote = explain_objective(runs[0])
    return sections
