"""What the module backends need on a GPU, checked without one."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fracbp.caching import clear_call_caches
from fracbp.engine.backends import verification
from fracbp.engine.backends.gradients import LoopGradients, VmapGradients, use_aligned_copies
from fracbp.engine.backends.modules import FlatUpdateBackend
from fracbp.engine.cuda_graph import find_capture_obstacle
from fracbp.engine.trial_group import TrialGroup
from fracbp.object_graph import traverse
from tests.engine.stateful_modules import BatchNormalized, TwoLayers
from tests.engine.test_user_modules import TRAIN, create_trial

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def use_engine_state():
    clear_call_caches()
    with torch.no_grad():
        yield


def create_group(module, **settings):
    train = replace(TRAIN, dtype="float32", **settings)
    return TrialGroup([create_trial(module, seed, train=train, hidden=3) for seed in range(3)], CPU)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("gradients_class", [LoopGradients, VmapGradients])
def test_a_modules_step_on_fake_gpu_tensors_can_be_captured(gradients_class, monkeypatch):
    """Fake tensors on `cuda:0` also raise at any mismatch of devices. The backward pass is a stub."""
    trial_group = create_group(BatchNormalized, max_grad_norm=1.0, warmup=2, schedule="cosine")
    backend = FlatUpdateBackend(trial_group, trial_group.create_modules(), gradients_class)
    gradients = backend.gradients
    is_loop = gradients_class is LoopGradients
    objects = backend, gradients.batches.list_batches(0)[0] if is_loop else gradients.batches.stack_batches(0)
    tensors = [value for _, value, _ in traverse(objects) if isinstance(value, torch.Tensor)]
    with FakeTensorMode() as fake_mode:
        fakes = {id(each): torch.empty(each.shape, dtype=each.dtype, device="cuda:0") for each in tensors}
    backend, batch = deepcopy(objects, fakes | {id(trial_group): trial_group})

    def assign_gradients(loss):
        for parameter in backend.networks.isolated_modules[0].trainable:
            parameter.grad = parameter * loss

    def take_step(batch):
        if is_loop:
            backend.gradients._compute_gradient(0, batch)
        else:
            backend.gradients._write_gradients(batch)
        backend._apply_gradients(None)

    monkeypatch.setattr(torch.Tensor, "backward", assign_gradients)
    monkeypatch.setattr(torch.autograd, "grad", lambda loss, inputs: [each * loss for each in inputs])
    with fake_mode:
        assert find_capture_obstacle(take_step, batch) is None


def test_a_compiled_loss_is_traced_once_and_gets_aligned_parameters(monkeypatch):
    """Inductor's GPU kernels would fault on a parameter that is less aligned than the first network's."""
    compile_function, graphs, addresses = torch.compile, [], []
    torch.compiler.reset()

    def compile_graph(graph, example_inputs):
        def run_graph(*inputs):
            addresses.extend(each.data_ptr() for each in inputs)
            return graph(*inputs)

        graphs.append(graph)
        return run_graph

    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, **_: compile_function(function, backend=compile_graph, dynamic=False),
    )
    trial_group = create_group(TwoLayers)
    networks = trial_group.create_modules()
    networks.flatten_weights()
    parameters = [each for isolated in networks.isolated_modules for each in isolated.trainable]
    flat_addresses = [each.data_ptr() for each in parameters]
    assert any(address % 16 for address in flat_addresses)
    actual, expected = LoopGradients(trial_group, networks, True), LoopGradients(trial_group, networks)
    actual.compute(0), expected.compute(0)
    assert len(graphs) == 1
    assert {address % 16 for address in addresses} == {0}
    assert [each.data_ptr() for each in parameters] == flat_addresses
    torch.testing.assert_close(actual.flat, expected.flat)


def test_aligned_copies_do_not_hide_that_a_module_moved_a_parameter():
    parameter = torch.nn.Parameter(torch.zeros(4)[1:])
    with use_aligned_copies([parameter]):
        parameter.data = torch.ones(3)
    assert parameter.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("precision", "float32_factor", "float64_factor", "is_accepted"),
    [
        ("bfloat16", 1.6, 1.0, True),
        ("bfloat16", 1.6, 1.01, False),
        ("bfloat16", 3.0, 1.0, False),
        ("highest", 1.03, 1.0, False),
    ],
)
def test_a_difference_at_low_precision_is_accepted_only_if_it_is_moderate_and_absent_in_float64(
    precision, float32_factor, float64_factor, is_accepted, monkeypatch
):
    class ScaledGradients(LoopGradients):
        def compute(self, step):
            super().compute(step)
            self.flat *= float64_factor if self.flat.dtype == torch.float64 else float32_factor

    optimization = verification.Optimization("scaled gradients", ScaledGradients)
    monkeypatch.setattr(verification, "list_optimizations", lambda *_: [optimization])
    trial_group = create_group(TwoLayers, precision=precision)
    selected = verification.select_optimization(trial_group, trial_group.create_modules())
    assert selected == (optimization if is_accepted else None)
