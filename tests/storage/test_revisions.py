"""`train.revision`: a directory keeps its protocol, and results of different protocols never mix."""

import json
import shutil

import pytest

import fracbp as api
from fracbp.config import revisions
from fracbp.config.revisions import ProtocolChange
from fracbp.errors import UserError
from fracbp.report.comparison import find_config_mismatches
from fracbp.report.reading import read_records
from fracbp.storage.formats import get_identifying_settings
from tests.storage.test_formats import COMMANDS, FORMAT_1

SMALL = {"model.hidden": 2, "train.epochs": 3, "optimizer.lr": 0.1, "report": False}


def read_revisions(directory):
    paths = sorted(directory.rglob("result.json"))
    return [json.loads(path.read_text())["settings"].get("train.revision") for path in paths]


def test_new_jobs_of_a_python_sweep_take_the_stored_revision(tmp_path):
    api.sweep({"train.averaging": [0.1]}, SMALL | {"train.revision": 2}, tmp_path / "old")
    api.sweep({"train.averaging": [0.1, 0.2]}, SMALL, tmp_path / "old")
    api.run(SMALL, tmp_path / "new")
    assert read_revisions(tmp_path) == [revisions.LATEST_REVISION, 2, 2]
    with pytest.raises(UserError, match=r"train\.revision=2, not 3"):
        api.sweep({"train.averaging": [0.1, 0.2]}, SMALL | {"train.revision": 3}, tmp_path / "old")


@pytest.mark.parametrize("name", ["run", "sweep"])
def test_the_command_takes_the_stored_revision(tmp_path, monkeypatch, fracbp, name):
    shutil.copytree(FORMAT_1 / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert fracbp(*COMMANDS[name], "repeats=3", "report=false").code == 0
    assert set(read_revisions(tmp_path / name)) == {2}


@pytest.mark.parametrize(("averaging", "expected_seeds"), [(0.0, [[2, 3]]), (0.1, [[2], [3]])])
def test_only_unaffected_seeds_pool_across_revisions(tmp_path, averaging, expected_seeds):
    for revision in (2, 3):
        settings = {"train.averaging": averaging, "train.revision": revision, "seed": revision}
        api.run(SMALL | settings, tmp_path / str(revision))
    runs = read_records(tmp_path).runs
    assert [list(run.seeds) for run in runs] == expected_seeds
    assert find_config_mismatches(runs) == ("train.revision (2 and 3)" if averaging else "")


def test_a_later_revision_keeps_the_identity_of_jobs_that_it_does_not_change(monkeypatch):
    change = ProtocolChange(4, "cropping", lambda settings: bool(settings.get("train.crop")))
    monkeypatch.setattr(revisions, "PROTOCOL_CHANGES", [*revisions.PROTOCOL_CHANGES, change])
    jobs = [{}, {"train.averaging": 0.1}, {"train.crop": 1}]
    found = [get_identifying_settings(job | {"train.revision": 4}).get("train.revision") for job in jobs]
    assert found == [None, 3, 4]
