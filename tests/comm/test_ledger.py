import threading

import pytest

from agg.comm.ledger import Ledger
from tests.comm.ranks import on_ranks


def test_ranks_that_agree_may_be_any_number_of_calls_apart():
    first, second = on_ranks(2, Ledger)
    for ledger in (first, second):
        assert {ledger.enter((call % 7,)) for call in range(40_000)} == {None}


@pytest.mark.parametrize("odd", range(4))
def test_of_two_neighbours_that_differ_the_later_one_finds_out(odd):
    found = [ledger.enter((int(rank == odd),)) for rank, ledger in enumerate(on_ranks(4, Ledger))]
    pairs = [{rank, peer} for rank, peer in enumerate(found) if peer is not None]
    assert pairs and all(odd in pair for pair in pairs)


def test_a_difference_shows_in_every_later_call():
    first, second = on_ranks(2, Ledger)
    assert [first.enter((call,)) for call in (1, 2)] == [None, None]
    assert [second.enter((call,)) for call in (0, 2)] == [0, 0]


def test_a_rank_on_another_machine_is_left_out(monkeypatch):
    monkeypatch.setattr("agg.comm.ledger.machine_name", lambda: str(threading.get_ident()))
    assert [ledger.enter((rank,)) for rank, ledger in enumerate(on_ranks(2, Ledger))] == [None, None]
