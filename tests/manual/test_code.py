"""Executes each page from top to bottom in an empty directory, as a reader would, but with less training.

Jobs are composed and checked with the page's own settings, and most of them then train briefly.
A large sweep is reduced to two jobs. Slurm jobs train locally, since tests/cli/test_slurm.py has a cluster.
"""

import json
import re
import shlex
import sys
from dataclasses import replace
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hydra.core.hydra_config import HydraConfig
from PIL import Image
from torch.utils.data import Dataset

from fracbp.cli import launchers, main, predict, report, slurm
from fracbp.cli.launchers import PackingLauncher
from fracbp.jobs import runner
from fracbp.jobs.model_selection import MIN_BUDGET
from scripts.manual.blocks import ROOT, list_pages, parse_blocks

COMMANDS = {"fracbp": main.main, "fracbp-report": report.main, "fracbp-predict": predict.main}
IMAGES = {"mnist": "MNIST", "fashion_mnist": "FashionMNIST"}
PAPER_EXPERIMENT = re.compile("experiment=(?!compare)")  # tests/report/test_experiments.py trains these
MAX_JOBS = 6


class SkipTraining(BaseException):
    """Stops a command whose jobs passed validation and would be slow to train."""


class PageRunner:
    def __init__(self, directory, monkeypatch):
        self.directory, self.monkeypatch = directory, monkeypatch

    def run_block(self, block):
        if block.file_name:
            block.save_file(self.directory)
        elif block.language == "python":
            self.run_python(block.code)
        else:
            for arguments in parse_commands(block.code):
                self.run_command(arguments)

    def run_python(self, code):
        exec(code, vars(sys.modules["reader"]))

    def run_command(self, arguments):
        if arguments[:2] == ["python", "-c"]:
            self.run_python(arguments[2])
        elif arguments[:2] == ["python", "-m"]:
            assert find_spec(arguments[2]), arguments
        elif arguments[0] in COMMANDS:
            no_report = (
                ["report=false"] if arguments[0] == "fracbp" and "report=false" not in arguments else []
            )
            self.monkeypatch.setattr(sys, "argv", arguments + no_report)
            try:
                COMMANDS[arguments[0]]()
            except SkipTraining:
                pass
            except SystemExit as stop:
                assert not stop.code, shlex.join(arguments)
            finally:
                HydraConfig.instance().cfg = None
                sys.argv = ["python"]


def parse_commands(script):
    """Yield the arguments of each line's first command, without an `srun` prefix."""
    for line in script.replace("\\\n", "").splitlines():
        line = re.sub(r"^srun( --\S+)* ", "", line).replace("scripts/run", "fracbp")
        if arguments := shlex.split(line.partition(" | ")[0], comments=True):
            yield arguments


def shrink_spec(spec):
    hyperparameter_count = len(getattr(spec.optimizer, "auto_fields", ()))
    search = replace(spec.search, repeats=1, budget=MIN_BUDGET * (1 + hyperparameter_count), resolution=1.0)
    search = replace(search, max_hidden=max(8, search.low or 1))
    epochs = 16 if spec.train.batch_size == "full" else 1
    dtype = "float64" if spec.model.name == "mlp" else spec.train.dtype  # so that nothing is compiled
    train = replace(
        spec.train, epochs=epochs, dtype=dtype, max_steps=32 if spec.task else spec.train.max_steps
    )
    return replace(spec, search=search, train=train, repeats=min(spec.repeats, 2))


def create_houses():
    random = np.random.default_rng(0)
    area, town = random.uniform(30, 200, 60), random.choice(["Lyon", "New York"], 60)
    return pd.DataFrame({"area": area, "town": town, "price": 1500 * area + 40_000 * (town == "Lyon")})


def create_mock_images(root, train, download=False):
    """Mock torchvision's CIFAR10, which would download."""
    pixels = np.random.default_rng(train).integers(0, 50, (40, 8, 8, 3), dtype=np.uint8)
    pixels[1::2] += 200
    return ImageDataset([(Image.fromarray(image), row % 2) for row, image in enumerate(pixels)])


class ImageDataset(Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        return self.items[row]


@pytest.fixture(scope="module")
def images_root(tmp_path_factory):
    """Write a few blank images as each data set's cache, so that nothing is downloaded."""
    root = tmp_path_factory.mktemp("images")
    pixels, labels = np.zeros((300, 784), np.uint8), np.arange(300) % 10
    for name in IMAGES.values():
        (root / name).mkdir()
        np.savez(root / name / "fracbp.npz", pixels=pixels, labels=labels, test_rows=100)
    return root


@pytest.fixture
def reader(tmp_path, images_root, monkeypatch):
    """Return a `PageRunner` in a directory with the files that the manual assumes."""
    reader = PageRunner(tmp_path, monkeypatch)
    create_houses().to_csv(tmp_path / "houses.csv", index=False)
    create_houses().drop(columns="price").to_csv(tmp_path / "new.csv", index=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setenv("FRACBP_DATA", str(images_root))
    monkeypatch.setitem(sys.modules, "reader", ModuleType("reader"))
    monkeypatch.setattr("torchvision.datasets.CIFAR10", create_mock_images)

    monkeypatch.setattr(slurm, "query_max_array_size", lambda: None)
    monkeypatch.setattr(slurm, "shutil", SimpleNamespace(which=lambda name: name))
    monkeypatch.setattr(slurm.SlurmLauncher, "execute_jobs", PackingLauncher.execute_jobs)

    create_generator, expand_overrides = runner.create_job_generator, launchers.expand_sweep_overrides

    def run_shrunk_job(spec):
        if spec.dataset.name in IMAGES or any(map(PAPER_EXPERIMENT.match, sys.argv)):
            raise SkipTraining
        return create_generator(shrink_spec(spec))

    def sample_jobs(arguments):
        jobs = expand_overrides(arguments)
        return jobs if len(jobs) <= MAX_JOBS else [jobs[0], jobs[-1]]

    monkeypatch.setattr(runner, "create_job_generator", run_shrunk_job)
    monkeypatch.setattr(launchers, "expand_sweep_overrides", sample_jobs)
    yield reader
    sys.modules.pop("mine", None)


@pytest.mark.parametrize("page", list_pages(), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_page_code_runs(page, reader):
    blocks = parse_blocks(page.read_text("utf-8"))
    if page == ROOT / "README.md":  # tests/api/test_example.py runs its example, from a wheel
        blocks = [block for block in blocks if "class GrunwaldLetnikov" not in block.code]
    for block in blocks:
        reader.run_block(block)


def test_the_notebook_runs(reader):
    notebook = json.loads((ROOT / "examples" / "compare_in_a_notebook.ipynb").read_text("utf-8"))
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            reader.run_python("".join(cell["source"]))
    study = sys.modules["reader"].study
    assert study.verdict.outcome and "<iframe" in study._repr_html_()


@pytest.mark.parametrize("line", ["fracbp optimizer.alpha=3", "fracbp -m optimizer.alfa=1,0.5"])
def test_invalid_command_fails(line, reader):
    with pytest.raises(AssertionError):
        reader.run_command(line.split())
