import sys

import pytest
import torch.distributed as dist

from agg.comm.bootstrap import Bootstrap, RefusedTogether
from agg.errors import BadInput, PeerTimeout
from tests.comm.ranks import on_ranks
from tests.commands import run


def test_exchanges_return_every_ranks_value_in_order():
    def twice(bootstrap):
        return bootstrap.exchange(bootstrap.rank, "count"), bootstrap.exchange(10 * bootstrap.rank, "count again")

    assert on_ranks(3, twice) == [([0, 1, 2], [0, 10, 20])] * 3


def test_a_timeout_names_only_the_ranks_that_are_missing():
    store = dist.HashStore()
    with pytest.raises(PeerTimeout, match="for rank 0, 1 to arrive"):
        Bootstrap(2, 3, 0.05, store).barrier("arrive")
    with pytest.raises(PeerTimeout, match="for rank 1 to arrive"):
        Bootstrap(0, 3, 0.05, store).barrier("arrive")


def test_one_ranks_refusal_stops_all_with_its_message():
    def body(bootstrap):
        with bootstrap.together("try"):
            if bootstrap.rank == 1:
                raise BadInput("No room.")

    assert [(type(error), str(error)) for error in on_ranks(3, body)] == [(RefusedTogether, "No room.")] * 3


def test_a_rank_at_another_step_is_named():
    def body(bootstrap):
        return bootstrap.require_same({}, "calls") if bootstrap.rank else bootstrap.barrier("close")

    assert "Rank 0 is at another step" in str(on_ranks(2, body)[1])


def test_a_setting_that_only_one_rank_has_is_named_on_all():
    errors = on_ranks(
        3, lambda bootstrap: bootstrap.require_same({"sms": 8} if bootstrap.rank == 2 else {}, "options")
    )
    assert all("sms is not set on rank 0 and 8 on rank 2" in str(error) for error in errors)


def test_losing_the_store_is_reported_in_plain_words():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    bootstrap = Bootstrap(0, 2, 60, dist.TCPStore("127.0.0.1", server.port))
    del server
    with pytest.raises(PeerTimeout, match="lost torchrun"):
        bootstrap.barrier("arrive")


@pytest.mark.slow
def test_the_watchdog_ends_a_call_that_holds_the_gil_and_spares_a_finished_one(tmp_path):
    script = """
import ctypes
from agg.comm.watchdog import watchdog
with watchdog(1, "the quick call"):
    pass
with watchdog(1.5, "the blocked call, $HOME %s"):
    with watchdog(1, "the quick call inside it"):
        pass
    with watchdog(100, "the patient call inside it"):
        ctypes.PyDLL(None).sleep(200)
"""
    done = run([sys.executable, "-c", script], tmp_path)
    said = "agg: the blocked call, $HOME %s took over 1.5 s. Raise the timeout if it is only slow.\n"
    assert (done.returncode, done.stderr) == (1, said)
