"""Identifies user code by its behaviour, and decides which stored version each job continues.

A few measurements detect what the source cannot show, such as a replaced weights file or a changed library.
Their inputs and names are part of the stored format.

A digest in a job's settings names one version of its code. Code with the source and the behaviour of a stored
version takes that version's digests, and any other code gets digests that are new to the directory. Settings,
trial keys and reports therefore distinguish versions by digest alone.
"""

__lazy_modules__ = ["fracbp.storage.migrations.format_2"]

import inspect
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fracbp.config.fingerprint import compute_digest
from fracbp.config.job import JobSpec
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import CustomOptimizerSpec
from fracbp.data.loading import load_dataset
from fracbp.data.task_data import BatchReader, Rows, load_task_data
from fracbp.engine.task_evaluation import compute_batch_metrics
from fracbp.errors import attribute_to_user_code
from fracbp.jobs.job import get_checked_width
from fracbp.jobs.model_selection import get_initial_optimizer
from fracbp.models.building import Signature
from fracbp.models.isolated_module import IsolatedModule
from fracbp.models.objectives import SupervisedObjective, TaskObjective
from fracbp.randomness import RandomStream
from fracbp.rules import Rule, Step
from fracbp.rules.analysis import is_elementwise
from fracbp.storage.formats import Settings
from fracbp.storage.identity import (
    CODE_GROUPS,
    TOLERANCE,
    Identity,
    Measurements,
    are_values_close,
    compute_job_key,
    list_digests,
    read_identities,
    remove_digests,
    select_group,
)
from fracbp.storage.migrations.format_2 import Candidate, check_reproduction
from fracbp.storage.result import RESULT_FILE

_ROW_COUNT = 8
_STEP_COUNT = 12
_WEIGHT_SHAPE = (6, 5)
_LEARNING_RATE = 0.05
_PERTURBATION = 1e-6  # relative; stands for the rounding of another processor
_PROJECTION_LENGTH = 4093  # a prime, so that the projections do not align with the rows of a tensor


class IdentityProbe:
    """Measures each distinct model and optimizer of one call once."""

    def __init__(self) -> None:
        self._measurements: dict[object, Measurements] = {}

    def identify_code(self, spec: JobSpec) -> dict[str, Identity]:
        """Return the identity of each group of `spec` that holds user code."""
        identities = {}
        dtype = getattr(torch, spec.train.dtype)
        if spec.model.code is not None:
            model = replace(spec.model, hidden=get_checked_width(spec))
            signature, rows = Signature.from_dataset(load_dataset(spec.dataset)), _create_rows(spec)
            inputs = [model.hidden, list(signature), rows.round(3).tolist()]
            measure = partial(_measure_model, model, signature, rows, dtype)
            identities["model"] = self._identify_group(spec, "model", inputs, measure)
        if spec.task is not None:
            objective = TaskObjective(replace(spec.model, hidden=get_checked_width(spec)), spec.task)
            measure = partial(_measure_task, objective, dtype)
            identities["task"] = self._identify_group(spec, "task", [objective.model.hidden], measure)
        if isinstance(spec.optimizer, CustomOptimizerSpec):
            measure = partial(_measure_optimizer, spec, dtype)
            identities["optimizer"] = self._identify_group(spec, "optimizer", [], measure)
        return identities

    def _identify_group(
        self, spec: JobSpec, group: str, inputs: list[object], measure: Callable[[float], Measurements]
    ) -> Identity:
        settings, code = spec.get_settings(), getattr(spec, group).code
        options = remove_digests(select_group(settings, group))
        for key in ("optimizer.lr", "optimizer.name", "model.hidden"):
            options.pop(key, None)
        conditions = compute_digest(json.dumps([options, spec.train.dtype, inputs], sort_keys=True))
        cache_key = conditions, *(each.definition for each in code.walk())
        if cache_key not in self._measurements:
            with attribute_to_user_code(f"the {group} {code.target}"), RandomStream(0).activate():
                first = measure(1.0)
            with attribute_to_user_code(f"the {group} {code.target}"), RandomStream(0).activate():
                second = measure(1.0 + _PERTURBATION)
            # Numbers that are unseeded, or that amplify rounding, would differ for unchanged code.
            self._measurements[cache_key] = {
                name: values
                for name, values in first.items()
                if are_values_close(values, second.get(name, []), TOLERANCE / 4)
            }
        return Identity(list_digests(settings, group), conditions, self._measurements[cache_key])


