"""An on-disk cache of compiled machine code.

Numba's own cache is unsuitable: two jobs can claim the same index entry for different code, it misses changes
to functions called from another file, and reading it requires importing Numba. Here each entry is one file,
named by a hash of everything it depends on and written atomically.
"""

import ctypes
import hashlib
import logging
import os
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from fracbp.kernels.cpu import host

log = logging.getLogger(__name__)

ENTRY_SYMBOL = "entry"  # the only symbol that an object file exports
_DIGEST_BYTES = 32
_load_lock = threading.Lock()  # threads that need the same code wait for the first one to compile it

_C_TYPES: dict[str, Any] = {"n": ctypes.c_int64, "f": ctypes.c_float} | dict.fromkeys("FNI", ctypes.c_void_p)


class Source(NamedTuple):
    """`text` is the source of a module that defines a function `entry`, which returns nothing.

    `signature` has one letter per argument: n for int64, f for float32, and N, F and I for pointers to int64,
    float32 and int32.
    """

    text: str
    signature: str

    @classmethod
    def from_function(cls, module: str, function: str, signature: str) -> "Source":
        """Refer to `function` in `module` of this package, which is imported only on a cache miss."""
        return cls(f"from {__package__}.{module} import {function} as entry", signature)


class NativeFunction:
    """A loaded object file. `call` releases the GIL while it runs."""

    def __init__(self, code: bytes, signature: str) -> None:
        # The execution engine owns the memory that holds the code.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host.create_target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(ENTRY_SYMBOL)
        prototype = ctypes.CFUNCTYPE(None, *(_C_TYPES[letter] for letter in signature))
        self.call: Callable[..., None] = prototype(self.address)


# Never unloaded, since other machine code holds these functions' addresses.
_loaded: dict[Source, NativeFunction] = {}


def load_functions(description: str, *sources: Source) -> list[NativeFunction]:
    """Load `sources` from the cache, compiling the missing ones. `description` names them in the log."""
    with _load_lock:
        codes = {source: _read_entry(_get_entry_path(source)) for source in sources if source not in _loaded}
        if None in codes.values():
            log.warning("Compiling %s for this processor. Later runs load the result.", description)
        for source, code in codes.items():
            _loaded[source] = NativeFunction(code or _compile_and_store(source), source.signature)
        return [_loaded[source] for source in sources]


def get_cache_directory() -> Path:
    return Path(os.environ.get("FRACBP_CACHE") or platformdirs.user_cache_dir("fracbp")) / "kernels"


def _get_entry_path(source: Source) -> Path:
    key = (_hash_package_source(), llvmlite.__version__, host.TRIPLE, host.NAME, host.FEATURES, *source)
    return get_cache_directory() / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.bin"


def _compile_and_store(source: Source) -> bytes:
    from fracbp.kernels.cpu.compiler import compile_to_object  # imports Numba

    code = compile_to_object(source.text, source.signature, ENTRY_SYMBOL)
    _write_entry(_get_entry_path(source), code)
    return code


@cache
def _hash_package_source() -> str:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _compute_checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read_entry(path: Path) -> bytes | None:
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    checksum, code = contents[:_DIGEST_BYTES], contents[_DIGEST_BYTES:]
    return code if checksum == _compute_checksum(path, code) else None


def _write_entry(path: Path, code: bytes) -> None:
    temp_path = path.with_suffix(f".{uuid.uuid4().hex}.partial")  # other jobs may be writing the same entry
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temp_path.write_bytes(_compute_checksum(path, code) + code)
        temp_path.replace(path)
    except OSError as error:
        log.warning(
            "Compiled code cannot be cached in %s (%s), so each run compiles it again: "
            "set FRACBP_CACHE to a writable directory.",
            path.parent,
            error.strerror,
        )
        with suppress(OSError):
            temp_path.unlink()
