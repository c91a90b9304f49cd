"""The Python API: `fracbp.run`, `sweep`, `compare` and `load`. See docs/python.md."""

import json
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from numbers import Number
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeGuard

from torch import Tensor

from fracbp.config import validation
from fracbp.config.builder import Builder, build_job_spec, read_experiment_grid
from fracbp.config.job import JobSpec
from fracbp.config.loader import flatten_settings, list_group_options
from fracbp.config.revisions import REVISION_KEY
from fracbp.config.user_code import restore_import_path
from fracbp.errors import UserError, require
from fracbp.jobs import execution
from fracbp.jobs.sweep import (
    JobSetting,
    PlannedJob,
    Sweep,
    add_user_contender,
    describe_error,
    expand_grid,
    format_directory_name,
    plan_jobs,
)
from fracbp.report import build_report
from fracbp.rules import Rule
from fracbp.rules.fields import (
    get_hyperparameters,
    get_rule_name,
    get_tunable_ranges,
    list_unset_hyperparameters,
)
from fracbp.storage.directory import Job
from fracbp.storage.formats import read_protocol
from fracbp.storage.signals import StopRequested
from fracbp.study import Study
from fracbp.tasks.base import Task
from fracbp.torch_runtime import isolate_torch_state

Settings = Mapping[str, Any]
Directory = str | PathLike[str]

STANDARD_BASELINES = {
    "SGD": {"method": "sgd"},
    "Nesterov SGD": {"method": "sgd_nesterov"},
    "AdamW": {"method": "adamw"},
}
COMPARISON_SETTINGS = {"experiment": "compare"}  # supplies seeds, budget, twins and width, but not methods


def run(settings: Settings | None = None, folder: Directory | None = None) -> Study:
    """Train one job, and return its `Study`.

    Args:
        settings: A dict with the command's keys and values. `optimizer`, `model`, `dataset` and `task`
            also accept your own objects.
        folder: The output directory. A second call resumes the first. If None, nothing stays on disk.

    Example:
        study = fracbp.run({"dataset": "wine", "repeats": 5})
    """
    flat_settings = _normalize_settings(settings)
    if read_experiment_grid(flat_settings, is_multirun=False):
        return sweep({}, flat_settings, folder)

    def train_job(root: Path) -> None:
        spec = build_job_spec(flat_settings, Builder(read_protocol(root)))
        job = Job(root, spec=spec)
        with execution.open_job(job):
            execution.initialize_and_train_job(job)
            if spec.report and folder is not None:
                build_report(root)

    return _create_study(train_job, folder)


def sweep(
    grid: Mapping[str, Iterable[Any]], settings: Settings | None = None, folder: Directory | None = None
) -> Study:
    """Train a job for each combination of the values in `grid`, and return their `Study`.

    Args:
        grid: A list of values for each key that varies.
        settings: As for `run`, common to all jobs.
        folder: As for `run`. With more values and the same directory, only the new jobs are trained.

    Example:
        study = fracbp.sweep({"optimizer.alpha": [0.5, 1]}, {"dataset": "wine"})
    """
    flat_settings = _normalize_settings(settings)
    values_by_key = read_experiment_grid(flat_settings)
    for key, values in _normalize_settings(grid).items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        require(is_list, f"the grid gives {key} no list: write it like {{{key!r}: [a, b]}}")
        values_by_key[key] = values.tolist() if isinstance(values, Tensor) else list(values)
    jobs = [
        flat_settings | dict(zip(values_by_key, values, strict=True))
        for values in expand_grid(values_by_key.values())
    ]
    jobs = add_user_contender(jobs)
    return _create_study(
        lambda root: _train_sweep(root, jobs, list(values_by_key), folder is not None), folder
    )


