"""The registers by which a thread learns where and when it runs."""

import pytest
import torch
from handwritten import SHARED_BYTES, evaluate, launch

EXPECTED = {
    "%lanemask_eq": lambda lane: 1 << lane,
    "%lanemask_lt": lambda lane: sum(1 << other for other in range(lane)),
    "%lanemask_le": lambda lane: sum(1 << other for other in range(lane + 1)),
    "%lanemask_ge": lambda lane: sum(1 << other for other in range(lane, 32)),
    "%lanemask_gt": lambda lane: sum(1 << other for other in range(lane + 1, 32)),
    "%dynamic_smem_size": lambda lane: SHARED_BYTES,
    "%cluster_nctarank": lambda lane: 1,
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_special_register(name):
    assert evaluate(f"mov.u32 d32, {name};") == [EXPECTED[name](lane) for lane in range(32)]


@pytest.mark.parametrize("name", ["%clock64", "%globaltimer"])
def test_a_clock_advances(name):
    assert min(evaluate(f"mov.u64 a64, {name}; mov.u64 b64, {name}; setp.gt.u64 p, b64, a64;")) == 1


def test_programs_are_spread_over_the_processors():
    body = "mov.u32 r1, %smid; mov.u32 r2, %nsmid; mad.wide.u32 at, pid, 8, base; st.global.v2.b32 [at], {r1, r2};"
    memory = torch.zeros(5, 2, dtype=torch.int32)
    assert launch(body, memory, programs=5, processors=3)[1] is None
    assert memory.tolist() == [[program % 3, 3] for program in range(5)]
