"""A replayed step equals the eager one bit for bit, and a step that cannot be replayed runs eagerly."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from fracbp.caching import clear_call_caches
from fracbp.engine.cpu_graph import CpuGraphRunner
from fracbp.observation import observe_operations


def differentiate(compute_loss):
    @torch.enable_grad()
    def compute_gradient(inputs, state):
        inputs = inputs.clone().requires_grad_()
        return torch.autograd.grad(compute_loss(inputs, state), inputs)[0]

    return compute_gradient


def fill_slices(inputs, state):
    result = torch.empty(4, 6)
    result[:2], result[2:] = inputs[2:].exp(), inputs[:2].sin()
    return result.t_().cos().t_()


def normalize_batch(inputs, state):
    """`native_batch_norm` updates its statistics, although its schema does not say so."""
    return functional.batch_norm(inputs, state["mean"], state["variance"], training=True).sin().sum()


STEPS = {
    "temporaries of one size": lambda x, _: (a := x.exp()).sin().cos().tanh().mul(a).sigmoid() - a,
    "a modified constant": lambda x, _: x * torch.tensor([1.0] * 6).add_(x[0]),
    "a modified fill": lambda x, _: x.new_ones(4, 6).add_(x) * torch.zeros(6).sub_(x[0]),
    "numbers": lambda x, _: ((0.1 - x) * 0.3 / 7 + 1e-50).mul_(1.1).div_(3) + (x.double() * 0.1).float(),
    "a large integer": lambda x, _: x + (2**60 + 2**36 + 1),
    "numbers with options": lambda x, _: torch.rsub(x, 0.1, alpha=3) + x.div(0.3, rounding_mode="floor"),
    "mixed dtypes": lambda x, _: (x > 0) * 0.1 + x.long() / 3 + x.bfloat16() * 0.1 + x * x.double().sum(),
    "writes through views": fill_slices,
    "several results": lambda x, _: x.sort(1).values + x.max(0).indices + torch.stack(x.unbind()[::-1]),
    "casts": lambda x, _: (x.double() / 3).float() + (x > 0) + x.view(torch.int32) % 7,
    "a reduced loss": lambda x, _: x * functional.mse_loss(x, x.flip(0)),
    "lasting state": lambda x, state: x + state["mean"].lerp_(x[0], 0.5),
    "a list of tensors": lambda x, _: torch.add(*torch._foreach_sqrt([x.abs(), x.exp()])),
    "random draws": lambda x, state: x * torch.empty_like(x).normal_(generator=state["generator"]),
    "a copying reshape": torch.inference_mode()(lambda x, _: x.T.reshape(4, 6) + 1),
    "batch statistics": differentiate(normalize_batch),
    "absent gradients": differentiate(lambda x, _: functional.layer_norm(x, [6]).log_softmax(0)[0].sum()),
}


def run_steps(compute, runner):
    state = {"mean": torch.zeros(6), "variance": torch.ones(6), "generator": torch.Generator().manual_seed(1)}
    output, outputs, calls = torch.empty(4, 6), [], []

    def take_step(inputs):
        calls.append(inputs)
        output.copy_(compute(inputs, state))

    for inputs in torch.randn(4, 4, 6, generator=torch.Generator().manual_seed(0)):
        runner(take_step, inputs)
        outputs.append(output.clone())
    return [*outputs, state["mean"], state["variance"]], len(calls)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", STEPS)
def test_a_replay_equals_the_eager_step(name):
    expected, _ = run_steps(STEPS[name], lambda step, inputs: step(inputs))
    actual, call_count = run_steps(STEPS[name], CpuGraphRunner(torch.device("cpu")))
    assert call_count == 1
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, _: x * x.sum().item(),
        lambda x, _: x * x.tolist()[0][0],
        lambda x, _: x * len(x[x > 0]),
        lambda x, _: x.to_sparse().to_dense(),
        lambda x, _: torch.complex(x, x).conj().mul(2).imag,
    ],
    ids=["item", "tolist", "mask", "sparse", "conjugate"],
)
def test_a_step_that_cannot_be_replayed_runs_eagerly_after_one_line(compute, caplog):
    clear_call_caches()
    expected, _ = run_steps(compute, lambda step, inputs: step(inputs))
    actual, call_count = run_steps(compute, CpuGraphRunner(torch.device("cpu")))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    [line] = caplog.messages
    assert call_count == 4 and "without a CPU graph" in line


def test_observers_in_two_threads_leave_the_compiler_enabled():
    """Each would restore the global flags that it found, which the first observer had set."""
    has_second_entered, has_first_left = Event(), Event()

    def observe_second():
        with observe_operations():
            has_second_entered.set()
            has_first_left.wait()

    with ThreadPoolExecutor(1) as pool:
        with observe_operations():
            pool.submit(observe_second)
            has_second_entered.wait(0.2)
        has_first_left.set()
    assert not is_in_torch_dispatch_mode()
