"""How a variant goes wrong."""


class Fault(Exception):
    """The same on every rank. After a `fatal` one the GPU is of no more use to these processes."""

    def __init__(self, reason: str, ran: bool = True, fatal: bool = False) -> None:
        self.reason, self.ran, self.fatal = reason, ran, fatal

    @property
    def outcome(self) -> dict[str, str]:
        return {"status": "failed" if self.ran else "rejected", "reason": self.reason}
