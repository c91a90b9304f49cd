import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import Parameter

from fracbp.optim import CaputoAdam, CaputoSGD
from tests.optim.factories import PRESETS
from tests.optim.helpers import assert_identical, clone_params, create_params, run_steps, save_and_load

INVALID_FOR_BOTH = [
    *({"lr": lr} for lr in (-0.1, math.nan, math.inf, "0.1", None, torch.ones(2), torch.tensor(-1.0))),
    *({"alpha": alpha} for alpha in (0, -0.5, 1.01, math.nan, math.inf, None, "half")),
    {"alpha": 2, "terminal": "zero"},
    {"alpha": 0, "terminal": "previous"},
    {"direction": "sideways"},
    {"blend": "half"},
    {"terminal": "origin"},
    {"eps": -1e-8},
    {"eps": math.nan},
    {"eps": 0, "terminal": "zero"},
    {"eps": 0, "terminal": "previous"},
    {"weight_decay": -1},
    {"maximize": "no"},
]
INVALID = [
    *((cls, options) for cls in (CaputoSGD, CaputoAdam) for options in INVALID_FOR_BOTH),
    *((CaputoSGD, {"momentum": momentum}) for momentum in (-0.1, 1, math.nan)),
    (CaputoSGD, {"nesterov": True}),
    *((CaputoAdam, {"betas": betas}) for betas in (0.9, (0.9,), (1, 0.9), (0.9, -1))),
    (CaputoAdam, {"adam_eps": -1}),
]


@pytest.mark.parametrize(("cls", "options"), INVALID)
def test_an_invalid_option_is_named_wherever_it_is_given(cls, options):
    first, second, _ = create_params()
    name, valid = f"^{next(iter(options))}", {"lr": 0.1, "alpha": 0.5}
    with pytest.raises(ValueError, match=name):
        cls([first], **valid | options)
    with pytest.raises(ValueError, match=name):
        cls([{"params": first} | options], **valid)
    optimizer = cls([first], **valid)
    with pytest.raises(ValueError, match=name):
        optimizer.add_param_group({"params": second} | options)
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("name", ["dampening", "amsgrad"])
def test_unsupported_torch_options_are_rejected(preset, name):
    with pytest.raises(ValueError, match=name):
        preset([{"params": create_params(), name: True}])


def test_complex_parameters_are_rejected(factory):
    complex_param = Parameter(torch.ones(2, dtype=torch.complex64))
    with pytest.raises(ValueError, match="complex"):
        factory([complex_param])
    optimizer = factory(create_params())
    with pytest.raises(ValueError, match="complex"):
        optimizer.add_param_group({"params": iter([complex_param])})
    assert len(optimizer.param_groups) == 1


def test_scheduled_alpha_out_of_range_is_rejected_before_any_update(preset):
    params = create_params()
    start = clone_params(params)
    optimizer = preset([{"params": params[:1]}, {"params": params[1:]}])
    optimizer.param_groups[1]["alpha"] = 2.5
    with pytest.raises(ValueError, match="alpha"):
        run_steps(optimizer)
    assert_identical(params, start)


@pytest.mark.parametrize("alpha", [Fraction(1, 4), "1/4", np.float32(0.25), np.float64(0.25)])
def test_options_from_sweeps_survive_a_weights_only_load(alpha):
    optimizer = CaputoAdam(
        create_params(), np.float64(0.1), alpha, np.str_("causal"), betas=np.array([0.5, 0.9])
    )
    group = save_and_load(optimizer.state_dict())["param_groups"][0]
    assert [group[name] for name in ("lr", "alpha", "direction", "betas")] == [
        0.1,
        0.25,
        "causal",
        (0.5, 0.9),
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: torch.optim.Adam(create_params()), "lacks .*alpha"),
        (lambda: CaputoSGD(create_params(), 0.1, 0.5), "lacks .*betas"),
        (lambda: CaputoAdam(create_params(shapes=[(3,), (), (5,)]), 0.1, 0.5), "shape"),
        (lambda: CaputoAdam(create_params()[:2], 0.1, 0.5), "size"),
    ],
)
def test_incompatible_state_dict_is_rejected_and_state_is_kept(source, message):
    incompatible, optimizer, reference = (
        source(),
        CaputoAdam(create_params(), 0.1, 0.5),
        CaputoAdam(create_params(), 0.1, 0.5),
    )
    for instance in (incompatible, optimizer, reference):
        run_steps(instance)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(incompatible.state_dict())
    assert_identical(run_steps(optimizer), run_steps(reference))


@pytest.mark.parametrize("name", PRESETS)
def test_state_dict_of_version_0_1_0_resumes_identically(name):
    """The file has each preset after two steps of `run_steps` in 0.1.0, and after two more."""
    saved = torch.load(Path(__file__).with_name("saved_by_0.1.0.pt"), weights_only=True)[name]
    optimizer = PRESETS[name](clone_params(saved["weights"]), lr=9.0, alpha=0.1)
    assert optimizer.state_dict()["param_groups"][0].keys() == saved["state_dict"]["param_groups"][0].keys()
    optimizer.load_state_dict(saved["state_dict"])
    torch.testing.assert_close(run_steps(optimizer, range(2, 4)), saved["later_weights"])
    actual, expected = optimizer.state_dict(), saved["later_state_dict"]
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"])
