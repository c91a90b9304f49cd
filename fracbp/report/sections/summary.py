"""The sections that open a comparison's page, and cover all of its tasks."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

from fracbp.report import labels, overall
from fracbp.report.blocks import Block, Cell, Paragraph, Plot, ResultTable, Section, Statistic
from fracbp.report.comparison import Verdict, compute_verdict
from fracbp.report.exports import FAILURE_MARK
from fracbp.report.formatting import format_level, format_list, format_range, number_duplicates
from fracbp.report.plots import comparisons, training
from fracbp.report.plots.comparisons import ForestRow
from fracbp.report.protocol import describe_protocol
from fracbp.report.records import Archive, Curve, Details, Run
from fracbp.report.sections import common, comparison
from fracbp.report.statistics import NO_VERDICT, Estimate, Metric, select_best_runs

_MAX_METHOD_COLUMNS = 6  # more methods become the rows of a table
_MAX_PAIR_ROWS = 12  # of a forest plot
_TIMING_NOTE = (
    "Each method was timed after training, on up to 20 steps of one seed in an ordinary PyTorch loop. To "
    "cancel changes in machine load, its steps alternated with SGD’s: the time shown is the median ratio of "
    "the two, times SGD’s median time. It includes the forward and backward passes, and no evaluation. "
    "Training time is steps × step time."
)


@dataclass(frozen=True)
class ComparedTask:
    """The compared runs on one task or data set."""

    name: str
    file_prefix: str
    methods: dict[str, list[Run]]  # the baselines first
    scores: overall.TaskScores
    verdict: Verdict
    has_plots: bool
    sgd_step_seconds: dict[float, float]  # by the size of the parameters in bytes

    def get_step_seconds(self, details: Details) -> float:
        """Return the time of a step of the run with `details`, or NaN."""
        return details.step_ratio * self.sgd_step_seconds.get(details.parameter_bytes, math.nan)

    @property
    def metric(self) -> Metric:
        return self.scores.metric

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.methods.values() for run in group]


def build_summary_sections(
    runs: Sequence[Run], sections: Mapping[str, list[Section]], archive: Archive, margin: float | None
) -> list[Section]:
    """Return the opening sections, or none unless some task's `sections` compare methods."""
    tasks = []
    for number, (name, task_runs) in enumerate(labels.group_by_dataset(runs).items(), 1):
        if comparison.has_comparison(sections[name]):
            contenders, baselines = labels.split_by_side(task_runs)
            compared = baselines + contenders
            [scores] = overall.compute_task_scores(compared, margin).values()
            prefix, has_plots = (
                common.get_file_prefix(number, len(sections)),
                number <= common.MAX_PLOTTED_DATASETS,
            )
            methods, verdict = labels.group_by_method(compared), compute_verdict(task_runs, margin)
            sgd_seconds = _compute_sgd_step_seconds(compared, archive)
            tasks.append(ComparedTask(name, prefix, methods, scores, verdict, has_plots, sgd_seconds))
    if not tasks:
        return []
    noun, is_single = labels.get_dataset_noun(runs), len(sections) == 1
    results: list[Block]
    if is_single:
        results = [_build_score_table(tasks, noun), _build_pair_forest(tasks[0])]
    else:
        verdicts = overall.compute_task_verdicts(runs, margin)
        pooled = overall.compute_overall_verdict(verdicts)
        results = [_build_score_table(tasks, noun), *_build_task_forest(verdicts, pooled, noun)]
        results.append(_build_verdict_table(verdicts, tasks, pooled, noun))
    by_step = [plot for task in tasks for plot in _build_curve_plots(task, archive, False, is_single)]
    by_time = [plot for task in tasks for plot in _build_curve_plots(task, archive, True, is_single)]
    protocol = describe_protocol({task.name: task.runs for task in tasks}, [task.verdict for task in tasks])
    costs = _build_cost_tables(tasks, noun, archive)
    candidates = [
        Section("Result", blocks=results),
        Section("Learning curves", blocks=[*by_step], footnote=common.BAND_NOTE),
        Section("Cost of a step", blocks=[*costs, *by_time * is_single], footnote=_TIMING_NOTE),
        Section("Methods", blocks=[Paragraph("protocol", protocol)]),
    ]
    if not is_single:
        title = "Learning curves against seconds"
        candidates.append(Section(title, blocks=[*by_time], footnote=_TIMING_NOTE, folded=True))
    return [section for section in candidates if section.blocks]


