"""Symmetric memory from NVSHMEM, for ranks that each have a process on a GPU."""

import os
from types import ModuleType

import numpy as np
import torch

from agg.errors import AggError, BadInput
from agg.fabric.base import Fabric, Symmetric
from agg.fabric.control import COMPILE_GRACE_S, Control
from agg.plan.device import DeviceSpec
from agg.plan.job import Job


def import_nvshmem(placement: str) -> ModuleType:
    try:
        import nvshmem.core
    except ImportError as error:
        raise BadInput(
            f"The {placement} placement needs nvshmem4py ({error}). Install the gpu extra, with "
            "pip install '.[gpu]' in agg's folder, or use --placement solo."
        ) from None
    return nvshmem.core


class NvshmemFabric(Fabric):
    def __init__(self, job: Job, control: Control, device: torch.device, spec: DeviceSpec) -> None:
        super().__init__(control, job.world, job.link, device, spec)
        self._held_bytes = 0
        # One node needs no network, and a half-configured one would stop NVSHMEM from starting.
        os.environ.setdefault("NVSHMEM_REMOTE_TRANSPORT", "none")
        os.environ.setdefault("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo")
        # agg calls none of NVSHMEM's collectives, which are all that these two serve.
        os.environ.setdefault("NVSHMEM_DISABLE_NCCL", "1")
        os.environ.setdefault("NVSHMEM_DISABLE_NVLS", "1")
        with control.together("import NVSHMEM"):
            self._nvshmem = import_nvshmem(job.placement)
        try:
            self._start()
        except AggError:
            raise
        except Exception as error:
            raise AggError(
                f"NVSHMEM did not start on rank {self.rank}: {error}. Set NVSHMEM_DEBUG=INFO to see why, "
                "or use --placement solo, which does without it."
            ) from None

    def _start(self) -> None:
        from cuda.core import Device

        uid = self._nvshmem.get_unique_id(empty=self.rank != 0)
        uid_bytes = uid._data.view(np.uint8)
        uid_bytes[:] = self.control.exchange(uid_bytes.tolist(), "load NVSHMEM", COMPILE_GRACE_S)[0]
        device = Device(self.device.index)
        device.set_current()
        with self.blocking("starting NVSHMEM"):
            self._nvshmem.init(device=device, uid=uid, rank=self.rank, nranks=self.world, initializer_method="uid")

    def allocate(self, size_bytes: int) -> Symmetric:
        self.settle("allocate a buffer")
        try:
            with self.blocking("NVSHMEM's allocation"):
                local = self._nvshmem.tensor((size_bytes,), dtype=torch.uint8)
        except self._nvshmem.NvshmemError:
            raise AggError(f"NVSHMEM found no room for {size_bytes:,} bytes. Use a smaller shape.") from None
        self._held_bytes += size_bytes
        addresses = [self._address(local, peer) for peer in range(self.world)]
        return Symmetric(local, torch.tensor(addresses, device=self.device))

    def _address(self, local: torch.Tensor, peer: int) -> int:
        from nvshmem.bindings import ptr

        try:
            address = ptr(local.data_ptr(), peer)
        except Exception:  # the binding reports a null pointer with an exception of its own
            address = 0
        if not address:
            raise BadInput(
                f"Rank {self.rank}'s GPU has no peer access to rank {peer}'s. Choose GPUs that have it "
                "(nvidia-smi topo -p2p r) with CUDA_VISIBLE_DEVICES, or use --placement solo."
            )
        return address

    def free(self, buffer: Symmetric) -> None:
        super().free(buffer)
        self._held_bytes -= buffer.local.nbytes
        with self.blocking("NVSHMEM's free"):
            self._nvshmem.free_tensor(buffer.local)

    def held_bytes(self) -> int:
        return (super().held_bytes() or 0) + self._held_bytes

    def versions(self) -> dict[str, str]:
        version = self._nvshmem.get_version()
        return {"nvshmem": version.libnvshmem_version, "nvshmem4py": version.nvshmem4py_version}

    def close(self) -> None:
        self.settle("finish")
        with self.blocking("closing NVSHMEM"):
            self._nvshmem.finalize()
