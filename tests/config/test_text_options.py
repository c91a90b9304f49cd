"""An option given as text reaches user code as the command line would pass it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
from torch import nn

from fracbp.config.builder import build_job_spec
from fracbp.errors import UserError
from fracbp.rules import Momentum, Rule, WeightDecay, chain
from tests.config.test_conf_reader import compose_with_hydra


def make_model(
    input_shape,
    outputs,
    hidden,
    bias=True,
    untyped=None,
    tag="a",
    version: "str | None" = None,
    mode: Literal["1", "2"] | None = None,
    path: Path | None = None,
    sizes: str | Sequence[int] = "same",
    scale: float | str = "fan_in",
):
    return nn.Linear(input_shape[0], outputs, bias)


def load_rows(double=False, suffix=""):
    inputs = np.arange(40.0 * (1 + bool(double)) + len(suffix))[:, None]
    return inputs, inputs[:, 0] / 7


@dataclass(frozen=True)
class Clip(Rule):
    limit: float | None = 1.0

    def update(self, gradient, weights, state, step):
        return (gradient if self.limit is None else gradient.clamp(-self.limit, self.limit)), state


class ForwardingAdam(torch.optim.Adam):
    def __init__(self, params, **options):
        super().__init__(params, **options)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("bias", "false", False),
        ("untyped", "1e-3", 0.001),
        ("untyped", "[0.9, 0.99]", (0.9, 0.99)),
        ("untyped", "a b (c)", "a b (c)"),
        ("tag", "false", "false"),
        ("tag", "1.10", "1.10"),
        ("version", "1.10", "1.10"),
        ("version", "null", None),
        ("mode", "1", "1"),
        ("path", "2024", "2024"),
        ("sizes", "[1,2]", (1, 2)),
        ("scale", "2", 2),
        ("scale", "true", "true"),
    ],
)
def test_model_option(name, text, expected):
    actual = build_job_spec({"model": make_model, f"model.{name}": text}).model.code.keywords[name]
    assert repr(actual) == repr(expected)


@pytest.mark.parametrize(
    ("group", "target", "name", "text"),
    [
        ("optimizer", "Clip", "limit", "null"),
        ("optimizer", "Clip", "limit", "1e-3"),
        ("optimizer", "ForwardingAdam", "betas", "[0.9,0.99]"),
        ("optimizer", "ForwardingAdam", "amsgrad", "false"),
        ("model", "make_model", "untyped", "'12'"),
        ("dataset", "load_rows", "double", "false"),
        ("dataset", "load_rows", "suffix", "null_"),
    ],
)
def test_python_agrees_with_the_command(group, target, name, text):
    common = {group: "custom", f"{group}._target_": f"{__name__}.{target}"}
    expected = compose_with_hydra(common | {f"+{group}.{name}": text})
    assert build_job_spec(common | {f"{group}.{name}": text}) == expected


def test_field_of_a_chain():
    settings = {"optimizer": chain(WeightDecay(0.1), Momentum(0.9, True))}
    actual = build_job_spec(settings | {"optimizer.nesterov": "false"})
    assert actual == build_job_spec(settings | {"optimizer.nesterov": False})


def test_built_in_settings():
    actual = build_job_spec({"report": "false", "model.hidden": "[4,2]", "label": "12", "side": "null"})
    assert actual == build_job_spec({"report": False, "model.hidden": [4, 2], "label": "12"})


def test_word_that_is_no_bool_is_refused():
    with pytest.raises(UserError, match="bias must be a bool, got 'no'"):
        build_job_spec({"model": make_model, "model.bias": "no"})
