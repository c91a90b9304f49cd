"""The digest of user code: what changes it, what does not, and its frozen values."""

import importlib
import linecache
import sys
import threading
from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from torch import nn

from fracbp.caching import clear_call_caches
from fracbp.config.fingerprint import compute_fingerprint
from fracbp.config.user_code import UserCode
from fracbp.rules import Adam, Rule

SOURCE = '''
import enum
import functools
import math
from abc import ABC
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from pathlib import Path
from random import gauss
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import normal
from torch import Tensor, nn

from fracbp.rules import Adam, Rule, State, tunable

WEIGHTS = Path(__file__).parent / "weights.pt"
ROOT = Path(__file__).parent
LAYERS = nn.Sequential(OrderedDict(dropout=nn.Dropout(0.25), norm=nn.LayerNorm(3)))
TABLE = torch.arange(6.0).view(2, 3), np.arange(4), deque([1], 3), {"b", "a"}
first, second = (lambda x: x + 1), (lambda x: lambda y: x * y)


class Mode(enum.IntEnum):
    FAST = 1

    def double(self):
        return 2 * self


class Pair(NamedTuple):
    left: int = 7


@dataclass(slots=True)
class Config(ABC):
    widths: list = field(default_factory=list)


CONFIG, PAIR, MODE, INNER = Config([8]), Pair(), Mode.FAST, Adam()


@dataclass(frozen=True)
class Mine(Rule):
    """A docstring."""

    scale: float = tunable(0.5, 0.1, 0.9)

    def update(self, gradient: Tensor, weights, state: State, step):
        """Another docstring."""
        direction, state = INNER.update(gradient, weights, state, step)  # a comment
        return direction * self.scale * math.sqrt(2), state


class Model(nn.Module):
    activation = staticmethod(F.relu)

    def __init__(self, shape, outputs, hidden=4, *, bias=True):
        super().__init__()
        self.name = f"{hidden:>{outputs}}{shape!r}", WEIGHTS, ROOT, LAYERS, TABLE, CONFIG, PAIR, MODE

    @functools.cached_property
    def noise(self):
        return gauss(0, 1) + normal()

    @torch.no_grad()
    def forward(self, x):
        import torch.linalg

        def scale(values: Tensor, factor=3) -> Tensor:
            return [value * factor for value in values if value not in {1, 2}]

        match x:
            case [head, *_] | {"key": head}:
                return first(head), second(None)
        try:
            return scale(x[:, :2], **{"factor": -1})
        except (KeyError, IndexError):
            pass
'''


def get_digest(definition):
    return compute_fingerprint(definition).source


@pytest.fixture
def import_source(tmp_path_factory, monkeypatch):
    """Imports source text from a new directory each time."""

    def import_source(source):
        directory = tmp_path_factory.mktemp("code")
        (directory / "fingerprinted.py").write_text(source)
        monkeypatch.syspath_prepend(directory)
        monkeypatch.delitem(sys.modules, "fingerprinted", raising=False)
        return importlib.import_module("fingerprinted")

    yield import_source
    sys.modules.pop("fingerprinted", None)


def test_digests_are_frozen_across_python_versions_and_releases(import_source):
    module = import_source(SOURCE)
    assert [get_digest(module.Mine), get_digest(module.Model)] == [
        "sha256-c6cdb9914dc627ec",
        "sha256-665cd56e7649933e",
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("docstring", "text"),
        ("# a comment", "\n\n"),
        ("gradient: Tensor", "gradient"),
        ("values: Tensor, factor=3) -> Tensor", "values, factor=3)"),
        ("scale(x[:, :2],", "scale(\n(x[:, :2]),\n"),
    ],
)
def test_docstrings_comments_annotations_layout_and_location_do_not_count(import_source, old, new):
    before, after = import_source(SOURCE), import_source(SOURCE.replace(old, new))
    assert (get_digest(before.Mine), get_digest(before.Model)) == (
        get_digest(after.Mine),
        get_digest(after.Model),
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (":2]", ":3]"),
        ("x + 1", "x + 2"),
        ("x * y", "x / y"),
        ("0.25", "0.3"),
        ("F.relu", "F.gelu"),
        ("FAST = 1", "FAST = 2"),
        ("int = 7", "int = 6"),
        ("[8]", "[9]"),
        ("hidden=4", "hidden=5"),
        ("bias=True", "bias=False"),
        ("factor=3", "factor=4"),
        ("weights.pt", "other.pt"),
        ("[1], 3", "[1], 4"),
    ],
)
def test_an_edit_changes_the_digest(import_source, old, new):
    assert get_digest(import_source(SOURCE).Model) != get_digest(
        import_source(SOURCE.replace(old, new)).Model
    )


