"""Groups of a task's networks under `vmap`, graphs, autocast and the compiler, against their plain loops."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state, vmap
from torch.utils.data import TensorDataset

from fracbp import Task
from fracbp.caching import clear_call_caches
from fracbp.config.builder import build_job_spec
from fracbp.engine import trainer
from fracbp.engine.backends import batching_rules, gradients
from fracbp.engine.scheduler import estimate_gpu_saving, train_trials
from fracbp.errors import UserError
from fracbp.jobs.model_selection import create_final_trial
from tests.engine.graph_emulation import describe_backend, emulate_gpu
from tests.tasks.plain_loop import OPTIMIZERS, PLAIN_SETTINGS, train_plain_loop
from tests.tasks.user_tasks import BOWL, MASKED_TOKENS, MULTI_LABEL, PINN, create_splits

CPU = torch.device("cpu")
LR, EPOCHS, BATCH_SIZE = 0.005, 3, 8


def compute_squared_error(model, batch):
    return (model(batch[0]) - batch[0].sum(1)).square().mean()


class Encoder(nn.Module):
    def __init__(self, create_layer):
        super().__init__()
        self.layer, self.output = create_layer(), nn.Linear(4, 4)

    def forward(self, sequences):
        states = self.layer(sequences)
        return self.output((states[0] if isinstance(states, tuple) else states).mean(1))


def create_sequence_task(name, create_layer):
    data = create_splits(lambda count: TensorDataset(torch.randn(count, 3, 4)))
    return Task(name, partial(Encoder, create_layer), data, compute_squared_error)


LSTM = create_sequence_task("lstm", lambda: nn.LSTM(4, 4, batch_first=True))
ATTENTION = create_sequence_task(
    "attention", lambda: nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True)
)
DROPOUT = create_sequence_task("dropout", lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True))
NOISY = replace(
    create_sequence_task(
        "noisy", lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 4), nn.Dropout(0.4, inplace=True))
    ),
    loss=lambda model, batch: compute_squared_error(model, [batch[0] + torch.randn_like(batch[0])]),
)


class PaddedSequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(30, 4, padding_idx=0), nn.LSTM(4, 4, batch_first=True)

    def forward(self, tokens):
        return nn.functional.dropout(self.lstm(self.embedding(tokens))[0], 0.3, self.training).mean(1)


PADDED = Task(
    "padded",
    PaddedSequences,
    create_splits(lambda count: TensorDataset(torch.randint(30, (count, 3)))),
    lambda model, batch: (model(batch[0]) - 1).square().mean(),
)
ITEMS = replace(MULTI_LABEL, name="items", data=lambda seed: tuple(map(list, MULTI_LABEL.data(seed))))


@pytest.fixture(autouse=True)
def empty_caches():
    clear_call_caches()


def create_trials(task, settings, seeds):
    common = {"task": task, "optimizer.lr": LR, "train.epochs": EPOCHS}
    common |= {} if task.data is None else {"train.batch_size": BATCH_SIZE}
    spec = build_job_spec(PLAIN_SETTINGS | common | settings)
    return [
        replace(create_final_trial(spec, seed, spec.width, spec.optimizer), keep_model=True) for seed in seeds
    ]


@torch.no_grad()
def train_group(trials, device=CPU):
    training = trainer.start_training(trials, device)
    while training.progress < 1:
        training.advance()
    return describe_backend(training.backend), training.get_results()


def assert_plain_results(task, trials, results, optimizer_class, **options):
    for trial, result in zip(trials, results, strict=True):
        model, scores = train_plain_loop(
            task,
            lambda model: optimizer_class(model.parameters(), lr=LR),
            trial.split.seed,
            EPOCHS,
            None if task.data is None else BATCH_SIZE,
            **options,
        )
        # Adam magnifies the rounding of a gradient that is zero in theory, like a bias's before a norm.
        torch.testing.assert_close(result.model["state_dict"], dict(model.state_dict()), rtol=1e-9, atol=1e-8)
        assert {name: result.metrics[name] for name in scores} == pytest.approx(scores, rel=1e-7)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(
    ("task", "seeds"),
    [
        *((task, (0, 0, 1)) for task in (MULTI_LABEL, PINN, LSTM, ATTENTION, NOISY, PADDED, BOWL)),
        (ITEMS, (2, 2, 2)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_small_modules_train_under_vmap_on_a_cpu(task, seeds, kind, caplog):
    settings, optimizer_class = OPTIMIZERS[kind]
    trials = create_trials(task, settings | {"train.max_grad_norm": 2.0}, seeds)
    backend, results = train_group(trials)
    assert backend == (
        "FlatUpdateBackend" if kind == "rule" else "BatchedGradientBackend",
        "VmapGradients",
        True,
    )
    assert not caplog.messages
    assert_plain_results(task, trials, results, optimizer_class, max_grad_norm=2.0)


@pytest.mark.parametrize(
    ("task", "seeds"), [(MULTI_LABEL, (0, 1, 2)), (NOISY, (0, 1, 2)), (NOISY, (2, 2, 2))]
)
def test_vmap_gives_the_curves_of_the_plain_loop(task, seeds):
    trials = create_trials(task, {}, seeds)
    [alone], together = train_group(trials[2:])[1], train_group(trials)[1][2]
    assert "descent/gradient_norm" in alone.curves
    torch.testing.assert_close(together.curves, alone.curves, equal_nan=True, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_each_emulated_graph_draws_the_dropout_masks_of_its_plain_loop(kind, monkeypatch, caplog):
    emulate_gpu(monkeypatch)
    settings, optimizer_class = OPTIMIZERS[kind]
    trials = create_trials(DROPOUT, settings, (0, 1))
    backend, results = train_group(trials)
    assert backend[1:] == ("LoopGradients", True) and not caplog.messages
    assert_plain_results(DROPOUT, trials, results, optimizer_class)


def test_vmap_is_rejected_if_the_loss_keeps_its_own_references_to_parameters(caplog):
    def create_model():
        model = MULTI_LABEL.model()
        model.decayed = [model[0].weight]
        return model

    def compute_loss(model, batch):
        return MULTI_LABEL.loss(model, batch) + 1e-4 * model.decayed[0].square().sum()

    task = replace(MULTI_LABEL, model=create_model, loss=compute_loss)
    assert train_group(create_trials(task, {"train.dtype": "float32"}, (0, 1, 2)))[0][1] == "LoopGradients"
    assert "through a second reference" in caplog.text


class ReassigningSGD(torch.optim.Optimizer):
    """Keeps the previous gradient without copying it, and gives each parameter a new tensor."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for weights in group["params"]:
                previous = self.state[weights].get("previous", 0)
                weights.data = weights.data - group["lr"] * (2 * weights.grad - previous)
                self.state[weights]["previous"] = weights.grad


