"""NVSHMEM's device API. A kernel that calls it is linked with NVSHMEM's bitcode, and registered once loaded."""

from typing import Any

import triton
import triton.language as tl
from triton.language import core

_SIGNAL_SET = tl.constexpr(9)


@core.extern
def _putmem_signal_nbi_block(*, arguments: Any, _semantic: Any = None) -> tl.tensor:
    # It returns nothing, which an extern cannot declare.
    overloads = {(tl.int64,) * 5 + (tl.int32,) * 2: ("nvshmemx_putmem_signal_nbi_block", tl.int32)}
    return core.extern_elementwise("", "", list(arguments), overloads, is_pure=False, _semantic=_semantic)


@core.extern
def _quiet(*, _semantic: Any = None) -> tl.tensor:
    return core.extern_elementwise(
        "", "", [], {(): ("nvshmem_quiet", tl.int32)}, is_pure=False, _semantic=_semantic
    )


@triton.jit
def quiet() -> None:
    """Wait until the CTA's puts have landed."""
    _quiet()


@triton.jit
def put_with_signal(
    target: tl.tensor, source: tl.tensor, size_bytes: tl.tensor, signal: tl.tensor, value: tl.tensor, pe: tl.tensor
) -> None:
    """The whole CTA copies between symmetric addresses. `pe` sees the signal only after all the bytes.

    This does not wait for the network, so `source` must stay as it is until `quiet`.
    """
    operation = tl.full((), _SIGNAL_SET, tl.int32)
    _putmem_signal_nbi_block(
        arguments=(target, source, size_bytes, signal, value.to(tl.int64), operation, pe.to(tl.int32))
    )
