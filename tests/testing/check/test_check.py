"""`check` passes right kernels, fails each kind of fault, and says what it could not look at."""

from functools import partial

import pytest
import torch
import users_kernels as kernels

from tkernels.bridge.registry import built_in_ops
from tkernels.testing.check import checking
from tkernels.testing.check.examiner import CALLS
from tkernels.testing.check.untouched import LargeTensorsUntouched

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the example whole, and unguarded")


def outcome_of(op):
    (outcome,) = checking.check(op)
    return outcome


@pytest.mark.parametrize(
    "declare",
    [
        kernels.row_sum,
        kernels.softmax,
        kernels.layer_norm,
        partial(kernels.layer_norm, dtype=torch.bfloat16),
        kernels.dropout,
        kernels.cross_entropy,
        kernels.rope,
        kernels.histogram,
        pytest.param(partial(kernels.row_sum, rows=2**15, columns=2**17), marks=without_gpu),
    ],
)
def test_a_right_kernel_passes_in_full(declare):
    outcome = outcome_of(declare())
    assert (outcome.failure, outcome.unchecked, outcome.verdict) == (None, {}, "ok")
    assert outcome.calls >= CALLS


@without_gpu
@pytest.mark.parametrize(
    ("declare", "fault", "cause"),
    [
        (kernels.row_sum, "last trip only", "the result differs"),
        (kernels.row_sum, "no mask", "out of bounds"),
        (kernels.row_sum, "skips a row", "no program wrote 1 of"),
        (kernels.row_sum, "spoils its input", "the argument x is not in mutates="),
        (kernels.row_sum, "wrong in one config", "with BLOCK=512: the result differs"),
        (kernels.row_sum, "keeps its first input", "in call 2"),
        (partial(kernels.row_sum, rows=2**15, columns=2**17), "32-bit offsets", "int32 overflow in multiply"),
        (partial(kernels.row_sum, cpu=lambda x: x.sum(1) + 1), None, "with cpu=: the result differs"),
        (partial(kernels.softmax, columns=2**21), None, "exceeds triton maximum tensor numel"),
        (partial(kernels.softmax, rtol=1e-2, atol=0), "zeros", "the result differs"),
        (kernels.layer_norm, "a term short", "in training: the gradient of x differs"),
        (kernels.layer_norm, "no lock", "race"),
        (kernels.matmul, "last trip only", "the result differs"),
        (kernels.dropout, "drops half", "it drops the wrong share"),
        (kernels.cross_entropy, "no one-hot", "the argument logits differs"),
        (kernels.rope, "turns the gradient on", "the gradient of q differs"),
        (kernels.histogram, "no atomic", "race"),
        (kernels.histogram, "not zeroed", "the result differs"),
    ],
)
def test_a_planted_fault_fails(declare, fault, cause):
    outcome = outcome_of(declare(fault))
    assert outcome.verdict == "FAILED"
    assert cause in outcome.failure


@without_gpu
@pytest.mark.parametrize(
    ("declare", "part", "verdict"),
    [
        (partial(kernels.softmax, "zeros", tolerance=0.5), "the result", "ok in part"),
        (partial(kernels.row_sum, "wants a gpu"), "the results", "unchecked"),
    ],
)
def test_what_cannot_be_checked_is_neither_passed_nor_failed(declare, part, verdict):
    outcome = outcome_of(declare())
    assert (outcome.failure, outcome.verdict) == (None, verdict)
    assert part in outcome.unchecked


@without_gpu
@pytest.mark.parametrize(("fault", "verdict"), [(None, "ok"), ("drops half", "FAILED")])
def test_an_example_too_large_to_run_is_compiled_and_cut_down(fault, verdict):
    op = kernels.dropout(fault)
    op.examples = (lambda device: torch.randn(2**30, device=device).mul_(2),)
    (outcome,) = checking.check(op, configs=1 if fault else 2)
    assert (outcome.verdict, len(outcome.facts)) == (verdict, 1)


@without_gpu
@pytest.mark.parametrize(("rows", "has_large_offsets"), [(2**13, False), (2**15, True)])
def test_offsets_count_as_tried_only_past_2_to_the_31_elements(rows, has_large_offsets):
    (outcome,) = checking.check(kernels.row_sum(rows=rows, columns=2**17), configs=1)
    assert (outcome.failure, outcome.has_large_offsets) == (None, has_large_offsets)


def test_large_tensors_cost_nothing_and_small_ones_keep_their_values():
    with LargeTensorsUntouched():
        large, small = (torch.randn(2**20, 2**16) + 1).t()[1:].half(), torch.arange(4).add_(1)
        large.add_(1)
        with pytest.raises(NotImplementedError, match="needs the data"):
            large.nonzero()
    assert (large.shape, large.stride(), large[-1, -1].item()) == ((2**16 - 1, 2**20), (1, 2**16 - 1), 0)
    assert small.tolist() == [1, 2, 3, 4]


@pytest.mark.ecosystem
@pytest.mark.parametrize("op", built_in_ops(), ids=lambda op: op.name)
def test_every_built_in_op_passes_with_its_default_config(op):
    """tests/ops draws the other configs."""
    found = [(each.failure, list(each.unchecked)) for each in checking.check(op, configs=1)]
    assert found == [(None, ["some configs"])] * len(op.examples)
