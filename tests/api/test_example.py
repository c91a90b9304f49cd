"""examples/own_optimizer.py, as a user has it: beside an installed wheel, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from examples.own_optimizer import GrunwaldLetnikov
from fracbp import load
from fracbp.optim import RuleOptimizer

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "own_optimizer.py"

# The example with less training, and then its objects by name. One process, since importing torch is slow.
SESSION = """
import os, runpy, sys
import fracbp

assert fracbp.__file__.startswith(os.environ["PYTHONPATH"])
assert "torch" not in sys.modules

compare = fracbp.compare
less = {"train.epochs": 1, "train.batch_size": 256, "repeats": 2, "optimizer.lr": 0.01, "report": False}
less["dataset.validation"] = 0.2  # selects the best baseline
fracbp.compare = lambda contenders, settings, folder: compare(contenders, settings | less, folder=folder)
runpy.run_path("own_optimizer.py", run_name="__main__")
assert not {"hydra", "omegaconf"} & set(sys.modules)

sys.argv[1:] = [
    *("-m", "optimizer=custom", "optimizer._target_=own_optimizer.GrunwaldLetnikov"),
    *("+optimizer.order=-0.5,0.5", "model=custom", "model._target_=own_optimizer.small_cnn"),
    *("dataset=custom", "dataset._target_=own_optimizer.digits", "model.hidden=8", "hydra.sweep.dir=named"),
    *(f"{key}={value}" for key, value in less.items()),
]
runpy.run_module("fracbp", run_name="__main__")
"""


@pytest.mark.lazy_imports
def test_from_a_wheel_it_gives_a_verdict_and_a_report_and_runs_by_name(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    [wheel] = builders.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "installed")
    shutil.copy(EXAMPLE, tmp_path)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    done = subprocess.run(
        [sys.executable, "-c", SESSION], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr

    compared, named = load(tmp_path / "outputs" / "own_optimizer"), load(tmp_path / "named")
    assert compared.verdict.outcome and compared.verdict.message in done.stdout
    assert "mine" in (compared.folder / "report.html").read_text("utf-8")
    mine = compared.jobs.set_index("label")["test_loss"]["mine"]
    assert named.jobs["test_loss"][0] == pytest.approx(mine) != named.jobs["test_loss"][1]


@pytest.mark.parametrize("order", [-0.5, 0.3])
def test_its_rule_is_the_fractional_difference(order):
    from scipy.special import binom

    gradients = torch.randn(6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    weights = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    optimizer = RuleOptimizer([weights], GrunwaldLetnikov(order), lr=1)
    for gradient in gradients:
        weights.grad = gradient.clone()
        optimizer.step()
    moved = sum((-1) ** lag * binom(order, lag) * gradients[: 6 - lag].sum(0) for lag in range(3))
    torch.testing.assert_close(weights.detach(), -moved)


def test_the_tutorial_shows_the_language_model():
    tutorial = (ROOT / "docs" / "tutorials" / "compare-on-my-task.md").read_text("utf-8")
    assert (ROOT / "examples" / "char_lm.py").read_text("utf-8") in tutorial


def test_the_readme_shows_its_lines():
    [shown] = re.findall(r"```python\n(@dataclass.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    lines = {line.strip() for line in EXAMPLE.read_text("utf-8").splitlines()}
    assert "fracbp.compare(" in shown and {line.strip() for line in shown.splitlines()} <= lines
