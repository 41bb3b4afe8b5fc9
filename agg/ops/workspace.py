"""The memory that the operators keep between calls."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Protocol, TypeVar

import torch

from agg.comm.fabric import Fabric
from agg.comm.symmetric import Symmetric
from agg.config.chunks import ceil_div
from agg.config.exchange_layout import (
    BUFFERS,
    MOST_CTAS,
    MOST_INBOX_BYTES,
    MOST_ROW_PARTS,
    SIGNAL_PAD_BYTES,
    SPARE_BYTES,
    Peer,
    PortableState,
    Role,
    State,
    flag_count,
)
from agg.config.names import SCALE_BYTES
from agg.config.options import LaunchOptions
from agg.config.problem import Operator, Problem
from agg.config.shape import Shape
from agg.config.tiles import partial_sum_bytes
from agg.errors import BadInput
from agg.kernels.launch import Launch, words
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import Exchange
from agg.kernels.protocol.signals import AbortFlag
from agg.ops.buffer_turns import Turn
from agg.ops.parameters import abort_flag_of, link_of
from agg.ops.warm_launches import WarmLaunches

TORCH_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "fp8-tensor": torch.float8_e4m3fn,
}
# Prepared launches that a workspace keeps: enough for every layer of a large model, with either buffer.
_MOST_LAUNCHES = 2048
# Of each part of the symmetric memory.
_ALIGNMENT_BYTES = 256

T = TypeVar("T")


class Recent(dict[Hashable, T]):
    """Holds at most `most` values, and forgets the oldest first."""

    def __init__(self, most: int) -> None:
        self._most = most

    def remember(self, key: Hashable, value: T) -> T:
        if len(self) >= self._most:
            del self[next(iter(self))]
        self[key] = value
        return value


@dataclass(frozen=True)
class Launched:
    """CTAs by the role that they took first, as the kernel counted them."""

    comm_ctas: int
    intra_ctas: int
    inter_ctas: int
    compute_ctas: int


class Attached(Protocol):
    """Memory that an operator adds to a workspace when it first needs it."""

    def check(self) -> None:
        """Raise what a kernel has found wrong with its input, once."""

    def close(self) -> None:
        """Collective."""


class Workspace:
    """Serves any M up to `max_rows`, one call at a time. Making and closing it are collective.

    It has two large buffers, which calls take in turn and the peers push to: the gathered A, or the partial sums of
    a reduce-scatter. The rows that travel are `k` wide, or `n`. Only with an `n` does it serve a reduce-scatter,
    and in FP8, whose partial sums are twice as wide as its rows of A, only with `scatters_fp8` too.
    """

    def __init__(
        self,
        fabric: Fabric,
        max_rows: int,
        k: int,
        dtype: torch.dtype,
        n: int | None = None,
        scatters_fp8: bool = False,
    ) -> None:
        self.fabric, self.max_rows, self.k, self.dtype = fabric, max_rows, k, dtype
        self.widths: Sequence[int] = sorted({k, n or k})
        self.is_fp8 = dtype.itemsize == 1
        self.out_dtype = torch.bfloat16 if self.is_fp8 else dtype
        self.scatters = n is not None and (scatters_fp8 or not self.is_fp8)
        row_bytes = self.widths[-1] * (self.out_dtype if self.scatters else dtype).itemsize
        self.shard_bytes = max_rows // fabric.world * row_bytes
        self.agreed: dict[Hashable, LaunchOptions] = {}
        self.faster_unfused: set[Shape] = set()  # of all-gather + GEMM, as the tuning cache has said on first calls
        self.has_gathered = self.closed = False
        self.launches = Recent[Launch](_MOST_LAUNCHES)
        self.warm: WarmLaunches | None = None
        self._for_transposes: Workspace | None = None
        self.turn = Turn()
        self.attached: dict[Hashable, Attached] = {}
        self.state = torch.zeros(PortableState.WORDS.value, dtype=torch.int32, device=fabric.device)
        self.row_squares = torch.zeros(MOST_ROW_PARTS, dtype=torch.int64, device=fabric.device)
        scale_bytes = SCALE_BYTES if self.is_fp8 and not self.scatters else 0
        flags = flag_count(max_rows // fabric.world, fabric.world, row_bytes, self.scatters)
        if self.scatters:  # as in training, where Aᵀ is gathered too
            flags = max(flags, flag_count(self.widths[-1] // fabric.world, fabric.world, 2 * max_rows, False))
        spare_bytes = max(0, SPARE_BYTES - BUFFERS * (4 * flags + max_rows * scale_bytes))
        sum_bytes = min(partial_sum_bytes(self.shard_bytes), spare_bytes)
        self.partial_sums = torch.empty(sum_bytes // 4, dtype=torch.float32, device=fabric.device)
        self._allocate(max_rows * (row_bytes + scale_bytes), 4 * flags, spare_bytes - sum_bytes)

    def _allocate(self, buffer_bytes: int, flag_bytes: int, spare_bytes: int) -> None:
        """One symmetric allocation: both buffers with their flags and inboxes, `started`, and the signal pad."""
        fabric = self.fabric
        inbox = min(buffer_bytes, MOST_INBOX_BYTES, spare_bytes // BUFFERS) if self.scatters else 0
        parts = [buffer_bytes] * BUFFERS + [flag_bytes] * BUFFERS + [inbox] * BUFFERS + [SIGNAL_PAD_BYTES] * 2
        sizes = [ceil_div(size, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for size in parts]
        starts = [sum(sizes[:part]) for part in range(len(sizes))]
        emulated = fabric.emulated_memory(sizes[0])
        self._memory = memory = fabric.zeroed(sum(sizes), first_byte=starts[BUFFERS])
        local = memory.local.split(sizes)
        self.addresses: list[int] = memory.addresses.tolist()  # of each rank's first buffer, for the host
        self.buffers, self.flags = local[:BUFFERS], [words(flags) for flags in local[BUFFERS : 2 * BUFFERS]]
        self.inboxes, self.started = local[2 * BUFFERS : -2], words(local[-2])
        # The first buffer, which the baselines use too.
        self.buffer = Symmetric(local[0], memory.addresses, memory.mapped, emulated)
        self.signal_pad = Symmetric(local[-1], memory.addresses + starts[-1] + 4 * fabric.local_rank)
        landings = *range(BUFFERS), *range(2 * BUFFERS, 3 * BUFFERS)
        offsets = [[starts[part], starts[BUFFERS + part % BUFFERS], starts[-2], 0] for part in landings]
        # By buffer, rank of the node and `Peer`. The inboxes follow, as two more buffers with the same flags.
        self.peers = memory.addresses[None, :, None] + memory.addresses.new_tensor(offsets)[:, None, :]
        self._peers_on_host = None
        if self.scatters and emulated is not None and emulated.device != memory.local.device:
            self._peers_on_host = self.peers.clone()
            self._peers_on_host[:, :, Peer.DATA.value] = emulated.data_ptr()
            self.inboxes = tuple(inbox[:0] for inbox in self.inboxes)  # they would not cross the link
        self.network = fabric.network(self.buffer)

    @property
    def size_bytes(self) -> int:
        network = (self.network.table, self.network.signals.local) if self.network else ()
        own = self.state, self.partial_sums, self.row_squares, self.peers
        return sum(held.nbytes for held in (*own, self._memory.local, *network))

    def room_for_parts(self, options: LaunchOptions) -> int:
        """Of split tiles. Once A has gigabytes, its flags leave room for fewer than the options may ask for."""
        return len(self.partial_sums) // (options.block_m * options.block_n)

    def split_tiles(self, options: LaunchOptions, tiles: int) -> int:
        return min(options.split_tiles, tiles, self.room_for_parts(options) // options.split_parts)

    def for_transposes(self) -> "Workspace":
        """The same buffers and turns, for a gather of Aᵀ. Only this one is ever closed."""
        if self._for_transposes is None:
            view = self._for_transposes = copy.copy(self)
            view.max_rows, view.widths, view._for_transposes = self.widths[-1], range(1, self.max_rows + 1), None
            view.agreed, view.launches, view.warm = {}, Recent(_MOST_LAUNCHES), None
        return self._for_transposes

    def wiring(
        self, buffer: int, rows_per_rank: int, scatters: bool = False, inbox: bool = False
    ) -> tuple[Exchange, AbortFlag, EmulatedLink | None]:
        """A kernel's first arguments. Where the emulated peers are in host memory, a reduce-scatter lands there."""
        fabric, data, peers, emulated = self.fabric, self.buffers[buffer], self.peers, self.buffer.emulated
        if inbox:
            data, peers = self.inboxes[buffer], peers[BUFFERS:]
        elif scatters and emulated is not None and self._peers_on_host is not None:
            data, peers = emulated, self._peers_on_host
        exchange = Exchange(
            state=self.state, buffer=buffer, data=words(data), flags=self.flags[buffer], started=self.started,
            peers=peers[buffer], rank=fabric.rank, world=fabric.world, rows_per_rank=rows_per_rank,
            emulated=None if emulated is None else words(emulated),
        )  # fmt: skip
        return exchange, abort_flag_of(fabric), link_of(fabric)

    def gathered(self, m: int, width: int | None = None, buffer: int | None = None) -> torch.Tensor:
        """The gathered A of a call with `m` rows, by default the latest. It is valid until the next call."""
        return self._rows(m, width or self.k, self.dtype, self.turn.buffer if buffer is None else buffer)

    def partials(self, m: int, n: int, buffer: int) -> torch.Tensor:
        """A buffer as partial sums."""
        return self._rows(m, n, self.out_dtype, buffer)

    def _rows(self, m: int, width: int, dtype: torch.dtype, buffer: int) -> torch.Tensor:
        return self.buffers[buffer][: m * width * dtype.itemsize].view(dtype).view(m, width)

    def problem(self, operator: Operator, shape: Shape) -> Problem:
        fabric = self.fabric
        dtype = next(name for name, dtype in TORCH_DTYPES.items() if dtype == self.dtype)
        return Problem(operator, shape, dtype, fabric.world, fabric.placement, fabric.link, fabric.spec)

    def check(self) -> None:
        """Raise if the workspace is closed or one of its waits has expired."""
        if self.closed:
            raise BadInput("The workspace is closed. Make a new one.")
        self.fabric.abort_flag.check()

    def raise_reports(self) -> None:
        """Of bad input that a kernel has found by now. The workspace goes on serving."""
        for attached in self.attached.values():
            attached.check()

    def launched(self) -> Launched:
        """Of the latest call, which this waits for."""
        roles = self._roles()
        intra_ctas, inter_ctas, compute_ctas = (
            int((roles == role.value).sum()) for role in (Role.INTRA, Role.INTER, Role.COMPUTE)
        )
        return Launched(intra_ctas + inter_ctas, intra_ctas, inter_ctas, compute_ctas)

    def put_bytes(self) -> int:
        """What the latest call sent to other nodes, as the kernel counted it."""
        served = self._roles() == Role.INTER.value
        rows = self.state[PortableState.ROWS_PUT.value :].cpu()[served]
        return int(rows.sum()) * self.k * self.dtype.itemsize

    def _roles(self) -> torch.Tensor:
        """Per CTA, its `Role` in the latest call. A CTA that only an earlier call had gets another number."""
        self.fabric.synchronize()
        state = self.state.cpu()
        return state[State.ROLES.value :][:MOST_CTAS] ^ (state[State.EPOCH.value] << 2)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.launches.clear()
            while self.attached:
                self.attached.popitem()[1].close()
            self.warm = self._for_transposes = None
            if self.network:
                self.fabric.free(self.network.signals)
            self.fabric.free(self._memory)

    def __enter__(self) -> "Workspace":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        # After an error the ranks may be out of step, and a collective call could hang.
        if error is None:
            self.close()
