from dataclasses import replace

import pytest

from agg.config.device import NOMINAL_H100, DeviceSpec
from agg.errors import BadInput
from tests.benchmark.plan.planning import plan

DEVICES = [
    DeviceSpec("A100", 80, 108, 166_912, 40 * 2**30),
    DeviceSpec("L4", 89, 58, 101_376, 22 * 2**30),
    DeviceSpec("H100 PCIe", 90, 114, 232_448, 79 * 2**30),
    DeviceSpec("B200", 100, 148, 232_448, 178 * 2**30),
    DeviceSpec("RTX 5090", 120, 170, 101_376, 31 * 2**30),
    DeviceSpec("sliver", 90, 2, 232_448, 10 * 2**30),
]
each_device = pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.name)


@each_device
def test_the_defaults_leave_an_sm_to_copy_and_one_to_compute(device):
    for row in plan(device, shapes=["64", "4096", "8192x7168x8192"], options={"mechanism": "sms"}):
        assert 1 <= row.options.roles().comm_ctas < device.sm_count


@each_device
@pytest.mark.parametrize("name", ["num_comm_sms", "num_intra_comm_sms"])
def test_the_range_of_sm_counts_comes_from_the_device(device, name):
    most = device.sm_count - 1
    [row] = plan(device, shapes=["4096"], options={name: most})
    assert row.options.roles().comm_ctas == most
    with pytest.raises(BadInput, match=f"{device.name} has {device.sm_count}. Use [01] to {most}"):
        plan(device, shapes=["4096"], options={name: most + 1})


@pytest.mark.parametrize(("world", "sm_count"), [(1, 132), (2, 66), (4, 32), (8, 16), (48, 2)])
def test_ranks_that_share_a_gpu_get_whole_pairs_of_sms(world, sm_count):
    assert NOMINAL_H100.share(world).sm_count == sm_count


def test_more_ranks_than_pairs_of_sms_are_refused():
    with pytest.raises(BadInput, match="Use fewer ranks"):
        plan(DEVICES[1].share(32), placement="shared", world=32)


def test_an_old_architecture_is_refused_by_name():
    with pytest.raises(BadInput, match=r"Tesla T4 is sm_75.* needs sm_80"):
        plan(replace(NOMINAL_H100, name="Tesla T4", arch=75))


def test_a_tile_that_overflows_shared_memory_is_refused():
    with pytest.raises(BadInput, match="L4 has 101,376"):
        plan(DEVICES[1], shapes=["4096"], options={"block_m": 128, "block_n": 256, "block_k": 64, "num_stages": 4})
