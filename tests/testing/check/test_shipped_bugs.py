"""`check` fails the kinds of bug that kernel libraries have shipped, and passes the right twin of each."""

import pytest
import torch
import triton
import triton.language as tl
from typer.testing import CliRunner
from users_kernels import declared

import tkernels as tk
from tkernels.cli import build_app
from tkernels.core.arguments import Declined
from tkernels.testing.check import checking, redrawing, sizes, variants

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the wrong kernels would go out of bounds on a GPU")


def outcome_of(launcher, reference, example, **fields):
    (outcome,) = checking.check(declared(launcher, reference=reference, examples=[example], space=[{"A": 0}], **fields))
    return outcome


def assert_found(outcome, cause):
    """With no cause, the op must pass in full."""
    if cause is None:
        assert (outcome.failure, outcome.unchecked) == (None, {})
    else:
        assert cause in (outcome.failure or "")


def normal(*shape):
    return lambda device: torch.randn(shape, device=device)


# Backward passes


@triton.jit(do_not_specialize=["size"])
def _product_kernel(out_ptr, a_ptr, b_ptr, size, factor):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out_ptr + at, factor * tl.load(a_ptr + at, at < size) * tl.load(b_ptr + at, at < size), at < size)


def product(out, a, b, factor=2.0):
    _product_kernel[(triton.cdiv(a.numel(), 128),)](out, a, b, a.numel(), factor)
    return out


def dense(tensor):
    return tensor.contiguous()


def dense_rows(tensor):
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def dense_unless_broadcast(tensor):
    return tensor.contiguous() if any(tensor.stride()) else tensor


def mentions_a_gpu(grad, x):
    return grad * x.cuda_scale  # The word "cuda" excuses nothing.


def guarded(grad, x):
    assert grad.is_cuda
    assert x.device.type == "cuda"
    return product(torch.empty(x.shape, device=x.device), dense(grad), dense(x))


def wrong_only_on_a_gpu(grad, x):
    return product(x.new_empty(x.shape), dense(grad), dense(x), 3.0) if grad.is_cuda else 2 * grad * x


def allocating_on_cuda(grad, x):
    with torch.cuda.device(x.device):
        return product(torch.empty(x.shape, device="cuda"), dense(grad), dense(x))


@pytest.mark.parametrize(
    ("backward", "cause"),
    [
        (lambda grad, x: product(x.new_empty(x.shape), dense(grad), dense(x)), None),
        (guarded, None),
        (allocating_on_cuda, None),
        (wrong_only_on_a_gpu, "in training: the gradient of"),
        (lambda grad, x: product(dense(grad), dense(grad), dense(x)), "overwrites its incoming gradient"),
        (lambda grad, x: product(dense(x), dense(grad), dense(x)), "overwrites the argument x"),
        (lambda grad, x: product(x.new_empty(x.shape), grad, dense(x)), "given a transposed gradient"),
        (lambda grad, x: product(x.new_empty(x.shape), dense_rows(grad), dense(x)), "a gradient with padded rows"),
        (lambda grad, x: product(x.new_empty(x.shape), dense_unless_broadcast(grad), dense(x)), "strides are 0"),
        (lambda grad, x: 2 * x * grad.view(-1).view(x.shape), "given a transposed gradient: RuntimeError"),
        (lambda grad, x: product(x.new_empty(x.shape), dense(grad), x), "of strides [1, 7], in training"),
        (lambda grad, x: 2 * grad * x.view(-1).view(x.shape), "of strides [1, 7], in training: RuntimeError"),
        (mentions_a_gpu, "in training: AttributeError"),
    ],
)
def test_a_backward_takes_any_layout_and_overwrites_nothing(backward, cause):
    def square(config, out, x):
        product(out, x, x, 1.0)

    outcome = outcome_of(
        square,
        torch.square,
        normal(7, 37),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        backward=lambda ctx, grad: backward(grad, *ctx.saved_tensors),
    )
    assert_found(outcome, cause)


@pytest.mark.parametrize(("error", "verdict"), [(Declined, "ok"), (ValueError, "ok in part")])
def test_a_backward_that_raises_at_a_size_that_the_op_takes_leaves_it_unchecked(error, verdict):
    """An op that a backward calls may decline, though: its reference then runs."""

    def square(config, out, x):
        product(out, x, x, 1.0)

    def backward(ctx, grad):
        if len(grad) % 2:
            raise error("even sizes only")
        return 2 * grad * ctx.saved_tensors[0]

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    outcome = outcome_of(square, torch.square, normal(256), setup_context=setup_context, backward=backward)
    assert outcome.verdict == verdict


