"""A program written against release b3718b9 keeps working. These tests pass on it: add to them, and change none."""

import pytest

import agg
from tests.commands import ROOT, run, torchrun

NAMES = (
    "ByTarget ColumnParallelLinear KernelOptions PeerTimeout RowParallelLinear Workspace __version__ "
    "all_gather_matmul matmul_reduce_scatter"
)
OPTIONS = {
    **{"num_comm_sms": 5, "num_intra_comm_sms": 3, "rejoin": False, "chunk_kib": 7, "block_m": 64, "block_n": 32},
    **{"block_k": 128, "group_m": 9, "num_stages": 6, "num_warps": 4, "opt_level": 1, "split_tiles": 8},
    **{"split_parts": 2, "taper_parts": True, "stage_helpers": 10, "lockstep": False, "fast_accum": True},
}


def test_every_name_is_still_exported():
    assert [name for name in NAMES.split() if name not in agg.__all__ or not hasattr(agg, name)] == []


def test_every_option_is_taken_kept_and_by_default_left_open():
    given, default = agg.KernelOptions(**OPTIONS), agg.KernelOptions()
    assert {name: getattr(given, name) for name in OPTIONS} == OPTIONS
    assert {getattr(default, name) for name in OPTIONS} == {"auto"}
    assert agg.KernelOptions(**dict.fromkeys(OPTIONS, "auto")) == default


def test_a_bad_value_for_another_target_is_a_value_error():
    with pytest.raises(ValueError, match="num_stages"):
        agg.KernelOptions(num_stages=agg.ByTarget(sm_80=0, default=2))


@pytest.mark.slow
def test_the_functions_layers_and_exported_operators_on_two_ranks(tmp_path):
    """The program also loads the layers' state that the release stored."""
    command = [*torchrun(2), "-m", "tests.promises.released_program", ROOT / "tests" / "data"]
    done = run(command, tmp_path, GLOO_SOCKET_IFNAME="lo", TESTS_INTERPRETED_SMS="8")
    assert (done.returncode, done.stdout.count("passed")) == (0, 2), done.stderr
