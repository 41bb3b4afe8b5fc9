import errno
import itertools
import os

import pytest

from agg.benchmark.records import store
from agg.benchmark.records.growing import GrowingFile
from agg.errors import AggError, BadInput
from tests.benchmark.records.samples import make_results, make_row
from tests.benchmark.records.test_files import failing


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.json"


def begun(path):
    """The results, and a function that adds and saves a row."""
    file, results = GrowingFile(path), make_results(make_row(id="000"))
    file.write(results, overwrite=True)

    def add():
        results.rows.append(make_row(id=f"{len(results.rows):03}", error="é\n"))
        file.add_last_row(results)

    return results, add


def written_bytes():
    with open("/proc/self/io") as counts:
        return int(counts.read().split()[3])


@pytest.mark.parametrize("hard_links", [True, False])
def test_after_each_row_the_file_is_as_if_written_whole(path, monkeypatch, hard_links):
    if not hard_links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    with GrowingFile(path).claimed():
        results, add = begun(path)
        for _ in range(4):
            add()
            assert path.read_text() == store.dumps(results)
    assert os.listdir(path.parent) == ["run.json"]


def test_every_row_writes_as_many_bytes(path):
    results, add = begun(path)
    add()
    costs = set()
    for _ in range(50):
        before = written_bytes()
        add()
        costs.add(written_bytes() - before)
    assert len(costs) == 1 and costs.pop() < 3 * len(store.dumps_further_row(results.rows[-1]))


@pytest.mark.parametrize("step", range(4))
def test_a_sweep_that_ends_at_any_step_leaves_a_whole_file(path, monkeypatch, step):
    results, add = begun(path)
    add()
    steps = itertools.count()

    def fatal(call):
        def stand_in(*arguments):
            if next(steps) == step:
                raise SystemExit
            call(*arguments)

        return stand_in

    for name in ("fsync", "link", "replace"):
        monkeypatch.setattr(os, name, fatal(getattr(os, name)))
    with pytest.raises(SystemExit):
        add()
    assert store.load(path).rows == results.rows[: 3 if step == 3 else 2]


def test_a_full_disk_keeps_the_rows_so_far(path, monkeypatch):
    results, add = begun(path)
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(AggError, match="No space left"):
        add()
    assert store.load(path).rows == results.rows[:1]


def test_a_file_that_was_moved_away_is_left_alone_and_written_again(path):
    results, add = begun(path)
    add()
    moved = path.rename(path.with_name("moved.json"))
    add()
    add()
    assert (len(store.load(moved).rows), store.load(path)) == (2, results)


def test_a_file_has_one_sweep_at_a_time_by_any_name(path):
    link = path.with_name("latest.json")
    link.symlink_to(path)
    with GrowingFile(path).claimed():
        for _ in range(2):  # a refusal leaves the claim standing
            with pytest.raises(BadInput, match="Another sweep is writing"), GrowingFile(link).claimed():
                pass
    with GrowingFile(link).claimed():
        assert len(os.listdir(path.parent)) == 2