def compare(
    contenders: Mapping[str, Any],
    settings: Settings | None = None,
    baselines: Mapping[str, Any] | None = None,
    folder: Directory | None = None,
) -> Study:
    """Tune and train each method on the same seeds, and return a `Study` with a `verdict`.

    Args:
        contenders: The methods to evaluate, by label. A method is a rule, a `torch.optim` class, the name
            of a built-in optimizer or method, or a dict of settings. The learning rate is tuned together
            with each `tunable` hyperparameter for which the rule's constructor was given no value. A name
            tunes a fractional optimizer's order, or what the default baseline of that name tunes. A dict
            tunes only the hyperparameters that it sets to `auto`.
        settings: As for `run`, common to all methods. A `suite`, or a list under `dataset` or `task`, gives
            a verdict for each item: a name, an `(X, y)` tuple, a `Task`, or a dict of settings with that key.
        baselines: A dict like `contenders`. The default is SGD, SGD with Nesterov momentum, and AdamW.
        folder: As for `run`. With more contenders and the same directory, only the new ones are trained.

    Example:
        print(fracbp.compare({"mine": MyRule()}, {"dataset": "wine"}).verdict)
    """
    common: dict[str, Any] = COMPARISON_SETTINGS | _normalize_settings(settings)
    for key in ("optimizer", "method", "label", "side"):
        require(key not in common, f"{key} differs by method: give it among the contenders or the baselines")
    sides = {"contender": contenders, "baseline": STANDARD_BASELINES if baselines is None else baselines}
    stored_protocol = {} if folder is None else read_protocol(Path(folder).expanduser())
    is_before_revision_4 = str(common.get(REVISION_KEY) or stored_protocol.get(REVISION_KEY)) in ("2", "3")
    jobs = []
    for side, methods in sides.items():
        require(
            isinstance(methods, Mapping) and methods,
            f"compare needs a dict of one {side} or more: write it like {{'mine': MyRule(), 'Adam': 'adam'}}",
        )
        for label, method in methods.items():
            method_settings = _get_method_settings(method, is_before_revision_4)
            jobs.append(common | method_settings | {"label": label, "side": side})
    for label in contenders:
        require(label not in sides["baseline"], f"{label} names a contender and a baseline: rename one")
    varied = ["label"]
    if "suite" in common:
        require("task" not in common, "suite lists the tasks: drop it, or drop task")
        common["task"] = read_experiment_grid({"suite": common["suite"]}).get("task")
    for key in ("dataset", "task"):
        listed = common.get(key)
        if _is_task_list(listed, key):
            require(listed, f"{key}=[] lists nothing: give one item or more")
            tasks: list[dict[str, Any]] = [
                _normalize_settings(each) if isinstance(each, Mapping) else {key: each} for each in listed
            ]
            for each in tasks:
                require(
                    each.keys() & {"dataset", "task"}, f"a dict in the list needs the key {key!r}: add it"
                )
            jobs = [{name: job[name] for name in job if name != key} | each for each in tasks for job in jobs]
            varied = [name for name in ("dataset", "task") if any(name in each for each in tasks)] + varied
    return _create_study(lambda root: _train_sweep(root, jobs, varied, folder is not None), folder)


def load(folder: Directory) -> Study:
    """Return the `Study` of the run or sweep in the directory `folder`, finished or not.

    It reads only the stored records, and never imports or runs code that they name.

    Example:
        trials = fracbp.load("outputs/wine").trials
    """
    return Study.open(Path(folder).expanduser())


def _normalize_settings(settings: Settings | None) -> dict[str, Any]:
    if settings is None:
        return {}
    is_dict = isinstance(settings, Mapping) and all(isinstance(key, str) for key in settings)
    require(is_dict, "settings are a dict with the command's keys: write them like {'train.epochs': 10}")
    return {key.lstrip("+"): value for key, value in flatten_settings(settings).items()}


def _is_task_list(value: Any, key: str) -> TypeGuard[list[Any]]:
    """Return whether `value` lists several tasks or data sets. `[X, y]` and `[train, test]` are one."""
    return isinstance(value, list) and (
        key == "task" or all(isinstance(item, str | Mapping | tuple) for item in value)
    )