def test_a_launcher_may_insist_on_cuda_tensors():
    def square(config, out, x):
        if not x.is_cuda:
            raise ValueError("a CUDA tensor is needed")
        product(out, x, x, 1.0)

    assert_found(outcome_of(square, torch.square, normal(259)), None)
    assert_found(outcome_of(square, torch.exp, normal(259)), "the result differs")


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_backward_that_overwrites_what_only_it_saved_is_wrong_the_second_time(is_in_place):
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return product(x if is_in_place else torch.empty_like(x), dense(grad), x).clone()

    outcome = outcome_of(
        lambda config, out, x: product(out, x, x, 1.0),
        torch.square,
        normal(259),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(dense(inputs[0]).clone()),
        backward=backward,
    )
    assert_found(outcome, "in a second backward pass" if is_in_place else None)


@pytest.mark.parametrize("is_on_host", [False, True])
def test_a_workspace_must_be_on_the_gpu(is_on_host):
    def square(config, out, x):
        product(out, x, product(torch.empty(x.shape, device=None if is_on_host else x.device), x, x, 1.0), 1.0)

    outcome = outcome_of(square, lambda x: x**3, normal(259), backward=lambda ctx, grad: None)
    assert ("out_ptr cannot be accessed from Triton" in (outcome.failure or "")) == is_on_host
    assert (outcome.failure is None, "the path that a GPU takes" in outcome.unchecked) == (not is_on_host, False)


@triton.jit(do_not_specialize=["size"])
def _total_kernel(out_ptr, x_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out_ptr, tl.sum(tl.load(x_ptr + at, at < size, 0.0)))


@pytest.mark.parametrize("puts_back", [{}, {"reset_to_zero": ["out_ptr"]}, {"restore_value": ["out_ptr"]}])
def test_an_autotuned_kernel_must_put_back_what_it_adds_to(puts_back):
    kernel = triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 128)], [], **puts_back)(_total_kernel)

    def total(config, out, x):
        kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](tk.language.zeroed(out), x, len(x))

    outcome = outcome_of(total, torch.sum, normal(259), tolerance=1e-4)
    assert_found(outcome, None if puts_back else "in reset_to_zero= or restore_value=")


