"""The GPU's timer against a model of a host and one stream. Every time here is made up."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from tkernels.autotune.measuring.timing import verdict_of
from tkernels.core.measuring import timers
from tkernels.core.private import torch_internals
from tkernels.perf.history.comparison import compare_runs
from tkernels.perf.results import AUTO, TORCH, Results, Row, Timing


class Machine:
    """Times are microseconds. `gpu` is when the stream will be empty."""

    def __init__(self):
        self.host = self.gpu = 0.0

    def launch(self, device_us, host_us=10):
        self.host += host_us
        self.gpu = max(self.gpu, self.host) + device_us

    def synchronize(self):
        self.host = max(self.host, self.gpu)

    def event(self, enable_timing):
        def record():
            self.launch(0, host_us=1)
            event.at = self.gpu

        event = SimpleNamespace(record=record, synchronize=self.synchronize)
        event.elapsed_time = lambda end: (end.at - event.at) / 1e3
        return event

    def call(self, waits_after=None, kernel_us=2, host_us=10):
        """Twenty launches, with a wait after one of them or none."""

        def run():
            for count in range(1, 21):
                self.launch(kernel_us, host_us)
                if count == waits_after:
                    self.synchronize()

        return run


@pytest.fixture(params=[1000, 3000], ids=lambda megahertz: f"{megahertz} MHz")
def machine(request, monkeypatch):
    machine = Machine()
    monkeypatch.setattr(torch.cuda, "Event", machine.event)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: machine)
    monkeypatch.setattr(torch_internals, "keep_gpu_busy", lambda cycles: machine.launch(cycles / request.param))
    monkeypatch.setattr(timers, "time", SimpleNamespace(perf_counter=lambda: machine.host / 1e6))
    machine.timer = timers.GpuTimer.__new__(timers.GpuTimer)
    machine.timer.index, machine.timer._evictor = 0, SimpleNamespace(zero_=lambda: machine.launch(70))
    return machine


def row_of(machine, ours, theirs):
    samples = machine.timer({AUTO: ours, TORCH: theirs}, 5)
    return Row(name="row", op="op", timings={name: Timing.of(each) for name, each in samples.items()})


@pytest.mark.parametrize(("ours", "theirs"), [(20, 1), (1, 20), (None, 1), (20, None)])
def test_equal_work_ties_wherever_it_waits(machine, ours, theirs):
    row = row_of(machine, machine.call(waits_after=ours), machine.call(waits_after=theirs))
    assert row.waits
    assert row.speedup == pytest.approx(1, abs=0.02)
    assert row.timings[AUTO].head_started_us < (50 if ours != 1 else 210)


def test_calls_that_never_wait_are_compared_on_the_device_even_if_the_host_stalls_once(machine):
    ours, stalls = machine.call(host_us=30), iter([0] * 3 + [10_000])
    row = row_of(machine, lambda: (machine.launch(0, next(stalls, 0)), ours()), machine.call(kernel_us=6))
    assert (row.waits, row.speedup) == (False, pytest.approx(3))


def test_the_tuner_prefers_the_config_that_is_done_first(machine):
    default, lean = {"name": "default"}, {"name": "lean"}
    calls = {"default": machine.call(20), "lean": machine.call(20, kernel_us=3, host_us=5), TORCH: machine.call(1)}
    verdict = verdict_of(machine.timer(calls, 9), {"default": default, "lean": lean}, default)
    assert (verdict.best_config, verdict.winner) == (lean, "triton")
    assert verdict.torch_cost == pytest.approx(verdict.default_cost, rel=0.02)


def test_a_wall_time_is_not_compared_with_an_earlier_device_time(machine):
    old, new = (row_of(machine, machine.call(), machine.call(waits_after=at)) for at in (None, 1))
    runs = [Results(device="GPU", is_gpu=True, versions={}, commit=None, date="", rows=[row]) for row in (old, new)]
    assert [(change.time_change.clock, change.verdict) for change in compare_runs(*runs)] == [("wall", "same")]


@pytest.mark.gpu
def test_a_real_wait_is_noticed():
    x, timer = torch.ones(64, device="cuda"), timers.GpuTimer(torch.cuda.current_device())
    noticed = [bool(timer({"call": call}, 15)["call"].head_started_us) for call in (x.sum, x.nonzero)]
    assert noticed == [False, True]
