"""The presets against NumPy oracles, `torch.optim` and the Caputo derivative."""

import math
import multiprocessing
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import Parameter

from fracbp.caputo import derivative
from fracbp.config.optimizer import BLENDS, DIRECTIONS
from fracbp.kernels import coefficients, updaters
from fracbp.kernels.updaters import cpu, eager
from fracbp.optim import CaputoAdam, CaputoSGD
from tests.optim.factories import FACTORIES, PRESETS
from tests.optim.helpers import (
    assert_identical,
    assert_matches_oracle,
    clone_params,
    compare_steps,
    create_params,
    run_steps,
    set_grads,
)
from tests.optim.oracles import PresetOracle

RULES = [
    *(
        {"alpha": a, "direction": d, "blend": b}
        for a in (2 / 9, 8 / 9, 1)
        for d in DIRECTIONS
        for b in BLENDS
    ),
    *({"alpha": 0.5, "direction": d, "eps": 0.1} for d in DIRECTIONS),
    *({"alpha": a, "terminal": t} for a in (0.3, 1, 1.7) for t in ("zero", "previous")),
    *({"alpha": 1.5, "terminal": t, "eps": 0.2} for t in ("zero", "previous")),
]
UPDATES = [
    (CaputoSGD, {}),
    (CaputoSGD, {"momentum": 0.9, "weight_decay": 0.05}),
    (CaputoSGD, {"momentum": 0.8, "weight_decay": 0.05, "nesterov": True, "maximize": True}),
    (CaputoAdam, {"weight_decay": 0.05, "maximize": True}),
    (CaputoAdam, {"weight_decay": 0.05, "decoupled_weight_decay": True, "betas": (0.7, 0.9)}),
    (CaputoAdam, {"betas": (0.0, 0.0), "adam_eps": 0.1}),
]


def format_options(options):
    return "-".join(f"{value:.2g}" if isinstance(value, float) else str(value) for value in options.values())


@pytest.mark.parametrize("rule", RULES, ids=format_options)
def test_every_rule_matches_the_oracle(rule, device):
    for cls, update in UPDATES:
        params, options = create_params(device, torch.float64), {"lr": 0.03} | rule | update
        compare_steps(cls(params, **options), PresetOracle(cls.__name__, params, options), range(8), 1e-10)


