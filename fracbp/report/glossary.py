"""Defines fracbp's own terms and its settings, for the report and the terminal alike."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from fracbp.config.optimizer import is_auto
from fracbp.search.tuner import INSTABILITY_RATIO, MAX_NEIGHBOUR_LR_RATIO, MIN_STABLE_LR_RATIO

# By the pattern that finds the term. A definition may use only the terms that follow it.
_DEFINITIONS = {
    r"\bverdicts?\b(?! needs)": (
        "A verdict is “equivalent” if the CI lies within ± the margin, otherwise “better” or “worse” if it "
        "excludes 0, and otherwise “undecided”. Equivalence also needs an undertrained baseline to lose."
    ),
    r"\bmargins\b": "A difference in margins is the difference divided by its task’s margin.",
    r"\bmargin\b": "The margin is the largest difference in the metric that does not matter.",
    r"\bcontenders?\b": "A contender is an optimizer under test.",
    r"\bstep-size-matched control\b": (
        "A step-size-matched control is a standard optimizer whose schedule replays the tested optimizer’s "
        "step norms, so that only their update directions differ."
    ),
    r"\b(collapsed|underfit)\b": (
        "A training run has diverged if its loss is not finite, collapsed if its loss stalled near the "
        "initial level or rose again, and underfit if it was too short or too slow to learn anything."
    ),
    r"\bstable\b": (
        f"A candidate is stable if a learning rate at least {MIN_STABLE_LR_RATIO:g} times higher was tried, "
        f"and the nearest ones within a factor of {MAX_NEIGHBOUR_LR_RATIO:g} scored at most "
        f"{INSTABILITY_RATIO:g} times worse."
    ),
    r"\bcandidates?\b": "A candidate is a configuration of hyperparameters that the tuner tries.",
    r"\bpooled width\b": (
        "The pooled width is the smallest one that is close to the best on the seeds’ mean validation curve."
    ),
    r"\bsmoothed\b": "A smoothed score is the validation score, smoothed across widths to reduce noise.",
    r"\bpaired standard error\b": (
        "The paired standard error is that of a width’s difference from the best one, over the folds."
    ),
    r"\bsteps to converge\b": "The steps to converge are those to 99% of the decrease in training loss.",
    r"\b(with \d+|without) bins\b": (
        "Bins are extra inputs: a piecewise-linear encoding of each numeric feature between its quantiles."
    ),
    r"\b(log|its) evidence\b": "The evidence is the marginal likelihood of the training targets.",
}

# The stored names of a final network's metrics that belong to no split.
_DIAGNOSTIC_LABELS = {
    "best_fit_log_likelihood": "log likelihood at the posterior mode",
    "log_occam_factor": "log Occam factor (complexity penalty)",
    "effective_parameters": "effective number of parameters",
    "weights": "number of parameters",
    "noise": "estimated noise standard deviation",
    "acceptance": "acceptance rate",
    "divergences": "divergent trajectories",
    "step_size": "leapfrog step size multiplier",
    "degrees_of_freedom": "degrees of freedom of Student’s t noise",
    "r_hat": "highest R-hat",
    "median_r_hat": "median R-hat",
    "effective_samples": "lowest effective sample size",
    "median_effective_samples": "median effective sample size",
}

# By key, or by `key=value`. Settings whose names are standard, like `train.epochs`, have no entry.
_SETTING_DESCRIPTIONS = {
    "dataset.test": "the test set’s fraction",
    "dataset.validation": "the validation set’s fraction in each fold",
    "dataset.drop": "excluded features",
    "dataset.keep": "columns kept although they look like an index",
    "dataset.task": "regression or classification; auto decides by the target",
    "dataset.missing": "the strings that mark a missing value",
    "dataset.group": "the column whose groups are never split",
    "dataset.time": "the column that orders a chronological split",
    "dataset.preparation": "the version of the preprocessing",
    "dataset.digest": "a hash of the data",
    "model.hidden": "the width",
    "model.depth": "hidden layers, or a ResNet’s blocks per stage",
    "model.bins": "quantile bins that encode each numeric feature",
    "optimizer.lr": "the peak learning rate",
    "optimizer.name=evidence": "Bayesian training by the Laplace approximation",
    "optimizer.name=hmc": "Bayesian training by Hamiltonian Monte Carlo",
    "optimizer.rule": "the base optimizer",
    "optimizer.alpha": "the order α of the Caputo fractional derivative",
    "optimizer.final_alpha": "α at the last step",
    "optimizer.direction": "whether the derivative integrates from below, from above or both (noncausal)",
    "optimizer.blend": "the weighting of a non-causal derivative’s two sides",
    "optimizer.blend=unit_gain": "a non-causal derivative’s two sides are weighted to equal SGD at α = 1",
    "optimizer.terminal": "where the derivative’s integral starts",
    "optimizer.eps": "added to the distance from the terminal",
    "optimizer.lag": "the delay in steps of terminal=previous",
    "optimizer.order": "the order of the Grünwald–Letnikov difference",
    "optimizer.memory": "the number of past gradients in that difference",
    "optimizer.relevance": "automatic relevance determination",
    "optimizer.restarts": "the size of the ensemble",
    "optimizer.committee": "how the ensemble’s members are weighted",
    "optimizer.committee=precision": "the ensemble’s members are weighted by inverse predictive variance",
    "optimizer.noise": "the noise distribution",
    "optimizer.persistence": "the momentum retained between trajectories",
    "train.loss=auto": "cross-entropy for classification, and squared loss for regression",
    "train.warmup": "the linear warm-up, in steps or as a fraction of them",
    "train.schedule": "the learning rate schedule",
    "train.patience": "for early stopping, in epochs; 0 is off",
    "train.averaging": "the span of a moving average of the weights, as a fraction of the steps; 0 is off",
    "train.precision": "of matrix products, as in torch",
    "train.adjust_batch_size": "whether to avoid a last batch of one sample",
    "train.crop": "the padding of random crops, in pixels",
    "train.flip": "random horizontal flips",
    "train.revision": "the version of the training protocol",
    "search.name": "the width search",
    "search.name=trisection": "the width search is a ternary search",
    "search.rule": "the variant of the ternary search",
    "search.rule=bracket": "the ternary search narrows the range around the best width so far",
    "search.low": "the minimum width",
    "search.high": "the maximum width",
    "search.bounds": "the default initial range of widths",
    "search.bounds=rules": "published heuristics give the default initial range of widths",
    "search.bounds=wide": "the default initial range of widths is 32 to 128",
    "search.max_hidden": "the limit of an automatic range of widths",
    "search.default_hidden": "the width if none is searched or given",
    "search.resolution": "the relative size of the remaining range at which the search stops",
    "search.tolerance": "a smaller width wins within this many standard errors of the best",
    "search.widen_low": "extends the last range downwards, in the published ternary search",
    "search.widen_high": "extends it upwards",
    "search.architecture": "what else cross-validation may choose",
    "search.repeats": "validation folds",
    "search.budget": "hyperparameter configurations per method and seed",
    "search.tuner": "the hyperparameter search algorithm",
    "search.tuner=coordinate": "hyperparameters are tuned by coordinate search",
    "search.step_fraction": "the target cost of tuning, as a fraction of full runs; short jobs exceed it",
    "search.rate_step": "the ratio between the learning rates of the initial grid",
    "search.rate_margin": "the relative improvement that extends that grid",
}
_USER_CODE_DESCRIPTIONS = {
    "_target_": "the function or class that creates it",
    "_digest_": "a hash of its code",
}


def define_terms(text: str, known: Collection[str] = ()) -> list[str]:
    """Return the definitions of the terms in `text`, except for the `known` definitions."""
    definitions = []
    for pattern, definition in _DEFINITIONS.items():
        if definition not in known and re.search(pattern, text, re.IGNORECASE):
            definitions.append(definition)
            text += f" {definition}"
    return definitions


def get_diagnostic_label(key: str) -> str:
    """Return the display name of a metric like `r_hat`, or of a target's `noise/NAME`."""
    name, _, target = key.partition("/")
    return _DIAGNOSTIC_LABELS.get(name, name.replace("_", " ")) + f" of {target}" * bool(target)


def describe_setting(key: str, settings: Mapping[str, Any]) -> str:
    """Return the meaning of `key` in a run's `settings`, or "" if it has no description."""
    (group, _, name), value = key.partition("."), settings[key]
    if f"{group}._target_" in settings and key not in ("optimizer.lr", "model.hidden"):  # the user's names
        description = _USER_CODE_DESCRIPTIONS.get(name, "")
    else:
        description = _SETTING_DESCRIPTIONS.get(f"{key}={value}") or _SETTING_DESCRIPTIONS.get(key, "")
    if group == "optimizer" and name != "noise" and is_auto(value):
        return ", ".join(filter(None, [description, "tuned" if value == "auto" else "tuned in this range"]))
    return description
