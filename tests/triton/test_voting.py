"""Which configs tuning takes to be right."""

import json
import warnings

import library
import pytest
import torch
import triton
import triton.language as tl
from library import Clock, over, randn

import tkernels as tk
from tkernels.core.measuring import agreement
from tkernels.testing import execute

pytestmark = [pytest.mark.usefixtures("tuning_dir"), pytest.mark.filterwarnings("error::RuntimeWarning")]


def tuned(kernel, grid, *args, on_miss="tune", **options):
    with execute(races=False), tk.triton.enabled(on_miss, **options) as summary:
        kernel[grid](*args)
    return summary


def no_verdict(kernel, grid, *args, **options):
    """The message, after which Triton has taken the call."""
    with pytest.warns(RuntimeWarning, match="Triton's own autotuner runs: its configs give different") as caught:
        summary = tuned(kernel, grid, *args, **options)
    assert "rejected" not in str(summary)
    assert "0 by an entry, 0 by a neighbour, 1 by Triton" in str(summary)
    return str(caught[0].message)


@pytest.mark.parametrize("holds_the_answer", [False, True])
@pytest.mark.parametrize("blocks", [(32, 64, 128), (64, 128, 32)])
def test_a_fast_config_that_skips_work_never_wins_and_is_reported(blocks, holds_the_answer):
    clock, x = Clock(lambda block: block), randn(40)
    kernel, out = clock.autotune(library.double_one_block, blocks), 2 * x * holds_the_answer
    with pytest.warns(RuntimeWarning, match="never win: BLOCK=32"):
        summary = tuned(kernel, (1,), out, x, 40)
    assert (torch.equal(out, 2 * x), torch.equal(x, randn(40)), clock.launched[-1]) == (True, True, 64)
    assert "a wrong result: out differs from that of most other tilings" in str(summary)


@pytest.mark.parametrize("warps", [(4,), (1, 2, 4)])
def test_warp_counts_of_one_tiling_count_once_and_a_tie_stores_nothing(warps, tuning_dir):
    clock = Clock()
    configs = [*clock.configs(64), *(config for each in warps for config in clock.configs(32, num_warps=each))]
    kernel = triton.autotune(configs, ["n"], do_bench=clock)(library.double_one_block)
    message = no_verdict(kernel, (1,), torch.zeros(40), randn(40), 40)
    assert "[BLOCK=64 " in message
    assert "[BLOCK=32 " in message
    assert not list(tuning_dir.glob("*.table.json"))


def test_tilings_that_drop_the_same_tail_do_not_outvote_the_one_that_reads_it():
    kernel = Clock(lambda block: block).autotune(library.sums_of_whole_blocks, key=["width"])
    no_verdict(kernel, (4,), torch.zeros(4), randn(4, 80), 80)


@triton.jit
def offset_by(out, x, n, OFFSET: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at) + OFFSET % 3)


@pytest.mark.parametrize(
    ("offsets", "fastest", "winner"), [((0, 3, 1), 64, 32), ((0, 0, 1), 32, 32), ((0, 0, 1), 64, None)]
)
def test_tilings_that_share_a_constant_do_not_overrule_the_fastest_config(offsets, fastest, winner):
    clock = Clock(lambda block: {fastest: 1, 16: 3}.get(block, 2))
    configs = clock.configs(16, 32, 64)
    for config, offset in zip(configs, offsets, strict=True):
        config.kwargs["OFFSET"] = offset
    call = triton.autotune(configs, ["n"], do_bench=clock)(offset_by), over(64), torch.zeros(64), randn(64), 64
    if winner is None:
        no_verdict(*call)
    else:
        with pytest.warns(RuntimeWarning, match="never win: BLOCK=64"):
            assert tuned(*call).studies[0].best_config["BLOCK"] == winner


def test_partial_sums_that_a_hook_clears_get_no_verdict():
    configs = [triton.Config({"BLOCK": block}, pre_hook=lambda named: named["out"].zero_()) for block in (16, 64, 128)]
    kernel = triton.autotune(configs, ["n"], do_bench=lambda launch, quantiles: 1.0)(library.partial_totals)
    no_verdict(kernel, over(64), torch.zeros(4), randn(64), 64)


def test_partial_sums_in_reset_to_zero_get_tritons_choice_and_are_never_borrowed():
    clock, out = Clock(), torch.zeros(4)
    with pytest.warns(RuntimeWarning, match="never borrowed, as it leaves partial sums"):
        tuned(clock.autotune(library.partial_totals, reset_to_zero=["out"]), over(64), out, randn(64), 64)
    assert (clock.launched[-1], out.count_nonzero()) == (64, 1)


@triton.jit
def lower_triangle(out, x, BLOCK: tl.constexpr):
    """Tiles above the diagonal are skipped, so which zeros it writes follows the config."""
    if tl.program_id(1) <= tl.program_id(0):
        row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
        column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
        tl.store(out + row * 32 + column, tl.load(x + row * 32 + column, mask=column <= row, other=0))


