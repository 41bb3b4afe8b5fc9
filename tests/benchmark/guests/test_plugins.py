"""Plug-ins in a sweep on two ranks, and the ways to name them."""

import sys
from contextlib import suppress
from pathlib import Path

import pytest

from agg.benchmark.guests.blame import MOST_ENDS, Blame, Turns, barred, find_blame
from agg.benchmark.placements.launcher import PID_VARIABLE, SCRATCH_VARIABLE
from agg.benchmark.plan.plugins import parse_plugins
from agg.benchmark.plan.settings import Settings
from agg.benchmark.plan.sweep import make_sweep
from agg.benchmark.records import store
from agg.benchmark.report.plots.marks import Series
from agg.benchmark.sweep.repro import stored_job
from tests.benchmark.records.samples import make_results, make_row
from tests.benchmark.sweep.outcome import outcome
from tests.cli.invoke import invoke
from tests.commands import FEW_SMS, ROOT, agg, user_environment

EXAMPLE = f"Mine={ROOT / 'examples' / 'plugin.py'}:prepare"
FAULTY = ("forgets_its_peers", "remembers", "tires", "scribbles", "widens", "returns_nothing", "raises", "hangs")


def install(folder, target):
    info = folder / "theirs-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[agg.implementations]\ntheirs = {target}\nfused = {target}\n")


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    install(folder, "tests.benchmark.guests.faulty:scatter")
    flags = [f"--plugin={name}={Path(__file__).with_name('faulty.py')}:{name}" for name in FAULTY]
    flags += [
        "--plugin",
        EXAMPLE,
        "--impls",
        "fused,theirs",
        "--op",
        "ag-gemm,gemm-rs",
        "--shapes",
        "8x8x16,4x8x16",
    ]
    flags += ["--placement", "cpu", "--iters", "2", "--timeout", "4", "--out", "run.json"]
    path = f"{user_environment()['PYTHONPATH']}:{ROOT}:{folder}"
    return outcome(agg("sweep", *flags, cwd=folder, PYTHONPATH=path, **FEW_SMS), folder / "run.json")


@pytest.mark.slow
def test_right_ones_are_timed_beside_the_rest_and_every_row_is_kept(done):
    assert [(row["status"], list(row["timings"])) for row in done.rows] == [
        ("ok", ["fused", "Mine"]),
        ("ok", ["fused", "Mine"]),
        ("ok", ["fused", "theirs"]),
        ("ok", ["fused", "hangs", "theirs"]),
    ], done.stderr
    assert {len(timing["samples_ms"]) for row in done.rows for timing in row["timings"].values()} == {2}
    assert done.rows[2]["skipped"] == {"Mine": "it only gathers"}
    assert (done.status, "Traceback" in done.stderr, "Stopped" in done.stderr) == (1, False, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("forgets_its_peers", "had a rel_error of"),
        ("remembers", "on rank 0 before timing"),
        ("tires", "on rank 0 after timing"),
        ("scribbles", "changed its operands"),
        ("widens", "returned torch.float32, and not torch.bfloat16, on rank 0 before timing"),
        ("returns_nothing", "returned a NoneType"),
        ("raises", "raised SystemExit on rank 0: no licence"),
        ("hangs", "did not finish within the timeout of 4 s"),
    ],
)
def test_a_faulty_one_is_named_with_its_fault(done, name, words):
    fault = done.rows[2]["faults"][name]
    assert fault.startswith(name) and words in fault
    assert f"8x8x16: {fault}" in done.stdout


def test_the_example_is_short():
    assert len((ROOT / "examples" / "plugin.py").read_text().splitlines()) < 30


