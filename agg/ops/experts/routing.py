"""The memory in which a dispatch sorts its tokens, and from which a combine sends them back."""

from functools import cached_property

import torch
import triton

from agg.comm.out_of_memory import sharing_lack_of_memory
from agg.config.chunks import ceil_div
from agg.config.exchange_layout import BUFFERS
from agg.config.experts import MAX_TOKENS, NO_EXPERT, PANEL_COLUMNS, Experts
from agg.config.options import LaunchOptions
from agg.config.problem import Operator, Problem
from agg.config.shape import Shape
from agg.errors import BadInput
from agg.kernels.launch import Constants, constants_for
from agg.kernels.portable.moe.signals import PANELS
from agg.kernels.portable.moe.tables import Mailbox, Tables
from agg.ops.operands import check_width
from agg.ops.workspace import Workspace

_WARP_LANES = 32


class Routing:
    """For tokens that are `hidden` wide. It holds the worst routing there is, so that no token is ever dropped."""

    def __init__(self, workspace: Workspace, experts: Experts, hidden: int) -> None:
        self.workspace, self.experts, self.hidden = workspace, experts, hidden
        fabric = self.fabric = workspace.fabric
        self.own_experts, self.rows_per_rank = experts.total // fabric.world, workspace.max_rows // fabric.world
        slots = self.rows_per_rank * fabric.world
        self.most_rows, self.panels = experts.most_rows(slots), ceil_div(hidden, PANEL_COLUMNS)
        self.expert_lanes = max(_WARP_LANES, triton.next_power_of_2(self.own_experts))
        self._activations: dict[int, torch.Tensor] = {}
        self.report = torch.zeros(3, dtype=torch.int64, device="cpu", pin_memory=fabric.device.type == "cuda")
        self._report_view = self.report.numpy()
        self.offsets = self._zeros(self.own_experts + 1)
        counters = self._zeros(PANELS.value + 2 * self.panels)
        with sharing_lack_of_memory(fabric.bootstrap):
            self.tables = Tables(
                counters=counters, counter_words=len(counters), experts=self.own_experts,
                hidden_vectors=hidden // 8, offsets=self.offsets, entries=self._zeros(self.most_rows, torch.int64),
                repeated=self._zeros(1 + slots), to_send=self._zeros(fabric.world + slots),
                reached=self._zeros(self.rows_per_rank, torch.int64),
            )  # fmt: skip
            size_bytes = experts.mailbox_bytes(slots, fabric.world)
            self._memory = memory = fabric.zeroed(BUFFERS * size_bytes)
        self.mailboxes = [
            Mailbox(own.view(torch.int64), memory.addresses + buffer * size_bytes)
            for buffer, own in enumerate(memory.local.split(size_bytes))
        ]

    def _zeros(self, size: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.zeros(size, dtype=dtype, device=self.fabric.device)

    def _rows(self, rows: int, width: int) -> torch.Tensor:
        """An interpreted tile would compute with what lay in rows past its last, and NumPy would warn of it."""
        make = torch.empty if self.fabric.device.type == "cuda" else torch.zeros
        return make(rows, width, dtype=self.workspace.dtype, device=self.fabric.device)

    @cached_property
    def token_rows(self) -> torch.Tensor:
        """Where a dispatch on sm90 lines up its rows, and a combine keeps those of a token with several."""
        return self._rows(self.most_rows, self.hidden)

    @cached_property
    def row_flags(self) -> torch.Tensor:
        return self._zeros(self.most_rows)

    def activations(self, width: int) -> torch.Tensor:
        """Between the two launches of a whole layer. All layers of this width share them."""
        if width not in self._activations:
            self._activations[width] = self._rows(self.most_rows, width)
        return self._activations[width]

    def combined(self) -> torch.Tensor:
        """Where the peers are emulated, what the latest combine sent for each token of each of them."""
        world = self.fabric.world
        rows = self.workspace.partials(world * self.rows_per_rank, self.hidden, self.workspace.turn.buffer)
        return rows.view(world, self.rows_per_rank, self.hidden)

    def problem(self, operator: Operator, tokens: int, width: int) -> Problem:
        """As if every rank had this many tokens."""
        shape = Shape(max(1, tokens) * self.fabric.world, width, self.hidden)
        return self.workspace.problem(operator, shape)._replace(experts=self.experts)

    def most_blocks(self, options: LaunchOptions) -> int:
        return self.most_rows // options.block_m + self.own_experts

    def constants(self, options: LaunchOptions, **fields: int) -> Constants:
        return constants_for(
            self.fabric.spec, block_m=options.block_m, block_n=options.block_n, block_k=options.block_k,
            top_k=self.experts.top_k, choice_lanes=triton.next_power_of_2(self.experts.top_k),
            expert_lanes=self.expert_lanes, list_lanes=max(_WARP_LANES, triton.next_power_of_2(self.experts.total)),
            warps=options.num_warps, **fields,
        )._replace(bulk_copy=False)  # fmt: skip

    def check(self) -> None:
        """Raise a bad id that a dispatch has found since the last look. Does not wait for the device."""
        if self._report_view[0]:
            _, token, expert_id = self._report_view.tolist()
            self._report_view[0] = 0
            raise BadInput(
                f"expert_ids holds {expert_id} for token {token} of rank {self.fabric.rank}, whose result is NaN. "
                f"Use 0 to {self.experts.total - 1}, or {NO_EXPERT} for no expert."
            )

    def close(self) -> None:
        self.fabric.free(self._memory)


def routing_of(workspace: Workspace, experts: Experts, hidden: int | None = None) -> Routing:
    """Collective the first time. `hidden` is one of the workspace's widths, by default its `k`."""
    workspace.check()
    key = experts, hidden or workspace.k
    if key not in workspace.attached:
        experts.check(workspace.fabric.world)
        check_width(f"The tokens have {key[1]} columns", key[1], workspace)
        if workspace.max_rows > MAX_TOKENS:
            raise BadInput(
                f"The workspace has max_rows = {workspace.max_rows}. For experts use at most {MAX_TOKENS}."
            )
        workspace.attached[key] = Routing(workspace, *key)
    routing = workspace.attached[key]
    assert isinstance(routing, Routing)
    return routing
