"""Refusals that only the running ranks can make."""

import pytest

from tests.commands import agg, run, torchrun

pytestmark = pytest.mark.slow
SWEEP = ["sweep", "--placement", "cpu", "--out", "run.json"]
BY_RANK = """
import os, sys
from agg.cli.main import main
sys.argv += ["--shapes", str(32 + 32 * int(os.environ["RANK"]))]
main()
"""


def test_ranks_given_different_shapes_stop_and_name_the_difference(tmp_path):
    (tmp_path / "by_rank.py").write_text(BY_RANK)
    done = run([*torchrun(2), "by_rank.py", *SWEEP], tmp_path)
    assert done.returncode == 1
    assert done.stderr.count("shapes is 32x16x32 on rank 0 and 64x32x64 on rank 1") == 1
    assert not (tmp_path / "run.json").exists()


def test_an_existing_output_is_kept(tmp_path):
    (tmp_path / "run.json").write_text("earlier")
    done = agg(*SWEEP, "--shapes", 32, cwd=tmp_path)
    assert done.returncode == 2 and "--force" in done.stderr
    assert (tmp_path / "run.json").read_text() == "earlier"


def test_an_existing_output_is_kept_under_the_users_torchrun(tmp_path):
    (tmp_path / "run.json").write_text("earlier")
    done = run([*torchrun(2), "-m", "agg", *SWEEP, "--shapes", 32], tmp_path)
    assert done.returncode == 1 and done.stderr.count("run.json exists") == 1
    assert (tmp_path / "run.json").read_text() == "earlier"
