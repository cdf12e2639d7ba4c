"""A program for a GPU, which calls the functions that its arguments name. test_run_execute.py runs it."""

import sys
from contextlib import suppress

import torch
import triton
import triton.language as tl


@triton.jit
def copy_kernel(out_ptr, x_ptr, count, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.static_assert(BLOCK < 512)
    x = tl.load(x_ptr + at, (at < count) | (BUG == "overrun" and BLOCK == 256))
    tl.store(out_ptr + at, x + (BUG == "result" and BLOCK == 256), at < count)


@triton.jit
def racing_kernel(out_ptr):
    tl.store(out_ptr, tl.program_id(0))


CONFIGS = [triton.Config({"BLOCK": block}) for block in (32, 64, 256, 512)]
tuned_copy = triton.autotune(CONFIGS, key=[], do_bench=triton.testing.do_bench)(copy_kernel)


def copy(bug=""):
    x = torch.arange(100.0, device="cuda")
    out = torch.empty_like(x)
    tuned_copy[lambda args: (triton.cdiv(100, args["BLOCK"]),)](out, x, 100, BUG=bug)
    assert torch.equal(out, x)


def wrong_config():
    copy("result")


def overrunning_config():
    copy("overrun")


def swallowed_race():
    with suppress(AssertionError):
        racing_kernel[(2,)](torch.zeros(1, dtype=torch.int32, device="cuda"))


def unexecutable():
    x = torch.ones(32, device="cuda")
    copy_kernel[(1,)](x.clone(), x, 32, BLOCK=32, BUG="", num_ctas=2)


def swallowed_graph():
    with suppress(RuntimeError):
        torch.cuda.CUDAGraph()


def copy_on_two_streams(wait):
    x, middle, out = (torch.ones(32, device="cuda") for _ in range(3))
    torch.cuda.synchronize()
    with torch.cuda.Stream() as side:
        copy_kernel[(1,)](middle, x, 32, BLOCK=32, BUG="")
    copy_kernel[(1,)](out, x, 32, BLOCK=32, BUG="")  # Both streams only read `x`.
    wait(side)
    copy_kernel[(1,)](out, middle, 32, BLOCK=32, BUG="")


def streams_that_wait():
    copy_on_two_streams(torch.cuda.current_stream().wait_stream)
    copy_on_two_streams(lambda side: side.record_event().wait())
    copy_on_two_streams(lambda side: side.record_event().synchronize())
    copy_on_two_streams(lambda side: side.synchronize())
    copy_on_two_streams(lambda side: torch.cuda.synchronize())


def wrong_stream_waits():
    copy_on_two_streams(lambda side: side.wait_stream(torch.cuda.current_stream()))


def torch_reads_too_early():
    x = torch.ones(32, device="cuda")
    x.sum().item()
    with torch.cuda.Stream():
        copy_kernel[(1,)](out := torch.empty_like(x), x, 32, BLOCK=32, BUG="")
    out.view(4, 8).cumsum(0)


def torch_writes_too_late():
    x = torch.empty(32, device="cuda")
    x[:16].fill_(1)
    with torch.cuda.Stream():
        copy_kernel[(1,)](torch.empty_like(x), x, 16, BLOCK=32, BUG="")


@torch.inference_mode()
def torch_writes_in_inference_mode():
    x = torch.ones(32).cuda()
    with torch.cuda.Stream():
        x.add_(1)
    copy_kernel[(1,)](torch.empty_like(x), x, 32, BLOCK=32, BUG="")


def host_reads_too_early():
    torch.ones(32, device="cuda").to("cpu", non_blocking=True).sum()


def torch_waits():
    x = torch.ones(32).cuda()
    rows = torch.empty(2, 32, device="cuda")
    with torch.cuda.Stream():
        rows[0] = x
    rows[1] = x
    copied = x.to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    copied.sum()
    for wait in (lambda out: out[0].item(), torch.Tensor.cpu):
        with torch.cuda.Stream():
            copy_kernel[(1,)](out := torch.empty_like(x), x, 32, BLOCK=32, BUG="")
            wait(out)
        assert torch.equal(out, x)


def exit_7():
    sys.exit(7)


def test_launching():
    copy()


def test_idle():
    pass


def test_unexecutable():
    unexecutable()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
