"""Groups runs by method and data set, and generates their display names."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import PurePath
from typing import Any

from fracbp.config.optimizer import DIRECTIONS, RULES, BuiltInOptimizerSpec, is_auto, is_ordinary
from fracbp.report.formatting import format_count, format_list, format_order, format_value, number_duplicates
from fracbp.report.records import Run
from fracbp.storage.formats import is_displayed_setting

UsualSchedule = Mapping[str, Any]  # for each varying schedule key, the value that labels omit

_NO_SCHEDULE: UsualSchedule = {}
_DATASET_NAMES = {
    "boston": "Boston",
    "wine": "Wine",
    "mnist": "MNIST",
    "fashion_mnist": "Fashion-MNIST",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "surface": "the surface",
}
# A name that is missing here is displayed unchanged.
_DISPLAY_NAMES = {
    "sgd": "SGD",
    "adam": "Adam",
    "adamw": "AdamW",
    "rmsprop": "RMSprop",
    "anticausal": "anti-causal",
    "noncausal": "non-causal",
    "caputo_adam": "Caputo Adam",
    "caputo_adamw": "Caputo AdamW",
    "grunwald": "Grünwald–Letnikov",
    "evidence": "Bayesian MLP (Laplace)",
    "hmc": "HMC",
    "nesterov": "Nesterov",
    "warmup": "warm-up",
    "lenet": "LeNet",
    "resnet": "ResNet",
    "mlp": "dense network",
}
_VERBS = {
    "better": ("beats", "beat"),
    "worse": ("loses to", "lose to"),
    "equivalent": ("is equivalent to", "are equivalent to"),
    "undecided": ("cannot be told apart from",) * 2,
    "no verdict": ("cannot be judged, on one seed, against",) * 2,
}
_DIGEST_LENGTH = 8
_CAPUTO_OPTIONS = ("alpha", "direction", "blend", "terminal", "eps", "lag")
_WIDTH_SEARCH_OPTIONS = (
    *("low", "high", "bounds", "rule", "resolution", "max_hidden", "tolerance"),
    *("widen_low", "widen_high", "default_hidden"),
)
# The training settings that must be equal for all methods of a comparison.
COMMON_TRAINING_KEYS = (
    *("train.epochs", "train.max_steps"),
    *("train.max_grad_norm", "train.label_smoothing", "train.param_groups"),
)
_SCHEDULE_KEYS = ("train.warmup", "train.schedule")  # part of a method, like its learning rate
_DEFAULTS = {item.name: item.default for item in fields(BuiltInOptimizerSpec)}


def group_runs[Key: Hashable](runs: Iterable[Run], key: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return dict(groups)


def find_varying_keys(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len({run.settings.get(key) for run in runs}) > 1]


def is_gradient_based(run: Run) -> bool:
    return run.is_custom or "optimizer.alpha" in run.settings


def is_fractional(run: Run) -> bool:
    hyperparameters = {key.removeprefix("optimizer."): value for key, value in run.settings.items()}
    return not run.is_custom and not is_ordinary(hyperparameters)


def is_tuned(run: Run) -> bool:
    """Return whether the learning rate is tuned. An optimizer without one counts as tuned."""
    return run.settings.get("optimizer.lr") in ("auto", None)


def has_declared_sides(runs: Sequence[Run]) -> bool:
    return any(run.side for run in runs)


def split_by_side(runs: Sequence[Run]) -> tuple[list[Run], list[Run]]:
    """Split `runs` into contenders and baselines."""
    if has_declared_sides(runs):
        by_side = group_runs(runs, lambda run: run.side)
        return by_side.get("contender", []), by_side.get("baseline", [])
    gradient_runs = [run for run in runs if is_gradient_based(run)]
    contenders = [run for run in gradient_runs if run.is_custom or is_fractional(run)]
    return contenders, [run for run in gradient_runs if run not in contenders]


def is_dense(run: Run) -> bool:
    return run.settings.get("model.name", "mlp") == "mlp"


def get_model_name(run: Run) -> str:
    name = run.settings.get("model.name", "mlp")
    return str(run.settings.get("model._target_") or _DISPLAY_NAMES.get(name, name))


def format_width(run: Run, hidden: str) -> str:
    """Format `hidden` as a number of units for a dense network, else as a width, or as "" without one."""
    if not run.has_width:
        return ""
    return f"{hidden} unit{'s' * (hidden != '1')}" if is_dense(run) else f"width {hidden}"


def get_field_label(run: Run, name: str) -> str:
    """Return the display name of the hyperparameter `name`. A custom rule's `alpha` keeps its name."""
    return "learning rate" if name == "lr" else "α" if name == "alpha" and not run.is_custom else name


