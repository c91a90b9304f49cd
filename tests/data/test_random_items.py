"""A Dataset whose items are random is read in each epoch, reproducibly, and once for each seed."""

import pickle
import random
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset

import fracbp
from fracbp.caching import clear_call_caches
from fracbp.config.data import Split
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.data import random_items
from fracbp.data.adapters import create_custom_data_spec, create_data_spec
from fracbp.data.loading import has_random_items, load_dataset
from fracbp.data.prepared import get_split_indices
from fracbp.engine import trainer
from fracbp.engine.scheduler import train_trials
from fracbp.engine.trial_group import TrialGroup, get_epoch_permutation
from fracbp.errors import UserError

CPU = torch.device("cpu")
ITEM_COUNT = 30
INPUTS = np.random.default_rng(0).normal(size=(ITEM_COUNT, 3)).astype(np.float32)
GLOBAL_GENERATOR = np.random.default_rng(3)
READ_COUNTS = Counter()


class NoisyDataset(Dataset):
    """Adds `draw(self, index)` to the input and to the target."""

    def __init__(self, draw, state=None):
        self.draw, self.state = draw, state

    def __len__(self):
        return ITEM_COUNT

    def __getitem__(self, index):
        READ_COUNTS[index] += 1
        noise = np.float32(self.draw(self, index))
        return INPUTS[index] + noise, INPUTS[index, 0] + noise + 2


def count_visits(dataset, index):
    dataset.state[index] += 1
    return dataset.state[index] // 5 / 8


def draw_once(dataset, index):
    if index not in dataset.state:
        dataset.state[index] = random.random()
    return dataset.state[index]


def draw_from_index(dataset, index):
    np.random.seed(index)
    return np.random.rand()


class Jitter:
    def __init__(self):
        self.draw = random.Random(2).random

    def __call__(self):
        return self.draw()


GLOBAL_TRANSFORM = Jitter()
RANDOM_DATASETS = {
    "torch": lambda: NoisyDataset(lambda *_: torch.rand(())),
    "numpy": lambda: NoisyDataset(lambda *_: np.random.rand()),
    "python": lambda: NoisyDataset(lambda *_: random.random()),
    "rare": lambda: NoisyDataset(lambda *_: random.random() < 0.01),
    "own_numpy": lambda: NoisyDataset(lambda self, _: self.state.random(), np.random.default_rng(1)),
    "own_legacy": lambda: NoisyDataset(lambda self, _: self.state.randn(), np.random.RandomState(1)),
    "own_python": lambda: NoisyDataset(lambda self, _: self.state.random(), random.Random(1)),
    "own_torch": lambda: NoisyDataset(
        lambda self, _: torch.rand((), generator=self.state), torch.Generator()
    ),
    "module_level": lambda: NoisyDataset(lambda *_: GLOBAL_GENERATOR.random()),
    "global_transform": lambda: NoisyDataset(lambda *_: GLOBAL_TRANSFORM()),
    "counter": lambda: NoisyDataset(count_visits, torch.zeros(ITEM_COUNT)),
    "subset": lambda: Subset(NoisyDataset(lambda *_: random.random()), range(20)),
}


def serialize_state(dataset):
    state = getattr(dataset, "state", None)
    state = state.get_state() if isinstance(state, torch.Generator) else state
    return pickle.dumps([state.tolist() if isinstance(state, torch.Tensor) else state, GLOBAL_GENERATOR])


def read_epochs(spec, seed, epochs):
    clear_call_caches()
    read_epoch = load_dataset(spec).epoch_source.create_reader(seed)
    return {epoch: np.hstack(read_epoch(epoch)).tobytes() for epoch in epochs}


def create_trial(spec, seed=0, lr=0.05, fold=0, bins=None):
    split = Split(seed, 0.25, fold)
    return Trial(
        spec,
        split,
        ModelSpec(4, bins=bins),
        BuiltInOptimizerSpec(lr=lr, alpha=1),
        TrainSpec(6, 8),
        keep_model=True,
    )


@pytest.mark.parametrize("name", RANDOM_DATASETS)
def test_epochs_differ_and_depend_on_seed_and_epoch_alone(name):
    dataset = RANDOM_DATASETS[name]()
    state_before = serialize_state(dataset)
    spec = create_data_spec(dataset)
    expected = read_epochs(spec, 0, range(12))
    assert len(set(expected.values())) > 1
    assert (read_epochs(spec, 1, range(12)) == expected) == (name == "counter")
    assert create_data_spec(dataset) == spec
    assert read_epochs(create_data_spec(dataset), 0, [9, 2, 11]) == {
        epoch: expected[epoch] for epoch in (9, 2, 11)
    }
    assert serialize_state(dataset) == state_before


def test_counter_advances_as_in_a_plain_loop():
    dataset = RANDOM_DATASETS["counter"]()
    read_epoch = load_dataset(create_data_spec(dataset)).epoch_source.create_reader(0)
    for epoch in range(7):
        assert np.array_equal(read_epoch(epoch)[0], [dataset[index][0] for index in range(ITEM_COUNT)])


class DelegatingDataset(Dataset):
    def __init__(self, wrapped):
        self.wrapped = wrapped

    def __getattr__(self, name):
        return getattr(self.wrapped, name)

    def __len__(self):
        return len(self.wrapped)

    def __getitem__(self, index):
        return self.wrapped[index]


def test_fixed_items_stay_resident():
    with tempfile.TemporaryFile() as file:
        for dataset in [
            NoisyDataset(draw_once, {}),
            NoisyDataset(draw_from_index),
            NoisyDataset(lambda self, _: self.state.tell(), file),
            NoisyDataset(lambda self, index: self.state(index), lru_cache(lambda index: index)),
            DelegatingDataset(NoisyDataset(lambda *_: 0)),
            (NoisyDataset(lambda *_: 0), RANDOM_DATASETS["torch"]()),
        ]:
            assert not has_random_items(create_data_spec(dataset))


