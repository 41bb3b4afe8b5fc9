"""The terminal. Text from users and files is printed as text, never as markup or control codes."""

import sys

from rich.console import Console, RenderableType


def printable(text: object) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def print_note(text: object) -> None:
    """One write, so that lines from several ranks do not run into each other."""
    sys.stderr.write(printable(text) + "\n")
    sys.stderr.flush()


def print_warning(text: object) -> None:
    print_note(f"agg: warning: {text}")


def print_error(text: object) -> None:
    print_note(f"agg: {text}")


def print_whole(renderable: RenderableType) -> None:
    """To standard output, as wide as it needs: a narrow terminal must not cut digits off."""
    console = Console(markup=False, highlight=False, emoji=False)
    needed = console.measure(renderable, options=console.options.update_width(10_000)).maximum
    console.width = max(console.width, needed)
    console.print(renderable)
