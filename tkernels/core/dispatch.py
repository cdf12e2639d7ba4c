"""The one place that chooses among the kernels, `cpu=` and torch, and the one place that falls back on torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tkernels.core.arguments import Declined, LeftToTorch, are_plain_on_cpu, map_tensors, tensors_in
from tkernels.core.backends import check_backend
from tkernels.core.context import CallContext, call_nested, current_context, observers
from tkernels.core.devices import placement
from tkernels.core.private.torch_internals import hidden_from_dynamo
from tkernels.core.routing import Decision

# An error with one of these notes reaches the user, even if torch could take the call.
_KERNELS_FAILED = "The kernels failed on valid arguments. TKERNELS_BACKEND=torch avoids them."
NOT_FOR_TORCH = "tkernels raised it, and did not pass the call on to torch."
_LEFT_TO_TORCH = object()
_Tensor = torch.Tensor


class Decided(BaseException):
    """Carries the decision out of a call that is only being explained."""

    def __init__(self, decision: Decision) -> None:
        self.decision = decision


def stop_if_explaining(op: str, reason: str) -> None:
    """End a call that is only being explained, and that would go to torch."""
    if current_context().explains:
        raise Decided(Decision(op, "torch", reason))


def blame_kernels(error: Exception) -> None:
    if not _is_ours(error):
        error.add_note(_KERNELS_FAILED)


def _is_ours(error: Exception) -> bool:
    return any(note in (_KERNELS_FAILED, NOT_FOR_TORCH) for note in getattr(error, "__notes__", ()))


def skips_kernels(context: CallContext, args: Sequence[Any]) -> bool:
    """Whether the kernels need not even be asked, as for nearly every call on a CPU."""
    if observers or context.explains:
        return False
    if context.backend != "auto" or not args or placement.on_cpu is not None:
        return context.backend == "torch"
    first = args[0]
    if type(first) is _Tensor:
        return first.is_cpu
    if isinstance(first, (list, tuple)) and first:
        first = first[0]
    return isinstance(first, _Tensor) and first.is_cpu


class Routes:
    """Up to three ways to one result. Every op is one; so is work whose kernels take other arguments, or do not exist.

    Args:
        reference: In plain torch.
        cpu: For plain CPU tensors on `auto`. It may return None to leave a call to the reference.
        kernels: It raises `Declined` for a call that it does not take.
    """

    meta: Callable[..., Any]
    mutated: tuple[int, ...] = ()
    # The position of `input`, and a count of elements below which `cpu` would return None, so need not be asked.
    small_on_cpu: tuple[int, int] | None = None

    def __init__(self, name: str, *, reference: Any, cpu: Any = None, kernels: Any = None) -> None:
        self.name, self.reference, self.cpu, self._kernels = name, reference, cpu, kernels

    def check_arguments(self, *args: Any) -> list[torch.Tensor]:
        """Raise for a wrong call, and return its tensors."""
        return tensors_in(args)

    def launch_kernels(self, args: Sequence[Any]) -> Any:
        return self._kernels(*args)

    def dispatch(self, args: Sequence[Any]) -> Any:
        """The result, by the route that the device, the backend and the tables choose."""
        if skips_kernels(current_context(), args):
            return self.without_kernels(args)
        return served_or_torch(self.name, self.serve, self.run_reference, args, {}, self.check_arguments)

    def serve(self, *args: Any) -> Any:
        """The result of the kernels or of `cpu`, with no gradient. Raises `Declined` if the call belongs to torch."""
        try:
            return self.launch_kernels(args)
        except Declined:
            if not self._suits_cpu(tensors_in(args)):
                raise
            self.check_arguments(*args)
            if (result := self._run_cpu(args)) is _LEFT_TO_TORCH:
                raise
            return result

    def without_kernels(self, args: Sequence[Any]) -> Any:
        tensors, small = self.check_arguments(*args), self.small_on_cpu
        is_small = small is not None and args[small[0]].numel() < small[1]
        if not is_small and self._suits_cpu(tensors) and (result := self._run_cpu(args)) is not _LEFT_TO_TORCH:
            return result
        return call_nested(self.reference, *args)

    def run_reference(self, *args: Any) -> Any:
        """The reference, which autograd and tracers can follow, after the checks that the other routes make."""
        self.check_arguments(*args)
        return call_nested(self.reference, *args)

    def _suits_cpu(self, tensors: Sequence[torch.Tensor]) -> bool:
        if self.cpu is None or current_context().backend != "auto":
            return False
        return not (placement.on_cpu and placement.on_cpu.is_gpu) and are_plain_on_cpu(tensors)

    def _run_cpu(self, args: Sequence[Any]) -> Any:
        if explains := current_context().explains:  # Only `cpu` knows whether it takes a call, so it runs on copies.
            args = [map_tensors(torch.clone, [arg])[0] if at in self.mutated else arg for at, arg in enumerate(args)]
        try:
            result = call_nested(self.cpu, *args)
        except Exception as error:
            error.add_note(NOT_FOR_TORCH)
            raise
        if result is None and (not self.mutated or self.meta(*args)):  # With no outputs, None is the result.
            return _LEFT_TO_TORCH
        if explains:
            raise Decided(Decision(self.name, "cpu", "the tensors are not on a GPU, and the op's cpu= takes the call"))
        return result


@hidden_from_dynamo
def served_or_torch(
    op: str,
    serve: Callable[..., Any],
    on_torch: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    check_arguments: Callable[..., object] | None = None,
    on_passed: Callable[[str], None] | None = None,
) -> Any:
    """The result of `serve`, or of `on_torch` if that raises `Declined`. The `triton` backend raises instead.

    Args:
        op: The name for messages.
        args: With `kwargs`, what all the functions but `on_passed` are called with.
        check_arguments: Raises for a wrong call. Without it torch is the judge, and gets every call that raised.
        on_passed: Is told why torch took a call. With it, torch may do so on the `triton` backend too.
    """
    refusal: Exception | None = None
    may_pass = on_passed is not None
    try:
        return serve(*args, **kwargs)
    except Declined as declined:
        reason, may_pass = str(declined), may_pass or isinstance(declined, LeftToTorch)
    except (torch.OutOfMemoryError, AssertionError):
        raise
    except Exception as error:
        if check_arguments is not None:
            raise
        refusal = error if _is_ours(error) else error.with_traceback(None)  # Its frames would keep tensors alive.
        reason = str(error) if on_passed is None else "the kernels do not take these arguments"
    context = current_context()
    check_backend(context.backend)
    is_strict = context.backend == "triton" and not may_pass
    if check_arguments is not None and (is_strict or context.explains):
        check_arguments(*args, **kwargs)  # A wrong argument is the better explanation.
    if refusal is None:
        stop_if_explaining(op, reason)
    if check_arguments is None or not is_strict:
        result = _judged_by(on_torch, args, kwargs, refusal)
        stop_if_explaining(op, reason)
        if on_passed is not None:
            on_passed(reason)
        if not is_strict or not result.numel():
            return result
    raise RuntimeError(f"the triton backend cannot serve {op}: {reason}")


def _judged_by(
    on_torch: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], refusal: Exception | None
) -> Any:
    try:
        result = call_nested(on_torch, *args, **kwargs)
    except Exception as error:
        # torch's exception is the one that programs catch; ours may name the argument more plainly.
        if isinstance(refusal, (ValueError, IndexError, RuntimeError)) and str(refusal) != str(error):
            error.add_note(f"tkernels: {refusal}")
        raise
    if refusal is not None and _is_ours(refusal):
        raise refusal
    return result
