"""How a shard is cut into chunks: some rows by one segment of their columns."""

from typing import NamedTuple

# One step of the copy. Segments are whole steps wide, and so whole steps of any tile along K.
STEP_ROWS = 32
STEP_BYTES = 1024
MAX_SEGMENTS = 16
LEAST_CHUNK_ROWS = 8
# A shard goes to another node in puts of whole rows.
MAX_PUTS = 64
FEWEST_PUT_BYTES = 256 * 1024


class Chunks(NamedTuple):
    rows: int
    segment_bytes: int
    segments: int


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def cut_chunks(rows: int, row_bytes: int, chunk_bytes: int) -> Chunks:
    """Chunks of about `chunk_bytes`, `rows` high where that leaves segments wide enough."""
    steps = ceil_div(row_bytes, STEP_BYTES)
    widest = max(chunk_bytes // rows // STEP_BYTES, ceil_div(steps, MAX_SEGMENTS))
    segment_bytes = ceil_div(steps, ceil_div(steps, widest)) * STEP_BYTES
    fitting = max(LEAST_CHUNK_ROWS, chunk_bytes // min(segment_bytes, row_bytes))
    # A power of two, so that chunks do not straddle row blocks.
    chunk_rows = rows if fitting >= rows else 1 << fitting.bit_length() - 1
    return Chunks(chunk_rows, segment_bytes, ceil_div(row_bytes, segment_bytes))
