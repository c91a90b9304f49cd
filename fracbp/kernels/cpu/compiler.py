"""Compiles a function with Numba into machine code that needs neither Numba nor Python to run."""

import re
from typing import Any

import llvmlite.binding as llvm
from numba import cfunc, config, types

from fracbp.errors import require
from fracbp.kernels.cpu import host
from fracbp.kernels.cpu.vectors import OPTIONS

_TYPES = {
    "n": types.int64,
    "f": types.float32,
    "N": types.CPointer(types.int64),
    "F": types.CPointer(types.float32),
    "I": types.CPointer(types.int32),
}
_ALLOWED_C_SYMBOLS = {"erff"}


def compile_to_object(source: str, signature: str, entry: str) -> bytes:
    """Return an object file that exports the function `entry` of the module text `source`."""
    require(
        not config.DISABLE_JIT and config.OPT > 0,  # type: ignore[attr-defined]
        "the CPU's kernels need Numba to compile and optimise: unset NUMBA_DISABLE_JIT and NUMBA_OPT",
    )
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, "<kernel>", "exec"), namespace)
    compiled = cfunc(types.void(*(_TYPES[letter] for letter in signature)), **OPTIONS)(namespace[entry])

    module = llvm.parse_assembly(_align_stacks(compiled.inspect_llvm()))
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == compiled.native_name:
            symbol.name = entry
        elif not symbol.is_declaration:
            symbol.linkage = "internal"

    # With internal linkage, LLVM can prove that no function raises, and removes the exception handling.
    machine = host.create_target_machine()
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))

    declared = {item.name for item in (*module.functions, *module.global_variables) if item.is_declaration}
    missing = {name for name in declared - _ALLOWED_C_SYMBOLS if not name.startswith("llvm.")}
    if missing:
        raise RuntimeError(f"a kernel may neither raise nor allocate, but this one needs {sorted(missing)}")
    return machine.emit_object(module)


def _align_stacks(assembly: str) -> str:
    """Align stack frames: a register spill that straddles two pages slows training by a third."""
    return re.sub(r"^(define .*?)((?: #\d+)? \{)$", r"\1 alignstack(64)\2", assembly, flags=re.MULTILINE)
