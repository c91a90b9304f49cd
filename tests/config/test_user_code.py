import json
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from functools import partial

import cloudpickle
import numpy as np
import pytest
import torch

from fracbp.caching import clear_call_caches
from fracbp.config.user_code import UserCode
from fracbp.errors import UserCodeError, UserError, attribute_to_user_code, get_user_traceback

HELPERS = "def halve(x):\n    return x / 2\n\ndef late():\n    return 21\n"
SOURCE = """
import functools
from dataclasses import dataclass
import helpers_of_mine

SCALE = 3
WIDTHS = [32, 64]
UNUSED = 11

def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments) + 12
    return wrapper

@functools.cache
def cached(x, shift=13):
    from helpers_of_mine import late
    return cached(x - 1) if x else shift + late()

def maker(offset):
    return lambda x: x + offset

shifted = maker(14)

class Helper:
    LIMIT = 15
    @staticmethod
    def clip(x):
        return min(x, Helper.LIMIT)

class Base:
    @property
    def floor(self):
        return 16

@dataclass(frozen=True)
class Rule(Base):
    rate: float = 0.5
    kind: str = "a"

    @logged
    def update(self, x):
        if self.kind in {"a", "bb", "ccc", "dddd"}:
            return [Helper.clip(w) * SCALE for w in WIDTHS][0] + cached(1) + shifted(x)
        return helpers_of_mine.halve(x)
"""


@pytest.fixture
def write_modules(tmp_path, monkeypatch):
    """Writes a module into the working directory, as a new process would find it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for name in ("mine", "helpers_of_mine"):
            sys.modules.pop(name, None)

    def write_modules(source=SOURCE, helpers=HELPERS):
        (tmp_path / "mine.py").write_text(source)
        (tmp_path / "helpers_of_mine.py").write_text(helpers)
        unload_modules()

    yield write_modules
    unload_modules()


def define_with_exec(source, name):
    namespace = {}
    exec(source, namespace)
    return namespace[name]


@pytest.mark.parametrize(
    "text", ["SCALE = 3", "64", "+ 12", "=13", "(14", "= 15", "return 16", "0.5", "/ 2", "return 21"]
)
def test_an_edit_of_anything_that_the_code_uses_changes_the_digest(write_modules, text):
    write_modules()
    before = UserCode.from_name("mine.Rule")
    write_modules(SOURCE.replace(text, text + "1"), HELPERS.replace(text, text + "1"))
    assert UserCode.from_name("mine.Rule").digest != before.digest


def test_comments_unused_names_and_running_leave_the_digest(write_modules):
    write_modules()
    before = UserCode.from_name("mine.Rule")
    before().update(1)
    clear_call_caches()
    assert UserCode.from_name("mine.Rule") == before
    write_modules("# a comment\n\n" + SOURCE.replace("UNUSED = 11", "UNUSED = 0"))
    assert UserCode.from_name("mine.Rule").digest == before.digest


OPTIMIZERS = """
import torch
class Plain(torch.optim.SGD):
    pass
