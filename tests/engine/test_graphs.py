"""A step that a CUDA graph cannot capture runs eagerly, and a failed capture raises its first error."""

from copy import deepcopy

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fracbp.caching import clear_call_caches
from fracbp.config.data import Split
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.engine import cuda_graph, scheduler
from fracbp.engine.backends.batched import BatchedBackend
from fracbp.engine.backends.gradients import LoopGradients
from fracbp.engine.trial_group import TrialGroup
from fracbp.object_graph import traverse
from fracbp.torch_runtime import use_float32_precision
from tests.engine import stateful_modules as modules
from tests.engine.reference_loop import assert_same_network, train_alone
from tests.engine.test_scheduler import RULES
from tests.engine.test_user_modules import create_trial
from tests.synthetic import create_synthetic_data

STEPS = {
    "a host tensor": (lambda x: x + torch.ones(3).to(x.device), "copies between"),
    "a constant": (lambda x: x * torch.tensor([2.0], device=x.device), "copies between"),
    "a host index": (lambda x: torch.ops.aten.index(x, [None, torch.tensor([1, 0, 2])]), "copies between"),
    "a copy to the host": (lambda x: x.sum().cpu(), "copies between"),
    "a value": (lambda x: x.sum().item(), "reads a value"),
    "a dynamic shape": (lambda x: x.nonzero(), "reads a value"),
    "a scalar on the host": (lambda x: x * torch.full((), 2.0), None),
    "device operations": (lambda x: (x @ x.T).softmax(1) + torch.ones(2, device=x.device), None),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_that_involve_the_host_are_found(name, device):
    """Without a GPU, fake tensors emulate those on `cuda:0`."""
    step, expected = STEPS[name]
    is_fake = device.type == "cpu"
    with FakeTensorMode(shape_env=ShapeEnv()) if is_fake else torch.no_grad():
        obstacle = cuda_graph.find_capture_obstacle(step, torch.ones(2, 3, device="cuda:0"))
    assert obstacle is None if expected is None else expected in obstacle


@pytest.mark.parametrize(
    "rule", [*RULES, {"alpha": 0.5, "final_alpha": 1}, {"order": 0.3, "memory": "full"}], ids=str
)
def test_a_built_in_rules_step_on_fake_gpu_tensors_can_be_captured(rule):
    """Fake tensors on `cuda:0` also raise at any mismatch of devices."""
    train, data = TrainSpec(2, 8, warmup=2, schedule="cosine"), create_synthetic_data(30, 4, 2)
    trials = [
        Trial(data, Split(), ModelSpec(hidden), BuiltInOptimizerSpec(lr=0.1, **rule), train)
        for hidden in (3, 5)
    ]
    trial_group = TrialGroup(trials, torch.device("cpu"))
    backend = BatchedBackend(trial_group, trial_group.create_dense_networks(None))
    objects = backend, backend.batches.get_indices(0)
    tensors = [value for _, value, _ in traverse(objects) if isinstance(value, torch.Tensor)]
    with FakeTensorMode():
        fakes = {
            id(each): torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="cuda:0")
            for each in tensors
        }
    backend, indices = deepcopy(objects, fakes)
    with indices.fake_mode:
        assert cuda_graph.find_capture_obstacle(backend._take_step, indices) is None


def test_ending_an_invalid_capture_does_not_hide_the_first_error(monkeypatch):
    class InvalidGraph:
        def capture_begin(self, pool, capture_error_mode):
            pass

        def capture_end(self):
            raise RuntimeError("operation failed due to a previous error during capture")

    def step(argument):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.cuda, "CUDAGraph", InvalidGraph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(cuda_graph, "_reset_after_invalid_capture", lambda pool: None)
    with pytest.raises(torch.OutOfMemoryError):
        cuda_graph._capture_graph(step, None)


@pytest.mark.gpu
def test_running_out_of_memory_during_a_capture_halves_the_group(monkeypatch):
    compute_gradient, group_sizes = LoopGradients._compute_gradient, set()

    def compute_gradient_or_fail(self, index, batch):
        group_sizes.add(len(self.trial_group.trials))
        if index == 2 and torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError
        compute_gradient(self, index, batch)

    class Hooked(modules.TwoLayers):
        def set_up(self, hidden):
            self.last.weight.register_hook(lambda gradient: gradient / 2)

    monkeypatch.setattr(LoopGradients, "_compute_gradient", compute_gradient_or_fail)
    trials = [create_trial(Hooked, seed) for seed in range(4)]
    for trial, result in zip(trials, scheduler.train_trials(trials, [torch.device("cuda")]), strict=True):
        assert_same_network(result, train_alone(trial))
    assert group_sizes == {4, 2}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "module", [modules.HostZeros, modules.HostConstant, modules.ListIndex, modules.SpectralScale]
)
def test_a_module_that_needs_the_host_falls_back_in_one_line_and_leaves_the_gpu_usable(module, caplog):
    clear_call_caches()
    cuda = torch.device("cuda")
    scheduler.train_trials([create_trial(module)], [cuda])
    [line] = caplog.messages
    assert "without a CUDA graph" in line
    for trial in (create_trial(modules.CheckpointedDropout), create_trial(modules.BatchNormalized)):
        assert_same_network(scheduler.train_trials([trial], [cuda])[0], train_alone(trial, device=cuda))


@pytest.mark.gpu
@pytest.mark.parametrize("layer", ["convolution", "lstm"])
def test_the_highest_precision_excludes_tf32_from_cudnn(layer):
    torch.manual_seed(0)
    module = torch.nn.Conv2d(64, 64, 3) if layer == "convolution" else torch.nn.LSTM(256, 256)
    inputs = torch.randn(32, 64, 32, 32) if layer == "convolution" else torch.randn(8, 64, 256)
    expected, errors = module.double()(inputs.double())[0], {}
    for precision in ("high", "highest"):
        with use_float32_precision(precision, torch.device("cuda")):
            actual = module.float().cuda()(inputs.cuda())[0]
        errors[precision] = float((actual.cpu() - expected).norm() / expected.norm())
    assert errors["highest"] < 1e-5 < errors["high"]
