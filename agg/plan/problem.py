"""All that the best options depend on."""

from typing import Any, NamedTuple

from agg.errors import BadInput
from agg.plan.device import FP8_ARCH, DeviceSpec
from agg.plan.links import Link
from agg.plan.names import operand_bytes
from agg.plan.operators import OPERATORS, gemm_of
from agg.plan.options import LaunchOptions
from agg.plan.shapes import Shape

_LEAST_FP8_STEP = 32


class Problem(NamedTuple):
    op: str
    shape: Shape
    dtype: str
    world: int
    placement: str
    link: Link
    device: DeviceSpec  # one rank's part

    @property
    def shard_bytes(self) -> int:
        return self.shape.gathered_bytes(self.op, self.dtype) // self.world

    @property
    def is_fp8(self) -> bool:
        return operand_bytes(self.dtype) == 1

    def check_supported(self) -> None:
        operator = OPERATORS[self.op]
        if self.is_fp8 and not operator.takes_fp8:
            raise BadInput("FP8 is for all-gather + GEMM only. Use bf16 or fp16.")
        if self.is_fp8 and self.device.arch < FP8_ARCH:
            raise BadInput(f"{self.device.name} is sm_{self.device.arch}, and FP8 needs sm_{FP8_ARCH}. Use bf16.")
        if self.link.nodes > 1 and (self.is_fp8 or not operator.spans_nodes):
            what = "FP8" if self.is_fp8 else operator.title
            raise BadInput(f"{what} works within one node, and these ranks are on {self.link.nodes}. Use one node.")

    def check(self, options: LaunchOptions, room_bytes: int | None = None) -> None:
        """`room_bytes` is the largest shard of the workspace, by default this problem's own."""
        self.check_supported()
        options.check(self.device, room_bytes or self.shard_bytes, self.link.nodes, operand_bytes(self.dtype))
        if self.is_fp8 and options.block_k < _LEAST_FP8_STEP:
            raise BadInput(f"block_k = {options.block_k} is too small for FP8. Use {_LEAST_FP8_STEP} or more.")
        if options.fast_accum and not self.is_fp8:
            raise BadInput("fast_accum is for FP8. Leave it out, or use --dtype fp8.")
        title, gemm = OPERATORS[self.op].title, gemm_of(self.op)
        if min(options.block_m, options.block_n) < gemm.least_tile_edge:
            raise BadInput(f"{title} needs a block_m and block_n of {gemm.least_tile_edge} or more.")
        for name, value in gemm.unused_options.items():
            if getattr(options, name) != value:
                raise BadInput(f"{name} does not apply to {title}. Leave it out.")


class Winner(NamedTuple):
    """What a search found for a problem."""

    options: dict[str, Any]
    searched: list[str]  # those of them that it set; the others followed as defaults
