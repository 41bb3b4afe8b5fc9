"""Numbers in flags. Typer's own refusal does not name the value."""

from contextlib import suppress

import typer


def whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a whole number. Use digits only, as in 8.") from None


def seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a number. Use seconds without a unit, as in 60.") from None


def percent(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(text.strip().removesuffix("%"))) <= 1000:
            return number
    raise typer.BadParameter(f"{text!r} is not a percentage. Use 0 to 1000, as in 5 or 2.5%.")
