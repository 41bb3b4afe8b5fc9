import shutil
import sys
import zipfile

import pytest

from tests.commands import ROOT, run

pytestmark = pytest.mark.slow


def test_the_wheel_holds_every_module_and_the_command(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    shutil.copytree(ROOT / "agg", tmp_path / "agg", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    sources = {str(path.relative_to(tmp_path)) for path in (tmp_path / "agg").rglob("*") if path.is_file()}
    done = run(
        [sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('dist')"], tmp_path
    )
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources
        [entry_points] = [name for name in wheel.namelist() if name.endswith("entry_points.txt")]
        assert "agg = agg.cli.main:main" in wheel.read(entry_points).decode()
