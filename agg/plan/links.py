"""What carries the peers' shards."""

import math
import re
from dataclasses import dataclass

from agg.errors import BadInput

# NVLink 4 offers 450 GB/s per direction, of which an all-gather achieves about this much.
NVLINK4_BYTES_PER_S = 370e9
_PCIE5_BYTES_PER_S = 55e9
_RATE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([MmGgTt])([Bb])(?:/[sS]|ps)")
_UNITS = {"M": 1e6, "G": 1e9, "T": 1e12}


@dataclass(frozen=True)
class Link:
    name: str
    paced_bytes_per_s: float | None = None

    @property
    def expected_bytes_per_s(self) -> float:
        """What the defaults plan for. Between real GPUs that is NVLink 4."""
        unpaced = {"p2p": NVLINK4_BYTES_PER_S, "host": _PCIE5_BYTES_PER_S}
        return self.paced_bytes_per_s or unpaced.get(self.name, math.inf)


# `gpus` uses whatever joins the GPUs; ranks that share one device have no link.
_FIXED_LINKS = {"gpus": Link("p2p"), "shared": Link("none"), "cpu": Link("none")}
_NAMED_LINKS = {"hbm": Link("hbm"), "host": Link("host"), "nvlink4": Link("nvlink4", NVLINK4_BYTES_PER_S)}


def choose_link(placement: str, text: str | None) -> Link:
    if placement != "solo":
        fixed = _FIXED_LINKS[placement]
        if text is not None and text.strip().lower() != fixed.name:
            raise BadInput(
                f"Link {text!r} needs the solo placement, and this run's is {placement}. "
                f"Use --placement solo, or --link {fixed.name}."
            )
        return fixed
    written = "nvlink4" if text is None else text.strip()
    if written.lower() in _NAMED_LINKS:
        return _NAMED_LINKS[written.lower()]
    rate = _RATE.fullmatch(written)
    if not rate or float(rate[1]) == 0:
        raise BadInput(f"Unknown link {text!r}. Use hbm, host, nvlink4 or a positive rate such as 50GB/s.")
    number, prefix = rate[1], rate[2].upper()
    if rate[3] == "b" and (rate[2].isupper() or written.endswith("ps")):
        raise BadInput(f"Link {text!r} may be in bits. If so write {float(number) / 8:g}{prefix}B/s; B is bytes.")
    return Link(f"{number}{prefix}B/s", float(number) * _UNITS[prefix])
