"""What the GPU placements refuse, as far as that shows without a GPU."""

import sys

import pytest

from agg.errors import BadInput
from agg.fabric.gpus import check_distinct
from agg.fabric.nvshmem import import_nvshmem


def test_ranks_on_one_gpu_are_named_and_ranks_on_their_own_pass():
    check_distinct(["GPU-a", "GPU-b", "GPU-c"])
    with pytest.raises(BadInput, match=r"Ranks 1 and 3 are on the same GPU.*--placement shared"):
        check_distinct(["GPU-a", "GPU-b", "GPU-c", "GPU-b"])


def test_missing_nvshmem_names_the_remedy(monkeypatch):
    for name in ("nvshmem", "nvshmem.core"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(BadInput, match=r"shared placement needs nvshmem4py.*\[gpu\].*--placement solo"):
        import_nvshmem("shared")
