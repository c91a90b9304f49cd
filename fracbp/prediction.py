"""Predictions from a saved model: a dict of its `PreparedSplit`'s metadata, a `kind`, and its weights.

A model of kind `network` holds `layers` (each a `weight` and a `bias`, as in `torch.nn.Linear`),
`activation` and `head`. One of kind `module` holds its `model`, `hidden` and `state_dict` instead.
One of kind `task` holds a `state_dict` and no metadata, so it gives no predictions.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fracbp.bayes.prediction import predict_ensemble
from fracbp.config.model import CONVOLUTIONAL_MODELS, ModelSpec
from fracbp.data.prepared import Features, prepare_inputs
from fracbp.data.scaling import Scaling
from fracbp.errors import require
from fracbp.models.building import Signature
from fracbp.models.isolated_module import IsolatedModule
from fracbp.models.losses import apply_head
from fracbp.models.mlp import Layers, compute_activations
from fracbp.models.objectives import SupervisedObjective

_CHUNK_ROWS = 4096
_MODULE_BATCH_SIZE = 256

Predictor = Callable[[Tensor], tuple[Tensor, Tensor | None]]  # scaled inputs to a scaled mean and std


class Prediction(NamedTuple):
    mean: np.ndarray  # [rows, targets] in the targets' units, or [rows, classes] of probabilities
    std: np.ndarray | None  # for Bayesian regression only


def predict(
    model: dict[str, Any],
    inputs: np.ndarray,
    spec: ModelSpec | None = None,
    dtype: torch.dtype = torch.float64,
) -> Prediction:
    """Return the predictions of a saved model, as in `predict(torch.load("model.pt"), X).mean`.

    Args:
        model: The contents of `model.pt`.
        inputs: [rows, inputs], unscaled, in the order of the model's `input_names`.
        spec: The spec that built a user's module, since code that a file names is never imported.
        dtype: The dtype of the computation. A Bayesian model supports only float64.
    """
    check_predictable(model)
    chunks = np.split(inputs, range(_CHUNK_ROWS, len(inputs), _CHUNK_ROWS))
    # A forked process inherits its thread's OpenMP team but not the team's threads, and would wait for
    # them forever. A new thread gets a new team.
    with ThreadPoolExecutor(1) as executor:
        predictor = executor.submit(_create_predictor, model, spec).result()
        parts = list(executor.map(partial(_predict_chunk, model, predictor, dtype), chunks))
    stds = [part.std for part in parts if part.std is not None]
    return Prediction(np.concatenate([part.mean for part in parts]), np.concatenate(stds) if stds else None)


def check_predictable(model: dict[str, Any]) -> None:
    """Raise UserError for a task's model: only the task's own code can build and apply it."""
    require(
        model.get("kind") != "task",
        f"this is a model of the task {model.get('task')!r}, which only your code can apply: "
        "load fracbp.load(DIRECTORY).get_state_dict() into your module",
    )


def _predict_chunk(
    model: dict[str, Any], predictor: Predictor, dtype: torch.dtype, inputs: np.ndarray
) -> Prediction:
    scaling, features = Scaling.from_model(model), Features.from_model(model)
    mean, std = predictor(prepare_inputs(inputs, scaling, features, dtype))
    mean = mean * model["target_scale"] + model["target_mean"]
    return Prediction(mean.numpy(), None if std is None else (std * model["target_scale"]).numpy())


def _create_predictor(model: dict[str, Any], spec: ModelSpec | None) -> Predictor:
    if model["kind"] == "network":
        return partial(_predict_network, model)
    if model["kind"] == "module":
        signature = Signature(tuple(model["input_shape"]), len(model["target_mean"]), model["integer_inputs"])
        objective = SupervisedObjective(spec or _restore_spec(model), signature, model["head"])
        return partial(_predict_module, _restore_module(model, objective), objective)
    return partial(predict_ensemble, model)


def _predict_network(model: dict[str, Any], inputs: Tensor) -> tuple[Tensor, None]:
    first, *later = [
        (layer["weight"].to(inputs)[None], layer["bias"].to(inputs)[None, :, None])
        for layer in model["layers"]
    ]
    logits = compute_activations(Layers(torch.cat(first, 2), later), inputs.T[None], model["activation"])[-1]
    return _convert_logits(logits, model["head"]), None


def _restore_spec(model: dict[str, Any]) -> ModelSpec:
    require(
        model["model"] in CONVOLUTIONAL_MODELS,
        f"this model was built by {model['model']!r}, and fracbp runs no code that a saved model names: "
        "build the module yourself, and load model.pt's state_dict into it",
    )
    return ModelSpec(model["hidden"], model["depth"], model["activation"], model["model"])


def _restore_module(model: dict[str, Any], objective: SupervisedObjective) -> IsolatedModule:
    isolated = IsolatedModule(objective, model["seed"], getattr(torch, model["dtype"]), torch.device("cpu"))
    isolated.load_saved_tensors(model["state_dict"], strict=objective.user_code is None)
    isolated.module.eval()
    return isolated


@torch.no_grad()
def _predict_module(
    isolated: IsolatedModule, objective: SupervisedObjective, inputs: Tensor
) -> tuple[Tensor, None]:
    batches = inputs.to(isolated.dtype).split(_MODULE_BATCH_SIZE)
    outputs = [
        isolated.compute_outputs(objective.signature.reshape_inputs(batch)).reshape(len(batch), -1)
        for batch in batches
    ]
    return _convert_logits(torch.cat(outputs).double().T[None], objective.head), None


def _convert_logits(logits: Tensor, head: str) -> Tensor:
    """Convert one network's [1, outputs, rows] `logits` to [rows, outputs] predictions."""
    if head == "sigmoid":  # normalise the outputs to sum to 1, in log space to avoid underflow
        return torch.nn.functional.logsigmoid(logits).softmax(1)[0].T
    return apply_head(logits, head)[0].T