def test_a_file_edited_after_import_does_not_lend_its_source(import_source):
    edited_source = SOURCE.replace(":2]", ":300]")
    edited_digest = get_digest(import_source(edited_source).Model)
    module = import_source(SOURCE)
    original_digest = get_digest(module.Model)
    (module.ROOT / "fingerprinted.py").write_text("# shifts every line\n" + SOURCE)
    assert get_digest(module.Model) == original_digest
    (module.ROOT / "fingerprinted.py").write_text(edited_source)
    assert get_digest(module.Model) != edited_digest


def test_a_notebook_cell_has_the_digest_of_the_same_code_in_a_file(import_source, monkeypatch):
    statements = ["import math\n", "\ndef root(x):\n    return math.sqrt(x)\n"]
    cell, namespace = "".join(statements), {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, "cell-1", (len(cell), None, cell.splitlines(True), "cell-1"))
    for statement in statements:  # as IPython compiles them
        exec(compile(statement, "cell-1", "exec"), namespace)
    assert get_digest(namespace["root"]) == get_digest(import_source(cell).root)


def test_bytecode_without_source_covers_slices():
    digests = [get_digest(eval(f"lambda x: x[:, :{stop}]", {})) for stop in (1, 1, 3)]
    assert digests[0] == digests[1] != digests[2]


def create_large_tensor(last_value):
    return torch.cat([torch.zeros(300_000), torch.tensor([last_value])])


def create_layer(value):
    layer = nn.Linear(2, 2)
    nn.init.constant_(layer.weight, value), nn.init.zeros_(layer.bias)
    layer.register_forward_hook(print)
    layer.lock = threading.Lock()
    return layer


@pytest.mark.parametrize(
    "create_value",
    [
        create_large_tensor,
        create_layer,
        lambda value: create_large_tensor(value).numpy(),
        lambda value: create_large_tensor(value).bfloat16(),
        lambda value: create_large_tensor(value).to_sparse(),
        lambda value: torch.tensor(value).expand(10**6, 10**6),
        lambda value: nn.Dropout(value),
        lambda value: create_layer(value).forward,
        lambda value: torch.tensor(value).mul,
        lambda value: torch.distributions.Normal(0.0, value),
        lambda value: np.random.default_rng(int(10 * value)),
        lambda value: np.array([value, "text"], dtype=object),
        lambda value: pd.DataFrame({"x": [value], "y": ["text"]}),
        lambda value: StandardScaler().fit([[0.0], [value]]),
        lambda value: OrderedDict(x=SimpleNamespace(y=slice(value))),
    ],
)
def test_captured_objects_count_by_their_contents(create_value):
    def capture(value):
        return get_digest(lambda: value)

    assert capture(create_value(0.25)) == capture(create_value(0.25)) != capture(create_value(0.5))


def test_a_digest_is_stable_during_a_call_and_no_longer():
    history = []

    def record():
        history.append(1)

    before = UserCode.from_object(record)
    record()
    assert UserCode.from_object(record) == before
    clear_call_caches()
    assert UserCode.from_object(record) != before


def test_moving_the_classes_of_fracbp_changes_no_digest(monkeypatch):
    inner = Adam()

    @dataclass(frozen=True)
    class Wrapper(Rule):
        def update(self, *arguments):
            return inner.update(*arguments)

    before = get_digest(Wrapper), get_digest(Adam), UserCode.from_object(inner).target
    for kind in (Rule, Adam):
        monkeypatch.setattr(kind, "__module__", "fracbp.moved")
    assert (get_digest(Wrapper), get_digest(Adam), UserCode.from_object(inner).target) == before
