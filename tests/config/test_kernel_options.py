"""Options fail where they are written, and what is accepted then runs or is refused in words."""

import re
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from agg import ByTarget, KernelOptions
from agg.benchmark.plan.request import make_job
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.plan.sweep_file import read_sweep_file
from agg.config.device import NOMINAL_DEVICES
from agg.config.option_values import OPTION_NAMES, accepted_values
from agg.config.options import LaunchOptions, given_for
from agg.config.problem import choose_options
from agg.config.shape import Shape
from agg.errors import BadInput
from agg.ops.ag_gemm.launch import all_gather_gemm
from tests.benchmark.plan.planning import job_for
from tests.one_rank import integers, make_workspace, offer


@pytest.mark.parametrize(
    ("value", "named"),
    [
        *((value, repr(value)) for value in (None, -1, 4, True, "3", 2.0, [3])),
        (ByTarget(sm_100=None), "None for sm_100"),
        (ByTarget(default=None), "None for default"),
        (ByTarget(sm_90=3, sm_80=4), "4 for sm_80"),
        (ByTarget(sm_90=ByTarget(sm_90=3)), "ByTarget(sm_90=3) for sm_90"),
    ],
)
def test_a_bad_opt_level_is_named_with_the_range(value, named):
    with pytest.raises(ValueError, match=re.escape(f"opt_level cannot be {named}. Use a whole number from 0 to 3")):
        KernelOptions(opt_level=value)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"num_comm_sms": 0}, "num_comm_sms cannot be 0"),
        ({"rejoin": 1}, "rejoin cannot be 1"),
        ({"block_m": 256, "block_n": 256}, "does not fit the registers"),
        ({"num_comm_sms": ByTarget(sm_80=2, default=8), "num_intra_comm_sms": 4}, "For sm_80: num_intra_comm_sms"),
        (
            {"block_m": 128, "block_n": 256, "block_k": 64, "num_stages": ByTarget(sm_90=4, sm_86=4)},
            "For sm_86: A 128x256x64 tile with num_stages = 4 needs 147,584 bytes",
        ),
    ],
)
def test_values_that_cannot_work_are_refused_at_once_also_for_an_absent_gpu(options, said):
    with pytest.raises(ValueError, match=said):
        KernelOptions(**options)


@pytest.mark.parametrize("branches", [{}, {"sm90": 3}, {"hopper": 3}])
def test_a_value_by_target_needs_real_targets(branches):
    with pytest.raises(ValueError, match="sm_90"):
        ByTarget(**branches)


def test_a_gpu_takes_its_own_branch_or_the_default_and_is_named_if_it_has_neither():
    options = KernelOptions(num_stages=ByTarget(sm_90=4, sm_80=3, default=2), opt_level=np.int64(1))
    assert [given_for(options, arch)["num_stages"] for arch in (90, 80, 86)] == [4, 3, 2]
    assert options == eval(repr(options))
    with pytest.raises(ValueError, match="num_stages has no value for sm_100"):
        given_for(KernelOptions(num_stages=ByTarget(sm_90=4)), 100)


def planned_from(tmp_path, line, arch):
    Path(tmp_path, "s.toml").write_text(f"shapes = [4096]\n[options]\n{line}\n")
    job, _ = make_job(read_sweep_file(tmp_path / "s.toml"), {}, lambda: 1)
    return plan_rows(job, NOMINAL_DEVICES[arch], None)


def test_toml_has_the_same_branches(tmp_path):
    line = 'num_stages = [{ sm_90 = 4, SM_80 = 3, default = "auto" }, 2]'
    assert [row.options.num_stages for row in planned_from(tmp_path, line, 80)] == [3, 2]
    assert [row.option_sources["num_stages"] for row in planned_from(tmp_path, line, 100)] == ["auto", "sweep-file"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("opt_level = { sm_90 = 3, sm_100 = 4 }", "opt_level cannot be 4 for sm_100"),
        ('opt_level = "3"', "from 0 to 3, without quotes"),
        ("opt_level = true", "opt_level cannot be True"),
        ("num_comm_sms = { sm_90 = 8, default = 0 }", "num_comm_sms cannot be 0 for default"),
        ("num_stages = { sm_80 = 3 }", "no value for sm_90"),
        ("block_m = 256\nblock_n = { sm_90 = 64, sm_80 = 256 }", "For sm_80: .* registers"),
    ],
)
def test_toml_is_checked_as_strictly(tmp_path, line, said):
    with pytest.raises(BadInput, match=said):
        planned_from(tmp_path, line, 90)


def test_users_and_launches_have_the_same_options():
    assert {field.name for field in fields(KernelOptions)} == {field.name for field in fields(LaunchOptions)}
    assert {field.name for field in fields(KernelOptions)} == set(OPTION_NAMES)


def values_of(name):
    accepted = accepted_values(name)
    plain = st.sampled_from([*accepted[:5], accepted[-1], "auto"])
    return plain | st.dictionaries(st.sampled_from(["sm_80", "sm_90", "default"]), plain, min_size=1).map(
        lambda branches: ByTarget(**branches)
    )


DEFINITIONS = st.lists(st.sampled_from(OPTION_NAMES), max_size=6, unique=True).flatmap(
    lambda names: st.fixed_dictionaries({name: values_of(name) for name in names})
)


@settings(max_examples=400)
@given(DEFINITIONS, st.sampled_from(list(NOMINAL_DEVICES)), st.integers(2, 200), st.integers(1, 4000))
@pytest.mark.slow
def test_what_is_accepted_resolves_exactly_on_any_gpu_or_is_refused_in_words(values, arch, sm_count, rows):
    device = replace(NOMINAL_DEVICES[arch], sm_count=sm_count)
    with suppress(BadInput):
        chosen = given_for(KernelOptions(**values), arch)
        options, _ = choose_options(job_for().problem(Shape(8 * rows, 3696, 4096), device), chosen, None)
        assert chosen.items() <= vars(options).items()


@settings(max_examples=40)
@given(DEFINITIONS)
@pytest.mark.slow
def test_what_is_accepted_gives_the_right_product_or_is_refused_in_words(values):
    workspace, a, weight, out = make_workspace(2, 9, 72), integers(18, 72), integers(24, 72), integers(18, 24)
    with suppress(BadInput):
        all_gather_gemm(offer(workspace, a), weight, out, workspace, KernelOptions(**values))
        workspace.fabric.synchronize()
        assert torch.equal(out.double(), a.double() @ weight.double().T)
