import json
import random
import statistics
from pathlib import Path

import pytest

from agg.benchmark.records import store
from agg.benchmark.records.results import Timing
from tests.benchmark.records.samples import make_results, make_row, sampled_row
from tests.cli.invoke import invoke, invoke_without_torch
from tests.commands import AGG, ROOT, run


def compare(old, new, *flags):
    """Each side is rows, a whole run, or one of mKernel's documents."""
    for name, side in (("old.json", old), ("new.json", new)):
        if isinstance(side, dict):
            Path(name).write_text(json.dumps({"world_size": 8} | side))
        else:
            store.save(make_results(*side) if isinstance(side, list) else side, Path(name), overwrite=True)
    return invoke("compare", "old.json", "new.json", *flags)


def summary(outcome):
    return outcome.status, outcome.out.splitlines()[-1].partition(", at")[0]


@pytest.mark.parametrize(
    ("new", "flags", "expected"),
    [
        (sampled_row(1.04), [], (0, "1 same")),
        (sampled_row(1.06), [], (1, "1 slower")),
        (sampled_row(0.9), [], (0, "1 faster")),
        (sampled_row(1.06, spread=0.5), [], (0, "1 too noisy")),
        (sampled_row(1.0, spread=0.5), [], (0, "1 too noisy")),
        (sampled_row(1.5, spread=0.5), [], (1, "1 slower")),
        (sampled_row(1.04), ["--threshold", "2.5%"], (1, "1 slower")),
        (make_row(timings={"fused": Timing(median_ms=1.3, samples_ms=[1.3])}), [], (0, "1 too noisy")),
        (make_row(timings={"fused": Timing(median_ms=1.1, samples_ms=[1.05, 1.1, 1.15])}), [], (0, "1 too noisy")),
        (make_row(timings={"fused": Timing(median_ms=1.3, samples_ms=[1.25, 1.3, 1.35])}), [], (1, "1 slower")),
        (sampled_row(1.0, status="failed"), [], (1, "1 failed")),
    ],
)
def test_verdicts_and_exit_status(new, flags, expected):
    assert summary(compare([sampled_row(1.0)], [new], *flags)) == expected


def test_two_runs_of_the_same_thing_are_the_same_and_a_slower_one_is_not():
    draw = random.Random(0)

    def rows(median_ms):
        runs = [[median_ms * draw.lognormvariate(0, 0.04) for _ in range(60)] for _ in range(100)]
        timings = [{"fused": Timing(median_ms=statistics.median(times), samples_ms=times)} for times in runs]
        return [make_row(m=8 * (index + 1), timings=timing) for index, timing in enumerate(timings)]

    assert summary(compare(rows(1.0), rows(1.0))) == (0, "100 same")
    assert summary(compare(rows(1.0), rows(1.1))) == (1, "100 slower")


def test_a_real_row_and_its_reproduction_are_the_same_without_torch(tmp_path):
    runs = [ROOT / "tests" / "data" / name for name in ("swept.json", "reproduced.json")]
    done = invoke_without_torch("compare", *runs, cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "1 same, at a threshold of 5%.")


def test_a_poor_split_is_flagged_with_the_option_and_the_environment_that_differ():
    old = make_results(sampled_row(1.0), triton="3.6.0", variables={"NCCL_ALGO": "Ring"}, command="a")
    new = make_results(sampled_row(1.24, id="other", options={"num_comm_sms": 2}), triton="3.7.1", command="b")
    status, out, _ = compare(old, new)
    assert status == 1
    for text in ("+24.0%", "num_comm_sms: was 8, now 2", "triton: was 3.6.0, now 3.7.1", "NCCL_ALGO: was Ring"):
        assert text in out
    assert "command" not in out


