import pytest

from agg.benchmark.plan.links import choose_link
from agg.config.links import Link
from agg.errors import BadInput


@pytest.mark.parametrize(
    ("text", "name", "bytes_per_s"),
    [
        (None, "nvlink4", 370e9),
        ("NVLink4", "nvlink4", 370e9),
        ("hbm", "hbm", None),
        (" host", "host", None),
        ("50GB/s", "50GB/s", 50e9),
        ("12.5 GBps", "12.5GB/s", 12.5e9),
        ("800mb/s", "800MB/s", 800e6),
        ("1TB/s", "1TB/s", 1e12),
    ],
)
def test_a_link_is_a_name_or_a_rate(text, name, bytes_per_s):
    assert choose_link("solo", text) == Link(name, bytes_per_s)


@pytest.mark.parametrize("text", ["", "pcie", "50", "0GB/s", "-5GB/s", "50GiB/s", "infGB/s"])
def test_an_unknown_link_is_refused_with_the_known_ones(text):
    with pytest.raises(BadInput, match=f"'{text}'. Use hbm, host, nvlink4, .*pcie5, a positive rate"):
        choose_link("solo", text)


@pytest.mark.parametrize("text", ["400Gb/s", "400Gbps", "400gbps"])
def test_a_rate_in_bits_is_not_taken_for_bytes(text):
    with pytest.raises(BadInput, match="write 50GB/s"):
        choose_link("solo", text)


@pytest.mark.parametrize(("placement", "own"), [("gpus", "p2p"), ("shared", "none"), ("cpu", "none")])
def test_only_solo_has_a_choice_of_link(placement, own):
    with pytest.raises(BadInput, match=f"--placement solo, or --link {own}"):
        choose_link(placement, "nvlink4")
    assert choose_link(placement, None) == choose_link(placement, own.upper()) == Link(own)