def test_a_module_may_ask_about_the_gpu_as_it_is_imported(tmp_path, own_ops, monkeypatch):
    (tmp_path / "asks_at_import.py").write_text(
        "import torch, triton\n"
        "PROCESSORS = torch.cuda.get_device_properties(0).multi_processor_count\n"
        "raise SystemExit(f'{PROCESSORS} of sm_{triton.runtime.driver.active.get_current_target().arch}')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    result = CliRunner().invoke(build_app(), ["check", "--module", "asks_at_import", "--target", "sm_80"])
    assert str(result.exception).endswith("108 of sm_80")


# Padding that is counted


@triton.jit(do_not_specialize=["width"])
def _row_kernel(out_ptr, x_ptr, width, KIND: tl.constexpr, COUNTS_PADDING: tl.constexpr):
    at = tl.arange(0, 1024)
    x = tl.load(x_ptr + tl.program_id(0) * width + at, at < width, 0.0)
    counted = (at < width) | COUNTS_PADDING
    if KIND == "variance":
        centred = tl.where(counted, x - tl.sum(x) / width, 0.0)
        result = tl.sum(centred * centred) / width
    elif KIND == "maximum":
        result = tl.max(tl.where(counted, x, -float("inf")))
    else:  # The largest of some probabilities, as a share of their sum. That sum is taken to be 1.
        result = tl.max(x)
    tl.store(out_ptr + tl.program_id(0), result)


def by_row(kind, counts_padding=False):
    def by_row(config, out, x):
        _row_kernel[(len(x),)](out, x, x.shape[1], kind, counts_padding)

    return by_row


@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.parametrize(
    ("kind", "reference", "cause"),
    [
        ("variance", lambda x: x.var(1, correction=0), "on positive inputs, at [3, 641]"),
        ("maximum", lambda x: x.amax(1), "on negative inputs, at [3, 641]"),
    ],
)
def test_padding_that_is_counted_shows_on_values_of_one_sign(kind, reference, cause, is_wrong):
    outcome = outcome_of(by_row(kind, is_wrong), reference, normal(3, 1024), tolerance=1e-2)
    assert_found(outcome, cause if is_wrong else None)


@pytest.mark.parametrize(
    "example",
    [
        lambda device: torch.rand(3, 1024, device=device) * 2 - 1,
        lambda device: torch.empty(3, 1024, device=device).uniform_(0, 4) - 2,
    ],
)
@pytest.mark.parametrize("is_wrong", [False, True])
def test_uniform_numbers_that_were_centred_get_one_sign_too(example, is_wrong):
    outcome = outcome_of(by_row("maximum", is_wrong), lambda x: x.amax(1), example)
    assert_found(outcome, "on negative inputs" if is_wrong else None)


def test_values_and_sizes_that_cannot_be_derived_are_named():
    def example(device):
        return torch.linspace(-1, 1, 64, device=device).repeat(3, 1), torch.tensor([60, 7], device=device)

    outcome = outcome_of(lambda config, out, x, _: by_row("maximum")(config, out, x), lambda x, _: x.amax(1), example)
    assert_found(outcome, None)
    assert list(outcome.untried) == ["a size well below 64", "positive inputs", "negative inputs"]


@pytest.mark.parametrize("is_wrong", [False, True])
def test_an_op_with_verify_gets_short_sizes_and_values_of_one_sign(is_wrong):
    def verify(result, x):
        assert torch.equal(result, x.amax(1)), "it is not the largest"

    outcome = outcome_of(by_row("maximum", is_wrong), lambda x: x.amax(1), normal(3, 1024), verify=verify)
    assert_found(outcome, "on negative inputs, at [3, 641]" if is_wrong else None)


def test_a_verify_that_suits_only_the_example_leaves_other_values_unchecked():
    def verify(result, x):
        assert (result > 0).all(), "some normal number is positive"

    outcome = outcome_of(by_row("maximum"), lambda x: x.amax(1), normal(3, 1024), verify=verify)
    assert (outcome.verdict, list(outcome.unchecked)) == ("ok in part", ["negative inputs"])


def test_probabilities_still_add_up_to_one_at_other_sizes_and_signs():
    def example(device):
        return torch.randn(3, 64, device=device).softmax(1)

    assert_found(outcome_of(by_row("share"), lambda x: x.amax(1) / x.sum(1), example), None)


def test_redrawn_arguments_keep_their_domain():
    def make(seed):
        torch.manual_seed(seed)
        return torch.randn(64).sort().values, torch.randperm(64), torch.empty(99).uniform_(-1, 1), torch.rand(99), 64

    with torch.random.fork_rng([]):
        ascending, order, within_one, shares, size = redrawing.one_sided(redrawing.resized(make, {64: 41}), -1)(0)
    assert (ascending.diff() >= 0).all()
    assert (sorted(order.tolist()), size) == (list(range(41)), 41)
    assert -1 <= within_one.min() < within_one.max() <= 0 <= shares.min()
    assert ascending.max() <= 0


def test_a_size_is_not_cut_below_what_may_be_a_length():
    with pytest.raises(variants.UnfitError):
        variants.with_lengths((torch.ones(2, 64), torch.tensor([60, 7])), {64: 41})


# Flags and dimensions


def maximum_along(dim_of, sign_of):
    def maximum(config, out, x, dim, negates):
        rows = (x * sign_of(negates)).movedim(dim_of(dim), -1).contiguous()
        by_row("maximum")(config, out, rows)

    return maximum


@pytest.mark.parametrize(
    ("dim_of", "sign_of", "cause"),
    [
        (lambda dim: dim, lambda negates: -1 if negates else 1, None),
        (lambda dim: 1, lambda negates: -1 if negates else 1, "on dim=0 in place of 1"),
        (lambda dim: int(dim == 1), lambda negates: -1 if negates else 1, "on dim=-1 in place of 1"),
        (lambda dim: dim, lambda negates: 1, "on negates=True in place of False"),
    ],
)
def test_other_dims_and_flags_are_tried(dim_of, sign_of, cause):
    def reference(x, dim, negates):
        return (-x if negates else x).amax(dim % x.ndim)

    outcome = outcome_of(maximum_along(dim_of, sign_of), reference, lambda device: (normal(9, 9)(device), 1, False))
    assert_found(outcome, cause)


@triton.jit(do_not_specialize=["size"])
def _negating_kernel(out_ptr, x_ptr, size, IS_MASKED: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out_ptr + at, -tl.load(x_ptr + at, (at < size) | (not IS_MASKED)), at < size)


@pytest.mark.parametrize(
    ("bug", "cause"),
    [
        (None, None),
        ("small", "on nudges=True in place of False, at [1024]"),
        ("together", "on negates=True in place of False and nudges=True in place of False"),
        ("mask", "on negates=True in place of False, at [641]"),
        ("gradient", "on detaches=True in place of False, at [1024], in training"),
    ],
)
def test_a_flag_is_tried_exactly_in_pairs_at_odd_sizes_and_for_its_gradient(bug, cause):
    def launcher(config, out, x, negates, nudges, detaches):
        if negates:
            _negating_kernel[(triton.cdiv(len(x), 128),)](negated := torch.empty_like(x), x, len(x), bug != "mask")
            x = negated
        forgets = bug == "small" or (bug == "together" and negates)
        product(out, x, torch.ones_like(x), 1.001 if nudges and not forgets else 1.0)

    def reference(x, negates, nudges, detaches):
        y = (-x if negates else x) * (1.001 if nudges else 1)
        return y.detach() + 0 * x if detaches else y

    def backward(ctx, grad):
        negates, nudges, detaches = ctx.flags
        return reference(grad, negates, nudges, False) * (not detaches or bug == "gradient")

    def save(ctx, inputs, output):
        ctx.flags = inputs[1:]

    def example(device):
        return normal(1024)(device), False, False, False

    assert_found(outcome_of(launcher, reference, example, backward=backward, setup_context=save), cause)


def test_a_flag_that_brings_infinities_is_tried():
    def reference(x, masks):
        return x.masked_fill(x < 0, -torch.inf) if masks else x.clone()

    def launcher(config, out, x, masks):
        product(out, x, torch.ones_like(x), 1.0)

    assert_found(outcome_of(launcher, reference, lambda device: (normal(259)(device), False)), "on masks=True")


@pytest.mark.parametrize("is_wrong", [False, True])
def test_unwritten_padding_stays_poison_through_a_cast_by_torch(is_wrong):
    def largest(config, out, x):
        padded = (x.new_empty if is_wrong else x.new_zeros)(len(x), 1024, dtype=torch.bfloat16)
        padded[:, : x.shape[1]] = x.abs()
        by_row("maximum")(config, out, -(-padded).float())

    outcome = outcome_of(largest, lambda x: x.abs().bfloat16().float().amax(1), normal(3, 100))
    assert_found(outcome, "it is nan" if is_wrong else None)


def test_a_promise_about_the_data_and_a_count_are_left_as_they_are():
    def largest(config, out, x, is_descending, width):
        assert (is_descending, width) == (False, 1)
        by_row("maximum")(config, out, x)

    def reference(x, is_descending, width):
        return x.topk(width).values.amin(1)

    outcome = outcome_of(largest, reference, lambda device: (normal(9, 9)(device), False, 1))
    assert (outcome.verdict, outcome.refused) == ("ok", {})


def test_a_gradient_that_cancels_for_a_sum_passes():
    def softmax(config, out, x):
        product(out, x.softmax(1), torch.ones_like(x), 1.0)

    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return y * grad - y * (y * grad).double().sum(1, keepdim=True).float()

    def save(ctx, inputs, output):
        ctx.save_for_backward(output)

    assert_found(
        outcome_of(softmax, lambda x: x.softmax(1), normal(7, 37), backward=backward, setup_context=save), None
    )


# Sizes that are multiples of another


@triton.jit(do_not_specialize=["size", "total"])
def _group_max_kernel(out_ptr, x_ptr, size, total, IS_MASKED: tl.constexpr, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    at = tl.program_id(0) * size + lane
    inside = lane < size if IS_MASKED else at < total
    tl.store(out_ptr + tl.program_id(0), tl.max(tl.load(x_ptr + at, inside, -float("inf"))))


@pytest.mark.parametrize("is_masked", [True, False])
@pytest.mark.parametrize("counts_groups", [True, False])
def test_a_group_size_that_is_no_power_of_two_is_tried(counts_groups, is_masked):
    def size_of_group(x, number):
        return x.shape[1] // number if counts_groups else number

    def group_max(config, out, x, number):
        size = size_of_group(x, number)
        _group_max_kernel[(out.numel(),)](out, x, size, x.numel(), is_masked, triton.next_power_of_2(size))

    def reference(x, number):
        return x.unflatten(1, (number, -1) if counts_groups else (-1, number)).amax(2)

    outcome = outcome_of(group_max, reference, lambda device: (torch.randn(5, 128, device=device), 16))
    assert_found(outcome, None if is_masked else "the result differs")


def test_a_size_that_counts_the_groups_of_another_changes_with_it():
    assert {256: 224, 8: 7} in sizes.one_step_shorter(256, lengths=[256, 8], ints=[32])


# Large examples


@pytest.mark.parametrize(("width", "cause"), [(1024, None), (4096, "4096]")])
def test_a_large_example_is_cut_down_but_each_size_is_also_kept(width, cause):
    """The kernel sees only 1024 columns."""
    outcome = outcome_of(by_row("maximum"), lambda x: x.amax(1), normal(2**19, width))
    assert_found(outcome, cause)


def test_a_huge_example_that_cannot_be_drawn_smaller_is_not_made():
    def example(device):
        return torch.randn(2**30, device=device).view(2**20, 1024)

    outcome = outcome_of(by_row("maximum"), lambda x: x.amax(1), example)
    assert (outcome.verdict, list(outcome.unchecked)) == ("unchecked", ["the results"])