@pytest.mark.parametrize(
    "other", [{"n": 8}, {"dtype": "fp16"}, {"world": 4}, {"placement": "shared"}, {"link_bytes_per_s": 8e9}]
)
def test_rows_that_measure_something_else_are_listed_and_not_judged(other):
    both = sampled_row(1.0, m=8)
    outcome = compare([both, sampled_row(1.0, id="mine")], [sampled_row(9.0, id="yours", **other), both])
    assert summary(outcome) == (0, "1 same")
    assert "Only in the old run:\n  mine\n\nOnly in the new run:\n  yours\n" in outcome.out


def test_the_rows_of_a_swept_split_meet_their_own_kind_in_any_order():
    def split(name, sms):
        return sampled_row(64 / sms, id=name, options={"num_comm_sms": sms})

    outcome = compare([split("a", 2), split("b", 8), split("c", 16)], [split("x", 8), split("y", 4), split("z", 2)])
    assert summary(outcome) == (0, "2 same")


def test_a_baseline_that_changed_is_shown_and_judged_only_on_request():
    old, new = ([sampled_row(ms, impl="gemm", timings=sampled_row(1.0).timings)] for ms in (1.0, 1.2))
    outcome = compare(old, new)
    assert (summary(outcome), "gemm +20%" in outcome.out) == ((0, "1 same"), True)
    assert summary(compare(old, new, "--impls", "fused,GEMM")) == (1, "1 same, 1 slower")


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({"sizes": [4096], "fused_ms": [2.1]}, (0, "1 same")),
        ({"sizes": [4096], "fused_ms": [2.11]}, (1, "1 slower")),
        ({"sizes": [4096, 16], "fused_ms": [1, 1]}, (1, "1 faster, 1 no reference")),
        ([sampled_row(2.11, spread=0.9, m=4096, n=512, k=4096)], (1, "1 slower")),
    ],
)
def test_without_samples_mkernels_rule_holds(new, expected):
    assert summary(compare({"sizes": ["M=4096", "M=8192"], "fused_ms": [2, 4]}, new)) == expected


def test_a_size_without_a_time_in_the_reference_fails_too():
    old, new = ({"sizes": [64, 128], "fused_ms": times_ms} for times_ms in ([None, 1], [1, 1]))
    assert summary(compare(old, new)) == (1, "1 same, 1 no reference")


def test_a_file_without_samples_meets_a_swept_shapes_automatic_split():
    size = {"m": 4096, "n": 512, "k": 4096}
    swept = [sampled_row(9.0, **size), sampled_row(2.0, option_sources={"num_comm_sms": "auto"}, **size)]
    assert summary(compare({"sizes": [4096], "fused_ms": [2]}, swept)) == (0, "1 same")


def test_a_rows_flags_stand_beside_its_verdict():
    assert "slower  throttled" in compare([sampled_row(1.0)], [sampled_row(2.0, flags=["throttled"])]).out


def test_a_full_disk_is_not_taken_for_a_regression(tmp_path):
    compare([sampled_row(1.0)], [sampled_row(1.0)])
    done = run(["sh", "-c", '"$@" > /dev/full', "sh", *AGG, "compare", "old.json", "new.json"], tmp_path)
    assert (done.returncode, done.stderr.count("\n"), "No space left" in done.stderr) == (2, 1, True)


def test_markdown_keeps_a_files_text_as_text():
    out = compare([sampled_row(1.0)], [sampled_row(2.0, id="a|b <img> *c* d_e\n")], "--markdown").out
    assert "| a\\|b \\<img\\> \\*c\\* d_e\\\\n | fused | 1.000 | 2.000 | +100.0% | 0.0% | slower |" in out


def test_runs_with_nothing_in_common_do_not_pass():
    status, out, err = compare([sampled_row(1.0)], [sampled_row(1.0, impl="serial")])
    assert (status, "old has fused, new has serial" in out, "nothing in common" in err) == (2, True, True)


@pytest.mark.parametrize("flags", [["--threshold", "-1"], ["--threshold", "nan"], ["--impls", "fussed"]])
def test_a_bad_flag_is_refused_by_value(flags):
    status, _, err = compare([sampled_row(1.0)], [sampled_row(1.0)], *flags)
    assert (status, f"'{flags[1]}'" in err) == (2, True)
