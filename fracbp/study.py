"""The results of a run, a sweep or a comparison, for Python and notebooks.

It reads only stored records, and runs no code that the directory names. Only `get_state_dict` needs torch.
"""

__lazy_modules__ = ["fracbp.report.html", "fracbp.report.sections"]

import csv
import html
import io
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import pandas as pd

from fracbp.errors import UserError, require
from fracbp.report import comparison, labels, overall
from fracbp.report.comparison import Verdict, build_verdict_rows
from fracbp.report.formatting import format_count
from fracbp.report.html import compose_page, write_page, write_report
from fracbp.report.reading import read_records
from fracbp.report.records import Archive, Records, Run
from fracbp.report.sections import build_sections
from fracbp.report.statistics import check_margin, group_selectable_runs, select_metric
from fracbp.report.widths import pool_seed_curves
from fracbp.storage.directory import JobEntry
from fracbp.storage.job_list import read_sweep
from fracbp.storage.metrics import MetricSet
from fracbp.storage.models import extract_state_dict, get_model_filename, load_model
from fracbp.storage.result import TRIALS_FILE, flatten_metrics
from fracbp.storage.tables import collect_trial_rows, write_rows

__all__ = ["Study", "Verdict"]


class Study:
    """The results of a run, a sweep or a comparison. A notebook displays a study as its report.

    Attributes:
        jobs: A DataFrame with a row for each job: the varied settings, its status, its mean metrics, and the
            first seed's width and learning rate.
        trials: `trials.csv` as a DataFrame.
        folder: The output directory, or `None` for results in memory.
        margin: The equivalence margin, which is writable. `None` means 0.3
            percentage points of accuracy, 0.01 of R², or the margin of a task's metric.
    """

    def __init__(self, folder: Path, margin: float | None = None) -> None:
        check_margin(margin)
        self.folder: Path | None = folder
        self.margin = margin
        self._records = read_records(folder)
        self._archive = Archive(self._records.problems)
        self._report_directory: Path | None = None
        self._model_contents: dict[Path, bytes] = {}  # of the saved models, if `folder` is None
        varied, entries = _list_entries(self._records)
        self.trials = _read_trial_table(self._records, entries, varied)
        self.jobs = pd.DataFrame([_build_job_row(self._records, entry, varied) for entry in entries])

    @classmethod
    def open(cls, folder: Path | str, margin: float | None = None) -> Self:
        """Open the directory of a run, of a sweep, or of several."""
        return cls(Path(folder).absolute(), margin)

    @classmethod
    def open_in_memory(cls, folder: Path | str, margin: float | None = None) -> Self:
        """Read everything that the study needs into memory, so that `folder` can be deleted."""
        study = cls.open(folder, margin)
        study._archive.read_all(study._records.runs)
        paths = [path for run in study._records.runs for path in study._list_model_paths(run).values()]
        study._model_contents = {path: path.read_bytes() for path in paths if path.is_file()}
        study.folder = None
        return study

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """A `Verdict` for each data set or task, under its name."""
        return overall.compute_task_verdicts(self._records.runs, self.margin)

    @property
    def verdict(self) -> Verdict:
        """The verdict on the only task, or the overall verdict on six or more, in units of margins.

        Without one, `outcome` is None and `message` says why.
        """
        return _combine_verdicts(self.verdicts)

    @property
    def verdict_table(self) -> pd.DataFrame:
        """`verdicts` as a DataFrame."""
        verdicts = self.verdicts
        extra_columns = [
            {
                "level": each.level,
                "median gain": each.median_gain,
                "contender failures": each.failures[0],
                "baseline failures": each.failures[1],
            }
            for each in verdicts.values()
        ]
        return pd.DataFrame(build_verdict_rows(verdicts)).assign(**pd.DataFrame(extra_columns))

    @property
    def scores(self) -> pd.DataFrame:
        """The mean test scores, as a DataFrame of methods by tasks."""
        return self._tabulate_scores(lambda score: score.mean)

    @property
    def median_scores(self) -> pd.DataFrame:
        """The medians over seeds, arranged like `scores`."""
        return self._tabulate_scores(lambda score: score.median)

    @property
    def failure_counts(self) -> pd.DataFrame:
        """The numbers of seeds whose final network failed, arranged like `scores`."""
        return self._tabulate_scores(lambda score: score.failure_count)

    @property
    def ranks(self) -> pd.DataFrame:
        """The rank of each of `scores` within its task. The best is 1, and ties share their average rank."""
        return self._tabulate_scores(lambda score: score.rank)

    @property
    def pooled_widths(self) -> pd.DataFrame:
        """The smallest sufficient `width` on the seeds' mean validation curve, and the largest, `max_width`.

        It has a row for each configuration whose width was searched in two seeds or more.
        """
        rows = [
            (data, label, *curve.sufficient_range, max(curve.seed_counts.values()))
            for data, runs in labels.group_by_dataset(self._records.runs).items()
            for run, label in labels.create_run_labels(runs).items()
            if (curve := pool_seed_curves(run))
        ]
        return pd.DataFrame(rows, columns=["data", "configuration", "width", "max_width", "seeds"])

    def _tabulate_scores(self, get_value: Callable[[overall.MethodScore], float]) -> pd.DataFrame:
        by_task = overall.compute_task_scores(self._records.runs, self.margin)
        columns = {
            task: {name: get_value(score) for name, score in scores.methods.items()}
            for task, scores in by_task.items()
        }
        return pd.DataFrame(columns).rename_axis(index="method", columns="task")

    def compare_methods(self, first: str, second: str, task: str | None = None) -> Verdict:
        """Return the verdict on `first` against `second`, without a correction for multiple comparisons.

        Args:
            first, second: Two methods, as the index of `scores` names them.
            task: The name of a task or data set. Without it, several tasks give an overall verdict.
        """
        by_task = labels.group_by_dataset(self._records.runs)
        if task is not None:
            by_task = {task: _select_choice("task", task, by_task, _list_task_aliases)}
        methods = {name: group_selectable_runs(runs) for name, runs in by_task.items()}
        known = {name: name for groups in methods.values() for name in groups}
        first, second = (
            _select_choice(parameter, name, known, lambda _: [])
            for parameter, name in (("first", first), ("second", second))
        )
        require(first != second, f"first and second are both {first!r}: give two different methods")
        verdicts = {
            name: comparison.compute_pair_verdict(groups, first, second, self.margin)
            if first in groups and second in groups
            else Verdict(None, f"{name} lacks {first} or {second}")
            for name, groups in methods.items()
        }
        return _combine_verdicts(verdicts)

    @property
    def twins(self) -> pd.DataFrame:
        """A DataFrame that compares each contender with its step-size-matched control (`twin`).

        It has a row per contender and data set. `explanation` is `direction` if the contender is better than
        the control, and `schedule` if the control is as good.
        """
        rows = []
        for data, runs in labels.group_by_dataset(self._records.runs).items():
            metric = select_metric(runs, self.margin)
            rows += [
                {"data": data} | row
                for row in comparison.build_control_rows(comparison.pair_with_controls(runs, metric), metric)
            ]
        return pd.DataFrame(rows)

    def get_state_dict(
        self, label: str | None = None, task: str | None = None, seed: int | None = None
    ) -> dict[str, Any]:
        """Return a final network's weights on the CPU, for your module's `load_state_dict`.

        Those of `model=mlp` fit `nn.Sequential(nn.Linear(…), activation, nn.Linear(…), …)`, which takes
        scaled features. `save_model=true` saves the first seed's network, and `save_model=all` every seed's.

        Args:
            label: The method's label, a configuration's label in the report, or its `job` in `jobs`.
            task: The name of the task or data set. Like `label`, it is needed only if there are several.
            seed: The default is the first seed.
        """
        root, by_task = self._records.root, labels.group_by_dataset(self._records.runs)
        runs = _select_choice("task", task, by_task, _list_task_aliases)

        def list_aliases(run: Run) -> list[str | None]:
            return [run.label, *(directory.relative_to(root).as_posix() for directory in run.directories)]

        by_label = {name: run for run, name in labels.create_run_labels(runs).items()}
        run = _select_choice("label", label, by_label, list_aliases)
        paths = self._list_model_paths(run)
        seed = next(iter(paths)) if seed is None else seed
        require(seed in list(paths), f"seed={seed!r} is unknown: use one of {', '.join(map(str, paths))}")
        status, path = run.seeds[seed].status, paths[seed]
        trained = [str(number) for number, result in run.seeds.items() if result.status == "ok"]
        remedy = f"use one of the seeds {', '.join(trained)}" if trained else "no seed has one"
        require(status == "ok", f"seed {seed} {status}, so it has no saved model: {remedy}")
        if not (path in self._model_contents if self.folder is None else path.is_file()):
            stored = self._records.results[path.parent]["settings"]
            needed = "true" if seed == stored["seed"] else "all"
            if stored["save_model"] == "all" or (stored["save_model"] and needed == "true"):
                raise UserError(f"{path} is missing: restore it, or train again in a new directory")
            raise UserError(
                f"the model of seed {seed} was not saved: "
                f"train again with save_model={needed}" + ", in a new directory" * (self.folder is not None)
            )
        return extract_state_dict(load_model(path, self._model_contents.get(path)))

    def _list_model_paths(self, run: Run) -> dict[int, Path]:
        """Return the path of each seed's model, whether or not it exists."""
        paths = {}
        for directory in run.directories:
            seeds = [record["seed"] for record in self._records.results[directory]["replicates"]]
            for seed in seeds:
                path = directory / get_model_filename(seed, seeds[0])
                if seed not in paths or path in self._model_contents or path.is_file():  # jobs may overlap
                    paths[seed] = path
        return paths

    def report(self) -> Path:
        """Write the HTML report and return its path, in a new temporary directory if `folder` is None."""
        if self.folder is not None:
            return write_report(self.folder, margin=self.margin).path
        if self._report_directory is None or not self._report_directory.is_dir():
            self._report_directory = Path(tempfile.mkdtemp(prefix="fracbp-report-"))
        return write_page(self._report_directory, self._records, self._archive, margin=self.margin).path

    def __repr__(self) -> str:
        by_data = build_sections(self._records.runs, self._archive, self.margin)
        size = f"{format_count(len(self.jobs), 'job')} and {format_count(len(self.trials), 'network')}"
        lines = [f"Study of {size}, in {self.folder or 'memory'}"]
        if len(by_data) > 1 and any(each.outcome for each in self.verdicts.values()):
            message = self.verdict.message
            lines.append(f"  {message[0].upper()}{message[1:]}.")
        lines += [f"  On {data}, {sections[0].finding}." for data, sections in by_data.items()]
        lines += [f"  {line}" for line in self._records.problems + self._records.unfinished]
        lines += [f"  {line}" for line in self._records.superseded]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        """Return the report in an iframe, which isolates its styles from the notebook's. Write no file."""
        text = compose_page(self._records, self._archive, margin=self.margin).html
        style = "width: 100%; height: 40rem; border: 0; resize: vertical"
        return f'<iframe sandbox="allow-downloads" style="{style}" srcdoc="{html.escape(text)}"></iframe>'


