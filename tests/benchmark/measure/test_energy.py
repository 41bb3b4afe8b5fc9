"""Energy per call, on a simulated GPU that works through a queue and has a counter that moves every 100 ms."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from agg.benchmark.measure import energy
from agg.comm.bootstrap import Bootstrap

BUSY_W, IDLE_W = 700, 100


class Simulation:
    """Stands in for the host's clock, the fabric, the GPU's events and NVML. Times are in milliseconds."""

    device, bootstrap = torch.device("cpu"), Bootstrap.alone(60)

    def __init__(self, call_ms, launch_ms=0.01, query_ms=0.1, phase_ms=37):
        self.call_ms, self.launch_ms, self.query_ms, self.phase_ms = call_ms, launch_ms, query_ms, phase_ms
        self.now_ms = self.free_at_ms = 0.0
        self.starts_ms = []

    def call(self):
        self.now_ms += self.launch_ms
        self.starts_ms.append(max(self.now_ms, self.free_at_ms))
        self.free_at_ms = self.starts_ms[-1] + self.call_ms

    def event(self):
        return SimpleNamespace(at_ms=self.free_at_ms, record=lambda: None)

    def synchronize(self, event=None):
        self.now_ms = max(self.now_ms, event.at_ms if event else self.free_at_ms)

    def energy_mj(self):
        at_ms = (self.now_ms - self.phase_ms) // 100 * 100 + self.phase_ms
        busy_ms = sum(min(self.call_ms, at_ms - start_ms) for start_ms in self.starts_ms if start_ms < at_ms)
        return round(10**9 + IDLE_W * at_ms + (BUSY_W - IDLE_W) * busy_ms)

    @contextmanager
    def polling(self, read, gap_s):
        """Replays the run for the reader once it is over."""
        yield
        end_ms, self.now_ms = self.now_ms, 0.0
        while self.now_ms < end_ms:
            read()
            self.now_ms += gap_s * 1000 + self.query_ms


@pytest.fixture
def energy_mj(monkeypatch):
    def measure(gpu):
        monkeypatch.setattr(energy, "time", SimpleNamespace(perf_counter=lambda: gpu.now_ms / 1000))
        monkeypatch.setattr(energy, "polling", gpu.polling)
        monkeypatch.setattr(torch.cpu, "Event", gpu.event)
        return energy.measure_energy_mj(gpu.call, gpu.call_ms, gpu, gpu)

    return measure


@pytest.mark.parametrize("call_ms", [0.35, 12.2, 130, 1234])
@pytest.mark.parametrize("phase_ms", [5, 60, 95])
def test_a_call_at_700_watts_takes_700_millijoules_per_millisecond(energy_mj, call_ms, phase_ms):
    assert energy_mj(Simulation(call_ms, phase_ms=phase_ms)) == pytest.approx(BUSY_W * call_ms, rel=0.01)


def test_a_host_that_cannot_keep_the_gpu_busy_gets_no_figure(energy_mj):
    assert energy_mj(Simulation(0.5, launch_ms=1)) is None


def test_a_counter_that_is_slow_to_read_gives_no_figure(energy_mj):
    assert energy_mj(Simulation(1.4, query_ms=50)) is None


def test_a_counter_that_is_stuck_gives_no_figure(energy_mj):
    gpu = Simulation(1.4)
    gpu.energy_mj = lambda: 5
    assert energy_mj(gpu) is None


def test_without_a_counter_nothing_more_is_run(energy_mj):
    gpu = Simulation(1.4)
    gpu.energy_mj = lambda: None
    assert (energy_mj(gpu), gpu.starts_ms) == (None, [])
