import gc
import json
import pickle
import random
import sys
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchvision import transforms

from fracbp.config.data import Split, TableSpec
from fracbp.config.job import JobSpec
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec
from fracbp.data.adapters import create_custom_data_spec, create_data_spec, is_table
from fracbp.data.dataset import Dataset
from fracbp.data.loading import fit_spec_to_seed, load_dataset
from fracbp.data.prepared import get_split_indices, prepare_split
from fracbp.errors import UserCodeError, UserError, get_user_traceback
from fracbp.jobs.runner import run_jobs
from fracbp.storage.formats import compute_trial_key

CPU = torch.device("cpu")
X = np.random.default_rng(0).normal(size=(60, 4))
Y = X @ [1.0, -2.0, 0.5, 0.0]
LABELS = np.arange(60) % 3


class Items(torch.utils.data.Dataset):
    def __init__(self, inputs, labels, transform=lambda x: x):
        self.inputs, self.labels, self.transform = inputs, labels, transform

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.transform(self.inputs[index]), self.labels[index]


def create_images(count, seed=0, mode="RGB"):
    pixels = np.random.default_rng(seed).integers(0, 256, (count, 5, 6, 3), np.uint8)
    return [Image.fromarray(item).convert(mode) for item in pixels]


def create_frame():
    random = np.random.default_rng(1)
    towns = [f"town {code}" for code in random.integers(0, 14, 60)]
    return pd.DataFrame({"area": X[:, 0], "house": np.arange(60) // 3, "town": towns})


def train_networks(spec, repeats=1):
    job = JobSpec(
        spec, ModelSpec(8), BuiltInOptimizerSpec(lr=0.1), TrainSpec(200), repeats=repeats, device="cpu"
    )
    [replicates], _ = run_jobs([job])
    return replicates


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, np.ndarray.tolist, np.asfortranarray])
def test_arrays_tensors_and_lists_are_one_data_set(convert):
    spec = create_data_spec((convert(X), convert(Y)), test=0.25)
    assert spec == create_data_spec((X, Y), test=0.25) and is_table(spec)
    np.testing.assert_array_equal(load_dataset(spec).inputs, X)
    np.testing.assert_array_equal(load_dataset(spec).targets, Y[:, None])
    assert len(get_split_indices(spec, Split()).test) == 15


@pytest.mark.parametrize(
    ("y", "task", "classes"),
    [
        (LABELS * 5, "auto", ["0", "5", "10"]),
        (LABELS.astype(float), "auto", ["0", "1", "2"]),
        (LABELS, "regression", None),
        (np.arange(60) % 12, "auto", None),
        (np.arange(60) % 12, "classification", [str(label) for label in range(12)]),
        (pd.Series(np.array(["no", "yes", "maybe"])[LABELS]), "auto", ["maybe", "no", "yes"]),
        (LABELS == 1, "auto", ["False", "True"]),
        (np.stack([LABELS, LABELS], 1), "auto", None),
    ],
)
def test_task_is_inferred_as_for_a_table(y, task, classes):
    dataset = load_dataset(create_data_spec((X, y), task=task))
    assert dataset.classes == classes
    if classes:
        assert [classes[index] for index in dataset.targets] == [str(v).removesuffix(".0") for v in y]


@pytest.mark.parametrize("settings", [{}, {"group": "house"}, {"time": "house"}, {"categorical": ("house",)}])
def test_a_data_frame_equals_its_file_under_every_seed(tmp_path, settings):
    create_frame().assign(y=Y).to_csv(tmp_path / "t.csv", index=False)
    from_file = TableSpec(path=str(tmp_path / "t.csv"), target=("y",), **settings)
    held = pickle.loads(pickle.dumps(create_data_spec((create_frame(), Y), **settings)))
    for seed in range(4):
        found, expected = (
            prepare_split(fit_spec_to_seed(s, seed), Split(seed), torch.float64, CPU)
            for s in (held, from_file)
        )
        assert found.dataset.input_names == expected.dataset.input_names
        assert torch.equal(found.rows["test"], expected.rows["test"])
        torch.testing.assert_close(found.inputs, expected.inputs)


def test_a_data_frame_trains_and_is_freed():
    spec = create_data_spec((create_frame(), pd.Series(X[:, 0] * 3, name="price")))
    replicates = train_networks(spec, repeats=4)
    assert len({replicate.trial.data for replicate in replicates}) > 1
    assert len({compute_trial_key(replicate.trial) for replicate in replicates}) == 4
    assert replicates[0].outcome.metrics["train_r2"] > 0.8
    assert replicates[0].outcome.model["target_names"] == ["price"]
    watched = weakref.ref(spec.parsed.values[0])
    del spec, replicates
    gc.collect()
    assert watched() is None