def _combine_verdicts(verdicts: Mapping[str, Verdict]) -> Verdict:
    return overall.compute_overall_verdict(verdicts) if len(verdicts) > 1 else next(iter(verdicts.values()))


def _list_task_aliases(runs: list[Run]) -> list[str | None]:
    return [runs[0].settings["dataset.name"]]


def _select_choice[Choice](
    parameter: str,
    name: str | None,
    choices: Mapping[str, Choice],
    list_aliases: Callable[[Choice], list[str | None]],
) -> Choice:
    """Return the only choice with the key or alias `name`. None matches every choice."""
    matches = [key for key in choices if key == name] or [
        key for key, choice in choices.items() if name is None or name in list_aliases(choice)
    ]
    problem = "is needed" if name is None else f"{name!r} is {'ambiguous' if matches else 'unknown'}"
    listed = ", ".join(map(repr, matches or choices))
    require(len(matches) == 1, f"{parameter} {problem}: give {parameter}= one of {listed}")
    return choices[matches[0]]


def _list_entries(records: Records) -> tuple[list[str], list[JobEntry]]:
    """Return the keys that a sweep varies, and its jobs."""
    with suppress(OSError, UserError, KeyError, TypeError):  # `records.problems` reports a bad sweep.json
        return read_sweep(records.root)
    return [], [JobEntry(directory, number) for number, directory in enumerate(records.directories)]


