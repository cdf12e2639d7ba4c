"""The one description of an op, from which dispatch, tuning, checks and benchmarks are derived."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, wraps
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch

from tkernels.core import inference
from tkernels.core.identity.digests import Identity, identity_of
from tkernels.core.identity.released_hash import released_hash
from tkernels.core.keys import Key
from tkernels.core.parameters import Parameters
from tkernels.core.private.triton_mend import mending
from tkernels.core.space import Config, Space, space_of

Function: TypeAlias = Callable[..., Any]
# A key, or a function from a device to arguments.
Example: TypeAlias = Key | Callable[[torch.device], Any]

# `(atol, rtol)`, as `torch.testing.assert_close` has them.
_USUAL_TOLERANCES = {
    torch.float16: (1e-5, 1e-3),
    torch.bfloat16: (1e-5, 1.6e-2),
    torch.float32: (1e-5, 1.3e-6),
    torch.float64: (1e-7, 1e-7),
    torch.complex64: (1e-5, 1.3e-6),
    torch.complex128: (1e-7, 1e-7),
}


class Declaration:
    """The fields of `tkernels.op`, which documents them, with the gaps filled in.

    Each function here takes a call as one tuple; see `Parameters`.
    """

    def __init__(self, launcher: Function, fields: SimpleNamespace) -> None:
        self.name: str = fields.name or launcher.__name__
        self.parameters = Parameters(launcher)
        self.declared_launcher = launcher
        self.is_built_in = launcher.__module__.startswith("tkernels.ops.")
        # Every built-in launcher takes any strides and depends on its arguments alone, and `check` holds it to both.
        self.strided: bool = fields.strided or self.is_built_in
        self.replay: bool = fields.replay or self.is_built_in
        self.backward: Function | None = fields.backward
        self.setup_context: Function | None = fields.setup_context
        if self.setup_context is not None and self.backward is None:
            raise ValueError(f"{self.name} has setup_context=, but no backward=")
        if not self.is_built_in:  # Ours compile only in `language.launch`. Others may launch a kernel in any way.
            launcher, self.backward = mending(launcher), self.backward and mending(self.backward)
        self.space, self.default, self.fits = space_of(fields.space), fields.default, fields.fits
        if self.default is not None and not callable(self.default) and self.default not in self.space:
            raise ValueError(f"the default config {self.default} is not in {self.space}")
        self.examples: tuple[Any, ...] = (fields.examples,) if callable(fields.examples) else tuple(fields.examples)
        self.mutated = self._positions_of([fields.mutates] if isinstance(fields.mutates, str) else fields.mutates)
        self.fusable, self.prefer_torch, self.infers_meta = fields.fusable, fields.prefer_torch, fields.meta is None

        by_position = self.parameters.by_position
        self.launcher: Function = by_position(launcher, leading=2)
        self.reference: Function = self._without_mutated_results(by_position(fields.reference))
        self.cpu: Function | None = fields.cpu and self._without_mutated_results(by_position(fields.cpu))
        self.verify: Function | None = by_position(fields.verify, leading=1, needs_all=False)
        self.meta: Function = by_position(fields.meta, needs_all=False) or self._inferred_meta
        self.key: Callable[..., Key] = by_position(fields.key, needs_all=False) or self._inferred_key
        self.bytes_moved: Callable[..., int] = by_position(fields.bytes_moved, needs_all=False) or self._inferred_bytes
        self.flops: Callable[..., int] | None = by_position(fields.flops, needs_all=False)
        self.unsupported: Callable[..., str | None] | None = by_position(fields.unsupported, needs_all=False)
        self._draw_inputs, self._infers_key = fields.inputs, fields.key is None

        given = [each for each in (fields.tolerance, fields.atol, fields.rtol) if each is not None]
        if not all(each >= 0 for each in given):
            raise ValueError(f"a tolerance of {self.name} is negative or NaN")
        self.tolerance = max(given, default=0.0)
        self.atol, self.rtol = (
            (fields.tolerance or 0.0) if each is None else each for each in (fields.atol, fields.rtol)
        )
        # A declaration with all of these has always meant every bit.
        self._has_tolerances = bool(given) or None not in (
            fields.meta,
            fields.key,
            fields.inputs,
            fields.bytes_moved,
            self.default,
        )

    def _positions_of(self, names: Sequence[str]) -> tuple[int, ...]:
        for name in names:
            if name not in self.parameters.names or self.parameters.is_variadic:
                fixed = () if self.parameters.is_variadic else self.parameters.names
                raise ValueError(f"mutates names {name!r}, but the fixed parameters of {self.name} are {list(fixed)}")
        return tuple(sorted({self.parameters.names.index(name) for name in names}))

    def _without_mutated_results(self, function: Function) -> Function:
        """torch's in-place ops return their argument, which is no output."""
        if not self.mutated:
            return function

        @wraps(function)
        def in_place(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            given = [*args, *kwargs.values()]
            given += [item for arg in given if isinstance(arg, (list, tuple)) for item in arg]
            return None if all(any(each is arg for arg in given) for each in inference.listed(result)) else result

        return in_place

    def _inferred_meta(self, *args: Any) -> Any:
        return inference.metas_of_reference(self.name, self.reference, args)

    def _inferred_key(self, *args: Any) -> Key:
        return inference.key_of_tensors(self.parameters, args)

    def _inferred_bytes(self, *args: Any) -> int:
        return inference.bytes_of_each_tensor([*args, *[args[at] for at in self.mutated]], self.meta(*args))

    def _as_call(self, drawn: Any) -> tuple[Any, ...]:
        """What an example or `inputs` gave: a tensor, arguments in order, or arguments by name."""
        if isinstance(drawn, Mapping):
            return self.parameters.bind((), dict(drawn))
        in_order = (drawn,) if isinstance(drawn, torch.Tensor) else tuple(drawn)
        return self.parameters.bind(
            *((in_order, {}) if self.parameters.is_variadic else self.parameters.split(in_order))
        )

    def example_arguments(self, example: Example, device: torch.device, seed: int) -> tuple[Any, ...]:
        if not callable(example):
            return self.inputs(example, device, seed)
        device = torch.device(device)
        with torch.random.fork_rng(range(torch.cuda.device_count()) if device.type == "cuda" else []):
            (torch.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed)(seed)
            return self._as_call(example(device))

    def example_key(self, example: Example) -> Key:
        return self.key(*self.example_arguments(example, torch.device("cpu"), 0)) if callable(example) else example

    def inputs(self, key: Key, device: torch.device, seed: int, sizes: Mapping[int, int] = {}) -> tuple[Any, ...]:
        """Valid random arguments that have this key. `sizes` asks for a certain size within some of its buckets."""
        if self._draw_inputs is not None:
            asked = {name: sizes.get(value, value) if type(value) is int else value for name, value in key.items()}
            return self._as_call(self._draw_inputs(asked, device, seed))
        model = None
        for example in filter(callable, self.examples):
            args = self.example_arguments(example, device, seed)
            if (own_key := self.key(*args)) == key:
                if not sizes:
                    return args
                model = args
                break
            if model is None or own_key.keys() == key.keys():
                model = args
        if not self._infers_key:
            raise ValueError(f"no example of {self.name} has this key; with key=, give inputs= too")
        return inference.random_arguments(self.parameters, key, model, device, seed, sizes)

    @property
    def is_differentiable(self) -> bool:
        return self.backward is not None

    def tolerances_for(self, dtype: torch.dtype) -> tuple[float, float]:
        """`(atol, rtol)` for a result of this dtype."""
        return (self.atol, self.rtol) if self._has_tolerances else _USUAL_TOLERANCES.get(dtype, (0.0, 0.0))

    def default_for(self, key: Key) -> Config:
        if self.default is not None:
            return dict(self.default(key) if callable(self.default) else self.default)
        first = next(iter(self.space_for(key)), None)
        if first is None:
            raise ValueError(f"no config of {self.name} is legal for the key {key}")
        return first

    def space_for(self, key: Key) -> Space:
        """The configs that are legal for calls with this key."""
        fits = self.fits
        return self.space if fits is None else self.space.restricted(lambda config: fits(config, key))

    @cached_property
    def identity(self) -> Identity:
        return identity_of(self.declared_launcher)

    @cached_property
    def kernel_hash(self) -> str:
        """That of a built-in op leaves its launcher out, so that rewording one costs its users no study."""
        return self.identity.kernels if self.is_built_in else self.identity.whole

    @cached_property
    def released_hash(self) -> str:
        return released_hash(self.declared_launcher)

    def __repr__(self) -> str:
        return f"<tkernels op {self.name}>"