def _build_matrix(
    name: str,
    caption: str,
    noun: str,
    cells: Mapping[str, Mapping[str, Cell]],
    bold: Collection[tuple[str, str]] = (),
    format_spec: str = "s",
) -> ResultTable:
    """Tabulate `cells`, by task and then method, with the longer dimension as rows.

    `bold` holds (task, method) pairs.
    """
    tasks, methods = list(cells), list(dict.fromkeys(method for row in cells.values() for method in row))
    pairs = [[(task, method) for method in methods] for task in tasks]
    row_names, headings = tasks, [noun, *methods]
    if len(tasks) == 1 or len(methods) > max(_MAX_METHOD_COLUMNS, len(tasks)):
        pairs = [[(task, method) for task in tasks] for method in methods]
        row_names, headings = methods, ["method", *tasks]
    rows: list[list[Cell]] = [
        [row_name, *(cells[task].get(method) for task, method in row)]
        for row_name, row in zip(row_names, pairs, strict=True)
    ]
    bold_cells = [(i, j) for i, row in enumerate(pairs) for j, pair in enumerate(row, 1) if pair in bold]
    first, *others = number_duplicates(headings)
    columns = {first: "", **dict.fromkeys(others, format_spec)}
    return ResultTable(name, caption, columns, rows, bold_cells=bold_cells)


def _build_score_table(tasks: Sequence[ComparedTask], noun: str) -> ResultTable:
    cells, best = {}, set()
    for task in tasks:
        metric, scores = task.metric, task.scores.methods
        title = metric.axis_title if metric.split == "test" else metric.axis_label
        label = f"{task.name}, {title} {'↑' if metric.sign > 0 else '↓'}"
        cells[label] = {
            name: Statistic(each.mean, metric.format_spec, std=each.std, has_failures=each.failure_count > 0)
            for name, each in scores.items()
        }
        best_rank = min((each.rank for each in scores.values() if not math.isnan(each.rank)), default=None)
        best |= {(label, name) for name, each in scores.items() if each.rank == best_rank}
    counts = format_range(len(task.metric.seeds) for task in tasks)
    subject = "test score" if all(task.metric.split == "test" for task in tasks) else "score"
    caption = f"Each method’s {subject}: the mean ± sd over {counts} seeds. The best mean is in bold."
    if counts == "1":
        caption = f"Each method’s {subject} in one seed. The best is in bold."
    if any(each.failure_count for task in tasks for each in task.scores.methods.values()):
        caption += f" {FAILURE_MARK} includes failed seeds."
    return _build_matrix("scores", caption, noun, cells, best)


def _convert_to_estimate(verdict: Verdict) -> Estimate:
    return Estimate(verdict.gain, *verdict.interval)


def _build_pair_forest(task: ComparedTask) -> Plot:
    verdict, metric = task.verdict, task.metric
    pairs = comparison.compare_pairs(task.runs, metric)
    if len(pairs) > _MAX_PAIR_ROWS:
        pairs = {names: pair for names, pair in pairs.items() if names[1] == verdict.baseline}
    several = len({contender for contender, _ in pairs}) > 1
    name = f"{'best contender ' * several}vs {verdict.subjects[1].removeprefix('the ')}"
    rows = [ForestRow(name, _convert_to_estimate(verdict), verdict.outcome or NO_VERDICT, is_verdict=True)]
    if len(pairs) > 1:
        rows += [ForestRow(f"{f'{a} ' * several}vs {b}", *pair) for (a, b), pair in pairs.items()]
    caption = (
        f"The paired differences of {'the contenders' if several else verdict.contender}, positive where a "
        f"contender is better. The verdict, in bold, has a {format_level(verdict.level)} CI."
        + " The others are corrected for the number of pairs."
        * (len(rows) > 1)
    )
    xlabel = common.get_difference_label(metric)
    return Plot(
        "forest", caption, partial(comparisons.plot_forest, rows=rows, margin=metric.margin, xlabel=xlabel)
    )


def _build_task_forest(verdicts: Mapping[str, Verdict], pooled: Verdict, noun: str) -> list[Block]:
    rows = [
        ForestRow(each.task, Estimate(each.mean, each.low, each.high), str(each.verdict.outcome))
        for each in overall.list_task_differences(verdicts)
    ]
    caption = (
        f"Each seed’s best contender against its best baseline, in units of each {noun}’s "
        f"margin and clipped to ±{overall.MAX_MARGINS:g}. It is positive where the contender is better."
    )
    if pooled.outcome:
        rows.append(ForestRow("overall", _convert_to_estimate(pooled), pooled.outcome, is_verdict=True))
        caption += f" The overall row is their mean, with a CI over the {noun}s."
    draw = partial(comparisons.plot_forest, rows=rows, margin=1.0, xlabel="difference (margins)")
    return [Plot("forest", caption, draw)] if rows else []