def test_further_dimensions_keep_their_shape():
    spec = create_data_spec((X.reshape(60, 1, 2, 2), Y))
    described = prepare_split(spec, Split(), torch.float32, CPU).describe()
    assert (described["input_shape"], described["integer_inputs"]) == ([1, 2, 2], False)
    np.testing.assert_array_equal(load_dataset(spec).inputs, X)
    assert spec != create_data_spec((X, Y))


@pytest.mark.parametrize(
    "make", [lambda x: (x, Y), lambda x: (create_frame().assign(area=x[:, 0]), Y), lambda x: Items(x, Y)]
)
def test_digest_identifies_the_content(make):
    inputs = X.copy()
    spec = create_data_spec(make(inputs))
    inputs[7, 0] += 1
    assert load_dataset(spec).inputs[:][7, 0] == X[7, 0]
    assert len({spec, create_data_spec(make(X)), pickle.loads(pickle.dumps(spec))}) == 1
    assert spec.digest != create_data_spec(make(inputs)).digest
    settings = json.dumps(JobSpec(spec).get_settings())
    assert spec.digest in settings and len(settings) < 2000 and len(repr(spec)) < 300
    resplit = create_data_spec(spec, test=0.5)
    assert resplit.digest == spec.digest and len(get_split_indices(resplit, Split()).test) == 30


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_pil_images_are_converted_as_in_torchvision(mode):
    train, test = (
        Items(create_images(30, 0, mode), LABELS.tolist()),
        Items(create_images(9, 1, mode), LABELS.tolist()),
    )
    train.classes = ["cat", "dog", "frog"]
    spec = create_data_spec((train, test))
    prepared = prepare_split(spec, Split(3), torch.float32, CPU)
    expected = torch.stack([transforms.ToTensor()(image) for image in train.inputs + test.inputs])
    assert torch.equal(prepared.inputs[:, :-1].reshape(-1, *prepared.dataset.input_shape), expected)
    assert prepared.rows["test"].tolist() == list(range(30, 39))
    assert prepared.dataset.classes == train.classes and not is_table(spec)
    assert prepared.targets.argmax(1).tolist() == [*LABELS[:30], *LABELS[:9]]
    assert len(pickle.dumps(spec.dataset.inputs)) < 1.2 * expected.numel() + 400


def test_integer_inputs_are_token_ids_and_integer_labels_classes():
    tokens, labels = torch.arange(300).view(60, 5) * 1000, torch.arange(60) % 20
    prepared = prepare_split(create_data_spec(TensorDataset(tokens, labels)), Split(), torch.float32, CPU)
    assert prepared.describe()["integer_inputs"] and prepared.dataset.outputs == 20
    assert torch.equal(prepared.inputs[:, :-1].long(), tokens)
    assert not load_dataset(create_data_spec(TensorDataset(tokens.to(torch.uint8), labels))).integer_inputs


def test_a_torch_data_set_trains():
    [replicate] = train_networks(create_data_spec(TensorDataset(torch.tensor(X).float(), torch.tensor(Y))))
    assert replicate.outcome.metrics["test_r2"] > 0.8


def test_random_transforms_are_deterministic_and_preserve_generators():
    def add_noise(x):
        return x + torch.rand(1).item() + np.random.rand() + random.random()

    def draw_next_values(between):
        torch.manual_seed(5), np.random.seed(5), random.seed(5)
        between()
        return add_noise(0)

    data = Items(X, Y, add_noise)
    assert draw_next_values(lambda: create_data_spec(data)) == draw_next_values(lambda: None)
    first = create_data_spec(data)
    add_noise(0)
    assert create_data_spec(data) == first
    assert len(np.unique((load_dataset(first).inputs - X)[:, 0])) == 60


class Stream(IterableDataset):
    def __iter__(self):
        return iter(zip(X, Y, strict=True))


def replace_row_7(values, value):
    return [value if row == 7 else item for row, item in enumerate(values)]


