"""What a whole layer of experts takes. Its options are those of its first launch, the dispatch."""

from dataclasses import replace

from agg.ops.dispatch_gemm.rules import DISPATCH_GEMM

MOE = replace(DISPATCH_GEMM, name="moe", title="a layer of experts", combines=True)
