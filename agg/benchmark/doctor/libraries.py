"""Run as a program, this prints what the libraries say of themselves. One that crashes takes only it."""

import json
from collections.abc import Callable
from typing import Any

from agg.errors import first_line


def _torch() -> dict[str, Any]:
    import torch

    return {"version": str(torch.__version__), "cuda": torch.version.cuda, "sees_gpu": torch.cuda.is_available()}


def _triton() -> dict[str, Any]:
    import triton

    return {"version": triton.__version__}


def _nccl() -> dict[str, Any]:
    import torch

    if not torch.distributed.is_nccl_available():
        raise ImportError("this torch was built without it")
    return {"version": ".".join(map(str, torch.cuda.nccl.version()))}


def _nvshmem() -> dict[str, Any]:
    import nvshmem.core

    version = nvshmem.core.get_version()
    return {"version": f"{version.libnvshmem_version}, nvshmem4py {version.nvshmem4py_version}"}


PROBES: dict[str, Callable[[], dict[str, Any]]] = {
    "torch": _torch,
    "triton": _triton,
    "nccl": _nccl,
    "nvshmem": _nvshmem,
}

if __name__ == "__main__":
    for name, probe in PROBES.items():
        try:
            facts = probe()
        except Exception as error:
            facts = {"error": first_line(error)}
        print("\n" + json.dumps({"library": name, **facts}), flush=True)
