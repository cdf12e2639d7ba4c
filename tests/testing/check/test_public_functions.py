"""`check` runs what users call: a fault that lies only in a public function, or only in `cpu=`, fails it."""

from dataclasses import replace

import pytest
import torch

import tkernels as tk
from tkernels import ops
from tkernels.bridge import drop_ins
from tkernels.bridge.registry import built_in_ops
from tkernels.testing.check import checking
from tkernels.testing.check.function_check import ways_to_call


def failure_of(op, monkeypatch):
    monkeypatch.setattr(op, "examples", op.examples[:1])
    monkeypatch.setattr(checking.sizes, "long_in_turn", lambda key: ())
    (outcome,) = checking.check(op, configs=1)
    return outcome.failure


@pytest.mark.parametrize("name", ["index_select", "gather"])
def test_a_wrong_gradient_of_a_drop_in(name, monkeypatch):
    def sevenfold(result, gradient, args, join=drop_ins.joined_to_graph):
        return join(result, gradient._replace(backward=lambda *given: 7 * gradient.backward(*given)), args)

    monkeypatch.setattr(drop_ins, "joined_to_graph", sevenfold)
    assert f".{name} on the kernels: the gradient of input differs" in failure_of(getattr(ops, name), monkeypatch)


def test_a_drop_in_that_saves_more_than_torch(monkeypatch):
    drop_in = drop_ins.drop_ins[tk.index_select]

    def save_twice(ctx, inputs, output, save=drop_in.gradient.setup_context):
        save(ctx, inputs, output)
        ctx.save_for_backward(inputs[2], inputs[0])

    monkeypatch.setattr(drop_in, "gradient", drop_in.gradient._replace(setup_context=save_twice))
    assert "would break activation checkpointing" in failure_of(ops.index_select, monkeypatch)


@pytest.mark.parametrize("overload", ["searchsorted.Tensor", "bucketize.Tensor_out"])
def test_an_override_of_another_op(overload, monkeypatch):
    first, *others = ops.bucketize.functions
    wrong = replace(first, aten={overload: first.aten["bucketize.Tensor"]})
    monkeypatch.setattr(ops.bucketize, "functions", [wrong, *others])
    assert ", which aten= names" in failure_of(ops.bucketize, monkeypatch)


@pytest.mark.parametrize("aten", ["gather", ["aten::gather"], ["gather.Tensor"], ["gahter"]], ids=str)
def test_an_override_of_no_op_is_refused(aten):
    with pytest.raises(ValueError, match="aten= must list overloads"):
        ops.gather.serves(torch.gather, aten=aten)


def test_a_built_in_kernel_that_is_wrong_with_one_more_dimension(monkeypatch):
    def first_batch_only(config, out, input, *others, launch=ops.gather.launcher):
        launch(config, out, input[:1].expand_as(input) if input.ndim > 2 else input, *others)

    monkeypatch.setattr(ops.gather, "launcher", first_batch_only)
    monkeypatch.setattr(ops.gather, "inputs", lambda *_: (torch.randn(5, 5), -1, torch.randint(5, (5, 3)), False))
    assert "on one more dimension" in failure_of(ops.gather, monkeypatch)


def test_a_drop_in_whose_gradient_is_wrong_with_one_more_dimension(monkeypatch):
    def doubled_in_3d(result, gradient, args, join=drop_ins.joined_to_graph):
        factor = 2 if args[0].ndim > 2 else 1
        return join(result, gradient._replace(backward=lambda *given: factor * gradient.backward(*given)), args)

    monkeypatch.setattr(drop_ins, "joined_to_graph", doubled_in_3d)
    monkeypatch.setattr(ops.gather, "inputs", lambda *_: (torch.randn(5, 5), -1, torch.randint(5, (5, 3)), False))
    assert "on one more dimension" in failure_of(ops.gather, monkeypatch)


def test_a_cpu_loop_that_gives_zeros(monkeypatch):
    monkeypatch.setattr(ops.gather_cat.routes, "cpu", lambda *args: torch.zeros_like(ops.gather_cat.reference(*args)))
    assert "with cpu=: the result differs" in failure_of(ops.gather_cat, monkeypatch)


def test_a_wrong_dialect(monkeypatch):
    monkeypatch.setattr(tk.onnx.operators, "wrapped", lambda index, size: index // 2)
    assert "gather_elements on auto: the result differs" in failure_of(ops.gather, monkeypatch)


def test_every_exported_function_is_declared_on_an_op():
    declared = [way.callee for op in built_in_ops() for way in ways_to_call(op)]
    exported = {
        name: getattr(module, name) for module in (tk, tk.paddle, tk.onnx, tk.popart) for name in module.__all__
    }
    others = {name for name, value in exported.items() if callable(value) and value not in declared}
    control = {"backend", "bucket", "disable", "enable", "enabled", "explain", "lower_gather", "op"}
    assert {name for name in others if name.islower()} == control
