"""Fractional-order back-propagation: Caputo optimizers, width search and Bayesian training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fracbp.api import compare, load, run, sweep
    from fracbp.tasks.base import Metric, Task

__version__ = "0.3.0"
__all__ = ["Metric", "Task", "compare", "load", "run", "sweep"]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that `import fracbp.optim` loads nothing but torch."""
    if name not in __all__:
        raise AttributeError(f"module 'fracbp' has no attribute {name!r}")
    return getattr(import_module("fracbp.tasks.base" if name in ("Metric", "Task") else "fracbp.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
