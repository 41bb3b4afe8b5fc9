"""Linear layers for sequence parallelism, without bias."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from agg.api.checkpointed import run_while_tracing
from agg.api.dtensors import local_part
from agg.api.functions import all_gather_matmul, matmul_reduce_scatter
from agg.api.own_workspace import Workspace
from agg.api.workspace import by_handle, check_is_workspace
from agg.config.options import KernelOptions
from agg.errors import BadInput


class _ParallelLinear(torch.nn.Module):
    _split: ClassVar[int]  # the dimension of the weight that the ranks divide

    def __init__(
        self,
        in_features: int,
        out_features: int,
        workspace: Workspace,
        *,
        options: KernelOptions | None = None,
        sequence_dim: int | None = None,
        parts: Sequence[int] | None = None,
    ) -> None:
        """The features are those of the whole layer. The ranks divide the input along `sequence_dim`, by default 0.

        `parts` are the sizes of the layers that are merged in this one, of each of which a rank gets its share.
        """
        super().__init__()
        check_is_workspace(workspace)
        if workspace.dtype.itemsize == 1:
            raise BadInput("The workspace is for FP8, and the layers have no scales. Use one in bf16 or fp16.")
        self.in_features, self.out_features = in_features, out_features
        self.workspace, self.options, self.sequence_dim = workspace, options, sequence_dim
        names, size = ("out_features", "in_features"), [out_features, in_features]
        divided, whole, unit = size[self._split], size[1 - self._split], 8 * workspace.world_size
        if type(divided) is not int or divided <= 0 or divided % unit:
            raise BadInput(f"{names[self._split]} cannot be {divided!r}. Use a multiple of {unit}: 8 per rank.")
        if whole not in (workspace.k, workspace.n):
            raise BadInput(f"{names[1 - self._split]} is {whole!r}. Use a workspace with that as its k or n.")
        self.parts = (divided,) if parts is None else _checked_parts(parts, divided, workspace)
        size[self._split] //= workspace.world_size
        device = "meta" if torch.get_default_device().type == "meta" else workspace.device
        self._hold(torch.empty(size, dtype=workspace.dtype, device=device))
        self.reset_parameters()

    def _hold(self, own: Tensor) -> None:
        mesh = self.workspace._mesh
        self.weight = torch.nn.Parameter(DTensor.from_local(own, mesh, [Shard(self._split)]) if mesh else own)

    def _own_weight(self) -> Tensor:
        if self.workspace._mesh:
            return local_part(self.weight, Shard(self._split))
        if self.workspace.world_size > 1 and self.weight.requires_grad and torch.is_grad_enabled():
            _warn_of_shares(self.workspace._handle)
        return self.weight

    def _share_of(self, whole: Tensor) -> Tensor:
        world, rank, split = self.workspace.world_size, self.workspace.rank, self._split
        return torch.cat([part.chunk(world, split)[rank] for part in whole.split(list(self.parts), split)], split)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does. Every rank draws every part, so ranks with one seed get different parts."""
        own = self.weight.to_local() if isinstance(self.weight, DTensor) else self.weight
        bound, others = self.in_features**-0.5, torch.empty_like(own)
        for rank in range(self.workspace.world_size):
            (own if rank == self.workspace.rank else others).uniform_(-bound, bound)

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Linear,
        workspace: Workspace,
        *,
        options: KernelOptions | None = None,
        sequence_dim: int | None = None,
        parts: Sequence[int] | None = None,
    ) -> Self:
        """With a copy of this rank's share of a whole layer's weight. Give `parts` for one such as [gate; up]."""
        if linear.bias is not None:
            raise BadInput("The layer has a bias, and this one has none. Use agg's parallel styles, which keep it.")
        if "forward" in vars(linear) or type(linear).forward is not torch.nn.Linear.forward:
            warnings.warn(
                f"agg: the {type(linear).__name__} has a forward of its own, and only its weight is taken. "
                "Merge any adapter into a plain torch.nn.Linear first.",
                stacklevel=2,
            )
        features, weight = (linear.in_features, linear.out_features), linear.weight.detach()
        with torch.device("meta"):  # draws no random numbers
            layer = cls(*features, workspace, options=options, sequence_dim=sequence_dim, parts=parts)
        if not weight.is_meta:
            if weight.dtype != workspace.dtype:
                warnings.warn(
                    f"agg: the layer's {weight.dtype} weight is rounded to the workspace's {workspace.dtype}. "
                    "Cast it first, or keep its dtype with agg's parallel styles.",
                    stacklevel=2,
                )
            layer._hold(layer._share_of(weight).to(workspace.device, workspace.dtype).contiguous())
        return layer.requires_grad_(linear.weight.requires_grad)

    def _dim_of(self, x: Tensor) -> int:
        if self.sequence_dim is None and not torch.compiler.is_compiling() and getattr(x, "ndim", 2) > 2:
            by_handle(self.workspace._handle).warn_once(
                "a layer takes the first dimension of its input for the sequence. Give it sequence_dim=1 for "
                "[batch, sequence, hidden], or sequence_dim=0 for [sequence, batch, hidden]."
            )
        return self.sequence_dim or 0

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """A checkpoint takes a plain tensor to be the same on all ranks, and would keep one rank's."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars or self.workspace._mesh or self.workspace.world_size == 1:
            return
        own, world, split = destination[prefix + "weight"], self.workspace.world_size, self._split
        own = own.full_tensor() if isinstance(own, DTensor) else own  # FSDP's, over other ranks
        group = self.workspace._group
        if len(self.parts) == 1:
            mesh = DeviceMesh.from_group(group, "cpu" if own.is_cpu else self.workspace.device.type)
            destination[prefix + "weight"] = DTensor.from_local(own, mesh, [Shard(split)])
            return
        # No placement describes merged parts, so the checkpoint gets the whole weight.
        shares = [torch.empty_like(own) for _ in range(world)]
        dist.all_gather(shares, own, group)
        by_rank = [share.split([part // world for part in self.parts], split) for share in shares]
        destination[prefix + "weight"] = torch.cat(
            [one for part in zip(*by_rank, strict=True) for one in part], split
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes a DTensor, the whole weight, or this rank's share as a plain tensor."""
        given, held = state_dict.get(prefix + "weight"), self.weight
        if isinstance(given, Tensor) and not (isinstance(given, DTensor) and self.workspace._mesh):
            if isinstance(given, DTensor):
                is_share = len(self.parts) == 1 and given.placements == (Shard(self._split),)
                is_share = is_share and given.device_mesh.size() == self.workspace.world_size
                given = given.to_local() if is_share else given.full_tensor()
            if given.shape == (self.out_features, self.in_features):
                given = self._share_of(given)
            if mesh := self.workspace._mesh:
                given = DTensor.from_local(given, mesh, [Shard(self._split)])
            elif isinstance(held, DTensor):
                given = distribute_tensor(given, held.device_mesh, held.placements, src_data_rank=None)
            state_dict[prefix + "weight"] = given
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, ranks={self.workspace.world_size}"
        )


