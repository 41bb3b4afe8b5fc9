"""The releases of Triton that agg knows. What differs between them is in agg/kernels/triton_differences.py."""

import functools
import re
from importlib import metadata

OLDEST, NEWEST = (3, 6), (3, 9)
KNOWN = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
# PyTorch's nightly builds and NVIDIA's containers have used the second name.
_DISTRIBUTIONS = ("triton", "pytorch-triton")


@functools.cache
def installed_triton() -> str:
    """Without importing it."""
    found = (one.version for name in _DISTRIBUTIONS for one in metadata.distributions(name=name))
    return next(found, "unknown")


def is_known(version: str) -> bool:
    return OLDEST <= tuple(map(int, re.findall("[0-9]+", version)[:2])) <= NEWEST


def knows_triton() -> bool:
    """If not, agg uses nothing that is experimental or internal: neither Gluon nor the bulk copy."""
    return is_known(installed_triton())


def unknown_triton_note(arch: int) -> str | None:
    """None where it changes nothing."""
    if knows_triton() or arch < 90:
        return None
    return (
        f"agg knows Triton {KNOWN}, and this one is {installed_triton()}. It uses the portable back end with "
        "Triton's own copy, which is slower. Install a known Triton, or a newer agg."
    )
