"""scikit-learn estimators that use fracbp's engine and search. They write no files, and need no Hydra."""

import warnings
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_X_y, validate_data

from fracbp.config.builder import build_job_spec
from fracbp.config.data import DataSpec
from fracbp.config.defaults import OPTIMIZER
from fracbp.config.job import JobSpec
from fracbp.config.revisions import LATEST_REVISION, REVISION_KEY
from fracbp.config.user_code import restore_import_path
from fracbp.data.adapters import parse_data_settings
from fracbp.data.arrays import create_names, create_table, create_table_spec
from fracbp.data.dataset import Dataset
from fracbp.data.loading import load_dataset
from fracbp.data.tabular.columns import check_input_range, encode_inputs
from fracbp.data.tabular.diagnostics import get_warnings
from fracbp.errors import require
from fracbp.jobs.job import check_job
from fracbp.jobs.recording import build_trial_rows
from fracbp.jobs.runner import run_jobs
from fracbp.prediction import Prediction, predict
from fracbp.torch_runtime import isolate_torch_state

__all__ = ["FracBPClassifier", "FracBPRegressor"]

_PARAMETERS_BY_GROUP = {
    "optimizer": ("alpha", "lr", "weight_decay"),
    "model": ("hidden", "depth", "activation"),
    "train": ("epochs", "batch_size", "patience"),
}
_SETTING_PREFIXES = ("optimizer.", "model.", "train.", "search.")
_COLUMN_KEYS = ("dataset.drop", "dataset.keep", "dataset.categorical")
_ARRAY_CHECKS: dict[str, Any] = {"dtype": (np.float64, np.float32), "ensure_all_finite": "allow-nan"}