@pytest.mark.parametrize(
    ("impls", "timed"), [(None, ["Mine", "theirs"]), (["gemm"], ["gemm", "Mine"]), (["theirs"], ["Mine", "theirs"])]
)
def test_an_installed_one_enters_unless_impls_leaves_it_out(tmp_path, monkeypatch, impls, timed):
    install(tmp_path, "not_imported:prepare")
    monkeypatch.syspath_prepend(tmp_path)
    settings = Settings(placement="cpu", impls=impls, backward=True)
    (forward, _, weights), warnings = make_sweep(settings, {}, lambda: 0, parse_plugins([EXAMPLE]))
    assert list(forward.impls if impls else forward.impls[-2:]) == timed
    assert weights.guests == [] and "'fused' has a name that agg cannot use" in warnings[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("k.py", "has no '='"),
        ("a=k.py", "does not name a file and a function"),
        ("a=missing.py:f", "Cannot read the plug-in missing.py"),
        ("a=k.py:g", "has no function g"),
        ("a=broken.py:f", "is not valid Python"),
        ("Serial=k.py:f", "cannot be named 'Serial'"),
        ("a,b=k.py:f", "cannot be named 'a,b'"),
        ("a=k.py:f --plugin A=k.py:f", "Two plug-ins are named A"),
        ("a=k.py:f --op gather", "takes no plug-ins"),
        ("a=k.py:f --out k.py --force", "is the plug-in, which would be lost"),
    ],
)
def test_a_bad_flag_is_refused_without_running_the_file(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("k.py").write_text("raise SystemExit(7)\ndef f(case): ...\n")
    Path("broken.py").write_text("def f(:\n")
    status, _, err = invoke("sweep", "--plugin", *flags.split())
    assert (status, message in err) == (2, True), err


def test_repro_asks_for_the_flag_even_for_an_installed_one(tmp_path, monkeypatch):
    install(tmp_path, "not_imported:prepare")
    monkeypatch.syspath_prepend(tmp_path)
    row = make_row({"fused": 1.0, "theirs": 2.0})
    store.save(make_results(row), tmp_path / "run.json", overwrite=False)
    status, _, err = invoke("repro", tmp_path / "run.json")
    assert (status, "Add --plugin theirs=FILE.py:FUNCTION" in err) == (2, True)
    assert stored_job(row, None, {}, parse_plugins(["theirs"])).impls == ("fused", "theirs")


@pytest.mark.parametrize(
    ("behind", "death", "blame"),
    [
        ("a", None, Blame("row", "a", "hung, or left its rank unable to go on")),
        ("a", "Rank 1 was ended by SIGSEGV.", Blame("row", "a", "crashed: rank 1 was ended by SIGSEGV")),
        ("a", "Rank 1 was ended by SIGKILL.", Blame("row", "a", "crashed: rank 1 was ended by SIGKILL")),
        (None, None, None),
    ],
)
def test_the_turn_that_the_others_wait_for_is_blamed(tmp_path, monkeypatch, behind, death, blame):
    monkeypatch.setenv(PID_VARIABLE, "1")
    monkeypatch.setenv(SCRATCH_VARIABLE, str(tmp_path))
    ahead, late = (Turns("row", rank, 1) for rank in range(2))
    with ahead.take(behind):
        pass
    with ahead.take("b"), late.take(behind):
        ahead.explain("lost its peer")
        assert find_blame(tmp_path, death) == blame


@pytest.mark.parametrize("status", [0, 2])
def test_one_that_exits_with_a_status_of_aggs_own_has_crashed(tmp_path, monkeypatch, status):
    orders = []

    def workers(scratch, order, load_driver):
        orders.append(order)
        if order.blames:
            return 1
        monkeypatch.setenv(SCRATCH_VARIABLE, str(scratch))
        with suppress(SystemExit), Turns("row", 0, 1).take("a"):
            sys.exit()
        return status

    monkeypatch.setenv(PID_VARIABLE, "1")
    monkeypatch.setattr("agg.benchmark.sweep.start._launch_in", workers)
    assert invoke("sweep", "--placement", "cpu", "--out", tmp_path / "run.json").status == 1
    assert orders[-1].blames == (Blame("row", "a", f"crashed: a rank exited with status {status}"),)


def test_one_that_keeps_ending_the_workers_is_left_out_of_the_rest():
    blames = [Blame(f"row {number}", "a", "hung") for number in range(MOST_ENDS)]
    assert (barred(blames[:-1], "other"), barred(blames, "row 0")) == ({}, {"a": "a hung."})
    assert list(barred(blames, "other")) == ["a"]


def test_two_of_them_differ_in_a_plot():
    rows = [make_row({"fused": 1.0, "a": 2.0, "b": 3.0})]
    assert len({Series.of(impl, rows).colour for impl in rows[0].timings}) == 3
