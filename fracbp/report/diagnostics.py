"""Warnings and advice about final networks. They are only shown: no status or choice depends on them."""

from collections.abc import Iterable

from fracbp.report.formatting import format_count, format_number
from fracbp.report.records import Run

MIN_TEST_R2 = -0.5  # a mean baseline scores about 0, and rarely this low on a small test set


def describe_poor_test_scores(runs: Iterable[Run]) -> str:
    """Return a sentence about the networks that fit their training set but not their test set, or ""."""
    seeds = [seed for run in runs if not run.is_task for seed in run.seeds.values()]
    poor = [seed for seed in seeds if seed.status == "ok" and seed.metrics.get("test_r2", 0) < MIN_TEST_R2]
    if not poor:
        return ""
    worst = min(poor, key=lambda seed: seed.metrics["test_r2"])
    test, train = (format_number(worst.metrics[f"{split}_r2"], ".3f") for split in ("test", "train"))
    subject = f"{len(poor)} of {format_count(len(seeds), 'final network')}"
    return (
        f"{subject} {'is' if len(poor) == 1 else 'are'} far worse than the mean baseline on the test set: "
        f"test R² {'down to ' * (len(poor) > 1)}{test}, with a training R² of {train}. Look for overfitting, "
        "and for test samples outside the range of the training set."
    )


def suggest_remedy(run: Run) -> str:
    """Return advice for the failed final networks of `run`."""
    lr = run.settings.get("optimizer.lr")
    check = "check the task's loss and data" if run.is_task else "check the data"
    if {seed.status for seed in run.seeds.values()} - {"ok"} == {"underfit"}:
        if isinstance(lr, int | float):
            return f"raise train.epochs or optimizer.lr={lr:g}, or use optimizer.lr=auto"
        return f"raise train.epochs, or {check}"
    if lr is None:
        return check
    if lr == "auto":
        return f"{check}, or raise search.budget or train.epochs"
    return f"try a lower learning rate than optimizer.lr={lr:g}, or optimizer.lr=auto"
