"""A rule for sm90's defaults that is plain enough to work by hand, for tests of what is done with its values."""

import pytest

from agg.config.backends import SM90
from agg.config.names import operand_bytes
from agg.ops.registry import OPERATORS


def plain_defaults(problem, given):
    mechanism, block_m = given.get("mechanism", "warps"), given.get("block_m", 128)
    tile = {"block_m": block_m, "block_n": 128, "block_k": 128 // operand_bytes(problem.dtype)}
    split = {"mechanism": mechanism, "num_comm_sms": 8 if mechanism == "sms" else 0, "rejoin": True}
    chunk = {} if "chunk_kib" in problem.gemm.unused_options else {"chunk_kib": 32}
    return tile | split | chunk | {"group_m": 8, "num_stages": 4, "num_warps": block_m // 16}


@pytest.fixture(autouse=True)
def plain_rule(monkeypatch):
    for name in ("ag-gemm", "gemm-rs"):
        monkeypatch.setitem(OPERATORS[name].gemm.defaults, SM90, plain_defaults)
