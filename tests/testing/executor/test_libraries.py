"""Liger's and flash-linear-attention's kernels, unmodified, forward and backward, against torch."""

import importlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tkernels.testing import execute

pytestmark = pytest.mark.ecosystem


def draw(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def result_and_gradients(function, inputs):
    leaves = [each.clone().requires_grad_() for each in inputs]
    out = function(*(leaf.clone() for leaf in leaves))  # Liger writes gradients over its inputs.
    (dout,) = draw(out.shape, dtype=torch.bfloat16)
    return out.detach().clone(), *torch.autograd.grad(out, leaves, dout.to(out.dtype))


def assert_agrees(module, name, call, reference, inputs, tolerance, target="sm_90"):
    """Compare by the norm of each result's error, and return the launches."""
    with execute(target) as run:
        function = getattr(importlib.import_module(module), name)  # Libraries ask about the GPU as they are imported.
        actual = result_and_gradients(partial(call, function), inputs)
    for result, expected in zip(
        actual, result_and_gradients(reference, [each.double() for each in inputs]), strict=True
    ):
        assert (result - expected).norm() < tolerance * expected.norm()
    assert run.launches
    return run.launches


def passing(*extra, **options):
    return lambda function, *inputs: function(*inputs, *extra, **options)


def rms_norm(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def jensen_shannon(log_q):
    mean = (log_q.exp() + TEACHER) / 2
    return (TEACHER * (TEACHER / mean).log() + log_q.exp() * (log_q - mean.log())).sum() / (2 * ROWS)


ROWS, COLUMNS = 6, 200
MATRIX, VECTOR = (ROWS, COLUMNS), (COLUMNS,)
LABELS = torch.tensor([3, 199, -100, 0, 64, 130])
TEACHER = draw(VECTOR, MATRIX)[1].softmax(1)
# For each function of Liger: how to call it, what it computes, and the shapes of its inputs.
LIGER = {
    "rms_norm": (passing(1e-6), rms_norm, MATRIX, VECTOR),
    "fused_add_rms_norm": (
        lambda function, *inputs: torch.stack(function(*inputs, 1e-6)),
        lambda x, residual, weight: torch.stack([rms_norm(x + residual, weight), x + residual]),
        *(MATRIX, MATRIX, VECTOR),
    ),
    "layer_norm": (passing(1e-6), lambda x, *affine: F.layer_norm(x, VECTOR, *affine, 1e-6), MATRIX, VECTOR, VECTOR),
    "group_norm": (passing(6, 2, 1e-6), lambda x, *affine: F.group_norm(x, 2, *affine, 1e-6), (2, 6, 50), (6,), (6,)),
    "poly_norm": (
        passing(),
        lambda x, weight, bias: sum(weight[3 - power] * rms_norm(x**power) for power in (1, 2, 3)) + bias,
        *(MATRIX, (3,), ()),
    ),
    "dyt": (passing(), lambda x, alpha, gamma, beta: gamma * (alpha * x).tanh() + beta, MATRIX, (1,), VECTOR, VECTOR),
    "swiglu": (passing(), lambda a, b: F.silu(a) * b, MATRIX, MATRIX),
    "geglu": (passing(), lambda a, b: F.gelu(a, approximate="tanh") * b, MATRIX, MATRIX),
    "relu_squared": (passing(), lambda x: x.relu().square(), MATRIX),
    "softmax": (passing(), lambda x: x.softmax(1), MATRIX),
    "cross_entropy": (
        passing(LABELS, label_smoothing=0.1),
        lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1),
        MATRIX,
    ),
    "fused_linear_cross_entropy": (
        passing(LABELS),
        lambda x, weight: F.cross_entropy(x @ weight.T, LABELS),
        *((ROWS, 8), (COLUMNS, 8)),
    ),
    "kl_div": (passing(TEACHER, reduction="sum"), lambda x: F.kl_div(x, TEACHER.double(), reduction="sum"), MATRIX),
    "jsd": (passing(TEACHER.log()), jensen_shannon, MATRIX),
    "tvd": (passing(TEACHER, reduction="sum"), lambda x: (x - TEACHER).abs().sum() / 2, MATRIX),
}


@pytest.mark.parametrize("name", LIGER)
def test_liger(name):
    call, reference, *shapes = LIGER[name]
    launches = assert_agrees(
        "liger_kernel.transformers.functional", f"liger_{name}", call, reference, draw(*shapes), 1e-5
    )
    if name in ("rms_norm", "fused_add_rms_norm", "layer_norm", "poly_norm", "dyt"):
        assert launches[-1].programs_run == 132


def linear_attention(q, k, v, g=None, beta=None):
    """The recurrence over time, with a decay `exp(g)` of the state, and with `beta` the delta rule."""
    state, outs = q.new_zeros(*q[:, 0].shape, v.shape[-1]), []
    for t in range(q.shape[1]):
        if g is not None:
            state = state * g[:, t].exp().view(*state.shape[:2], -1, 1)
        value = v[:, t] if beta is None else beta[:, t, :, None] * (v[:, t] - (k[:, t, ..., None] * state).sum(2))
        state = state + k[:, t, ..., None] * value[:, :, None]
        outs.append((q[:, t, ..., None] * state).sum(2) * q.shape[-1] ** -0.5)
    return torch.stack(outs, 1)


# One head of width 32, over a whole chunk of 64 steps and a part of another.
STEPS, ROWS_OF_STEPS = (1, 80, 1), (1, 80, 1, 32)
# For each op: the shapes of its gates.
FLA = {
    "simple_gla": {"g": STEPS},
    "gla": {"g": ROWS_OF_STEPS},
    "delta_rule": {"beta": STEPS},
    "gated_delta_rule": {"g": STEPS, "beta": STEPS},
}


@pytest.mark.parametrize("name", FLA)
def test_flash_linear_attention(name):
    q, k, v, *drawn = draw(*[ROWS_OF_STEPS] * 3, *FLA[name].values(), dtype=torch.bfloat16)
    gates = [F.logsigmoid(x) / 8 if gate == "g" else x.sigmoid() for gate, x in zip(FLA[name], drawn, strict=True)]

    def call(function, q, k, v, *gates):
        return function(q, k, v, **dict(zip(FLA[name], gates, strict=True)))

    launches = assert_agrees(
        f"fla.ops.{name}",
        f"chunk_{name}",
        lambda *arguments: call(*arguments)[0],
        partial(call, linear_attention),
        [q, F.normalize(k, dim=-1), v, *gates],
        0.02,
    )
    assert any("mma" in launch.compiled.asm["ptx"] for launch in launches)
