"""Noticing what has stopped: a library call that blocks with no deadline, or a rank that is not merely busy."""

import faulthandler
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

import torch.distributed as dist

_BEAT_S = 0.5
# Says its argument if anything comes down its pipe.
_TELLER = ["/bin/sh", "-c", 'read -r line && printf "%s\\n" "$0" >&2']
# Each open watchdog's pipe and deadline. A process has only one timer of faulthandler's.
_DEADLINES_S: dict[IO[bytes], float] = {}
_ARMING = threading.Lock()


class Heartbeat:
    """Each rank counts up in the store from a thread, which runs for as long as its process does."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self._store, self._rank, self._ended = store, rank, threading.Event()
        self._seen: dict[int, tuple[int, float]] = {}
        self._unanswered_s = 0.0
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        with suppress(dist.DistError):  # torchrun has gone
            while not self._ended.wait(_BEAT_S):
                self._store.add(f"beat/{self._rank}", 1)
                self._unanswered_s = 0.0

    def when_unanswered(self, limit_s: float, give_up: Callable[[], None]) -> None:
        """Counted in steps and not by the clock, which also runs while this process is suspended."""

        def watch() -> None:
            while not self._ended.wait(_BEAT_S) and self._thread.is_alive():
                self._unanswered_s += _BEAT_S
                if self._unanswered_s > limit_s:
                    return give_up()

        threading.Thread(target=watch, daemon=True).start()

    def end(self) -> None:
        """The interpreter would abort if it shut down around a thread that is inside the store."""
        self._ended.set()
        self._thread.join(2 * _BEAT_S)

    def silent_s(self, rank: int) -> float:
        """For how long the calls of this method have seen no beat of `rank`."""
        beats, now_s = self._store.add(f"beat/{rank}", 0), time.monotonic()
        if rank not in self._seen or self._seen[rank][0] != beats:
            self._seen[rank] = beats, now_s
        return now_s - self._seen[rank][1]

    def stopped(self, ranks: range) -> list[int]:
        """Takes a moment to listen."""
        with suppress(dist.DistError):
            for rank in ranks:
                self.silent_s(rank)
            time.sleep(3 * _BEAT_S)
            return [rank for rank in ranks if self.silent_s(rank) > 0]
        return []


@contextmanager
def watchdog(seconds: float, what: str) -> Iterator[None]:
    """End this process with status 1 if the body outlasts `seconds`: such a call cannot be interrupted.

    nvshmem4py holds the GIL while it blocks, so the timer is faulthandler's. That can only write a stack dump. A
    shell takes the dump and says the message instead, from a session of its own that torchrun does not end.
    """
    message = f"agg: {what} took over {seconds:g} s. Raise the timeout if it is only slow."
    with subprocess.Popen([*_TELLER, message], stdin=subprocess.PIPE, start_new_session=True) as teller:
        assert teller.stdin
        try:
            _DEADLINES_S[teller.stdin] = time.monotonic() + seconds
            _arm()
            yield
        finally:
            _DEADLINES_S.pop(teller.stdin, None)
            _arm()
            teller.kill()


def _arm() -> None:
    with _ARMING:
        faulthandler.cancel_dump_traceback_later()
        if deadlines_s := dict(_DEADLINES_S):
            pipe = min(deadlines_s, key=deadlines_s.__getitem__)
            faulthandler.dump_traceback_later(max(deadlines_s[pipe] - time.monotonic(), 1e-3), file=pipe, exit=True)
