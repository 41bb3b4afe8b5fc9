"""Rows of a mixture of experts: against emulated peers, and on real ranks."""

import csv
import io
import json
from types import SimpleNamespace

import numpy as np
import pytest

from agg.benchmark.measure.check import check_back_to_back, check_impls
from agg.benchmark.measure.stopwatch import make_stopwatch
from agg.benchmark.operators.registry import TRIALS
from agg.benchmark.plan.job import impls_of
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.records import store
from agg.benchmark.sweep.repro import stored_job
from tests.benchmark.plan.planning import interpreted_job
from tests.cli.invoke import invoke
from tests.commands import FEW_SMS, ROOT, agg
from tests.one_rank import SPEC, AnyRank

pytestmark = pytest.mark.slow
TINY_MIXTRAL = {
    **{"model_type": "mixtral", "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 6, "num_experts_per_tok": 2},
}
# Five tokens for two ranks. Experts 4 and 5 get none, a token names one expert twice, and one has none.
RECORDED = np.array([[0, 1], [3, 0], [-1, -1], [2, 2], [1, 3]])


def on_solo(op, dtype="bf16"):
    job = interpreted_job(op=op, dtype=dtype, world=2, shapes=["10x24x40"], experts=4, top_k=3, routing=["zipf:1"])
    [row], kind = plan_rows(job, SPEC, None), TRIALS[op]
    return kind(row, kind.open_workspace(row, AnyRank(2, link="nvlink4")))


@pytest.mark.parametrize(("op", "dtype"), [("dispatch-gemm", "bf16"), ("gemm-combine", "fp16"), ("moe", "bf16")])
def test_against_emulated_peers_every_implementation_is_right(op, dtype):
    trial = on_solo(op, dtype)
    trial.bind(impls_of(trial.operator))
    verdict = check_impls(trial, "fused")
    assert (verdict.fault, verdict.rel_error > 0) == (None, True)


def test_a_layer_is_right_back_to_back_and_its_trace_has_both_launches():
    trial = on_solo("moe")
    assert check_back_to_back(trial, 2).fault is None
    assert {"copy", "compute", "sum"} <= {span.activity for span in trial.trace(make_stopwatch(trial.fabric))}


@pytest.mark.parametrize(("impl", "left_out"), [("gemm", 0), ("all-to-all", 1)])
def test_a_baseline_that_leaves_out_either_of_its_steps_is_caught(impl, left_out):
    trial = on_solo("moe")
    trial.bind((impl,))
    whole = trial.impls[impl]
    trial.impls[impl] = lambda: [rows.zero_() if step == left_out else rows for step, rows in enumerate(whole())]
    assert check_impls(trial, "fused").fault.startswith(f"{impl} had a rel_error")


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    (folder / "config.json").write_text(json.dumps(TINY_MIXTRAL))
    np.save(folder / "ids.npy", RECORDED)
    flags = [
        *("--op", "dispatch-gemm,moe", "--model", folder / "config.json", "--tokens", 5),
        *("--routing", folder / "ids.npy", "--placement", "cpu", "--iters", 1, "--warmup", 0),
        *("--plugin", f"mine={ROOT / 'examples' / 'plugin.py'}:prepare", "--out", folder / "run.json"),
    ]
    done = agg("sweep", *flags, cwd=folder, **dict.fromkeys(FEW_SMS, "4"))
    assert done.returncode == 0, done.stdout + done.stderr
    path = folder / "run.json"
    return SimpleNamespace(folder=folder, flags=flags, table=done.stdout, path=path, rows=store.load(path).rows)


def test_real_ranks_check_and_time_each_layer_and_skip_a_plug_in(swept):
    assert [(row.layer, row.status, len(row.timings), row.imbalance) for row in swept.rows] == [
        (layer, "ok", 4, 1.5) for layer in ("dispatch", "moe")
    ]
    assert "mine did not run: a plug-in is not given the experts' routing." in swept.table
    assert "routing ids.npy" in swept.table and "2 of 6" in swept.table and "1.50" in swept.table
    assert str(swept.folder) not in swept.path.read_text()


def test_a_row_is_reproduced_with_its_ids_and_its_activation(swept):
    [row] = stored_job(swept.rows[0], None, {}).rows
    assert (row.gated, row.routing.ids(6).tolist()) == (True, [*RECORDED.tolist(), [-1, -1]])


def test_a_run_is_not_resumed_with_other_ids(swept, few_sms):
    np.save(swept.folder / "ids.npy", RECORDED[::-1])
    outcome = invoke("sweep", *swept.flags, "--resume")
    assert (outcome.status, "was made with routing_digest" in outcome.err) == (2, True)


def test_the_export_has_the_routing_without_its_ids(swept):
    [line, *_] = csv.DictReader(io.StringIO(invoke("export", swept.path).out))
    assert (line["routing"], line["imbalance"], "routing_ids" in line) == ("ids.npy", "1.5", False)


def test_only_rows_with_the_same_ids_are_compared(swept):
    (other := swept.folder / "other.json").write_text(
        swept.path.read_text().replace(swept.rows[0].routing_digest, "0")
    )
    assert [invoke("compare", swept.path, new).status for new in (swept.path, other)] == [0, 2]


def test_the_report_sums_a_half_apart_from_the_whole_layer(swept):
    text = invoke("report", swept.path).out
    assert all(f"One block's routed experts, forward: {layers}." in text for layers in ("dispatch", "moe"))
