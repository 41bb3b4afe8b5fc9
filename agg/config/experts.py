"""A mixture of experts: its size, and the memory that its routing takes beside a workspace's buffers."""

from typing import NamedTuple

from agg.config.chunks import ceil_div
from agg.config.names import ELEMENT_BYTES
from agg.errors import BadInput

NO_EXPERT = -1
# A row's entry has this many bits for its token's count of rows on the rank, and as many for its place among them.
CHOICE_BITS = 5
MAX_TOP_K = 2**CHOICE_BITS
MAX_TOKENS = 2 ** (31 - 2 * CHOICE_BITS)
MAX_EXPERTS = 4096
# A combine multiplies, sums and signals this many of the output's columns at a time.
PANEL_COLUMNS = 1024
ENTRY_BYTES, _FLAG_BYTES = 8, 4


class Experts(NamedTuple):
    """Rank r holds experts r · total / world and on. Each token chooses up to `top_k` of all of them."""

    total: int
    top_k: int

    def check(self, world: int) -> None:
        if not 0 < self.total <= MAX_EXPERTS or self.total % world:
            raise BadInput(
                f"There are {self.total} experts on {world} ranks. Use a multiple of {world}, up to {MAX_EXPERTS}."
            )
        if not 0 < self.top_k <= MAX_TOP_K:
            raise BadInput(f"Each token chooses {self.top_k} experts. Use 1 to {MAX_TOP_K}.")

    def most_rows(self, tokens: int) -> int:
        """That a rank's experts can get from this many tokens over all ranks: every choice of every one."""
        return tokens * self.top_k

    def ranks_per_token(self, world: int) -> float:
        """How many ranks a token is expected to reach, if it chooses evenly."""
        return world * (1 - (1 - 1 / world) ** self.top_k)

    def mailbox_bytes(self, tokens: int, world: int) -> int:
        """One of a rank's two: a flag per rank, a header per rank and own expert, and an entry per row."""
        return ceil_div((world + self.total + self.most_rows(tokens)) * ENTRY_BYTES, 256) * 256

    def routing_bytes(self, tokens: int, world: int, hidden: int, width: int = 0) -> int:
        """About all that a rank holds for them. Only the whole layer keeps activations, which are `width` wide."""
        tables = 2 * self.mailbox_bytes(tokens, world) + (self.most_rows(tokens) + 2 * tokens) * ENTRY_BYTES
        return tables + self.most_rows(tokens) * ((hidden + width) * ELEMENT_BYTES + _FLAG_BYTES)
