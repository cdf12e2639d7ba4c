"""A user's kernel in eager, training and compiled steps. The launches are counted, so the reference cannot pass."""

import io
import subprocess
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers.declared import EXAMPLES, declare, example, launch_scale, leaf, like_first
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tkernels as tk
from tkernels.core.context import current_backend
from tkernels.testing import simulate, standin

pytestmark = pytest.mark.usefixtures("own_ops")

FORWARD, BACKWARD = "_swiglu_kernel", "_backward_kernel"


def swiglu(gate, up):
    return example("custom_kernel").swiglu(gate, up)


class Gated(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x):
        return self.activation(*(2 * x).chunk(2, -1)).sin()


def gated():
    return Gated(example("custom_kernel").swiglu)


def assert_trains(step, x, kernels, launches):
    with kernels() as launched:
        result = step(x)
        (gradient,) = torch.autograd.grad(result.sum(), x)
    expected = Gated(lambda gate, up: F.silu(gate) * up)(x)
    torch.testing.assert_close((result, gradient), (expected, *torch.autograd.grad(expected.sum(), x)))
    assert launched == launches


def selectively(module, x):
    return checkpoint(module, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts([]))


STEPS = {
    "eager": (lambda module: module, 1),
    "dynamo": (lambda module: torch.compile(module, fullgraph=True, backend="eager"), 1),
    "aot": (lambda module: torch.compile(module, fullgraph=True, backend="aot_eager"), 1),
    "dynamic": (lambda module: torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager"), 1),
    "checkpoint": (lambda module: lambda x: checkpoint(module, x, use_reentrant=False), 2),
    "selective checkpoint": (lambda module: lambda x: selectively(module, x), 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_training_step_launches_both_kernels(name, device, kernels):
    wrap, forwards = STEPS[name]
    step = wrap(gated())
    for rows in (3, 5):
        assert_trains(step, leaf(rows, 14, device=device), kernels, [FORWARD] * forwards + [BACKWARD])


@pytest.mark.ecosystem
def test_inductor_keeps_both_kernels(device, kernels):
    assert_trains(torch.compile(gated(), fullgraph=True), leaf(3, 14, device=device), kernels, [FORWARD, BACKWARD])


def test_inference_launches_one_kernel(device, kernels):
    x = leaf(3, 14, device=device)
    for step in (gated(), torch.compile(gated(), fullgraph=True, backend="aot_eager")):
        with kernels() as launched, torch.inference_mode():
            step(x)
        assert launched == [FORWARD]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_the_op_and_trains(strict, device, kernels):
    rows = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(gated(), (leaf(3, 14, device=device),), dynamic_shapes=rows, strict=strict)
    assert "tkernels.swiglu.default" in [str(node.target) for node in program.graph.nodes]
    torch.export.save(program, saved := io.BytesIO())
    saved.seek(0)
    assert_trains(torch.export.load(saved).module(), leaf(5, 14, device=device), kernels, [FORWARD, BACKWARD])


def test_opcheck(device, kernels):
    example("custom_kernel"), example("in_place_kernel")
    x = leaf(4, 6, device=device)
    with kernels():
        torch.library.opcheck(torch.ops.tkernels.swiglu.default, (x, x.detach().t().contiguous().t()))
        torch.library.opcheck(
            torch.ops.tkernels.update_average.default, (x.detach().clone(), -x.detach()), {"rate": 0.5}
        )
    torch.library.opcheck(torch.ops.tkernels.swiglu.default, (x.detach().cpu().t(), x.detach().cpu().t()))


@pytest.mark.parametrize("compiles", [False, True])
def test_autocast_casts_as_it_does_for_the_reference(compiles):
    matmul = example("matmul_kernel").matmul
    a, b = leaf(5, 20), leaf(20, 7, dtype=torch.bfloat16, seed=1)

    def step(function):
        with torch.autocast("cpu", torch.bfloat16):
            result = function(a, b)
        return result, *torch.autograd.grad(result.sum(), (a, b))

    with simulate() as simulation:
        actual = step(torch.compile(matmul, fullgraph=True, backend="aot_eager") if compiles else matmul)
    assert len(simulation.launches) == 3
    for each in (actual, step(matmul)):
        torch.testing.assert_close(each, step(torch.mm), atol=2e-2, rtol=2e-2)


def test_autocast_leaves_alone_what_it_leaves_alone_in_the_reference(device, kernels):
    with torch.autocast(device.type, torch.bfloat16):
        assert_trains(gated(), leaf(3, 14, device=device), kernels, [FORWARD, BACKWARD])


def test_flops_are_counted():
    with FlopCounterMode(display=False) as counter:
        example("matmul_kernel").matmul(leaf(2, 3), leaf(3, 5)).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 2 * 3 * 5


def test_transforms_get_the_reference(device):
    example("custom_kernel")
    x = leaf(3, 14, device=device).detach()

    def transformed(module):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))).tangent
        return tangent, torch.func.vmap(module)(x), torch.func.grad(lambda x: module(x).sum())(x)

    for activation in (swiglu, torch.ops.tkernels.swiglu):
        torch.testing.assert_close(transformed(Gated(activation)), transformed(Gated(lambda a, b: F.silu(a) * b)))


