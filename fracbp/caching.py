"""Memoisation that lasts for one call of the public API.

Equal arguments do not imply equal behaviour of user code: between two calls, a global constant or a file of
pretrained weights may have changed. So whatever is derived from user code is cached here, or on an instance.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, cast

_MAX_ENTRY_COUNT = 4096
_clear_functions: list[Callable[[], None]] = []


def cache_per_call[Function: Callable[..., Any]](function: Function) -> Function:
    """Memoise `function` until the next `clear_call_caches`."""
    cached = lru_cache(maxsize=_MAX_ENTRY_COUNT)(function)
    _clear_functions.append(cached.cache_clear)
    return cast("Function", cached)


def clear_call_caches() -> None:
    """Empty every cache that `cache_per_call` has created."""
    for clear in _clear_functions:
        clear()
