"""Each of fracbp's own terms is defined once where it first occurs, and each setting is described."""

import numpy as np
import pytest

from fracbp.config.builder import build_job_spec
from fracbp.report import glossary
from fracbp.report.plots.style import RenderedPlot
from tests.report.test_statements import compose_html, create_comparison, remove_tags


def test_definitions_cover_the_terms_that_they_use():
    verdict, margin = glossary.define_terms("the verdict")
    assert verdict.startswith("A verdict is") and margin.startswith("The margin is")
    assert glossary.define_terms("the verdict", known=[margin]) == [verdict]
    assert glossary.define_terms("search.rate_margin=0 in one seed") == []
    definitions = list(glossary._DEFINITIONS.values())
    for index, definition in enumerate(definitions):
        assert not set(glossary.define_terms(definition)) & set(definitions[:index]), definition


def test_a_page_defines_a_term_once_and_before_the_next_table(monkeypatch):
    monkeypatch.setattr("fracbp.report.html.render_plot", lambda draw, formats: RenderedPlot([]))
    body = compose_html(create_comparison(np.random.default_rng(0), [0])).partition("<body>")[2]
    for term in ("margin", "contender", "verdict", "collapsed"):
        definition = glossary.define_terms(term)[0]
        assert remove_tags(body).count(definition) == 1
        assert "</table>" not in body[body.index(f" {term}") : body.index(definition)]


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("noise/price", "estimated noise standard deviation of price"),
        ("best_epoch", "best epoch"),
    ],
)
def test_a_diagnostic_is_spelled_out(key, expected):
    assert glossary.get_diagnostic_label(key) == expected


def test_every_search_setting_is_described_and_a_users_option_is_not():
    settings = build_job_spec({}).get_settings()
    assert all(glossary.describe_setting(key, settings) for key in settings if key.startswith("search."))
    assert "Caputo" in glossary.describe_setting("optimizer.alpha", settings)
    custom = {"optimizer._target_": "mine.Rule", "optimizer.alpha": 7, "optimizer.order": "auto:1:2"}
    assert glossary.describe_setting("optimizer.alpha", custom) == ""
    assert glossary.describe_setting("optimizer.order", custom) == "tuned in this range"
