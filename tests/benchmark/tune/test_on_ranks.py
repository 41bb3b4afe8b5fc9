"""agg tune on two real ranks, of which one has bad variants."""

import json
import os
from pathlib import Path

import pytest

from tests.cli.invoke import invoke, planned_rows
from tests.commands import FEW_SMS, ROOT, agg

pytestmark = pytest.mark.slow
PATH = os.pathsep.join(map(str, (Path(__file__).parent / "faults", ROOT)))
SHAPE = ("--placement", "cpu", "--shapes", "16")


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune")
    (folder / "space.toml").write_text("group_m = [3, 5, 9, 7, 2]\nnum_stages = [2, 16]\n")
    variables = FEW_SMS | {"PYTHONPATH": PATH, "XDG_CACHE_HOME": str(folder / "cache")}
    done = agg("tune", *SHAPE, "--space", "space.toml", "--timeout", "16", cwd=folder, **variables)
    assert done.returncode == 0, done.stderr
    return folder, done, json.loads((folder / "tuned.json").read_text())


@pytest.mark.parametrize(
    ("group_m", "num_stages", "status", "reason"),
    [
        (2, 16, "rejected", "needs 528,512 bytes of shared memory"),
        (9, 2, "rejected", "No registers are left."),
        (3, 2, "failed", "Wrong result: fused had a rel_error"),
        (5, 2, "failed", "waiting for rank 1 to offer its shard"),
        (7, 2, "failed", "Rank 1 crashed: CUDA error: an illegal memory access was encountered."),
    ],
)
def test_a_bad_variant_is_stored_and_logged_with_its_reason(searched, group_m, num_stages, status, reason):
    _, done, tuning = searched
    wanted = {"group_m": group_m, "num_stages": num_stages}
    [variant] = [variant for variant in tuning["variants"] if wanted.items() <= variant["options"].items()]
    assert (variant["status"], variant["median_ms"]) == (status, None)
    assert reason in variant["reason"]
    assert variant["reason"] in done.stderr


def test_the_search_goes_on_after_all_of_them(searched):
    _, done, tuning = searched
    last = tuning["variants"][-1]
    assert (len(tuning["variants"]), last["options"]["group_m"], last["status"]) == (11, 2, "ok")
    assert last["median_ms"] > 0
    assert [search["status"] for search in tuning["searches"]] == ["finished"]
    assert done.stderr.count("Starting new workers") == 1
    assert "Traceback" not in done.stderr


def test_a_sweep_then_takes_the_winner_unless_told_not_to(searched, few_sms):
    folder, _, tuning = searched
    [row] = planned_rows(*SHAPE, XDG_CACHE_HOME=str(folder / "cache"))
    assert (row["options"], set(row["option_sources"].values())) == (tuning["searches"][0]["winner"], {"tuned"})
    [row] = planned_rows(*SHAPE, "--no-tuned", XDG_CACHE_HOME=str(folder / "cache"))
    assert "tuned" not in row["option_sources"].values()


def test_the_field_is_plotted_and_the_other_commands_say_what_the_file_is(searched):
    folder = searched[0]
    assert invoke("plot", folder / "tuned.json", "--out", folder).status == 0
    assert "11 variants, 6 rejected and 3 failed" in (folder / "tuned-field-16x8x16.svg").read_text()
    refusal = invoke("export", folder / "tuned.json")
    assert (refusal.status, "is a search by agg tune" in refusal.err) == (2, True)


def test_a_finished_search_is_not_overwritten(searched, few_sms):
    out = searched[0] / "tuned.json"
    before = out.read_bytes()
    assert "exists" in invoke("tune", *SHAPE, "--out", out).err
    assert "another space" in invoke("tune", *SHAPE, "--out", out, "--resume").err
    assert out.read_bytes() == before
