"""Format 2 directories are extended with the data handling that created them."""

import json
import shutil

import pytest

import fracbp
from fracbp.config.builder import build_job_spec
from fracbp.storage.formats import get_identifying_settings, read_record
from tests.data.format_2.jobs import DATASETS, DIRECTORY, get_settings


@pytest.mark.parametrize("name", DATASETS)
def test_new_seed_trains_as_in_format_2(name, tmp_path):
    directory = shutil.copytree(DIRECTORY / name, tmp_path / name)
    expected = json.loads((DIRECTORY / "two_seed_losses.json").read_text())[name]
    actual = fracbp.run(get_settings(name, 2), directory).trials.test_loss.tolist()
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", DATASETS)
def test_new_job_has_the_stored_identity_only_if_its_handling_is_unchanged(name):
    stored = read_record(DIRECTORY / name / "result.json")["settings"]
    current = build_job_spec(get_settings(name, 1)).get_settings()
    assert (get_identifying_settings(stored) == get_identifying_settings(current)) == (name == "unchanged")
