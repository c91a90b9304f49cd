"""Two real processes on gloo, over loopback, against one process that sees the whole batch."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.optim.factories import FACTORIES
from tests.optim.helpers import assert_identical
from tests.optim.rank import STEPS, create_model, train_model


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.optim.rank"]
    processes = [
        subprocess.Popen([*command, rank, directory], env=env, cwd=Path(__file__).parents[2]) for rank in "01"
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(directory / f"{rank}.pt", weights_only=True) for rank in "01"]


# One test, so that parallel test workers do not each start the processes.
def test_two_ranks_match_a_single_process(ranks):
    for name, factory in FACTORIES.items():
        model = create_model()
        expected = train_model(model, factory(model.parameters()), STEPS)
        for results in ranks:
            actual = {
                (strategy, name): results[strategy, name] for strategy in ("ddp", "fsdp2", "tensor parallel")
            }
            torch.testing.assert_close(actual, dict.fromkeys(actual, expected), rtol=0, atol=1e-10)
            assert_identical(results["fsdp2 resumed", name], results["fsdp2", name])
