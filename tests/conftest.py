import gc
import os
import shutil
import sys
from pathlib import Path

import platformdirs
import pytest
import torch

pytest_plugins = ["tests.fixtures"]

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("FRACBP_TEST_DATA", ROOT.parent / "shared" / "data"))

# Tests that move the user's cache folder would otherwise compile the kernels again.
os.environ.setdefault("FRACBP_CACHE", platformdirs.user_cache_dir("fracbp"))

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_finish():
    """Exempt the imported modules and the collected tests from garbage collection, which they slow down."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("lazy_imports") and sys.version_info < (3, 15):
        pytest.skip("needs Python 3.15")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED.is_dir():
        pytest.skip(f"needs {SHARED}: set FRACBP_TEST_DATA to a folder with MNIST/raw and uci")
    return SHARED


@pytest.fixture(scope="session")
def mnist_root(shared_data, tmp_path_factory):
    """A writable folder that holds MNIST's four archives."""
    root = tmp_path_factory.mktemp("data")
    raw = root / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for archive in (shared_data / "MNIST" / "raw").glob("*.gz"):
        shutil.copyfile(archive, raw / archive.name)
    return root
