"""The cautions that a measured row may carry."""

from agg.benchmark.records.results import GATHERS, Row

_NOISY_ERROR = 0.02
_CLOCKS_DIFFER = 0.03


def _rival_clocks_mhz(row: Row) -> list[float]:
    """Beside a GEMM a gather is left out: it draws little power, and its time hardly follows the clock."""
    timings = (row.timings or {}).items()
    return [
        timing.sm_clock_mhz
        for impl, timing in timings
        if timing.sm_clock_mhz and (impl not in GATHERS or row.op == "gather")
    ]


def throttle_reasons(row: Row) -> list[str]:
    return sorted({reason for state in row.gpu_states or [] for reason in state.throttle_reasons or []})


def find_flags(row: Row) -> list[str]:
    clocks_mhz = _rival_clocks_mhz(row)
    found = {
        "noisy": any((timing.error or 0) > _NOISY_ERROR for timing in (row.timings or {}).values()),
        "unsteady": row.method.warmup_end == "budget",
        "clocks differ": clocks_mhz and max(clocks_mhz) > min(clocks_mhz) * (1 + _CLOCKS_DIFFER),
        "throttled": throttle_reasons(row),
    }
    return [flag for flag, holds in found.items() if holds]
