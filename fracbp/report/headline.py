"""The sentences that open the page and end a command's output."""

from collections import defaultdict
from dataclasses import dataclass

from fracbp.report import labels, overall
from fracbp.report.blocks import Section
from fracbp.report.formatting import format_list
from fracbp.report.records import Records
from fracbp.report.sections import sweep
from fracbp.report.sections.comparison import has_comparison

MAX_FINDINGS = 3  # in the headline
MAX_LISTED_FAILURES = 8  # failed configurations that are listed by name


@dataclass(frozen=True)
class Headline:
    finding: str
    title: str  # `finding`, or the first clause of a verdict
    qualifications: str  # the verdict's other clauses
    notes: list[str]  # why there is no overall verdict
    task_findings: list[str]  # a line for each task, if `finding` does not state their numbers
    best_configs: list[str]  # unless `finding` names them
    failures: str


def build_headline(records: Records, by_dataset: dict[str, list[Section]], margin: float | None) -> Headline:
    verdicts = overall.compute_task_verdicts(records.runs, margin) if len(by_dataset) > 1 else {}
    pooled = overall.compute_overall_verdict(verdicts)
    text, notes = _join_findings(by_dataset, records), []
    if pooled.outcome:
        text = pooled.message
    elif any(verdict.outcome for verdict in verdicts.values()):
        notes = [_format_sentence(pooled.message)]
    if len(records.results) < len(records.directories):
        text = f"so far ({len(records.results)} of {len(records.directories)} jobs), {text}"
    finding = _format_sentence(text)
    first_sections = {data: sections[0] for data, sections in by_dataset.items()}
    is_verdict = pooled.outcome or (len(by_dataset) == 1 and has_comparison(*by_dataset.values()))
    title, _, qualifications = text.partition("; ") if is_verdict else (text, "", "")
    task_findings = [
        f"On {data}, {each.finding.partition('; ')[0] if pooled.outcome else each.finding}."
        for data, each in first_sections.items()
        if each.finding not in finding
    ]
    best_configs = [
        f"On {data}, {section.finding}."
        for data, sections in by_dataset.items()
        for section in sections[1:]
        if section.title == sweep.TITLE and section.finding not in finding
    ]
    return Headline(
        finding,
        _format_sentence(title),
        _format_sentence(qualifications),
        notes,
        task_findings,
        best_configs[:MAX_FINDINGS],
        _describe_failures(records),
    )


def _format_sentence(text: str) -> str:
    return text and f"{text[0].upper()}{text[1:]}."


def _join_findings(by_dataset: dict[str, list[Section]], records: Records) -> str:
    datasets_by_finding = defaultdict(list)
    for data, (section, *_) in by_dataset.items():
        finding = section.summary if section.summary and len(by_dataset) > 1 else section.finding
        datasets_by_finding[finding].append(data)
    clauses = [f"on {format_list(data)}, {finding}" for finding, data in datasets_by_finding.items()]
    text = "; ".join(clauses[:MAX_FINDINGS])
    return text + f"; more {labels.get_dataset_noun(records.runs)}s follow below" * (
        len(clauses) > MAX_FINDINGS
    )


def _describe_failures(records: Records) -> str:
    """Describe how many final networks failed, and in which configurations."""
    counts = labels.format_failure_counts(records.runs)
    if not counts or len(records.runs) == 1:
        return counts and f"{counts}."
    by_dataset = labels.group_by_dataset(records.runs)
    failed = [
        label + f" on {data}" * (len(by_dataset) > 1)
        for data, runs in by_dataset.items()
        for label in labels.list_failed_configs(runs, MAX_LISTED_FAILURES)
    ]
    if len(failed) > MAX_LISTED_FAILURES:
        remainder = len(failed) - MAX_LISTED_FAILURES
        failed[MAX_LISTED_FAILURES:] = [f"and {remainder:,} more, which the table of configurations marks"]
    return f"{counts}, in these configurations: {'; '.join(failed)}."
