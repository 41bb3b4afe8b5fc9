"""Planning one sweep over several operators, worlds, dtypes, links and models, and over the backward pass."""

import json
from pathlib import Path

import pytest

from tests.cli.invoke import invoke, planned_rows

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128}


def solo(flags, **variables):
    return planned_rows("--placement", "solo", *flags.split(), **variables)


def shape(row):
    return row["m"], row["n"], row["k"]


def test_a_model_gives_a_row_for_each_layer_world_token_count_and_phase():
    rows = solo("--model llama3-70b --op ag-gemm,gemm-rs --world 2,4,8 --tokens 1,16,256,4k,8k --backward")
    roles = {(row["layer"], row["world"], row["tokens"], row["phase"]): row for row in rows}
    assert len(rows) == len(roles) == len({row["id"] for row in rows}) == 4 * 3 * 5 * 3
    found = {key[::3]: (row["op"], *shape(row)) for key, row in roles.items() if key[1:3] == (8, 256)}
    assert found.items() >= {
        ("qkv", "forward"): ("ag-gemm", 256, 1280, 8192),
        ("qkv", "input-gradient"): ("gemm-rs", 256, 8192, 1280),
        ("qkv", "weight-gradient"): ("ag-wgrad", 256, 1280, 8192),
        ("mlp-down", "forward"): ("gemm-rs", 256, 8192, 3584),
        ("mlp-down", "input-gradient"): ("ag-gemm", 256, 3584, 8192),
        ("mlp-down", "weight-gradient"): ("wgrad", 256, 8192, 3584),
    }.items()  # fmt: skip


def test_a_row_is_planned_as_it_is_alone():
    common = "--shapes 4k,8k --sms-per-shape 4k=8"
    together = solo(f"{common} --op ag-gemm,gemm-rs --world 4,8 --link nvlink4,50GB/s")
    alone = [
        row
        for world in (4, 8)
        for link in ("nvlink4", "50GB/s")
        for op in ("ag-gemm", "gemm-rs")
        for row in solo(f"{common} --op {op} --world {world} --link {link}")
    ]
    assert [row | {"id": ""} for row in together] == [row | {"id": ""} for row in alone]
    assert (together[-1]["id"], alone[-1]["id"]) == (
        "gemm-rs-8192x8192x1024-bf16-w8-50GBps",
        "gemm-rs-8192x8192x1024-bf16",
    )


@pytest.mark.parametrize(
    ("flag", "values"),
    [
        ("--op ", "ag-gemm,gemm-rs"),
        ("--world ", "2,4"),
        ("--dtype ", "bf16,fp16"),
        ("--link ", "hbm,nvlink4"),
        ("--model ", "llama3-8b,llama3-70b"),
        ("--num-comm-sms ", "4,8"),
        ("--option num_stages=", "2,3"),
    ],
)
def test_a_repeated_flag_adds_to_the_list(flag, values):
    first, second = values.split(",")
    listed = solo(f"--shapes 4k {flag}{values}")
    assert solo(f"--shapes 4k {flag}{first} {flag}{second} {flag}{first}") == listed
    assert len(listed) > len(solo(f"--shapes 4k {flag}{second}"))


def test_a_sweep_file_takes_lists_and_a_flag_replaces_one():
    Path("s.toml").write_text('op = "ag-gemm,gemm-rs"\nworld = [2, 4]\nmodel = ["llama3-8b"]\nbackward = true\n')
    flags = "--op ag-gemm,gemm-rs --model llama3-8b --backward"
    assert solo("s.toml") == solo(f"{flags} --world 2,4")
    assert solo("s.toml --world 8") == solo(f"{flags} --world 8")


def test_tokens_are_padded_and_identical_rows_point_to_the_first():
    one, five, eight, nine = solo("--model llama3-8b --tokens 1,5,8,9")[:4]
    padding = [(row["tokens"], row["m"], row.get("padded_tokens")) for row in (one, five, eight, nine)]
    assert padding == [(1, 8, 7), (5, 8, 3), (8, 8, None), (9, 16, 7)]
    assert [row.get("same_as") for row in (one, five, eight, nine)] == [None, one["id"], one["id"], None]
    assert eight["id"] == "ag-gemm-8x768x4096-bf16"


