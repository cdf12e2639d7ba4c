"""Liger's DyT and flash-linear-attention's L2 norm, forward and backward, at each width in the arguments."""

import sys
import zlib

import torch

from tkernels.testing import execute

SHOWN = ("BLOCK_N", "BT", "num_warps", "num_stages")


def config_of(launch):
    named = launch.arguments | {"num_stages": launch.compiled.metadata.num_stages}
    return {name: named[name] for name in SHOWN if name in named}


def made_up_ms(launch, quantiles):
    """The first config of each kernel is the slowest."""
    launch()
    run.launches.clear()
    launch()  # A comparison of configs runs only once, and so leaves no launch to time.
    name, config = run.launches[-1].name, config_of(run.launches[-1])
    ms = 2000 if firsts.setdefault(name, config) == config else 1 + zlib.crc32(str(config).encode()) % 1000
    print("timed", name, ms, config)
    return [ms] * len(quantiles)


firsts = {}
with execute() as run:
    from fla.modules.norm.l2norm import l2norm, l2norm_bwd_kernel, l2norm_fwd_kernel
    from liger_kernel.ops.dyt import LigerDyTFunction, _dyt_bwd_kernel, _dyt_fwd_kernel

    kernels = (_dyt_fwd_kernel, l2norm_fwd_kernel, l2norm_bwd_kernel, _dyt_bwd_kernel)
    for kernel in kernels:
        kernel.do_bench = made_up_ms
    torch.manual_seed(0)
    for width in map(int, sys.argv[1:]):
        inputs = [torch.randn(shape, requires_grad=True) for shape in ((9, width), 1, width, width)]
        (x, alpha, gamma, beta), upstream = inputs, torch.randn(9, width)
        ours = l2norm(LigerDyTFunction.apply(*inputs))
        expected = torch.nn.functional.normalize(torch.tanh(alpha * x) * gamma + beta, dim=1)
        results = [(y, *torch.autograd.grad(y, inputs, upstream)) for y in (ours, expected)]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
        for kernel in kernels:
            chosen = kernel.best_config.all_kwargs()
            print("ran", kernel.base_fn.__name__, {name: chosen[name] for name in SHOWN if name in chosen})
if "optuna" not in sys.modules:
    print("Optuna is not loaded")