class Own(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        return 1
class Child(Own):
    pass
"""


@pytest.mark.parametrize("name", ["Plain", "Own", "Child"])
def test_an_optimizer_without_a_file_keeps_its_digest_once_torch_has_patched_it(name):
    optimizer = define_with_exec(OPTIMIZERS, name)
    before = UserCode.from_object(optimizer)
    before([torch.zeros(1, requires_grad=True)], lr=0.1)
    clear_call_caches()
    assert (
        UserCode.from_object(optimizer).digest
        == before.digest
        == UserCode.from_object(define_with_exec(OPTIMIZERS, name)).digest
    )
    assert cloudpickle.loads(cloudpickle.dumps(before)) == before
    edited = UserCode.from_object(define_with_exec(OPTIMIZERS.replace("return 1", "return 2"), name))
    assert (edited.digest == before.digest) == (name == "Plain")


def test_pickled_code_loads_in_another_process_which_detects_an_edit(write_modules, tmp_path):
    write_modules()
    from_file = UserCode.from_name("mine.Rule", {"rate": 0.25})
    in_notebook = UserCode.from_object(define_with_exec(SOURCE.replace("@functools.cache", ""), "Rule")(0.25))
    program = (
        "import pickle, sys; from fracbp.config.user_code import UserCode\n"
        "for code in pickle.load(sys.stdin.buffer): "
        "print(UserCode.from_object(code.obj).digest, code().update(1))"
    )

    def run_in_subprocess(codes, hash_seed):
        return subprocess.run(
            [sys.executable, "-B", "-c", program],
            input=cloudpickle.dumps(codes),
            capture_output=True,
            cwd=tmp_path.parent,
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
        )

    for hash_seed in "12":
        node = run_in_subprocess([from_file, in_notebook], hash_seed)
        assert node.stdout.decode().split() == [from_file.digest, "106", in_notebook.digest, "106"], (
            node.stderr
        )
    (tmp_path / "helpers_of_mine.py").write_text(HELPERS.replace("/ 2", "/ 3"))
    assert b"mine.Rule has changed since" in run_in_subprocess([from_file], "1").stderr


@dataclass(frozen=True)
class Pair:
    first: object = None
    second: object = None


def test_options_are_sorted_hashable_and_come_back_as_they_were_given():
    given = partial(Pair, second={"widths": [1, np.int64(2)]}, first=[torch.nn.ReLU, Pair(0.5)])
    code = UserCode.from_object(given)
    assert [name for name, _ in code.options] == ["first", "second"]
    assert code() == Pair((torch.nn.ReLU, Pair(0.5)), {"widths": (1, 2)})
    assert len({code, UserCode.from_object(code()), pickle.loads(pickle.dumps(code))}) == 1
    assert code != code.replace_options(first=[torch.nn.ReLU, Pair(0.6)])
    assert UserCode.from_object(Pair(1)).replace_options(second=2).obj == Pair(1, 2)
    assert "0x" not in repr(code)
    assert json.loads(json.dumps(code.get_settings()))["second"] == {"widths": [1, 2]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: UserCode.from_name("Rule"), "not a dotted name"),
        (lambda: UserCode.from_name("absent.Rule"), "put absent.py in"),
        (lambda: UserCode.from_name("mine.Ruler"), "mine.py defines no Ruler"),
        (lambda: UserCode.from_name("mine.SCALE"), "type int cannot be recorded"),
        (
            lambda: UserCode.from_name("mine.Rule", {"rat": 1}),
            "rat is not a setting of mine.Rule: use rate, kind",
        ),
        (lambda: UserCode.from_object(partial(Pair, 1)), "as a keyword argument"),
        (lambda: UserCode.from_object(Pair(torch.zeros(1))), "first of .* is of type Tensor"),
        (lambda: UserCode.from_object(torch.nn.ReLU()), "type ReLU cannot be recorded"),
    ],
)
def test_bad_code_gets_one_line(write_modules, make, message):
    write_modules()
    with pytest.raises(UserError, match=message) as caught:
        make()
    assert "\n" not in str(caught.value) and not get_user_traceback(caught.value)


def test_a_failing_import_is_blamed_on_the_users_line(write_modules):
    write_modules("import math\nimport absent_library\n")
    with pytest.raises(
        UserCodeError, match=r"importing mine raised ModuleNotFoundError.*absent_library"
    ) as caught:
        UserCode.from_name("mine.Rule")
    assert get_user_traceback(caught.value).count("File ") == 1
    assert 'mine.py", line 2' in get_user_traceback(caught.value)


def test_the_traceback_shows_the_users_frames_alone_and_survives_pickling(write_modules):
    write_modules("import torch\n\ndef model():\n    return torch.nn.Linear(2, 2)(torch.zeros(3))\n")
    with (
        pytest.raises(UserCodeError, match="the model raised RuntimeError") as caught,
        attribute_to_user_code("the model"),
    ):
        UserCode.from_name("mine.model")()
    assert isinstance(caught.value.__cause__, RuntimeError)
    shown = get_user_traceback(pickle.loads(pickle.dumps(caught.value)))
    assert 'mine.py", line 4, in model' in shown
    assert not any(
        file in shown for file in ("linear.py", "contextlib.py", "errors.py", "config/user_code.py")
    )


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), MemoryError(), UserError("ours")])
def test_lack_of_memory_and_our_own_errors_are_not_blamed_on_the_user(error):
    with pytest.raises(type(error)) as caught, attribute_to_user_code("the model"):
        raise error
    assert caught.value is error
