"""Checks of `agg.moe` on four ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import agg
from tests.api.workers.harness import DEVICE, own, same


def plain_layer(x, expert_ids, expert_weights, gate_up, down):
    """In float64, with all the experts."""
    gate, up = torch.einsum("...h,enh->...en", x.double(), gate_up.double()).chunk(2, -1)
    shares = ((expert_ids[..., None] == torch.arange(len(down), device=x.device)) * expert_weights[..., None]).sum(
        -2
    )
    return torch.einsum("...en,ehn,...e->...h", F.silu(gate) * up, down.double(), shares.double())


def assert_close(out, expected):
    """A result is rounded to 8 bits four times at most."""
    assert out.shape == expected.shape
    assert (out.double() - expected).norm() <= 2**-7 * expected.norm()


def experts_agree_with_mixtrals_block_on_ranks_of_uneven_loads():
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralSparseMoeBlock

    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_local_experts": 8, "num_experts_per_tok": 3}
    block, rank = (
        MixtralSparseMoeBlock(MixtralConfig(**sizes, experts_implementation="eager"))
        .to(DEVICE)
        .requires_grad_(False),
        dist.get_rank(),
    )
    for parameter in block.parameters():
        parameter.copy_((torch.randn(parameter.shape) / 4).bfloat16())
    x = torch.randn(4, 9, 32).to(DEVICE, torch.bfloat16)[rank]
    _, weights, ids = block.gate(x.float())
    experts = [own(one).bfloat16() for one in (block.experts.gate_up_proj, block.experts.down_proj)]
    expected = block(x[None].float())[0].double()
    with agg.Workspace(max_rows=32, k=32) as workspace:

        def layer(tokens, ids=ids):
            out = agg.moe(x[:tokens], ids[:tokens], weights[:tokens], *experts, workspace)
            workspace.check()
            return out

        first = layer(tokens := (8, 0, 3, 6)[rank])
        assert_close(first, expected[:tokens])
        # Two ranks err. The others get the same bits from their experts, and the workspace goes on.
        if rank == 1:
            with pytest.raises(ValueError, match=r"Rank 1 has 9 tokens, .* holds 8 .* Raise max_rows to 36"):
                layer(9)
        elif rank == 2:
            with pytest.raises(ValueError, match="holds 8 for token 0 of rank 2"):
                layer(1, torch.full_like(ids, 8))
        else:
            same(layer(tokens), first)
        shard = x[:1] * 0 + rank
        gathered = agg.all_gather_matmul(shard, torch.eye(32).to(x), workspace)
        same(gathered, torch.arange(4).to(x)[:, None].expand(4, 32))


CHECKS = (experts_agree_with_mixtrals_block_on_ranks_of_uneven_loads,)
