"""The `torch.optim` interface, for every kind of optimizer."""

import copy
import math
import pickle
import subprocess
import sys

import pytest
import torch
from torch.nn import Parameter
from torch.optim import lr_scheduler

from fracbp.optim import CaputoSGD
from tests.optim.helpers import (
    assert_identical,
    assert_matches_oracle,
    clone_params,
    compare_steps,
    create_params,
    get_params,
    run_steps,
    save_and_load,
    set_grads,
)

HALF_DTYPES = [torch.bfloat16, torch.float16]


def test_every_backend_matches_the_oracle(every_factory, backend):
    params = create_params(backend, shapes=[(3,), (1030,), ()])
    compare_steps(every_factory(params), every_factory.create_oracle(params), range(5), 1e-4)


def test_groups_have_separate_options_and_share_the_weight_range(factory, backend):
    params = create_params(backend)
    group_options = [factory.other_options | {"lr": 0.01}, {"lr": 0.02}, {}]
    optimizer = factory(
        [{"params": param} | options for param, options in zip(params, group_options, strict=True)]
    )
    compare_steps(
        optimizer, factory.create_oracle(params, [factory.options | options for options in group_options])
    )


def test_added_group_has_new_state_and_changes_the_terminals(factory, backend):
    params, added = create_params(backend), Parameter(torch.tensor([-4.0, 5.0], device=backend))
    optimizer, oracle = factory(params), factory.create_oracle(params)
    compare_steps(optimizer, oracle, range(2))
    optimizer.add_param_group({"params": added} | factory.other_options)
    oracle.add(added, factory.options | factory.other_options)
    compare_steps(optimizer, oracle, range(2, 4))


def test_named_parameters_and_empty_groups(factory):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    assert factory(model.named_parameters()).param_groups[0]["param_names"] == ["weight", "bias"]
    params = list(model.parameters())
    compare_steps(factory([{"params": []}, {"params": params}]), factory.create_oracle(params))


def test_closure_runs_first_with_gradients_on(factory):
    params = create_params()
    optimizer, oracle = factory(params), factory.create_oracle(params)
    expected = sum(param.square().sum() for param in params)
    oracle.step([2 * param.detach() for param in params])

    def closure():
        loss = sum(param.square().sum() for param in params)
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == expected
    assert_matches_oracle(params, oracle)
    assert optimizer.step() is None


@pytest.mark.parametrize("lr_type", ["number", "tensor", "vector on the host"])
def test_scheduler_sets_the_lr(factory, backend, lr_type):
    params = create_params(backend)
    lr = {"number": 0.1, "tensor": torch.tensor(0.1, device=backend)}.get(lr_type, torch.tensor([0.1]))
    optimizer, oracle = factory(params, lr=lr), factory.create_oracle(params)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(3):
        oracle.options[0]["lr"] = 0.1 * 0.5**step
        compare_steps(optimizer, oracle, [step])
        scheduler.step()


def test_options_can_be_changed_between_steps(factory, backend):
    params = create_params(backend)
    optimizer, oracle = factory(params), factory.create_oracle(params)
    compare_steps(optimizer, oracle, range(2))
    for options in (optimizer.param_groups[0], oracle.options[0]):
        options.update(factory.other_options)
    compare_steps(optimizer, oracle, range(2, 4))


def test_step_count_is_per_parameter(factory, backend):
    params = create_params(backend)
    optimizer, oracle = factory(params), factory.create_oracle(params)
    set_grads(params[1:], 0)
    oracle.step([param.grad for param in params])
    optimizer.step()
    compare_steps(optimizer, oracle, range(1, 3))


def test_one_cycle_lr_sets_the_momentum_of_a_preset(preset):
    params = create_params(dtype=torch.float64)
    optimizer, oracle = preset(params), preset.create_oracle(params)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
    for step in range(6):
        optimizer.param_groups[0]["alpha"] = 0.5 + step / 10
        oracle.options[0].update(optimizer.param_groups[0])
        compare_steps(optimizer, oracle, [step])
        scheduler.step()


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_steps_with_zero_lr_do_not_stall_training(factory, backend, tensor_lr):
    """The lr is 0 at the first step, as in a warm-up, and again at a later step."""
    params, lrs = create_params(backend), [0.0, 0.05, 0.0, 0.05]
    optimizer, oracle = factory(params), factory.create_oracle(params)
    for step, lr in enumerate(lrs):
        optimizer.param_groups[0]["lr"] = torch.tensor(lr, device=backend) if tensor_lr else lr
        oracle.options[0]["lr"] = lr
        compare_steps(optimizer, oracle, [step])


def test_get_optimizer_state_dict_does_not_affect_the_first_step():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = torch.nn.Linear(3, 2)
    optimizer = CaputoSGD(model.parameters(), 0.1, 0.2, terminal="previous")
    get_optimizer_state_dict(model, optimizer)  # steps with zero gradients, at lr=0
    expected = run_steps(torch.optim.SGD(clone_params(model.parameters()), 0.1), range(1))
    torch.testing.assert_close(run_steps(optimizer, range(1)), expected)


