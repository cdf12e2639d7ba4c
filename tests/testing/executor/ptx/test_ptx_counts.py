"""The counts, on accesses whose cost can be worked out by hand."""

import pytest
import torch
from handwritten import PROLOGUE_INSTRUCTIONS, launch

from tkernels.perf import executor_speed
from tkernels.testing.executor.ptx import Counts

REGISTERS = {4: "b32 r1", 8: "v2.b32 {r1, r2}", 16: "v4.b32 {r1, r2, r3, r4}"}


def counts_of(body, memory=None, **options):
    counts, fault = launch(body, torch.zeros(4096) if memory is None else memory, **options)
    assert fault is None
    return counts


@pytest.mark.parametrize(
    ("width", "step", "offset", "sectors", "lines", "line_cycles"),
    [
        (4, 0, 0, 1, 1, 1),
        (4, 4, 0, 4, 1, 1),
        (4, 4, 4, 5, 2, 1),
        (16, 16, 0, 16, 4, 4),
        (4, 32, 0, 32, 8, 8),
        (4, 128, 0, 32, 32, 32),  # All in one bank.
        (4, 132, 0, 32, 32, 8),
        (4, -4, 124, 4, 1, 1),
    ],
)
def test_global_requests(width, step, offset, sectors, lines, line_cycles):
    counts = counts_of(f"mad.wide.s32 at, lane, {step}, base; ld.global.{REGISTERS[width]}, [at+{offset}];")
    assert (counts.sectors, counts.lines, counts.line_cycles) == (sectors, lines, line_cycles)


def test_lines_do_not_depend_on_where_the_host_put_a_tensor():
    memories = [torch.zeros(48) for _ in range(20)]
    body = "mad.wide.s32 at, lane, 4, base; ld.global.b32 r1, [at];"
    assert {counts_of(body, memory).lines for memory in memories} == {1}


@pytest.mark.parametrize(
    ("width", "step", "wavefronts"), [(4, 0, 1), (4, 4, 1), (4, 8, 2), (4, 128, 32), (8, 8, 2), (16, 16, 4), (16, 0, 1)]
)
def test_shared_requests(width, step, wavefronts):
    counts = counts_of(f"mad.lo.s32 r0, lane, {step}, shared; ld.shared.{REGISTERS[width]}, [r0];")
    assert (counts.wavefronts, counts.sectors) == (wavefronts, 0)


def test_counts_add_up_over_warps_and_programs():
    body = """
    mad.wide.u32 at, lane, 4, base; setp.lt.u32 p, lane, 10; @p red.global.add.u32 [at], 1;
    setp.lt.u32 q, lane, 0; @q ld.global.b32 r1, [at];
    add.cc.u32 r1, lane, 1; shfl.sync.bfly.b32 r1, r1, 1, 31, -1; bar.sync 0;"""
    each = Counts(
        PROLOGUE_INSTRUCTIONS + 8, 2, 1, 1, wavefronts=0, shuffles=1, barriers=1, atomics=10, atomic_sectors=2
    )
    assert vars(counts_of(body, warps=4, programs=20)) == {name: 80 * count for name, count in vars(each).items()}


def test_the_benchmarks_cases_run_and_are_right():
    for call in executor_speed.cases(64).values():
        assert executor_speed.time_call(call, races=True, rounds=1).instructions_a_second > 0
    assert executor_speed.time_matmul("sm_90", races=True, size=128, rounds=1).seconds > 0