@run_while_tracing
def _warn_of_shares(handle: int) -> None:
    by_handle(handle).warn_once(
        "a layer's weight is this rank's share, which clip_grad_norm_ and a checkpoint of the optimiser take for "
        "the whole. To train with those, make the workspace on a DeviceMesh, or use agg's parallel styles."
    )


def _checked_parts(parts: Any, features: int, workspace: Workspace) -> tuple[int, ...]:
    world = workspace.world_size
    sizes = tuple(parts) if isinstance(parts, list | tuple) else ()
    if not all(type(size) is int and size > 0 and size % world == 0 for size in sizes) or sum(sizes) != features:
        raise BadInput(f"parts cannot be {parts!r}. Use a list of multiples of {world} that add up to {features}.")
    if len(sizes) > 1 and workspace._mesh:
        raise BadInput(
            "A DTensor cannot describe merged parts. Keep the layers apart, and name them in agg.ColwiseParallel."
        )
    return sizes


class ColumnParallelLinear(_ParallelLinear):
    """From this rank's part of the sequence to this rank's output features for all of it."""

    _split = 0

    def forward(self, x: Tensor) -> Tensor:
        weight = self._own_weight()
        return all_gather_matmul(x, weight, self.workspace, gather_dim=self._dim_of(x), options=self.options)


class RowParallelLinear(_ParallelLinear):
    """From this rank's input features for the whole sequence to all output features for this rank's part of it."""

    _split = 1

    def forward(self, x: Tensor) -> Tensor:
        weight = self._own_weight()
        return matmul_reduce_scatter(x, weight, self.workspace, scatter_dim=self._dim_of(x), options=self.options)