def test_checkpoint_loads_a_negative_lr_from_a_scheduler(factory):
    optimizer, resumed = factory(create_params()), factory(create_params())
    scheduler = lr_scheduler.OneCycleLR(
        optimizer, 0.1, total_steps=5, anneal_strategy="linear", cycle_momentum=False
    )
    for step in range(5):
        run_steps(optimizer, [step])
        scheduler.step()
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    assert resumed.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] < 0


def test_uninitialized_lazy_layer_is_ignored(factory, backend):
    active, unused = create_params(backend), torch.nn.LazyLinear(2, device=backend)
    optimizer, oracle = factory([*active, *unused.parameters()]), factory.create_oracle(active)
    set_grads(active, 0)
    oracle.step([param.grad for param in active])
    optimizer.step()
    assert_matches_oracle(active, oracle)


def test_hooks_run_once_in_order(factory):
    optimizer, calls = factory(create_params()), []
    names = [
        f"{call}_{when}" for call in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")
    ]
    for name in names:
        getattr(optimizer, f"register_{name}_hook")(lambda *_, name=name: calls.append(name))
    run_steps(optimizer, range(1))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == names


def test_load_hooks_rewrite_the_state_and_see_the_result(factory):
    source, target, loaded_states = factory(create_params()), factory(create_params()), []
    run_steps(source)
    target.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
    target.register_load_state_dict_post_hook(
        lambda loaded: loaded_states.append(loaded.state_dict()["state"])
    )
    target.load_state_dict({"inner": source.state_dict()})
    assert_identical(loaded_states, [source.state_dict()["state"]])


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES], ids=str)
def test_a_resumed_run_is_bit_identical(factory, backend, dtype):
    uninterrupted = factory(create_params(backend, dtype))
    halfway = clone_params(run_steps(uninterrupted, range(2)))
    saved = save_and_load(uninterrupted.state_dict())
    resumed = factory(halfway, lr=9.0, **factory.other_options)
    resumed.load_state_dict(saved)
    assert_identical(run_steps(resumed, range(2, 4)), run_steps(uninterrupted, range(2, 4)))
    assert_identical(resumed.state_dict()["state"], uninterrupted.state_dict()["state"])


def test_state_can_be_reset_in_place(factory):
    optimizer = factory(create_params())
    run_steps(optimizer, range(1))
    for state in optimizer.state.values():
        for tensor in state.values():
            assert not tensor.zero_().requires_grad


