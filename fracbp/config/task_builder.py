"""Builds the specification of a `Task`, computes its default settings, and finds those it would ignore."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fracbp.config.data import Split
from fracbp.config.defaults import get_generic_defaults, get_task_defaults
from fracbp.config.fingerprint import compute_digest, get_fingerprint
from fracbp.config.job import JobSpec
from fracbp.config.loader import flatten_settings
from fracbp.config.task import TaskSpec
from fracbp.config.user_code import Options, UserCode
from fracbp.data.task_data import count_task_rows, load_task_data
from fracbp.errors import attribute_to_user_code, require
from fracbp.randomness import RandomStream
from fracbp.tasks.base import Task

_SPLIT_KEYS = ("dataset.test", "dataset.validation")
_DEFAULT_HIDDEN = 16


def create_task_spec(source: Task | UserCode, target: str | None = None) -> TaskSpec:
    """Return the spec of a task, or of the one that the function `source` returns.

    Args:
        target: The dotted name under which a `Task` object was imported.
    """
    task: Any = source
    options: Options = ()
    if isinstance(source, UserCode):
        target, options = source.target, source.options
        with attribute_to_user_code(target), RandomStream(0).activate():
            task = source()
    require(isinstance(task, Task), f"{target} returns a {type(task).__name__}: return a fracbp.Task")
    datasets = load_task_data(task, 0)
    fingerprint = get_fingerprint(task)  # it covers the data, which the function may have read from a file
    if target and target.startswith(
        "fracbp.tasks."
    ):  # its behaviour identifies it, whatever its internal names
        fingerprint = fingerprint._replace(source=compute_digest(target))
    code = UserCode(target or task.name, options, fingerprint.source, task, task, fingerprint)
    settings = flatten_settings(task.settings)
    test, validation = map(settings.get, _SPLIT_KEYS)
    return TaskSpec(task.name, test, validation, code=code, has_validation_set=len(datasets) == 3)


def compute_task_recipe(spec: TaskSpec) -> dict[str, Any]:
    """Return the values of ${recipe:KEY} for a task: its own `settings`, and defaults for the others."""
    task, parameter = spec.definition, spec.definition.width_parameter
    default_hidden = parameter.default if parameter and type(parameter.default) is int else _DEFAULT_HIDDEN
    row_count = None if task.data is None else count_task_rows(spec, Split())["train"]
    recipe = get_task_defaults(row_count, default_hidden)
    if spec.has_validation_set:
        recipe["search.repeats"] = 1
    settings = flatten_settings(task.settings)
    for key in settings:
        allowed = [*recipe, *_SPLIT_KEYS]
        require(key in allowed, f"{spec.subject} has {key} in its settings: use one of {', '.join(allowed)}")
    # A default batch size is raised where it would leave a batch of one, which batch normalisation rejects.
    settings["train.adjust_batch_size"] = bool(row_count) and "train.batch_size" not in settings
    return get_generic_defaults(row_count or 1) | recipe | settings  # the first, for `optimizer=auto`


def find_ignored_settings(spec: JobSpec, given_keys: Iterable[str]) -> dict[str, str]:
    """Return the reason for each setting of a task's job that would have no effect."""
    assert spec.task is not None
    task, train, search = spec.task.definition, spec.train, spec.search
    given = {*given_keys, *flatten_settings(task.settings)}
    own_keys = {key for key in given if key.partition(".")[0] in ("dataset", "model")}
    reasons = dict.fromkeys(sorted(own_keys - {*_SPLIT_KEYS, "model.hidden"}), "has its own model and data")
    changed = {
        "train.loss": train.loss != "auto",
        "train.label_smoothing": train.label_smoothing,
        "train.crop": train.crop,
        "train.flip": train.flip,
    }
    reasons |= {key: "has its own loss and data" for key, is_changed in changed.items() if is_changed}
    if spec.task.has_validation_set:
        keys = [
            key
            for key, value in zip(_SPLIT_KEYS, (spec.task.test, spec.task.validation), strict=True)
            if value is not None
        ]
        reasons |= dict.fromkeys(
            keys + ["search.repeats"] * (search.repeats > 1), "has its own validation and test sets"
        )
    if task.data is None and "train.batch_size" in given:
        reasons["train.batch_size"] = "has no data"
    if not spec.has_width:
        names = ("low", "high", "rule", "max_hidden", "default_hidden", "resolution", "tolerance")
        keys = [key for key in (f"search.{name}" for name in names) if key in given]
        keys += ["model.hidden"] * (spec.model.hidden is not None) + ["search"] * (
            "search" in given and search.name != "none"
        )
        reasons |= dict.fromkeys(keys, "has a model without an integer parameter hidden")
    if "search.bounds" in given:
        reasons["search.bounds"] = "takes its bounds from search.default_hidden"
    return reasons


def remove_width_search(spec: JobSpec) -> JobSpec:
    """Record that a model without a width is not searched, so that stored settings describe the job."""
    return spec if spec.has_width else replace(spec, search=replace(spec.search, name="none"))