def _read_trial_table(records: Records, entries: list[JobEntry], varied: list[str]) -> pd.DataFrame:
    finished = [entry for entry in entries if entry.directory in records.results]
    text = io.StringIO()
    try:
        if records.root in records.results:
            text.write((records.root / TRIALS_FILE).read_text(encoding="utf-8"))
        else:
            write_rows(text, *collect_trial_rows(records.root, finished, varied))
        text.seek(0)
        return pd.read_csv(text, keep_default_na=False, na_values=[""], low_memory=False)
    except (OSError, ValueError, csv.Error) as error:
        records.problems.append(f"a {TRIALS_FILE} is missing or damaged, so study.trials is empty: {error}")
        return pd.DataFrame()


def _build_job_row(records: Records, entry: JobEntry, varied: list[str]) -> dict[str, Any]:
    row: dict[str, Any] = {"job": entry.directory.relative_to(records.root).as_posix()}
    row |= entry.get_override_values(varied)
    result = records.results.get(entry.directory)
    if result is None:
        return row | {"status": "failed" if entry.error_file.exists() else "unfinished"}
    settings = result["settings"]
    row |= {key: settings[key] for key in varied if key in settings}  # parsed values, not override strings
    row |= {
        "label": settings.get("label"),
        "side": settings.get("side"),
        "dataset": settings["dataset.name"],
        "optimizer": settings["optimizer.name"],
        "status": result["status"],
        "seeds": len(result["replicates"]),
        "hidden": result["hidden"],
        "lr": result["lr"],
        **flatten_metrics(result["metrics"]),
        "validation_error": result["validation_error"],
    }
    if task := result["data"].get("task"):
        objective = MetricSet.from_record(task).objective
        row |= {
            "task": task["name"],
            f"validation_{objective.name}": objective.convert_error(result["validation_error"]),
        }
    return row
