"""The `solo` placement: one process is rank 0, and buffers stand in for the others."""

from functools import partial

import torch

from agg.benchmark.placements.baseline_kernels import SoloGather, rate_limited_gather_kernel
from agg.benchmark.placements.gpus import take_gpu
from agg.benchmark.plan.job import Job
from agg.comm.bootstrap import Bootstrap
from agg.comm.fabric import Fabric, Gather
from agg.comm.symmetric import Route, Symmetric
from agg.config.chunks import STEP_ROWS, cut_chunks
from agg.kernels.launch import Launch, bind, constants_for, row_vectors, words
from agg.ops.parameters import abort_flag_of, whole_link_of

# The rate-limited gather's first chunks must all be copied before the link has carried them.
_RATE_LIMITED_CHUNK_BYTES = 128 * 1024


class SoloFabric(Fabric):
    placement = "solo"
    emulates_peers = True

    @classmethod
    def on_gpu(cls, job: Job, bootstrap: Bootstrap) -> "SoloFabric":
        with bootstrap.together("take its GPU"):
            device, spec = take_gpu(job, 0)
        return cls(bootstrap, job.world, job.link, device, spec)

    def allocate(self, size_bytes: int) -> Symmetric:
        """A mirror: what this rank pushes to a peer lands here, as that peer's push.

        A peer thus costs this rank's SMs what its own pushes would, and is in step with it.
        """
        local = torch.empty(size_bytes, dtype=torch.uint8, device=self.device)
        return Symmetric(local, torch.full((self.local_world,), local.data_ptr(), device=self.device))

    def emulated_memory(self, size_bytes: int) -> torch.Tensor:
        if self.link.name == "host":
            return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)
        return torch.empty(size_bytes, dtype=torch.uint8, device=self.device)

    def _route(self, buffer: Symmetric, signals: Symmetric, step: int) -> Route:
        """A mirror too: each put lands here as the counterpart's, so it costs one read and one write as both do."""
        sender = (self.rank + step * self.local_world) % self.world
        return Route(buffer.local.data_ptr(), signals.local.data_ptr(), sender, self.rank)

    def own_gather(self, buffer: Symmetric) -> Gather:
        peers = buffer.emulated
        assert peers is not None
        if not self.link.is_rate_limited:
            return partial(_direct_gather, peers)
        launches: dict[tuple[object, ...], Launch] = {}

        def gather(shard: torch.Tensor, gathered: torch.Tensor) -> None:
            key = shard.data_ptr(), shard.shape, gathered.data_ptr()
            if key not in launches:
                launches[key] = self._bind_rate_limited_gather(peers, shard, gathered)
            launches[key]()

        return gather

    def _bind_rate_limited_gather(self, peers: torch.Tensor, shard: torch.Tensor, gathered: torch.Tensor) -> Launch:
        chunks = cut_chunks(STEP_ROWS, shard[0].nbytes, _RATE_LIMITED_CHUNK_BYTES)
        gather = SoloGather(
            shard=words(shard), gathered=words(gathered), peers=words(peers),
            m=len(gathered), rows_per_rank=len(shard), row_vectors=row_vectors(shard),
            segment_vectors=chunks.segment_bytes // 16, chunk_rows=chunks.rows,
        )  # fmt: skip
        groups = gather, whole_link_of(self), abort_flag_of(self), constants_for(self.spec)
        return bind(rate_limited_gather_kernel, self.spec.sm_count // 2 * 2, *groups, num_warps=8)


def _direct_gather(peers: torch.Tensor, shard: torch.Tensor, gathered: torch.Tensor) -> None:
    rows_per_rank = shard.shape[0]
    gathered[:rows_per_rank].copy_(shard)
    gathered[rows_per_rank:].copy_(_like(gathered, peers)[rows_per_rank:], non_blocking=True)


def _like(matrix: torch.Tensor, raw: torch.Tensor) -> torch.Tensor:
    return raw[: matrix.nbytes].view(matrix.dtype).view(matrix.shape)