def test_in_place_transform_leaves_the_callers_tensors_unchanged():
    class MutatingDataset(TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index].add_(1), index % 2

    inputs = torch.zeros(ITEM_COUNT, 2)
    read_epoch = load_dataset(create_data_spec(MutatingDataset(inputs))).epoch_source.create_reader(0)
    assert (read_epoch(2)[0] == 3).all()
    assert not inputs.any()


def test_unseedable_randomness_is_refused():
    with pytest.raises(UserError, match=r"same seeds.*global generators"):
        create_data_spec(NoisyDataset(lambda *_: np.random.default_rng().random()))


def test_bayesian_optimizer_is_refused():
    with pytest.raises(UserError, match="needs fixed data"):
        fracbp.run({"dataset": RANDOM_DATASETS["torch"](), "optimizer": "evidence", "model.hidden": 2})


def test_random_images_and_labels_stay_paired():
    class RandomImages(Dataset):
        def __len__(self):
            return ITEM_COUNT

        def __getitem__(self, index):
            level = random.choice([0, 255])
            return Image.new("L", (2, 2), level), "white" if level else "black"

    dataset = load_dataset(create_data_spec(RandomImages()))
    inputs, targets = dataset.epoch_source.create_reader(0)(1)
    assert dataset.classes == ["black", "white"]
    assert np.array_equal(inputs[:][:, 0], targets)
    assert not np.array_equal(targets, dataset.targets)


def test_training_equals_a_plain_loop_over_the_epochs(device):
    spec = create_data_spec(RANDOM_DATASETS["own_numpy"]())
    trials = [create_trial(spec, seed, fold=fold) for seed in (0, 1) for fold in (0, 1)]
    for trial, outcome in zip(trials, train_trials(trials, [torch.device(device)]), strict=True):
        module = TrialGroup([trial], CPU).create_modules().isolated_modules[0].module
        optimizer = torch.optim.SGD(module.parameters(), 0.05)
        read_epoch = load_dataset(spec).epoch_source.create_reader(trial.split.seed)
        rows = get_split_indices(spec, trial.split)
        for epoch in range(6):
            inputs, targets = (torch.tensor(array, dtype=torch.float32) for array in read_epoch(epoch))
            for batch in torch.tensor(rows.train)[
                get_epoch_permutation(trial.split.seed, epoch, len(rows.train))
            ].split(8):
                optimizer.zero_grad()
                (nn.functional.mse_loss(module(inputs[batch]), targets[batch]) / 2).backward()
                optimizer.step()
        predictions = module(torch.tensor(load_dataset(spec).inputs[rows.test])).detach().numpy()
        expected = np.sqrt(np.mean((predictions - load_dataset(spec).targets[rows.test]) ** 2))
        assert outcome.metrics["test_rmse"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("name", "bins"), [("torch", 3), ("counter", None)])
def test_resume_and_threads_give_the_same_result(name, bins):
    trial = create_trial(create_data_spec(RANDOM_DATASETS[name]()), bins=bins)

    def train_trial(resume_progress):
        with torch.no_grad():
            training = trainer.start_training([trial], CPU)
            while training.progress < resume_progress:
                training.advance()
            state = training.state_dict()
            clear_call_caches()
            training = trainer.start_training([trial], CPU)
            training.load_state_dict(state)
            while training.progress < 1:
                training.advance()
            return training.get_results()[0].metrics

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train_trial, [0.4, 0.8])) == [train_trial(1)] * 2


def test_all_networks_of_a_seed_share_each_read():
    settings = {"dataset": RANDOM_DATASETS["torch"](), "model.hidden": 4, "train.epochs": 5, "repeats": 2}
    READ_COUNTS.clear()
    create_data_spec(settings["dataset"])
    setup_count = READ_COUNTS[7]
    READ_COUNTS.clear()
    study = fracbp.run(settings | {"optimizer": torch.optim.SGD, "search.budget": 3, "device": "cpu"})
    assert len(study.trials) > 10
    assert READ_COUNTS[7] == setup_count + 2 * 5


def test_networks_are_grouped_to_share_reads_that_the_cache_cannot_hold(monkeypatch):
    monkeypatch.setattr(random_items, "MAX_CACHE_BYTES", 0)
    clear_call_caches()
    trial = create_trial(create_data_spec(RANDOM_DATASETS["torch"]()))
    READ_COUNTS.clear()
    train_trials(
        [replace(trial, optimizer=BuiltInOptimizerSpec(lr=lr)) for lr in (0.01, 0.02, 0.03, 0.04)], [CPU]
    )
    assert READ_COUNTS[7] == 6
    assert len(random_items._get_epoch_cache()._entries) == 1
    clear_call_caches()


def test_pickled_spec_reads_the_same_epochs_in_another_process(tmp_path, monkeypatch):
    (tmp_path / "jittered.py").write_text(
        "import random, torch\n"
        "class Jittered(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 12\n"
        "    def __getitem__(self, index): return torch.rand(2), random.random()\n"
        "def load(): return Jittered()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    spec = create_custom_data_spec("jittered.load")
    script = (
        "import pickle, sys; spec = pickle.load(sys.stdin.buffer)\n"
        "print(spec.dataset.epoch_source.create_reader(1)(3)[1].tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(spec))
    assert output.decode().strip() == str(load_dataset(spec).epoch_source.create_reader(1)(3)[1].tolist())