def test_configs_may_rely_on_an_output_that_the_program_cleared():
    clock, out = Clock(), torch.zeros(32, 32)
    tuned(clock.autotune(lower_triangle, (8, 16), []), lambda meta: (32 // meta["BLOCK"],) * 2, out, randn(32, 32))
    assert (clock.launched[-1], torch.equal(out, randn(32, 32).tril())) == (16, True)


def test_the_fastest_configs_witnesses_vote_though_the_budget_left_them_out():
    kernel = Clock().autotune(library.double_one_block, (32, 64, 128))
    no_verdict(kernel, (1,), torch.zeros(40), randn(40), 40, budget=1)


def test_a_vote_on_zeros_is_held_again_on_real_data():
    clock, x, out = Clock(), randn(8, 96), torch.zeros(8)
    kernel = clock.autotune(library.sums_of_whole_blocks, key=["width"])
    with execute(), tk.triton.enabled("tune"):
        kernel[(8,)](out, torch.zeros(8, 96), 96)
        assert clock.launched[-1] == 64
        with pytest.warns(RuntimeWarning, match="never win: BLOCK=64"):
            kernel[(8,)](out, x, 96)
    torch.testing.assert_close(out, x.sum(1))
    assert "checks" not in str(tuned(kernel, (8,), out, x, 96, on_miss="error"))
    assert clock.launched[-1] == 32


def test_a_kernel_that_writes_through_addresses_gets_tritons_choice_and_lends_it_to_no_other_call(tuning_dir):
    def call(n, on_miss, **options):
        state = torch.full((n,), -100.0)
        with execute(tensors=[state]), tk.triton.enabled(on_miss, **options) as summary:
            kernel[over(n)](torch.tensor([state.data_ptr()]), randn(n), n)
        assert torch.equal(state, randn(n))
        return str(summary).splitlines()[-1]

    clock = Clock(lambda block: 1 - block / 1e4)
    kernel = clock.autotune(library.maximum_at_address)
    with pytest.warns(RuntimeWarning, match="never borrowed, as it writes through addresses"):
        call(60, "tune", budget=1)
    assert (clock.timed, clock.launched[-1]) == ({16, 32, 64}, 64)
    assert "1 by an entry" in call(60, "error")
    assert "1 by Triton" in call(200, "nearest", trust=True)
    with pytest.warns(RuntimeWarning, match="serves only the call that it was tuned on"):
        assert "1 by Triton" in call(61, "error", trust=True)
    (entry,) = json.loads((tuning_dir / "stand-in-sm_90.table.json").read_text())["entries"]
    assert entry["is_comparable"] is False


@triton.jit
def quantise(out, x, n, BLOCK: tl.constexpr):
    """Each block size rounds a little differently, as a sum in another order would."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.floor(tl.load(x + at) * (24 + BLOCK * 1e-6) + 0.5).to(tl.int8))


def test_a_few_integers_that_were_rounded_the_other_way_reject_nothing():
    x, outs = randn(2**14).clamp(-5, 5), torch.zeros(2, 2**14, dtype=torch.int8)
    clock = Clock()
    with warnings.catch_warnings(action="error"):
        tuned(clock.autotune(quantise, (128, 256, 1024)), over(2**14), outs[0], x, 2**14)
    with execute(races=False):
        quantise[over(2**14)](outs[1], x, 2**14, BLOCK=128)
    assert (clock.launched[-1], torch.equal(*outs)) == (1024, False)


def agree(actual, expected, rounding=1e-4, start=None, **options):
    start = agreement.poison(torch.empty_like(expected)) if start is None else start
    return agreement.agree(actual, expected, start, rounding, **options)


@pytest.mark.parametrize("masked", [1, 4, 7])
@pytest.mark.parametrize("mask", [-1e4, -1e9, -3e38, -torch.inf])
def test_huge_values_do_not_widen_the_tolerance_of_the_others(masked, mask):
    expected = torch.cat([48 + randn(8 - masked), torch.full((masked,), mask)])
    assert agree(expected * (1 + 1e-3), expected, rounding=4e-3)
    assert not agree(expected.where(expected < 0, expected * 0.9), expected, rounding=4e-3)


def test_a_value_that_cancels_is_judged_by_the_size_of_its_row():
    expected = randn(64, 256) * torch.logspace(0, 6, 64)[:, None]
    expected[-1, 100] = 0
    errors = 1e-5 * expected.abs().median(1, keepdim=True).values
    assert agree(expected + errors, expected)
    assert not agree(expected + 100 * errors, expected)


@pytest.mark.parametrize("factor", [0, 0.5])
def test_a_wrong_update_shows_though_it_is_small_beside_the_value(factor):
    weights, steps = 1 + randn(100).abs(), 1e-5 * randn(100)
    updated = weights + steps
    assert not agree(torch.cat([updated[:90], (weights + factor * steps)[90:]]), updated, start=weights)
    assert agree(updated.nextafter(weights), updated, start=weights)


@pytest.mark.parametrize(("places", "gap", "from_floats"), [(2, 1, False), (2, 2, True), (50, 1, True)])
def test_integers_may_differ_only_by_one_in_few_places_and_if_they_come_from_floats(places, gap, from_floats):
    expected = torch.arange(1000)
    assert agree(expected - (expected < 2).long(), expected, rounds_to_integers=True)
    assert not agree(expected + gap * (expected < places), expected, rounds_to_integers=from_floats)
