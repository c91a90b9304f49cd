import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fracbp.kernels.cpu import cache, host

SOURCE = "def entry(out, x):\n    out[0] = 3 * x\n"


@pytest.fixture
def count_compilations(tmp_path, monkeypatch, caplog):
    """Return a function that loads and checks a kernel, and returns its compilation count."""
    monkeypatch.setenv("FRACBP_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_loaded", {})

    def load():
        cache._loaded.clear()  # as in a new process
        (function,) = cache.load_functions("a test", cache.Source(SOURCE, "Ff"))
        out = (ctypes.c_float * 1)()
        function.call(out, 2.0)
        assert out[0] == 6
        return caplog.text.count("Compiling a test")

    return load


def test_concurrent_loads_return_the_same_function(count_compilations):
    """A second copy could be freed while a kernel held its address."""
    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(cache.load_functions, "a test", cache.Source(SOURCE, "Ff")) for _ in range(4)]
    assert len({load.result()[0].address for load in loads}) == 1
    assert count_compilations() == 1


def test_code_is_compiled_once(count_compilations):
    assert [count_compilations(), count_compilations()] == [1, 1]


@pytest.mark.parametrize("corrupt", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"?"])
def test_corrupt_entry_is_recompiled(count_compilations, corrupt):
    count_compilations()
    (entry,) = cache.get_cache_directory().iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert [count_compilations(), count_compilations()] == [2, 2]


def test_another_processor_or_another_source_has_its_own_entry(count_compilations, monkeypatch):
    count_compilations()
    monkeypatch.setattr(host, "FEATURES", host.FEATURES + ",")
    assert count_compilations() == 2
    monkeypatch.setattr(cache, "_hash_package_source", lambda: "edited")
    assert count_compilations() == 3
    assert len(list(cache.get_cache_directory().iterdir())) == 3


def test_unwritable_cache_recompiles_and_warns(count_compilations, tmp_path, caplog):
    (tmp_path / "kernels").write_text("a file is in the way")
    assert [count_compilations(), count_compilations()] == [1, 2]
    assert "FRACBP_CACHE" in caplog.text


def test_code_that_would_call_into_python_is_refused():
    with pytest.raises(RuntimeError, match="neither raise"):
        cache.load_functions(
            "a test", cache.Source("def entry(n):\n    if n:\n        raise ValueError\n", "n")
        )


def test_jobs_share_a_cache_and_load_from_it_without_numba(tmp_path):
    script = f"""
import ctypes, sys
from fracbp.kernels.cpu.cache import Source, load_functions
(function,) = load_functions("a test", Source({SOURCE!r}, "Ff"))
out = (ctypes.c_float * 1)()
function.call(out, 2.0)
print(out[0], "numba" in sys.modules)
"""

    def start_job():
        environment = os.environ | {"FRACBP_CACHE": str(tmp_path)}
        return subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE)

    assert all(job.communicate()[0].startswith(b"6.0") for job in [start_job() for _ in range(3)])
    assert start_job().communicate()[0].split() == [b"6.0", b"False"]
    assert len(list((tmp_path / "kernels").iterdir())) == 1