def is_effective_setting(run: Run, key: str) -> bool:
    """Return whether `key` is set and can affect `run`. SGD, for example, stores an unused `direction`."""
    settings = run.settings
    group, _, name = key.partition(".")
    if settings.get(key) is None or not is_displayed_setting(key, settings):
        return False
    if group == "search":
        has_search = run.first_seed.search is not None
        return name == "name" or has_search or (bool(run.tuned_fields) and name not in _WIDTH_SEARCH_OPTIONS)
    if group != "optimizer" or run.is_custom or not is_gradient_based(run):
        return True
    if name in _CAPUTO_OPTIONS:
        has_order = settings["optimizer.alpha"] != 1 or settings.get("optimizer.final_alpha") is not None
        return has_order or settings["optimizer.name"] in DIRECTIONS
    return name != "nesterov" or settings.get("optimizer.rule") == "sgd"


def format_setting_value(run: Run, key: str) -> str:
    is_order = key == "optimizer.alpha"
    return format_order(run.alpha) if is_order and run.alpha else format_value(run.settings[key])


def format_setting(run: Run, key: str) -> str:
    """Format the setting `key`, like `α = 2/9`, `10 units`, `momentum=0.9` or `train.epochs=100`."""
    text = format_setting_value(run, key)
    group, _, name = key.partition(".")
    if key in ("model.name", "model._target_"):
        return get_model_name(run)
    if key == "model.hidden":
        return format_width(run, text)
    if name == "_digest_":
        return "model " * (group == "model") + f"code {text.removeprefix('sha256-')[:_DIGEST_LENGTH]}"
    if group != "optimizer":
        return f"{key.removesuffix('.name')}={text}"
    name = get_field_label(run, name)
    if is_auto(text):
        return f"tuned {name}" + f" ({text})" * (text != "auto")
    return {"learning rate": f"learning rate {text}", "α": f"α = {text}"}.get(name, f"{name}={text}")


def get_method_name(run: Run, schedule: UsualSchedule = _NO_SCHEDULE) -> str:
    return run.label or get_optimizer_name(run, schedule)


def get_optimizer_name(run: Run, schedule: UsualSchedule = _NO_SCHEDULE) -> str:
    """Name the optimizer without its numeric hyperparameters, and with any deviation from `schedule`."""
    get_setting = run.settings.get
    name = get_setting("optimizer.name", "")
    if run.is_custom:
        is_ambiguous = name == "custom" or name in _DISPLAY_NAMES.values()
        text, keys = str(get_setting("optimizer._target_")) if is_ambiguous else name, []
    else:
        text, keys = _DISPLAY_NAMES.get(name, name), [key for key in run.settings if _is_variant(run, key)]
    for key in keys:
        option, choice = key.partition(".")[2], get_setting(key)
        if isinstance(choice, str) and not is_auto(choice):
            text += f", {_DISPLAY_NAMES.get(choice, choice)} {option}"
        elif choice:
            text += f" + {_DISPLAY_NAMES.get(option, option)}"
    for key, usual in schedule.items():
        option, choice = key.partition(".")[2], get_setting(key)
        option = _DISPLAY_NAMES.get(option, option)
        if choice != usual and is_gradient_based(run):
            if isinstance(choice, str):
                text += f", {choice} {option}"
            else:
                text += f", {option} {format_value(choice)}" if choice else f", no {option}"
    return text


