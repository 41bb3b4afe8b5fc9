from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from agg.comm.bootstrap import Bootstrap


def on_ranks(world, body, timeout_s=60):
    """What `body(bootstrap)` returns or raises on each rank, with a thread for each."""
    store = dist.HashStore()
    with ThreadPoolExecutor(world) as pool:
        futures = [pool.submit(body, Bootstrap(rank, world, timeout_s, store)) for rank in range(world)]
    return [future.exception() or future.result() for future in futures]
