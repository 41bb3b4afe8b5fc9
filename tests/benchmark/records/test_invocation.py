"""What a results file says of the command and the variables, and what it must not."""

import pytest

from agg.benchmark.records.invocation import describe_invocation


@pytest.fixture(autouse=True)
def a_named_user_on_a_named_host(monkeypatch):
    monkeypatch.setattr("getpass.getuser", lambda: "someuser")
    monkeypatch.setattr("socket.gethostname", lambda: "node17.example.com")


def test_paths_lose_their_folders_and_the_names_of_user_and_host():
    command = ["agg", "sweep", "/home/someuser/a b.toml", "--out=/x/someuser_node17.json", "--link", "12.5GB/s"]
    assert (
        describe_invocation(command, {})["command"] == "agg sweep 'a b.toml' --out=USER_HOST.json --link 12.5GB/s"
    )


def test_each_path_of_a_list_and_a_plugins_file_lose_their_folders():
    command = ["--link", "hbm,50GB/s,/home/someuser/log", "--model=/a/b,/c/d", "--plugin", "mine=/someuser/k.py:f"]
    assert describe_invocation(command, {})["command"] == "--link hbm,50GB/s,log --model=b,d --plugin mine=k.py:f"


def test_a_bare_name_is_a_path_after_a_flag_that_takes_one():
    assert describe_invocation(["--model", "someuser", "--out=node17"], {})["command"] == "--model USER --out=HOST"


def test_a_file_name_that_is_not_utf_8_can_still_be_saved():
    assert describe_invocation(["--out", "\udcff.json"], {})["command"] == "--out '?.json'"


def test_only_variables_that_bear_on_speed_are_kept_and_only_harmless_values():
    kept = {"AG_GEMM_INTRA_OVERRIDE_4096": "4", "CUDA_VISIBLE_DEVICES": "0,1", "NCCL_ALGO": "Ring"}
    hidden = {"NCCL_DEBUG_FILE": "/home/someuser/log", "NCCL_COMM_ID": "node17:1", "NCCL_HOSTID": "17"}
    dropped = {"HOME": "/home/someuser", "HF_TOKEN": "hf_1", "NCCL_API_KEY": "1234", "TORCH_PASSWORD": "x"}
    variables = describe_invocation([], kept | hidden | dropped)["variables"]
    assert variables == kept | dict.fromkeys(hidden, "(set)")
