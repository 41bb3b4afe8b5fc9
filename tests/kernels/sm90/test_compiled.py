"""What the Hopper back end's machine code must show, where no GPU can run it."""

import re
from collections import Counter

import pytest

from agg.config.backends import sm90_shared_bytes
from tests.kernels.test_compiled import loaded_addresses
from tests.kernels.tritons import compile_kernels, on_both

EXPERTS = ["dispatch-gemm", "gemm-combine"]
MAIN = ["ag-gemm", "gemm-rs", "fp8", *EXPERTS]
# As in decode, with one consumer. The second has the residual and the norm.
ALL_REDUCES = [*on_both(["one-shot"]), "two-shot"]
LIBRARY = [*on_both(MAIN), *ALL_REDUCES]


@pytest.fixture(scope="module")
def compiled():
    return compile_kernels("tests.kernels.sm90.compile_all", [*MAIN, "one-shot"])


def steps_along_k(sass):
    """Each consumer's, from the wait for a stage to its release."""
    return re.findall(r"SYNCS\.PHASECHK(?:(?!SYNCS).)*?GMMA.*?SYNCS\.ARRIVE", sass, re.DOTALL)


@pytest.mark.parametrize("kernel", [*on_both(["ag-gemm", "gemm-rs", *EXPERTS]), *ALL_REDUCES])
def test_each_consumer_keeps_a_step_in_flight_and_nothing_spills(compiled, kernel):
    steps, consumers = steps_along_k(compiled[kernel]["sass"]), 1 if kernel in ALL_REDUCES else 2
    assert [re.findall(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", step) for step in steps] == [["0x1"]] * consumers
    assert not re.search(r"\b(STL|LDL)\b", compiled[kernel]["sass"])


@pytest.mark.parametrize("kernel", on_both(["fp8"]))
def test_exact_fp8_waits_once_for_each_half_of_its_tile_and_spills_no_sum(compiled, kernel):
    steps = steps_along_k(compiled[kernel]["sass"])
    assert [(step.count("GMMA"), step.count("WARPGROUP.DEPBAR")) for step in steps] == [(8, 2)] * 2
    assert not any(re.search(r"\b(STL|LDL)\b", step) for step in steps)


@pytest.mark.parametrize("kernel", [*LIBRARY, "inbox", "emulated", "narrow dispatch"])
def test_no_warp_diverges_so_the_steps_along_k_use_the_uniform_registers(compiled, kernel):
    """Otherwise every wgmma waits for its descriptors to be moved there."""
    assert "BRA.DIV" not in compiled[kernel]["sass"]
    if kernel.startswith(("ag-gemm", "fp8")) and compiled[kernel]["triton"].startswith("3.7."):
        pytest.xfail("a limit that docs/installing.md states")
    assert max(step.count("R2UR") for step in steps_along_k(compiled[kernel]["sass"])) <= 2


@pytest.mark.parametrize("kernel", LIBRARY)
def test_a_stage_is_released_only_when_all_of_a_consumers_warps_are_done_with_it(compiled, kernel):
    assert all(
        "BAR.SYNC" in step.rpartition("WARPGROUP.DEPBAR")[2] for step in steps_along_k(compiled[kernel]["sass"])
    )


@pytest.mark.parametrize("kernel", LIBRARY)
def test_what_crosses_gpus_has_system_scope_and_no_atomic_is_remote(compiled, kernel):
    """A peer's address can only have been loaded from a table. A norm's squares and lined-up rows are local."""
    ptx = compiled[kernel]["ptx"]
    assert set(re.findall(r"\b(?:ld|st)\.relaxed\.(\w+)", ptx)) == {"sys"}
    local = {"acq_rel.gpu"} if kernel.startswith(("two-shot", "dispatch-gemm")) else set()
    assert set(re.findall(r"fence\.(acq\w+\.\w+)", ptx)) == {"acq_rel.sys", "acquire.sys", *local}
    remote = loaded_addresses(ptx)
    assert remote & set(re.findall(r"st\.relaxed\.sys\S*\s+\[(%rd\d+)", ptx))
    atomics = set(re.findall(r"\b(?:atom|red)\.[^\[;]*\[\s*(%rd\d+)", ptx))
    assert atomics and not atomics & remote


@pytest.mark.parametrize("kernel", ["one-shot", "inbox"])
def test_what_a_peer_polls_is_written_and_read_in_whole_vectors_of_system_scope(compiled, kernel):
    """In one shot, any load or store of data may be of an inbox."""
    accesses = re.findall(r"\b((?:LDG|STG)\.\S*128\S*)", compiled[kernel]["sass"])
    assert set(accesses) == {"LDG.E.128.STRONG.SYS", "STG.E.128.STRONG.SYS"}


def test_with_its_flags_in_the_data_gemm_rs_has_no_release_fence_and_spills_nothing(compiled):
    assert "fence.acq_rel" not in compiled["inbox"]["ptx"]
    assert not re.search(r"\b(STL|LDL)\b", compiled["inbox"]["sass"])


@pytest.mark.parametrize("kernel", on_both(["ag-gemm", "dispatch-gemm"]))
def test_a_proxy_fence_stands_between_the_arrival_of_rows_and_their_tma_load(compiled, kernel):
    assert "fence.proxy.async.global" in compiled[kernel]["ptx"]


@pytest.mark.parametrize("kernel", on_both(["one-shot"]))
def test_each_band_of_a_short_tile_lands_where_the_whole_tile_would_have_it(compiled, kernel):
    """A stage is in panels, each with 128 bytes of the tile's 64 rows. The first band's first needs no addition."""
    ptx, panels = compiled[kernel]["ptx"], compiled[kernel]["options"]["block_k"] // 64
    offsets = dict(re.findall(r"add\.s32\s+(%r\d+), %r\d+, (\d+);", ptx))
    loads = re.findall(r"cp\.async\.bulk\.tensor\S* \[(%r\d+)\], \[(%rd\d+)", ptx)
    [(bands, count)] = Counter(descriptor for _, descriptor in loads).most_common(1)
    places = [int(offsets.get(place, 0)) for place, descriptor in loads if descriptor == bands]
    assert count == 3 * panels > 3
    assert places[1:] == [128 * (16 * band + 64 * panel) for band in range(3) for panel in range(panels)][1:]


def test_the_emulated_link_is_compiled_out_of_the_librarys_kernels(compiled):
    assert {name for name, kernel in compiled.items() if re.search(r"atom\S*\.max", kernel["ptx"])} == {"emulated"}


@pytest.mark.parametrize("kernel", [*LIBRARY, "emulated"])
def test_planning_allows_for_all_the_shared_memory(compiled, kernel):
    options = compiled[kernel]["options"]
    tile = (options[name] for name in ("block_m", "block_n", "block_k", "num_stages"))
    assert compiled[kernel]["shared"] <= sm90_shared_bytes(*tile, 1 if "fp8" in kernel else 2)


@pytest.mark.parametrize("kernel", [*LIBRARY, "emulated"])
def test_no_barrier_lies_in_a_stage(compiled, kernel):
    """Its state would be written over the operands when the kernel is preempted."""
    options = compiled[kernel]["options"]
    stage_bytes = (options["block_m"] + options["block_n"]) * options["block_k"] * (1 if "fp8" in kernel else 2)
    ptx = compiled[kernel]["ptx"]
    offsets = dict(reversed(re.findall(r"add\.s32\s+(%r\d+), %r\d+, (\d+);", ptx)))  # as first set
    barriers = re.findall(r"mbarrier\.init\S* \[(%r\d+)\]", ptx)
    assert min(int(offsets.get(barrier, 0)) for barrier in barriers) >= options["num_stages"] * stage_bytes
