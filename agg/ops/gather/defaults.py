"""Values for the options of the all-gather alone that nobody gave."""


def gather_chunk_kib(size_bytes: int, ctas: int) -> int:
    """For the gather alone: as large as still gives every CTA several chunks, so that they end together."""
    return 1 << min(max(64, size_bytes // 1024 // ctas // 8), 4096).bit_length() - 1
