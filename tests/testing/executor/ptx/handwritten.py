"""Kernels written straight in PTX, which cost no compile."""

import re

import numpy as np
import torch

from tkernels.testing.executor import ptx

_KERNEL = """
.version 8.4
.target sm_90
.address_size 64
.extern .shared .align 16 .b8 smem[];
{module}
.visible .entry kernel(.param .u64 memory)
{{
    .reg .pred p, q;
    .reg .b16 a16, b16, c16, d16;
    .reg .b32 a32, b32, c32, d32, r<8>, tid, pid, lane, warp, shared;
    .reg .b64 a64, b64, c64, d64, base, at;
    ld.param.u64 base, [memory];
    mov.u32 tid, %tid.x;
    mov.u32 pid, %ctaid.x;
    mov.u32 shared, smem;
    and.b32 lane, tid, 31;
    shr.u32 warp, tid, 5;
    {body}
    ret;
}}
"""
PROLOGUE_INSTRUCTIONS = 7  # `ret` included
SHARED_BYTES = 4096


def launch(body, memory, warps=1, programs=1, module="", **options):
    """Run `body`, in which `base` is the address of `memory` and `shared` that of SHARED_BYTES of shared memory."""
    program = ptx.assemble(_KERNEL.format(body=body, module=module), 32 * warps, SHARED_BYTES)
    return ptx.launch(program, (programs, 1, 1), [memory.data_ptr()], [memory], **options)


def evaluate(body, *operands, module="", warps=1, seed=0):
    """Each thread gets its operands as `a`, `b` and `c`, at every width, and as `q` whether its `c` is not zero.

    Its result is whichever of `d16`, `d32`, `d64` and `p` the body names last.
    """
    count, threads = max(map(len, operands), default=32 * warps), 32 * warps
    memory = np.zeros((-(-count // threads) * threads, 4), np.uint64)
    for column, values in enumerate(operands):
        memory[:count, column] = [value % 2**64 for value in values]
    result = re.findall(r"\b(?:d16|d32|d64|p)\b", body)[-1]
    loads = "".join(
        f"ld.global.b{width} {name}{width}, [at+{8 * column}];"
        for column, name in enumerate("abc")
        for width in (16, 32, 64)
    )
    store = "selp.b32 d32, 1, 0, p; st.global.b32 [at+24], d32;"
    store = store if result == "p" else f"st.global.b{result[1:]} [at+24], {result};"
    start = f"mad.lo.u32 r0, pid, {threads}, tid; mad.wide.u32 at, r0, 32, base; {loads} setp.ne.b64 q, c64, 0;"
    tensor = torch.from_numpy(memory.view(np.int64))
    _, fault = launch(f"{start}\n{body}\n{store}", tensor, warps, len(memory) // threads, module, seed=seed)
    assert fault is None
    return memory[:count, 3].tolist()
