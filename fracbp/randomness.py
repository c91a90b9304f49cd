"""Private random streams for user code, which draws from the global generators of torch, NumPy and Python."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from threading import RLock
from typing import Any

import numpy as np
import torch
from torch import Tensor

global_state_lock = RLock()  # all threads share the global generators, and torch's flags for dispatch modes


class RandomStream:
    """The states of the global generators after seeding each with `seed`, isolated from other threads.

    `state` holds only tensors and plain values, so a checkpoint can store it. It is replaced, never mutated.

    Example:
        stream = RandomStream(seed=0)
        with stream.activate():
            torch.rand(1), np.random.rand(), random.random()
    """

    def __init__(self, seed: int, device: torch.device | None = None) -> None:
        self.cuda_device = device if device is not None and device.type == "cuda" else None
        devices = [torch.device("cpu"), *filter(None, [self.cuda_device])]
        # A CUDA graph that is captured while the stream is active keeps drawing from this generator.
        self._cuda_generator = torch.Generator(self.cuda_device) if self.cuda_device else None
        torch_states = [torch.Generator(each).manual_seed(seed).get_state() for each in devices]
        self.state: dict[str, Any] = {"torch": torch_states} | _create_host_states(seed)
        self._is_active = False

    @contextmanager
    def activate(self, torch_only: bool = False) -> Iterator[None]:
        """Install this stream in the global generators, and restore their previous states on exit.

        Other threads that activate a stream wait meanwhile. Activating an active stream has no effect.

        Args:
            torch_only: Skip NumPy and `random`, whose states take ten times as long to swap.
        """
        with global_state_lock, ExitStack() as stack:
            if not self._is_active:
                self._is_active = True
                stack.callback(setattr, self, "_is_active", False)
                if self._cuda_generator is not None:
                    stack.enter_context(self._install_cuda_generator(self._cuda_generator))
                previous = self._swap_state({"torch": self.state["torch"]} if torch_only else self.state)
                stack.callback(lambda: setattr(self, "state", self.state | self._swap_state(previous)))
            yield

    @contextmanager
    def _install_cuda_generator(self, generator: torch.Generator) -> Iterator[None]:
        """Make the device's default generator share the state of `generator`."""
        default = _get_default_generator(generator.device)
        previous = default.graphsafe_get_state()
        default.graphsafe_set_state(generator)
        try:
            yield
        finally:
            default.graphsafe_set_state(previous)

    def _swap_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Set the global generators that `state` names, and return their previous states."""
        previous: dict[str, Any] = {"torch": self._swap_torch_states(state["torch"])}
        if "numpy" in state:
            previous["numpy"] = _convert_numpy_state(np.random.get_state(legacy=False))
            previous["python"] = random.getstate()
            np.random.set_state(state["numpy"])
            random.setstate(state["python"])
        return previous

    def _swap_torch_states(self, states: list[Tensor]) -> list[Tensor]:
        generators = [torch.default_generator]
        if self._cuda_generator is not None:
            # cuDNN's RNNs share one dropout state, which only `set_state` on the default generator reseeds.
            generators.append(_get_default_generator(self._cuda_generator.device))
        previous = [generator.get_state() for generator in generators]
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        return previous


@lru_cache(maxsize=256)  # seeding takes longer than a small network's metric
def _create_host_states(seed: int) -> dict[str, Any]:
    return {
        "numpy": _convert_numpy_state(np.random.RandomState(seed).get_state(legacy=False)),
        "python": random.Random(seed).getstate(),
    }


def _get_default_generator(device: torch.device) -> torch.Generator:
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


def _convert_numpy_state(state: Any) -> dict[str, Any]:
    """Replace the key array by a list, which `np.random.set_state` reads eight times as fast."""
    return state | {"state": state["state"] | {"key": state["state"]["key"].tolist()}}
