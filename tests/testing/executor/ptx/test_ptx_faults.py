"""Planted faults that only PTX can express, each beside its nearest correct twin. All must hold for every seed."""

import re

import pytest
import torch
from handwritten import SHARED_BYTES, launch

SEEDS = range(8)
OWN_AND_OTHER = "mad.lo.u32 r1, tid, 4, shared; xor.b32 r2, r1, 128;"
WRITE_THEN_READ = OWN_AND_OTHER + "st.shared.b32 [r1], tid; {} ld.shared.b32 r3, [r2];"
READ_THEN_WRITE = "ld.shared.b32 r3, [smem]; {} setp.eq.u32 p, tid, 0; @p st.shared.b32 [smem], 5;"
MESSAGE = """
setp.eq.u32 p, pid, 0; @p bra send;
wait: ld.{acquire}.global.b32 r1, [base]; setp.eq.u32 q, r1, 0; @q bra wait;
{fence} ld.global.b32 r2, [base+4]; ret;
send: st.global.b32 [base+4], 7; {fence} st.{release}.global.b32 [base], 1;"""
# Each program waits for the one before it.
CHAIN = """
mad.wide.u32 at, pid, 4, base; setp.eq.u32 p, pid, 0; @p bra go;
wait: ld.volatile.global.b32 r1, [at+-4]; setp.eq.u32 q, r1, 0; @q bra wait;
go: st.volatile.global.b32 [at], 1;"""

# Warp 0 writes, warp 1 releases, and warp 2 acquires and reads.
RELEASED_BY_ANOTHER = """
setp.eq.u32 p, warp, 0; @p st.global.b32 [base+8], 7; @p st.volatile.global.b32 [base], 1; @p ret;
setp.eq.u32 p, warp, 2; @p bra last;
first: ld.volatile.global.b32 r1, [base]; setp.eq.u32 q, r1, 0; @q bra first;
st.release.gpu.global.b32 [base+4], 1; ret;
last: ld.acquire.gpu.global.b32 r1, [base+4]; setp.eq.u32 q, r1, 0; @q bra last;
ld.global.b32 r2, [base+8];"""


def between_warps(body):
    return body.replace("pid", "warp")


def message(acquire, release, fence=""):
    return MESSAGE.format(acquire=acquire, release=release, fence=fence)


