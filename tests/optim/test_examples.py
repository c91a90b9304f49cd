import re
import runpy
from pathlib import Path

import pytest
import torch

from tests.optim.helpers import assert_identical

ROOT = Path(__file__).parents[2]


def test_the_cnn_passes_98_percent_on_mnist(mnist_root, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["mnist_cnn.py", str(mnist_root)])
    runpy.run_path(f"{ROOT}/examples/mnist_cnn.py", run_name="__main__")
    accuracies = dict(re.findall(r"(\w+): test accuracy ([\d.]+)%", capsys.readouterr().out))
    assert float(accuracies["CaputoSGD"]) > 98
    assert float(accuracies["CaputoAdam"]) > 98


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_trains_and_resumes_exactly(tmp_path):
    lightning = pytest.importorskip("lightning")
    example = runpy.run_path(f"{ROOT}/examples/lightning_regression.py")
    torch.manual_seed(0)
    batches = list(example["create_sine_loader"]())

    def fit(epochs, checkpoint=None):
        torch.manual_seed(0)
        model = example["Regressor"]()
        quiet_options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", default_root_dir=tmp_path, **quiet_options
        )
        trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=checkpoint)
        return trainer

    fit(10).save_checkpoint(tmp_path / "half.ckpt")
    uninterrupted, resumed = fit(20), fit(20, tmp_path / "half.ckpt")
    assert uninterrupted.callback_metrics["loss"] < 0.02  # the mean baseline scores 0.5
    assert_identical(resumed.model.state_dict(), uninterrupted.model.state_dict())
