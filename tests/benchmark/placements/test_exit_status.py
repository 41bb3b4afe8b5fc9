from types import SimpleNamespace

import pytest

from agg.benchmark.placements.launch import exit_status, own_exit_codes
from agg.errors import AggError


@pytest.mark.parametrize(("codes", "status"), [({0: 1}, 1), ({1: 1, 0: 143}, 1), ({1: 2, 0: -15}, 2)])
def test_a_rank_that_gave_its_reason_sets_the_status(codes, status):
    assert exit_status(codes) == status


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        ({0: 1, 1: -9}, "Rank 1 was ended by SIGKILL."),
        ({2: -11, 0: 143, 1: 143}, "Rank 2 was ended by SIGSEGV."),
        ({1: 143, 0: 143}, "Rank 1 was ended by SIGTERM."),
        ({1: 255, 0: -15}, "Rank 1 exited with status 255."),
    ],
)
def test_a_rank_that_ended_without_a_word_is_named(codes, message):
    with pytest.raises(AggError) as raised:
        exit_status(codes)
    assert (str(raised.value), raised.value.status) == (message, 1)


@pytest.mark.parametrize(
    ("code", "later_s", "codes"), [(-9, 0, {0: 1, 1: -9}), (-9, 30, {0: 1}), (-11, 30, {0: 1, 1: -11})]
)
def test_torchruns_own_kill_of_a_hung_rank_is_no_cause(code, later_s, codes):
    first, second = (
        SimpleNamespace(exitcode=1, timestamp=500),
        SimpleNamespace(exitcode=code, timestamp=500 + later_s),
    )
    assert own_exit_codes({0: first, 1: second}) == codes