def _get_method_settings(method: Any, is_before_revision_4: bool) -> dict[str, Any]:
    if isinstance(method, Mapping):
        return _normalize_settings(method)
    if isinstance(method, Rule) or (isinstance(method, type) and issubclass(method, Rule)):
        names = _list_tuned_names(method, is_before_revision_4)
        return {"optimizer": method} | {f"optimizer.{name}": "auto" for name in names}
    is_standard_baseline = isinstance(method, str) and {"method": method} in STANDARD_BASELINES.values()
    if is_standard_baseline and not is_before_revision_4:
        return {"method": method}
    if isinstance(method, str) and f"tuned_{method}" in list_group_options("method"):
        return {"method": f"tuned_{method}"}
    if not isinstance(method, str) or method in list_group_options("optimizer"):
        return {"optimizer": method}
    validation.check_choice(
        "optimizer", method, sorted({*list_group_options("optimizer"), *list_group_options("method")})
    )
    return {"method": method}


def _list_tuned_names(rule: Rule | type[Rule], is_before_revision_4: bool) -> list[str]:
    """Return the unset `tunable` hyperparameters of `rule`. Earlier revisions also tuned a passed default."""
    if not isinstance(rule, Rule):
        return [item.name for item in fields(rule) if "range" in item.metadata]
    if not is_before_revision_4:
        return list_unset_hyperparameters(rule)
    values = get_hyperparameters(rule)
    return [name for name, field in get_tunable_ranges(rule).items() if values[name] == field.default]


def _create_study(train: Callable[[Path], None], folder: Directory | None) -> Study:
    try:
        with isolate_torch_state(), restore_import_path():
            if folder is not None:
                root = Path(folder).expanduser().absolute()
                train(root)
                return Study.open(root)
            with TemporaryDirectory(prefix="fracbp-") as temporary:
                train(Path(temporary))
                return Study.open_in_memory(Path(temporary))
    except StopRequested as stop:
        if stop.received != signal.SIGINT:
            signal.raise_signal(stop.received)  # the checkpoint is saved, so the signal may take effect
        raise KeyboardInterrupt from None


def _train_sweep(root: Path, jobs: Sequence[dict[str, Any]], varied: list[str], is_persistent: bool) -> None:
    """Train `jobs` in `root`. Unless `is_persistent`, skip the report: the study builds one on demand."""
    builder = Builder(read_protocol(root))
    batch = [[JobSetting(key, f"{key}={_format_value(job[key])}", job[key]) for key in job] for job in jobs]

    def build_spec(number: int, settings: Sequence[JobSetting]) -> JobSpec:
        return build_job_spec({each.key: each.value for each in settings}, builder)

    def get_job_directory(plan: PlannedJob, number: int) -> Path:
        return root / format_directory_name(number, plan.overrides, varied, digits=len(str(len(jobs) - 1)))

    plans = plan_jobs(batch, build_spec, varied)
    planned_sweep = Sweep(root, varied, report=is_persistent and plans[0].spec.report)
    with planned_sweep.lock:
        for look_jobs in planned_sweep.iterate_looks(planned_sweep.admit_jobs(plans, get_job_directory)):
            errors = planned_sweep.train_jobs_locally(look_jobs)
        planned_sweep.write_summaries()
    if errors:
        job, error = errors[0]
        remedy = (
            "Call it again to retry them" if is_persistent else "Pass folder= to keep the other jobs' results"
        )
        raise UserError(
            f"{len(errors)} of {len(plans)} jobs failed. {remedy}. "
            f"{job.directory.name}: {describe_error(error)}"
        ) from error


def _format_value(value: Any) -> str:
    """Format `value` as on a command line, for directory names and `trials.csv`."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        is_plain = all(isinstance(item, str | Number) for item in value)
        return f"[{','.join(map(str, value))}]" if is_plain else "custom"
    if isinstance(value, dict):  # such as `train.param_groups`
        with suppress(TypeError, ValueError):
            return json.dumps(value, separators=(",", ":"))
    if isinstance(value, str | Number | PathLike):
        return str(value)
    if isinstance(value, Rule):
        return get_rule_name(value)
    if isinstance(value, Task):
        return value.name
    named = getattr(value, "func", value)  # of a functools.partial
    return getattr(named, "__name__", type(named).__name__)
