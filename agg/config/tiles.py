"""What a tile takes of the registers, the shared memory and the workspace."""

from agg.config.names import ELEMENT_BYTES
from agg.errors import BadInput

TILE_EDGES = (16, 32, 64, 128, 256)
# Of a thread's 255 registers the accumulator can take 128, and a CTA has 256 threads at most.
MAX_TILE_ELEMENTS = 128 * 256
MAX_SPLIT_PARTS = 240
# A reduce-scatter has a flag per tile, and a workspace holds those of tiles this small.
LEAST_SCATTER_EDGE = 64


def tile_shared_bytes(
    block_m: int, block_n: int, block_k: int, num_stages: int, arch: int, operand_bytes: int = ELEMENT_BYTES
) -> int:
    """Shared memory for the operand pipeline and, with TMA, for the half tile that is being stored beside it."""
    stage, half_tile = (block_m + block_n) * block_k * operand_bytes // ELEMENT_BYTES, block_m * block_n // 2
    elements = num_stages * stage + half_tile if arch >= 90 else max(max(1, num_stages - 1) * stage, 2 * half_tile)
    barrier_bytes = 128
    return elements * ELEMENT_BYTES + barrier_bytes


def partial_sum_bytes(shard_bytes: int) -> int:
    """A workspace's room for split tiles, within its budget of 32 MiB beside its two buffers."""
    return min(MAX_SPLIT_PARTS * MAX_TILE_ELEMENTS * 4, 2 * shard_bytes + 15 * 2**20)


def most_split_parts(block_m: int, block_n: int, shard_bytes: int) -> int:
    return min(MAX_SPLIT_PARTS, partial_sum_bytes(shard_bytes) // (block_m * block_n * 4))


def check_registers(block_m: int, block_n: int, num_warps: int) -> None:
    most = MAX_TILE_ELEMENTS * num_warps // 8
    if block_m * block_n > most:
        raise BadInput(
            f"A tile with block_m = {block_m} and block_n = {block_n} does not fit the registers of {num_warps} "
            f"warps. Keep block_m × block_n at most {most}."
        )


def check_shared_memory(tile: tuple[int, int, int], num_stages: int, needed: int, device: str, has: int) -> None:
    if needed > has:
        raise BadInput(
            f"A {'x'.join(map(str, tile))} tile with num_stages = {num_stages} needs {needed:,} bytes of shared "
            f"memory, and {device} has {has:,}. Use fewer stages or a smaller tile."
        )


def check_split_tiles(split_tiles: int, split_parts: int, most: int) -> None:
    if split_tiles * split_parts > most:
        raise BadInput(
            f"split_tiles = {split_tiles} in split_parts = {split_parts} each makes more partial sums than the "
            f"workspace holds. Keep their product at most {most}."
        )
