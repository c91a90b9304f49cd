import numpy as np
import pytest
import torch

from fracbp.kernels import updaters
from tests.optim.factories import FACTORIES, PRESETS

BACKENDS = ["cpu", "compiled", "kernels", "cuda-without-triton"]
# The compilers and Triton's interpreter are slow, so most tests run only these optimizers on them. Together
# they cover every feature. A test that uses `every_factory` runs all optimizers.
COMPILED_NAMES = ["sgd", "adam-previous", "histories"]


def pytest_generate_tests(metafunc):
    fixture_names = metafunc.fixturenames
    if "factory" in fixture_names and "backend" in fixture_names:
        cases = [(name, "cpu") for name in FACTORIES]
        cases += [(name, backend) for backend in BACKENDS[1:] for name in COMPILED_NAMES]
        marked_cases = [pytest.param(*case, marks=_get_marks(case[1])) for case in cases]
        metafunc.parametrize(("factory", "backend"), marked_cases, indirect=True)
    elif "factory" in fixture_names:
        metafunc.parametrize("factory", FACTORIES, indirect=True)
    elif "backend" in fixture_names:
        marked_cases = [pytest.param(backend, marks=_get_marks(backend)) for backend in BACKENDS]
        metafunc.parametrize("backend", marked_cases, indirect=True)


def _get_marks(backend):
    return [pytest.mark.gpu] if backend.startswith("cuda") else []


@pytest.fixture
def factory(request):
    """Each optimizer factory in turn. `factory.create_oracle` creates its oracle."""
    return FACTORIES[request.param]


@pytest.fixture(params=FACTORIES)
def every_factory(request):
    return FACTORIES[request.param]


@pytest.fixture(params=PRESETS)
def preset(request):
    return PRESETS[request.param]


@pytest.fixture
def checked_kernel_device(monkeypatch):
    """A device on which the Triton kernels run: a GPU, or else the CPU under Triton's interpreter."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        assert updaters.supports_triton(torch.device("cuda", 0))
    else:
        monkeypatch.setattr(updaters, "supports_triton", lambda device: True)
    with np.errstate(all="ignore"):  # the interpreter's log2(0)
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def kernel_device(checked_kernel_device, monkeypatch):
    """The same device, without the verification at first use, which would hide a wrong kernel."""
    monkeypatch.setattr("fracbp.kernels.updaters.cuda.verify_updater", lambda *_: True)
    return checked_kernel_device


@pytest.fixture
def backend(request, monkeypatch):
    """The device, with each backend selected in turn."""
    if request.param == "kernels":
        return request.getfixturevalue("kernel_device")
    monkeypatch.setattr(updaters, "supports_triton", lambda device: False)
    monkeypatch.setattr(updaters, "MIN_COMPILED_WEIGHT_COUNT", 0 if request.param == "compiled" else np.inf)
    return torch.device("cuda" if request.param.startswith("cuda") else "cpu")
