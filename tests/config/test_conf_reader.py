"""The Python reader of conf/ against Hydra's own composition."""

import shutil
import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from fracbp.cli import hydra_config
from fracbp.config import loader
from fracbp.config.builder import build_job_spec, read_experiment_grid
from fracbp.config.parsing import parse_value
from fracbp.errors import UserError

GLOBAL = "# @package _global_\n"
BASE = {"experiment/base": GLOBAL + "defaults: [{override /dataset: wine}]\nrepeats: 4\ntrain: {epochs: 7}"}


@pytest.fixture
def write_conf(tmp_path, monkeypatch):
    """Add files to a copy of conf/. Returns the settings that select the file named `mine`."""
    monkeypatch.setattr(loader, "CONF", shutil.copytree(loader.CONF, tmp_path / "conf"))

    def write_files(contents):
        contents = {"experiment/mine": GLOBAL + contents} if isinstance(contents, str) else contents
        for name, text in (BASE | contents).items():
            path = loader.CONF / f"{name}.yaml"
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        return {name.partition("/")[0]: "mine" for name in contents if name.endswith("/mine")}

    return write_files


def compose_with_hydra(settings):
    builder = hydra_config.register_schemas()
    with initialize_config_dir(str(loader.CONF), version_base="1.3"):
        return hydra_config.convert_to_spec(
            compose("config", [f"{key}={value}" for key, value in settings.items()]), builder
        )


SUPPORTED = {
    "include": "defaults: [base]\nrepeats: 2",
    "self_first": "defaults: [_self_, base]\nrepeats: 2\nseed: 3",
    "include_then_override": "defaults: [base.yaml, _self_, {override /dataset: surface}]",
    "absolute_include": "defaults: [/method/adamw]",
    "optional": "defaults: [{optional /absent: nothing}]\nseed: 1",
    "same_group": {"optimizer/mine": "defaults: [causal, _self_]\nlr: 1e-3\neps: 1.5e-3"},
    "subgroup": {
        "train/mine": "defaults: [default, {length@_here_: short}]",
        "train/length/short": "epochs: 3",
    },
    "option_list": {
        "experiment/mine": GLOBAL + "defaults: [{/extra: [first, second]}]",
        "extra/first": "# @package train\nepochs: 3\ncrop: 2",
        "extra/second": "\n#  @package  _global_.train\nepochs: 5",
    },
    "package_of_entry_wins": {
        "experiment/mine": GLOBAL + "defaults: [/extra/first@search]",
        "extra/first": GLOBAL + "repeats: 9",
    },
    "header_after_comment_is_ignored": {"model/mine": "# a comment\n# @package _global_\nhidden: 5"},
    "later_schema_resets": {"dataset/mine": GLOBAL + "defaults: [wine, _self_]\noptimizer: {lr: 0.5}"},
    "empty": {"protocol/mine": GLOBAL},
    "scalars": "label: 2024-01-02\nreport: off\noptimizer: {weight_decay: 1E-4}\nseed: 1_0",
    "mandatory_keeps_earlier": "train:\n  epochs: ???",
    "references": "train: {epochs: 12, patience: '${.epochs}', averaging: 0}\nrepeats: ${train.patience}\n"
    "label: a ${train.averaging} ${seed} ${optimizer.name}",
    "environment": "label: ${oc.env:FRACBP_UNSET,plain}\ntrain:\n  epochs: ${oc.env:FRACBP_EPOCHS}",
}


@pytest.mark.parametrize("name", SUPPORTED)
def test_composition_agrees_with_hydra(name, write_conf, monkeypatch):
    monkeypatch.setenv("FRACBP_EPOCHS", "11")
    settings = write_conf(SUPPORTED[name])
    assert repr(build_job_spec(settings).get_settings()) == repr(compose_with_hydra(settings).get_settings())


def test_callers_values_win_over_included_files(write_conf):
    settings = write_conf("defaults: [base]\nseed: ${repeats}") | {"dataset": "surface", "repeats": 6}
    assert build_job_spec(settings) == compose_with_hydra(settings)
    assert build_job_spec(settings).seed == 6


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("defaults: [{/dataset: wine}]", "selected twice"),
        ("defaults: [{override dataset: wine}]", "no earlier entry selects"),
        ("defaults: [{override /dataset: wine}, base]", "move it to the end"),
        ("defaults: [absent]", "use one of"),
        ("defaults: [mine]", "includes itself"),
        ("defaults: [{override /dataset: '${oc.env:HOME}'}]", "does not support"),
        ("train.epochs: 3", "nest its parts"),
        ("optimizer: sgd", "defaults list"),
        ("seed: 1\nseed: 2", "duplicate key seed"),
        ("label: ${now:%Y}", "cannot resolve"),
        ("label: ${train.${x}}", "cannot resolve"),
        ("seed: ${repeats}\nrepeats: ${seed}", "refers to itself"),
    ],
)
def test_unsupported_or_invalid_file_is_refused(contents, message, write_conf):
    with pytest.raises(UserError, match=message) as caught:
        build_job_spec(write_conf(contents))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("seed: range(0,5)", [0, 1, 2, 3, 4]),
        ("seed: 3", [3]),
        ("optimizer.lr: 1e-3, 0.5", [0.001, 0.5]),
        ("+optimizer.kind: choice(a,1,true)", ["a", 1, True]),
        ("label: a,'1',null", ["a", "1", None]),
        ("model.hidden: '[4,2],[8]'", [[4, 2], [8]]),
        ("model.hidden: [4, 2]", [[4, 2]]),
        ("optimizer: glob(adam*,exclude=adamw)", ["adam"]),
        ("label: no,010,1:30", ["no", "010", "1:30"]),
    ],
)
def test_sweep_syntax(line, expected, write_conf):
    settings = write_conf(f"hydra:\n  sweeper:\n    params:\n      {line}")
    assert read_experiment_grid(settings) == {line.partition(":")[0].lstrip("+"): expected}
    assert read_experiment_grid(settings, is_multirun=False) == {}


@pytest.mark.parametrize("text", ["interval(0,1)", "range(0,10000000000)", "range(", "${repeats},2"])
def test_sweep_without_a_list_of_values_is_refused(text, write_conf):
    with pytest.raises(UserError, match="seed"):
        read_experiment_grid(write_conf(f"hydra:\n  sweeper:\n    params:\n      seed: {text}"))


@hypothesis_settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from([*"019._eE+-/:", "inf", "NaN", "True", "null"]), min_size=1, max_size=6))
def test_plain_tokens_parse_as_in_hydra(parts):
    text = "".join(parts)
    try:
        expected = OverridesParser.create().parse_overrides([f"key={text}"])[0].value()
    except HydraException:
        expected = text
    assert repr(parse_value(text)) == repr(expected)


@pytest.mark.lazy_imports
def test_shipped_experiment_needs_no_hydra():
    script = (
        "import sys; from fracbp.config.builder import read_experiment_grid, build_job_spec\n"
        "settings = {'experiment': 'boston_orders'}\n"
        "read_experiment_grid(settings); build_job_spec(settings)\n"
        "sys.exit('hydra' in sys.modules or 'omegaconf' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
