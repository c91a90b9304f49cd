import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from fracbp.estimators import FracBPClassifier, FracBPRegressor

QUICK = {"hidden": 16, "lr": 0.03, "weight_decay": 0.1, "epochs": 20, "device": "cpu", "random_state": 0}
X, y = make_friedman1(200, 5, noise=0.3, random_state=0)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


# No check is exempt. A given width and decay only keep the hundred-odd fits short.
@parametrize_with_checks([FracBPRegressor(**QUICK), FracBPClassifier(**QUICK)])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_the_search_chooses_width_and_decay_and_refits_on_all_rows():
    model = FracBPRegressor(epochs=60, patience=20, random_state=0, device="cpu").fit(X[:150], y[:150])
    assert model.score(X[150:], y[150:]) > 0.8
    *probes, final = [row for row in model.trials_ if row["role"] != "architecture"]
    assert len({row["hidden"] for row in probes}) >= 4 and len({row["weight_decay"] for row in probes}) == 6
    choice = model.hidden_, model.weight_decay_
    assert (final["hidden"], final["weight_decay"], final["fold"]) == (*choice, None)
    chosen = [row for row in probes if (row["hidden"], row["weight_decay"]) == choice]
    assert model.epochs_ == np.median([row["best_epoch"] for row in chosen])
    np.testing.assert_allclose(model.model_["input_mean"], X[:150].mean(0))


@pytest.mark.filterwarnings("ignore:Check", "ignore:Excluded")
def test_estimator_equals_the_command(command, houses):
    frame = houses[["town", "sold", "change", "area", "price"]].assign(
        line=range(80), lift=["yes", None] * 40
    )
    frame.loc[7, "change"] = 4444
    frame.to_csv("houses.csv", index=False)
    settings = "dataset.target=price dataset.test=0 model.hidden=16 train.epochs=20 seed=4 device=cpu"
    assert not command(
        f"fracbp dataset=table dataset.path=houses.csv {settings} report=false hydra.run.dir=run"
    ).error
    inputs = frame.drop(columns="price")
    model = FracBPRegressor(16, epochs=20, random_state=4, device="cpu").fit(inputs, frame.price)
    np.testing.assert_allclose(
        model.predict(inputs), command("fracbp-predict run houses.csv").table().price, 1e-5
    )


def test_data_frames(houses):
    inputs = houses.drop(columns=["grade", "price"]).astype({"town": "category"})
    inputs.loc[3, "area"] = np.nan
    with pytest.warns(UserWarning, match="Excluded: id"):
        model = FracBPClassifier(**QUICK).fit(inputs, houses.grade)
    assert list(model.feature_names_in_) == list(inputs) and list(model.classes_) == ["large", "small"]
    assert model.score(inputs, houses.grade) > 0.85
    with pytest.warns(UserWarning, match="town: 80 rows with a category unseen"):
        np.testing.assert_allclose(model.predict_proba(inputs.assign(town="Nice")).sum(1), 1)
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(inputs.drop(columns="area"))
    with pytest.raises(ValueError, match=r"row 79, column 'area': 'x' is not a number.*dtype category"):
        model.fit(inputs.assign(area=[1.5] * 79 + ["x"]), houses.grade)


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        ("evidence", {"optimizer.restarts": 2}),
        ("hmc", {"optimizer.chains": 2, "optimizer.leapfrog_steps": 20}),
    ],
)
def test_bayesian_error_bars_cover(optimizer, settings):
    model = FracBPRegressor(
        5, optimizer=optimizer, epochs=60, settings=settings, random_state=0, device="cpu"
    )
    mean, std = model.fit(X[:120], y[:120]).predict(X[120:], return_std=True)
    assert mean.shape == std.shape == (80,)
    assert np.mean(np.abs(mean - y[120:]) < 2 * std) > 0.8
    assert std.mean() < 0.7 * y.std()


def test_pipeline_and_grid_search():
    pipeline = make_pipeline(StandardScaler(), FracBPRegressor(**QUICK))
    grid = {"fracbpregressor__hidden": np.array([1, 32]), "fracbpregressor__alpha": ["8/9"]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(
        X, X[:, 0] * X[:, 1] - X[:, 2] * X[:, 3]
    )
    assert search.best_estimator_[-1].hidden_ == 32


def test_random_state():
    first, again, other = (
        FracBPRegressor(**QUICK | {"random_state": s}).fit(X, y).predict(X) for s in (1, 1, 2)
    )
    assert (first == again).all() and (first != other).all()


def test_arrays_are_neither_kept_nor_served_stale():
    inputs, model = X.copy(), FracBPRegressor(**QUICK)
    model.fit(inputs, y)
    inputs[:] = inputs[::-1]
    np.testing.assert_array_equal(
        model.fit(inputs, y).predict(X), clone(model).fit(inputs.copy(), y).predict(X)
    )
    watched = weakref.ref(inputs)
    del inputs
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"optimizer": "lbfgs"}, "optimizer=lbfgs is unknown"),
        ({"hidden": 0}, "hidden=0 is out of range"),
        ({"alpha": 3}, "alpha=3 is out of range"),
        ({"optimizer": "hmc"}, "optimizer.lr is not a setting"),
        ({"settings": {"train.epoch": 3}}, "train.epoch is not a setting"),
        ({"optimizer": "sgd", "lr": 1e30}, "diverged"),
    ],
)
def test_bad_parameters(parameters, message):
    with pytest.raises(ValueError, match=message):
        FracBPRegressor(**QUICK | parameters).fit(X, y)


def test_return_std_needs_a_bayesian_model():
    with pytest.raises(ValueError, match="needs a Bayesian model"):
        FracBPRegressor(**QUICK).fit(X, y).predict(X, return_std=True)


@pytest.mark.lazy_imports
def test_no_files_and_no_hydra(tmp_path):
    script = (
        "import sys; from fracbp.estimators import FracBPRegressor as R\n"
        "R(2, lr=0.1, epochs=2).fit([[n] for n in range(20)], list(range(20)))\n"
        "assert not {'hydra', 'omegaconf', 'tensorboard'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert not list(tmp_path.iterdir())