def test_loaded_state_is_not_shared_with_its_source(factory):
    source, target = factory(create_params()), factory(create_params())
    run_steps(source)
    before = copy.deepcopy(source.state_dict()["state"])
    target.load_state_dict(source.state_dict())
    run_steps(target)
    assert_identical(source.state_dict()["state"], before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_copy_continues_identically(factory, device, duplicate):
    original = factory(create_params(device))
    run_steps(original)
    copied = duplicate(original)
    assert get_params(copied)[0] is not get_params(original)[0]
    assert_identical(run_steps(copied), run_steps(original))


def test_frozen_parameters_are_ignored_and_inactive_ones_set_terminals(factory, backend):
    active = create_params(backend)
    inactive = Parameter(torch.tensor([7.0, -6.0], device=backend))
    frozen = [Parameter(torch.tensor([value], device=backend), requires_grad=False) for value in (90.0, -90)]
    optimizer, oracle = factory([*frozen, *active, inactive]), factory.create_oracle([*active, inactive])
    optimizer.step()  # no gradient at all
    for step in range(2):
        set_grads(active, step)
        oracle.step([param.grad for param in active])
        optimizer.step()
    assert_matches_oracle([*active, inactive], oracle)
    assert [param.item() for param in frozen] == [90, -90]
    assert inactive not in optimizer.state


def test_master_weights_with_assigned_gradients_are_stepped(factory):
    masters = [param.detach() for param in create_params()]
    compare_steps(factory(masters), factory.create_oracle(masters))


def test_empty_parameters(factory, backend):
    params = create_params(backend, shapes=[(0,), (3,), (2, 0)])
    compare_steps(factory(params), factory.create_oracle(params))
    assert run_steps(factory(params[:1]))[0].shape == (0,)


@pytest.mark.parametrize("grad_layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_channels_last_network(factory, backend, grad_layout):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(3, 4, 2, device=backend).to(memory_format=torch.channels_last)
    params = list(layer.parameters())
    optimizer, oracle = factory(params), factory.create_oracle(params)
    for step in range(2):
        set_grads(params, step)
        layer.weight.grad = layer.weight.grad.contiguous(memory_format=grad_layout)
        oracle.step([param.grad for param in params])
        optimizer.step()
    assert_matches_oracle(params, oracle)


def test_mixed_and_strided_layouts(factory, backend):
    convolution, other, matrix, vector = create_params(
        backend, shapes=[(4, 3, 2, 2), (4, 3, 2, 2), (3, 4), (8,)]
    )
    params = [Parameter(param.to(memory_format=torch.channels_last)) for param in (convolution, other)]
    params += [Parameter(matrix.T), Parameter(vector[::2])]
    between = vector[1::2].clone()
    optimizer, oracle = factory(params), factory.create_oracle(params)
    for step in range(2):
        set_grads(params, step)
        params[1].grad = params[1].grad.contiguous()
        oracle.step([param.grad for param in params])
        optimizer.step()
    assert_matches_oracle(params, oracle)
    assert_identical(vector[1::2], between)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_half_precision_is_float32_rounded_once(factory, backend, dtype):
    half_params = create_params(backend, dtype, [(40,), (3, 5)])
    float_params = [Parameter(half.float()) for half in half_params]
    optimizers = factory(half_params), factory(float_params)
    for step in range(3):
        set_grads(half_params, step)
        for half, float_param in zip(half_params, float_params, strict=True):
            half.grad[0] *= 1e-4  # its square is below float16's range
            float_param.grad = half.grad.float()
            float_param.data.copy_(half)
        for optimizer in optimizers:
            optimizer.step()
        rounded = [float_param.float() for float_param in half_params]
        torch.testing.assert_close(rounded, float_params, rtol=torch.finfo(dtype).eps, atol=1e-6)
        states = [optimizer.state_dict()["state"] for optimizer in optimizers]
        torch.testing.assert_close(*states, equal_nan=True)


def test_mixed_dtypes_and_devices_share_the_terminals(factory, backend):
    params = [
        *create_params(backend, torch.float64, seed=1),
        *create_params(backend, torch.float32, seed=2),
        *create_params("cpu", torch.float32, seed=3),
    ]
    extreme = Parameter(torch.tensor([-5.0, 6.0], device=backend, dtype=torch.bfloat16))
    optimizer, oracle = factory([*params, extreme]), factory.create_oracle([*params, extreme])
    for step in range(2):
        set_grads(params, step)
        oracle.step([param.grad for param in params])
        optimizer.step()
    assert_matches_oracle([*params, extreme], oracle)


def test_grad_scaler_unscales_and_skips_overflows(factory, device):
    params = create_params(device)
    optimizer, oracle = factory(params), factory.create_oracle(params)
    scaler = torch.amp.GradScaler(device.type)
    for factor in (1, math.inf, 1, 1):
        optimizer.zero_grad()
        if factor == 1:
            oracle.step([param.detach().cos() for param in params])
        scaler.scale(factor * sum(param.sin().sum() for param in params)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert_matches_oracle(params, oracle)


def test_step_does_not_modify_or_alias_gradients(factory, backend):
    for params in (create_params(backend), create_params(backend, shapes=[(5,)])):
        optimizer, oracle = factory(params), factory.create_oracle(params)
        set_grads(params, 0)
        for _ in range(4):
            grads = [(param.grad.mul_(-0.9), param.grad.clone()) for param in params]  # as accumulation does
            oracle.step([param.grad for param in params])
            optimizer.step()
            for param, (grad, values) in zip(params, grads, strict=True):
                assert param.grad is grad
                assert_identical(grad, values)
        assert_matches_oracle(params, oracle)


def test_autograd_detects_a_step_between_forward_and_backward(factory, backend):
    params = create_params(backend)
    loss = params[0].square().sum()
    run_steps(factory(params), range(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("non_finite", [math.nan, math.inf, -math.inf])
def test_non_finite_gradient_affects_only_its_weight(factory, backend, non_finite):
    finite_params = create_params(backend)
    oracle = factory.create_oracle(finite_params)
    # The last weight of the last tensor is the extra one, and starts between the terminals.
    params = [*finite_params[:2], Parameter(torch.cat([finite_params[2], finite_params[2][:1]]))]
    optimizer = factory(params)
    for step in range(3):
        set_grads(params, step)
        params[2].grad[-1] = non_finite
        oracle.step([params[0].grad, params[1].grad, params[2].grad[:-1]])
        optimizer.step()
    assert not params[2][-1].isfinite()
    assert_matches_oracle([*params[:2], params[2][:-1]], oracle)


def test_sparse_gradients_act_as_dense_ones(factory, backend):
    torch.manual_seed(0)
    embedding = torch.nn.Embedding(6, 2, sparse=True, device=backend)
    optimizer, oracle = factory(embedding.parameters()), factory.create_oracle([embedding.weight])
    for rows in ([0, 4, 4], [1, 4]):
        optimizer.zero_grad()
        embedding(torch.tensor(rows, device=backend)).square().sum().backward()
        oracle.step([embedding.weight.grad.to_dense()])
        optimizer.step()
    assert embedding.weight.grad.is_sparse
    assert_matches_oracle([embedding.weight], oracle)


def test_the_import_and_a_tiny_network_load_nothing_heavier_than_torch():
    code = """if True:
        import sys, torch
        old = set(sys.modules)
        import fracbp.optim
        print(*set(sys.modules) - old)
        model = torch.nn.Linear(13, 10)
        model(torch.ones(13)).sum().backward()
        fracbp.optim.CaputoSGD(model.parameters(), 0.1, 0.5).step()
        assert not {"numba", "llvmlite"} & set(sys.modules)
    """
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {name.partition(".")[0] for name in loaded.split()} - sys.stdlib_module_names == {"fracbp"}
