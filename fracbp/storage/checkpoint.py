"""Checkpoints, from which a killed run resumes: the outcomes so far, and the round's unfinished tasks.

    outcomes-N.pt   the outcomes that were new at one save; never rewritten
    state.pt        the number of valid outcome files, and the unfinished tasks (under the key "cohorts")

Replacing `state.pt` is the only operation that commits a save. Searches are replayed, not stored. Every later
release reads the outcomes. Tasks hold the engine's internal state, so only the same release reads them.
"""

import hashlib
import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fracbp import __version__
from fracbp.config.trial import Trial, TrialResult
from fracbp.engine.scheduler import TrainingTask, create_training_tasks
from fracbp.errors import UserError
from fracbp.file_io import open_atomically, write_tensors
from fracbp.storage.formats import FORMAT, Settings, compute_trial_key, require_readable
from fracbp.storage.migrations.format_1 import compute_format_1_key
from fracbp.storage.signals import SignalHandler
from fracbp.torch_runtime import select_devices

MIN_SAVE_INTERVAL = 2.0  # seconds; the interval grows with the elapsed time
MAX_SAVE_INTERVAL = 60.0
WORK_PER_SAVE = 30.0  # limits saving to 1/30 of the time on a slow disk


class TrialStore:
    """Holds the outcomes of finished trials in memory. `Checkpoint` also persists them."""

    def __init__(self) -> None:
        self.outcomes: dict[Trial, TrialResult] = {}

    def select_devices(self, name: str, core_seconds: float) -> list[torch.device]:
        return select_devices(name, core_seconds)

    def create_tasks(self, trials: Sequence[Trial], devices: Sequence[torch.device]) -> list[TrainingTask]:
        """Return the tasks that train those of `trials` that have no outcome."""
        return create_training_tasks([trial for trial in trials if trial not in self.outcomes], devices)

    def is_save_due(self) -> bool:
        """Return whether training should pause to record and save its state."""
        return False

    def record_outcomes(self, outcomes: dict[Trial, TrialResult], unfinished: Sequence[TrainingTask]) -> None:
        self.outcomes |= outcomes

    def save(self) -> None:
        """Persist the recorded state."""


