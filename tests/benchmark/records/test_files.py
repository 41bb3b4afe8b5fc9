import errno
import os

import pytest

from agg.errors import AggError, BadInput
from agg.files import check_output, read_text, write_atomically


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.json"


def failing(code):
    def fail(*arguments, **keywords):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_file_is_overwritten_only_when_asked(path, monkeypatch, hard_links):
    if not hard_links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    write_atomically(path, b"first", overwrite=False)
    with pytest.raises(BadInput, match="--force"):
        write_atomically(path, b"second", overwrite=False)
    assert path.read_bytes() == b"first"
    write_atomically(path, b"third", overwrite=True)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"third", ["run.json"])


def test_a_full_disk_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(AggError, match="No space left"):
        write_atomically(path, b"new", overwrite=True)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", ["run.json"])


def test_a_reader_in_mid_file_keeps_the_old_contents(path):
    path.write_bytes(b"old")
    with path.open("rb") as reader:
        write_atomically(path, b"new", overwrite=True)
        assert reader.read() == b"old"


def test_a_folder_that_became_a_file_is_reported(path):
    path.touch()
    with pytest.raises(AggError, match="Not a directory"):
        write_atomically(path / "inner.json", b"new", overwrite=True)


def test_a_symbolic_link_is_written_through(path):
    link = path.with_name("latest.json")
    link.symlink_to(path)
    write_atomically(link, b"new", overwrite=False)
    assert (link.is_symlink(), path.read_bytes()) == (True, b"new")


def test_checking_an_output_makes_its_folder_and_no_file(tmp_path):
    check_output(tmp_path / "a" / "b" / "run.json", overwrite=False)
    assert os.listdir(tmp_path / "a" / "b") == []


def test_an_output_in_a_read_only_folder_is_refused(path, monkeypatch):
    # Permission bits do not stop root, who runs the tests in most containers.
    monkeypatch.setattr(type(path), "touch", failing(errno.EACCES))
    with pytest.raises(BadInput, match=r"Permission denied\. Choose another --out"):
        check_output(path, overwrite=False)


def test_an_output_with_too_long_a_name_is_refused(tmp_path):
    with pytest.raises(BadInput, match="too long"):
        check_output(tmp_path / ("n" * 300), overwrite=False)


def test_an_oversized_input_is_refused(path, monkeypatch):
    monkeypatch.setattr("agg.files.MAX_INPUT_BYTES", 2**20)
    path.write_bytes(bytes(2**20 + 1))
    with pytest.raises(BadInput, match="over 1 MiB"):
        read_text(path, "results file")