def test_without_a_backward_training_runs_the_reference_and_warns_once_on_a_gpu():
    scale = declare(launch_scale, lambda x, factor: factor * x)
    x = leaf(5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scale(x, 3.0)
        assert not caught
        with standin() as gpu:
            results = [scale(x, 3.0), scale(x, 3.0), torch.compile(scale, fullgraph=True, backend="aot_eager")(x, 3.0)]
    assert len([each for each in caught if "declares no backward=" in str(each.message)]) == 1
    assert not gpu.launches
    assert [torch.autograd.grad(result.sum(), x)[0].tolist() for result in results] == [[3] * 5] * 3
    with simulate(), pytest.raises(RuntimeError, match="requires a gradient"):
        scale(x, 3.0)


def test_a_call_that_trains_is_recorded(tmp_path):
    scale = declare(launch_scale, lambda x, factor: factor * x)
    with tk.autotune.record(tmp_path / "shapes.json"):
        scale(leaf(5), 2.0).sum().backward()
        swiglu(leaf(5), leaf(5)).sum().backward()
    recorded = (tmp_path / "shapes.json").read_text()
    assert all(f'"{name}"' in recorded for name in ("launch_scale", "swiglu", "swiglu_backward"))


def test_the_backward_follows_the_backend_of_its_forward_on_any_thread(device, kernels):
    seen = []

    def backward(ctx, grad):
        seen.append(current_backend())
        return 2 * grad

    scale = declare(launch_scale, lambda x, factor: factor * x, backward=backward)
    with kernels():
        for backend in ("triton", "torch"):
            with tk.backend(backend):
                thread = threading.Thread(target=scale(leaf(5, device=device), 2.0).sum().backward)
            thread.start()
            thread.join()
    assert seen == ["triton", "torch"]


def test_lists_keywords_and_several_outputs_reach_the_backward_as_torch_passes_them():
    def launcher(config, out, tensors, *, factor=2.0):
        for each, tensor in zip(out, tensors, strict=True):
            launch_scale(config, each, tensor, factor)

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        ctx.factor = keyword_only_inputs["factor"]

    def backward(ctx, *grads):
        return [
            ctx.factor * grad if wanted else None for grad, wanted in zip(grads, ctx.needs_input_grad[0], strict=True)
        ]

    scale = declare(
        launcher, lambda tensors, factor: [factor * x for x in tensors], backward=backward, setup_context=setup_context
    )
    x, constant = leaf(5), torch.ones(3)
    for function in (scale, torch.compile(scale, fullgraph=True, backend="aot_eager")):
        with simulate() as simulation:
            first, second = function([constant, x], factor=5.0)
        assert (len(simulation.launches), first.tolist()) == (2, [5] * 3)
        assert torch.autograd.grad(second.sum(), x)[0].tolist() == [5] * 5


def test_a_backward_that_leaves_out_a_gradient_is_named():
    add = declare(lambda config, out, x, y: None, torch.add, backward=lambda ctx, grad: grad)
    with pytest.raises(RuntimeError, match="a gradient or None for each argument, but gave 1"):
        add(leaf(2), leaf(2)).sum().backward()


@pytest.mark.parametrize("compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.ecosystem)])
def test_an_argument_is_written_in_place(compiler, device, kernels):
    update = example("in_place_kernel").update_average
    step = torch.compile(update, fullgraph=True, backend=compiler) if compiler else update
    whole, new = torch.zeros(6, 10, device=device), torch.full((5, 6), 8.0, device=device).t()
    with kernels() as launched:
        assert [step(whole[:, ::2], new, rate=0.5) for _ in range(3)] == [None] * 3
    assert (whole[0, :2].tolist(), launched) == ([7, 0], ["_average_kernel"] * 3)


def scale_in_place(**fields):
    def launcher(config, out, x, factor: float):
        launch_scale(config, x, x, factor)

    return declare(launcher, lambda x, factor: x.mul_(factor), mutates=["x"], **fields)


@pytest.mark.parametrize("compiles", [False, True])
def test_an_in_place_op_has_a_gradient(compiles, device, kernels):
    scale = scale_in_place(backward=lambda ctx, grad: (3 * grad, None))

    def step(x):
        y = x.t() + 1
        scale(y, 3.0)
        return y.square()

    x = leaf(2, 3, device=device)
    with kernels() as launched:
        result = (torch.compile(step, fullgraph=True, backend="aot_eager") if compiles else step)(x)
    assert launched == ["scale_kernel"]
    torch.testing.assert_close(result, 9 * (x.t() + 1) ** 2)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], 18 * (x + 1))


