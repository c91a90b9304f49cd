"""An end-to-end Slurm session. test_slurm.py runs it inside scripts/slurm_sandbox, beside own_code.py."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path("my 10%test sweep")
COMMAND = [
    *(sys.executable, "-m", "fracbp", "-m", "--config-dir=own", "method=mine", "seed=0,1,2"),
    *("hydra/launcher=slurm", "hydra.launcher.cpus_per_task=1", "hydra.launcher.mem_gb=4"),
    f"hydra.sweep.dir='{ROOT}'",
    *sys.argv[2:],
]
METHOD = """# @package _global_
model: {hidden: 4}
optimizer: {lr: 0.01}
train: {epochs: %s}
device: cpu
report: false
"""


def run_command(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    print("$", *command, "\n", done.stdout, done.stderr, flush=True)
    return done


def get_task_field(task, name):
    words = subprocess.check_output(["scontrol", "-o", "show", "job", f"1_{task}"], text=True).split()
    return dict(word.partition("=")[::2] for word in words)[name]


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.05)
    run_command("squeue", "--states=all", "--array")
    raise TimeoutError


def is_training(task):
    log = ROOT / ".slurm" / f"1_{task}_0_log.out"
    return log.exists() and b"training" in log.read_bytes()


def kill_task(task):
    listed = run_command("scontrol", "listpids", f"{get_task_field(task, 'JobId')}.0").stdout.splitlines()[1:]
    for pid in (line.split()[0] for line in listed):
        if b"submitit" in Path(f"/proc/{pid}/cmdline").read_bytes():
            os.kill(int(pid), signal.SIGKILL)


def main(epochs):
    # A user's own defaults, which must neither hide the tasks nor overrule the launcher.
    os.environ.update(SQUEUE_PARTITION="urgent", SBATCH_ARRAY_INX="0", SBATCH_MEM_PER_NODE="999G")
    method = Path("own/method/mine.yaml")
    method.parent.mkdir(parents=True)
    method.write_text(METHOD % epochs)
    refused = run_command(
        *COMMAND, "model.hidden=range(1,100)", "train.warmup=0,1,2,3", "hydra.launcher.tasks=1002"
    )
    assert "hydra.launcher.tasks=1002 is over this cluster's MaxArraySize: use 1001" in refused.stderr
    assert not ROOT.exists()
    assert run_command(*COMMAND, "hydra.launcher.wait=false").returncode == 0
    method.write_text(METHOD % 1)  # too late: the specs are frozen

    blows = {
        0: lambda: run_command("scancel", "1_0"),
        1: lambda: kill_task(1),
        2: lambda: run_command("scancel", "--signal=USR2", "1_2"),
    }

    def inject_failures():
        for task in [task for task in blows if is_training(task)]:
            blows.pop(task)()
        return not blows

    wait_until(inject_failures)
    wait_until(
        lambda: [get_task_field(task, "JobState") for task in range(3)] == ["CANCELLED", "FAILED", "PENDING"]
    )
    assert (ROOT / ".checkpoint-2" / "state.pt").exists()
    assert not list(ROOT.glob("*/result.json"))

    method.write_text(METHOD % epochs)
    assert "in use by Slurm job 1" in run_command(*COMMAND).stderr
    method.write_text(METHOD % 1)
    # Skip the two minutes that a requeued job waits.
    run_command("scontrol", "update", "jobid=1_2", "StartTime=now")
    wait_until(lambda: get_task_field(2, "JobState") == "COMPLETED")
    assert [get_task_field(task, "Restarts") for task in range(3)] == ["0", "0", "1"]
    [result] = ROOT.glob("*/result.json")
    assert json.loads(result.read_text())["settings"]["train.epochs"] == epochs

    method.write_text(METHOD % epochs)
    again = run_command(*COMMAND)
    assert again.returncode == 0
    assert "2 tasks" in again.stdout
    assert "3 jobs finished" in again.stdout


if __name__ == "__main__":
    main(int(sys.argv[1]))
