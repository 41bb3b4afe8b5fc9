"""Which back end and mechanism a row gets, and that a stored one gets the same again."""

from dataclasses import replace

import pytest
import torch

from agg import ByTarget, KernelOptions
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.records.planned import planned_record
from agg.benchmark.sweep.repro import stored_job
from agg.benchmark.sweep.resume import resumable
from agg.config.backends import sm90_shared_bytes
from agg.config.device import NOMINAL_DEVICES, NOMINAL_H100
from agg.config.option_values import decode_option, encode_option
from agg.config.options import as_stored, given_for
from agg.config.problem import Winner, choose_options, fill_options
from agg.config.shape import Shape
from agg.config.tuning_cache import look_up, store_winner
from agg.errors import BadInput
from agg.ops.ag_gemm.launch import all_gather_gemm
from tests.benchmark.plan.planning import job_for, plan
from tests.benchmark.records.samples import make_results, make_row
from tests.config.plain_rule import plain_rule  # noqa: F401
from tests.one_rank import integers, make_workspace, offer

PROBLEM = job_for().problem(Shape(4096, 512, 4096), NOMINAL_H100)
NOT_FOR_SM90 = [
    {"block_m": 256, "block_n": 64},
    {"block_n": 16},
    {"block_k": 16},
    {"num_stages": 1},
    {"num_warps": 4, "block_m": 128},
    {"stage_helpers": 2},
    {"lockstep": True},
    {"taper_parts": True},
]
NO_SM90 = [{"placement": "cpu"}, {"device": NOMINAL_DEVICES[100]}]


def chosen(**request):
    rows = plan(shapes=["4096"], **request)
    return [(row.options.backend, row.options.mechanism, row.options.roles().comm_ctas) for row in rows]


@pytest.mark.parametrize("op", ["ag-gemm", "gemm-rs"])
def test_hopper_gets_sm90_also_with_portables_options_turned_off(op):
    assert chosen(op=op) == chosen(op=op, options={"lockstep": False}) == [("sm90", "warps", 0)]


@pytest.mark.parametrize("where", NO_SM90)
def test_elsewhere_the_default_is_portable_and_sm90_is_refused(where):
    assert chosen(**where)[0][:2] == ("portable", "sms")
    for options in ({"backend": "sm90"}, {"mechanism": "warps"}):
        with pytest.raises(BadInput, match=r"The sm90 back end.*(CPU|is sm_100)"):
            chosen(options=options, **where)


@pytest.mark.parametrize("options", NOT_FOR_SM90)
def test_what_sm90_cannot_take_runs_on_portable_unless_sm90_is_asked_for(options):
    assert chosen(options=options)[0][:2] == ("portable", "sms")
    said = f"sm90 back end cannot take {next(iter(options))}"
    with pytest.raises(BadInput, match=said):
        chosen(options=options | {"mechanism": "warps"})
    with pytest.raises(ValueError, match=said):
        KernelOptions(backend="sm90", **options)


def test_a_step_of_fp8_is_measured_in_bytes():
    assert [chosen(dtype=dtype, options={"block_k": 32})[0][0] for dtype in ("bf16", "fp8")] == ["sm90", "portable"]


def test_a_pipeline_that_fits_only_without_sm90s_epilogue_runs_on_portable():
    """13 stages of 16 KiB, and 32 KiB for the epilogue where portable has 16."""
    options = {"block_m": 128, "block_n": 128, "block_k": 32, "num_stages": 13}
    assert sm90_shared_bytes(*options.values(), 2) == 246_784
    assert chosen(options=options)[0][0] == "portable"
    with pytest.raises(BadInput, match="needs 246,784 bytes"):
        chosen(options=options | {"backend": "sm90"})


def test_a_workspace_on_the_cpu_gets_portable_whatever_gpu_it_stands_in_for():
    workspace, a, weight, out = make_workspace(2, 9, 72), integers(18, 72), integers(24, 72), integers(18, 24)
    all_gather_gemm(offer(workspace, a), weight, out, workspace, KernelOptions())
    assert torch.equal(out.double(), a.double() @ weight.double().T)
    assert workspace.fabric.spec.arch == 90
    with pytest.raises(BadInput, match="this is the CPU"):
        all_gather_gemm(offer(workspace, a), weight, out, workspace, KernelOptions(mechanism="warps"))


@pytest.mark.parametrize(
    ("options", "environ"),
    [({"num_comm_sms": 5}, {}), ({"num_intra_comm_sms": 5}, {}), ({}, {"AG_GEMM_INTRA_OVERRIDE_4096": "5"})],
)
def test_a_count_from_any_source_selects_the_split_and_goes_to_it_alone(options, environ):
    assert chosen(options=options, environ=environ) == [("sm90", "sms", 5)]
    both = chosen(options=options | {"mechanism": "sms,warps"}, environ=environ)
    assert both == [("sm90", "sms", 5), ("sm90", "warps", 0)]
    with pytest.raises(BadInput, match="=5 sets SMs aside, and mechanism=warps uses none"):
        chosen(options=options | {"mechanism": "warps"}, environ=environ)


def test_crossed_lists_have_warps_once_and_only_on_sm90():
    options = {"backend": "portable,sm90", "mechanism": "SMS,warps", "num_comm_sms": "4,6"}
    splits = [(backend, "sms", count) for backend in ("portable", "sm90") for count in (4, 6)]
    assert chosen(options=options) == [*splits, ("sm90", "warps", 0)]
    assert job_for(shapes=["4096"], options=options).rows[-1].id.endswith("-backend=sm90-mechanism=warps")


