"""`tkernels.language`, and which launchers are replayed."""

import pytest
import torch
import triton.language as tl
from helpers.declared import declare, launch_scale, like_first, scale_kernel

import tkernels as tk
from tkernels import language
from tkernels.language import address, ceil_div, launch, scratch, zeroed
from tkernels.testing import assert_same, execute

pytestmark = pytest.mark.usefixtures("own_ops")


@language.kernel
def add_kernel(out_ptr, x_address, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(language.pointer(x_address, tl.float32) + at, mask=at < size)
    tl.atomic_add(out_ptr + at, values, mask=at < size, sem="relaxed")


def add_to(out, x):
    launch(add_kernel, ceil_div(len(x), 128), out, address(x), len(x), BLOCK=128)


def zeroes(out, x):
    add_to(zeroed(out), x)
    add_to(out, x)


def through_scratch(out, x):
    add_to(between := zeroed(scratch(len(x), x.dtype, x)), x)
    launch(scale_kernel, (1, 1), out, between, len(x), factor=2.0, BLOCK=128, num_stages=1)


def zeroes_with_torch(out, x):
    add_to(out.zero_(), x)
    add_to(out, x)


def finishes_with_torch(out, x):
    add_to(zeroed(out), x)
    out[:] += x


def reads_on_the_host(out, x):
    add_to(zeroed(out), x)
    launch(scale_kernel, 1, out, out, len(x), 2 * x.tolist()[0] / x.tolist()[0], 128)


def launches_bare(out, x):
    launch_scale({}, out, x, 1.0)
    add_to(out, x)


def calls_another_op(out, x):
    add_to(zeroed(out), x)
    add_to(out, language.temporary(tk.gather_nd(x, torch.arange(len(x))[:, None])))


def computes_with_an_address(out, x):
    add_to(zeroed(out), x)
    launch(add_kernel, 1, out, address(x) + 0, len(x), 128)


REPLAYED = [zeroes, through_scratch]
RUN_EACH_TIME = [
    *(zeroes_with_torch, finishes_with_torch, reads_on_the_host),
    *(launches_bare, calls_another_op, computes_with_an_address),
]


@pytest.mark.parametrize("work", [*REPLAYED, *RUN_EACH_TIME], ids=lambda work: work.__name__)
def test_a_launcher_is_replayed_only_if_nothing_would_be_dropped(work):
    calls = []
    twice = declare(lambda config, out, x: calls.append(work(out, x)), lambda x: 2 * x, meta=like_first, replay=True)
    inputs = [torch.arange(1.0, 101.0) + call for call in range(4)]
    with execute():
        assert_same([twice(x) for x in inputs], [2 * x for x in inputs])
    assert len(calls) == (2 if work in REPLAYED else 4)


def test_an_object_that_may_change_between_calls_is_read_each_time():
    class Options:
        factor = 0.0

    def launcher(config, out, x, options):
        launch(scale_kernel, 1, out, x, len(x), options.factor, 128)

    scale, options = declare(launcher, lambda x, options: options.factor * x, replay=True), Options()
    with execute():
        for options.factor in (2.0, 3.0, 4.0):
            assert scale(torch.ones(100), options)[0] == options.factor


def test_a_replay_tells_the_two_zeros_apart():
    def launcher(config, out, x, factor):
        launch(scale_kernel, 1, out, x, len(x), factor, 128)

    scale, x = declare(launcher, lambda x, factor: factor * x, replay=True), torch.ones(100)
    with execute():
        for factor in (0.0, 0.0, 0.0, -0.0):
            assert_same(scale(x, factor), factor * x)


@language.kernel
def rows_kernel(out_address, x_address, vectors, stride, ITEMS: tl.constexpr):
    column = (tl.program_id(0) * 128 + tl.arange(0, 128))[:, None]
    row = tl.program_id(1)
    values = tl.load(language.vector_ptrs(x_address, row * stride + column, tl.float32, ITEMS), mask=column < vectors)
    tl.store(
        language.vector_ptrs(out_address, row * vectors + column, tl.float32, ITEMS), values, mask=column < vectors
    )


@pytest.mark.parametrize(("columns", "bits"), [(slice(0, 600), 128), (slice(2, 602), 64), (slice(0, 599), 32)])
def test_wide_accesses_on_a_grid_of_two_dimensions(columns, bits):
    def launcher(config, out, x):
        items = language.widest_access(out, x)
        vectors = x.shape[1] // items
        grid = (ceil_div(vectors, 128), len(x))
        launch(rows_kernel, grid, address(out), address(x), vectors, x.stride(0) // items, items)

    dense = declare(launcher, torch.clone, strided=True, replay=True)
    with execute() as run:
        for _ in range(3):
            x = torch.rand(3, 608)[:, columns]
            assert_same(dense(x), x)
    assert run.launches[-1].facts.stores.keys() == {bits}


@language.kernel
def rank_kernel(out_ptr, x_ptr, layout, size, table_ptr, length):
    at = tl.arange(0, 128)
    values = tl.load(x_ptr + language.offset_in(layout, at), mask=at < size)
    tl.store(out_ptr + at, language.search_sorted(table_ptr, length, values, False), mask=at < size)


@pytest.mark.parametrize("length", [0, 9])
def test_strided_reads_and_the_search(length, device, kernels):
    def launcher(config, out, x, table):
        launch(rank_kernel, 1, out, x, language.strided(x), x.numel(), table, len(table))

    rank = declare(launcher, torch.bucketize, meta=lambda x, table: tk.shapes.bucketize(x, table), strided=True)
    whole, table = torch.rand(4, 5, 6, device=device), torch.linspace(0, 1, length, device=device)
    for x in (whole, whole.permute(2, 0, 1), whole[:1, ::2].expand(3, 3, 6), whole[0, 0, 0]):
        with kernels():
            assert_same(rank(x, table), torch.bucketize(x.contiguous(), table))


def test_the_helpers_say_where_they_work():
    with pytest.raises(RuntimeError, match="only inside the launcher"):
        scratch(1, torch.int8, torch.ones(1))


@pytest.mark.parametrize("option", [{}, {"num_stages": 2}])
@pytest.mark.parametrize("by_position", range(6))
def test_a_launch_takes_any_of_its_arguments_by_keyword(by_position, option, device, kernels):
    def launcher(config, out, x):
        arguments = [*zip(scale_kernel.arg_names, (out, x, x.numel(), 2.0, 128), strict=True)]
        positional = [value for _, value in arguments[:by_position]]
        launch(scale_kernel, 1, *positional, **dict(reversed(arguments[by_position:])), **option)

    op, x = declare(launcher, lambda x: 2 * x), torch.arange(100.0, device=device)
    with kernels():
        assert_same(op(x), 2 * x)


def test_a_launch_refuses_an_argument_that_is_given_twice():
    def launcher(config, out, x):
        named = dict(zip(scale_kernel.arg_names, (out, x, x.numel(), 2.0, 128), strict=True))
        launch(scale_kernel, 1, out, **named)

    with execute(), pytest.raises(TypeError, match="multiple values"):
        declare(launcher, lambda x: 2 * x)(torch.ones(3))
