"""Watching something from a thread, beside work that must not wait for it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LAST_READ_S = 1.0


@contextmanager
def polling(read: Callable[[], None], gap_s: float) -> Iterator[None]:
    """Call `read` again and again from another thread, for as long as the body runs."""
    done = threading.Event()

    def poll() -> None:
        while not done.wait(gap_s):
            read()

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(_LAST_READ_S)