@pytest.mark.parametrize("task", [MULTI_LABEL, DROPOUT], ids=lambda task: task.name)
def test_an_optimizer_may_keep_gradients_and_reassign_parameters(task, monkeypatch):
    emulate_gpu(monkeypatch)
    trials = create_trials(task, {"optimizer": ReassigningSGD}, (0, 1))
    backend, results = train_group(trials)
    assert backend[0] == "BatchedGradientBackend"
    assert_plain_results(task, trials, results, ReassigningSGD)


@pytest.mark.parametrize("optimizer", ["caputo_adam", torch.optim.AdamW])
@pytest.mark.parametrize("task", [MULTI_LABEL, NOISY, DROPOUT], ids=lambda task: task.name)
@torch.no_grad()
def test_a_group_resumes_exactly(task, optimizer, device):
    trials = create_trials(task, {"optimizer": optimizer}, (0, 1, 2))
    first, second = (trainer.start_training(trials, device) for _ in range(2))
    for _ in range(5):
        first.advance()
    second.load_state_dict(first.state_dict())
    assert second.step == first.step > 0
    for training in (first, second):
        while training.progress < 1:
            training.advance()
    expected, actual = ([result.metrics for result in each.get_results()] for each in (first, second))
    torch.testing.assert_close(actual, expected, rtol=0 if device == CPU else 1e-9, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("task", [MULTI_LABEL, PINN, DROPOUT], ids=lambda task: task.name)
def test_graphs_equal_the_plain_loop_on_a_gpu(task, kind, monkeypatch, caplog):
    trials, cuda = create_trials(task, OPTIMIZERS[kind][0], (0, 1, 2)), torch.device("cuda")
    backend, actual = train_group(trials, cuda)
    assert backend[2] and not caplog.messages
    monkeypatch.setattr("fracbp.engine.backends.verification.list_optimizations", lambda *_: [])
    for result, expected in zip(actual, train_group(trials, cuda)[1], strict=True):
        torch.testing.assert_close(
            result.model["state_dict"], expected.model["state_dict"], rtol=1e-7, atol=1e-7
        )


def test_a_network_whose_loss_raises_leaves_its_group_and_counts_as_diverged(caplog):
    def compute_loss(model, _):
        matrix = torch.diag(10 - model.position.abs())
        return model.position.square().sum() + 0 * torch.linalg.cholesky(matrix).sum()

    [trial] = create_trials(replace(BOWL, loss=compute_loss), {"optimizer": "sgd"}, [0])
    trials = [replace(trial, optimizer=trial.optimizer.replace_lr(lr)) for lr in (0.1, 0.2, 0.3, 50)]
    assert [result.status for result in train_trials(trials, [CPU])] == ["ok"] * 3 + ["diverged"]
    assert "LinAlgError, so each half is trained separately" in caplog.text


@pytest.mark.parametrize("layer_class", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True}, {"bias": False, "batch_first": True}]
)
def test_the_recurrent_batching_rules_equal_torch(layer_class, options):
    batching_rules.register_batching_rules()
    layers, inputs = [layer_class(3, 4, **options) for _ in range(2)], torch.randn(5, 6, 3)
    stacked = stack_module_state(layers)[0]
    actual = vmap(lambda weights: functional_call(layers[0], weights, (inputs,)))(stacked)
    for index, layer in enumerate(layers):
        outputs = torch.utils._pytree.tree_map(lambda tensor: tensor[index], actual)  # noqa: B023
        torch.testing.assert_close(outputs, layer(inputs))


