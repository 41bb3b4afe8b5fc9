"""What the torchrun workers here share. One launch runs many checks, since starting the ranks takes longest."""

import os
import sys
import time
import warnings
from contextlib import contextmanager

import torch
import torch.distributed as dist

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run_checks(*checks):
    """Those that the command line names, or else all. Every rank draws the same random numbers."""
    warnings.filterwarnings("error", "agg: ")
    if DEVICE == "cuda":  # DTensors need NCCL there, which takes ranks on one GPU if each claims a host of its own
        os.environ |= {"NCCL_HOSTID": f"host-{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo"}
        torch.cuda.init()
    dist.init_process_group("cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo")
    for check in checks:
        if check.__name__ in sys.argv[2:] or not sys.argv[2:]:
            torch.manual_seed(0)
            started = time.process_time()
            check()
            if dist.get_rank() == 0:
                print(f"{check.__name__} passed in {time.process_time() - started:.1f} s", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def integers(*size, dtype=torch.bfloat16):
    """Their products' sums are exact in 16 bits, at these tests' sizes."""
    return torch.randint(-1, 2, size).to(DEVICE, dtype)


def same(got, expected):
    assert got.shape == expected.shape, (got.shape, expected.shape)
    assert torch.equal(got.double(), expected.double()), (got, expected)


def own(whole, dim=0):
    """This rank's part, as a DTensor would hold it."""
    longest = -(-whole.shape[dim] // dist.get_world_size())
    start = min(dist.get_rank() * longest, whole.shape[dim])
    return whole.narrow(dim, start, min(longest, whole.shape[dim] - start))


def leaf(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).requires_grad_()


@contextmanager
def warns_once(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    said = [str(one.message) for one in caught if str(one.message).startswith("agg: ")]
    assert len(said) == 1 and text in said[0], said
