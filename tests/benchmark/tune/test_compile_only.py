"""Compiling for a GPU that is not here, through an assembler that is watched and sometimes fails."""

import json

import pytest
from triton.backends.nvidia.compiler import get_ptxas

from tests.cli.invoke import invoke, invoke_without_torch

pytestmark = pytest.mark.slow
LISTED = {"name": "Some GPU", "arch": "sm_100", "sm_count": 114, "shared_bytes": 232_448}
ASSEMBLER = """#!/bin/sh
echo "$@" >> "$0.log"
case "$*" in
    *"--opt-level 1"*) echo "ptxas fatal : Register allocation failed" >&2; exit 255;;
    *"--opt-level 2"*) kill -SEGV $PPID;;
esac
exec {real} "$@"
"""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compile")
    (folder / "ptxas").write_text(ASSEMBLER.format(real=get_ptxas(100).path))
    (folder / "ptxas").chmod(0o700)
    (folder / "gpus.json").write_text(json.dumps({"devices": [LISTED, LISTED | {"index": 1}]}))
    (folder / "space.toml").write_text("opt_level = [0, 1, 2, 3]\nnum_stages = [6, 16]\n")
    variables = dict.fromkeys(("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"), str(folder / "ptxas"))
    variables |= {"TRITON_CACHE_DIR": str(folder / "triton"), "TRITON_DISABLE_LINE_INFO": "1"}
    flags = ("--shapes", "4096", "--op", "gemm-rs", "--devices", "gpus.json", "--space", "space.toml")
    done = invoke_without_torch("tune", *flags, cwd=folder, **variables)
    assert done.returncode == 0, done.stderr
    return folder, json.loads((folder / "tuned.json").read_text())


def test_each_variant_is_compiled_or_rejected_with_its_reason(compiled):
    tuning = compiled[1]
    [search] = tuning["searches"]
    assert (search["device"], search["sm_count"], search["status"]) == ("Some GPU", 114, "compiled")
    found = {(one["options"]["num_stages"], one["options"]["opt_level"]): one for one in tuning["variants"]}
    assert len(found) == 8
    assert {key for key, variant in found.items() if variant["status"] == "ok"} == {(6, 0), (6, 3)}
    assert 6 * (128 + 128) * 64 * 2 <= found[6, 0]["shared_bytes"] <= LISTED["shared_bytes"]
    assert "Register allocation failed" in found[6, 1]["reason"]
    assert "The compiler crashed" in found[6, 2]["reason"]
    assert "needs 540,800 bytes of shared memory, and Some GPU has 232,448" in found[16, 3]["reason"]


def test_opt_level_reaches_the_assembler_and_changes_the_binary(compiled):
    folder = compiled[0]
    assert all(f"--opt-level {level} " in (folder / "ptxas.log").read_text() for level in range(4))
    assert len({cubin.read_bytes() for cubin in (folder / "triton").glob("*/*.cubin")}) == 2


def test_a_missing_assembler_is_named(tmp_path):
    missing, out = str(tmp_path / "no-ptxas"), tmp_path / "t.json"
    outcome = invoke("tune", "--shapes", "4096", "--arch", "sm_90", "--out", out, TRITON_PTXAS_PATH=missing)
    assert (outcome.status, f"{missing}, and there is no such program" in outcome.err) == (2, True)
    assert not out.exists()
