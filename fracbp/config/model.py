"""The specification of a network."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from fracbp.config import validation
from fracbp.config.user_code import UserCode
from fracbp.errors import require

CONVOLUTIONAL_MODELS = ("lenet", "2c2d", "resnet")
MODELS = ("mlp", *CONVOLUTIONAL_MODELS, "custom", "task")  # `task`: the model of a `Task`
ACTIVATIONS = ("sigmoid", "tanh", "relu")
MAX_HIDDEN = 100_000
MAX_CHANNELS = 256  # of the first layer of a model in CONVOLUTIONAL_MODELS
MAX_DEPTH = 100
MAX_BINS = 256

Width = int | tuple[int, ...]  # of every hidden layer, or of each


@dataclass(frozen=True)
class ModelSpec:
    hidden: Width | None = None  # None: selected by the width search
    depth: int = 1  # hidden layers; for `resnet`, the blocks of a stage
    activation: str = "sigmoid"
    name: str = "mlp"
    code: UserCode | None = None  # for `custom`: (input_shape, outputs, hidden) -> nn.Module
    bins: int | None = None  # per numeric feature: see `fracbp.data.prepared`. None: no binning

    def __post_init__(self) -> None:
        validation.check_choice("model", self.name, MODELS)
        require(
            (self.name == "custom") == (self.code is not None),
            "model=custom needs a function: set model._target_=mine.create_cnn, or use another model",
        )
        if isinstance(self.hidden, list | tuple):
            self._set_layer_widths(tuple(self.hidden))
        elif self.hidden is not None:
            validation.check_integer("model.hidden", self.hidden, 1, self.max_hidden)
        validation.check_integer("model.depth", self.depth, 1, MAX_DEPTH)
        validation.check_choice("model.activation", self.activation, ACTIVATIONS)
        require(
            self.depth == 1 or self.name in ("mlp", "resnet"),
            f"model.depth={self.depth} would be ignored by model={self.label}: drop it",
        )
        if self.bins is not None:
            validation.check_integer("model.bins", self.bins, 1, MAX_BINS)
            require(self.name == "mlp", f"model.bins is for model=mlp, not model={self.label}: drop it")

    def _set_layer_widths(self, widths: tuple[int, ...]) -> None:
        require(self.name == "mlp", f"model={self.label} has one width: give model.hidden as a number")
        require(1 <= len(widths) <= MAX_DEPTH, f"model.hidden must list 1 to {MAX_DEPTH} layers")
        for width in widths:
            validation.check_integer("model.hidden", width, 1, MAX_HIDDEN)
        require(
            self.depth in (1, len(widths)),
            f"model.hidden lists {len(widths)} layers, and model.depth={self.depth}: drop the depth",
        )
        object.__setattr__(self, "hidden", widths[0] if len(set(widths)) == 1 else widths)
        object.__setattr__(self, "depth", len(widths))

    @property
    def label(self) -> str:
        return self.name if self.code is None else self.code.target

    @property
    def max_hidden(self) -> int:
        return MAX_CHANNELS if self.name in CONVOLUTIONAL_MODELS else MAX_HIDDEN

    def get_layer_sizes(self, inputs: int, outputs: int) -> tuple[int, ...]:
        """Return the layer sizes of a dense network, including input and output."""
        assert self.hidden is not None
        widths = self.hidden if isinstance(self.hidden, tuple) else (self.hidden,) * self.depth
        return (inputs, *widths, outputs)

    def replace_digests(self, digests: Mapping[str, str]) -> Self:
        """See `UserCode.replace_digests`."""
        return replace(self, code=self.code and self.code.replace_digests(digests))

    def get_settings(self) -> dict[str, Any]:
        """Return the stored settings. Depth and activation are omitted for a user's function."""
        if self.name == "task":
            return {"name": self.name, "hidden": self.hidden}
        if self.code is not None:
            return {"name": self.name, "hidden": self.hidden, **self.code.get_settings()}
        return {name: getattr(self, name) for name in ("name", "hidden", "depth", "activation", "bins")}