def test_what_is_written_twice_runs_twice():
    assert not any("same_as" in row for row in solo("--shapes 64,64 --model llama3-8b --tokens 8,8"))


def test_two_models_of_one_family_stay_apart_and_a_path_may_hold_a_comma():
    Path("a,1.json").write_text(json.dumps(LLAMA))
    Path("b.json").write_text(json.dumps(LLAMA | {"intermediate_size": 256}))
    rows = solo("--model a,1.json --model b.json --world 2 --tokens 4 --shapes 64")
    assert [row.get("label") for row in rows] == [None, "llama qkv", "llama mlp", "llama (2) qkv", "llama (2) mlp"]
    assert (rows[3]["id"], rows[3]["same_as"]) == (rows[1]["id"] + "-2", rows[1]["id"])


def test_a_models_name_that_is_not_valid_text_can_still_be_saved():
    Path("a.json").write_text(json.dumps(LLAMA | {"model_type": "\ud800x"}))
    assert solo("--model a.json --world 2")[0]["model"] == "?x"


def test_each_operator_dtype_and_link_takes_what_is_meant_for_it():
    rows = solo(
        "--op ag-gemm,gemm-rs,gather --dtype bf16,fp8 --link hbm,nvlink4 --link-latency 1us --shapes 4k "
        "--sizes 1MiB --option chunk_kib=32,fast_accum=true --impls fused,gather",
        AG_GEMM_INTRA_OVERRIDE_4096="2",
    )
    given = {
        (row["op"], row["dtype"]): {
            name for name, at in row["option_sources"].items() if at not in ("default", "auto")
        }
        for row in rows
    }
    assert given == {
        ("gemm-rs", "fp8"): {"fast_accum"},
        ("ag-gemm", "bf16"): {"chunk_kib", "num_intra_comm_sms"},
        ("gemm-rs", "bf16"): set(),
        ("gather", "bf16"): {"chunk_kib"},
        ("ag-gemm", "fp8"): {"chunk_kib", "num_intra_comm_sms", "fast_accum"},
    }
    assert {row["link"]: row.get("link_latency_us") for row in rows} == {"hbm": None, "nvlink4": 1}


def test_an_override_is_unused_only_if_no_job_takes_it():
    err = invoke("sweep", "--dry-run", "--world", "2,4", "--shapes", "64", "--sms-per-shape", "64x16x64=3,32=3").err
    assert [line.split()[3] for line in err.splitlines() if "no effect" in line] == ["32=3"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--world 2,x", "'x' is not a whole number"),
        ("--world ,", "The list for world is empty"),
        ("--world 2,3 --shapes 64", "3 ranks"),
        ("--op ag-gemm,gemmrs", "Did you mean gemm-rs?"),
        ("--op wgrad", "Unknown op 'wgrad'"),
        ("--op gather --backward", "--op gather has no backward pass"),
        ("--dtype fp8 --backward", "--dtype fp8 has no backward pass"),
        ("--op gemm-rs --dtype bf16,fp8 --option block_k=16", "too small for FP8"),
        ("--op ag-gemm,gemm-rs --option fast_accum=true", "fast_accum is for FP8"),
        ("--op ag-gemm,gemm-rs --impls fused,cublas", "Unknown implementation 'cublas'"),
    ],
)
def test_a_bad_list_is_refused(flags, message):
    status, _, err = invoke("sweep", "--dry-run", *flags.split())
    assert (status, message in err) == (2, True), err


@pytest.mark.parametrize(
    ("tokens", "noted"),
    [("16,384", True), ("4096,32,768", True), ("1,16,256,4k", False), ("64,512", False), ("16, 384", False)],
)
def test_a_list_that_looks_like_one_number_gets_a_note(tokens, noted):
    _, out, err = invoke("sweep", "--dry-run", "--placement", "solo", "--model", "llama3-8b", "--tokens", tokens)
    assert ("For one number, write" in err) == noted
    assert len(json.loads(out)["rows"]) == 2 * len(tokens.split(","))