def _is_variant(run: Run, key: str) -> bool:
    """Return whether `key` is a str or bool option of a built-in optimizer that its name does not imply."""
    group, _, name = key.partition(".")
    if group != "optimizer" or name in ("name", "lr") or name not in _DEFAULTS:
        return False
    value = run.settings[key]
    if name == "momentum":  # Adam always has momentum
        return not str(run.settings.get("optimizer.rule")).startswith("adam")
    is_choice = isinstance(_DEFAULTS[name], str | bool)
    return is_choice and value != _DEFAULTS[name] and value not in run.settings["optimizer.name"].split("_")


def _find_usual_schedule(runs: Sequence[Run]) -> UsualSchedule:
    """Return each varying schedule key's most common value; on a tie, a sentinel, so that all are named."""
    usual = {}
    for key in _SCHEDULE_KEYS:
        common = Counter(run.settings.get(key) for run in runs if is_gradient_based(run)).most_common(2)
        if len(common) > 1:
            usual[key] = common[0][0] if common[0][1] > common[1][1] else object()
    return usual


def _get_order_key(run: Run) -> str:
    return "optimizer.alpha" if run.settings.get("optimizer.order") is None else "optimizer.order"


def get_method_name_with_order(run: Run, schedule: UsualSchedule = _NO_SCHEDULE) -> str:
    if run.label or not is_fractional(run):
        return get_method_name(run, schedule)
    return f"{get_method_name(run, schedule)}, {format_setting(run, _get_order_key(run))}"


