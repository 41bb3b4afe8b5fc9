"""Launches that take a workspace's two buffers in turn."""

from collections.abc import Callable
from typing import Any, NamedTuple

from agg.config.exchange_layout import BUFFERS
from agg.kernels.launch import KernelCall, Launch


class Turn:
    """The buffer of the latest call that the host has made. All ranks make the same calls, and so agree."""

    __slots__ = ("buffer",)

    def __init__(self) -> None:
        self.buffer = 0


class JointCall(NamedTuple):
    """Several kernels that make one call. The last is the one that the options describe."""

    kernels: tuple[KernelCall, ...]
    arrange: Callable[..., Launch]  # from a launch of each; it holds no operand alive

    def compile(self) -> Any:
        return [kernel.compile() for kernel in self.kernels][-1]

    def bind(self) -> Launch:
        return self.arrange(*(kernel.bind() for kernel in self.kernels))


class AlternatingCall:
    """A kernel's call, which `for_buffer` makes for either buffer."""

    def __init__(self, turn: Turn, for_buffer: Callable[[int], KernelCall | JointCall]) -> None:
        self._turn, self.for_buffer = turn, for_buffer

    def compile(self) -> Any:
        """One binary serves both buffers."""
        return self.for_buffer(0).compile()

    def last_buffer(self, buffer: int) -> int:
        """Of a call that begins in `buffer`."""
        return buffer

    def bind(self) -> Launch:
        """A launch that takes the buffer which the call before it did not."""
        turn, launches = self._turn, [self.for_buffer(buffer).bind() for buffer in range(BUFFERS)]

        def alternate() -> None:
            turn.buffer ^= 1
            launches[turn.buffer]()

        return alternate

    def bind_to(self, buffer: int) -> Launch:
        """A launch that always takes this buffer. After a call that took it too, it first waits for the peers."""
        turn, launch = self._turn, self.for_buffer(buffer).bind()

        def take() -> None:
            turn.buffer = buffer
            launch()

        return take


class TwoTurnCall(AlternatingCall):
    """A call that goes on from its buffer to the other one, as two calls would."""

    def last_buffer(self, buffer: int) -> int:
        return buffer ^ 1

    def bind(self) -> Launch:
        return self._then_the_other(super().bind())

    def bind_to(self, buffer: int) -> Launch:
        return self._then_the_other(super().bind_to(buffer))

    def _then_the_other(self, launch: Launch) -> Launch:
        turn = self._turn

        def take_both() -> None:
            launch()
            turn.buffer ^= 1

        return take_both