def _build_verdict_table(
    verdicts: Mapping[str, Verdict], tasks: Sequence[ComparedTask], pooled: Verdict, noun: str
) -> ResultTable:
    specs = {task.name: task.metric.format_spec for task in tasks}
    listed = [*verdicts.items(), *[("overall (margins)", pooled)] * bool(pooled.outcome)]
    rows: list[list[Cell]] = [
        [
            name,
            Statistic(each.gain, f"+{specs.get(name, '.2f')}", each.interval, each.level),
            each.outcome or NO_VERDICT,
            each.margin,
        ]
        for name, each in listed
    ]
    columns = {noun: "", "difference": "s", "verdict": "", "margin": ".3g"}
    caption = f"The differences in the units of each {noun}’s metric, positive where the contender is better."
    if in_percent := [task.name for task in tasks if task.metric.scale == 100]:
        caption += f" On {format_list(in_percent)}, they are in percentage points."
    csv_columns: dict[str, list[Cell]] = {
        "seeds": [each.seeds for _, each in listed],
        "score": [each.score for _, each in listed],
        "contender": [each.methods[0] for _, each in listed],
        "baseline": [each.methods[1] for _, each in listed],
    }
    bold_cells = [(len(rows) - 1, index) for index in range(len(columns))] if pooled.outcome else []
    return ResultTable("verdicts", caption, columns, rows, csv_columns=csv_columns, bold_cells=bold_cells)


def _compute_sgd_step_seconds(runs: Sequence[Run], archive: Archive) -> dict[float, float]:
    """Return the median time of an SGD step over the timed `runs`, for each size of network."""
    timed = (run for run in runs if not math.isnan(archive[run].parameter_bytes))
    by_size = labels.group_runs(timed, lambda run: archive[run].parameter_bytes)
    return {size: median(archive[run].sgd_step_seconds for run in group) for size, group in by_size.items()}


def _collect_curves(
    task: ComparedTask, group: Sequence[Run], tag: str, archive: Archive, timed: bool
) -> list[Curve]:
    """Return the curve of each seed's selected run, against steps or, if `timed`, against seconds."""
    curves = []
    for number, run in select_best_runs(group, task.metric.seeds).items():
        step_size = task.get_step_seconds(archive[run]) if timed else 1
        if (curve := common.get_curves_by_seed(run, tag, archive).get(number)) and not math.isnan(step_size):
            curves.append((step_size * curve[0], curve[1]))
    return curves


def _build_curve_plots(task: ComparedTask, archive: Archive, timed: bool, is_single: bool) -> list[Plot]:
    """Plot every method's metric. A page with one task has room for the training loss too."""
    panels = common.select_curve_panels(task.runs, task.metric, archive)
    content: dict[str, dict[str, list[Curve]]] = {}
    for label, (definition, tag) in reversed(panels.items()):
        lines = {
            name: _collect_curves(task, runs, tag, archive, timed) for name, runs in task.methods.items()
        }
        lines = {
            name: common.scale_curves(c, definition) for name, c in lines.items() if common.has_points(c)
        }
        if lines and (not content or (is_single and not timed)):
            content[label] = lines
    draw = partial(
        training.plot_curves,
        content=dict(reversed(content.items())),
        metrics={label: definition for label, (definition, _) in panels.items()},
        title="" if is_single else task.name,
        xlabel="seconds" if timed else "step",
    )
    name = f"{task.file_prefix}learning_curves{'_seconds' * timed}"
    return [Plot(name, "", draw)] if content and task.has_plots else []


def _build_cost_tables(tasks: Sequence[ComparedTask], noun: str, archive: Archive) -> list[Block]:
    def find_details(task: ComparedTask, group: Sequence[Run]) -> Details:
        measured = (archive[run] for run in select_best_runs(group, task.metric.seeds).values())
        return next((each for each in measured if not math.isnan(each.step_ratio)), Details())

    details = {t.name: {name: find_details(t, group) for name, group in t.methods.items()} for t in tasks}
    if all(math.isnan(each.step_ratio) for row in details.values() for each in row.values()):
        return []
    times = {
        task.name: {name: 1000 * task.get_step_seconds(each) for name, each in details[task.name].items()}
        for task in tasks
    }
    sizes = {
        task: {name: each.state_bytes / each.parameter_bytes for name, each in row.items()}
        for task, row in details.items()
    }
    size_caption = "The size of the optimizer’s state, as a multiple of the size of the trainable parameters."
    return [
        _build_matrix("step_time", "The time of a step, in milliseconds.", noun, times, format_spec="#.3g"),
        _build_matrix("state_size", size_caption, noun, sizes, format_spec=".1f"),
    ]
