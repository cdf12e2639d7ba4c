"""A declared op as a torch function: with autograd, under autocast, and in the graphs of tracers."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from tkernels import pickling
from tkernels.bridge import public
from tkernels.bridge.dry_runs import DryRuns
from tkernels.bridge.entries import Entries
from tkernels.bridge.gradients import Gradient, joined_to_graph, needs_gradient
from tkernels.core.arguments import are_plain_values, tensors_in
from tkernels.core.context import current_context
from tkernels.core.declaration import Function
from tkernels.core.devices import device_of
from tkernels.core.dispatch import served_or_torch, stop_if_explaining
from tkernels.core.inference import listed
from tkernels.core.op import Op, PublicFunction
from tkernels.core.private import torch_internals
from tkernels.core.private.torch_internals import hidden_from_dynamo, is_any_autocast_enabled, is_traced
from tkernels.core.routing import TRACED

_NO_BACKWARD = "an argument requires a gradient, which only the reference provides"
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


class OpFunction(Op):
    """What `tkernels.op` returns. It has its launcher's name, parameters and docstring, and pickles by name."""

    function = public.function

    def __init__(self, launcher: Function, fields: SimpleNamespace) -> None:
        super().__init__(launcher, fields)
        self.__name__ = self.__qualname__ = self.name
        self.__module__, self.__doc__ = launcher.__module__, launcher.__doc__
        self.__signature__ = self.parameters.signature
        is_plain = not (self.parameters.keyword_only or self.parameters.is_variadic)
        self._arity = len(self.parameters.names) if is_plain else -1
        self._gradient = None if self.backward is None else Gradient(self.backward, self._adapted_setup())
        self._dry_runs = DryRuns(self)
        self._has_warned = False
        self.entries = Entries(self, self._differentiate)
        self._handle = self.entries.handle

    def publish(self) -> None:
        """Make the op a public function itself, with an entry in `torch.ops` from the launcher's annotations."""
        self.functions.append(PublicFunction(self, entry=self.entries.define_default()))

    def _adapted_setup(self) -> Function | None:
        setup = self.setup_context
        if setup is None or not self.parameters.keyword_only:
            return setup
        if "keyword_only_inputs" not in inspect.signature(setup).parameters:
            return setup

        def as_torch_calls_it(ctx: Any, args: Sequence[Any], output: Any) -> None:
            inputs, named = self.parameters.split(args)
            setup(ctx=ctx, inputs=inputs, keyword_only_inputs=named, output=output)

        return as_torch_calls_it

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.name if self.__module__ == "tkernels" else (pickling.find_op, (self.__module__, self.name))

    def __copy__(self) -> "OpFunction":
        return self

    def __deepcopy__(self, memo: object) -> "OpFunction":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_dynamo_compiling():
            if not are_plain_values([*args, *kwargs.values()]):
                return self.reference(*args, **kwargs)
            from tkernels.bridge.dynamo import call_op

            return call_op(self._handle, *args, **kwargs)
        if kwargs or len(args) != self._arity:
            args = self.parameters.bind(args, kwargs)
        return self.apply(*args)

    @hidden_from_dynamo
    def apply(self, *args: Any) -> Any:
        if is_any_autocast_enabled():
            return self._apply_under_autocast(args)
        if is_traced():
            return self._apply_traced(args)
        if needs_gradient(args):
            return self._differentiate(args, partial(self.dispatch, args))
        return self.dispatch(args)

    def _apply_under_autocast(self, args: Sequence[Any]) -> Any:
        if is_traced() and self._is_traced_as_reference(args):
            return self._apply_traced(args)
        cast = self._dry_runs.under_autocast(args)
        if cast is None:
            return self._left_to_reference(args, "no one cast gives the dtypes of the reference under autocast")
        with torch_internals.without_autocast():
            return self._apply_traced(cast) if is_traced() else self._differentiate(cast, lambda: self.dispatch(cast))

    def _is_traced_as_reference(self, args: Sequence[Any]) -> bool:
        return (
            self.fusable
            or torch_internals.is_under_func_or_forward_ad()
            or torch_internals.is_exporting_for_another_runtime()
            or _holds_wrapper(args)
            # A compiler takes an entry for a pure function, whose equal calls it may merge or repeat.
            or (not self.replay and self._dry_runs.is_random(args))
        )

    def _apply_traced(self, args: Sequence[Any]) -> Any:
        stop_if_explaining(self.name, TRACED)
        if any(isinstance(each, torch.fx.Proxy) for arg in args for each in listed(arg)) and self.entries.default:
            positional, named = self.parameters.split(args)
            return (self.entries.decomposed or self.entries.default)(*positional, **named)
        if not self._is_traced_as_reference(args) and (call_entry := self._entry_for(args)) is not None:
            return call_entry()
        # A checkpoint may recompute this call outside the mode that traces it now.
        is_checkpointed = torch_internals.has_saved_tensor_hooks() and not torch_internals.is_under_func_or_forward_ad()
        if is_checkpointed and self._gradient is not None:
            return self._differentiate(args, lambda: self.run_reference(*args))
        return self.run_reference(*args)

    def _entry_for(self, args: Sequence[Any]) -> Callable[[], Any] | None:
        try:
            dtypes = self._dry_runs.output_dtypes(args)
        except RuntimeError:  # `meta` needs data or plain sizes. The reference may be traced all the same.
            return lambda: self.reference(*args)
        if self._lacks_backward_for(args):
            self._warn_of_no_backward(args)
            return None
        return self.entries.caller_for(args, len(dtypes) if isinstance(dtypes, tuple) else None)

    def _lacks_backward_for(self, args: Sequence[Any]) -> bool:
        if self._gradient is not None or not needs_gradient(args):
            return False
        try:
            dtypes = listed(self._dry_runs.output_dtypes(args))
        except RuntimeError:  # Only the reference can tell.
            return True
        written = [tensor.dtype for tensor in self.written_by(args)]
        return any(dtype.is_floating_point or dtype.is_complex for dtype in (*dtypes, *written))

    def _differentiate(self, args: Sequence[Any], compute: Callable[[], Any]) -> Any:
        if not needs_gradient(args):
            return compute()
        if _holds_wrapper(args):  # It may lack the ops that `backward` uses, and no route but torch's takes it.
            return self._left_to_reference(args, "a tensor is of a subclass")
        if self._lacks_backward_for(args):
            self._warn_of_no_backward(args)
            return self._left_to_reference(args, _NO_BACKWARD)
        written = self.written_by(args)
        if any(tensor.is_leaf and tensor.requires_grad for tensor in written):
            raise RuntimeError(f"{self.name} would write in place to a leaf tensor that requires grad")
        with torch.no_grad():
            result = compute()
        if self._gradient is None:
            return result
        # Beside outputs, a written tensor that needs no gradient is a buffer, as batch norm's running mean is.
        tracked = [each for each in written if each.requires_grad or (result is None and each.is_floating_point())]
        return joined_to_graph(result, self._gradient, args, tracked)

    def _left_to_reference(self, args: Sequence[Any], reason: str) -> Any:
        def decline(*args: Any) -> None:
            self.decline(args, reason)

        return served_or_torch(self.name, decline, self.run_reference, args, {}, self.check_arguments)

    def _warn_of_no_backward(self, args: Sequence[Any]) -> None:
        context, device = current_context(), device_of(tensors_in(args)[0])
        if not (self._has_warned or context.explains) and context.backend == "auto" and device and device.is_gpu:
            self._has_warned = True
            warnings.warn(
                f"{self.name} declares no backward=, so training runs its reference, not its kernel", stacklevel=2
            )


def _holds_wrapper(args: Sequence[Any]) -> bool:
    """Whether an argument is a DTensor or the like."""
    others = [tensor for tensor in tensors_in(args) if type(tensor) not in (torch.Tensor, torch.nn.Parameter)]
    return any(map(torch_internals.is_traceable_wrapper_subclass, others))
