"""A config at a call where it was never compared."""

import itertools
from contextlib import nullcontext
from types import SimpleNamespace

import library
import pytest
import torch
import triton
import triton.language as tl
from library import Clock, over, randn

import tkernels as tk
from tkernels.core.private import triton_internals
from tkernels.core.tables import lookup
from tkernels.testing import execute
from tkernels.triton import choosing
from tkernels.triton.comparing.witnesses import witnesses_of

pytestmark = [pytest.mark.usefixtures("tuning_dir"), pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.fixture
def gpu():
    with execute(races=False) as run:
        yield run


def blocks_launched(gpu):
    blocks = [launch.arguments["BLOCK"] for launch in gpu.launches]
    gpu.launches.clear()
    return blocks


@pytest.fixture
def double(gpu):
    """Tuned at n=100, where BLOCK=128 wins. It checks a call, and returns the blocks that it launched."""
    kernel = Clock(lambda block: block).autotune(library.double_one_block, (512, 256, 128))

    def double(n, x=None, is_right=True):
        x = randn(n) if x is None else x
        kernel[(1,)](out := torch.zeros(n), x, n)
        assert torch.equal(out, 2 * x) == is_right
        return blocks_launched(gpu)

    with tk.triton.enabled("tune"):
        double(100)
    return double


def test_a_trusted_config_is_launched_at_once_and_a_borrowed_one_checked_once(double):
    with tk.triton.enabled():
        assert double(100) == [128]
        assert [double(n) for n in (110, 110, 40, 40)] == [[128, 512, 128], [128]] * 2


@pytest.mark.parametrize(("on_miss", "n"), [("nearest", 500), ("nearest", 161), ("tune", 161), ("error", 161)])
def test_where_it_differs_from_its_witness_triton_takes_the_key(double, on_miss, n):
    with tk.triton.enabled(on_miss) as summary:
        with pytest.warns(RuntimeWarning, match=f"autotuner runs at n={n}: the borrowed BLOCK=128 .* BLOCK=512 .* out"):
            assert double(n) == [128, 512, 512]
        assert double(n) == [512]
    assert "2 by Triton" in str(summary)


def test_trust_skips_the_check(double):
    with tk.triton.enabled(trust=True):
        assert double(161, is_right=False) == [128]


def test_tuning_keeps_the_checks_that_it_made_and_serving_writes_nothing(double):
    for on_miss in ("nearest", "nearest", "tune"):
        with tk.triton.enabled(on_miss):
            assert len(double(110)) == 3
    with tk.triton.enabled():
        assert [double(100), double(110)] == [[128], [128]]


def test_a_new_triton_costs_a_check_and_leaves_the_old_entry(double, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lookup, "triton_version", lambda: "99.0.0")
        with tk.triton.enabled("error"):
            assert double(100) == [128, 512, 128]
        with tk.triton.enabled("tune"):
            double(100)
        with tk.triton.enabled("error"):
            assert double(100) == [128]
    with tk.triton.enabled("error"):
        assert double(100) == [128]


def test_agreement_on_a_constant_output_is_no_evidence(double):
    with tk.triton.enabled():
        assert [len(double(120, torch.full((120,), value))) for value in (0.0, 1.0, 0.0)] == [3, 3, 3]
        assert [len(double(120)), len(double(120))] == [3, 1]


def test_nor_is_agreement_on_an_empty_grid(gpu):
    kernel, x = Clock().autotune(library.sums_of_whole_blocks, key=["width"]), randn(4, 96)
    with tk.triton.enabled("tune"):
        kernel[(0,)](torch.zeros(4), x, 96)
    with tk.triton.enabled():
        kernel[(0,)](torch.zeros(4), x, 96)
        with pytest.warns(RuntimeWarning, match="the borrowed BLOCK=64"):
            kernel[(4,)](out := torch.zeros(4), x, 96)
    torch.testing.assert_close(out, x.sum(1))


def test_a_key_whose_outputs_stay_constant_goes_to_triton_in_the_end(double, monkeypatch):
    monkeypatch.setattr(choosing, "MOST_CHECKS", 2)
    with tk.triton.enabled():
        assert double(120, torch.zeros(120))[-1] == 128
        with pytest.warns(RuntimeWarning, match="2 calls had constant outputs"):
            double(120, torch.zeros(120))
        assert double(120, torch.zeros(120)) == [512]


def test_an_input_of_zeros_hides_a_fault_though_the_output_varies(gpu):
    @triton.jit
    def biased(out, x, bias, width, BLOCK: tl.constexpr):
        library.sums_of_whole_blocks(out, x, width, BLOCK)
        tl.debug_barrier()
        row = tl.program_id(0)
        tl.store(out + row, tl.load(out + row) + tl.load(bias + row))

    kernel, x, out = Clock().autotune(biased, key=["width"]), randn(4, 96), torch.zeros(4)
    with tk.triton.enabled("tune"):
        kernel[(4,)](out, randn(4, 128), randn(4), 128)
    with tk.triton.enabled():
        kernel[(4,)](out, torch.zeros(4, 96), randn(4), 96)
        with pytest.warns(RuntimeWarning, match="the borrowed BLOCK=64"):
            kernel[(4,)](out, x, randn(4), 96)
    torch.testing.assert_close(out, x.sum(1) + randn(4))


def test_a_config_between_others_has_a_witness_on_each_side(gpu):
    """At a width of 80, blocks of 32 and 64 drop the same tail."""
    kernel = Clock(lambda block: 1 + (block != 32)).autotune(library.sums_of_whole_blocks, (64, 32, 16), ["width"])
    with tk.triton.enabled("tune"):
        kernel[(4,)](torch.zeros(4), randn(4, 64), 64)
    with tk.triton.enabled(), pytest.warns(RuntimeWarning, match="the borrowed BLOCK=32 .* and BLOCK=16"):
        kernel[(4,)](torch.zeros(4), randn(4, 80), 80)


@pytest.mark.parametrize(
    ("config", "agreed", "witnesses"),
    [
        ((16, 1), "all", [(64, 2)]),
        ((32, 1), "all", [(16, 2), (64, 1)]),
        ((16, 1), [(32, 2)], [(32, 2)]),
        ((16, 1), [(16, 2)], [(16, 2), (64, 1)]),
    ],
)
def test_witnesses_reach_both_ends_of_every_constant(config, agreed, witnesses):
    def configs(pairs):
        return [{"BLOCK": block, "SPLIT": split} for block, split in pairs]

    call = SimpleNamespace(tiling=lambda config: tuple(config.items()))
    listed = configs(itertools.product((16, 32, 64), (1, 2)))
    found = witnesses_of(call, *configs([config]), listed if agreed == "all" else configs(agreed), listed)
    assert found == configs(witnesses)


@pytest.mark.parametrize("key", [["GROUP"], ["n"]])
def test_a_constexpr_is_exact_whether_it_is_in_the_key_or_not(gpu, key):
    def scale(group):
        kernel[over(256)](out := torch.zeros(256), scales := randn(256 // group), 256, group)
        assert torch.equal(out, scales.repeat_interleave(group))

    kernel = Clock().autotune(library.scale_by_group, (16, 32, 128), key)
    with tk.triton.enabled("tune"):
        scale(128)
    with tk.triton.enabled() as summary, warnings_unless(key == ["GROUP"]):
        scale(32)
    assert "1 by Triton" in str(summary)


def warnings_unless(is_silent):
    return nullcontext() if is_silent else pytest.warns(RuntimeWarning, match="the borrowed BLOCK=128")


def test_a_size_outside_the_key_needs_its_check_too(gpu):
    kernel = Clock(lambda block: block).autotune(library.double_one_block, (512, 128), key=[])
    with tk.triton.enabled("tune"):
        kernel[(1,)](torch.zeros(100), randn(100), 100)
    with tk.triton.enabled("error"), pytest.warns(RuntimeWarning, match="the borrowed BLOCK=128"):
        kernel[(1,)](out := torch.zeros(500), randn(500), 500)
    assert torch.equal(out, 2 * randn(500))


@pytest.mark.parametrize(("tuned", "served"), [(100, 112), (1, 2), (15, 14), (15, 16)])
def test_small_integers_and_multiples_of_16_have_keys_of_their_own(gpu, tuned, served):
    kernel = Clock().autotune(library.add_into)
    with tk.triton.enabled("tune"):
        kernel[over(tuned)](torch.zeros(tuned), randn(tuned), tuned)
    with tk.triton.enabled("error"), pytest.raises(RuntimeError, match="it has no entry"):
        kernel[over(served)](torch.zeros(served), randn(served), served)


def test_configs_of_one_tiling_need_no_check(gpu):
    clock = Clock()
    configs = [*clock.configs(64, num_warps=1), *clock.configs(64, num_warps=2)]
    kernel = triton.autotune(configs, ["n"], do_bench=clock)(library.add_into)
    with tk.triton.enabled("tune"):
        kernel[over(64)](torch.zeros(64), randn(64), 64)
    blocks_launched(gpu)
    with tk.triton.enabled():
        kernel[over(500)](torch.zeros(500), randn(500), 500)
    assert blocks_launched(gpu) == [64]


def test_with_no_memory_for_the_check_triton_takes_the_key(double, monkeypatch):
    def refuse(tensor):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(torch.Tensor, "clone", refuse)
    with tk.triton.enabled(), pytest.warns(RuntimeWarning, match="cannot be checked: there is no memory"):
        assert double(110) == [512]


@pytest.mark.parametrize("on_miss", ["nearest", "tune"])
def test_during_graph_capture_only_a_config_that_needs_no_check_is_launched(double, on_miss, monkeypatch):
    with tk.triton.enabled(on_miss):
        double(110)
        double(120, torch.zeros(120))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert [double(100), double(110)] == [[128], [128]]
        for n, advice in (
            (111, "capture$"),
            (3, "capture$"),
            (120, "capture, on inputs that give more than a constant"),
        ):
            with pytest.raises(RuntimeError, match=f"make the call once before the {advice}"):
                double(n)
    with tk.triton.enabled(on_miss, trust=True) as summary:
        assert [double(111), double(3)] == [[128], [512]]
    assert "1 by its first config during graph capture" in str(summary)


def test_during_graph_capture_a_choice_that_triton_has_made_is_taken(double, monkeypatch):
    with triton_internals.autotuner_run(triton_internals.STAND_IN, None):
        double(110)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with tk.triton.enabled(), pytest.warns(RuntimeWarning, match="cannot be checked during graph capture"):
            assert double(110) == [128]


@triton.jit
def scaled(out, x, scales, lengths, alpha, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """Wrong where BLOCK > GROUP, unless the scales are all the same or do not count. Also wrong past a length of 64."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    term = alpha * tl.load(scales + tl.program_id(0) * BLOCK // GROUP)
    tl.store(out + at, tl.load(x + at) + term + (tl.load(lengths) > 64) * (BLOCK == 64))


def scale(kernel, group, scales=None, alpha=1.0, length=64, out=None, x=None):
    scales, x = randn(128 // group) if scales is None else scales, randn(128) if x is None else x
    out, expected = torch.zeros(128) if out is None else out, x + alpha * scales.repeat_interleave(group)
    kernel[over(128)](out, x, scales, torch.tensor([length]), alpha, group)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("warm_up", [{"scales": torch.ones(8)}, {"alpha": 0.0}])
def test_scales_of_one_and_a_factor_of_zero_hide_a_fault_too(gpu, warm_up):
    kernel = Clock().autotune(scaled, key=[])
    with tk.triton.enabled("tune"):
        scale(kernel, 64)
    with tk.triton.enabled():
        scale(kernel, 16, **warm_up)
        with pytest.warns(RuntimeWarning, match="the borrowed BLOCK=64"):
            scale(kernel, 16)


def test_lengths_in_a_tensor_and_the_overlap_of_arguments_are_part_of_a_call(gpu):
    kernel, x = Clock().autotune(scaled, key=[]), randn(128)
    with tk.triton.enabled("tune"):
        scale(kernel, 64)
    for options, launches in (({}, 1), ({"length": 5}, 3), ({"out": x, "x": x}, 3)):
        blocks_launched(gpu)
        with tk.triton.enabled("error"):
            scale(kernel, 64, **options)
        assert len(blocks_launched(gpu)) == launches
    with tk.triton.enabled("error"), pytest.warns(RuntimeWarning, match="the borrowed BLOCK=64"):
        scale(kernel, 64, length=65)


@triton.jit
def histogram(counts, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(counts + tl.load(x + at).to(tl.int32), 1)


def test_a_count_that_is_off_by_one_is_no_rounding(gpu):
    def count(n):
        kernel[lambda meta: (n // meta["BLOCK"],)](
            counts := torch.zeros(n, dtype=torch.int32), torch.arange(n).float(), n
        )
        return counts.sum()

    kernel = Clock().autotune(histogram)
    with tk.triton.enabled("tune"):
        count(8192)
    with tk.triton.enabled(), pytest.warns(RuntimeWarning, match="the borrowed BLOCK=64"):
        assert count(8208) == 8208
