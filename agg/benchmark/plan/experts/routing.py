"""Each token's experts: drawn from a seed, or as a model's router chose them."""

import functools
import hashlib
from dataclasses import dataclass, field

import numpy as np

from agg.config.experts import NO_EXPERT, Experts

UNIFORM, ZIPF = "uniform", "zipf:"
ID_DTYPE = np.dtype("<i2")
# All of a row's ids together. Drawing this many takes seconds.
MAX_IDS = 2**24
_LARGEST_WEIGHT = 2**36


@dataclass(frozen=True)
class Routing:
    name: str  # `uniform`, `zipf:S`, or the name of a file
    experts: Experts
    tokens: int
    seed: int | None = None  # None if it was recorded
    recorded: bytes | None = field(default=None, repr=False)  # `tokens` × `top_k` of `ID_DTYPE`

    def ids(self, rows: int) -> np.ndarray:
        """`rows` × `top_k`. The rows after `tokens` are padding, and go to no expert."""
        padding = np.full((rows - self.tokens, self.experts.top_k), NO_EXPERT, ID_DTYPE)
        return np.concatenate([_ids(self), padding])

    @property
    def digest(self) -> str:
        return hashlib.sha256(_ids(self).data).hexdigest()[:16]

    @property
    def in_id(self) -> str:
        """For a row's id, which is also the name of its trace's file."""
        kind = "recorded" if self.recorded else self.name.replace(":", "")
        return f"top{self.experts.top_k}of{self.experts.total}-{kind}"


@functools.lru_cache(maxsize=16)
def _ids(routing: Routing) -> np.ndarray:
    total, top_k = routing.experts
    if routing.recorded:
        return np.frombuffer(routing.recorded, ID_DTYPE).reshape(routing.tokens, top_k)
    # NumPy keeps a bit generator's stream the same between releases, but not its distributions.
    bits = np.random.PCG64(routing.seed)
    places = bits.random_raw(total).argsort(kind="stable") + 1.0
    exponent = 0.0 if routing.name == UNIFORM else float(routing.name.removeprefix(ZIPF))
    weights = np.ceil(_LARGEST_WEIGHT * places**-exponent).astype(np.int64)
    draws = bits.random_raw((routing.tokens, top_k)) >> np.uint64(1)
    return _without_replacement(weights, draws.astype(np.int64))


def _without_replacement(weights: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Each expert has a stretch of a line, as long as its weight. A draw skips those that its token has."""
    starts = weights.cumsum() - weights
    chosen = np.empty(draws.shape, ID_DTYPE)
    for slot in range(draws.shape[1]):
        taken = np.sort(chosen[:, :slot])
        points = draws[:, slot] % (weights.sum() - weights[taken].sum(1))
        for experts in taken.T:
            points += weights[experts] * (points >= starts[experts])
        chosen[:, slot] = starts.searchsorted(points, side="right") - 1
    return chosen
