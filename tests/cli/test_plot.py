import os
from pathlib import Path
from xml.etree import ElementTree

import pytest

from agg.benchmark.records import store
from agg.benchmark.report.plots.by_shape import QUANTITIES
from tests.benchmark.records.samples import FORMAT_1, make_results, make_row
from tests.cli.invoke import invoke, invoke_without_torch
from tests.commands import ROOT


def save(name, *rows, **environment):
    Path(name).parent.mkdir(exist_ok=True)
    store.save(make_results(*rows, **environment), Path(name), overwrite=False)
    return name


def svg_text(path):
    return "\n".join(text.text or "" for text in ElementTree.parse(path).iterfind(".//{*}text"))


@pytest.mark.slow
def test_a_real_run_gives_png_and_svg_without_torch_on_an_ascii_terminal(tmp_path):
    done = invoke_without_torch("plot", FORMAT_1, "--out", "new/é", cwd=tmp_path, PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == len(os.listdir("new/é")) == 4
    for quantity in ("time", "tflops"):
        assert Path(f"new/é/format-1-{quantity}.png").read_bytes().startswith(b"\x89PNG")
        assert "placement cpu, no link" in svg_text(f"new/é/format-1-{quantity}.svg")


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_title_names_placement_and_link_and_a_files_text_stays_text():
    device = r"$\nope{$ <b>&amp; 显卡"
    assert invoke("plot", save("run.json", make_row({"_$mine$": 1.0}), device=device + "\0")).status == 0
    text = svg_text("plots/run-time.svg")
    assert "placement solo, link 7GB/s" in text
    assert device + r"\x00" in text
    assert "_$mine$" in text


@pytest.mark.slow
def test_files_of_one_name_and_links_in_one_file_each_get_their_own_plots():
    hbm, host, rate_limited = (make_row({"gather": 1.0}, link=link) for link in ("hbm", "host", "7GB/s"))
    assert invoke("plot", save("a/run.json", hbm, host), save("b/run.json", rate_limited)).status == 0
    assert len([name for name in os.listdir("plots") if "-run" in name]) == 6
    for stem, link in (("a-run", "hbm"), ("a-run-2", "host"), ("b-run", "7GB/s")):
        assert f"link {link}" in svg_text(f"plots/{stem}-time.svg")


def test_a_failed_row_gets_a_warning():
    status, _, err = invoke("plot", save("run.json", make_row({"gather": 1.0}), make_row(status="failed", m=16)))
    assert status == 0
    assert "no times are drawn for 16x1000x1000" in err


def test_a_file_without_times_is_refused_before_anything_is_drawn():
    status, _, err = invoke("plot", FORMAT_1, save("dry.json", make_row({}, status="planned")))
    assert (status, os.listdir()) == (2, ["dry.json"])
    assert "dry.json has no row that was timed" in err


def test_an_output_folder_that_is_a_file_is_refused():
    status, _, err = invoke("plot", save("run.json"), "--out", "run.json")
    assert status == 2
    assert "run.json is not a folder" in err


@pytest.mark.slow
def test_several_files_are_overlaid_under_each_ones_set_up():
    Path("theirs.json").write_text('{"sizes": [4096], "nccl_ms": [0.777], "world_size": 8}')
    ours = save("ours.json", make_row({"fused": 0.555, "gemm": 0.4}, m=4096, n=512, k=4096))
    assert invoke("plot", ours, "theirs.json").status == 0
    text = svg_text("plots/overlay-time.svg")
    for wanted in ("ours: fused", "theirs: serial", "0.555", "0.777", "placement solo", "placement gpus"):
        assert wanted in text
    assert text.count("4096x512x4096") == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_long_names_are_shortened_and_collapse_no_plot():
    assert invoke("plot", save("run.json", make_row({"y" * 360: 1.0}, label="x" * 356 + " qkv"))).status == 0
    assert max(map(len, svg_text("plots/run-time.svg").splitlines())) < 100


@pytest.mark.slow
def test_runs_over_several_worlds_overlay_world_by_world_as_curves_over_tokens(monkeypatch):
    monkeypatch.setattr("agg.benchmark.report.plots.render.render", lambda *_: [])
    monkeypatch.setattr("agg.benchmark.report.plots.overlay.QUANTITIES", QUANTITIES[:1])
    rows = [make_row(m=8 << power, world=world) for power in range(13) for world in (2, 8)]
    rows.append(make_row(op="wgrad"))
    assert invoke("plot", save("a.json", *rows), save("b.json", *rows[2:])).status == 0
    assert sorted(os.listdir("plots"))[1::2] == ["overlay-w2-time.svg", "overlay-w8-time.svg"]
    text = svg_text("plots/overlay-w8-time.svg")
    assert all(wanted in text for wanted in ("M: tokens over all ranks", "a-w8: fused", "b-w8: serial", "world 8"))


@pytest.mark.slow
def test_a_models_layers_of_both_operators_share_one_picture_unless_their_worlds_differ(monkeypatch):
    monkeypatch.setattr("agg.benchmark.report.plots.render.render", lambda *_: [])
    monkeypatch.setattr("agg.benchmark.report.plots.render.render_overlays", lambda *_: [])
    assert invoke("plot", ROOT / "results" / "grid.json", ROOT / "results" / "other-worlds.json").status == 0
    assert [name for name in sorted(os.listdir("plots")) if "limit" in name][1:] == ["grid-layers-limit.svg"]
    text = svg_text("plots/grid-layers-limit.svg")
    assert (text.count("ag-gemm"), text.count("gemm-rs")) == (4, 4)
    assert all(wanted in text for wanted in ("placement solo", "link nvlink4", "serial", "time over the limit"))
