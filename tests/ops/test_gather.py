"""The gather alone, against torch's indexing."""

import pytest
import torch

from agg.benchmark.measure.check import check_back_to_back
from agg.benchmark.operators.gather import GatherTrial
from agg.benchmark.plan.variants import VARIANTS
from agg.config.options import GatherOptions
from agg.errors import BadInput
from agg.ops.gather.launch import prepare_gather_rows
from agg.ops.workspace import Workspace
from tests.benchmark.plan.planning import plan
from tests.one_rank import DEVICE, SPEC, AnyRank, make_workspace, offer

OPTIONS = GatherOptions(num_comm_sms=3, chunk_kib=16)
COLUMNS = {"first_columns": slice(0, 512), "last_columns": slice(4029, 4096)}


def make_trial(variant, size):
    [row] = plan(SPEC, op="gather", variant=[variant], sizes=[size], world=2, link="hbm")
    trial = GatherTrial(row, Workspace(AnyRank(2), row.shape.m, row.shape.k, torch.bfloat16))
    trial.bind(("copy", "gather"))
    return trial


@pytest.mark.parametrize("impl", ["copy", "gather"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_matches_torch_indexing(variant, impl):
    trial = make_trial(variant, "8KiB" if variant == "smallest_tile" else "80KiB")
    trial.draw()
    trial.poison(impl)
    returned = trial.impls[impl]()
    if returned is None:
        returned = trial.out if trial.variant.selects else trial.gathered
    rows = trial.a if trial.index is None else trial.a[trial.index]
    assert torch.equal(returned, rows[:, COLUMNS.get(variant, slice(None))])
    if impl == "copy":
        assert trial.workspace.launched().comm_ctas == (1 if variant in ("1core", "large_k") else SPEC.sm_count)


def test_the_repeated_rows_do_repeat():
    index = make_trial("repeated_rows", "1MiB").index
    assert 1 < len(index.unique()) < len(index)


@pytest.mark.parametrize("variant", ["default", "repeated_rows"])
def test_back_to_back_gathers_pass_and_a_wrong_one_does_not(variant):
    trial = make_trial(variant, "48KiB")
    assert check_back_to_back(trial, 2).fault is None
    trial.varied_call = lambda call, out: out.zero_
    assert check_back_to_back(trial, 2).fault == "copy gathered a wrong A on rank 0"


@pytest.mark.parametrize("columns", [None, slice(0, 1), slice(-1, None), slice(8, 536), slice(3, 600)])
@pytest.mark.parametrize(("rank", "link"), [(0, "nvlink4"), (2, "hbm")])
def test_any_rows_and_columns_can_be_chosen(rank, link, columns):
    workspace = make_workspace(3, 11, 600, rank=rank, link=link)
    a = torch.randn(33, 600, device=DEVICE).bfloat16()
    index = torch.tensor([32, 0, 0, -1, -33, *torch.randint(33, (40,))])
    wanted = a[index][:, columns or slice(None)]
    out = torch.full(wanted.shape, torch.nan, dtype=a.dtype, device=DEVICE)
    shard = offer(workspace, a)
    prepare_gather_rows(shard, out, workspace, OPTIONS, index, columns)()
    assert torch.equal(out, wanted)


@pytest.mark.parametrize(
    ("index", "columns", "message"),
    [
        (torch.tensor([0, 4]), None, "index holds row 4, and A has 4 rows"),
        (torch.tensor([0.0, 1.0]), None, "index is torch.float32"),
        (None, slice(0, 8, 2), "is empty or has a step"),
        (None, slice(5, 5), "is empty or has a step"),
        (torch.tensor([0]), None, r"out must be a contiguous tensor of shape \(1, 8\)"),
    ],
)
def test_a_wrong_choice_is_refused(index, columns, message):
    shard, out = (torch.zeros(rows, 8, dtype=torch.bfloat16, device=DEVICE) for rows in (2, 4))
    with pytest.raises(BadInput, match=message):
        prepare_gather_rows(shard, out, make_workspace(2, 2, 8), OPTIONS, index, columns)
