"""A Llama-style MLP block with sequence parallelism, checked against the whole block.

    torchrun --nproc-per-node 2 examples/llama_mlp.py

Each rank takes a GPU of its own where there are enough, and they share one where there are not. Without a GPU the
kernels are interpreted, at small sizes.
"""

import copy
import os
import sys
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import agg

TOLERANCE = 1e-2


class Mlp(nn.Module):
    """Gate and up are one layer, whose weight is [gate; up]."""

    def __init__(self, gate_and_up: nn.Module, down: nn.Module) -> None:
        super().__init__()
        self.gate_and_up, self.down = gate_and_up, down

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.gate_and_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def errors_against_whole(device: torch.device, sequence: int, hidden: int, intermediate: int) -> dict[str, float]:
    rank, world, batch = dist.get_rank(), dist.get_world_size(), 2
    torch.manual_seed(0)  # the same whole block and data on every rank
    layers = nn.Linear(hidden, 2 * intermediate, bias=False), nn.Linear(intermediate, hidden, bias=False)
    rounded = Mlp(*layers).to(device, torch.bfloat16)
    whole = copy.deepcopy(rounded).float()
    x, grad = (torch.randn(batch, sequence, hidden).to(device, torch.bfloat16) for _ in range(2))
    whole_x = x.float().requires_grad_()
    whole_y = whole(whole_x)
    whole_y.backward(grad.float())

    with agg.Workspace(max_rows=sequence * batch, k=hidden, dtype=torch.bfloat16, device=device) as workspace:
        block = Mlp(
            agg.ColumnParallelLinear.from_linear(layers[0], workspace, sequence_dim=1, parts=[intermediate] * 2),
            agg.RowParallelLinear.from_linear(layers[1], workspace, sequence_dim=1),
        )
        own_x = x.chunk(world, 1)[rank].clone().requires_grad_()
        own_y = block(own_x)
        own_y.backward(grad.chunk(world, 1)[rank])

    def error(own: torch.Tensor, right: torch.Tensor, dimension: int) -> float:
        part = right.detach().chunk(world, dimension)[rank]
        return float((own.detach().float() - part).norm() / part.norm())

    by_part = [model.gate_and_up.weight.grad.unflatten(0, (2, -1)) for model in (block, whole)]
    return {
        "output": error(own_y, whole_y, 1),
        "input's gradient": error(own_x.grad, whole_x.grad, 1),
        "gate and up's gradient": error(*by_part, 1),
        "down's gradient": error(block.down.weight.grad, whole.down.weight.grad, 1),
    }


def main() -> int:
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"Start this with torchrun, as in: torchrun --nproc-per-node 2 {sys.argv[0]}")
    warnings.filterwarnings("ignore", "agg: .*clip_grad_norm_")  # this neither clips nor saves
    dist.init_process_group("gloo")  # agg needs only the group's store, so any backend does
    world, device = dist.get_world_size(), torch.device("cpu")
    sizes = 6 * world, 32, 24 * world
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        sizes = 512 * world, 4096, 1792 * world
    errors = errors_against_whole(device, *sizes)
    good = all(error <= TOLERANCE for error in errors.values())
    listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    sys.stdout.write(f"rank {dist.get_rank()} {'matches' if good else 'DIFFERS'}: {listed}\n")
    dist.destroy_process_group()
    return int(not good)


if __name__ == "__main__":
    sys.exit(main())