@pytest.mark.parametrize(
    ("obj", "settings", "message"),
    [
        (X, {}, "of type ndarray: give"),
        ((Items(X, Y), Y), {}, "of type tuple: give"),
        ((X, Y[:-1]), {}, "X has 60 rows and y has 59"),
        ((X[:5], Y[:5]), {}, "y has 5 rows: it needs 10"),
        ((replace_row_7(X, [1.0]), Y), {}, "X is ragged"),
        ((np.array(replace_row_7(X, [1.0]), object), Y), {}, "has lists in column"),
        ((replace_row_7(X, [np.inf] * 4), Y), {}, "X, row 7: a value is infinite"),
        ((scipy.sparse.csr_array(X), Y), {}, "give a dense array"),
        ((np.broadcast_to(0.0, (60, 10**7)), Y), {}, "over the limit"),
        ((X, replace_row_7(Y, np.nan)), {}, "y, row 7: the target is missing"),
        ((X, replace_row_7(LABELS.astype(str).tolist(), None)), {}, "y, row 7: the target is missing"),
        ((X, ["cat"] * 60), {}, "one class only"),
        ((X, np.ones(60)), {}, "one value only"),
        ((X, X.reshape(60, 2, 2)), {}, r"y has the shape \(60, 2, 2\)"),
        ((X, np.eye(3)[LABELS]), {"task": "classification"}, "not a one-hot vector"),
        ((X, Y), {"drop": "x0"}, "dataset.drop names columns"),
        ((X, Y), {"tset": 0.1}, "dataset.tset is not a setting.*test, validation"),
        ((create_frame(), Y), {"drop": "are"}, "did you mean 'area'"),
        (Stream(), {}, "can only be iterated over"),
        (DataLoader(Items(X, Y)), {}, "DataLoader's .dataset"),
        (Items([], []), {}, "is empty"),
        (TensorDataset(torch.zeros(20, 2)), {}, r"item 0: __getitem__ must return an \(input, label\) pair"),
        (Items(["a text"] * 60, Y), {}, "holds no numbers"),
        (Items(replace_row_7(X, np.zeros(3)), Y), {}, r"item 7: its input is float64 of shape \(3,\)"),
        (Items(replace_row_7(X, np.full(4, np.nan)), Y), {}, "item 7: its input holds NaN"),
        (Items(X, replace_row_7(Y, np.nan)), {}, "the data set, row 7: the target is missing"),
        (Items(X, replace_row_7(Y, [1, 2])), {}, "labels is ragged"),
        (Items(X, [4] * 60), {}, "one class only"),
        (Items(np.full((60, 2), 2**24 + 1), Y), {}, "token ids, but exceed"),
        (Items(np.broadcast_to(np.uint8(0), (10**6, 10**4)), Y), {}, "over the limit.*fracbp.Task"),
        ((Items(X, LABELS), Items(X, LABELS + 1)), {}, "the test set, row 2.*not among the training classes"),
    ],
)
def test_invalid_data_raise_one_line_error(obj, settings, message):
    with pytest.raises(UserError, match=message) as caught:
        create_data_spec(obj, **settings)
    assert "\n" not in str(caught.value)


def test_item_error_is_attributed_to_user_code():
    with pytest.raises(UserCodeError, match="item 0, raised ZeroDivisionError") as caught:
        create_data_spec(Items(X, Y, lambda x: 1 // 0))
    assert "in __getitem__" in get_user_traceback(caught.value)


def test_custom_loader_receives_extra_keys(tmp_path, monkeypatch):
    (tmp_path / "loaders.py").write_text(
        "import torch\n"
        "def load(rows=20):\n    x = torch.rand(rows, 2)\n    return x, x.sum(1)\n"
        "def forgetful():\n    pass\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    spec = create_custom_data_spec("loaders.load", rows=40, test=0.5)
    assert spec == create_custom_data_spec("loaders.load", rows=40, test=0.5)
    assert (spec.name, JobSpec(spec).get_settings()["dataset.source"]) == ("custom", "loaders.load(rows=40)")
    assert len(get_split_indices(spec, Split()).test) == 20
    with pytest.raises(UserError, match=r"row is not a setting of loaders\.load: use rows"):
        create_custom_data_spec("loaders.load", row=1)
    with pytest.raises(UserError, match=r"loaders\.forgetful returns an object of type NoneType"):
        create_custom_data_spec("loaders.forgetful")
    with pytest.raises(UserCodeError, match=r"loaders\.load raised RuntimeError"):
        create_custom_data_spec("loaders.load", rows=-1)


def test_custom_loader_may_return_fracbp_dataset():
    dataset = Dataset(X, LABELS, list("abcd"), ["arm"], classes=["left", "middle", "right"])
    assert load_dataset(create_data_spec(dataset)) is dataset
