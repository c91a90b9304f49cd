"""The built-in tasks against a plain loop, under `vmap`, and against closed forms."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import yaml
from torch import nn
from torch.func import functional_call, stack_module_state, vmap
from torch.utils.data import TensorDataset

import fracbp as package  # `fracbp` is the fixture that runs the command
from fracbp.config.builder import read_experiment_grid
from fracbp.tasks import (
    analytic_functions,
    blob_autoencoder,
    friedman_mlp,
    mackey_glass_lstm,
    markov_transformer,
    noisy_quadratic,
    poisson_pinn,
    signal_cnn,
)
from tests.tasks.plain_loop import OPTIMIZERS, PLAIN_SETTINGS, assert_matches, train_plain_loop

SUITE = {
    "noisy_quadratic": noisy_quadratic.create_task(),
    "friedman_mlp": friedman_mlp.create_task(),
    "signal_cnn": signal_cnn.create_task(),
    "mackey_glass_lstm": mackey_glass_lstm.create_task(),
    "poisson_pinn": poisson_pinn.create_task(),
    "markov_transformer": markov_transformer.create_task(),
    "blob_autoencoder": blob_autoencoder.create_task(),
}
TASKS = SUITE | {
    "rosenbrock": analytic_functions.create_rosenbrock_task(),
    "beale": analytic_functions.create_beale_task(),
}


def create_model(task, seed):
    torch.manual_seed(seed)
    return task.model()


def create_batch(task, seed, dtype):
    if task.data is None:
        return None
    return [each.to(dtype) if each.is_floating_point() else each for each in task.data(seed)[0][:32]]


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("name", TASKS)
def test_a_built_in_task_equals_its_plain_loop(tmp_path, name, kind):
    task, (settings, optimizer_class) = TASKS[name], OPTIMIZERS[kind]
    epochs, batch_size, lr = (4, None, 0.0005) if task.data is None else (1, 1024, 0.005)
    settings = settings | {"task": name, "optimizer.lr": lr, "train.epochs": epochs, "seed": 5}
    if task.data and kind != "rule":  # the other kinds read 128 rows of each set, which is faster
        datasets = tuple(TensorDataset(*dataset[:128]) for dataset in task.data(5))
        task = settings["task"] = replace(task, data=datasets)
        batch_size = 32
    settings |= {"train.batch_size": batch_size} if batch_size else {}
    study = package.run(PLAIN_SETTINGS | settings, tmp_path)
    expected = train_plain_loop(
        task, lambda model: optimizer_class(model.parameters(), lr=lr), 5, epochs, batch_size
    )
    assert_matches(tmp_path, study, *expected)


@pytest.mark.parametrize("name", SUITE)
def test_data_depend_on_the_seed_alone(name):
    first, repeated, other = (SUITE[name].data(seed) for seed in (0, 0, 1))
    assert [len(dataset) for dataset in first] == [4096, 1024, 1024]
    for dataset, repeated_dataset, other_dataset in zip(first, repeated, other, strict=True):
        torch.testing.assert_close(dataset.tensors, repeated_dataset.tensors, rtol=0, atol=0)
        assert not any(map(torch.equal, dataset.tensors, other_dataset.tensors))


class LossModule(nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch):
        return self.loss(self.model, batch)


@pytest.fixture
def disable_vmap_fallback():
    """Make an operator without a batching rule raise an error."""
    was_enabled = torch._C._functorch._is_vmap_fallback_enabled()
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(was_enabled)


@pytest.mark.usefixtures("disable_vmap_fallback")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", [name for name in TASKS if name != "mackey_glass_lstm"])
def test_vmap_gives_each_model_its_own_loss_and_gradients(name, dtype):
    task = TASKS[name]
    modules = [LossModule(create_model(task, seed).to(dtype), task.loss) for seed in range(2)]
    batches = [create_batch(task, seed, dtype) for seed in range(2)]
    stacked_batch = task.data and [torch.stack(tensors) for tensors in zip(*batches, strict=True)]
    parameters, buffers = stack_module_state(modules)
    compute_losses = vmap(partial(functional_call, modules[0]), in_dims=(0, 0 if task.data else None))
    losses = compute_losses((parameters, buffers), (stacked_batch,))
    losses.sum().backward()
    for index, (module, batch) in enumerate(zip(modules, batches, strict=True)):
        expected_loss = module(batch)
        expected_loss.backward()
        torch.testing.assert_close(losses[index], expected_loss)
        for key, parameter in module.named_parameters():
            torch.testing.assert_close(parameters[key].grad[index], parameter.grad)


@pytest.mark.parametrize("name", SUITE)
def test_the_loss_and_the_metric_follow_the_device_and_read_no_value(name):
    task = SUITE[name]
    model = task.model().to("meta")
    batch = [tensor.to("meta") for tensor in create_batch(task, 0, torch.float32)]
    for value in task.loss(model, batch), task.metric.compute(model, [batch, batch]):
        assert value.is_meta
        assert value.shape == ()


def test_the_quadratic_has_its_condition_number_and_minimiser():
    factor, minimiser = noisy_quadratic.create_problem()
    hessian = factor.double().T @ factor.double()
    assert torch.linalg.cond(hessian).item() == pytest.approx(60 / 0.01, rel=1e-4)

    train_set, *held_out_sets = noisy_quadratic.create_data(0)
    inputs = train_set.tensors[0].double()
    assert (inputs.T @ inputs / len(inputs) - hessian).norm() < 0.1 * hessian.norm()
    model = noisy_quadratic.create_model()
    model.load_state_dict({"weight": minimiser.T})
    assert noisy_quadratic.compute_loss(model, train_set.tensors).item() == pytest.approx(0.5, abs=0.04)
    for dataset in held_out_sets:
        assert noisy_quadratic.compute_excess_loss(model, [dataset.tensors]) < 1e-9


def test_friedmans_response_scores_the_noise_floor():
    inputs = torch.tensor([[1, 0.5, 0, 0.3, 0.4, 9, 9, 9, 9, 9]])
    assert friedman_mlp.compute_response(inputs).item() == pytest.approx(10 + 5 + 3 + 2)

    def predict_response(features):
        response = friedman_mlp.compute_response(features / math.sqrt(12) + 0.5)
        return (response - friedman_mlp.TARGET_MEAN) / friedman_mlp.TARGET_STD

    batch = friedman_mlp.create_data(0)[0].tensors
    assert friedman_mlp.compute_rmse(predict_response, [batch]).item() == pytest.approx(1, abs=0.04)


def test_a_matched_filter_classifies_noiseless_signals(monkeypatch):
    monkeypatch.setattr(signal_cnn, "NOISE_STD", 0)

    def compute_similarities(signals):
        return nn.functional.conv1d(signals, signal_cnn.create_templates()[:, None]).amax(2)

    assert signal_cnn.compute_accuracy(compute_similarities, [signal_cnn.create_data(0)[0].tensors]) == 1


def test_the_mackey_glass_series_has_its_delay_and_fixed_point_and_is_chaotic():
    integrate_series = mackey_glass_lstm.integrate_series
    assert integrate_series([2] + [0] * 17, 2) == pytest.approx([0.4 / 1025, 0.9 * 0.4 / 1025])
    assert integrate_series([1] * 18, 50) == pytest.approx([1] * 50)
    first, second = (torch.tensor(integrate_series([start] * 18, 5000)) for start in (1.2, 1.2 + 1e-6))
    assert (first - second)[:100].abs().max() < 1e-4
    assert (first - second)[-1000:].abs().max() > 0.3


def test_the_forecast_sets_are_consecutive_and_disjoint_in_time(monkeypatch):
    monkeypatch.setattr(mackey_glass_lstm, "integrate_series", lambda _, count: list(range(count)))
    previous_end = -math.inf
    for dataset in mackey_glass_lstm.create_data(0):
        windows, targets = (
            (each * mackey_glass_lstm.SERIES_STD + mackey_glass_lstm.SERIES_MEAN).round()
            for each in dataset.tensors
        )
        assert (windows.diff(dim=1) == 6).all()
        assert (targets - windows[:, -1] == 24).all()
        assert windows.min() > previous_end
        previous_end = targets.max()


def test_the_exact_solution_has_zero_residual_and_zero_error():
    model = poisson_pinn.SolutionNetwork().double()
    points, sources = (each.double() for each in poisson_pinn.create_data(0)[0].tensors)
    model.forward = lambda x: torch.sin(math.pi * x) + torch.sin(2 * math.pi * x) / 4
    assert poisson_pinn.compute_loss(model, [points, sources]) < 1e-12  # the sources are rounded to float32
    assert poisson_pinn.compute_relative_error(model, [[points, sources]]) < 1e-14

    # A linear term leaves the residual at zero, so only the boundary term detects it.
    model.forward = lambda x: poisson_pinn.compute_solution(x) + x / 2
    assert poisson_pinn.compute_loss(model, [points, sources]).item() == pytest.approx(0.25)
    model.forward = lambda x: 1.1 * poisson_pinn.compute_solution(x)
    assert poisson_pinn.compute_relative_error(model, [[points, sources]]).item() == pytest.approx(0.1)


def test_the_true_chain_scores_the_perplexity_of_its_entropy_rate():
    transitions = markov_transformer.create_transitions()
    pairs = markov_transformer.compute_stationary_distribution(transitions)
    torch.testing.assert_close(torch.einsum("ij,ijk->jk", pairs, transitions), pairs)
    floor = (pairs * torch.special.entr(transitions).sum(-1)).sum().exp().item()
    assert floor == pytest.approx(3.53, abs=0.01)

    def compute_logits(tokens):
        return transitions[tokens.roll(1, 1), tokens].log()  # position 0 is not scored

    batch = markov_transformer.create_data(0)[0].tensors
    perplexity = markov_transformer.compute_perplexity(compute_logits, [batch])
    assert perplexity.item() == pytest.approx(floor, rel=0.02)


def test_the_transformer_is_causal():
    model = create_model(SUITE["markov_transformer"], 0)
    logits, changed_logits = model(torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 3, 9, 5, 6, 7]]))
    torch.testing.assert_close(logits[:4], changed_logits[:4])
    assert ((logits - changed_logits)[4:].abs().amax(1) > 1e-4).all()


def test_a_blob_is_a_gaussian_of_the_distance_from_its_centre():
    image = blob_autoencoder.render_blobs(torch.tensor([[0.2, 0.6]]), torch.tensor([[0.2]])).view(6, 6)
    squared_pixel_distances = (torch.arange(6)[:, None] - 1) ** 2 + (torch.arange(6) - 3) ** 2
    torch.testing.assert_close(image, torch.exp(-squared_pixel_distances / 2))


@pytest.mark.parametrize(
    ("name", "start", "start_value", "minimiser"),
    [("rosenbrock", [-1.2, 1.0], 24.2, [1.0, 1.0]), ("beale", [1.0, 1.0], 14.203125, [3.0, 0.5])],
)
def test_a_test_function_has_its_start_and_minimum(name, start, start_value, minimiser):
    task = TASKS[name]
    model, other_model = create_model(task, 0), create_model(task, 1)
    assert model.position.tolist() == pytest.approx(start, abs=0.2)
    assert not torch.equal(model.position, other_model.position)

    model.load_state_dict({"position": torch.tensor(start)})
    assert task.loss(model, None).item() == pytest.approx(start_value)
    model.load_state_dict({"position": torch.tensor(minimiser)})
    loss = task.loss(model, None)
    loss.backward()
    assert loss.item() == 0
    assert model.position.grad.tolist() == [0, 0]


def test_the_small_suite_lists_its_seven_tasks_in_python():
    assert read_experiment_grid({"suite": "small"}, is_multirun=False) == {"task": list(SUITE)}
    assert [task.name for task in TASKS.values()] == list(TASKS)


def test_the_small_suite_lists_its_seven_tasks_in_the_command(fracbp):
    hydra = yaml.safe_load(fracbp("suite=small", "--cfg", "hydra").out)["hydra"]
    assert hydra["mode"] == "MULTIRUN"
    assert hydra["sweeper"]["params"] == {"task": ",".join(SUITE)}
