"""A script written against release b3718b9 keeps working. These tests pass on it: add to them, and change none."""

import json
import os
import sys

import pytest

from tests.cli.invoke import invoke, planned_rows
from tests.commands import ROOT, run

RESULTS = ROOT / "tests" / "data" / "format-1.json"
BENCH = ROOT / "bench" / "ag_gemm_bench.py"
PROBLEM = "--shapes= --model= --tokens= --world= --out= --op= --dtype= --placement= --link= --nodes= --inter-link="
# One that ends in = takes a value.
FLAGS = {
    "sweep": f"{PROBLEM} --impls= --num-comm-sms= --num-intra-comm-sms= --rejoin --no-rejoin --sms-per-shape= "
    "--intra-per-shape= --option= --no-tuned --sizes= --variant= --warmup= --iters= --check-calls= --timeout= "
    "--trace --max-clock-mhz= --record-hosts --resume --force --dry-run",
    "tune": f"{PROBLEM} --space= --budget= --compile-only --arch= --devices= --timeout= --resume --force",
    "repro": "--shape= --row= --out= --timeout= --max-clock-mhz= --force",
    "compare": "--threshold= --impls= --markdown",
    "export": "--out= --format= --force",
    "plot": "--out=",
    "list": "--json",
    "doctor": "--help",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_parsed(command):
    """A switch that came to need a value would swallow the -h."""
    for flag in FLAGS[command].split():
        outcome = invoke(command, flag.replace("=", "=1"), "-h")
        assert (outcome.status, f"agg {command} [OPTIONS]" in outcome.out) == (0, True), flag
    assert invoke(command, "--never-offered", "-h").status == 2


def test_the_version_and_the_listings():
    assert invoke("--version").out.startswith("agg ")
    assert json.loads(invoke("--jsonlist-devices").out) == json.loads(invoke("list", "devices", "--json").out)
    benches = json.loads(invoke("--jsonlist-benches").out)["benches"]
    assert {bench["name"] for bench in benches} >= {"ag-gemm", "gemm-rs", "gather"}


def test_a_sweeps_flags_and_the_variable_mean_what_they_did():
    flags = (
        "--op ag-gemm --shapes 4096,8k,16384x512x256 --world 4 --dtype fp16 --placement solo --link 50GB/s "
        "--nodes 2 --inter-link 25GB/s --impls fused,gemm,gather,serial,pipelined,async-tp,copy --no-tuned "
        "--num-comm-sms 20 --num-intra-comm-sms 10 --sms-per-shape 4096=12 --intra-per-shape 4096=4,8192=5 "
        "--no-rejoin --option group_m=3 --warmup 2 --iters 7 --check-calls 5 --timeout 30 --trace"
    )
    rows = planned_rows(*flags.split(), AG_GEMM_INTRA_OVERRIDE_8192="6")
    shapes = [(4096, 1024, 4096), (8192, 2048, 8192), (16384, 512, 256)]
    assert [(row["m"], row["n"], row["k"]) for row in rows] == shapes
    chosen = ("num_comm_sms", "num_intra_comm_sms", "rejoin", "group_m")
    options = [(12, 4, False, 3), (20, 6, False, 3), (20, 10, False, 3)]
    assert [tuple(row["options"][name] for name in chosen) for row in rows] == options
    setup = {"world": 4, "dtype": "fp16", "placement": "solo", "link_bytes_per_s": 50e9, "nodes": 2}
    assert all(setup.items() <= row.items() for row in rows)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model llama3-8b --tokens 2048", {"m": 2048, "n": 768, "k": 4096, "link": "nvlink4", "dtype": "bf16"}),
        ("--op gemm-rs --shapes 8k --impls reduce-scatter", {"m": 8192, "n": 8192, "k": 1024}),
        ("--op gather --sizes 1MiB --variant 1core --link hbm", {"op": "gather", "variant": "1core"}),
        ("--dtype fp8 --shapes 4096 --link host", {"dtype": "fp8", "link": "host"}),
        ("--dtype fp8-tensor --shapes 4096", {"dtype": "fp8-tensor", "world": 8}),
    ],
)
def test_a_sweep_plans_the_first_row_that_it_did(flags, expected):
    row = planned_rows("--placement", "solo", *flags.split())[0]
    assert {key: row[key] for key in expected} == expected


def test_a_sweep_file(tmp_path):
    (tmp_path / "sweep.toml").write_text(
        'placement = "solo"\nlink = "nvlink4"\nworld = 8\nshapes = [4096, "8k"]\ntuned = false\n'
        "[options]\nnum_comm_sms = 16\nnum_stages = { sm_90 = 3, default = 2 }\n"
        "[per_shape]\n4096 = { num_comm_sms = 8 }\n"
    )
    options = [row["options"] for row in planned_rows("sweep.toml")]
    assert [(one["num_comm_sms"], one["num_stages"]) for one in options] == [(8, 3), (16, 3)]


def test_compare_and_export(tmp_path):
    compared = invoke("compare", RESULTS, RESULTS, "--threshold", "10", "--impls", "gemm", "--markdown")
    assert (compared.status, "| gemm" in compared.out) == (0, True), compared
    (tmp_path / "rows").write_text("earlier")
    assert invoke("export", RESULTS, "--out", "rows", "--format", "csv").status == 2
    assert invoke("export", RESULTS, "--out", "rows", "--format", "csv", "--force").status == 0
    assert len((tmp_path / "rows").read_text().splitlines()) == 3


@pytest.mark.slow
def test_mkernels_flags_and_variable(tmp_path):
    (tmp_path / "slow.json").write_text(json.dumps({"sizes": ["M=16"], "fused_ms": [1e6], "world_size": 2}))
    flags = (
        "--mode bench --shapes 16 --warmup 0 --iters 1 --num-comm-sms 6 --num-intra-comm-sms 4 --node-idx 0 "
        "--save-json run.json --compare-to slow.json --placement cpu --max-clock-mhz 1980"
    )
    refused = run([sys.executable, BENCH, *flags.split()], tmp_path, AG_GEMM_INTRA_OVERRIDE_16="9")
    assert (refused.returncode, "AG_GEMM_INTRA_OVERRIDE_16" in refused.stderr) == (2, True)
    done = run([sys.executable, BENCH, *flags.split()], tmp_path, TESTS_INTERPRETED_SMS="8")
    assert done.returncode == 0, done.stdout + done.stderr
    saved = json.loads((tmp_path / "run.json").read_text())
    assert (saved["kernel"], saved["sizes"], saved["world_size"]) == ("ag_gemm", ["M=16"], 2)
    assert saved["fused_ms"][0] > 0


def test_the_gpu_check_takes_the_python_that_the_variable_names(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU 0\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    done = run([ROOT / "scripts" / "gpu_check.sh", "-x"], tmp_path, PATH=path, AGG_PYTHON="echo")
    assert done.stdout.startswith("-m pytest ") and done.stdout.endswith(" -x\n")
