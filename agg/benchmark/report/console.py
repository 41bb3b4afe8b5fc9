"""The terminal. Text from users and files is printed as text, never as markup or control codes."""

import os
import sys

from agg.errors import BadInput


def printable(text: object) -> str:
    whole = str(text)
    return whole if whole.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole)


def print_report(text: str) -> None:
    """To standard output. A closed pipe is left to the command line's library, which ends quietly."""
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        # Python would try the buffered text again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise BadInput(f"Cannot write to standard output: {error.strerror}. Send it elsewhere.") from None


def print_note(text: object) -> None:
    """One write, so that lines from several ranks do not run into each other."""
    sys.stderr.write(printable(text) + "\n")
    sys.stderr.flush()


def print_warning(text: object) -> None:
    print_note(f"agg: warning: {text}")


def print_error(text: object) -> None:
    print_note(f"agg: {text}")
