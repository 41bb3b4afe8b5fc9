import json
import os

import agg
from tests.cli.invoke import invoke, invoke_without_torch, planned_rows


def test_a_dry_run_needs_no_gpu_and_no_torch_and_writes_nothing(tmp_path):
    flags = ["--placement", "gpus", "--world", "8", "--shapes", "8k", "--out", "new/run.json"]
    done = invoke_without_torch("sweep", "--dry-run", *flags, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, os.listdir(tmp_path)) == (0, [])
    [row] = json.loads(done.stdout)["rows"]
    assert (row["m"], row["n"], row["k"], row["placement"], row["status"]) == (8192, 1024, 8192, "gpus", "planned")
    assert not row.keys() & {"timings", "launched", "rel_error"}


def test_every_flag_reaches_the_row():
    [row] = planned_rows(
        *["--placement", "solo", "--link", "50GB/s", "--world", "4", "--shapes", "4k", "--dtype", "fp16"],
        *["--warmup", "2", "--iters", "7", "--check-calls", "9", "--timeout", "5"],
        *["--num-comm-sms", "20", "--num-intra-comm-sms", "6", "--no-rejoin", "--option", "num_stages=2"],
    )
    given = {name: row["options"][name] for name, source in row["option_sources"].items() if source != "default"}
    assert given == {"num_comm_sms": 20, "num_intra_comm_sms": 6, "rejoin": False, "num_stages": 2}
    assert row["method"] == {"warmup": 2, "iters": 7, "check_calls": 9, "timeout_s": 5}
    assert (row["n"], row["dtype"], row["link"], row["link_bytes_per_s"]) == (1024, "fp16", "50GB/s", 50e9)


def test_auto_undoes_a_weaker_count_and_is_stored_as_a_number():
    [default] = planned_rows("--shapes", "64")
    [row] = planned_rows("--shapes", "64", "--num-comm-sms", "131", "--sms-per-shape", "64=auto")
    assert (row["options"], row["option_sources"]["num_comm_sms"]) == (default["options"], "auto")


def test_a_list_flag_may_be_repeated():
    assert [row["m"] for row in planned_rows("--shapes", "64, 128,", "--shapes", "32")] == [64, 128, 32]


def test_a_large_shape_on_cpu_gets_a_warning():
    assert "minutes to hours for 4096x2048x4096." in invoke("sweep", "--dry-run", "--shapes", "64,4096").err


def test_the_version_is_printed():
    assert invoke("--version") == (0, f"agg {agg.__version__}\n", "")


def test_a_person_is_told_the_rows_their_memory_and_whether_they_fit():
    status, out, err = invoke("sweep", "--dry-run", "--placement", "solo", "--shapes", "4k,256k")
    *_, small, large, _, count, verdict = err.splitlines()
    assert (status, len(json.loads(out)["rows"]), count) == (0, 2, "2 rows on nominal H100, placement solo.")
    assert small.startswith("ag-gemm-4096x512x4096-bf16") and small.endswith("79 GiB   yes")
    assert large.startswith("ag-gemm-262144x32768x262144-bf16") and large.endswith("NO")
    assert "1 would not fit" in verdict
