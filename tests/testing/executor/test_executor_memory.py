"""What a kernel finds in new memory, and which tensors it may reach by address."""

import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from tkernels.testing import SimulationError, execute
from tkernels.testing.executor import poisoning, whole_process

LARGE = 2**24  # So large an allocation is poisoned by mapping a file.
ALLOCATORS = {
    "empty": lambda: torch.empty(LARGE),
    "empty_like": lambda: torch.empty_like(torch.zeros(1).expand(LARGE)),
    "empty_strided": lambda: torch.empty_strided((LARGE,), (1,)),
    "new_empty": lambda: torch.zeros(1).new_empty(LARGE),
    "resize_": lambda: torch.zeros(0).resize_(LARGE),
    "on a thread": lambda: ThreadPoolExecutor(1).submit(torch.empty, LARGE).result(),
}


@pytest.mark.parametrize("allocate", ALLOCATORS.values(), ids=ALLOCATORS)
def test_new_memory_is_poisoned(allocate):
    with execute():
        assert allocate().isnan().all()


@pytest.mark.ecosystem
def test_new_memory_is_poisoned_in_a_compiled_function():
    with execute():
        assert torch.compile(lambda x: torch.empty(LARGE), backend="aot_eager", fullgraph=True)(1).isnan().all()


@pytest.mark.parametrize("size", [1, 7, 4096, 4 * LARGE - 1, 4 * LARGE + 4099])
def test_every_byte_is_poisoned_again_after_a_write(size):
    expected = torch.tensor([0xFD, 0x7F], dtype=torch.uint8).repeat(size // 2 + 1)[:size]
    with execute():
        for _ in range(2):
            memory = torch.empty(size, dtype=torch.uint8)
            assert torch.equal(memory, expected)
            memory.zero_()


def is_mapped(address):
    """Whether the poisoned file is mapped there."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return any(line.startswith(f"{address:x}-") and "poison" in line for line in lines)


def test_new_memory_is_not_poisoned_for_a_sample_of_programs_or_after_the_block():
    def is_poisoned():  # The values cannot tell, because plain new memory may hold poison that was freed earlier.
        large = torch.empty(LARGE)
        return is_mapped(large.data_ptr())

    with execute():
        with execute(programs=lambda launch: [0]):
            assert not is_poisoned()
        assert is_poisoned()
    assert not is_poisoned()


def test_a_huge_tensor_takes_memory_only_where_it_is_written():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    with execute():
        before = resident_bytes()
        huge = torch.empty(2**29 + 32)
        assert resident_bytes() - before < 2**26
        fill_with_ones[(1,)](huge[-32:], 32)
    assert (huge[-32:] == 1).all()
    assert huge[: -32 : 2**18].isnan().all()


def test_a_large_tensor_is_unmapped_when_it_is_freed_after_the_block():
    with execute():
        large = torch.empty(LARGE)
    address = large.data_ptr()
    assert is_mapped(address)
    del large
    assert not is_mapped(address)


def test_a_run_that_cannot_poison_is_not_whole(monkeypatch, tmp_path):
    monkeypatch.setattr(poisoning, "_poisoner", lambda: None)
    reporter = whole_process.Reporter(tmp_path, all_configs=False)
    reported = []
    monkeypatch.setattr(reporter, "add", lambda *event: reported.append(event))
    with pytest.warns(UserWarning, match="cannot poison"), whole_process.executing(reporter, "sm_90", None, ()):
        assert reported == [(whole_process.Event.LEFT_OUT, poisoning.CANNOT_POISON)]


@triton.jit(do_not_specialize=["start"])
def copy_by_address(out_ptr, table_ptr, start, DEPTH: tl.constexpr):
    address = tl.load(table_ptr.to(tl.pointer_type(tl.int64)) + tl.program_id(0))
    for _ in tl.static_range(DEPTH):
        address = tl.load(address.to(tl.pointer_type(tl.int64)))
    at = tl.arange(0, 8)
    tl.store(out_ptr + tl.program_id(0) * 8 + at, tl.load(address.to(tl.pointer_type(tl.float32)) + start + at))


def copied(addresses, start=0, depth=0, dtype=torch.int64, **options):
    out = torch.zeros(len(addresses), 8)
    with execute(**options):
        copy_by_address[(len(addresses),)](out, torch.tensor(addresses).view(dtype), start, depth)
    return out


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_a_table_reaches_live_tensors(dtype):
    group, matrix = [torch.rand(8) for _ in range(3)], torch.rand(3, 8)
    addresses = [each.data_ptr() for each in group] + [matrix[2].data_ptr()]
    assert torch.equal(copied(addresses, dtype=dtype), torch.stack([*group, matrix[2]]))


def test_a_table_reaches_another_table():
    x = torch.rand(8)
    inner = torch.tensor([x.data_ptr()])
    assert torch.equal(copied([inner.data_ptr()], depth=1)[0], x)


@pytest.mark.parametrize("start", [-1, 1])
def test_an_overrun_through_a_table_is_found_even_if_it_lands_in_a_live_tensor(start):
    whole = torch.rand(24)
    parts = whole.split(8)
    with pytest.raises(SimulationError, match="load out of bounds"):
        copied([parts[1].data_ptr()], start)
    assert torch.equal(copied([parts[1].data_ptr()], start, tensors=[whole])[0], whole[8 + start : 16 + start])


def test_a_table_keeps_no_tensor_alive_and_reaches_no_freed_one():
    x = torch.zeros(LARGE)
    address, reference = x.data_ptr() + 2**20, weakref.ref(x)
    copied([address])
    del x
    assert reference() is None
    with pytest.raises(SimulationError, match="load out of bounds"):
        copied([address])


def test_an_integer_argument_reaches_a_live_tensor():
    @triton.jit
    def set_to_one(address):
        tl.store(address.to(tl.pointer_type(tl.float32)), 1.0)

    x = torch.zeros(LARGE)  # Its address needs 64 bits.
    with execute():
        set_to_one[(1,)](x.data_ptr())
    assert x[0] == 1


@triton.jit
def fill_with_ones(out_ptr, SIZE: tl.constexpr):
    tl.store(out_ptr + tl.arange(0, SIZE), 1.0)


def test_a_pointer_that_is_no_tensor_reaches_its_tensor_and_no_further():
    out = torch.zeros(32)
    pointer = SimpleNamespace(data_ptr=out.data_ptr, dtype=out.dtype)
    with execute():
        fill_with_ones[(1,)](pointer, 32)
        assert out.tolist() == [1] * 32
        with pytest.raises(SimulationError, match="out of bounds"):
            fill_with_ones[(1,)](pointer, 64)
