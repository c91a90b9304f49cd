"""The target processor of the kernels. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override the host's."""

import os

import llvmlite.binding as llvm

NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
_DEFAULT_FEATURES = "" if NAME.lower() == "generic" else llvm.get_host_cpu_features().flatten()
FEATURES = os.environ.get("NUMBA_CPU_FEATURES", _DEFAULT_FEATURES)
TRIPLE = llvm.get_process_triple()
IS_X86 = TRIPLE.startswith("x86")
HAS_AVX2 = "+avx2" in FEATURES.split(",")
CACHE_LINE = 16  # in floats


def _detect_vector_registers() -> tuple[int, int]:
    features = FEATURES.split(",")
    if "+avx512f" in features:
        return 16, 32
    if "+avx" in features:
        return 8, 16
    return 4, 16 if IS_X86 else 32


LANES, REGISTERS = _detect_vector_registers()  # floats per vector register, and the register count


def create_target_machine() -> llvm.TargetMachine:
    """Create an LLVM target machine with the same options as Numba's."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(TRIPLE).create_target_machine(
        cpu=NAME,
        features=FEATURES,
        opt=3,
        reloc="static" if IS_X86 else "default",
        codemodel="jitdefault",
        jit=True,
    )
