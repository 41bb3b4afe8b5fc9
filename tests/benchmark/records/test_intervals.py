import random

import pytest

from agg.benchmark.records.flags import find_flags
from agg.benchmark.records.intervals import median_interval
from agg.benchmark.records.results import GpuState, RowMethod, Timing
from tests.benchmark.records.samples import make_row, sampled_row


@pytest.mark.parametrize(
    ("count", "ranks"), [(1, (1, 1)), (6, (1, 6)), (10, (2, 9)), (20, (6, 15)), (100, (40, 61))]
)
def test_the_interval_has_the_ranks_of_the_binomial_tables(count, ranks):
    assert median_interval(range(count, 0, -1)) == ranks


def test_the_interval_holds_the_true_median_of_skewed_times_19_times_in_20():
    draw = random.Random(0)
    intervals = [median_interval([draw.lognormvariate(0, 1) for _ in range(50)]) for _ in range(1000)]
    assert 940 <= sum(low <= 1 <= high for low, high in intervals) <= 985


def at_clocks(**clocks_mhz):
    return make_row(timings={impl: Timing(median_ms=1, sm_clock_mhz=mhz) for impl, mhz in clocks_mhz.items()})


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        (sampled_row(1.0, spread=0.05), []),
        (sampled_row(1.0, spread=0.2), ["noisy"]),
        (sampled_row(1.0, method=RowMethod(warmup_end="budget")), ["unsteady"]),
        (sampled_row(1.0, gpu_states=[GpuState(rank=0, throttle_reasons=["power cap"])]), ["throttled"]),
        (at_clocks(fused=1400, gemm=1430, gather=1980), []),
        (at_clocks(fused=1400, gemm=1500), ["clocks differ"]),
    ],
)
def test_what_is_flagged(row, flags):
    assert find_flags(row) == flags
