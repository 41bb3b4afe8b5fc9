"""The memory that the operators keep between calls."""

from collections.abc import Hashable
from dataclasses import dataclass
from types import TracebackType

import torch

from agg.comm.fabric import Fabric
from agg.config.chunks import MAX_SEGMENTS, STEP_BYTES, ceil_div
from agg.config.names import SCALE_BYTES
from agg.config.options import LaunchOptions
from agg.config.problem import Operator, Problem
from agg.config.shape import Shape
from agg.config.tiles import LEAST_SCATTER_EDGE, TILE_EDGES, partial_sum_bytes
from agg.errors import BadInput
from agg.kernels.launch import Launch
from agg.kernels.protocol import call as protocol

TORCH_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "fp8-tensor": torch.float8_e4m3fn,
}
# Prepared launches that a workspace keeps: enough for every layer of a large model.
_MOST_LAUNCHES = 1024


@dataclass(frozen=True)
class Launched:
    """CTAs by the role that they took first, as the kernel counted them."""

    comm_ctas: int
    intra_ctas: int
    inter_ctas: int
    compute_ctas: int


class Workspace:
    """Serves any M up to `max_rows`, one call at a time. Making and closing it are collective.

    It has one large buffer, which the peers pull from: the gathered A, or the partial sums of a reduce-scatter.
    The rows that travel are `k` wide, or `n`. Only with an `n` does it serve a reduce-scatter.
    """

    def __init__(self, fabric: Fabric, max_rows: int, k: int, dtype: torch.dtype, n: int | None = None) -> None:
        self.fabric, self.max_rows, self.k, self.dtype = fabric, max_rows, k, dtype
        self.widths, self.is_fp8 = sorted({k, n or k}), dtype.itemsize == 1
        self.out_dtype = torch.bfloat16 if self.is_fp8 else dtype
        row_bytes = self.widths[-1] * dtype.itemsize
        self.shard_bytes = max_rows // fabric.world * row_bytes
        self.agreed: dict[Hashable, LaunchOptions] = {}
        self.has_gathered = self.closed = False
        self.launches: dict[Hashable, Launch] = {}
        segments = min(MAX_SEGMENTS, ceil_div(row_bytes, STEP_BYTES))
        slots = protocol.ROWS_ARRIVED.value + ceil_div(max_rows, TILE_EDGES[0]) * segments
        self.state = torch.zeros(slots, dtype=torch.int32, device=fabric.device)
        self.partial_sums = torch.empty(
            partial_sum_bytes(self.shard_bytes) // 4, dtype=torch.float32, device=fabric.device
        )
        self.buffer = fabric.allocate(max_rows * (row_bytes + (SCALE_BYTES if self.is_fp8 else 0)))
        self.signal_pad = fabric.signal_pad()
        self.network = fabric.network(self.buffer)
        cells = ceil_div(max_rows // fabric.world, LEAST_SCATTER_EDGE) * ceil_div(
            self.widths[-1], LEAST_SCATTER_EDGE
        )
        self.tile_flags = fabric.flags(4 * cells * fabric.world, 4) if n else None

    @property
    def size_bytes(self) -> int:
        held = (
            self.state,
            self.partial_sums,
            self.buffer.local,
            self.buffer.addresses,
            self.signal_pad.local,
            self.signal_pad.addresses,
            *((self.network.table, self.network.signals.local) if self.network else ()),
            *((self.tile_flags.local,) if self.tile_flags else ()),
        )
        return sum(tensor.nbytes for tensor in held)

    def gathered(self, m: int, width: int | None = None) -> torch.Tensor:
        """The gathered A of a call with `m` rows, valid until the next call."""
        width = width or self.k
        return self.buffer.local[: m * width * self.dtype.itemsize].view(self.dtype).view(m, width)

    def problem(self, operator: Operator, shape: Shape) -> Problem:
        fabric = self.fabric
        dtype = next(name for name, dtype in TORCH_DTYPES.items() if dtype == self.dtype)
        return Problem(operator, shape, dtype, fabric.world, fabric.placement, fabric.link, fabric.spec)

    def remember(self, key: Hashable, launch: Launch) -> Launch:
        if len(self.launches) >= _MOST_LAUNCHES:
            del self.launches[next(iter(self.launches))]
        self.launches[key] = launch
        return launch

    def check(self) -> None:
        """Raise if the workspace is closed or one of its waits has expired."""
        if self.closed:
            raise BadInput("The workspace is closed. Make a new one.")
        self.fabric.abort_flag.check()

    def launched(self) -> Launched:
        """Of the latest call, which this waits for."""
        roles = (protocol.INTRA_ROLE, protocol.INTER_ROLE, protocol.COMPUTE_ROLE)
        intra_ctas, inter_ctas, compute_ctas = (self._counted(role.value) for role in roles)
        return Launched(intra_ctas + inter_ctas, intra_ctas, inter_ctas, compute_ctas)

    def put_bytes(self) -> int:
        """What the latest call sent to other nodes, as the kernel counted it."""
        return self._counted(protocol.ROWS_PUT.value) * self.k * self.dtype.itemsize

    def _counted(self, what: int) -> int:
        self.fabric.synchronize()
        return int(self.state[protocol.LAUNCHED.value + what])

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.launches.clear()
            if self.tile_flags:
                self.fabric.free(self.tile_flags)
            if self.network:
                self.fabric.free(self.network.signals)
            self.fabric.free(self.signal_pad)
            self.fabric.free(self.buffer)

    def __enter__(self) -> "Workspace":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        # After an error the ranks may be out of step, and a collective call could hang.
        if error is None:
            self.close()
