"""Explains the choice of a dense network's bins and depth, for the report and the terminal alike."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from fracbp.report.formatting import format_count, format_list, format_number
from fracbp.report.records import Run


def explain_architecture(run: Run) -> list[str]:
    """Return sentences on the first seed's choice and on that of all seeds, or none if nothing was chosen."""
    if (record := run.first_seed.architecture) is None:
        return []
    candidates = format_list([_format_candidate(each) for each in record["candidates"]])
    sentences = [
        f"Seed {next(iter(run.seeds))} chose {_format_architecture(record)}. The validation "
        f"{run.objective.title} is {candidates}. An alternative replaces the first if it is lower "
        f"by more than {format_number(record['margin'], '#.3g')}, the larger of "
        f"{record['min_improvement']:.0%} and {record['min_standard_errors']:g} standard errors "
        "of the difference."
    ]
    counts = Counter(
        _format_architecture(seed.architecture) for seed in run.seeds.values() if seed.architecture
    )
    if len(counts) > 1:
        choices = format_list([f"{count} chose {name}" for name, count in counts.items()])
        sentences.append(f"Of {counts.total()} seeds, {choices}. Set model.bins and model.depth to fix one.")
    elif counts.total() > 1:
        sentences.append(f"All {counts.total()} seeds made the same choice.")
    return sentences


def _format_architecture(record: Mapping[str, Any]) -> str:
    bins = f"with {format_count(record['bins'], 'bin')}" if record["bins"] else "without bins"
    return f"{format_count(record['depth'], 'hidden layer')} {bins}"


def _format_candidate(record: Mapping[str, Any]) -> str:
    error = "infinite" if record["error"] is None else format_number(record["error"], "#.4g")
    return f"{error} for {_format_architecture(record)} (width {record['hidden']})"
