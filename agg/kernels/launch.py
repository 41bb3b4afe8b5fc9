"""Host-side arguments that every launch of the copy shares."""

import torch

from agg.plan.device import DeviceSpec

# Triton 3.9 warns on every launch that leaves this to its default.
FP_FUSION = {"enable_fp_fusion": True}
_STEP_BYTES = 32 * 1024
_MOST_COPY_STAGES = 6


def words(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int32)


def row_vectors(matrix: torch.Tensor) -> int:
    return matrix.shape[1] * matrix.element_size() // 16


def copy_constants(spec: DeviceSpec) -> dict[str, int]:
    """The copy's buffers take over half an SM's shared memory, which also keeps it to one CTA."""
    return {
        "STEP_WORDS": _STEP_BYTES // 4,
        "COPY_STAGES": min(_MOST_COPY_STAGES, spec.shared_bytes // _STEP_BYTES + 1),
        **FP_FUSION,
    }
