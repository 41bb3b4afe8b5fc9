"""Rewrite the table of variants in docs/gather.md from the one in agg/plan/variants.py."""

import re
from pathlib import Path

from agg.plan.variants import DECLARED

PAGE = Path(__file__).resolve().parents[1] / "docs" / "gather.md"
_TABLE = re.compile(r"(?<=<!-- variants: written by scripts/write_variants.py -->\n).*(?=<!-- end -->)", re.DOTALL)


def _written(value: object) -> str:
    if isinstance(value, slice):
        return ":".join("" if end is None else str(end) for end in (value.start, value.stop))
    return str(value).lower()


def current_page() -> str:
    lines = ["| variant | base | what it gathers | it sets |", "| --- | --- | --- | --- |"]
    for name, stated in DECLARED.items():
        settings = [
            f"`{key} = {_written(value)}`" for key, value in stated.items() if key not in ("base", "summary")
        ]
        lines.append(f"| `{name}` | {stated.get('base', '')} | {stated['summary']} | {', '.join(settings)} |")
    page, found = _TABLE.subn("\n".join(lines) + "\n", PAGE.read_text())
    if not found:
        raise SystemExit(f"{PAGE} has lost the comments around its table. Restore them.")
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
