import re

import pytest

from agg.benchmark.plan.settings import Settings
from agg.benchmark.plan.sweep_file import read_sweep_file
from agg.errors import BadInput

SAMPLE = """\
placement = "solo"  # café
world = 4
shapes = [4096, "8k", "64x8x8"]
impls = "fused, gemm,"
check-calls = 5
timeout = 1.5

[options]
num_comm_sms = 64

[per_shape.8k]
rejoin = false
"""


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, encoding="utf-8"):
        (tmp_path / "sweep.toml").write_bytes(text.encode(encoding))
        return read_sweep_file(tmp_path / "sweep.toml")

    return write_and_read


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_sweep_file_reads_alike_however_it_was_saved(read, encoding, newline):
    settings = read(SAMPLE.replace("\n", newline), encoding)
    assert (settings.placement, settings.world, settings.check_calls, settings.timeout) == ("solo", 4, 5, 1.5)
    assert (settings.shapes, settings.impls) == (["4096", "8k", "64x8x8"], ["fused", "gemm"])
    assert [(name, given.value) for name, given in settings.options] == [("num_comm_sms", 64)]
    assert [(o.shape, o.name, o.given.value) for o in settings.overrides] == [("8k", "rejoin", False)]


def test_the_command_line_wins_where_it_speaks(read):
    settings = Settings(world=2, check_calls=0).over(read(SAMPLE))
    assert (settings.world, settings.check_calls, settings.placement) == (2, 0, "solo")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "nothing is set"),
        ("shapes = [8k]", "not valid TOML"),
        pytest.param("world = " + "9" * 5000, "not valid TOML", id="endless number"),
        pytest.param("shapes = " + "[" * 5000, "not valid TOML", id="endless nesting"),
        ("shape = [64]", "Did you mean shapes?"),
        ('world = "8"', "Use a whole number, without quotes"),
        ("world = true", "world cannot be True"),
        ("check_calls = 1\ncheck-calls = 2", "check_calls is set twice"),
        ("num-comm-sms = 8", "Move it below a line that says [options]"),
        ("[options]\nshapes = [64]", "stands below [options]. Move it above every table"),
        ("[per_shape.64]\nworld = 2", "stands below [per_shape.64]"),
        ("[per_shape]\n4096 = 8", "as in 4096 = { num_comm_sms = 8 }"),
        ("[per_shape.4096]\nnum_comm_sms = -8", "[per_shape.4096] num_comm_sms = -8"),
    ],
)
def test_a_mistake_is_refused_with_the_file_and_the_remedy(read, text, message):
    with pytest.raises(BadInput, match=r"sweep\.toml.*" + re.escape(message)):
        read(text)


def test_another_encoding_is_refused(read):
    with pytest.raises(BadInput, match="Save it as UTF-8"):
        read(SAMPLE, "latin-1")
