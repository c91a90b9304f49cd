"""The commands in unusual environments: other Python versions, other Hydra applications, broken streams."""

import argparse
import errno
import os
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
from hydra.core.hydra_config import HydraConfig
from packaging.requirements import Requirement

from fracbp.cli import main, predict, report
from fracbp.cli.errors import format_error

RUN = ("search=none", "optimizer.lr=0.08", "train.epochs=30", "device=cpu", "hydra.run.dir=run")
COMMANDS = {"fracbp": main, "fracbp-report": report, "fracbp-predict": predict}


@pytest.fixture
def run_command(monkeypatch, tmp_path):
    """Runs a command in this process with these streams, and gives its status or its last line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")

    def run(*command, **streams):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", list(command))
            for name, stream in streams.items():
                patch.setattr(sys, name, stream)
            try:
                COMMANDS[command[0]].main()
            except SystemExit as stop:
                return stop.code
            finally:
                HydraConfig.instance().cfg = None
        return 0

    return run


def run_python(code):
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_argparse_may_check_each_help_text_as_python_3_14_does(run_command, monkeypatch, capsys):
    add_argument = argparse.ArgumentParser.add_argument

    def add_and_check(parser, *names, **options):
        action = add_argument(parser, *names, **options)
        if action.help and "%" in action.help:
            action.help % vars(action)
        return action

    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", add_and_check)
    assert run_command("fracbp", "--hydra-help") == 0
    assert "Install or Uninstall shell completion" in capsys.readouterr().out
    assert argparse.ArgumentParser.add_argument is add_and_check


def test_no_allowed_tensorboard_needs_pkg_resources():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    [tensorboard] = [each for each in map(Requirement, project["dependencies"]) if each.name == "tensorboard"]
    assert "2.20.0" not in tensorboard.specifier


def test_another_hydra_application_loads_nothing_of_fracbp():
    loaded = run_python(
        "import sys; from hydra.core.plugins import Plugins; Plugins.instance()\n"
        "print(*sorted(name for name in sys.modules if 'fracbp' in name))"
    )
    assert loaded.split() == ["hydra_plugins.fracbp_plugins", "hydra_plugins.fracbp_plugins.plugins"]


def test_yaml_is_written_without_libyaml():
    written = run_python(
        "import sys; sys.modules['yaml._yaml'] = None\n"
        "from fracbp.cli.hydra_config import format_yaml; print(format_yaml({'a': '1e3'}), end='')"
    )
    assert written == "a: '1e3'\n"


def open_broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return os.fdopen(writer, "w")


@pytest.mark.parametrize("sweep", [(), ("-m", "seed=0,1")])
def test_a_broken_pipe_loses_no_file(run_command, sweep):
    with open_broken_pipe() as output, open_broken_pipe() as errors:
        assert run_command("fracbp", *sweep, *RUN, stdout=output, stderr=errors) == 0
    assert Path("run/report.html").exists()
    assert Path("run/trials.csv").exists()


def test_closed_or_full_output_is_named_once_the_files_are_written(run_command):
    closed = "cannot write to standard output (it is closed): send it elsewhere"
    assert run_command("fracbp", *RUN, stdout=None, stderr=None) == f"fracbp: {closed}"
    Path("run/report.html").unlink()
    assert run_command("fracbp-report", "run", stdout=None) == f"fracbp-report: {closed}"
    assert Path("run/report.html").exists()

    rows = str(Path(main.__file__).parents[1] / "data/files/boston.csv")
    assert run_command("fracbp-predict", "run", rows, stdout=None) == f"fracbp-predict: {closed}"
    assert run_command("fracbp-predict", "run", rows, "-o", "out.csv", stdout=None) == 0
    with Path("/dev/full").open("w") as full:
        assert "standard output (No space left" in run_command("fracbp-predict", "run", rows, stdout=full)
    with open_broken_pipe() as output:
        assert run_command("fracbp-predict", "run", rows, stdout=output) == 0


def test_a_connection_error_is_not_reported_as_a_write_error():
    dropped = ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")
    assert format_error(dropped) == "the system reports ConnectionResetError: Connection reset by peer"


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_triton_reports_no_leaks_at_exit():
    code = "import triton; from fracbp.cli.main import main; main()"
    process = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
