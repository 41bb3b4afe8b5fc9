import pytest

from agg.benchmark.plan.settings import Settings
from agg.benchmark.plan.sweep import make_sweep
from agg.benchmark.plan.sweep_file import read_sweep_file


@pytest.mark.parametrize(("line", "measured"), [("", True), ("energy = false", False)])
def test_every_world_and_phase_measures_energy_unless_told_not_to(line, measured, tmp_path):
    (tmp_path / "sweep.toml").write_text(f"world = [2, 4]\nbackward = true\n{line}")
    jobs, _ = make_sweep(Settings(placement="solo").over(read_sweep_file(tmp_path / "sweep.toml")), {}, lambda: 1)
    assert [job.energy for job in jobs] == [measured] * 6
