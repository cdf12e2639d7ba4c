"""An op's declaration with every gap filled in. Dispatch, the tuner, the checks and the benchmark all read this."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial, wraps
from typing import Any

import torch

from tkernels.core import inference
from tkernels.core.arguments import check_one_device, map_tensors, tensors_in
from tkernels.core.declaration import Declaration, Example, Function
from tkernels.core.identity.digests import Identity, identity_of
from tkernels.core.identity.released_hash import released_hash
from tkernels.core.keys import Key
from tkernels.core.parameters import Parameters
from tkernels.core.private.triton_mend import mending
from tkernels.core.space import Config, Space, space_of

# `(atol, rtol)`, as `torch.testing.assert_close` has them.
_USUAL_TOLERANCES = {
    torch.float16: (1e-5, 1e-3),
    torch.bfloat16: (1e-5, 1.6e-2),
    torch.float32: (1e-5, 1.3e-6),
    torch.float64: (1e-7, 1e-7),
    torch.complex64: (1e-5, 1.3e-6),
    torch.complex128: (1e-7, 1e-7),
}


class Spec:
    """The fields of a `Declaration`, which documents them, with defaults worked out for those that it leaves out.

    Each function here takes all of a call's arguments by position, even those that users pass by keyword.
    """

    def __init__(self, launcher: Function, declared: Declaration, *, is_built_in: bool) -> None:
        self.name: str = declared.name or launcher.__name__
        self.is_built_in = is_built_in
        self.declared_launcher = launcher
        self.parameters = Parameters(launcher)
        by_position = self.parameters.by_position
        optional_by_position = partial(by_position, needs_all=False)

        # What it computes.
        self.mutated = self._positions_of([declared.mutates] if isinstance(declared.mutates, str) else declared.mutates)
        self.reference: Function = self._without_mutated_results(by_position(declared.reference))
        self.infers_meta = declared.meta is None
        self.meta: Function = optional_by_position(declared.meta) or self._inferred_meta
        self.fusable = declared.fusable
        self.backward, self.setup_context = declared.backward, declared.setup_context
        if self.setup_context is not None and self.backward is None:
            raise ValueError(f"{self.name} has setup_context=, but no backward=")

        # How it is launched. `language.launch` mends a miscompile of Triton's, but a user may launch in other ways.
        if not is_built_in:
            launcher, self.backward = mending(launcher), self.backward and mending(self.backward)
        self.launcher: Function = by_position(launcher, leading=2)
        self.strided, self.replay = declared.strided, declared.replay

        # Which route a call takes.
        self.cpu: Function | None = declared.cpu and self._without_mutated_results(by_position(declared.cpu))
        self.cpu_minimum = declared.cpu_minimum
        self.unsupported: Callable[..., str | None] | None = optional_by_position(declared.unsupported)
        self.prefer_torch = declared.prefer_torch
        self.replaces_atomics = declared.replaces_atomics

        # How it is tuned.
        self.space, self.default, self.fits = space_of(declared.space), declared.default, declared.fits
        if self.default is not None and not callable(self.default) and self.default not in self.space:
            raise ValueError(f"the default config {self.default} is not in {self.space}")
        self._infers_key = declared.key is None
        self.key: Callable[..., Key] = optional_by_position(declared.key) or self._inferred_key
        self._draw_inputs = declared.inputs
        self.rival: Function = by_position(declared.rival) or self.reference

        # How it is checked and measured.
        examples: Any = declared.examples
        self.examples: tuple[Any, ...] = (examples,) if callable(examples) else tuple(examples)
        self.verify: Function | None = optional_by_position(declared.verify, leading=1)
        self.bytes_moved: Callable[..., int] = optional_by_position(declared.bytes_moved) or self._inferred_bytes
        self.flops: Callable[..., int] | None = optional_by_position(declared.flops)
        self.sweep = declared.sweep
        self._set_tolerances(declared)

    def _set_tolerances(self, declared: Declaration) -> None:
        given = [each for each in (declared.tolerance, declared.atol, declared.rtol) if each is not None]
        if not all(each >= 0 for each in given):
            raise ValueError(f"a tolerance of {self.name} is negative or NaN")
        self._has_tolerances = bool(given)
        self.tolerance = max(given, default=0.0)
        for_both = declared.tolerance or 0.0
        self.atol = for_both if declared.atol is None else declared.atol
        self.rtol = for_both if declared.rtol is None else declared.rtol

    def check_arguments(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """Raise for a wrong call, and return the call's tensors."""
        if not self.infers_meta:  # Otherwise only the reference can check the call, and it is about to run.
            self.meta(*args)
        tensors = tensors_in(args)
        check_one_device(self.name, tensors)
        return tensors

    def written_by(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """The tensors that a call writes in place."""
        return tensors_in([args[at] for at in self.mutated])

    def with_written_copied(
        self, args: Sequence[Any], copy: Callable[[torch.Tensor], torch.Tensor] = torch.clone
    ) -> list[Any]:
        """`args`, with copies of the tensors that a call writes in place."""
        return [map_tensors(copy, [arg])[0] if at in self.mutated else arg for at, arg in enumerate(args)]

    def _positions_of(self, names: Sequence[str]) -> tuple[int, ...]:
        for name in names:
            if name not in self.parameters.names or self.parameters.is_variadic:
                fixed = () if self.parameters.is_variadic else self.parameters.names
                raise ValueError(f"mutates names {name!r}, but the fixed parameters of {self.name} are {list(fixed)}")
        return tuple(sorted({self.parameters.names.index(name) for name in names}))

    def _without_mutated_results(self, function: Function) -> Function:
        """torch's in-place ops return their argument. That is not an output, so the wrapper returns None instead."""
        if not self.mutated:
            return function

        @wraps(function)
        def in_place(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            given = [*args, *kwargs.values()]
            given += [item for arg in given if isinstance(arg, (list, tuple)) for item in arg]
            returns_only_arguments = all(any(each is arg for arg in given) for each in inference.listed(result))
            return None if returns_only_arguments else result

        return in_place

    def _inferred_meta(self, *args: Any) -> Any:
        return inference.metas_of_reference(self.name, self.reference, args)

    def _inferred_key(self, *args: Any) -> Key:
        return inference.key_of_tensors(self.parameters, args)

    def _inferred_bytes(self, *args: Any) -> int:
        return inference.bytes_of_each_tensor([*args, *[args[at] for at in self.mutated]], self.meta(*args))

    def _as_call(self, drawn: Any) -> tuple[Any, ...]:
        """Bind what an example or `inputs` returned: one tensor, arguments in order, or arguments by name."""
        if isinstance(drawn, Mapping):
            return self.parameters.bind((), dict(drawn))
        in_order = (drawn,) if isinstance(drawn, torch.Tensor) else tuple(drawn)
        if self.parameters.is_variadic:
            return self.parameters.bind(in_order, {})
        return self.parameters.bind(*self.parameters.split(in_order))

    def example_arguments(self, example: Example, device: torch.device, seed: int) -> tuple[Any, ...]:
        """The arguments of one example. The program's own random state is left as it was."""
        if not callable(example):
            return self.inputs(example, device, seed)
        device = torch.device(device)
        is_on_gpu = device.type == "cuda"
        with torch.random.fork_rng(range(torch.cuda.device_count()) if is_on_gpu else []):
            if is_on_gpu:
                torch.manual_seed(seed)
            else:
                torch.default_generator.manual_seed(seed)
            return self._as_call(example(device))

    def example_key(self, example: Example) -> Key:
        return self.key(*self.example_arguments(example, torch.device("cpu"), 0)) if callable(example) else example

    def inputs(self, key: Key, device: torch.device, seed: int, sizes: Mapping[int, int] = {}) -> tuple[Any, ...]:
        """Valid random arguments that have this key. `sizes` maps some of its buckets to the exact size to draw."""
        if self._draw_inputs is not None:
            asked = {name: sizes.get(value, value) if type(value) is int else value for name, value in key.items()}
            return self._as_call(self._draw_inputs(asked, device, seed))

        # With no `inputs`, take the example that has this key, or else draw tensors after the most similar one.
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
        """The digest that tables and studies store.

        For a built-in op it covers only the Triton code, so that editing our launcher restarts no study.
        """
        return self.identity.kernels if self.is_built_in else self.identity.whole

    @cached_property
    def released_hash(self) -> str:
        """The digest that table formats 1 and 2 stored."""
        return released_hash(self.declared_launcher)

    def __repr__(self) -> str:
        return f"<tkernels op {self.name}>"
