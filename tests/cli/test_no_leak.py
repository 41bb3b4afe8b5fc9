"""What is set for one shape never reaches another."""

import itertools
import json
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cli.invoke import invoke, planned_rows

SIZES = (4096, 8192, 16384, 32768)
# At world 8. The last two share their M with a square shape, and only the environment matches by M.
SPELLINGS = {
    (4096, 512, 4096): ("4096", "4k", "4096x512x4096"),
    (8192, 1024, 8192): ("8192", "8K"),
    (16384, 2048, 16384): ("16384", "16kx2kx16k"),
    (32768, 4096, 32768): ("32768", "32k"),
    (8192, 7168, 8192): ("8192x7168x8192",),
    (4096, 512, 12288): ("4096x512x12288",),
}
FLAGS = {
    "num_comm_sms": ("--num-comm-sms", "--sms-per-shape"),
    "num_intra_comm_sms": ("--num-intra-comm-sms", "--intra-per-shape"),
}


@pytest.mark.parametrize(
    ("name", "flags", "variables"),
    [
        ("num_comm_sms", ["--sms-per-shape", "4096=8,8192=8,16384=8"], {}),
        ("num_intra_comm_sms", ["--num-intra-comm-sms", "64", "--intra-per-shape", "4096=8,8192=8,16384=8"], {}),
        (
            "num_intra_comm_sms",
            ["--num-intra-comm-sms", "64"],
            {f"AG_GEMM_INTRA_OVERRIDE_{size}": "8" for size in SIZES[:3]},
        ),
    ],
)
def test_the_shape_without_an_override_gets_64_in_any_order_and_alone(name, flags, variables):
    expected = {4096: 8, 8192: 8, 16384: 8, 32768: 64}
    for order in [*itertools.permutations(SIZES), (32768,)]:
        shapes = ",".join(map(str, order))
        rows = planned_rows("--placement", "solo", "--shapes", shapes, "--num-comm-sms", "64", *flags, **variables)
        assert [(row["m"], row["options"][name]) for row in rows] == [(size, expected[size]) for size in order]


shapes = st.sampled_from(list(SPELLINGS))


def places(values):
    """One option's values in each place that can set it. None and a missing key are silent."""
    for_all, by_shape = st.none() | values, st.dictionaries(shapes, values)
    return st.fixed_dictionaries({"file": for_all, "flag": for_all, "table": by_shape, "list": by_shape})


def oracle(shape, place, by_m):
    if shape[0] in by_m:
        return by_m[shape[0]], "environment"
    if shape in place["list"]:
        return place["list"][shape], "per-shape"
    if shape in place["table"]:
        return place["table"][shape], "per-shape-table"
    if place["flag"] is not None:
        return place["flag"], "command-line"
    if place["file"] is not None:
        return place["file"], "sweep-file"
    return None


def write_sweep(file, order, settings, spell):
    """Returns the arguments, with every shape spelt afresh wherever it is named."""
    lines = ['placement = "solo"']
    arguments = [file, "--shapes", ",".join(map(spell, order))]
    for name, place in settings.items():
        if place["file"] is not None:
            lines.append(f"options.{name} = {place['file']}")
        if place["flag"] is not None:
            arguments += [FLAGS[name][0], place["flag"]]
        lines += [f"per_shape.{spell(shape)}.{name} = {value}" for shape, value in place["table"].items()]
        for shape, value in place["list"].items():
            arguments += [FLAGS[name][1], f"{spell(shape)}={value}"]
    file.write_text("\n".join(lines))
    return arguments


@given(
    order=st.lists(shapes, min_size=1, max_size=7),
    budget=places(st.integers(32, 131)),
    intra=places(st.integers(0, 32)),
    by_m=st.dictionaries(st.sampled_from(SIZES), st.integers(0, 32)),
    data=st.data(),
)
@pytest.mark.slow
def test_each_shape_gets_its_own_strongest_value_as_it_would_alone(order, budget, intra, by_m, data):
    variables = {f"AG_GEMM_INTRA_OVERRIDE_{m}": str(value) for m, value in by_m.items()}

    def rows_of(some):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"num_comm_sms": budget, "num_intra_comm_sms": intra}
            arguments = write_sweep(
                Path(folder, "s.toml"), some, settings, lambda shape: data.draw(st.sampled_from(SPELLINGS[shape]))
            )
            return planned_rows(*arguments, **variables)

    rows = rows_of(order)
    assert [(row["m"], row["n"], row["k"]) for row in rows] == order
    for shape, row in zip(order, rows, strict=True):
        for name, place, environment in (("num_comm_sms", budget, {}), ("num_intra_comm_sms", intra, by_m)):
            unset = "auto" if name == "num_comm_sms" else "default"
            value, source = oracle(shape, place, environment) or (row["options"][name], unset)
            assert (row["options"][name], row["option_sources"][name]) == (value, source)
    # The oracle does not know the defaults; a leak into one shows against the same shape alone.
    [alone] = rows_of(order[-1:])
    assert (alone["options"], alone["option_sources"]) == (rows[-1]["options"], rows[-1]["option_sources"])


def test_each_override_that_matches_no_shape_gets_a_warning():
    Path("s.toml").write_text("[per_shape.16k]\nnum_comm_sms = 8\n[per_shape.4k]\nrejoin = false")
    flags = ["--placement", "solo", "--shapes", "4096", "--sms-per-shape", "4k=9,4096x8x4096=7"]
    variables = {f"AG_GEMM_INTRA_OVERRIDE_{m}": "4" for m in ("4096", "8192", "4k")}
    status, out, err = invoke("sweep", "s.toml", "--dry-run", *flags, **variables)
    assert (status, json.loads(out)["rows"][0]["options"]["num_comm_sms"]) == (0, 9)
    assert re.findall("agg: warning: (.*) matches no shape", err) == [
        "[per_shape.16k] num_comm_sms = 8",
        "--sms-per-shape 4096x8x4096=7",
        "AG_GEMM_INTRA_OVERRIDE_4k",
        "AG_GEMM_INTRA_OVERRIDE_8192",
    ]
