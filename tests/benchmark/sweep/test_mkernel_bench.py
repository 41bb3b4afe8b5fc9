"""The scripts in bench/ that take mKernel's flags, as its users run them."""

import json
import runpy
import shlex
import sys

import pytest

from tests.commands import FEW_SMS, ROOT, run, torchrun

BENCH = ROOT / "bench" / "ag_gemm_bench.py"
EARLIER = {"sizes": ["M=32", "M=64"], "fused_ms": [1e6, 7.0], "world_size": 2, "placement": "cpu", "link": "none"}
# The script with a table for a size that the interpreter runs quickly, and optionally a smaller device.
PATCHED = """
import runpy, sys
from dataclasses import replace
from agg.comm import topology as probe
probe.NOMINAL_H100 = replace(probe.NOMINAL_H100, sm_count={sms})
bench = runpy.run_path({bench!r})
bench["run_command"](lambda: sys.exit(bench["run_bench"](bench["parse_flags"](), {table})))
"""


def patched(folder, table, sms=66):
    (folder / "bench.py").write_text(PATCHED.format(bench=str(BENCH), table=table, sms=sms))
    return "bench.py"


@pytest.mark.slow
def test_a_size_after_one_in_the_table_gets_the_default_of_64_and_the_variable_wins(tmp_path):
    flags = ["--mode", "check", "--placement", "cpu", "--shapes", "16,32,48", "--node-idx", 0]
    done = run([*torchrun(2), patched(tmp_path, {16: 8}), *flags], tmp_path, AG_GEMM_INTRA_OVERRIDE_48="3")
    assert done.returncode == 0, done.stderr
    assert [line.partition(", rel")[0] for line in done.stdout.splitlines()] == [
        f"M={size} on cpu, {sms} comm SMs: ok" for size, sms in ((16, 8), (32, 64), (48, 3))
    ]


@pytest.mark.slow
def test_times_are_merged_by_size_and_a_size_that_the_reference_lacks_fails(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(EARLIER))
    flags = ["--placement", "cpu", "--shapes", "32,16", "--iters", 1, "--save-json", "run.json"]
    done = run(
        [sys.executable, BENCH, *flags, "--compare-to", "run.json", "--num-comm-sms", 4], tmp_path, **FEW_SMS
    )
    saved = json.loads((tmp_path / "run.json").read_text())
    assert (saved["kernel"], saved["sizes"]) == ("ag_gemm", ["M=16", "M=32", "M=64"])
    assert 0 < saved["fused_ms"][1] < 1e6 and saved["fused_ms"][2] == 7.0
    assert (done.returncode, "1 faster, 1 no reference" in done.stdout) == (1, True)
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("op", "sms"), [("gemm-rs", "auto"), ("gemm-ar", 64)])
def test_the_other_scripts_ask_for_mkernels_shapes_and_heed_no_all_gathers_variable(monkeypatch, op, sms):
    orders = []
    monkeypatch.setattr("agg.cli.mkernel.start", orders.append)
    monkeypatch.setenv("AG_GEMM_INTRA_OVERRIDE_2048", "1")
    script = runpy.run_path(str(BENCH.with_name(f"{op.replace('-', '_')}_bench.py")))
    script["run_bench"](script["parser"].parse_args(["--placement", "solo"]), {})
    [job] = orders[0].jobs
    assert (job.op, [row.shape for row in job.rows]) == (op, [(2**n, 2**n, 2**n // 8) for n in range(11, 16)])
    assert {name: given.value for name, given in job.rows[0].given.items()} == {"num_comm_sms": sms}


@pytest.mark.parametrize(
    ("flags", "earlier", "message"),
    [
        ("--node-idx 1", {}, "this is node 0"),
        ("--shapes 32x32x32", {}, "is not a size"),
        ("--num-comm-sms 4,8", {}, "one time per size"),
        ("--save-json run.json", {"placement": "solo", "link": "hbm"}, "from placement solo, link hbm"),
        ("--save-json run.json", {"world_size": 4}, "world 4"),
        ("--save-json run.json", {"device": "Other GPU"}, "from Other GPU"),
        ("--save-json run.json", {"format": 1}, "would be lost"),
        ("--save-json run.json", {"kernel": "gemm_rs"}, "holds times of gemm-rs"),
        ("--compare-to run.json", {"kernel": "gemm_rs"}, "holds times of gemm-rs"),
        ("--compare-to absent.json", {}, "Cannot read"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_refused_before_anything_runs(tmp_path, flags, earlier, message):
    (tmp_path / "run.json").write_text(text := json.dumps(EARLIER | earlier))
    done = run([sys.executable, BENCH, "--placement", "cpu", "--shapes", "32", *flags.split()], tmp_path)
    assert (done.returncode, (tmp_path / "run.json").read_text()) == (2, text)
    assert message in done.stderr


@pytest.mark.parametrize("table", [{}, {32: 16}], ids=["default", "table"])
@pytest.mark.slow
def test_where_a_count_does_not_fit_the_refusal_gives_a_command_that_works(tmp_path, table):
    flags = ["--mode", "check", "--placement", "cpu", "--shapes", "32"]
    refused = run([sys.executable, patched(tmp_path, table, sms=16), *flags], tmp_path)
    assert (refused.returncode, "Use 1 to 15" in refused.stderr) == (2, True)
    python, *command = shlex.split(refused.stderr.partition("This works: ")[2])
    done = run([sys.executable, *command], tmp_path, TESTS_INTERPRETED_SMS="16")
    assert (python, done.returncode) == ("python", 0), done.stderr
