"""The requirements of a kernel, and its verification."""

import sysconfig
from concurrent.futures import ThreadPoolExecutor
from time import sleep
from unittest.mock import Mock

import pytest
import torch

from fracbp.kernels.verification import KernelVerifier
from fracbp.torch_runtime import can_build_extensions

CPU = torch.device("cpu")


def test_a_compiler_is_not_enough_without_pythons_header(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert not can_build_extensions()
    (tmp_path / "Python.h").touch()
    assert can_build_extensions()


def test_threads_share_one_check_for_each_key_and_device(caplog):
    verifier, check = KernelVerifier("the kernel"), Mock(side_effect=lambda: sleep(0.02) or True)
    uses = [("a", CPU), ("b", CPU), ("a", torch.device("meta"))] * 4
    with ThreadPoolExecutor(len(uses)) as pool:
        assert all(pool.map(lambda use: verifier.verify(*use, check), uses))
    assert (check.call_count, caplog.messages) == (3, [])


@pytest.mark.parametrize(
    ("result", "cause"),
    [(False, "did not match"), (RuntimeError("at 3:4:\nno ptxas"), "(RuntimeError: no ptxas)")],
)
def test_a_rejection_is_logged_once_in_one_line(result, cause, caplog):
    verifier, check = KernelVerifier("the kernel"), Mock(side_effect=[result])
    assert [verifier.verify("a", CPU, check) for _ in range(2)] == [False, False]
    [line] = "\n".join(caplog.messages).splitlines()
    assert cause in line


def test_running_out_of_memory_is_not_cached():
    verifier, check = KernelVerifier("the kernel"), Mock(side_effect=[torch.OutOfMemoryError(), True])
    with pytest.raises(torch.OutOfMemoryError):
        verifier.verify("a", CPU, check)
    assert verifier.verify("a", CPU, check)


def test_the_oldest_result_is_evicted():
    verifier, check = KernelVerifier("the kernel", capacity=2), Mock(return_value=True)
    for key in "abcbca":
        verifier.verify(key, CPU, check)
    assert check.call_count == 4
