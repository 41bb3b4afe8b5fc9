"""The registry is all that planning knows of an operator."""

from dataclasses import replace

import pytest

from agg.config.shape import Shape
from agg.errors import BadInput
from agg.ops.registry import OPERATORS, operator_of
from tests.benchmark.plan.planning import plan


def test_an_entry_under_a_new_name_plans_as_the_one_that_it_copies(monkeypatch):
    monkeypatch.setitem(OPERATORS, "other", replace(OPERATORS["gemm-rs"], name="other", title="The other"))
    request = {"shapes": ["8192"], "model": "llama3-8b", "tokens": ["4096"], "world": 8}
    ours, theirs = ([(row.shape, row.options) for row in plan(op=op, **request)] for op in ("other", "gemm-rs"))
    assert ours == theirs
    assert [shape for shape, _ in ours] == [(8192, 8192, 1024), (4096, 4096, 512), (4096, 4096, 1792)]
    with pytest.raises(BadInput, match="lockstep does not apply to The other"):
        plan(op="other", options={"lockstep": True}, **request)


def test_a_stored_row_of_an_unknown_operator_still_has_a_size():
    assert operator_of("from-a-later-release").travelling_bytes(Shape(4, 8, 16), "bf16") == 64
