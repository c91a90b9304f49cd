"""Explains the first seed's choice of a learning rate and other hyperparameters, from its candidates."""

import math

from fracbp.report import labels
from fracbp.report.blocks import Cell, ResultTable
from fracbp.report.formatting import (
    format_count,
    format_hidden,
    format_list,
    format_number,
    select_number_format,
)
from fracbp.report.records import Candidate, Details, Run


def explain_objective(run: Run) -> str:
    """Define the metric that tuning optimises, in one sentence."""
    if run.is_task:
        return run.objective.describe_direction()
    if run.deviation is None:
        return "The root Brier score is the RMSE between the class probabilities and the one-hot labels."
    if run.outputs > 1:
        return "The standardised RMSE is in standard deviations of each target."
    return "The RMSE is in the target’s units."


def filter_by_width(width: str, candidates: list[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.width == width]


def _select_score_format(candidates: list[Candidate]) -> str:
    errors = [each.error for each in candidates if not math.isnan(each.error)]
    stable_errors = [each.error for each in candidates if each.is_stable]
    return select_number_format([(error, min(each)) for each in (errors, stable_errors) for error in each])


def explain_tuning(run: Run, details: Details) -> str:
    """State the values that the first seed used, and the reason that its candidates' scores support."""
    width, used = format_hidden(run.first_seed.hidden), run.get_tuned_values(run.first_seed)
    sentences = [f"The final network of seed {next(iter(run.seeds))} used {_format_values(run, used)}."]
    if run.first_seed.tuned is not None and (pilot := details.candidates[0].width) != width:
        count = format_count(len(filter_by_width(pilot, details.candidates)), "candidate")
        sentences.append(
            f"The tuner tried {count} at {labels.format_width(run, pilot)}, and each later width started "
            "from the values chosen for a neighbouring width."
        )
    if details.screened:
        count = format_count(len(details.screened), "candidate")
        sentences.append(f"The tuner first trained {count} on a short schedule, with fewer steps.")
    noun = "full-length candidate" if details.screened else "candidate"
    return " ".join([*sentences, _justify_choice(run, filter_by_width(width, details.candidates), noun)])


def _format_values(run: Run, values: dict[str, float]) -> str:
    parts = [f"{labels.get_field_label(run, name)} {format_number(v, '.3g')}" for name, v in values.items()]
    return format_list(parts)


def _justify_choice(run: Run, candidates: list[Candidate], noun: str) -> str:
    """Compare the candidate that was used with the other `candidates` of its width."""
    objective, used = run.objective, run.get_tuned_values(run.first_seed)
    width = labels.format_width(run, format_hidden(run.first_seed.hidden))
    location, title = f" at {width}" * bool(width), f"validation {objective.title}"
    text = f"Of {format_count(len(candidates), noun)}{location}, "
    if not (finite := [each for each in candidates if not math.isnan(each.error)]):
        return text + "none trained without failure."

    def format_score(candidate: Candidate) -> str:
        return format_number(objective.convert_error(candidate.error), _select_score_format(candidates))

    best = min(finite, key=lambda each: (each.error, each.values != used))
    if len(candidates) == 1:
        return f"That was the only {noun}{location}, with a {title} of {format_score(best)}."
    clause = f"had the {objective.superlative} {title}, {format_score(best)}"
    if best.values == used:
        return text + f"this one {clause}."
    text += f"{_format_values(run, best.values)} {clause}, but "
    if run.first_seed.tuned is None:  # format 1
        return text + "there the final network failed or fitted badly, and was retrained at a lower one."
    if best.is_stable:
        return text + "errors this small count as ties, which the lowest learning rate wins."
    if chosen := [each for each in finite if each.values == used and each.is_stable]:
        return text + (
            f"it was not shown to be stable. The one used had the {objective.superlative} {title} of the "
            f"stable candidates, {format_score(chosen[0])}."
        )
    return text + "it may lie at the edge of stability, which the tuner avoids."


def build_candidate_table(run: Run, candidates: list[Candidate], screened: list[Candidate]) -> ResultTable:
    """List the full-length `candidates`, then the `screened` ones, whose scores have their own column."""
    final = format_hidden(run.first_seed.hidden), run.get_tuned_values(run.first_seed)
    has_stability = any(each.is_stable is not None for each in candidates)
    rows: list[list[Cell]] = []
    for group in (candidates, screened):
        for item in sorted(group, key=lambda item: (item.width != final[0], *item.values.values())):
            is_full_length, score = group is candidates, run.objective.convert_error(item.error)
            flags = ["used"] * (is_full_length and (item.width, item.values) == final)
            rows.append(
                [
                    *[item.width] * run.has_width,
                    *item.values.values(),
                    *[None if is_full_length else score] * bool(screened),
                    score if is_full_length else None,
                    *["yes" if item.is_stable else "no"] * has_stability,
                    ", ".join(flags + ["failed"] * math.isnan(item.error)),
                ]
            )
    title = run.objective.title
    columns = {"width": "s"} if run.has_width else {}
    columns |= {labels.get_field_label(run, name): ".3g" for name in run.tuned_fields}
    columns |= {f"short-schedule {title}": "#.4g"} if screened else {}
    columns[f"validation {title}"] = _select_score_format(filter_by_width(final[0], candidates))
    columns |= ({"stable": ""} if has_stability else {}) | {"outcome": ""}
    return ResultTable("tuning", f"The candidates tried, with their {title}.", columns, rows, folded=True)