def test_autograd_knows_of_a_write_and_a_leaf_is_spared(device, kernels):
    scale, x = scale_in_place(backward=lambda ctx, grad: (3 * grad, None)), leaf(4, device=device)
    before = x.detach().clone()
    with kernels():
        for _ in range(3):  # The third is replayed.
            saved = torch.ones(4, device=device)
            product = x * saved
            scale(saved, 3.0)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                product.sum().backward()
        with pytest.raises(RuntimeError, match="leaf tensor that requires grad"):
            scale(x, 3.0)
    assert torch.equal(x, before)


def test_a_declaration_with_no_annotations_runs_compiled_whatever_its_arguments(device, kernels):
    scale = declare(launch_scale, lambda x, factor: factor * x, meta=like_first)
    compiled, x = torch.compile(scale, fullgraph=True, backend="aot_eager"), torch.ones(3, device=device)
    with kernels() as launched:
        assert [compiled(x, factor)[0].item() for factor in (2.0, 3.5, 4)] == [2, 3.5, 4]
    assert len(launched) == 3


def test_an_argument_that_no_graph_can_hold_is_left_to_the_reference():
    apply = declare(lambda config, out, x, function: None, lambda x, function: function(x))
    assert torch.compile(lambda x: apply(x, torch.neg), fullgraph=True, backend="eager")(torch.ones(1)) == -1


@pytest.mark.ecosystem
@pytest.mark.parametrize("name", ["custom_kernel", "in_place_kernel", "matmul_kernel"])
def test_the_examples_run_and_pass_check(name):
    path = EXAMPLES / f"{name}.py"
    for command in ([path], ["-m", "tkernels", "check", "--module", path]):
        finished = subprocess.run([sys.executable, *command], capture_output=True, text=True)
        assert finished.returncode == 0, finished.stdout + finished.stderr
