"""Taking a GPU for this rank."""

import torch

from agg.errors import BadInput
from agg.fabric.probe import check_gpu_count, count_gpus
from agg.plan.device import DeviceSpec
from agg.plan.job import Job


def take_gpu(job: Job, index: int) -> tuple[torch.device, DeviceSpec]:
    """Make the GPU current and describe it as this process sees it."""
    check_gpu_count(job, count_gpus())
    if not torch.cuda.is_available():
        raise BadInput(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build "
            "that the driver supports (scripts/run.sh --install-only --gpu), or use --placement cpu."
        )
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    facts = torch.cuda.get_device_properties(device)
    spec = DeviceSpec(
        name=facts.name,
        arch=10 * facts.major + facts.minor,
        sm_count=facts.multi_processor_count,
        shared_bytes=facts.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        memory_bytes=torch.cuda.mem_get_info(device)[0],
    )
    spec.check_supported()
    return device, spec
