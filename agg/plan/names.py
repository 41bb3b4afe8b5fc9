"""Names that users choose from, and the refusal of one that is not among them."""

import difflib
from collections.abc import Collection

from agg.errors import BadInput

PLACEMENTS = ("gpus", "shared", "solo", "cpu")
DTYPES = ("bf16", "fp16")

ELEMENT_BYTES = 2
MAX_WORLD = 64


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
