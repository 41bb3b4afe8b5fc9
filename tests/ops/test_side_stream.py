"""The order in which side work reaches the driver, which here only takes notes."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from agg.comm.driver import SideStream
from agg.config.exchange_layout import State
from agg.kernels import replay
from agg.ops.ag_gemm import inter_node

CURRENT, SIDE, EVENT, GRAPH, EXECUTABLE = 0, 11, 12, 13, 14


@pytest.fixture
def driver(monkeypatch):
    made = {"cuStreamCreate": SIDE, "cuEventCreate": EVENT, "cuStreamEndCapture": GRAPH}
    made |= {"cuGraphInstantiate": EXECUTABLE}
    others = "cuEventRecord", "cuStreamWaitEvent", "cuStreamBeginCapture", "cuGraphLaunch"
    driver = Mock(**{f"{name}.return_value": (0, made.get(name)) for name in (*made, *others)})
    driver.CUstream_flags.CU_STREAM_NON_BLOCKING = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING = 1
    driver.capturing = False
    monkeypatch.setattr("agg.comm.driver.driver", driver)
    monkeypatch.setattr(replay, "driver", driver)
    monkeypatch.setattr(replay, "_capturing_stream", lambda device: 99)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: CURRENT, raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: driver.capturing)
    return driver


def noted(driver):
    calls = [(name, *arguments) for name, arguments, _ in driver.mock_calls]
    driver.reset_mock()
    return calls


def test_side_work_follows_earlier_work_is_queued_first_and_is_joined_even_after_an_error(driver):
    side = SideStream(SimpleNamespace(index=0))
    noted(driver)
    driver.gemm.side_effect = RuntimeError
    with pytest.raises(RuntimeError):
        side.beside(driver.copies, driver.gemm)
    assert noted(driver) == [
        ("cuEventRecord", EVENT, CURRENT),
        ("cuStreamWaitEvent", SIDE, EVENT, 0),
        ("copies", SIDE),
        ("gemm",),
        ("cuEventRecord", EVENT, SIDE),
        ("cuStreamWaitEvent", CURRENT, EVENT, 0),
    ]


def test_copies_are_one_launch_of_a_graph_except_in_a_callers_capture(driver):
    driver.capturing = True
    copies = replay.GraphReplay(driver.copies)
    copies(SIDE)
    assert noted(driver) == [("copies", SIDE)]
    driver.capturing = False
    copies(SIDE)
    assert ("copies", 99) in noted(driver)
    copies(SIDE)
    assert noted(driver) == [("cuGraphLaunch", EXECUTABLE, SIDE)]


@pytest.mark.parametrize("shares_device", [True, False])
def test_between_nodes_the_gather_is_beside_the_gemm_unless_ranks_share_the_gpu(monkeypatch, shares_device):
    steps, state = Mock(), torch.zeros(8, dtype=torch.int32)
    steps.beside.side_effect = lambda side_work, work: (side_work(SIDE), work())
    monkeypatch.setattr(inter_node, "side_of", lambda workspace: steps)
    fabric = SimpleNamespace(device=state.device, shares_device=shares_device, copy_from=steps.copy)
    inter_node._arrange(SimpleNamespace(fabric=fabric, state=state), steps.gather, steps.gemm)()
    source, target = steps.copy.call_args.args
    assert (source, target.data_ptr()) == (state[State.EPOCH].data_ptr(), state[State.EPOCH_BEFORE].data_ptr())
    expected = ["copy", "gather", "gemm"] if shares_device else ["copy", "beside", "gather", "gemm"]
    assert [name for name, *_ in noted(steps)] == expected
