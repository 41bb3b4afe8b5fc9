"""What agg list prints, and what agg tune refuses before it starts."""

import json
from pathlib import Path

import pytest

from agg.benchmark.placements.peak import MaxClock
from agg.benchmark.records.devices import read_devices
from agg.cli import listing
from agg.config.device import NOMINAL_DEVICES
from agg.config.option_values import OPTION_NAMES
from tests.cli.invoke import invoke


@pytest.mark.parametrize("what", ["benches", "devices"])
def test_both_spellings_print_the_same_listing(what):
    listed, flagged = invoke("list", what, "--json"), invoke(f"--jsonlist-{what}")
    assert (listed.status, flagged.status, list(json.loads(listed.out))) == (0, 0, [what])
    assert listed.out == flagged.out


def test_an_operator_lists_every_option_among_its_axes():
    benches = {bench["name"]: bench for bench in json.loads(invoke("--jsonlist-benches").out)["benches"]}
    axes = {axis["name"]: axis for axis in benches["ag-gemm"]["axes"]}
    assert {"shapes", "dtype", *OPTION_NAMES} - set(axes) == {"algorithm", "flags_in_data"}
    assert (axes["opt_level"]["min"], axes["opt_level"]["max"], axes["num_warps"]["values"]) == (0, 3, [4, 8])
    assert "variant" in [axis["name"] for axis in benches["gather"]["axes"]]
    assert "nodes" in axes and "nodes" not in [axis["name"] for axis in benches["gemm-rs"]["axes"]]


def test_a_listing_of_devices_reads_back(monkeypatch):
    gpus = [NOMINAL_DEVICES[80], NOMINAL_DEVICES[90]]
    monkeypatch.setattr(listing, "count_gpus", lambda: 2)
    monkeypatch.setattr(listing, "describe_gpu", gpus.__getitem__)
    monkeypatch.setattr(listing, "find_max_clock", lambda index: MaxClock(1410, "cuda"))
    Path("gpus.json").write_text(text := invoke("list", "devices", "--json").out)
    assert json.loads(text)["devices"][0]["max_clock_mhz"] == 1410
    found = [(gpu.arch, gpu.sm_count, gpu.shared_bytes) for gpu in read_devices(Path("gpus.json"))]
    assert found == [(80, 108, 166_912), (90, 132, 232_448)]
    assert "166,912" in invoke("list", "devices").out


@pytest.mark.parametrize(
    ("flags", "text", "said"),
    [
        ("--devices missing.json", "", "missing.json: No such file"),
        ("--devices f", '{"benches": []}', 'has no "devices" key'),
        ("--devices f", '{"devices": []}', "has no devices"),
        ("--devices f", '{"devices": [{"name": "A"}]}', "devices.0.arch"),
        ("--devices f", "{", "is not JSON"),
        ("--devices f --out f", json.dumps({"devices": [{"name": "A", "arch": "sm_70", "sm_count": 8, "shared_bytes": 9}]}), "would be lost"),
        ("--space missing.toml", "", "missing.toml: No such file"),
        ("--space f", "", "no option is set"),
        ("--space f", "num_stages = []", "num_stages cannot be []"),
        ("--space f", "num_stage = [3]", "Did you mean num_stages?"),
        ("--space f", "opt_level = [2, 4]", "opt_level cannot be 4"),
        ("--space f", "num_stages = [{ sm_80 = 3 }]", "no value for sm_90"),
        ("--space f", f"group_m = {[*range(1, 201)]}\nchunk_kib = {[*range(1, 101)]}", "20,000 variants"),
        ("--arch sm_75", "", "Unknown architecture 'sm_75'"),
        ("--budget 0", "", "--budget cannot be 0"),
        ("--budget nan", "", "--budget cannot be nan"),
        ("--op gather", "", "nothing to tune"),
        ("--out f", "notes", "f exists"),
    ],
    ids=lambda value: value[:30],
)  # fmt: skip
def test_bad_input_to_a_tuning_is_named(flags, text, said):
    Path("f").write_text(text)
    outcome = invoke("tune", "--shapes", "128", *flags.split())
    assert (outcome.status, said in outcome.err) == (2, True), outcome.err
    assert (Path("f").read_text(), Path("tuned.json").exists()) == (text, False)