def group_by_method(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Group `runs` under their methods' names. A rule whose code was edited is a separate method."""
    schedule = _find_usual_schedule(runs)

    def get_identity(run: Run) -> tuple[Any, ...]:
        code = (run.settings.get(f"optimizer.{key}") for key in ("_target_", "_digest_"))
        return get_method_name(run, schedule), run.side, is_fractional(run) and not run.side, *code

    groups = list(group_runs(runs, get_identity).values())
    versions = group_runs((group[0] for group in groups), lambda run: get_method_name(run, schedule))
    names = []
    for group in groups:
        first_run = group[0]
        base_name = get_method_name(first_run, schedule)
        order_varies = _get_order_key(first_run) in find_varying_keys(group)
        name = base_name if order_varies else get_method_name_with_order(first_run, schedule)
        is_plain = first_run.alpha == 1 and not is_fractional(first_run)
        if is_plain and not first_run.label and first_run.settings["optimizer.name"] not in RULES:
            name += ", α = 1"
        if first_run.is_custom and "optimizer._digest_" in find_varying_keys(versions[base_name]):
            name += f", {format_setting(first_run, 'optimizer._digest_')}"
        names.append(name)
    return dict(zip(number_duplicates(names), groups, strict=True))


def create_run_labels(runs: Sequence[Run]) -> dict[Run, str]:
    """Return a unique label for each run. Pass all runs of a page, so that labels are unique on it."""
    schedule = _find_usual_schedule(runs)
    by_method = group_runs(runs, lambda run: get_method_name(run, schedule))
    shared_keys = [k for k in find_varying_keys(runs) if k.startswith("model.") or k in COMMON_TRAINING_KEYS]
    labels = {}
    for name, group in by_method.items():
        keys = list(dict.fromkeys(find_varying_keys(group) + shared_keys))
        for run in group:
            base_name = name if _get_order_key(run) in keys else get_method_name_with_order(run, schedule)
            parts = [base_name] if len(by_method) > 1 or not keys else []
            order_first = dict.fromkeys([_get_order_key(run)] * (_get_order_key(run) in keys) + keys)
            parts += [format_setting(run, key) for key in order_first if _is_informative(run, key)]
            labels[run] = ", ".join(dict.fromkeys(parts)) or base_name
    return dict(zip(runs, number_duplicates([labels[run] for run in runs]), strict=True))


def _is_informative(run: Run, key: str) -> bool:
    is_implied = key == "model.depth" and isinstance(run.settings.get("model.hidden"), tuple)
    return key != "search.default_hidden" and not is_implied and run.settings.get(key) is not None


def group_by_dataset(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Group `runs` under the names of their data sets or tasks. Only runs in one group are comparable.

    Groups that differ only in a digest are numbered.
    """

    def get_data_key(run: Run) -> tuple[tuple[str, Any], ...]:
        items = (item for item in run.settings.items() if item[0].startswith(("dataset.", "task.")))
        return tuple(item for item in items if item[0] != "dataset.validation")

    groups = group_runs(runs, get_data_key)
    by_name = group_runs((group[0] for group in groups.values()), _get_dataset_name)
    differing = {name: find_varying_keys(first_runs) for name, first_runs in by_name.items()}
    named: dict[tuple[str, object], list[Run]] = {}
    for key, group in groups.items():
        name = _get_dataset_name(group[0])
        differences = [(k, v) for k, v in key if k in differing[name] and v is not None]
        digests = tuple((k, v) for k, v in differences if "digest" in k or "sha256-" in str(v))
        options = [f"{k.partition('.')[2]} = {v}" for k, v in differences if (k, v) not in digests]
        named.setdefault((f"{name} ({', '.join(options)})" if options else name, digests), []).extend(group)
    return dict(zip(number_duplicates([name for name, _ in named]), named.values(), strict=True))


def get_dataset_noun(runs: Iterable[Run]) -> str:
    """Return the word for the groups of `group_by_dataset`. A data set is one kind of task."""
    return "task" if any(run.is_task for run in runs) else "data set"


def _get_dataset_name(run: Run) -> str:
    name, path = run.settings["dataset.name"], run.settings.get("dataset.path")
    if run.is_task:
        return name
    return PurePath(str(path)).name if path else _DATASET_NAMES.get(name, name)


def format_failure_counts(runs: Iterable[Run]) -> str:
    """Return text like `2 of 50 final networks diverged and 1 collapsed`, or "" if none failed."""
    counts = Counter(seed.status for run in runs for seed in run.seeds.values())
    failed = [f"{count} {status}" for status, count in sorted(counts.items()) if status != "ok"]
    if failed:
        failed[0] = failed[0].replace(" ", f" of {format_count(counts.total(), 'final network')} ", 1)
    return format_list(failed)


def list_failed_configs(runs: Sequence[Run], max_count: int) -> list[str]:
    """Label the runs with a failed network. Above `max_count`, group them by a value that always fails."""
    remaining = {run: label for run, label in create_run_labels(runs).items() if run.failed_count}
    descriptions = []
    for key in find_varying_keys(runs) if len(remaining) > max_count else ():
        for value in dict.fromkeys(run.settings.get(key) for run in remaining):
            group = [run for run in runs if run.settings.get(key) == value]
            always_fails = all(run.failed_count == len(run.seeds) for run in group)
            if always_fails and _is_informative(group[0], key) and len(remaining.keys() & group) > 1:
                descriptions.append(f"all {len(group)} with {format_setting(group[0], key)}")
                remaining = {run: label for run, label in remaining.items() if run not in group}
    for run, label in remaining.items():
        descriptions.append(label + f" ({run.failed_count} of {len(run.seeds)} seeds)" * (len(run.seeds) > 1))
    return descriptions


def get_outcome_verb(outcome: str, subject_count: int = 1) -> str:
    """Return the verb phrase for `outcome`, like `beats`, conjugated for `subject_count` subjects."""
    return _VERBS[outcome][subject_count > 1]
