"""A deadline for library calls that block without one."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def watchdog(seconds: float, what: str) -> Iterator[None]:
    """End this process with status 1 if the body outlasts `seconds`: such a call cannot be interrupted."""

    def expire() -> None:
        print(
            f"agg: {what} took over {seconds:g} s. Raise the timeout if it is only slow.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)

    timer = threading.Timer(seconds, expire)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
