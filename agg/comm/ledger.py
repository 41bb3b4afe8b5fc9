"""Noticing that ranks make different calls, with no host waiting for another.

The kernels number their calls but cannot tell one shape from another. So each host writes a running hash of its
calls to shared memory, and compares it with its two neighbours' if they have got as far. Of two that differ, the
later one finds out before it launches, and the others' kernels then time out. Beside each hash lies a note, from
which a message can say what the other rank called.
"""

import mmap
import os
import threading
from contextlib import suppress
from typing import NamedTuple

from agg.comm.bootstrap import Bootstrap, machine_name

# Far more calls than a host can queue ahead of its GPU.
_ENTRIES = 2**14
_HASH_BITS, _COUNT_BITS = 36, 26


class Difference(NamedTuple):
    call: int
    rank: int
    own_note: int
    their_note: int


class Ledger:
    """Making it is collective. A neighbour on another machine, or in another container, is left out."""

    def __init__(self, bootstrap: Bootstrap) -> None:
        self.calls = self._hash = 0
        self._fence = threading.Lock()
        self._neighbours: dict[int, memoryview] = {}
        with open(os.memfd_create("agg-ledger"), "r+b") as file:
            file.truncate(2 * 8 * _ENTRIES)
            self._own = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
            own = [machine_name(), f"/proc/{os.getpid()}/fd/{file.fileno()}"]
            places = bootstrap.exchange(own, "share its ledger")
            for rank in {(bootstrap.rank + step) % bootstrap.size for step in (-1, 1)} - {bootstrap.rank}:
                machine, path = places[rank]
                if machine == own[0]:
                    with suppress(OSError), open(path, "rb") as theirs:
                        mapped = mmap.mmap(theirs.fileno(), 0, access=mmap.ACCESS_READ)
                        self._neighbours[rank] = memoryview(mapped).cast("q")
            bootstrap.barrier("map the ledgers")

    def enter(self, call: tuple[object, ...], note: int = 0) -> int | None:
        """Returns a rank whose calls up to this one were others. `call` holds only integers, which hash alike."""
        self.calls += 1
        self._hash = hash((self._hash, call)) % 2**_HASH_BITS
        slot, count = self.calls % _ENTRIES, self.calls % 2**_COUNT_BITS + 1
        self._own[_ENTRIES + slot] = note
        # The lock's atomic puts the write before the reads, so two hosts that come together do not both miss.
        with self._fence:
            self._own[slot] = entry = count << _HASH_BITS | self._hash
        for rank, entries in self._neighbours.items():
            if (theirs := entries[slot]) != entry and theirs >> _HASH_BITS == count:
                return rank
        return None

    def first_difference(self) -> Difference | None:
        """Among the calls that this rank and a neighbour have both entered by now."""
        for call in range(max(0, self.calls - _ENTRIES) + 1, self.calls + 1):
            own = self._own[slot := call % _ENTRIES]
            for rank, entries in self._neighbours.items():
                if entries[slot] != own and entries[slot] >> _HASH_BITS == own >> _HASH_BITS:
                    return Difference(call, rank, self._own[_ENTRIES + slot], entries[_ENTRIES + slot])
        return None
