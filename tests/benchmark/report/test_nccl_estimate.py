from pathlib import Path

import pytest

from agg.benchmark.plan.nccl_log import NcclLog
from agg.benchmark.report.nccl_estimate import describe_estimates, estimate_nccl
from tests.benchmark.records.samples import make_row

NVLINK = {"link": "nvlink4", "link_bytes_per_s": 370e9, "n": 1024, "k": 1024}
LOG = NcclLog(Path("home/mine.log"), "all_gather", 8, (2**20, 2**22), (30e9, 60e9), ((2**20, 30), (2**22, 60)))


def collective_us(mib, logs=(), **changes):
    """`gemm` takes 1 ms."""
    estimate = estimate_nccl(make_row(m=int(mib * 512), **NVLINK | changes), logs)
    return estimate and (estimate.ms - 1) * 1000


@pytest.mark.parametrize(
    ("mib", "changes", "expected_us"),
    [
        (1, {}, 17.1),
        (2.5, {}, (17.1 + 33.4) / 2),
        (16, {"op": "gemm-rs"}, 69.7),
        # 7/8 of 16 MiB more take 39.7 µs at 370 GB/s.
        (32, {}, 68.9 + 39.7),
        # Two ranks move 1/2 and not 7/8 of 16 MiB.
        (16, {"world": 2}, 68.9 - 39.7 + 22.7),
    ],
)
def test_the_published_curve_is_followed_and_then_the_links_rate(mib, changes, expected_us):
    assert collective_us(mib, **changes) == pytest.approx(expected_us, abs=0.1)


def test_a_log_serves_its_own_collective_and_world_size():
    assert collective_us(2, [LOG]) == pytest.approx(40)
    assert collective_us(20, [LOG]) == pytest.approx(60 + 39.7, abs=0.1)
    assert collective_us(1, [LOG], op="gemm-rs") == pytest.approx(14.6)
    assert collective_us(1, [LOG], world=4) == collective_us(1, world=4)


@pytest.mark.parametrize("changes", [{"placement": "gpus"}, {"link": "host"}, {"nodes": 2}, {"status": "failed"}])
def test_there_is_none_where_nccl_was_timed_or_the_curve_does_not_hold(changes):
    assert collective_us(1, **changes) is None


def test_the_description_says_estimate_and_names_each_source():
    [text] = describe_estimates([make_row(**NVLINK), make_row(**NVLINK, world=2)], [LOG])
    assert all(part in text for part in ("is an estimate", "from mine.log or", "aiconfigurator", "fewer ranks"))
