"""The record in which an author declares an op. `spec.py` fills in the fields that the author leaves out."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from tkernels.core.keys import Key
from tkernels.core.space import Config, Space

Function: TypeAlias = Callable[..., Any]
# A key, or a function from a device to arguments.
Example: TypeAlias = Key | Callable[[torch.device], Any]


class SweepPoint(NamedTuple):
    """One size at which the benchmark times an op."""

    name: str
    shapes: str  # In words, for the dashboard.
    result_bytes: int
    function: Function  # The public function to call.
    arguments: Function  # From a `Draw` to the function's arguments.


class CpuMinimum(NamedTuple):
    """The size from which an op's `cpu` function pays: the number of elements in one of its arguments."""

    name: str
    position: int
    elements: int

    def is_reached(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        value = args[self.position] if len(args) > self.position else kwargs.get(self.name)
        size = value.numel() if isinstance(value, torch.Tensor) else 1
        return type(size) is int and size >= self.elements  # A tracer's size is symbolic.


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """All that an author says about an op, apart from its launcher. These are the arguments of `tkernels.op`.

    Args:
        reference: `(*args)` to the result, in plain torch. It is the fallback, and checks compare the kernel with it.
        space: The configs to tune over: a `Space`, or a list of dicts or of `triton.Config`s.
        examples: The calls that `check`, `tune` and `bench` make: functions from a device to arguments, or keys.
        backward: As for `torch.library.register_autograd`. Without it, a call that needs a gradient runs the reference.
        setup_context: As for `torch.library.register_autograd`.
        mutates: The names of the arguments that the launcher and the reference write in place.
        strided: Hand the launcher tensors of any strides. By default it gets contiguous ones, copied if need be.
        replay: Promise that the launcher depends on its arguments alone, so that a repeated call may skip it and
            repeat its launches. `check` tests the promise. By default the launcher runs on every call.
        meta: The shape rule: `(*args)` to a `TensorMeta`, a tuple of them, or None. It must raise for a wrong call.
            Without it, the reference runs on meta tensors.
        key: `(*args)` to a dict of strings and bucketed sizes, under which a tuned config is stored. By default, each
            tensor's dtype, layout and sizes.
        inputs: `(key, device, seed)` to valid random arguments that have this key.
        bytes_moved: `(*args)` to the fewest bytes that must be read and written. By default, every tensor once.
        default: The config to use without tuning, or a function from a key to it. By default, the first legal one.
        tolerance: Sets both `atol` and `rtol`, and 0 asks for equal bits. If none of the three is given, the
            tolerances are those of `torch.testing.assert_close`.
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
        rival: `(*args)` to the result as a GPU would compute it without the kernel, if that is not the reference.
            The tuner races the kernel against it.
        replaces_atomics: The kernel is deterministic where torch's is not. `auto` then takes it under
            `torch.use_deterministic_algorithms(True)`, even where torch is faster.
        cpu_minimum: For built-in ops: the size below which a call skips `cpu`.
        sweep: For built-in ops: the growing sizes at which `bench` times the op.
    """

    reference: Function
    space: Space | Iterable[Any]
    examples: Sequence[Example] = ()
    backward: Function | None = None
    setup_context: Function | None = None
    mutates: Sequence[str] = ()
    strided: bool = False
    replay: bool = False
    meta: Function | None = None
    key: Callable[..., Key] | None = None
    inputs: Callable[[Key, torch.device, int], Sequence[Any]] | None = None
    bytes_moved: Callable[..., int] | None = None
    default: Config | Callable[[Key], Config] | None = None
    tolerance: float | None = None
    atol: float | None = None
    rtol: float | None = None
    verify: Function | None = None
    flops: Callable[..., int] | None = None
    cpu: Function | None = None
    fusable: bool = False
    name: str | None = None
    fits: Callable[[Config, Key], bool] | None = None
    unsupported: Callable[..., str | None] | None = None
    prefer_torch: Callable[[Key, int], str | None] | None = None
    rival: Function | None = None
    replaces_atomics: bool = False
    cpu_minimum: CpuMinimum | None = None
    sweep: Sequence[SweepPoint] = ()
