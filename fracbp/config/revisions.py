"""The revisions of the training protocol, and the jobs whose results each one changed.

A directory keeps the `train.revision` that it began with, so its seeds never mix protocols. Code whose
results change in a release checks the revision, and adds a row to `PROTOCOL_CHANGES`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

FIRST_REVISION = 2  # of the records of formats 1 and 2, which store none
LATEST_REVISION = 4
REVISION_KEY = "train.revision"
DATA_AS_GIVEN = 3  # since this revision: random items, unscaled targets, text labels, no batch of one

TUNED_TWIN = 4  # since this revision, every contender has a `twin`, whose learning rate is tuned


class ProtocolChange(NamedTuple):
    revision: int
    description: str
    applies_to: Callable[[Mapping[str, Any]], bool]  # takes settings under dotted keys; any key may be absent


# A change that alters `dataset.digest` or another stored setting wherever it applies needs no row.
PROTOCOL_CHANGES: list[ProtocolChange] = [
    ProtocolChange(
        3,
        "the window of train.averaging does not depend on train.patience",
        lambda settings: bool(settings.get("train.averaging")),
    ),
    ProtocolChange(
        3,
        "tuning also tries the default lr of a torch.optim class",
        # Stored settings do not distinguish a class from a rule. The next row covers rules in any case.
        lambda settings: "optimizer._target_" in settings and settings.get("optimizer.lr") == "auto",
    ),
    ProtocolChange(
        3,
        "user code trains as in a plain PyTorch loop",
        lambda settings: "optimizer._target_" in settings or "model._target_" in settings,
    ),
    ProtocolChange(
        TUNED_TWIN,
        "every contender has a step-size-matched control (twin), whose learning rate is tuned",
        lambda settings: bool(settings.get("twin")),
    ),
    ProtocolChange(
        4,
        "the tuner treats a classifier's negligible validation errors as ties",
        # Stored settings do not say whether a user's data have classes.
        lambda settings: (
            settings.get("optimizer.lr") == "auto"
            and settings.get("model.name") != "task"
            and settings.get("dataset.name") not in ("boston", "surface")
        ),
    ),
]


def get_effective_revision(settings: Mapping[str, Any], revision: int | None = None) -> int:
    """Return the earliest revision that trains `settings` as `revision` does (default: their own)."""
    revision = revision or settings.get(REVISION_KEY, FIRST_REVISION)
    applied = (
        change.revision
        for change in PROTOCOL_CHANGES
        if change.revision <= revision and change.applies_to(settings)
    )
    return max(applied, default=FIRST_REVISION)


def have_common_revision(jobs: Iterable[Mapping[str, Any]]) -> bool:
    """Return whether one revision would have trained every job's settings as its own revision did."""
    candidates = set(range(FIRST_REVISION, LATEST_REVISION + 1))
    for settings in jobs:
        effective = get_effective_revision(settings)
        candidates = {each for each in candidates if get_effective_revision(settings, each) == effective}
    return bool(candidates)
