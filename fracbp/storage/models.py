"""The files of saved models. Only `load_model` imports torch."""

import io
import pickle
from pathlib import Path
from typing import Any

from fracbp.errors import UserError, require
from fracbp.storage.formats import require_readable

MODEL_FILE = "model.pt"


def get_model_filename(seed: int, first_seed: int) -> str:
    return MODEL_FILE if seed == first_seed else f"model-seed-{seed}.pt"


def load_model(path: Path, content: bytes | None = None) -> dict[str, Any]:
    """Load the model in `path`, or in `content` if that file was read earlier. It runs no stored code."""
    import torch  # `fracbp.study` imports this module, and must not load torch

    try:
        model = torch.load(path if content is None else io.BytesIO(content), "cpu", weights_only=True)
        stored_format = int(model["format"])
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, ValueError):
        raise UserError(f"{path} is damaged, or is not fracbp's: copy it again, or train again") from None
    require_readable(path, stored_format)
    return model


def extract_state_dict(model: dict[str, Any]) -> dict[str, Any]:
    """Return a saved model's weights. Those of an MLP fit `nn.Sequential(Linear, activation, Linear, …)`."""
    if model["kind"] == "network":
        layers = enumerate(model["layers"])
        return {f"{2 * index}.{name}": layer[name] for index, layer in layers for name in ("weight", "bias")}
    require(
        "state_dict" in model,
        "a Bayesian model is an ensemble, which has no state_dict: use fracbp-predict or "
        "fracbp.prediction.predict",
    )
    return model["state_dict"]
