"""The jobs of the directories beside this file. Run with a release of format 2, it creates them."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

import fracbp

DIRECTORY = Path(__file__).parent
INPUTS = np.random.default_rng(0).integers(-50, 50, (81, 3)) / 32
CLASSES = np.digitize(INPUTS[:, 0], [-0.4, 0.4])


class JitteredDataset(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + torch.randint(-4, 5, (3,)) / 16, label


DATASETS = {
    "random_items": JitteredDataset(torch.tensor(INPUTS), torch.tensor(CLASSES)),
    "offset_targets": TensorDataset(torch.tensor(INPUTS), torch.tensor(5 * INPUTS[:, 0] + 30.5)),
    "text_labels": (INPUTS, np.array(["1.1", "1.10", "2.5"])[CLASSES]),
    "batch_of_one": tuple(
        TensorDataset(torch.tensor(INPUTS[rows]), torch.tensor(CLASSES[rows]))
        for rows in (slice(65), slice(65, None))
    ),
    "unchanged": TensorDataset(torch.tensor(INPUTS), torch.tensor(CLASSES)),
}


def get_settings(name, repeats):
    optimizer = {"optimizer": "sgd", "optimizer.lr": 0.1}
    common = {"model.hidden": 3, "train.epochs": 3, "report": False, "save_model": False, "device": "cpu"}
    return {"dataset": DATASETS[name], "repeats": repeats, **optimizer, **common}


if __name__ == "__main__":
    losses = {}
    for name in DATASETS:
        fracbp.run(get_settings(name, 1), DIRECTORY / name)
        shutil.rmtree(DIRECTORY / name / "tensorboard")  # it records an absolute path
        losses[name] = fracbp.run(get_settings(name, 2)).trials.test_loss.tolist()
    (DIRECTORY / "two_seed_losses.json").write_text(json.dumps(losses, indent=1) + "\n")
