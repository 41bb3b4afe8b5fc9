"""The set-up scripts' decisions. Nothing is really installed."""

import re

import pytest

from tests.benchmark.sweep.mock_checkout import MockCheckout


@pytest.fixture
def checkout(tmp_path):
    return MockCheckout(tmp_path.resolve())


@pytest.fixture
def installed(checkout):
    checkout.install()
    return checkout


def edit_pyproject(checkout):
    with (checkout.root / "pyproject.toml").open("a") as file:
        file.write("# edited\n")


def test_without_a_gpu_a_pinned_torch_goes_in_before_the_package(checkout):
    venv, torch, package = checkout.install()
    assert (venv, package) == ("venv", "pip -e .[dev]")
    assert re.fullmatch(r"pip torch==[\d.]+", torch)


def test_a_later_run_calls_no_pip_and_says_nothing(installed):
    assert installed.call("test.sh", "--install-only") == []
    assert installed.said == ""


def test_a_changed_pyproject_installs_again_into_the_same_venv(installed):
    edit_pyproject(installed)
    assert [call.split()[0] for call in installed.install()] == ["pip", "pip"]


def test_a_moved_checkout_installs_again(installed):
    installed.root = installed.root.rename(installed.folder / "moved")
    assert "pip -e .[dev]" in installed.install()


def test_an_interrupted_install_starts_afresh(installed):
    installed.install("--gpu", MOCK_PIP="killed", status=1)
    calls = installed.install()
    assert (calls[0], calls[-1]) == ("venv", "pip -e .[dev]")


def test_a_failed_install_is_tried_again(checkout):
    checkout.install(MOCK_PIP="offline", status=1)
    assert "network" in checkout.said
    assert "pip -e .[dev]" in checkout.install()


def test_a_failed_upgrade_leaves_the_working_install(installed):
    installed.install("--gpu", MOCK_PIP="offline", status=1)
    assert installed.install() == []


@pytest.mark.parametrize(("arguments", "variables"), [(["--gpu"], {}), ([], {"MOCK_GPU": "NVIDIA H100"})])
def test_a_gpu_install_replaces_a_cpu_torch_and_adds_the_extra(installed, arguments, variables):
    [call] = installed.install(*arguments, **variables)
    assert re.fullmatch(r"pip torch===[\d.]+ -e \.\[dev,gpu\]", call)


def test_a_login_nodes_gpu_install_serves_nodes_with_and_without_a_gpu(checkout):
    checkout.install("--gpu")
    assert checkout.install(MOCK_GPU="NVIDIA H100") == checkout.install() == []
    edit_pyproject(checkout)
    assert checkout.install() == ["pip -e .[dev,gpu]"]


def test_a_torch_for_cuda_12_gets_its_own_extra(checkout):
    checkout.install("--gpu")
    edit_pyproject(checkout)
    assert checkout.install(MOCK_CUDA="12.8") == ["pip -e .[dev,gpu-cu12]"]


def test_an_old_python_is_refused_with_both_versions(checkout):
    assert checkout.install(MOCK_VERSION="3.9.2", status=1) == []
    assert "Python 3.11 or newer" in checkout.said and "3.9.2" in checkout.said


def test_run_passes_its_arguments_on_and_plots_in_a_new_folder_under_runs(installed):
    sweep, plot = installed.call("run.sh", "my sweep.toml", "--shapes", "64")
    [out] = installed.root.glob("runs/*/run.json")
    assert sweep == f"sweep|--out|{out}|my sweep.toml|--shapes|64"
    assert plot == f"plot|--out|{out.parent}|--|{out}"
    installed.call("run.sh")
    assert len(list(installed.root.glob("runs/*/run.json"))) == 2


def test_run_plots_beside_an_output_that_the_user_names(installed):
    assert installed.call("run.sh", "--out", "a b/c.json") == [
        "sweep|--out|a b/c.json",
        "plot|--out|a b|--|a b/c.json",
    ]
    assert (installed.folder / "a b/c.json").exists()


@pytest.mark.parametrize(("status", "commands"), [(1, ["sweep", "plot"]), (2, ["sweep"]), (130, ["sweep"])])
def test_run_keeps_the_sweeps_status_and_plots_only_a_finished_one(installed, status, commands):
    calls = installed.call("run.sh", MOCK_STATUS=str(status), status=status)
    assert [call.split("|")[0] for call in calls] == commands


@pytest.mark.parametrize(
    ("arch", "settings", "sweep"),
    [
        ("sm_90", [], "sweep|--option|mechanism=auto,sms|--out|c.json"),
        ("sm_90", ["--shapes", "64"], "sweep|--out|c.json|--shapes|64"),
        ("sm_100", [], "sweep|--out|c.json"),
    ],
)
def test_only_the_default_sweep_on_hopper_adds_the_split(installed, arch, settings, sweep):
    assert installed.call("run.sh", "--out", "c.json", *settings, MOCK_ARCH=arch)[0] == sweep


def test_a_dry_run_is_not_plotted(installed):
    assert installed.call("run.sh", "--dry-run") == ["sweep|--dry-run"]


def test_the_test_script_runs_pytest_in_the_checkout_and_keeps_its_status(installed):
    calls = installed.call("test.sh", "-k", "a and b", MOCK_STATUS="1", status=1)
    assert calls == [f"pytest|-n|auto|--dist|loadgroup|-k|a and b|in {installed.root}"]


def test_the_fast_tier_leaves_out_the_slow_tests(installed):
    [call] = installed.call("test.sh", "--fast")
    assert "|-m|not slow|" in call and "--fast" not in call
