"""How the communication SMs divide between the ranks of this node and the other nodes."""

from typing import NamedTuple


class Roles(NamedTuple):
    intra_ctas: int
    inter_ctas: int

    @property
    def comm_ctas(self) -> int:
        return self.intra_ctas + self.inter_ctas
