"""What differs between the releases of Triton, and what agg uses of their internals."""

import dis
import re
from typing import Any

import triton

from agg.config.triton_releases import knows_triton

# Triton 3.9 warns on every launch that leaves this to its default.
FP_FUSION = {"enable_fp_fusion": True}
# Triton's name for a kernel's shared memory, which the portable bulk copy borrows.
SHARED_MEMORY = "global_smem"


def gluon_names() -> tuple[Any, Any, Any]:
    """A partition's barrier, renamed in 3.7, and TMA's load and store, renamed in 3.8."""
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.hopper import tma

    return (
        getattr(gl, "barrier", None) or gl.thread_barrier,
        getattr(tma, "async_load", None) or tma.async_copy_global_to_shared,
        getattr(tma, "async_store", None) or tma.async_copy_shared_to_global,
    )


def settle_key(function: Any) -> object:
    """Hash its callees first. Triton 3.6's cache key otherwise depends on which kernels it has seen before."""
    for instruction in () if function.hash else dis.get_instructions(function.fn):
        callee = instruction.opname == "LOAD_GLOBAL" and function.fn.__globals__.get(instruction.argval)
        if isinstance(callee, triton.JITFunction):
            settle_key(callee)
    return function.cache_key


def hash_compiler() -> None:
    """A process's first compilation hashes Triton's own files, which takes a second. Its forks then need not."""
    if knows_triton():
        from triton.runtime.cache import triton_key

        triton_key()


def can_borrow(compiled: Any, size_bytes: int) -> bool:
    """Whether a kernel that names its shared memory in inline PTX has that much of it, under that name."""
    ptx = compiled.asm["ptx"]
    if f"mov.u32 buffer, {SHARED_MEMORY};" not in ptx:
        return True
    declared = re.search(rf"\.extern \.shared [^;]* {SHARED_MEMORY}\[\]", ptx)
    return bool(declared) and compiled.metadata.shared >= size_bytes