# Each is a body, its warps, its programs, and the fault.
CASES = {
    "a read after a write, with no barrier": (WRITE_THEN_READ.format(""), 2, 1, "race in shared"),
    "a read after a write": (WRITE_THEN_READ.format("bar.sync 0;"), 2, 20, None),
    "a write after a read, with no barrier": (READ_THEN_WRITE.format(""), 4, 1, "race in shared"),
    "a write after a read": (READ_THEN_WRITE.format("bar.sync 0;"), 4, 20, None),
    "warps store different values": ("add.u32 r1, warp, 1; st.global.b32 [base], r1;", 2, 1, "race in global"),
    "programs store different values": ("add.u32 r1, pid, 1; st.global.b32 [base], r1;", 1, 2, "race in global"),
    "programs store one value and read it": ("st.global.b32 [base], 3; ld.global.b32 r1, [base];", 2, 9, None),
    "another program's read, among many of the writer's own": (
        """setp.eq.u32 p, pid, 0; @p bra own;
        turn: ld.volatile.global.b32 r1, [base+4]; setp.eq.u32 q, r1, 0; @q bra turn;
        ld.global.b32 r1, [base]; bar.sync 0; st.volatile.global.b32 [base+8], 1; ret;
        own: ld.global.b32 r1, [base]; bar.warp.sync -1; red.global.add.u32 [base+12], 1;
        both: ld.volatile.global.b32 r1, [base+12]; setp.lt.u32 q, r1, 64; @q bra both;
        st.volatile.global.b32 [base+4], 1;
        wait: ld.volatile.global.b32 r1, [base+8]; setp.eq.u32 q, r1, 0; @q bra wait;
        ld.global.b32 r1, [base]; bar.sync 0; st.global.b32 [base], 1;""",
        *(2, 2, "race in global"),
    ),
    "lanes store different values": ("st.global.b32 [base], lane;", 1, 1, "two lanes store different"),
    "threads store their copies to shared memory": ("st.shared.b32 [smem], tid;", 2, 1, None),
    "two stores to shared memory": (
        "setp.eq.u32 p, warp, 0; @p st.shared.b32 [smem], 1; @!p st.shared.b32 [smem], 2;",
        *(2, 1, "race in shared"),
    ),
    "programs store the bytes of one word": ("mad.wide.u32 at, pid, 1, base; st.global.b8 [at], 1;", 1, 4, None),
    "a wide read of another's byte": (
        "setp.eq.u32 p, pid, 0; @p st.global.b8 [base+13], 1; @!p ld.global.v2.b64 {a64, b64}, [base];",
        *(1, 2, "race in global"),
    ),
    "atomics and a volatile read": ("red.global.add.u32 [base], 1; ld.volatile.global.b32 r1, [base];", 2, 9, None),
    "atomics and a plain read": ("red.global.add.u32 [base], 1; ld.global.b32 r1, [base];", 1, 2, "race in global"),
    "a message that is released and acquired": (message("acquire.gpu", "release.gpu"), 1, 4, None),
    "a message between fences": (message("volatile", "volatile", "membar.gl;"), 1, 4, None),
    "a message that is not acquired": (message("relaxed.gpu", "release.gpu"), 1, 4, "race in global"),
    "a message that is not released": (message("acquire.gpu", "relaxed.gpu"), 1, 4, "race in global"),
    "a message between warps": (between_warps(message("acquire.gpu", "release.gpu")), 2, 1, None),
    "a message that another warp than the writer releases": (RELEASED_BY_ANOTHER, 3, 1, "race in global"),
    "more programs wait in a chain than fit at once": (CHAIN, 1, 200, None),
    "an endless loop that counts": ("again: red.global.add.u32 [base], 1; bra again;", 2, 3, "livelock"),
    "a warp skips a barrier": ("setp.eq.u32 p, warp, 0; @p bar.sync 0;", 2, 1, "divergent barrier"),
    "a lane skips a barrier": ("setp.eq.u32 p, tid, 5; @p bra end; bar.sync 0; end:", 2, 1, "divergent barrier"),
    "two barriers": ("setp.eq.u32 p, warp, 0; @p bar.sync 0; @!p bar.sync 0;", 2, 1, "divergent barrier.*others at"),
    "a lane comes late to a barrier": (
        "setp.eq.u32 p, tid, 5; @p bra far; back: bar.sync 0; ret; far: bra back;",
        *(2, 1, None),
    ),
    "a lane skips a shuffle": (
        "setp.eq.u32 p, tid, 5; @p bra end; shfl.sync.idx.b32 r1, tid, 0, 31, -1; end: bar.sync 0;",
        *(1, 1, "divergent shuffle"),
    ),
    "the last bytes": ("ld.global.v2.b32 {r1, r2}, [base+1016];", 1, 1, None),
    "past the end": ("ld.global.b8 a16, [base+1024];", 1, 1, "load out of bounds"),
    "before the start": ("red.global.add.u32 [base+-4], 1;", 1, 1, "atomic out of bounds"),
    "a null pointer": ("mov.b64 at, 0; st.b32 [at], 1;", 1, 1, "store out of bounds"),
    "the last address": ("mov.b64 at, -4; ld.global.b32 r1, [at];", 1, 1, "load out of bounds"),
    "a misaligned vector": ("ld.global.v4.b32 {r1, r2, r3, r4}, [base+8];", 1, 1, "misaligned load"),
    "past shared memory": (f"st.shared.b32 [smem+{SHARED_BYTES}], 1;", 1, 1, "out of bounds.*shared"),
    "past local memory": (".local .b32 own[4]; st.local.b32 [own+16], 1;", 1, 1, "out of bounds.*local"),
    "a trap": ("setp.eq.u32 p, tid, 40; @p trap;", 2, 1, "trap in thread 40"),
}


@pytest.mark.parametrize(("body", "warps", "programs", "expected"), CASES.values(), ids=CASES)
def test_a_fault_is_found_and_its_twin_is_not(body, warps, programs, expected):
    for seed in SEEDS:
        _, fault = launch(body, torch.zeros(256), warps, programs, seed=seed, max_steps=100_000)
        assert re.search(expected, fault.cause) if expected else fault is None


def test_a_vector_may_not_span_the_gap_in_a_view():
    rows = torch.zeros(4, 3)[:, :1]
    assert launch("ld.global.b32 r1, [base+12];", rows)[1] is None
    assert "out of bounds" in launch("ld.global.v4.b32 {r1, r2, r3, r4}, [base];", rows)[1].cause


def test_a_long_pass_over_memory_is_no_livelock():
    body = """mad.wide.u32 at, lane, 4, base; mov.b32 r1, 0;
    again: ld.global.b32 r2, [at]; add.u64 at, at, 128; add.u32 r1, r1, 1; setp.lt.u32 p, r1, 2000; @p bra again;"""
    counts, fault = launch(body, torch.zeros(64_000), max_steps=1000)
    assert fault is None
    assert counts.instructions > 10_000


def test_the_seed_fixes_the_order_of_programs_warps_and_lanes():
    body = "atom.global.add.u32 r1, [base], 1; mad.lo.u32 r2, pid, 64, tid; mad.wide.u32 at, r1, 4, base;"

    def order(seed):
        memory = torch.zeros(1 + 64 * 20, dtype=torch.int32)
        assert launch(f"{body} st.global.b32 [at+4], r2;", memory, 2, 20, seed=seed)[1] is None
        return memory[1:].tolist()

    assert order(0) == order(0)
    assert sorted(order(0)) == list(range(64 * 20))
    firsts = [order(seed)[0] for seed in range(20)]
    assert min(len({first // 64 for first in firsts}), len({first % 32 for first in firsts})) > 5
    assert {first // 32 % 2 for first in firsts} == {0, 1}
