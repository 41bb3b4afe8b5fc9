"""The terminal. Text from users and files is printed as text, never as markup or control codes."""

import sys


def printable(text: object) -> str:
    whole = str(text)
    return whole if whole.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole)


def print_note(text: object) -> None:
    """One write, so that lines from several ranks do not run into each other."""
    sys.stderr.write(printable(text) + "\n")
    sys.stderr.flush()


def print_warning(text: object) -> None:
    print_note(f"agg: warning: {text}")


def print_error(text: object) -> None:
    print_note(f"agg: {text}")