def test_the_copy_engine_runs_once_on_each_back_end_and_takes_no_count():
    options = {"backend": "portable,sm90", "mechanism": "sms,copy-engine", "num_comm_sms": "4,6"}
    copying = [way for way in chosen(options=options) if way[1] != "sms"]
    assert copying == [("portable", "copy-engine", 0), ("sm90", "copy-engine", 0)]


@pytest.mark.parametrize(
    ("where", "said"),
    [
        ({"op": "gemm-rs"}, "reduce-scatter adds or picks what it sends"),
        ({"op": "gemm-ar"}, "all-reduce adds or picks what it sends"),
        ({"nodes": 2}, "needs peer pointers"),
        ({"environ": {"AG_GEMM_INTRA_OVERRIDE_4096": "5"}}, "mechanism=sms,copy-engine"),
    ],
)
def test_where_the_copy_engine_cannot_serve_it_is_refused(where, said):
    with pytest.raises(BadInput, match=said):
        chosen(options={"mechanism": "copy-engine"}, **where)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"mechanism": "dma"}, "cannot be 'dma'. Use one of sms, warps, copy-engine"),
        ({"mechanism": "copy-engine", "stage_helpers": 2}, "= 2 sets SMs aside, and mechanism = copy-engine"),
        ({"backend": 1}, "cannot be 1. Use one of portable, sm90"),
        ({"group_m": "sms"}, "group_m cannot be 'sms'"),
        ({"backend": "portable", "mechanism": "warps"}, "portable back end has no mechanism warps"),
        ({"mechanism": ByTarget(sm_90="warps", default="sms"), "num_comm_sms": 8}, "For sm_90: num_comm_sms = 8"),
    ],
)
def test_bad_definitions_are_refused_at_once(options, said):
    with pytest.raises(ValueError, match=said):
        KernelOptions(**options)


def test_they_may_differ_by_target():
    options = KernelOptions(mechanism=ByTarget(sm_90="warps", default="auto"))
    assert [given_for(options, arch) for arch in (90, 80)] == [{"mechanism": "warps"}, {}]


def test_exported_programs_store_these_numbers():
    codes = {
        ("mechanism", "sms"): (17, 0),
        ("mechanism", "warps"): (17, 1),
        ("mechanism", "copy-engine"): (17, 2),
        ("backend", "portable"): (18, 0),
        ("backend", "sm90"): (18, 1),
    }
    assert all(encode_option(*option) == code and decode_option(*code) == option for option, code in codes.items())


def test_each_back_end_and_mechanism_is_a_binary_of_its_own():
    warps = fill_options(PROBLEM, {})
    sms = replace(warps, mechanism="sms", num_comm_sms=8)
    assert len({warps.binary, sms.binary, replace(sms, backend="portable").binary}) == 3


def stored(options):
    """A job, and its one row as it would be stored."""
    job = job_for(shapes=["4096"], impls=["fused"], options=options)
    [row] = plan_rows(job, NOMINAL_H100, None)
    measured = {"status": "ok", "timings": make_row({"fused": 1.0}).timings}
    return job, planned_record(job, row).model_copy(update=measured)


def as_released(row):
    options = {name: value for name, value in row.options.items() if name not in ("backend", "mechanism")}
    return row.model_copy(update={"options": options})


@pytest.mark.parametrize(
    "options", [{}, {"num_comm_sms": 5}, {"backend": "portable"}, {"mechanism": "copy-engine"}]
)
def test_a_row_reproduces_with_its_back_end_and_mechanism(options):
    _, row = stored(options)
    assert as_stored(plan_rows(stored_job(row, None, {}), NOMINAL_H100, None)[0].options) == row.options


def test_a_row_without_them_reproduces_and_resumes_on_portable_although_sm90_would_take_it(tmp_path):
    options = {"stage_helpers": 0, "taper_parts": False, "block_m": 64}
    (portable, row), (default, on_sm90) = stored(options | {"backend": "portable"}), stored(options)
    assert on_sm90.options["backend"] == "sm90"
    assert (
        as_stored(plan_rows(stored_job(as_released(row), None, {}), NOMINAL_H100, None)[0].options) == row.options
    )
    earlier = make_results(as_released(row))
    resumable(earlier, tmp_path, [portable], plan_rows(portable, NOMINAL_H100, None))
    with pytest.raises(BadInput, match="Add --option backend=portable"):
        resumable(earlier, tmp_path, [default], plan_rows(default, NOMINAL_H100, None))


def test_a_cached_winner_with_warps_lends_its_tile_to_the_split_and_nothing_to_portable(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    searched = {"mechanism": "warps", "block_n": 32, "chunk_kib": 8}
    won = fill_options(PROBLEM, searched)
    store_winner(PROBLEM, Winner(as_stored(won), list(searched)), pytest.fail)
    winner = look_up(PROBLEM, pytest.fail)
    assert choose_options(PROBLEM, {}, winner)[0] == won
    split, _ = choose_options(PROBLEM, {"num_comm_sms": 5}, winner)
    assert (split.mechanism, split.num_comm_sms, split.block_n, split.chunk_kib) == ("sms", 5, 32, 32)
    for given in ({"backend": "portable"}, {"lockstep": True}):
        assert choose_options(PROBLEM, given, winner) == (fill_options(PROBLEM, given), [])
