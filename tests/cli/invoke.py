"""The `agg` command in this process, on a machine without a GPU."""

import io
import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from agg.cli.main import main
from tests.commands import run, user_environment


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def invoke(*arguments, **variables):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["agg", *map(str, arguments)]),
        mock.patch.dict(os.environ, user_environment(**variables), clear=True),
        mock.patch("agg.comm.topology._driver", return_value=None),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    return Outcome(stop.value.code, out.getvalue(), err.getvalue())


def planned_rows(*arguments, **variables):
    outcome = invoke("sweep", "--dry-run", *arguments, **variables)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)["rows"]


def invoke_without_torch(*arguments, cwd, **variables):
    """In a new process, where an import of torch or Triton fails."""
    script = "import sys; sys.modules.update(torch=None, triton=None); from agg.cli.main import main; main()"
    return run([sys.executable, "-c", script, *arguments], cwd, **variables)
