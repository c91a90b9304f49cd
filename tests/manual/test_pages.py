"""Checks the manual's links, generated parts and coverage of the settings."""

import re
from collections import Counter

import pytest
import yaml

import fracbp
from fracbp.config.builder import build_job_spec
from fracbp.config.loader import list_group_options
from scripts.manual import api, outputs
from scripts.manual.blocks import FENCED, ROOT, list_pages, parse_blocks

LINKED_PAGES = [*list_pages(), ROOT / "CHANGELOG.md"]


def read_prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    seen, anchors = Counter(), set()
    for heading in re.findall(r"^#+ (.*)$", read_prose(page), re.MULTILINE):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return anchors


def list_links(page):
    """Yield the file and the anchor of each link within the project."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        name, _, anchor = target.partition("#")
        yield ((page.parent / name).resolve() if name else page), anchor


def test_links_and_anchors_resolve():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in LINKED_PAGES
        for file, anchor in list_links(page)
        if not file.exists() or (anchor and anchor not in list_anchors(file))
    ]
    assert broken == []


def test_the_contents_list_every_page():
    contents = ROOT / "docs" / "README.md"
    assert set(list_pages()) - {file for file, _ in list_links(contents)} == {contents}


def test_no_output_is_left_blank():
    for page in list_pages():
        text = page.read_text("utf-8")
        assert all(text[block.output] for block in parse_blocks(text) if block.output), page.name


def test_the_api_reference_is_current():
    assert api.PAGE.read_text("utf-8") == api.render_page(), "run python -m scripts.manual.api"


@pytest.mark.parametrize("choice", [{}, {"optimizer": "evidence"}, {"optimizer": "hmc"}])
def test_every_setting_is_described(choice):
    text = "".join(page.read_text("utf-8") for page in list_pages())
    keys = [key for key in build_job_spec(choice).get_settings() if not key.endswith(".name")]
    assert [key for key in keys if f"`{key}`" not in text] == []


@pytest.mark.parametrize("group", ["dataset", "model", "optimizer", "protocol", "search", "suite"])
def test_every_group_option_is_documented(group):
    text = (ROOT / "docs" / "settings.md").read_text("utf-8")
    assert [option for option in list_group_options(group) if f"`{option}`" not in text] == []


def test_citation_version_matches_package():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))["version"] == fracbp.__version__


def test_output_is_written_under_the_code_that_prints_it(tmp_path):
    def create_page(first, second):
        return (
            "```python\n# mine.py\nanswer = 42\n```\n\n```bash\nexit 1\n```\n\nNot its output:\n\n"
            "```text\nkept\n```\n\n"
            f"```python\nimport mine\nprint(mine.answer)\n```\n\n```text\n{first}```\n\n"
            f"```bash\npwd\n```\n\n```text\n{second}```\n"
        )

    path = tmp_path / "page.md"
    path.write_text(create_page("an old\nanswer\n", ""))
    outputs.refresh_outputs(path)
    assert path.read_text() == create_page("42\n", f"{outputs.DISPLAYED_DIRECTORY}\n")
