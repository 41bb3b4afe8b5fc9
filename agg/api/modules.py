"""Linear layers for sequence parallelism, without bias. The sequence is the first dimension."""

from collections.abc import Callable
from typing import ClassVar, Self

import torch

from agg.api.functions import all_gather_matmul, matmul_reduce_scatter
from agg.api.workspace import Workspace, check_is_workspace
from agg.config.options import KernelOptions
from agg.errors import BadInput


class _ParallelLinear(torch.nn.Module):
    _split: ClassVar[int]  # the dimension of the weight that the ranks divide
    _operator: ClassVar[Callable[..., torch.Tensor]]

    def __init__(
        self, in_features: int, out_features: int, workspace: Workspace, *, options: KernelOptions | None = None
    ) -> None:
        """The features are those of the whole layer."""
        super().__init__()
        check_is_workspace(workspace)
        if workspace.dtype.itemsize == 1:
            raise BadInput("The workspace is for FP8, and the layers have no scales. Use one in bf16 or fp16.")
        self.in_features, self.out_features = in_features, out_features
        self.workspace, self.options = workspace, options
        names, size = ("out_features", "in_features"), [out_features, in_features]
        divided, whole, unit = size[self._split], size[1 - self._split], 8 * workspace.world_size
        if type(divided) is not int or divided <= 0 or divided % unit:
            raise BadInput(f"{names[self._split]} cannot be {divided!r}. Use a multiple of {unit}: 8 per rank.")
        if whole not in (workspace.k, workspace.n):
            raise BadInput(f"{names[1 - self._split]} is {whole!r}. Use a workspace with that as its k or n.")
        size[self._split] //= workspace.world_size
        device = "meta" if torch.get_default_device().type == "meta" else workspace.device
        self.weight = torch.nn.Parameter(torch.empty(size, dtype=workspace.dtype, device=device))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does. Every rank draws every part, so ranks with one seed get different parts."""
        bound, others = self.in_features**-0.5, torch.empty_like(self.weight)
        for rank in range(self.workspace.world_size):
            (self.weight if rank == self.workspace.rank else others).uniform_(-bound, bound)

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, workspace: Workspace, *, options: KernelOptions | None = None
    ) -> Self:
        """With a copy of this rank's part of a whole layer's weight."""
        if linear.bias is not None:
            raise BadInput("The layer has a bias, and this one has none. Add it to the output yourself.")
        with torch.device("meta"):  # draws no random numbers
            layer = cls(linear.in_features, linear.out_features, workspace, options=options)
        if not linear.weight.is_meta:
            part = linear.weight.detach().chunk(workspace.world_size, cls._split)[workspace.rank]
            layer.to_empty(device=workspace.device).weight.detach().copy_(part)
        return layer.requires_grad_(linear.weight.requires_grad)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._operator(x, self.weight, self.workspace, options=self.options)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, ranks={self.workspace.world_size}"
        )


class ColumnParallelLinear(_ParallelLinear):
    """From this rank's part of the sequence to this rank's output features for all of it."""

    _split = 0
    _operator = staticmethod(all_gather_matmul)


class RowParallelLinear(_ParallelLinear):
    """From this rank's input features for the whole sequence to all output features for this rank's part of it."""

    _split = 1
    _operator = staticmethod(matmul_reduce_scatter)