def _create_rows(spec: JobSpec) -> np.ndarray:
    """Return flat inputs: the first rows, or fixed values where training would standardise the rows."""
    dataset = load_dataset(spec.dataset)
    if dataset.standardise:
        return np.random.RandomState(0).rand(_ROW_COUNT, dataset.inputs.shape[1])
    return np.array(dataset.inputs[:_ROW_COUNT], dtype=np.float64)


def _measure_model(
    model: ModelSpec, signature: Signature, rows: np.ndarray, dtype: torch.dtype, scale: float
) -> Measurements:
    """Measure the initial module, and its outputs in evaluation mode."""
    module = IsolatedModule(
        SupervisedObjective(model, signature), 0, dtype, torch.device("cpu")
    ).module.eval()
    inputs = torch.from_numpy(rows if signature.integer_inputs else rows * scale).to(dtype)
    return _measure_state(module) | {"outputs": _summarise_tensor(module(signature.reshape_inputs(inputs)))}


def _measure_task(objective: TaskObjective, dtype: torch.dtype, scale: float) -> Measurements:
    """Measure the initial module, some items of each data set, their loss and their metrics."""
    spec, cpu = objective.task, torch.device("cpu")
    isolated = IsolatedModule(objective, 0, dtype, cpu)
    measurements, batches = _measure_state(isolated.module), []
    for index, dataset in enumerate(load_task_data(spec.definition, 0)):
        count = 1 if dataset is None else len(dataset)
        rows = Rows(dataset, np.unique(np.linspace(0, count - 1, _ROW_COUNT).astype(int)))
        batches.append(BatchReader(spec, rows, 0, dtype, cpu).read(slice(None)))
        tensors = [leaf for leaf in tree_leaves(batches[-1]) if isinstance(leaf, Tensor)]
        measurements[f"rows/{index}"] = [float(count)]
        measurements |= {
            f"batch/{index}/{number}": _summarise_tensor(each) for number, each in enumerate(tensors)
        }
    with torch.no_grad():
        for parameter in isolated.trainable:
            parameter.mul_(scale)
    # The loss may need a whole batch. Its errors on those are reported by `check_task`.
    with suppress(Exception), isolated.use_evaluation_mode(), torch.enable_grad():
        measurements["loss"] = _summarise_tensor(isolated.compute_loss(batches[0]))
    for index, value in enumerate(compute_batch_metrics(spec, isolated, batches[-1])):
        if math.isfinite(value):
            measurements[f"metric/{index}"] = [value]
    return measurements


def _measure_state(module: nn.Module) -> Measurements:
    """Measure the parameters, the buffers and the constants of torch's layers."""
    measurements = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        measurements[f"state/{name}"] = _summarise_tensor(tensor)
    measurements["trainable"] = [float(each.requires_grad) for each in module.parameters()]
    # Dropout masks differ between processors, so the probability is read and not observed.
    for prefix, layer in module.named_modules():
        for name in getattr(layer, "__constants__", ()):
            if isinstance(value := getattr(layer, name, None), float) and math.isfinite(value):
                measurements[f"constant/{prefix}/{name}"] = [value]
    return measurements


def _measure_optimizer(spec: JobSpec, dtype: torch.dtype, scale: float) -> Measurements:
    """Measure the first steps on a fixed quadratic problem."""
    optimizer = get_initial_optimizer(spec)
    assert isinstance(optimizer, CustomOptimizerSpec)
    rng = np.random.RandomState(0)
    weights = torch.from_numpy(0.1 * scale * rng.standard_normal(_WEIGHT_SHAPE)).to(dtype)
    # The gradients span several orders of magnitude, so that thresholds and clipping take effect.
    slopes = rng.standard_normal((_STEP_COUNT, *_WEIGHT_SHAPE))
    slopes *= (
        scale * 10.0 ** rng.uniform(-4, 1, _WEIGHT_SHAPE) / np.geomspace(1, 30, _STEP_COUNT)[:, None, None]
    )
    if optimizer.is_rule:
        rule, gradients = optimizer.code.obj, torch.from_numpy(slopes).to(dtype)
        steps = _step_rule(rule, weights, gradients)
        if not is_elementwise(rule):  # it may treat a vector differently
            steps = itertools.chain(steps, _step_rule(rule, weights[0], gradients[:, 0]))
    else:
        steps = _step_class(optimizer, weights, torch.from_numpy(slopes).to(dtype))
    measurements = {}
    # An optimizer may need a certain model, as SparseAdam does. Its source alone then identifies it.
    with suppress(Exception):
        for index, step in enumerate(steps):
            measurements[f"step/{index}"] = _summarise_tensor(step)
    return measurements


