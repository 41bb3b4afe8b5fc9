"""The memory that the all-gather operators keep between calls."""

from collections.abc import Hashable
from dataclasses import dataclass
from types import TracebackType

import torch

from agg.errors import BadInput
from agg.fabric.base import Fabric
from agg.kernels import protocol
from agg.kernels.launch import Launch
from agg.plan.chunks import MAX_SEGMENTS, STEP_BYTES, ceil_div
from agg.plan.problem import Problem
from agg.plan.shapes import Shape
from agg.plan.tiles import TILE_EDGES, partial_sum_bytes

TORCH_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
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

    The gathered A is the only large buffer: a rank's own rows of it are what its peers pull.
    """

    def __init__(self, fabric: Fabric, max_rows: int, k: int, dtype: torch.dtype) -> None:
        self.fabric, self.max_rows, self.k, self.dtype = fabric, max_rows, k, dtype
        self.shard_bytes = max_rows // fabric.world * k * dtype.itemsize
        self.closed = False
        self.launches: dict[Hashable, Launch] = {}
        segments = min(MAX_SEGMENTS, ceil_div(k * dtype.itemsize, STEP_BYTES))
        slots = protocol.ROWS_ARRIVED.value + ceil_div(max_rows, TILE_EDGES[0]) * segments
        self.state = torch.zeros(slots, dtype=torch.int32, device=fabric.device)
        self.partial_sums = torch.empty(
            partial_sum_bytes(self.shard_bytes) // 4, dtype=torch.float32, device=fabric.device
        )
        self.buffer = fabric.allocate(max_rows * k * dtype.itemsize)
        self.mailbox = fabric.mailbox()
        self.network = fabric.network(self.buffer)

    @property
    def size_bytes(self) -> int:
        held = (
            self.state,
            self.partial_sums,
            self.buffer.local,
            self.buffer.addresses,
            self.mailbox.local,
            self.mailbox.addresses,
            *((self.network.table, self.network.signals.local) if self.network else ()),
        )
        return sum(tensor.nbytes for tensor in held)

    def gathered(self, m: int) -> torch.Tensor:
        """The gathered A of a call with `m` rows, valid until the next call."""
        return self.buffer.local[: m * self.k * self.dtype.itemsize].view(self.dtype).view(m, self.k)

    def problem(self, op: str, shape: Shape) -> Problem:
        fabric = self.fabric
        dtype = next(name for name, dtype in TORCH_DTYPES.items() if dtype == self.dtype)
        return Problem(op, shape, dtype, fabric.world, fabric.placement, fabric.link, fabric.spec)

    def remember(self, key: Hashable, launch: Launch) -> Launch:
        if len(self.launches) >= _MOST_LAUNCHES:
            del self.launches[next(iter(self.launches))]
        self.launches[key] = launch
        return launch

    def check(self) -> None:
        """Raise if the workspace is closed or one of its waits has expired."""
        if self.closed:
            raise BadInput("The workspace is closed. Make a new one.")
        self.fabric.alarm.check()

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
            if self.network:
                self.fabric.free(self.network.signals)
            self.fabric.free(self.mailbox)
            self.fabric.free(self.buffer)

    def __enter__(self) -> "Workspace":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        # After an error the ranks may be out of step, and a collective call could hang.
        if error is None:
            self.close()
