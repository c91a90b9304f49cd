import importlib
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hydra.core.hydra_config import HydraConfig

from fracbp.cli.main import main
from fracbp.engine import trainer


@pytest.fixture
def fracbp(monkeypatch, capsys, tmp_path):
    """Return a function that runs the command in this process, where torch is already imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fracbp", *arguments])
        code = 0
        try:
            main()
        except SystemExit as stop:
            code = stop.code
        HydraConfig.instance().cfg = None
        out, err = capsys.readouterr()
        line = code if isinstance(code, str) else ""
        return SimpleNamespace(code=1 if line else code, line=line, out=out, err=err)

    return run


@pytest.fixture
def engine(monkeypatch):
    """Record each trial group that starts, and call a test's hooks when one starts or advances."""
    spy = SimpleNamespace(trial_groups=[], advances=0, on_start=lambda trials: None, on_advance=lambda: None)
    start = trainer.start_training

    def spying_start(trials, device):
        spy.on_start(trials)
        spy.trial_groups.append(list(trials))
        training = start(trials, device)
        advance = training.advance

        def spying_advance():
            advance()
            spy.advances += 1
            spy.on_advance()

        training.advance = spying_advance
        return training

    monkeypatch.setattr(trainer, "start_training", spying_start)
    return spy


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """own_code.py, imported from the working directory. Its `folder` is that directory."""
    shutil.copy(Path(__file__).parent / "api" / "own_code.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module = importlib.import_module("own_code")
    module.folder = tmp_path
    yield module
    sys.modules.pop("own_code", None)