class Checkpoint(TrialStore):
    def __init__(
        self, directory: Path, signals: SignalHandler, data_locations: Sequence[Settings] = ()
    ) -> None:
        """`data_locations` are the jobs' values of `read_former_data_location`."""
        super().__init__()
        self.directory, self.signals = directory, signals
        self._data_locations = [{}, *{repr(each): each for each in data_locations if each}.values()]
        self._start_time = time.monotonic()
        self._deadline = self._start_time + MIN_SAVE_INTERVAL
        self._state: dict[str, Any] = {"device": None, "parts": 0, "cohorts": []}
        self._stored: dict[str, TrialResult] = {}  # loaded, but not requested yet
        self._stored_by_format_1: dict[str | None, TrialResult] = {}
        self._unsaved: dict[Trial, TrialResult] = {}
        self._unfinished: Sequence[TrainingTask] = []
        if (directory / "state.pt").exists():
            self._load_state()

    def select_devices(self, name: str, core_seconds: float) -> list[torch.device]:
        if name == "auto" and (stored_type := self._state["device"]):
            name = stored_type if stored_type == "cpu" or torch.cuda.is_available() else "cpu"
        devices = super().select_devices(name, core_seconds)
        if devices[0].type != self._state["device"]:  # tasks depend on the device type; outcomes do not
            self._state |= {"device": devices[0].type, "cohorts": []}
        return devices

    def create_tasks(self, trials: Sequence[Trial], devices: Sequence[torch.device]) -> list[TrainingTask]:
        for trial in trials:
            if trial not in self.outcomes and (outcome := self._pop_stored_outcome(trial)):
                self.outcomes[trial] = outcome
        resumed = self._resume_tasks(trials) if self._state["cohorts"] else []
        running = {trial for task in resumed for trial in task.trials}
        return resumed + super().create_tasks([trial for trial in trials if trial not in running], devices)

    def _pop_stored_outcome(self, trial: Trial) -> TrialResult | None:
        for location in self._data_locations:
            if self._stored and (key := compute_trial_key(trial, location)) in self._stored:
                return self._stored.pop(key)
            if self._stored_by_format_1 and (
                outcome := self._stored_by_format_1.pop(compute_format_1_key(trial, location), None)
            ):
                return outcome
        return None

    def _resume_tasks(self, trials: Sequence[Trial]) -> list[TrainingTask]:
        """Return the stored tasks whose trials are all among `trials`. Keep the others for a later round."""
        pending = {compute_trial_key(trial): trial for trial in trials if trial not in self.outcomes}
        resumed, later = [], []
        for task in self._state["cohorts"]:
            if all(key in pending for key in task["trials"]):
                task_trials = [pending.pop(key) for key in task["trials"]]
                progress = task["state"], task["elapsed"], task["done"]
                resumed.append(TrainingTask(task_trials, task["threads"], *progress))
            else:
                later.append(task)
        self._state["cohorts"] = later
        return resumed

    def is_save_due(self) -> bool:
        return self.signals.received is not None or time.monotonic() >= self._deadline

    def record_outcomes(self, outcomes: dict[Trial, TrialResult], unfinished: Sequence[TrainingTask]) -> None:
        super().record_outcomes(outcomes, unfinished)
        self._unsaved |= outcomes
        self._unfinished = unfinished

    def save(self) -> None:
        """Write the checkpoint, then raise `StopRequested` if a signal was received."""
        start = time.monotonic()
        self.directory.mkdir(exist_ok=True)
        if self._unsaved:
            _write_outcomes(self.directory / f"outcomes-{self._state['parts']}.pt", self._unsaved)
            self._state["parts"] += 1
            self._unsaved = {}
        tasks = [*map(_encode_task, self._unfinished), *self._state["cohorts"]]
        state = self._state | {"format": FORMAT, "version": __version__, "cohorts": tasks}
        write_tensors(self.directory / "state.pt", state, durable=True)
        now = time.monotonic()
        interval = min(max(MIN_SAVE_INTERVAL, (now - self._start_time) / 2), MAX_SAVE_INTERVAL)
        self._deadline = now + max(interval, WORK_PER_SAVE * (now - start))
        self.signals.stop_if_received()

    def _load_state(self) -> None:
        self._state = _read_state(self.directory)
        if self._state["version"] != __version__:
            self._state["cohorts"] = []
        for part in range(self._state["parts"]):
            stored_format, outcomes = _read_outcomes(self.directory / f"outcomes-{part}.pt")
            if stored_format == 1:
                self._stored_by_format_1.update(outcomes.items())
            else:
                self._stored |= outcomes


def read_stored_outcomes(root: Path) -> tuple[str, dict[str, TrialResult]]:
    """Return the device type and the outcomes, by key, of all checkpoints of a run or a sweep."""
    device_type = "cpu"
    outcomes: dict[str, TrialResult] = {}
    for path in root.glob(".checkpoint-*/state.pt"):
        state = _read_state(path.parent)
        device_type = state["device"] or device_type
        for part in range(state["parts"]):
            outcomes |= _read_outcomes(path.with_name(f"outcomes-{part}.pt"))[1]
    return device_type, outcomes


def delete_checkpoint(directory: Path) -> None:
    """Delete a checkpoint's files, and its directory if that holds nothing else."""
    if not re.fullmatch(r"\.checkpoint-\d+", directory.name):
        return
    with suppress(UserError, OSError):
        if (directory / "state.pt").exists():
            _read_state(directory)  # raises unless fracbp wrote it
            (directory / "state.pt").unlink()  # first, so that a partial deletion leaves no checkpoint
        for path in list(directory.iterdir()):
            if re.fullmatch(r"outcomes-\d+\.pt|\.(state|outcomes-\d+)\.pt\.partial", path.name):
                path.unlink()
        directory.rmdir()


