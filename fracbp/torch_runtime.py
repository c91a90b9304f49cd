"""Process-wide torch state (settings, devices, threads, allocator), and Triton support and verification."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from fracbp.caching import cache_per_call, clear_call_caches
from fracbp.errors import require

GPU_START_SECONDS = 2.0  # to create a context, initialise cuBLAS and load the kernels
_LARGE_BLOCK_BYTES = 31 * 2**20


@contextmanager
def isolate_torch_state() -> Iterator[None]:
    """Run one API call with torch's default settings and empty caches, then restore the caller's settings."""
    clear_call_caches()
    with ExitStack() as stack:
        stack.callback(clear_call_caches)  # their keys would keep the user's objects alive
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if torch.get_default_device().type != "cpu":  # the device context slows every torch call
            stack.enter_context(torch.device("cpu"))
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Run torch on one thread, because the rounding of a reduction depends on the thread count."""
    thread_count = torch.get_num_threads()
    if thread_count > 1:  # `set_num_threads` costs as much as several training steps
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if thread_count > 1:
            torch.set_num_threads(thread_count)


def configure_training_thread(thread_count: int) -> None:
    """Configure the calling thread, which must be dedicated to training."""
    torch.set_num_threads(thread_count)
    torch.set_flush_denormal(True)  # saturated units produce denormals, which slow products tenfold
    torch.set_grad_enabled(False)


def retain_freed_memory() -> None:
    """Allocate and free a large block, after which glibc retains smaller freed blocks for reuse.

    Otherwise it returns a step's temporaries to the system, and the next step page-faults them in again.
    """
    torch.empty(_LARGE_BLOCK_BYTES, dtype=torch.uint8, device="cpu")


@cache_per_call
def supports_triton(device: torch.device) -> bool:
    """Check for an NVIDIA GPU (Ampere or later), Triton and its build tools, without importing Triton."""
    return bool(
        device.type == "cuda"
        and torch.version.cuda
        and find_spec("triton")
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and can_build_extensions()
    )


def can_build_extensions() -> bool:
    """Check for a C compiler and `Python.h`, which slim containers and Pythons without `-dev` lack."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    header = Path(sysconfig.get_path("include"), "Python.h")
    return bool(compiler) and header.is_file()


def check_device(name: str) -> None:
    if name.startswith("cuda"):
        count = torch.cuda.device_count()
        require(count, f"device={name}, but torch sees no GPU: use device=cpu or device=auto")
        require(
            (torch.device(name).index or 0) < count,
            f"device={name}, but torch sees only {count} GPU(s): use cuda:0 to cuda:{count - 1}",
        )


def select_devices(name: str, core_seconds: float) -> list[torch.device]:
    """Resolve `name`. `cuda` is every GPU, as is `auto` if `core_seconds` of CPU work exceed GPU start-up."""
    if name == "auto":
        is_worthwhile = core_seconds / count_useful_cores() > GPU_START_SECONDS
        name = "cuda" if is_worthwhile and torch.cuda.is_available() else "cpu"
    check_device(name)
    if name == "cuda":
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device(name)]


def count_useful_cores() -> int:
    return min(torch.get_num_threads(), 4)  # small networks cannot use more


@contextmanager
def use_float32_precision(precision: str, device: torch.device) -> Iterator[None]:
    """Allow TF32 in a GPU's matmul, convolutions and RNNs, unless `precision` is `highest`.

    The flags are process-wide, so they are restored on exit.
    """
    backends: Any = torch.backends
    allows_tf32 = device.type == "cuda" and precision != "highest"
    operations = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    if device.type == "cuda":
        operations = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    with ExitStack() as stack:
        if device.type == "cuda" and all(flags.fp32_precision == "tf32" for flags in operations[1:]):
            stack.callback(setattr, backends.cudnn, "allow_tf32", True)  # torch's default
        for flags in operations:
            previous = flags.fp32_precision
            # "none" reads as the parent flag's value. Writing that back would detach it from its parent.
            flags.fp32_precision = "none"
            stack.callback(
                setattr, flags, "fp32_precision", "none" if flags.fp32_precision == previous else previous
            )
        if device.type == "cuda":  # `cudnn.flags()` raises unless this older flag agrees with the newer ones
            stack.callback(setattr, backends.cudnn, "allow_tf32", False)
            backends.cudnn.allow_tf32 = allows_tf32
        for flags in operations:
            flags.fp32_precision = "tf32" if allows_tf32 else "ieee"
        yield
