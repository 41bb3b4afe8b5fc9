"""The failures that agg reports as one message and an exit status."""


class AggError(Exception):
    """A run could not finish."""

    status = 1


class BadInput(AggError, ValueError):
    """A request that is refused. The message names the value and the remedy."""

    status = 2


class BadKernel(BadInput):
    """The compiler or the driver refused a kernel with these options."""


class OutOfStep(BadInput):
    """The ranks have made different calls on a workspace, which serves no more."""


class PeerTimeout(AggError):
    """A wait on another rank passed its deadline."""


class KernelTimeout(PeerTimeout):
    """That wait was in a kernel, or for one."""


def first_line(error: BaseException) -> str:
    """Of a library's message, which may go on with a stack trace."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


class Unavailable(Exception):
    """An implementation cannot run here. The message says why. Every rank must raise it."""
