"""Tests the papers' claims on width search (Wang et al., Shen et al.) and Bayesian training (Zeng & Ran)."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import fmean, median

import numpy as np

from fracbp.report import labels
from fracbp.report.blocks import Block, Cell, Claim, Claims, Plot, ResultTable, Section
from fracbp.report.formatting import format_count, format_list, format_number
from fracbp.report.plots import training
from fracbp.report.records import Archive, Curve, Run, Search, SeedResult
from fracbp.report.sections import common
from fracbp.report.statistics import (
    ClaimStatus,
    Metric,
    can_select_best,
    combine_statuses,
    estimate_jackknife,
    estimate_proportion,
    find_most_selected,
)
from fracbp.storage.metrics import MetricDefinition

MIN_SUCCESS_RATE = 0.75  # "finds the best width" means: in more than this fraction of seeds
MIN_EXPLAINED_VARIANCE = 0.8  # "roughly a parabola" means: one explains more than this fraction
MAX_TRAINING_FRACTION = 7 / 20  # of exhaustive search's trainings
MIN_TIME_RATIO = 2  # a time has no confidence interval, so it must differ by this factor

Searches = dict[int, Search]  # by seed


def build_search_section(runs: Sequence[Run], metric: Metric) -> Section | None:
    varied = labels.find_varying_keys(runs)
    if not varied or any(not key.startswith("search.") for key in varied):
        return None
    by_run = {run: {n: s.search for n, s in run.seeds.items() if s.search} for run in runs}
    exhaustive = [run for run in runs if run.settings["search.name"] == "exhaustive" and by_run[run]]
    if not exhaustive or not all(by_run.values()) or all(run.failed_count == len(run.seeds) for run in runs):
        return None
    full_run = max(exhaustive, key=lambda run: len(_get_first(by_run[run]).widths))
    run_labels = _create_search_labels(runs, by_run)
    reference = by_run[full_run]
    widths = sorted(set.intersection(*(set(search.widths) for search in reference.values())))
    errors = np.array([[search.widths[width]["score"] for width in widths] for search in reference.values()])
    # A failed width is plotted and fitted at the highest finite error.
    errors = np.nan_to_num(errors, nan=max(errors[np.isfinite(errors)], default=0.0))

    objective = full_run.objective
    published = next((run for run in runs if run.settings.get("search.rule") == "paper"), None)
    bounded = next((run for run in exhaustive if _uses_rule_bounds(run) and run is not full_run), None)
    blocks: list[Block] = []
    parabola = interval = None
    if published and len(widths) > 3:
        parabola = objective.convert_error(np.polyval(np.polyfit(widths, errors.mean(0), 2), widths))
        claims = _check_trisection_claims(by_run[published], reference, widths, errors, objective)
        caption = f"The claims of Wang, Xu, Li & Feng: {common.format_claim_counts(claims)}."
        blocks.append(Claims("claims_trisection", caption, claims))
    if bounded:
        interval = min(_get_first(by_run[bounded]).widths), max(_get_first(by_run[bounded]).widths)
        claims = _check_bounds_claims(by_run[bounded], reference, objective)
        caption = f"The claims of Shen et al.: {common.format_claim_counts(claims)}."
        blocks.append(Claims("claims_bounds", caption, claims))

    by_evidence = "probability" in _get_first(reference).widths[widths[0]]
    score = "minus log evidence" if by_evidence else f"validation {objective.title}"
    chosen = {run_labels[run]: [_get_width(seed) for seed in run.seeds.values()] for run in runs}
    draw = partial(
        training.plot_error_by_width,
        widths=widths,
        errors=objective.convert_error(errors),
        chosen=chosen,
        parabola=parabola,
        interval=interval,
        label=score,
    )
    blocks += [
        _build_search_table(by_run, run_labels, full_run, score, metric),
        Plot("error_by_width", f"The {score} of every width, and where each search ends.", draw),
    ]
    plotted = [run for run in runs[: common.MAX_LINES] if (s := run.first_seed.search) and s.rounds]
    for index, run in enumerate(plotted):
        search, width = _get_first(by_run[run]), _get_width(run.first_seed)
        path = partial(
            training.plot_width_search, search=search, chosen=width, label="width", objective=objective
        )
        caption = f"The path of {run_labels[run]} in seed {next(iter(run.seeds))}: {search.reason}."
        blocks.append(Plot(f"path_{index + 1}", caption, path))

    main_run = published or bounded or next(run for run in runs if run is not full_run)
    hits = _match_best_widths(by_run[main_run], reference)
    section = Section("Width searches", blocks=blocks)
    section.finding = (
        f"{run_labels[main_run]} finds the best of {len(widths)} widths "
        f"in {sum(hits)} of {format_count(len(hits), 'seed')}, "
        f"trying {_count_mean_widths(by_run[main_run]):.3g}{' on average' * (len(hits) > 1)}"
    )
    if section.claims:
        section.finding += f"; of the paper’s claims, {common.format_claim_counts(section.claims)}"
    return section


def _get_width(seed: SeedResult) -> int:
    assert isinstance(seed.hidden, int)  # a width search never selects a list
    return seed.hidden


def _get_first(searches: Searches) -> Search:
    return next(iter(searches.values()))


def _count_mean_widths(searches: Searches) -> float:
    return fmean(len(search.widths) for search in searches.values())


def _match_best_widths(searches: Searches, reference: Searches) -> list[bool]:
    return [search.best == reference[seed].best for seed, search in searches.items() if seed in reference]


def _uses_rule_bounds(run: Run) -> bool:
    get_setting = run.settings.get
    bounds = get_setting("search.low"), get_setting("search.high"), get_setting("search.bounds", "rules")
    return bounds == (None, None, "rules") and not run.is_task  # whose bounds follow from its default width


def _create_search_labels(runs: Sequence[Run], by_run: dict[Run, Searches]) -> dict[Run, str]:
    run_labels = {}
    for run in runs:
        tried = _get_first(by_run[run]).widths
        run_labels[run] = f"exhaustive search of [{min(tried)}, {max(tried)}]"
        if run.settings["search.name"] != "exhaustive":
            is_published = run.settings.get("search.rule") == "paper"
            run_labels[run] = "the published rule" if is_published else "the bracket rule"
    return run_labels if len(set(run_labels.values())) == len(runs) else labels.create_run_labels(runs)


def _check_success_rate(text: str, hits: Sequence[bool], *notes: str) -> Claim:
    estimate = estimate_proportion(hits)
    interval = f" (95% CI {estimate.low:.0%} to {estimate.high:.0%})" * (estimate.n > 1)
    seed_count = format_count(estimate.n, "seed")
    evidence = f"true in {sum(hits)} of {seed_count}{interval}; the criterion is over {MIN_SUCCESS_RATE:.0%}"
    return Claim(text, estimate.check_exceeds(MIN_SUCCESS_RATE), [evidence, *notes])


def _describe_regret(searches: Searches, reference: Searches, objective: MetricDefinition) -> str:
    def get_best_score(search: Search) -> float:
        return objective.convert_error(search.widths[search.best]["score"])

    seeds = [seed for seed in searches if seed in reference]
    scores = ([get_best_score(side[seed]) for seed in seeds] for side in (searches, reference))
    error, best = (format_number(fmean(values or [math.nan])) for values in scores)
    subject = f"{objective.superlative} {objective.title}"
    return f"{subject} found: {error} on average, against {best} over every width"


def _check_trisection_claims(
    rule: Searches, reference: Searches, widths: list[int], errors: np.ndarray, objective: MetricDefinition
) -> list[Claim]:
    def compute_r2(curve: np.ndarray) -> float:
        residual = curve - np.polyval(np.polyfit(widths, curve, 2), widths)
        return float(1 - residual.var() / curve.var()) if curve.var() else 0.0

    fit = estimate_jackknife(errors, compute_r2, 2)
    curvature = estimate_jackknife(errors, lambda curve: float(np.polyfit(widths, curve, 2)[0]), 2)
    interval = f" ({max(fit.low, 0):.0%} to {min(fit.high, 1):.0%})" * (not math.isnan(fit.low))
    direction = "upward" if objective.convert_error(curvature.mean) > 0 else "downward"
    evidence = (
        f"the best parabola opens {direction}, and explains "
        f"{fit.mean:.0%}{interval} of the mean curve’s variance; "
        f"the criterion is over {MIN_EXPLAINED_VARIANCE:.0%}"
    )
    status = combine_statuses([fit.check_exceeds(MIN_EXPLAINED_VARIANCE), curvature.check_exceeds()])
    hits = _match_best_widths(rule, reference)
    is_cheap = [len(search.widths) <= MAX_TRAINING_FRACTION * len(widths) + 1e-9 for search in rule.values()]
    return [
        Claim(f"{objective.subject} against width is roughly a parabola.", status, [evidence]),
        _check_success_rate(
            "Trisection finds the best width.", hits, _describe_regret(rule, reference, objective)
        ),
        _check_success_rate(
            "It needs no more than 7 trainings for every 20 of exhaustive search.",
            is_cheap,
            f"widths tried: {_count_mean_widths(rule):.3g} on average, against {len(widths)}",
        ),
    ]


def _check_bounds_claims(bounded: Searches, reference: Searches, objective: MetricDefinition) -> list[Claim]:
    seeds = [seed for seed in bounded if seed in reference]
    return [
        _check_success_rate(
            "The heuristic bounds contain the width that the wider search finds.",
            [reference[seed].best in bounded[seed].widths for seed in seeds],
            _describe_regret(bounded, reference, objective),
        ),
        _check_success_rate(
            "It takes fewer trainings.",
            [len(bounded[seed].widths) < len(reference[seed].widths) for seed in seeds],
            f"widths tried: {_count_mean_widths(bounded):.3g}, against {_count_mean_widths(reference):.3g}",
        ),
    ]


def _build_search_table(
    by_run: dict[Run, Searches], run_labels: dict[Run, str], full_run: Run, score: str, metric: Metric
) -> ResultTable:
    rows: list[list[Cell]] = []
    for run, searches in by_run.items():
        hits = _match_best_widths(searches, by_run[full_run])
        gain = metric.estimate_gain(metric.get_scores(run), metric.get_scores(full_run), len(by_run) - 1)
        trainings = fmean(seed.training_count for seed in run.seeds.values())
        selected = (search.widths.get(_get_width(run.seeds[n]), {}) for n, search in searches.items())
        error = fmean(metrics.get("score", math.nan) for metrics in selected)
        error = run.objective.convert_error(error)
        hit_count = f"{sum(hits)} of {len(hits)}"
        row: list[Cell] = [run_labels[run], _count_mean_widths(searches), trainings, hit_count, error]
        gain_cells = common.get_difference_cells(gain, metric.classify_gain(gain), metric)
        if run is full_run:
            gain_cells = [None, "reference"]
        rows.append([*row, metric.compute_mean(run), *gain_cells])
    score += " in the search" * (score == metric.axis_label)
    columns = {"search": "", "widths": ".3g", "trainings": ".1f", "finds the best": "", score: ".4g"}
    caption = (
        "Each search’s cost and result, as means over seeds. A width takes one training for each fold "
        f"and learning rate. The difference in {metric.label} is from exhaustive search."
    )
    columns |= {metric.axis_label: metric.format_spec} | common.get_difference_columns(metric)
    return ResultTable("searches", caption, columns, rows)


def build_bayes_section(runs: Sequence[Run], metric: Metric, archive: Archive) -> Section | None:
    gradient = [run for run in runs if labels.is_gradient_based(run)]
    bayesian = labels.group_runs((run for run in runs if run not in gradient), labels.get_method_name)
    if not (gradient and bayesian):
        return None
    baseline = "BP" if {labels.get_optimizer_name(run) for run in gradient} == {"SGD"} else "gradient descent"
    groups = {baseline: gradient} | bayesian
    if not all(map(can_select_best, groups.values())):
        return None
    best_runs = {name: find_most_selected(group)[0] for name, group in groups.items()}
    scores = {name: metric.select_scores(group) for name, group in groups.items()}

    blocks = _build_surface_plots(best_runs, archive)
    by_outcome = defaultdict(list)
    for index, name in enumerate(bayesian, 1):
        gain = metric.estimate_gain(scores[name], scores[baseline], len(bayesian))
        by_outcome[metric.classify_gain(gain)].append(name)
        evidence = (
            f"{common.get_difference_label(metric)}: {metric.format_gain(gain)}, {metric.classify_gain(gain)}"
        )
        claims = [
            Claim(f"It fits more closely than {baseline}.", metric.get_claim_status(gain), [evidence]),
            _check_fewer_steps(best_runs[name], best_runs[baseline], baseline, metric, archive),
            _check_longer_time(best_runs[name], best_runs[baseline], baseline, archive),
        ]
        caption = f"Zeng & Ran’s claims, for {name}: {common.format_claim_counts(claims)}."
        blocks.append(Claims(f"claims_bayes_{index}", caption, claims))
    blocks += [f"{name}: {note}" for name, run in best_runs.items() for note in _summarize_notes(run)]
    blocks.append(_build_bayes_table(groups, best_runs, metric, archive))
    curves_by_name = {name: _get_metric_curves(run, metric, archive) for name, run in best_runs.items()}
    if content := {name: c for name, c in curves_by_name.items() if common.has_points(c)}:
        draw = partial(
            training.plot_curves,
            content={metric.axis_label: content},
            metrics={metric.axis_label: metric},
            log_steps=True,
        )
        blocks.append(Plot("bayes_curves", f"Learning curves. {common.BAND_NOTE}", draw))

    summary = ", and ".join(
        f"{format_list(methods)} {labels.get_outcome_verb(outcome, len(methods))} {baseline}"
        for outcome, methods in by_outcome.items()
    )
    means = [f"{metric.format_score(fmean(scores[m].values()))} for {m}" for m in (*bayesian, baseline)]
    finding = f"{summary}: the {metric.label} is {format_list(means)}"
    return Section("Bayesian training against back-propagation", finding, blocks, summary)


def _build_surface_plots(best_runs: dict[str, Run], archive: Archive) -> list[Block]:
    fits = {name: predictions for name, run in best_runs.items() if (predictions := archive[run].predictions)}
    if not fits or any(fit.inputs is None for fit in fits.values()):
        return []
    draw = partial(training.plot_surfaces, fits=fits)
    return [Plot("surfaces", "The true surface, and the first seed’s fits.", draw)]


def _summarize_notes(run: Run) -> list[str]:
    noted = [(number, seed.notes) for number, seed in run.seeds.items() if seed.notes]
    count = f"{len(noted)} of {format_count(len(run.seeds), 'seed')} have a warning"
    return [f"{count}; that of seed {number} reads: {' '.join(notes)}" for number, notes in noted[:1]]


def _get_metric_curves(run: Run, metric: Metric, archive: Archive) -> list[Curve]:
    return common.scale_curves(archive[run].curves.get(common.get_curve_tag(metric), []), metric)


def _count_steps_to_level(curve: Curve, level: float, metric: Metric) -> float:
    steps, values = curve
    return float(min(steps[metric.sign * (values - level) >= 0], default=math.inf))


def _check_fewer_steps(
    run: Run, baseline: Run, baseline_name: str, metric: Metric, archive: Archive
) -> Claim:
    text = f"It converges in fewer steps than {baseline_name}."
    curves, reference = (
        dict(zip(side.seeds, side_curves, strict=True)) if len(side_curves) == len(side.seeds) else {}
        for side in (run, baseline)
        for side_curves in [_get_metric_curves(side, metric, archive)]
    )
    steps = [
        [_count_steps_to_level(side[seed], reference[seed][1][-1], metric) for side in (curves, reference)]
        for seed in curves
        if seed in reference and len(reference[seed][1])
    ]
    if not steps:
        return Claim(text, ClaimStatus.UNDECIDED, ["the runs have no curves to compare"])
    is_faster = [first < second for first, second in steps]
    first, second = (f"{median(side):g}".replace("inf", "never") for side in zip(*steps, strict=True))
    seed_count = format_count(len(is_faster), "seed")
    evidence = [
        f"median steps to reach {baseline_name}’s last {metric.label}: {first}, against {second}",
        f"fewer in {sum(is_faster)} of {seed_count}; the criterion is significantly over half",
        f"a step here is a trajectory of {leapfrog_steps} gradient steps"
        if (leapfrog_steps := run.settings.get("optimizer.leapfrog_steps"))
        else "a step here is a Levenberg–Marquardt step",
    ]
    return Claim(text, estimate_proportion(is_faster).check_exceeds(0.5), evidence)


def _check_longer_time(run: Run, baseline: Run, baseline_name: str, archive: Archive) -> Claim:
    text = f"It takes longer than {baseline_name}."
    seconds, baseline_seconds = archive[run].seconds, archive[baseline].seconds
    if not (seconds > 0 and baseline_seconds > 0):
        return Claim(text, ClaimStatus.UNDECIDED, ["the runs have no times to compare"])
    status = ClaimStatus.UNDECIDED
    ratio = max(seconds / baseline_seconds, baseline_seconds / seconds)
    if min(len(run.seeds), len(baseline.seeds)) > 1 and ratio > MIN_TIME_RATIO:
        status = ClaimStatus.HOLDS if seconds > baseline_seconds else ClaimStatus.FAILS
    evidence = (
        f"seconds per network: {seconds:.2g}, against {baseline_seconds:.2g}; the criterion is a factor of 2"
    )
    return Claim(text, status, [evidence])


def _build_bayes_table(
    groups: dict[str, list[Run]], best_runs: dict[str, Run], metric: Metric, archive: Archive
) -> ResultTable:
    def compute_mean(run: Run, name: str) -> float:
        return fmean(seed.metrics.get(f"{metric.split}_{name}", math.nan) for seed in run.seeds.values())

    rows: list[list[Cell]] = [
        [
            name,
            *common.get_score_cells(metric.select_scores(group)),
            compute_mean(best_runs[name], "log_likelihood"),
            100 * compute_mean(best_runs[name], "coverage"),
            archive[best_runs[name]].seconds,
            *common.count_failures(group),
        ]
        for name, group in groups.items()
    ]
    extra_columns = {"log-likelihood": ".2f", "95% coverage (%)": ".1f", "seconds": ".2g"}
    columns = {"method": "", **common.get_score_columns(metric), **extra_columns, **common.FAILED_COLUMNS}
    caption = "Means over seeds. Networks that train together share their time."
    return ResultTable("bayes", caption, columns, rows)
