import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fracbp import run
from fracbp.cli.slurm import split_into_shards
from fracbp.jobs.sweep import count_queued_tasks
from fracbp.storage.directory import Job
from tests.sweep_helpers import OWN_CODE, QUICK, create_fixed_width_spec, read_results

HERE = Path(__file__).parent
EPOCHS = 600  # long enough to be caught in training


@pytest.fixture
def sandbox():
    pytest.importorskip("submitit", reason="needs the slurm extra")
    for program in ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare"):
        if not shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"):
            pytest.skip(f"needs {program}: apt-get install slurmctld slurmd slurm-client munge iproute2")
    if subprocess.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]).returncode:
        pytest.skip("needs the right to make namespaces, which root has")
    return HERE.parents[1] / "scripts" / "slurm_sandbox"


def test_an_array_on_a_real_slurm_survives_a_signal_a_crash_and_a_cancel(sandbox, tmp_path, own_code):
    command = [sandbox, sys.executable, HERE / "slurm_scenario.py", str(EPOCHS), *OWN_CODE]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    logs = "".join(path.read_text() for path in sorted(tmp_path.rglob("*.out")))
    assert process.returncode == 0, process.stdout + process.stderr + logs
    root = tmp_path / "my 10%test sweep"
    assert len((root / "trials.csv").read_text().splitlines()) == 4
    objects = {"optimizer": own_code.Sign(), "model": own_code.net, "dataset": own_code.images()}
    same = {"model.hidden": 4, "optimizer.lr": 0.01, "train.epochs": EPOCHS, "seed": 2}
    run(objects | same | {"device": "cpu", "report": False}, tmp_path / "here")
    assert read_results(root)[2]["metrics"] == read_results(tmp_path / "here")[0]["metrics"]


def test_hydras_own_slurm_launcher_runs_a_sweep(sandbox, tmp_path):
    launcher = ("hydra/launcher=submitit_slurm", "hydra.launcher.cpus_per_task=1")
    command = [sandbox, sys.executable, "-m", "fracbp", "-m", *QUICK, *launcher, "seed=0,1"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert "2 jobs finished" in process.stdout
    [root] = (tmp_path / "outputs").iterdir()
    assert [result["settings"]["seed"] for result in read_results(root)] == [0, 1]


@pytest.fixture
def write_program(tmp_path, monkeypatch):
    """Return a function that replaces a Slurm command with a shell script."""
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")

    def write(name, script):
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)

    for name in ("sbatch", "srun", "scontrol", "squeue"):
        write(name, "exit 1")
    return write


def test_a_refused_array_names_tasks_and_leaves_no_files(fracbp, write_program):
    write_program("sbatch", "echo 'sbatch: error: Invalid job array specification' >&2; exit 1")
    refused = fracbp("-m", *QUICK, "seed=0,1,2", "hydra/launcher=slurm", "hydra.sweep.dir=sweep")
    assert refused.line.endswith("Invalid job array specification): lower hydra.launcher.tasks")
    assert not list(Path("sweep/.slurm").iterdir())


def test_submitting_deletes_no_file_of_the_users(fracbp, write_program):
    Path("trials.csv").write_text("mine")
    assert "trials.csv" in fracbp("-m", *QUICK, "hydra/launcher=slurm", "hydra.sweep.dir=.").line
    assert Path("trials.csv").read_text() == "mine"


def test_sbatch_variables_count_only_for_what_the_launcher_leaves_open(fracbp, write_program, monkeypatch):
    for name in ("PARTITION", "ACCOUNT", "TIMELIMIT", "WAIT", "NO_REQUEUE"):
        monkeypatch.setenv(f"SBATCH_{name}", "1")
    write_program("sbatch", "env | grep ^SBATCH_ > seen; echo Submitted batch job 7")
    launcher = ("hydra/launcher=slurm", "hydra.launcher.partition=gpu", "hydra.launcher.wait=false")
    assert "Queued Slurm job 7" in fracbp("-m", *QUICK, *launcher).out
    assert Path("seen").read_text() == "SBATCH_ACCOUNT=1\n"
    assert os.environ["SBATCH_WAIT"] == "1"


def test_the_queue_is_read_without_filters_and_where_sbatch_sends(write_program, monkeypatch):
    monkeypatch.setenv("SQUEUE_STATES", "PENDING")
    monkeypatch.setenv("SBATCH_CLUSTERS", "far")
    write_program(
        "squeue", r"""[ "$SQUEUE_STATES$SLURM_CLUSTERS" = far ] && printf 'CLUSTER: far\n7_0\n7_1\n' """
    )
    assert count_queued_tasks("7") == 2


def test_shards_hold_adjacent_jobs_of_equal_cost():
    jobs = [
        Job(Path(), n, spec=create_fixed_width_spec(epochs=epochs))
        for n, epochs in enumerate([40, 20, 20, 10, 10, 10, 10])
    ]
    assert [[job.number for job in shard] for shard in split_into_shards(jobs, 3)] == [
        [0],
        [1, 2],
        [3, 4, 5, 6],
    ]
    assert split_into_shards(jobs, 100) == [[job] for job in jobs]


@pytest.mark.parametrize(("setting", "words"), [("tasks=0", "out of range"), ("tasks=2", "slurm")])
def test_no_file_is_created_if_no_job_can_be_queued(fracbp, monkeypatch, setting, words):
    monkeypatch.setenv("PATH", "")
    assert words in fracbp("-m", *QUICK, "hydra/launcher=slurm", f"hydra.launcher.{setting}").line
    assert not list(Path().iterdir())


def test_auto_repeats_are_rejected_unless_the_command_waits(fracbp, write_program):
    launcher = ("hydra/launcher=slurm", "hydra.launcher.wait=false")
    rejected = fracbp("-m", *QUICK, "optimizer=sgd,causal", "repeats=auto", *launcher)
    assert "drop hydra.launcher.wait=false" in rejected.line