def merge_checkpoint(directory: Path, source: Path) -> None:
    """Add the checkpoint in `source` to the one in `directory`, which need not exist yet."""
    source_state = _read_state(source)
    empty: dict[str, Any] = source_state | {"parts": 0, "cohorts": []}
    state = _read_state(directory) if (directory / "state.pt").exists() else empty
    directory.mkdir(exist_ok=True)
    digests = {_hash_file(directory / f"outcomes-{part}.pt") for part in range(state["parts"])}
    for part in range(source_state["parts"]):
        path = source / f"outcomes-{part}.pt"
        if _hash_file(path) not in digests:
            with open_atomically(directory / f"outcomes-{state['parts']}.pt", durable=True) as file:
                file.write(path.read_bytes())
            state["parts"] += 1
    if (source_state["version"], source_state["device"]) == (state["version"], state["device"]):
        running = [task["trials"] for task in state["cohorts"]]
        state["cohorts"] += [task for task in source_state["cohorts"] if task["trials"] not in running]
    write_tensors(directory / "state.pt", state | {"format": FORMAT}, durable=True)


def _hash_file(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def _read_state(directory: Path) -> dict[str, Any]:
    try:
        saved = torch.load(directory / "state.pt", map_location="cpu", weights_only=True)
        require_readable(directory, saved.get("format", 1))
        return {key: saved[key] for key in ("version", "device", "parts", "cohorts")}
    except UserError:
        raise
    except Exception:  # corruption can raise almost any exception
        raise _create_checkpoint_error(directory) from None


def _create_checkpoint_error(directory: Path) -> UserError:
    return UserError(
        f"the checkpoint {directory} is damaged, or is not fracbp's: "
        "move it away to train the unfinished jobs from scratch"
    )


def _encode_task(task: TrainingTask) -> dict[str, Any]:
    progress = {"state": task.state, "elapsed": task.elapsed, "done": task.done}
    return {"trials": list(map(compute_trial_key, task.trials)), "threads": task.threads, **progress}


def _encode_outcome(outcome: TrialResult) -> dict[str, Any]:
    """Return the record of `outcome` without its model, whose tensors are stored separately."""
    record = {"status": outcome.status, "score": outcome.score, "metrics": outcome.metrics}
    curves = {"steps": outcome.steps, "curves": outcome.curves}
    optional: dict[str, Any] = {
        "untrained": outcome.untrained,
        "positive_control": outcome.positive_control,
        "blocks": outcome.blocks,
    }
    record |= {key: value for key, value in optional.items() if value}
    return {**record, **curves, "model": None, "notes": outcome.notes, "seconds": outcome.seconds}


def _decode_outcome(record: dict[str, Any], model: dict[str, Any] | None) -> TrialResult:
    values = record["status"], record["score"], record["metrics"], record["steps"], record["curves"]
    return TrialResult(
        *values,
        model,
        record["notes"],
        untrained=record.get("untrained", {}),
        seconds=record["seconds"],
        positive_control=record.get("positive_control", {}),
        blocks=record.get("blocks", {}),
    )


def _write_outcomes(path: Path, outcomes: dict[Trial, TrialResult]) -> None:
    """Store the metrics as JSON, which is exact: torch's pickling makes a call for each number."""
    by_key = {compute_trial_key(trial): outcome for trial, outcome in outcomes.items()}
    text = json.dumps({key: _encode_outcome(outcome) for key, outcome in by_key.items()})
    models = {key: outcome.model for key, outcome in by_key.items() if outcome.model is not None}
    write_tensors(path, {"format": FORMAT, "figures": text, "models": models}, durable=True)


def _read_outcomes(path: Path) -> tuple[int, dict[str, TrialResult]]:
    """Return the file's format and its outcomes. Several releases may have added to one checkpoint."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        records, models = json.loads(saved["figures"]), saved["models"]
        outcomes = {key: _decode_outcome(record, models.get(key)) for key, record in records.items()}
        return saved.get("format", 1), outcomes
    except Exception:
        raise _create_checkpoint_error(path.parent) from None