class _FracBP(BaseEstimator):
    def __init__(
        self,
        hidden: int | str = "auto",
        *,
        optimizer: str = OPTIMIZER,
        alpha: float | str = "auto",
        lr: float | str = "auto",
        weight_decay: float | str = "auto",
        depth: int | str = "auto",
        activation: str = "auto",
        epochs: int | str = "auto",
        batch_size: int | str = "auto",
        patience: int | str = "auto",
        settings: dict[str, Any] | None = None,
        device: str = "auto",
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.hidden = hidden
        self.optimizer = optimizer
        self.alpha = alpha
        self.lr = lr
        self.weight_decay = weight_decay
        self.depth = depth
        self.activation = activation
        self.epochs = epochs
        self.batch_size = batch_size
        self.patience = patience
        self.settings = settings
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _validate_X_y(self, X: Any, y: Any, **checks: Any) -> tuple[np.ndarray | pd.DataFrame, np.ndarray]:
        """Return `X` as a numeric array, or as a DataFrame if it is one, and `y` as an array."""
        checks |= _ARRAY_CHECKS | {"ensure_min_samples": 3}
        if not isinstance(X, pd.DataFrame):
            return validate_data(self, X, y, **checks)
        validate_data(self, X, y, skip_check_array=True)
        _, y = check_X_y(np.zeros((len(X), 1)), y, estimator=self, **checks)
        return self._create_frame(X), y

    def _get_input_names(self) -> list[str]:
        return list(getattr(self, "feature_names_in_", create_names("x", self.n_features_in_)))

    def _create_frame(self, X: Any) -> pd.DataFrame:
        return pd.DataFrame(X).set_axis(self._get_input_names(), axis=1)

    def _build_job(self, data: DataSpec) -> JobSpec:
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        parameters = {
            f"{group}.{name}": getattr(self, name)
            for group, names in _PARAMETERS_BY_GROUP.items()
            for name in names
        }
        explicit = {
            key: value
            for key, value in parameters.items()
            if not (isinstance(value, str) and value == "auto")
        }
        settings = {key: value for key, value in (self.settings or {}).items() if key not in _COLUMN_KEYS}
        for key in settings:
            require(
                key.startswith(_SETTING_PREFIXES) or key == "dataset.validation",
                f"{key} is not a setting of an estimator: leave it out",
            )
        base = {"dataset": data, "optimizer": self.optimizer, "seed": int(seed), "device": self.device}
        return build_job_spec(base | explicit | settings)

    def _fit(
        self, inputs: np.ndarray | pd.DataFrame, targets: np.ndarray, names: list[str], classes: Any = None
    ) -> Self:
        skeleton = Dataset(np.empty((len(targets), 0)), targets, [], names, classes)
        settings = self.settings or {}
        columns = {key.removeprefix("dataset."): settings[key] for key in _COLUMN_KEYS if key in settings}
        data_settings = parse_data_settings(columns | {"test": 0.0})
        revision = int(settings.get(REVISION_KEY, LATEST_REVISION))
        data = create_table_spec(inputs, skeleton, data_settings, revision, self._get_input_names())
        for note in get_warnings(load_dataset(data)):
            warnings.warn(note, stacklevel=3)
        with isolate_torch_state(), restore_import_path():
            job = self._build_job(data)
            check_job(job)
            [[replicate]], _ = run_jobs([job], show_progress=self.verbose)
        trial, outcome = replicate.trial, replicate.outcome
        require(outcome.model, "training diverged: lower lr, or leave it at auto")
        if outcome.status != "ok":
            warnings.warn(
                "the network is no better than the mean or majority-class baseline",
                ConvergenceWarning,
                stacklevel=3,
            )
        for note in outcome.notes:
            warnings.warn(note, ConvergenceWarning, stacklevel=3)
        self.model_: Any = outcome.model
        self.hidden_ = trial.model.hidden
        self.depth_, self.bins_ = trial.model.depth, trial.model.bins
        self.lr_ = getattr(trial.optimizer, "lr", None)
        self.weight_decay_ = getattr(trial.optimizer, "weight_decay", None)
        self.epochs_ = int(outcome.metrics.get("best_epoch", trial.train.epochs))
        self.trials_ = build_trial_rows([replicate])
        return self

    def _predict(self, X: Any) -> Prediction:
        check_is_fitted(self)
        if self.model_["encoding"]:
            validate_data(self, X, reset=False, skip_check_array=True)
            inputs, checks, _ = encode_inputs(create_table(self._create_frame(X), "X"), self.model_)
        else:
            inputs = validate_data(self, X, reset=False, **_ARRAY_CHECKS)
            checks = check_input_range(self.model_, inputs, range(len(inputs)))
        for check in checks:
            warnings.warn(check, stacklevel=3)
        return predict(self.model_, inputs)


_DOCSTRING = """
    Features are scaled, NaN is imputed, and a DataFrame is encoded like a table file. Each parameter
    is the command-line setting of the same name, and "auto" selects its default.

    Parameters
    ----------
    hidden : The width of each hidden layer. "auto" searches for it, except that hmc takes 50.
    optimizer : "auto" is caputo_adamw with a tuned weight decay. Any command-line optimizer is accepted,
        such as caputo_adam, noncausal, sgd, adam, or the Bayesian evidence or hmc.
    alpha : The fractional order, such as 0.5 or "8/9". It is not a penalty: see weight_decay.
    lr : The learning rate. "auto" is 0.03 under optimizer="auto", and is tuned under any other.
    weight_decay : "auto" is tuned under optimizer="auto", and is the optimizer's default under any other.
    depth : The number of hidden layers. "auto" is 1, or 2 if the default search finds that better.
    activation : sigmoid, tanh or relu.
    epochs, batch_size, patience : The first two depend on the number of rows. A patience above 0 stops early.
    settings : Further settings by their dotted keys, such as `{"search.high": 32}`. It takes those of model,
        optimizer, train and search, and dataset.validation, .drop, .keep and .categorical.
    device : Where to train: auto, cpu, cuda, or one GPU like cuda:1. The fitted model lives on the CPU.
    random_state : Seeds the folds, the initialisation and the batch order.
    verbose : Whether to show a progress bar.

    Attributes
    ----------
    hidden_, depth_, bins_, lr_, weight_decay_, epochs_ : The hyperparameters of the final network.
    trials_ : A dict for each network that was trained, ready for `pandas.DataFrame`.
    model_ : The weights and scaling, as a run's `model.pt` holds them.
"""


class FracBPRegressor(MultiOutputMixin, RegressorMixin, _FracBP):
    __doc__ = "A network for one numeric target or several, which tunes its hyperparameters.\n" + _DOCSTRING

    def fit(self, X: Any, y: Any) -> Self:
        inputs, y = self._validate_X_y(X, y, multi_output=True, y_numeric=True)
        targets = np.asarray(y, np.float64).reshape(len(y), -1)
        self._is_single_target = y.ndim == 1
        return self._fit(inputs, targets, create_names("y", targets.shape[1]))

    def predict(self, X: Any, return_std: bool = False) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Return the predicted targets for the rows of `X`.

        With `return_std`, a Bayesian model also returns the predictive standard deviation, noise included.
        """
        mean, std = self._predict(X)
        shape = mean.shape[:1] if self._is_single_target else mean.shape
        if not return_std:
            return mean.reshape(shape)
        require(std is not None, "return_std needs a Bayesian model: fit with optimizer='evidence' or 'hmc'")
        return mean.reshape(shape), np.reshape(np.asarray(std), shape)


class FracBPClassifier(ClassifierMixin, _FracBP):
    __doc__ = "A network for two classes or more, which tunes its hyperparameters.\n" + _DOCSTRING

    def fit(self, X: Any, y: Any) -> Self:
        inputs, y = self._validate_X_y(X, y)
        check_classification_targets(y)
        classes, indices = np.unique(y, return_inverse=True)
        require(len(classes) > 1, "y has one class only: add rows of another")
        self._fit(inputs, indices, ["y"], classes.tolist())
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the class probabilities for the rows of `X`, with a column for each of `classes_`."""
        return self._predict(X).mean

    def predict(self, X: Any) -> np.ndarray:
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]
