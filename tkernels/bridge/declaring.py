"""`tkernels.op`."""

from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from tkernels.bridge.op_function import OpFunction
from tkernels.core.declaration import Example, Function
from tkernels.core.keys import Key
from tkernels.core.op import registry
from tkernels.core.space import Config, Space


def op(
    *,
    reference: Function,
    space: Space | Iterable[Any],
    examples: Sequence[Example] = (),
    backward: Function | None = None,
    setup_context: Function | None = None,
    mutates: Sequence[str] = (),
    strided: bool = False,
    replay: bool = False,
    meta: Function | None = None,
    key: Callable[..., Key] | None = None,
    inputs: Callable[[Key, torch.device, int], Sequence[Any]] | None = None,
    bytes_moved: Callable[..., int] | None = None,
    default: Config | Callable[[Key], Config] | None = None,
    tolerance: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    verify: Function | None = None,
    flops: Callable[..., int] | None = None,
    cpu: Function | None = None,
    fusable: bool = False,
    name: str | None = None,
    fits: Callable[[Config, Key], bool] | None = None,
    unsupported: Callable[..., str | None] | None = None,
    prefer_torch: Callable[[Key, int], str | None] | None = None,
) -> Callable[[Function], OpFunction]:
    """Declare an op around its launcher, `launcher(config, out, *args)`. The result is a function of `*args`.

    Args:
        reference: `(*args)` to the result, in plain torch: the fallback and the oracle.
        space: The configs to tune over: a `Space`, or a list of dicts or of `triton.Config`s.
        examples: For `check`, `tune` and `bench`: functions from a device to arguments, or keys.
        backward: As for `torch.library.register_autograd`. Without it, a call that needs a gradient runs the reference.
        setup_context: As for `torch.library.register_autograd`.
        mutates: The names of the arguments that the launcher and the reference write in place.
        strided: Hand the launcher tensors of any strides. By default it gets contiguous ones, copied if need be.
        replay: Promise that the launcher depends on its arguments alone, so that a repeated call may skip it and
            repeat its launches. `check` tests the promise. By default the launcher runs on every call.
        meta: `(*args)` to a `TensorMeta`, a tuple of them, or None. It makes every argument check. Without it, the
            reference runs on meta tensors.
        key: `(*args)` to a dict of strings and bucketed sizes, under which a tuned config is stored. By default, each
            tensor's dtype, layout and sizes.
        inputs: `(key, device, seed)` to valid random arguments that have this key.
        bytes_moved: `(*args)` to the fewest bytes that must be read and written. By default, every tensor once.
        default: The config to use without tuning, or a function from a key to it. By default, the first legal one.
        tolerance: Sets both `atol` and `rtol`.
        atol: How far a float result may be from the reference's, absolutely.
        rtol: The same, relatively.
        verify: `(result, *args)` raises if a result is wrong. It replaces the comparison with the reference.
        flops: `(*args)` to the count of floating-point operations, for an op that arithmetic limits.
        cpu: `(*args)` to the result, faster than the reference, for CPU tensors on the `auto` backend. If the op has
            outputs, it may return None to leave a call to the reference.
        fusable: Let `torch.compile` and other tracers see the reference, which Inductor can fuse, and not the kernel.
        name: The launcher's name by default.
        fits: `(config, key)` to whether the config is right for all calls with that key, whose sizes may be up to 1.42
            times the key's. With it, a tuned config also serves the keys near its own.
        unsupported: `(*args)` to the reason why the kernel cannot serve a valid call, or None.
        prefer_torch: `(key, bytes_moved)` to the reason why `auto` should leave an unmeasured call to torch, or None.
    """
    fields = SimpleNamespace(**locals())

    def declare(launcher: Function) -> OpFunction:
        declared = OpFunction(launcher, fields)
        earlier, module = registry.get(declared.name), declared.__module__
        if earlier is not None and (owner := earlier.declared_launcher.__module__) != module:  # noqa: SIM102
            if "__main__" not in (owner, module) or earlier.is_built_in:
                raise ValueError(f"{owner} already declares an op named {declared.name}; pass another name=")
        registry[declared.name] = declared
        if not (declared.is_built_in and name):  # Such a one stands behind functions with other parameters.
            declared.publish()
        return declared

    return declare
