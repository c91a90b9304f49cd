"""The command and Python make the same job of the same settings."""

from dataclasses import replace

import pytest
from hydra import compose, initialize_config_dir

from fracbp.cli import hydra_config
from fracbp.config.builder import build_job_spec, read_experiment_grid
from fracbp.config.loader import CONF, list_group_options, list_groups
from fracbp.errors import UserError

NEEDS = {
    "dataset=table": {"dataset.path": "rows.csv", "dataset.target": "y"},
    "dataset=custom": {"dataset._target_": "own_code.table"},
    "model=custom": {"model._target_": "own_code.net"},
    "optimizer=custom": {"optimizer._target_": "own_code.Sign"},
    "task=custom": {"task._target_": "tests.tasks.user_tasks.MULTI_LABEL"},
}
IMAGES = {"dataset": "custom", "dataset._target_": "own_code.images"}
OPTIONS = [
    {group: option, **NEEDS.get(f"{group}={option}", {})}
    for group in list_groups()
    for option in list_group_options(group)
]
MIXTURES = [
    {},
    {"dataset": "mnist", "model": "lenet"},
    {"dataset": "mnist", "model": "resnet", "protocol": "paper"},
    {"dataset": "table", **NEEDS["dataset=table"], "optimizer": "hmc"},
    {"dataset": "table", **NEEDS["dataset=table"], "method": "sgd_warmup", "train.epochs": 3},
    {"experiment": "surface_bayes", "method": "paper_hmc"},
    {"experiment": "wine_bounds", "method": "adam", "optimizer": "causal", "dataset": "boston"},
    {"method": "paper_hmc", "search": "exhaustive"},
    {"optimizer.weight_decay": 0, "optimizer.alpha": "8/9", "model.hidden": [32, 16], "dataset.drop": "B"},
    {"optimizer.lr": "1e-2", "train.epochs": "3", "model.hidden": "4", "optimizer.weight_decay": "1e-4"},
    {"optimizer": "custom", **NEEDS["optimizer=custom"], "optimizer.lr": "1e-2"},
    IMAGES | {"model": "lenet", "dataset.validation": 0.1},
]


def compose_with_hydra(settings):
    builder = hydra_config.register_schemas()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return hydra_config.convert_to_spec(
            compose("config", [f"{key}={value}" for key, value in settings.items()]), builder
        )


@pytest.mark.parametrize("settings", OPTIONS + MIXTURES, ids=lambda given: ",".join(map(str, given.values())))
def test_both_front_ends_give_the_same_job(settings, own_code, monkeypatch):
    monkeypatch.setenv("FRACBP_DATA", "somewhere")
    (own_code.folder / "rows.csv").write_text("x,y\n" + "".join(f"{n},{n * 0.37}\n" for n in range(60)))
    actual, expected = build_job_spec(settings), compose_with_hydra(settings)
    if actual.task and expected.task:  # each build creates a `Task`, and tasks compare by identity
        code = replace(expected.task.code, definition=actual.task.definition)
        expected = replace(expected, dataset=replace(expected.task, code=code))
    assert actual == expected
    assert repr(actual.get_settings()) == repr(expected.get_settings())  # 0 is not 0.0 here


@pytest.mark.parametrize(("model", "width"), [("lenet", 6), ("resnet", 16)])
def test_convolutional_models_overrule_the_papers_settings_of_a_data_set(model, width):
    job = build_job_spec({"dataset": "mnist", "model": model, "search": "none"})
    assert (job.model.activation, job.train.loss, job.width, job.search.max_hidden) == (
        "relu",
        "auto",
        width,
        64,
    )
    paper = build_job_spec({"dataset": "mnist", "model": model, "protocol": "paper"})
    assert (paper.model.activation, paper.train.loss, paper.train.schedule) == (
        "sigmoid",
        "squared",
        "constant",
    )


def test_the_bayesian_paper_keeps_its_own_units():
    assert build_job_spec({"experiment": "surface_bayes", "method": "plain_bp"}).model.activation == "tanh"


def test_a_torch_data_set_trains_in_mini_batches_and_a_pair_as_a_table(own_code):
    images, table = (
        build_job_spec({"dataset": own_code.images()}),
        build_job_spec({"dataset": own_code.table()}),
    )
    assert (images.train.batch_size, images.train.patience) == (32, 0)
    assert table.model.bins and table.optimizer.name == "caputo_adamw"


def test_an_experiments_grid_has_the_commands_values():
    grid = read_experiment_grid({"experiment": "mnist_orders", "method": "causal"})
    assert "method" not in grid
    assert (grid["optimizer.lr"], grid["optimizer.alpha"][-2:]) == ([1.5, 2, 3, 4], ["8/9", 1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.epoch": 3}, "train.epoch is not a setting: use one of epochs, batch_size"),
        ({"trian.epochs": 3}, "begin it with"),
        ({"sead": 3}, "use one of .* seed"),
        ({"optimizer": "lbfgs"}, "use one of adam, adamw"),
        ({"search": 3}, "takes the name of an option"),
        ({"report": "no"}, "use true or false"),
        ({"train.epochs": None}, "give it a value"),
        ({"optimizer": "custom"}, "set optimizer._target_"),
        ({"optimizer": "sgd", "optimizer.alpha": 0.5}, "has no order"),
        ({"model._target_": "own_code.net"}, "add model=custom"),
        (
            {"model": "custom", "model._target_": "own_code.net", "model.activation": "relu"},
            "would be ignored",
        ),
        ({"optimizer": "custom", "optimizer._target_": "own_code.Sign", "optimizer.beta": 1}, "use momentum"),
    ],
)
def test_bad_settings_get_their_remedy(settings, message, own_code):
    with pytest.raises(UserError, match=message):
        build_job_spec(settings)
