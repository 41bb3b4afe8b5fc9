"""Names that users choose from, and the refusal of one that is not among them."""

import difflib
from collections.abc import Collection

from agg.errors import BadInput

# FP8 has a scale per row, or else per tensor.
DTYPES = ("bf16", "fp16", "fp8", "fp8-tensor")

ELEMENT_BYTES = 2  # of every output, and of every operand but FP8's
SCALE_BYTES = 4
MAX_WORLD = 64
MAX_TIMEOUT_S = 86_400


def operand_bytes(dtype: str) -> int:
    return 1 if dtype.startswith("fp8") else ELEMENT_BYTES


def choose(what: str, text: str, valid: Collection[str]) -> str:
    """The valid name that `text` spells, in any letter case."""
    name = text.strip().lower()
    if name in valid:
        return name
    nearest = difflib.get_close_matches(name, valid, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise BadInput(f"Unknown {what} {text!r}.{hint} Use one of: {', '.join(valid)}.")


def split_list(text: str) -> list[str]:
    """The items of a comma-separated list, without blanks."""
    return [item.strip() for item in text.split(",") if item.strip()]


def check_timeout(timeout_s: float) -> None:
    if not isinstance(timeout_s, int | float) or not 0.1 <= timeout_s <= MAX_TIMEOUT_S:
        raise BadInput(f"timeout cannot be {timeout_s!r}. Use 0.1 to {MAX_TIMEOUT_S} seconds.")