def test_bfloat16_equals_a_loop_under_autocast_and_keeps_float32_weights():
    def compute_loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return MULTI_LABEL.loss(model.float(), [tensor.float() for tensor in batch])

    settings = {"optimizer": torch.optim.SGD, "train.dtype": "float32"}
    [[actual], [full]] = (
        train_group(create_trials(MULTI_LABEL, settings | {"train.precision": precision}, [0]))[1]
        for precision in ("bfloat16", "highest")
    )
    oracle = replace(MULTI_LABEL, loss=compute_loss, metric=None)
    expected, _ = train_plain_loop(
        oracle, lambda model: torch.optim.SGD(model.parameters(), LR), 0, EPOCHS, BATCH_SIZE
    )
    torch.testing.assert_close(actual.model["state_dict"], dict(expected.state_dict()), rtol=0, atol=0)
    assert not torch.equal(actual.model["state_dict"]["0.weight"], full.model["state_dict"]["0.weight"])


def test_bfloat16_is_refused_in_float64():
    with pytest.raises(UserError, match="no effect on float64"):
        build_job_spec({"train.dtype": "float64", "train.precision": "bfloat16"})


def test_one_compilation_serves_all_networks_and_a_wrong_one_is_rejected(monkeypatch, caplog):
    """The backends are stand-ins for Inductor, which takes half a minute."""
    graphs, compile_function = [], torch.compile

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def double_outputs(graph, inputs):
        return lambda *arguments: [2 * output for output in graph.forward(*arguments)]

    trials = create_trials(DROPOUT, {"optimizer": torch.optim.SGD, "train.compile": True}, (0, 1))
    for backend, expected in ((record_graph, "BatchedGradientBackend"), (double_outputs, "PlainBackend")):
        clear_call_caches(), torch.compiler.reset()
        monkeypatch.setattr(
            gradients.torch,
            "compile",
            lambda function, dynamic, options, backend=backend: compile_function(
                function, backend=backend, dynamic=dynamic
            ),
        )
        description, results = train_group(trials)
        assert description[0] == expected
        assert_plain_results(DROPOUT, trials, results, torch.optim.SGD)
    assert len(graphs) == 2  # for the full batches and for the last one
    assert [record.message for record in caplog.records if record.name == "fracbp"] == [
        "the task dropout trains without torch.compile, under which it differed from a plain PyTorch loop."
    ]


def test_a_gpu_is_chosen_for_captured_steps_and_not_for_small_eager_ones():
    def estimate_saving(task, optimizer):
        return estimate_gpu_saving(create_trials(task, {"optimizer": optimizer}, range(4)))

    assert estimate_saving(DROPOUT, "adamw") > 0 > estimate_saving(DROPOUT, torch.optim.AdamW)
    assert estimate_saving(MASKED_TOKENS, "adamw") < 0  # no graph can index by a mask


def test_a_recurrent_network_can_be_inspected_after_a_step_under_vmap():
    trials = create_trials(LSTM, OPTIMIZERS["rule"][0], (0, 1, 2))
    with torch.no_grad():
        backend = trainer.start_training(trials, CPU).backend
        backend.run(0, 1)
    assert describe_backend(backend)[1] == "VmapGradients"
    for isolated in backend.networks.isolated_modules:
        assert not isolated.take_snapshot().find_changes()


@pytest.mark.parametrize(
    ("layer", "shape", "is_unfolded"),
    [
        (nn.Conv1d(2, 4, 3, stride=2, padding=1), (2, 9), True),
        (nn.Conv2d(2, 5, (2, 3), stride=(2, 1), padding=(0, 2), bias=False), (2, 6, 5), True),
        (nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect"), (1, 5, 4), True),
        (nn.Conv2d(1, 4, 3, padding="same"), (1, 5, 4), False),
        (nn.Conv1d(2, 4, 3, dilation=2), (2, 9), False),
        (nn.Conv1d(2, 4, 3, groups=2), (2, 9), False),
        (nn.Conv1d(4, 2, 3), (4, 9), False),
    ],
)
def test_unfolded_convolutions_match_torch(layer, shape, is_unfolded):
    inputs = torch.randn(3, *shape, dtype=torch.float64, requires_grad=True)
    expected = layer.double()(inputs)
    with batching_rules.UnfoldedConvolutions():
        actual = layer(inputs)
    assert (actual.grad_fn.name() != expected.grad_fn.name()) == is_unfolded
    torch.testing.assert_close(actual, expected, check_stride=True)
    leaves = [inputs, *layer.parameters()]
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sin().sum(), leaves) for each in (actual, expected))
    )
