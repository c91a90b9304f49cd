"""Checks, groups and starts the trials of gradient optimizers.

The module itself implements the protocol `fracbp.engine.scheduler.Trainer`.
"""

from collections.abc import Sequence
from contextlib import nullcontext

import torch

from fracbp.caching import cache_per_call
from fracbp.config.optimizer import CustomOptimizerSpec, GradientOptimizerSpec
from fracbp.config.trial import Trial
from fracbp.data.loading import load_dataset
from fracbp.engine.backends.selection import group_trials, select_backend
from fracbp.engine.cost_model import (
    count_rows,
    count_step_products,
    count_step_values,
    count_steps,
    count_training_rows,
    estimate_peak_bytes,
    estimate_seconds,
    find_max_width,
    get_batch_size,
    get_max_width,
    get_probe,
    supports_dense_backends,
)
from fracbp.engine.plain_loop import ClosureMode, create_probe_loop, get_capabilities
from fracbp.engine.task_evaluation import check_task
from fracbp.engine.training import GradientTraining, StepNormTraining
from fracbp.engine.trial_group import TrialGroup
from fracbp.errors import attribute_to_user_code, require
from fracbp.models.inspection import ModelProbe, inspect_module
from fracbp.models.losses import select_head
from fracbp.torch_runtime import retain_freed_memory, use_single_thread

__all__ = [
    "check_trial",
    "estimate_seconds",
    "get_max_threads",
    "get_width_limit",
    "group_trials",
    "start_training",
]

MAX_NETWORK_BYTES = 16 * 2**30


def check_trial(trial: Trial) -> None:
    """Raise UserError for anything that would stop `trial`, before training starts."""
    train = trial.train
    require(
        not train.patience or count_rows(trial, "validation"),
        "train.patience needs a validation set: set dataset.validation above 0, or train.patience=0",
    )
    if trial.task is None:
        _check_dataset(trial)
    require(
        estimate_peak_bytes(trial) <= MAX_NETWORK_BYTES,
        f"one network would need {estimate_peak_bytes(trial) / 2**30:.0f} GiB, over the limit of "
        f"{MAX_NETWORK_BYTES // 2**30}: lower model.hidden, model.depth or train.batch_size",
    )
    if trial.task is not None:
        # On a busy machine, waiting for a second thread makes a small network's passes several times slower.
        with use_single_thread() if get_max_threads([trial]) == 1 else nullcontext():
            check_task(trial)
    elif trial.model.name != "mlp":
        _check_last_batch(trial)
    optimizer = trial.optimizer
    if train.param_groups:
        assert isinstance(optimizer, GradientOptimizerSpec)
        with attribute_to_user_code(f"the optimizer {optimizer.name}, under train.param_groups,"):
            create_probe_loop(optimizer, get_probe(trial), ClosureMode.NONE)
    if isinstance(optimizer, CustomOptimizerSpec) and not optimizer.is_rule:
        capabilities = get_capabilities(optimizer, get_probe(trial))
        require(
            capabilities.follows_schedule or not (train.warmup or train.schedule != "constant"),
            f"{optimizer.code.target} ignores param_groups[...]['lr'], so the schedule would have no effect: "
            "read lr from each parameter group at every step, or set train.schedule=constant train.warmup=0",
        )


def _check_dataset(trial: Trial) -> None:
    dataset, train = load_dataset(trial.data), trial.train
    require(
        select_head(dataset, train.loss) == "softmax" or not train.label_smoothing,
        "train.label_smoothing needs classes and the cross-entropy loss: drop it",
    )
    require(
        not train.augments or len(dataset.input_shape) == 3,
        f"train.crop and train.flip need images, but a sample has the shape {dataset.input_shape}: drop them",
    )


def get_width_limit(trial: Trial) -> int:
    """Return the greatest width that fits in memory. A module's size is unknown until it is built."""
    if trial.model.name != "mlp":  # only search.max_hidden limits a user's module
        return trial.model.max_hidden
    return find_max_width(trial, lambda wider: estimate_peak_bytes(wider) <= MAX_NETWORK_BYTES)


def _check_last_batch(trial: Trial) -> None:
    rows, size = count_training_rows(trial), get_batch_size(trial)
    last_batch = rows % size or size
    require(
        last_batch > 1 or _can_train_on_one_row(get_probe(trial)),
        f"train.batch_size={size} leaves a batch of one of the {rows} training samples, on which "
        f"model={trial.model.label} cannot train: change train.batch_size",
    )


@cache_per_call
def _can_train_on_one_row(probe: ModelProbe) -> bool:
    """Return whether the model can train on a batch of one row. Batch normalisation cannot."""
    inspect_module(probe)  # reports the faults that do not depend on the batch size
    isolated = probe.create_module()
    try:
        isolated.backpropagate([part[:1] for part in probe.batch])
    except Exception:
        return False
    return True


_VALUES_PER_THREAD = 200_000  # with fewer, transfers between cores cost more than parallelism saves
_TWO_THREAD_PRODUCTS = 6_000_000  # matrix products this large parallelise well, however few the values
_ADVANCE_SECONDS = 0.25  # per call of `advance`, on one CPU core
_GPU_SPEEDUP = 800  # for MLPs; other modules may be bound by kernel launches


def get_max_threads(trials: Sequence[Trial]) -> int:
    min_threads = 2 if sum(map(count_step_products, trials)) >= _TWO_THREAD_PRODUCTS else 1
    return max(min_threads, sum(map(count_step_values, trials)) // _VALUES_PER_THREAD)


def start_training(trials: Sequence[Trial], device: torch.device) -> GradientTraining:
    """Create the `TrialGroup`, its backend and its training, which takes no step until `advance`."""
    retain_freed_memory()
    trial_group = TrialGroup(trials, device)
    # The stored role "shadow" marks a trial that records step norms: see `fracbp.jobs.ablation`.
    training_class = StepNormTraining if trials[0].role == "shadow" else GradientTraining
    return training_class(trial_group, select_backend(trial_group), _count_steps_per_advance(trials, device))


def _count_steps_per_advance(trials: Sequence[Trial], device: torch.device) -> int:
    widest = max(trials, key=get_max_width)
    step_seconds = len(trials) * estimate_seconds(widest) / count_steps(widest)
    if device.type == "cuda":
        step_seconds /= _GPU_SPEEDUP if supports_dense_backends(widest) else _GPU_SPEEDUP / 20
    return max(1, min(1000, int(_ADVANCE_SECONDS / step_seconds)))