def _step_rule(rule: Rule, weights: Tensor, slopes: Tensor) -> Iterator[Tensor]:
    state = rule.init(weights)
    for count, slope in enumerate(slopes, 1):
        step = Step(weights.new_tensor(count), _STEP_COUNT, weights.min, weights.max)
        direction, state = rule.update(slope * (1 + weights), weights, state, step)
        yield direction
        weights = weights - _LEARNING_RATE * direction


def _step_class(spec: CustomOptimizerSpec, weights: Tensor, slopes: Tensor) -> Iterator[Tensor]:
    parameter = nn.Parameter(weights.clone())
    optimizer = spec.code([parameter], **({} if spec.lr is None else {"lr": _LEARNING_RATE}))
    if hasattr(optimizer, "train"):  # a schedule-free optimizer
        optimizer.train()
    closure_parameter = inspect.signature(optimizer.step).parameters.get("closure")
    needs_closure = closure_parameter is not None and closure_parameter.default is inspect.Parameter.empty

    @torch.enable_grad()
    def compute_loss(slope: Tensor) -> Tensor:
        parameter.grad = None
        loss = (slope * (parameter + parameter.square() / 2)).sum()
        loss.backward()
        return loss

    for slope in slopes:
        compute_loss(slope)
        optimizer.step(*[partial(compute_loss, slope)] * needs_closure)
        yield parameter.detach() - weights


