"""Random data sets of any shape, for tests."""

import numpy as np

from fracbp.data.dataset import Dataset
from fracbp.data.loading import LoadedDataSpec


def create_loaded_spec(name, dataset):
    return LoadedDataSpec(name=name, dataset=dataset)


def create_synthetic_data(rows, inputs, outputs, classes=False, standardise=True):
    random = np.random.default_rng([rows, inputs, outputs])
    x = random.normal(size=(rows, inputs)) * 2 + 1
    y = np.tanh(x @ random.normal(size=(inputs, outputs)) / np.sqrt(inputs))
    return create_loaded_spec(
        f"synthetic_{rows}_{inputs}_{outputs}_{classes}_{standardise}",
        create_dataset(x, y, classes, standardise),
    )


def create_dataset(x, y, classes, standardise):
    """Return a `Dataset`. With `classes`, a row's class is the index of its greatest target."""
    names, outputs = [f"x{i}" for i in range(x.shape[1])], range(y.shape[1])
    if classes:
        return Dataset(x, y.argmax(1), names, ["y"], list(outputs), standardise=standardise)
    return Dataset(x, y, names, [f"y{i}" for i in outputs], standardise=standardise)
