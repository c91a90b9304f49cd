import itertools
import pickle

import pytest
from hydra import initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import ConfigCompositionException
from hydra.types import RunMode
from omegaconf import OmegaConf

from fracbp.cli import hydra_config
from fracbp.cli.hydra_config import Composer, convert_to_container, format_yaml, parse_override
from fracbp.cli.launchers import expand_sweep_overrides
from fracbp.config.loader import CONF, PACKAGE
from fracbp.errors import UserError


@pytest.fixture
def create_composer():
    builder = hydra_config.register_schemas()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()

        def create(*overrides, count=10):
            return Composer(
                loader, loader.load_configuration("config", list(overrides), RunMode.MULTIRUN), builder, count
            )

        yield create
    HydraConfig.instance().cfg = None


GRIDS = {
    "named variants": [
        ["method=causal", "method=noncausal_sum"],
        ["optimizer.alpha=2/9", "optimizer.alpha=1"],
    ],
    "interpolations": [
        ["dataset=mnist"],
        ["seed=${hydra:job.num}"],
        ["train.epochs=${model.hidden}"],
        ["model.hidden=3", "model.hidden=4"],
    ],
    "lists, null and text": [
        ["dataset.drop=[a,b]", "dataset.drop=['1e3']"],
        ["optimizer.momentum=0.5", "optimizer.momentum=null"],
    ],
    "recurring values": [
        ["seed=1", "seed=2"],
        ["model.hidden=3", "model.hidden=${seed}", "model.hidden=4"],
    ],
    "a later override wins": [["optimizer.lr=1", "optimizer.lr=2"], ["++optimizer.lr=3"]],
    "a later dictionary wins": [["model.hidden=1", "model.hidden=2"], ["++model={hidden:7}"]],
}


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_each_job_is_what_hydra_composes(create_composer, grid):
    composer = create_composer()
    for number, overrides in enumerate(itertools.product(*grid)):
        actual = composer.compose(overrides, number)
        expected = composer.compose_with_hydra(overrides, number)
        expected.hydra.runtime.output_dir = str(composer.root / expected.hydra.sweep.subdir)
        HydraConfig.instance().set_config(expected)
        files = {
            name: convert_to_container(OmegaConf.create(text))
            for name, text in actual.format_hydra_files().items()
        }
        assert actual.job.spec == hydra_config.convert_to_spec(expected, composer.builder)
        assert files["config.yaml"] | files["hydra.yaml"] == convert_to_container(expected)
        assert files["overrides.yaml"] == list(overrides)


@pytest.mark.parametrize("line", ["model.depth.many=1", "model.hiden=3"])
def test_hydras_private_override_function_fails_as_a_composition_does(create_composer, line):
    composer = create_composer()
    with pytest.raises(ConfigCompositionException) as expected:
        composer.compose_with_hydra([line], 0)
    config = composer.compose_with_hydra([], 0)
    with pytest.raises(ConfigCompositionException) as actual:
        ConfigLoaderImpl._apply_overrides_to_config([parse_override(line)], config)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("seed=007", 7),
        ("report=no", False),
        ("report='0'", False),
        ("label=12", "12"),
        ("train.averaging=0", 0.0),
    ],
)
def test_the_builder_converts_an_override_to_its_type(create_composer, line, expected):
    settings = create_composer().compose([line], 0).job.spec.get_settings()
    assert repr(settings[line.partition("=")[0]]) == repr(expected)


@pytest.mark.parametrize("line", ["model.depth=many", "optimizer.lr=true", "label=[a]", "report=maybe"])
def test_the_builder_rejects_an_override_of_the_wrong_type(create_composer, line):
    with pytest.raises(UserError, match=line.partition("=")[0]):
        create_composer().compose([line], 0)


def test_no_other_private_module_of_hydra_is_imported():
    sources = [*PACKAGE.rglob("*.py"), *(PACKAGE.parent / "hydra_plugins").rglob("*.py")]
    lines = [line for path in sources for line in path.read_text().splitlines() if "hydra._internal" in line]
    assert lines == ["from hydra._internal.config_loader_impl import ConfigLoaderImpl"]


def test_override_dirname_follows_its_settings(create_composer):
    key = "hydra.job.config.override_dirname"
    composer = create_composer(f"{key}.exclude_keys=[seed]", f"{key}.kv_sep=-", f"{key}.item_sep=__")
    overrides = ["seed=1", "repeats=2", "model.hidden=3"]
    actual = composer.compose(overrides, 0).job_hydra["job"]["override_dirname"]
    assert (
        actual
        == composer.compose_with_hydra(overrides, 0).hydra.job.override_dirname
        == "model.hidden-3__repeats-2"
    )


def test_the_cross_product_is_that_of_hydras_basic_sweeper():
    arguments = ["seed=range(3)", "+a='x,y',[1,2]", "~b", "c=choice(u,v)", "seed=4,5", "d={k:1}", "e=${c}"]
    [expected] = BasicSweeper.split_arguments([parse_override(line) for line in arguments], None)
    assert expand_sweep_overrides(arguments) == expected
    with pytest.raises(UserError, match="has no list of values"):
        expand_sweep_overrides(["optimizer.lr=interval(0,1)"])


def test_hydra_composes_once_for_each_choice_of_groups(create_composer, monkeypatch):
    composer, calls = create_composer(), []
    compose_with_hydra = composer.compose_with_hydra
    monkeypatch.setattr(
        composer, "compose_with_hydra", lambda *job: calls.append(job) or compose_with_hydra(*job)
    )
    grid = itertools.product(["seed=1", "seed=2"], ["method=causal", "method=adam"], range(1, 6))
    for number, (seed, method, width) in enumerate(grid):
        composer.compose([seed, method, f"model.hidden={width}"], number)
    assert len(calls) == 2


def test_directories_are_named_by_what_varies_and_stay_inside_the_sweep(create_composer):
    composer = create_composer("optimizer.alpha=2/9,1", "dataset.root=a,b", "seed=3", count=20)
    names = [
        composer.compose(["optimizer.alpha=2/9", f"dataset.root={root}", "seed=3"], number).job.directory
        for number, root in enumerate(["a", "../../b", "x" * 400])
    ]
    assert [path.name for path in names[:2]] == ["00_alpha=2over9,root=a", "01_alpha=2over9,root=.._.._b"]
    assert len(names[2].name) == 120
    assert {path.parent for path in names} == {composer.root}


@pytest.mark.parametrize("subdir", ["../${hydra.job.num}", "/elsewhere/${hydra.job.num}"])
def test_each_job_needs_its_own_directory_in_the_sweep(create_composer, subdir):
    composer = create_composer(f"hydra.sweep.subdir='{subdir}'")
    with pytest.raises(UserError, match="no directory of its own"):
        for number in range(2):
            composer.compose([f"seed={number}"], number)


def test_each_command_has_a_new_builder_that_is_pickled_without_its_data(create_composer):
    composer = create_composer()
    composer.compose(
        ["dataset=table", f"dataset.path={PACKAGE}/data/files/boston.csv", "dataset.target=MEDV"], 0
    )
    assert composer.builder._recipes
    assert not pickle.loads(pickle.dumps(composer.builder))._recipes
    assert not hydra_config.register_schemas()._recipes


def test_yaml_keeps_text_as_text():
    values = {"words": ["1e3", "no", "null", "007", "a: b", "é", "???"], "numbers": [1e-5, 1, 1e22, True]}
    assert convert_to_container(OmegaConf.create(format_yaml(values))) == values
