"""`cpu=` is a route of its own: it is named, it may pass a call on, and its errors are not hidden."""

import pytest
import torch

import tkernels as tk
from tkernels import ops

pytestmark = pytest.mark.usefixtures("own_ops")


def test_none_leaves_a_call_to_the_reference():
    @tk.op(reference=lambda x: x + 1, cpu=lambda x: x + 10 if len(x) > 2 else None, space=[{}])
    def add(config, out, x): ...

    calls = [torch.zeros(length) for length in (2, 3)]
    assert [(tk.explain(add, x).route, add(x)[0].item()) for x in calls] == [("torch", 1), ("cpu", 10)]
    with tk.backend("torch"):
        assert (tk.explain(add, calls[1]).route, add(calls[1])[0].item()) == ("torch", 1)


def test_an_op_with_no_output_writes_once_and_explaining_writes_nothing():
    @tk.op(reference=lambda x: x.add_(1), cpu=lambda x: x.add_(10), mutates=["x"], space=[{}])
    def add_in_place(config, out, x): ...

    x = torch.zeros(1)
    assert (tk.explain(add_in_place, x).route, x.item()) == ("cpu", 0)
    add_in_place(x)
    assert x.item() == 10


@pytest.mark.parametrize(
    ("op", "call"),
    [
        (ops.gather_cat, lambda: tk.gather_cat([torch.ones(2, 2)], [torch.tensor([1])])),
        (ops.bucketize, lambda: tk.bucketize(torch.ones(2**16), torch.ones(3))),
    ],
    ids=["an op", "a drop-in"],
)
def test_its_error_reaches_the_caller_though_torch_could_serve(op, call, monkeypatch):
    monkeypatch.setattr(op.routes, "cpu", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        call()