def _summarise_tensor(tensor: Tensor) -> list[float]:
    """Return the norm and two fixed random projections, which are of the norm's order of magnitude."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    values = tensor.flatten().double().nan_to_num(0.0, 0.0, 0.0)
    padded = nn.functional.pad(values, (0, -len(values) % _PROJECTION_LENGTH))
    directions = torch.from_numpy(np.random.RandomState(0).standard_normal((2, _PROJECTION_LENGTH)))
    projections = directions @ padded.view(-1, _PROJECTION_LENGTH).sum(0)
    return torch.cat([values.norm()[None], projections]).nan_to_num().tolist()


type Digests = tuple[str, ...]  # see `list_digests`


@dataclass
class _Version:
    """The evidence on one stored version of a model or an optimizer."""

    identities: dict[str, Identity] = field(default_factory=dict)  # by their conditions
    # For jobs without an identity record: whether each job of this call, by index, reproduces them.
    reproductions: dict[int, list[bool | None]] = field(default_factory=lambda: defaultdict(list))

    def matches_jobs(self, identities: dict[int, Identity], has_results: bool) -> bool:
        """Return whether the jobs with these `identities`, by index, run this version."""
        if self.identities:
            sources = next(iter(self.identities.values())).sources
            return all(
                each.sources == sources and not each.contradicts(self.identities.get(each.conditions, each))
                for each in identities.values()
            )
        results = [result for index in identities for result in self.reproductions[index]]
        return bool(results) and False not in results and (True in results or not has_results)


def resolve_versions(
    root: Path, specs: Sequence[JobSpec], stored_jobs: dict[Path, Settings]
) -> list[tuple[JobSpec, dict[str, Identity]]]:
    """Return each spec under the digests of its code's version, with the identities to store for it.

    Args:
        root: The directory of the run or the sweep.
        stored_jobs: The settings of each job that `root` holds, by the job's directory.
    """
    probe = IdentityProbe()
    identities = [probe.identify_code(spec) for spec in specs]
    versions = _read_versions(stored_jobs)
    unknown = {
        index: spec for index, spec in enumerate(specs) if not _is_recorded(identities[index], versions)
    }
    _add_reproductions(versions, root, unknown, stored_jobs)
    has_results = any(root.glob(".checkpoint-*/outcomes-*.pt")) or any(
        (directory / RESULT_FILE).exists() for directory in stored_jobs
    )
    resolved = list(specs)
    for group, group_versions in versions.items():
        # All jobs that run the same objects take one version, whatever their options and their data.
        by_code: dict[object, dict[int, Identity]] = defaultdict(dict)
        for index, spec in enumerate(specs):
            if identity := identities[index].get(group):
                definitions = tuple(code.definition for code in getattr(spec, group).code.walk())
                by_code[definitions][index] = identity
        for job_identities in by_code.values():
            accepted = (
                digests
                for digests, version in group_versions.items()
                if version.matches_jobs(job_identities, has_results)
            )
            digests = next(accepted, None) or _create_digests(
                next(iter(job_identities.values())).sources, group_versions
            )
            for index, identity in job_identities.items():
                group_versions[digests].identities.setdefault(identity.conditions, identity)
                resolved[index] = _replace_digests(resolved[index], group, digests)
    return list(zip(resolved, identities, strict=True))


def _read_versions(stored_jobs: dict[Path, Settings]) -> dict[str, dict[Digests, _Version]]:
    versions: dict[str, dict[Digests, _Version]] = {group: defaultdict(_Version) for group in CODE_GROUPS}
    for directory, settings in stored_jobs.items():
        identities = read_identities(directory)
        for group in CODE_GROUPS:
            if digests := tuple(list_digests(settings, group)):
                version = versions[group][digests]
                if identity := identities.get(group):
                    version.identities.setdefault(identity.conditions, identity)
    return versions


def _is_recorded(identities: dict[str, Identity], versions: dict[str, dict[Digests, _Version]]) -> bool:
    """Return whether identity records account for all the user code of one job."""
    return all(
        any(
            version.identities and version.matches_jobs({0: identity}, True)
            for version in versions[group].values()
        )
        for group, identity in identities.items()
    )


def _add_reproductions(
    versions: dict[str, dict[Digests, _Version]],
    root: Path,
    specs: dict[int, JobSpec],
    stored_jobs: dict[Path, Settings],
) -> None:
    """Test the versions that have no identity record against the jobs that have their names and settings."""
    indices_by_key = defaultdict(list)
    for index, spec in specs.items():
        indices_by_key[compute_job_key(remove_digests(spec.get_settings()))].append(index)
    candidates, targets = [], []
    for directory, settings in stored_jobs.items():
        stored = {group: tuple(each) for group in CODE_GROUPS if (each := list_digests(settings, group))}
        if all(versions[group][digests].identities for group, digests in stored.items()):
            continue
        for index in indices_by_key[compute_job_key(remove_digests(settings))]:
            stored_spec = specs[index]
            for group, digests in stored.items():
                stored_spec = _replace_digests(stored_spec, group, digests)
            candidates.append(Candidate(specs[index], stored_spec, directory))
            targets.append((index, stored))
    for (index, stored), result in zip(targets, check_reproduction(root, candidates), strict=True):
        for group, digests in stored.items():
            # A failure under a user's optimizer is no evidence against the model, which other jobs may share.
            is_inconclusive = result is False and group == "model" and "optimizer" in stored
            versions[group][digests].reproductions[index].append(None if is_inconclusive else result)


def _create_digests(sources: list[str], versions: dict[Digests, _Version]) -> Digests:
    """Return the source fingerprints, or digests derived from them if another version has taken those."""
    derived = (tuple(compute_digest([source, number]) for source in sources) for number in itertools.count(2))
    return next(digests for digests in itertools.chain([tuple(sources)], derived) if digests not in versions)


def _replace_digests(spec: JobSpec, group: str, digests: Digests) -> JobSpec:
    by_source = dict(zip(list_digests(spec.get_settings(), group), digests, strict=True))
    name = "dataset" if group == "task" else group  # the field behind `JobSpec.task`
    return replace(spec, **{name: getattr(spec, group).replace_digests(by_source)})
