"""A rank that compiles is waited for; one that has stopped is not."""

import threading

import pytest
import torch.distributed as dist

from agg.comm import bootstrap as module
from agg.comm.bootstrap import Bootstrap
from agg.comm.watchdog import Heartbeat
from agg.errors import PeerTimeout


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setattr(module, "START_GRACE_S", 2.0)
    store = dist.HashStore()
    ranks = [Bootstrap(rank, 2, 0.1, store) for rank in range(2)]
    for bootstrap in ranks:
        bootstrap.heartbeat = Heartbeat(store, bootstrap.rank)
    yield ranks
    for bootstrap in ranks:
        bootstrap.heartbeat.end()


def test_a_stopped_rank_is_named_without_the_grace_for_compiling(ranks):
    ranks[1].heartbeat.end()
    with pytest.raises(PeerTimeout, match="for rank 1 to compile"):
        ranks[0].barrier("compile", grace_s=3600)
    assert ranks[0].blame() == " No sign of life comes from rank 1."


def test_a_busy_rank_gets_it(ranks):
    late = threading.Timer(3, ranks[1].exchange, ("done", "compile"))
    late.start()
    assert ranks[0].exchange(None, "compile", grace_s=3600) == [None, "done"]
    late.join()