@pytest.mark.parametrize("terminal", ["range", "zero", "previous"])
@pytest.mark.parametrize(("cls", "update"), UPDATES)
def test_order_one_matches_torch_optim(cls, update, terminal, device):
    params = create_params(device, torch.float64)
    torch_class = getattr(torch.optim, cls.__name__.removeprefix("Caputo"))
    options = {name.removeprefix("adam_"): value for name, value in update.items()}
    expected = run_steps(torch_class(clone_params(params), 0.03, **options), range(10))
    run_steps(cls(params, 0.03, 1, terminal=terminal, **update), range(10))
    torch.testing.assert_close(params, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("blend", BLENDS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_order_one_is_sgd_with_twice_the_lr_for_sum(direction, blend):
    params = create_params(dtype=torch.float64)
    doubled = (direction, blend) == ("noncausal", "sum")
    expected = run_steps(torch.optim.SGD(clone_params(params), 0.2 if doubled else 0.1, momentum=0.9))
    run_steps(CaputoSGD(params, 0.1, 1, direction, blend, momentum=0.9))
    torch.testing.assert_close(params, expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize("alpha", [1 / 9, 0.5, 8 / 9, 1])
@pytest.mark.parametrize("blend", BLENDS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_step_on_a_linear_loss_follows_the_derivative(direction, blend, alpha):
    start = torch.tensor([-1.5, -0.2, 0.0, 0.7, 2.0], dtype=torch.float64)
    weight = Parameter(start.clone())
    (3 * weight + 1).sum().backward()
    CaputoSGD([weight], 0.1, alpha, direction, blend).step()
    slope = derivative(lambda t: 3 * t + 1, start, alpha, direction, -1.5, 2.0, blend)
    descent = -slope if direction == "anticausal" else slope
    torch.testing.assert_close(weight.detach(), start - 0.1 * descent, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("direction", "frozen_indices"), [("causal", [0]), ("anticausal", [2]), ("noncausal", [])]
)
def test_one_sided_rules_freeze_the_extreme_weight_unless_eps_is_set(direction, frozen_indices, backend):
    for eps, expected in ((None, frozen_indices), (1e-3, [])):
        start = torch.tensor([-1.0, 0.25, 1.0], device=backend)
        weight = Parameter(start.clone())
        run_steps(CaputoSGD([weight], 0.1, 0.5, direction, eps=eps), range(1))
        assert (weight == start).nonzero().flatten().tolist() == expected


@pytest.mark.parametrize(
    ("direction", "moves"), [("anticausal", False), ("causal", True), ("noncausal", True)]
)
def test_normalisation_gains_start_at_the_upper_terminal(direction, moves):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(9, 4), torch.nn.BatchNorm1d(4))
    run_steps(CaputoSGD(model.parameters(), 0.01, 0.5, direction))
    assert (model[1].weight != 1).tolist() == [moves] * 4


@pytest.mark.parametrize(
    "rule",
    [{"direction": d} for d in DIRECTIONS] + [{"eps": 0.3}, {"alpha": 1, "blend": "sum"}],
    ids=format_options,
)
def test_step_is_sgd_if_the_terminals_are_equal(rule, backend):
    weights = [Parameter(torch.full((size,), 0.5, device=backend)) for size in (1, 3)]
    run_steps(CaputoSGD(weights, 0.1, **{"alpha": 0.3} | rule), range(1))
    torch.testing.assert_close([w.detach() for w in weights], [0.5 - 0.1 * w.grad for w in weights])


def test_zero_gradient_or_lr_leaves_weights_unchanged(preset, backend):
    params = [*create_params(backend), Parameter(torch.zeros(3, device=backend))]
    start = clone_params(params)
    optimizer = preset(params, weight_decay=0)
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer.step()
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.0
    torch.testing.assert_close(run_steps(optimizer, range(1)), start, rtol=0, atol=0)


def test_large_tensors_match_the_oracle(preset, device):
    params = create_params(device, shapes=[(601, 1001), (7,), (20_000,), (3, 3)])
    compare_steps(preset(params), preset.create_oracle(params), range(2), 1e-4)


def test_large_model_is_compiled_and_bit_identical_for_any_thread_count(monkeypatch):
    monkeypatch.delattr(eager.EagerUpdater, "step")
    monkeypatch.setattr(cpu, "SPAN_SIZE", 1000)
    monkeypatch.setattr(cpu, "MIN_WEIGHTS_PER_THREAD", 1000)
    results = []
    for threads in (1, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        params = create_params(shapes=[(30_011,), (7,), (2, 4000)])
        compare_steps(FACTORIES["histories"](params), FACTORIES["histories"].create_oracle(params))
        results.append(params)
    assert_identical(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_compiled_and_rounds_the_float32_step(dtype, monkeypatch):
    monkeypatch.delattr(eager.EagerUpdater, "step")
    monkeypatch.setattr(cpu, "SPAN_SIZE", 5000)
    monkeypatch.setattr(cpu, "UPCAST_SPAN_SIZE", 700)
    monkeypatch.setattr(cpu, "MIN_WEIGHTS_PER_THREAD", 1000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    half_params = create_params(dtype=dtype, shapes=[(30_011,), (7,), (2, 4000)])
    set_grads(half_params, 0)
    float_params = [Parameter(half.detach().float()) for half in half_params]
    for float_param, half in zip(float_params, half_params, strict=True):
        float_param.grad = half.grad.float()
    optimizers = [CaputoSGD(params, 0.1, 0.5, momentum=0.9) for params in (half_params, float_params)]
    for optimizer in optimizers:
        optimizer.step()
    assert_identical(half_params, [float_param.to(dtype) for float_param in float_params])
    assert_identical(*(list(optimizer.state.values()) for optimizer in optimizers))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_process_creates_new_threads(monkeypatch):
    monkeypatch.setattr(cpu, "MIN_WEIGHTS_PER_THREAD", 1000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    optimizer = PRESETS["sgd"](create_params(shapes=[(updaters.MIN_COMPILED_WEIGHT_COUNT,)]))
    run_steps(optimizer, range(1))
    child = multiprocessing.get_context("fork").Process(target=optimizer.step, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_coefficients_are_correct_across_table_pages(monkeypatch):
    monkeypatch.setattr(updaters, "MIN_COMPILED_WEIGHT_COUNT", 0)
    params = create_params()
    compare_steps(
        PRESETS["adam"](params),
        PRESETS["adam"].create_oracle(params),
        range(2 * coefficients._PAGE_SIZE + 2),
        1e-4,
    )


def test_first_adam_step_equals_the_lr_for_betas_near_one(backend):
    weight = Parameter(torch.zeros(3, device=backend))
    run_steps(CaputoAdam([weight], 0.1, 1, betas=(1 - 1e-9, 1 - 1e-9)), range(1))
    torch.testing.assert_close(weight.detach(), -0.1 * weight.grad.sign())


def test_large_tensors_with_equal_terminals_or_nan(device):
    weight = Parameter(torch.zeros(100_000, device=device))
    weight.grad = torch.ones_like(weight)
    weight.grad[:3] = torch.tensor([math.nan, math.inf, 5])
    optimizer = CaputoSGD([weight], 1.0, 0.5, "causal")
    optimizer.step()
    assert weight[2:].unique().tolist() == [-5, -1]
    optimizer.step()
    assert weight[2:].unique().tolist() == pytest.approx([-5, -1 - 4**0.5 / math.gamma(1.5)])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.integers(0, 6), max_size=3), max_size=10),
    st.sampled_from(RULES),
    st.sampled_from(UPDATES),
    st.randoms(),
)
def test_chunking_does_not_change_the_result(shapes, rule, update, random):
    cls, options = update[0], {"lr": 0.03} | rule | update[1]
    params = create_params(dtype=torch.float64, shapes=[(2,), *shapes])
    optimizer, oracle = cls(params, **options), PresetOracle(cls.__name__, params, options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(eager, "CHUNK_SIZE_PER_THREAD", random.choice([32, 100, 4000]))
        for step in range(4):
            optimizer.zero_grad()
            set_grads([param for param in params if random.random() < 0.7], step)
            oracle.step([param.grad for param in params])
            optimizer.step()
    assert_matches_oracle(params, oracle)
