"""The protocol under random delays: on `cpu`, or at length on `shared` under scripts/gpu_check.sh."""

import json
import os
import sys

import pytest

from tests.commands import ROOT, run

ON_GPU = os.environ["TRITON_INTERPRET"] == "0"


def stress(world, nodes, calls, *flags):
    setup = ("--placement", "shared" if ON_GPU else "cpu", "--world", world, "--nodes", nodes, "--calls", calls)
    return run([sys.executable, "-m", "tests.stress", *setup, *flags], ROOT)


@pytest.mark.parametrize(("world", "nodes"), [(4, 1), (4, 2), (6, 3)] if ON_GPU else [(3, 1), (4, 2)])
def test_no_element_is_wrong(world, nodes):
    calls = 10_000 if ON_GPU else 16
    done = stress(world, nodes, calls)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    assert json.loads(done.stdout).items() >= {"calls": calls, "wrong_elements": 0}.items()


@pytest.mark.parametrize(
    ("guard", "operator", "world", "nodes"),
    [
        ("buffer", "ag-gemm", 2, 1),
        ("rows", "ag-gemm", 2, 1),
        ("cells", "gemm-rs", 2, 1),
        pytest.param("row-of-cells", "gemm-ar", 2, 1, marks=pytest.mark.gpu),
        pytest.param("tokens", "moe", 2, 1, marks=pytest.mark.gpu),
        pytest.param("panels", "moe", 2, 1, marks=pytest.mark.gpu),
        pytest.param("inbox", "gemm-ar", 2, 1, marks=pytest.mark.gpu),
        pytest.param("inbox", "gemm-rs", 2, 1, marks=pytest.mark.gpu),
        ("offers", "chosen-rows", 2, 1),
        ("landing", "ag-gemm", 2, 2),
        ("puts", "ag-gemm", 2, 2),
    ],
)
def test_without_a_guard_some_are(guard, operator, world, nodes):
    done = stress(world, nodes, 10_000 if ON_GPU else 400, "--without", guard, "--op", operator)
    assert done.returncode == 1, done.stderr
    print(done.stdout)
    assert json.loads(done.stdout)["wrong_elements"] > 0, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("world", [2, 4, 8])
@pytest.mark.parametrize("backends", ["portable", "sm90", "sm90 portable"])
def test_no_element_of_a_mixture_of_experts_is_wrong(world, backends):
    done = stress(world, 1, 10_000, "--op", "moe", "--backends", *backends.split())
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    assert json.loads(done.stdout).items() >= {"calls": 10_000, "wrong_elements": 0}.items()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("calls", "flags"),
    [
        (2000, "--option backend=sm90 --op gemm-rs --option flags_in_data=true"),
        (2000, "--backends sm90 portable --op gemm-rs --option flags_in_data=true"),
        (2000, "--option backend=sm90 --op gemm-ar"),
        (2000, "--backends sm90 portable --op gemm-ar"),
        (100_000, "--option backend=sm90 --option mechanism=warps"),
        (100_000, "--option backend=sm90 --option mechanism=sms"),
        (10_000, "--backends sm90 portable"),
        (100_000, "--backends sm90 portable --option mechanism=copy-engine"),
        (10_000, "--backends sm90 portable --nodes 2"),
    ],
)
def test_no_element_is_wrong_on_hopper_nor_where_the_back_ends_serve_one_call(calls, flags):
    done = stress(4, 1, calls, *flags.split())
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    assert json.loads(done.stdout).items() >= {"calls": calls, "wrong_elements": 0}.items()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("guard", "operator"),
    [("buffer", "ag-gemm"), ("rows", "ag-gemm"), ("cells", "gemm-rs"), ("inbox", "gemm-rs")]
    + [(guard, "gemm-ar") for guard in ("inbox", "cells", "rows", "row-of-cells")]
    + [(guard, "moe") for guard in ("tokens", "lineup", "panels")],
)
def test_without_a_guard_some_are_on_hopper_too(guard, operator):
    done = stress(2, 1, 10_000, "--without", guard, "--op", operator, "--option", "backend=sm90")
    assert done.returncode == 1, done.stderr
    print(done.stdout)
    assert json.loads(done.stdout)["wrong_elements"] > 0, done.stderr


@pytest.mark.parametrize(("world", "nodes"), [(4, 2) if ON_GPU else (2, 2)])
def test_a_rank_that_never_launches_is_named(world, nodes):
    done = stress(world, nodes, 8, "--absent", world - 1, "--timeout", 3)
    assert done.returncode == 1
    print(done.stderr)
    assert f"timed out (limit 3 s) waiting for rank {world - 1}" in done.stderr
    assert "Traceback" not in done.stderr
