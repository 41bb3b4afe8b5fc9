"""Options given as lists: a row for each combination."""

from pathlib import Path

from tests.cli.invoke import invoke, planned_rows

SOLO = ("--placement", "solo")


def test_a_list_of_splits_gives_a_row_each_and_stores_what_auto_chose():
    rows = planned_rows(*SOLO, "--shapes", "8192", "--num-comm-sms", "2, 64,AUTO")
    [by_default] = planned_rows(*SOLO, "--shapes", "8192")
    assert [row["options"]["num_comm_sms"] for row in rows[:2]] == [2, 64]
    assert [row["option_sources"]["num_comm_sms"] for row in rows] == ["command-line", "command-line", "auto"]
    assert rows[2]["options"] == by_default["options"]
    assert rows[2]["id"] == "ag-gemm-8192x1024x8192-bf16-num_comm_sms=auto"


def test_lists_are_crossed_and_an_override_replaces_a_list_for_its_shape_alone():
    lists = ("--option", "rejoin=true,false,num_comm_sms=4,8")
    rows = planned_rows(*SOLO, "--shapes", "4096,8192", *lists, "--sms-per-shape", "4096=16")
    assert [(row["m"], row["options"]["num_comm_sms"], row["options"]["rejoin"]) for row in rows] == [
        (4096, 16, True), (4096, 16, False), (8192, 4, True), (8192, 8, True), (8192, 4, False), (8192, 8, False),
    ]  # fmt: skip
    assert len({row["id"] for row in rows}) == 6


def test_a_sweep_file_takes_lists():
    Path("s.toml").write_text('shapes = [4096]\n[options]\nnum_comm_sms = [4, "auto"]\nlockstep = [false, true]\n')
    assert [row["options"]["lockstep"] for row in planned_rows("s.toml", *SOLO)] == [False, True, False, True]


def test_the_bad_value_of_a_list_is_named():
    outcome = invoke("sweep", *SOLO, "--dry-run", "--num-comm-sms", "4,200,8")
    assert outcome.status == 2
    assert "200 in --num-comm-sms 4,200,8 leaves no SM to compute" in outcome.err


def test_too_many_combinations_are_refused_before_any_is_made():
    values = ",".join(map(str, range(1, 101)))
    lists = [f"--option={name}={values}" for name in ("num_comm_sms", "chunk_kib", "group_m", "stage_helpers")]
    outcome = invoke("sweep", *SOLO, "--dry-run", "--shapes", "4096", *lists)
    assert (outcome.status, "100,000,000 rows" in outcome.err) == (2, True)
