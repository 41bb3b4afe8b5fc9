import pytest

from agg.config.option_values import parse_option
from agg.errors import BadInput


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("num_comm_sms", "64", ("num_comm_sms", 64)),
        ("Num-Comm-SMs", "AUTO", ("num_comm_sms", "auto")),
        ("num_intra_comm_sms", 0, ("num_intra_comm_sms", 0)),
        ("rejoin", "False", ("rejoin", False)),
        ("rejoin", True, ("rejoin", True)),
    ],
)
def test_an_option_reads_alike_from_text_and_from_toml(name, written, expected):
    assert parse_option(name, written, "here") == expected


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("num_comm_sms", "-1"),
        ("num_comm_sms", 8.5),
        ("num_comm_sms", True),
        ("num_comm_sms", ""),
        ("opt_level", "4"),
        ("block_m", 100),
        ("num_stages", 0),
        ("rejoin", "maybe"),
    ],
)
def test_a_bad_value_is_refused_where_it_was_written(name, written):
    with pytest.raises(BadInput, match=rf"^here: {name} cannot be {written!r}\. Use "):
        parse_option(name, written, "here")
