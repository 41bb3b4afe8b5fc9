import json
from typing import NamedTuple


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str
    rows: list


def rows_in(path):
    return json.loads(path.read_text())["rows"]


def outcome(done, path):
    assert path.exists(), done.stderr
    return Outcome(done.returncode, done.stdout, done.stderr, rows_in(path))


def launched(rows, role="comm_ctas"):
    return [row["launched"][role] for row in rows]
