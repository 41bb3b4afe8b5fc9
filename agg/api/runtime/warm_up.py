"""Taking a kind of call through every number of rows, on operands that stand in for the real ones."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from agg.api.runtime import turns
from agg.api.runtime.buffer_pool import BufferPool
from agg.api.runtime.meetings import Meetings
from agg.api.runtime.turns import Prepared, Turns
from agg.comm.fabric import Fabric
from agg.config.backends import COPY_ENGINE, ONE_SHOT
from agg.config.options import KernelOptions, given_for
from agg.errors import BadInput
from agg.ops.ag_gemm.launch import prepare_all_gather_gemm
from agg.ops.gemm_ar.epilogue import PLAIN_SUM, AfterSum
from agg.ops.gemm_ar.launch import prepare_gemm_all_reduce
from agg.ops.gemm_rs.launch import prepare_gemm_reduce_scatter
from agg.ops.operands import Scales
from agg.ops.warm_launches import WarmLaunches
from agg.ops.workspace import Workspace as Buffers

Rehearsal = Callable[[Buffers, Tensor, KernelOptions], None]


class _Call(NamedTuple):
    buffers: Buffers
    rehearse: Rehearsal
    weight: Tensor
    options: KernelOptions


class WarmUp:
    """A workspace's warm-ups, each of which is collective."""

    def __init__(self, fabric: Fabric, order: Turns, pool: BufferPool, meetings: Meetings) -> None:
        self._fabric, self._turns, self._pool, self._meetings = fabric, order, pool, meetings
        self.is_listening = False  # to the calls of an example, which then `note` themselves
        self._noted: list[_Call] = []

    def note(self, buffers: Buffers, rehearse: Rehearsal, weight: Tensor, options: KernelOptions) -> None:
        self._noted.append(_Call(buffers, rehearse, weight, options))

    def for_weights(self, weights: Iterable[Tensor], options: KernelOptions) -> list[tuple[str, Tensor]]:
        """Returns the name of each function that it has prepared, with a weight of each shape that it takes."""
        buffers = self._pool.latest
        pairs = [(name, weight) for weight in weights for name in _functions_that_fit(buffers, weight, options)]
        self._rehearse(_Call(buffers, _REHEARSALS[name], weight, options) for name, weight in pairs)
        return list({(name, weight.shape): (name, weight) for name, weight in pairs}.values())

    def like(self, example: Callable[[], object], grow_to_rows: int | None = None) -> None:
        self.is_listening = True
        try:
            example()
        finally:
            self.is_listening, calls, self._noted = False, self._noted, []
        if not calls:
            raise BadInput("The function made no fused call on this workspace. Pass one that does.")
        self._rehearse(calls, grow_to_rows)
        example()  # so that the user's first call is not the first to take the prepared way

    def _rehearse(self, calls: Iterable[_Call], grow_to_rows: int | None = None) -> None:
        def prepare() -> Prepared:
            with torch.no_grad():
                for taken, rehearse, weight, options in calls:
                    if grow_to_rows:
                        self._pool.room(grow_to_rows, taken.k, taken.dtype)
                    for buffers in self._pool.like(taken):
                        rehearse(buffers, weight, options)
            prepared = sum(len(buffers.warm or ()) for buffers in self._pool.held)
            self._fabric.bootstrap.require_same({"the number of calls": prepared}, "warm-ups")
            self._meetings.is_warm = True
            return lambda: None, None, 0, None

        self._turns.take(turns.WARM_UP, torch.Size([0]), prepare)


def _functions_that_fit(buffers: Buffers, weight: Tensor, options: KernelOptions) -> list[str]:
    """Those that can take this weight and mechanism."""
    (n, k), one_node = weight.shape, buffers.fabric.nodes == 1
    reduces = one_node and given_for(options, buffers.fabric.spec.arch).get("mechanism") != COPY_ENGINE
    fits = {
        "all_gather_matmul": k in buffers.widths and (one_node or not buffers.is_fp8),
        "matmul_reduce_scatter": n in buffers.widths and reduces,
        "matmul_all_reduce": n in buffers.widths and reduces and not buffers.is_fp8,
    }
    return [name for name, fitting in fits.items() if fitting]


def rehearse_gather(buffers: Buffers, weight: Tensor, options: KernelOptions) -> None:
    _rehearse_product(prepare_all_gather_gemm, buffers, weight, options, 1, buffers.fabric.world)


def rehearse_scatter(buffers: Buffers, weight: Tensor, options: KernelOptions) -> None:
    _rehearse_product(prepare_gemm_reduce_scatter, buffers, weight, options, buffers.fabric.world, 1)


def _rehearse_product(
    prepare: Callable[..., object],
    buffers: Buffers,
    weight: Tensor,
    options: KernelOptions,
    shards_in: int,
    shards_out: int,
) -> None:
    (n, k), most = weight.shape, buffers.max_rows // buffers.fabric.world
    a, out = weight.new_empty(shards_in * most, k), weight.new_empty(shards_out * most, n, dtype=buffers.out_dtype)

    def prepare_rows(rows: int) -> None:
        for scales in _scales(by_row, by_column, shards_in * rows) if buffers.is_fp8 else [None]:
            prepare(a[: shards_in * rows], weight, out[: shards_out * rows], buffers, options, scales)

    by_row, by_column = (weight.new_empty(count, dtype=torch.float32) for count in (len(a), n))
    _fill(buffers, most, prepare_rows)


def _scales(by_row: Tensor, by_column: Tensor, rows: int) -> Iterator[Scales]:
    """Each is one value, or one per row."""
    return itertools.starmap(Scales, itertools.product((by_row[:1], by_row[:rows]), (by_column[:1], by_column)))


def rehearse_all_reduce(
    buffers: Buffers, weight: Tensor, options: KernelOptions, after: AfterSum = PLAIN_SUM
) -> None:
    """`after` says only which operands there are."""
    (n, k), fabric = weight.shape, buffers.fabric
    one_shot = given_for(options, fabric.spec.arch).get("algorithm") == ONE_SHOT
    most = buffers.max_rows // fabric.world * (1 if one_shot else fabric.world)
    a, out = weight.new_empty(most, k), weight.new_empty(most, n)
    extras = {name: torch.empty_like(out if one.dim() == 2 else out[0]) for name, one in after.tensors.items()}

    def prepare_rows(rows: int) -> None:
        own = {name: one[:rows] if one.dim() == 2 else one for name, one in extras.items()}
        prepare_gemm_all_reduce(a[:rows], weight, out[:rows], buffers, options, AfterSum(eps=after.eps, **own))

    _fill(buffers, most, prepare_rows)


_REHEARSALS: dict[str, Rehearsal] = {
    "all_gather_matmul": rehearse_gather,
    "matmul_reduce_scatter": rehearse_scatter,
    "matmul_all_reduce": rehearse_all_reduce,
}


def _fill(buffers: Buffers, most: int, prepare_rows: Callable[[int], None]) -> None:
    """Every layer of a model has the same kinds of call, so all but the first layer's end at once."""
    warm = buffers.warm = WarmLaunches(buffers.turn) if buffers.warm is None else buffers.warm
    warm.is_filling, known = True, len(warm)
    try:
        for rows in range(1, most + 1):
            prepare_rows(rows)
            if len(warm) == known:
                break
    except BaseException:
        buffers.warm = None  # or a second attempt would take the part for the whole
        raise
    finally:
        warm.is_filling = False
