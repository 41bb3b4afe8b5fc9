"""What happens on a Triton that agg does not know, or that cannot build the Hopper back end."""

import sys
import tomllib
from types import SimpleNamespace

import pytest
import torch

from agg.benchmark.measure.stopwatch import make_stopwatch
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.sweep import fallback
from agg.benchmark.sweep.row import run_row
from agg.config import triton_releases
from agg.config.device import NOMINAL_H100
from agg.config.options import KernelOptions
from agg.errors import BadInput, BadKernel
from agg.kernels.launch import as_bad_kernel
from agg.kernels.triton_differences import can_borrow
from agg.ops import launching
from agg.ops.ag_gemm import launch
from agg.ops.back_ends import Sm90Module
from tests.benchmark.plan.planning import job_for, plan
from tests.commands import ROOT, run
from tests.one_rank import DEVICE, SPEC, AnyRank, integers, make_workspace, offer


@pytest.fixture
def install(monkeypatch):
    def installing(version):
        found = SimpleNamespace(distributions=lambda name: [SimpleNamespace(version=version)] if version else [])
        monkeypatch.setattr(triton_releases, "metadata", found)
        triton_releases.installed_triton.cache_clear()

    yield installing
    triton_releases.installed_triton.cache_clear()


@pytest.mark.parametrize("version", ["3.6.0", "3.7.1+git1a2b3c", "3.9.0"])
def test_a_known_triton_gets_the_hopper_back_end(install, version):
    install(version)
    assert plan(NOMINAL_H100, None, shapes=["4096"])[0].options.backend == "sm90"
    assert triton_releases.unknown_triton_note(90) is None


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0", "4.0.0", None])
def test_an_unknown_triton_gets_the_portable_one_and_cannot_ask_for_the_other(install, version):
    install(version)
    assert plan(NOMINAL_H100, None, shapes=["4096"])[0].options.backend == "portable"
    assert f"this one is {version or 'unknown'}. It uses the portable" in triton_releases.unknown_triton_note(90)
    with pytest.raises(BadInput, match=r"needs Triton 3\.6 to 3\.9, and this one is .* Leave backend"):
        plan(NOMINAL_H100, None, shapes=["4096"], options={"backend": "sm90"})


def test_the_install_asks_for_the_known_releases():
    project, (major, minor) = (
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"],
        triton_releases.NEWEST,
    )
    assert "triton>={}.{}".format(*triton_releases.OLDEST) in project["dependencies"]
    assert f"triton<{major}.{minor + 1}" in project["optional-dependencies"]["dev"]


@pytest.mark.parametrize(
    ("name", "size_bytes", "fits"), [("global_smem", 64, True), ("global_smem", 63, False), ("pool", 64, False)]
)
def test_the_bulk_copy_needs_enough_shared_memory_under_its_name(name, size_bytes, fits):
    ptx = f".extern .shared .align 16 .b8 {name}[];\nmov.u32 buffer, global_smem;"
    assert can_borrow(SimpleNamespace(asm={"ptx": ptx}, metadata=SimpleNamespace(shared=size_bytes)), 64) == fits


def test_a_function_of_gluons_that_has_changed_is_a_bad_kernel():
    with pytest.raises(BadKernel, match=r"could not build the kernel: .* takes exactly one argument"):
        Sm90Module("math").sqrt(1, 2)


def test_bitcode_that_triton_cannot_read_is_not_blamed_on_the_options():
    with pytest.raises(BadKernel, match=r"Install NVSHMEM 3\.4\.5, or a newer Triton\.$"), as_bad_kernel(Exception):
        raise ValueError("Failed to parse library at libnvshmem_device.bc")


@pytest.fixture
def without_gluon(monkeypatch):
    monkeypatch.setattr(launch, "sm90", Sm90Module("triton.no_gluon"))


@pytest.mark.slow
def test_a_sweeps_rows_go_to_the_portable_back_end_which_is_said_once(without_gluon, capsys):
    def run_rows(**options):
        job = job_for(placement="solo", link="hbm", world=2, shapes=["16x8x32", "8x8x32"], impls=["fused"],
                      warmup=0, iters=1, options=options)  # fmt: skip
        fabric, rows = AnyRank(2), plan_rows(job, SPEC, None)
        assert [row.options.backend for row in rows] == ["sm90"] * 2
        return [run_row(job, row, fabric, make_stopwatch(fabric), print)[0] for row in rows]

    fallback._warn_once.cache_clear()
    assert [(row.status, row.options["backend"]) for row in run_rows()] == [("ok", "portable")] * 2
    assert capsys.readouterr().err.count("the slower portable one runs") == 1
    with pytest.raises(BadInput, match=r"is not usable here.*No module named 'triton.no_gluon'"):
        run_rows(backend="sm90")


def test_the_library_goes_to_the_portable_back_end_unless_asked_for_the_other(without_gluon, monkeypatch):
    choose = launching.choose_options
    monkeypatch.setattr(
        launching, "choose_options", lambda one, *rest: choose(one._replace(placement="solo"), *rest)
    )
    workspace, a, weight = make_workspace(2, 4, 32), integers(8, 32), integers(8, 32)
    operands = offer(workspace, a), weight, (out := torch.empty(8, 8, dtype=a.dtype, device=DEVICE)), workspace
    with pytest.raises(BadInput, match="is not usable here"):
        launch.all_gather_gemm(*operands, KernelOptions(backend="sm90"))
    with pytest.warns(UserWarning, match="the slower portable one runs"):
        launch.all_gather_gemm(*operands, KernelOptions())
    assert torch.equal(out.double(), a.double() @ weight.double().T)


@pytest.mark.slow
def test_nothing_imports_the_hopper_kernels_before_it_runs_them():
    code = (
        "import sys, agg.api.functions, agg.benchmark.sweep.driver, agg.benchmark.tune.driver\n"
        "print([name for name in sys.modules if name.startswith('agg.kernels.sm90.')])"
    )
    assert run([sys.executable, "-c", code], ROOT).stdout == "[]\n"
