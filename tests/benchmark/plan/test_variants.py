"""The gather's variants and sizes."""

import pytest

from agg.benchmark.plan.variants import VARIANTS, parse_size
from agg.errors import BadInput
from tests.benchmark.plan.planning import job_for, plan


def test_a_variant_inherits_through_its_base_and_leaves_the_base_alone():
    assert (VARIANTS["large_k"].k, VARIANTS["large_k"].num_comm_sms) == (65536, 1)
    assert (VARIANTS["1core"].k, VARIANTS["default"].num_comm_sms) == (4096, None)


@pytest.mark.parametrize(
    ("text", "size"), [("1MiB", 2**20), (" 1.5 kib ", 1536), ("2GB", 2 * 10**9), ("512B", 512), ("256mib", 2**28)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_the_size_is_that_of_the_whole_gathered_a():
    rows = plan(op="gather", sizes=["256MiB"], variant=["default", "ragged_last_tile", "last_columns"])
    assert [row.shape for row in rows] == [(32768, 4096, 4096), (8 * 4089, 4104, 4104), (32768, 67, 4096)]


def test_every_sm_copies_unless_the_user_or_the_variant_says_otherwise():
    def ctas(variant, **options):
        [row] = plan(op="gather", sizes=["1MiB"], variant=[variant], options=options)
        return row.options.roles().comm_ctas, row.option_sources["num_comm_sms"]

    assert ctas("default") == (132, "auto")
    assert ctas("default", num_comm_sms=132) == (132, "command-line")
    assert ctas("1core") == (1, "variant")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"variant": ["1core"], "options": {"num_comm_sms": 8}}, "1core runs on 1 SM, against num_comm_sms=8"),
        ({"options": {"num_comm_sms": 133}}, "Use 1 to 132"),
        ({"options": {"block_m": 64}}, "block_m=64 does not apply"),
        ({"variant": ["onecore"]}, "Did you mean 1core"),
        ({"sizes": ["256"]}, "'256' is not a size"),
        ({"sizes": ["0MiB"]}, "out of range"),
        ({"sizes": []}, "list of sizes is empty"),
        ({"shapes": ["4096"]}, "as in --sizes"),
        ({"impls": ["fused"]}, "Use one of: copy, gather"),
        ({"trace": True}, "has no trace"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(BadInput, match=message):
        plan(op="gather", **settings)


def test_sizes_without_the_gather_are_refused():
    with pytest.raises(BadInput, match="Add --op gather"):
        job_for(sizes=["1MiB"])
