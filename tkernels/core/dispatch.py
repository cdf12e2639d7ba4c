"""The path of a call below autograd. Read it from top to bottom.

1. Route. `Routes` offers the call to the kernels, and then to the op's `cpu` function.
2. Rule. `KernelRoute` runs the shape rule, which checks the arguments and describes the outputs.
3. Config. It looks up the call's key in the tuning tables, and decides whether the kernels are worth it.
4. Launch. It allocates the outputs and runs the op's launcher.
5. Fallback. A step that does not take the call raises `Declined`, and torch then computes the result.

A call's *signature* is its sizes, strides, dtypes, scalars and alignments. Steps 2 and 3 run once for each signature,
and their result is kept as a *plan*. If the op allows it, the launches of step 4 are recorded too, and then replayed.
"""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch

from tkernels.core import arguments
from tkernels.core.arguments import Declined, LeftToTorch, tensors_in
from tkernels.core.context import (
    CallContext,
    call_nested,
    check_backend,
    context_with,
    current_context,
    enter_context,
    leave_context,
    observers,
)
from tkernels.core.contiguous import launch_on_contiguous
from tkernels.core.declaration import CpuMinimum, Function
from tkernels.core.devices import Device, DeviceAssertError, device_of, placement, why_no_device
from tkernels.core.inference import listed
from tkernels.core.keys import Key
from tkernels.core.measuring.agreement import poison
from tkernels.core.private.torch_internals import hidden_from_dynamo
from tkernels.core.replay import Replay, Trace
from tkernels.core.routing import LAUNCH_BOUND, TRIVIAL_BYTES, Decided, Decision, stop_if_explaining
from tkernels.core.space import Config
from tkernels.core.spec import Spec
from tkernels.core.tables import lookup
from tkernels.core.tables.borrowing import Borrowing
from tkernels.shapes import TensorMeta

MAX_PLANS = 512

# A drop-in passes most errors on to torch, which then raises its own. Those with these notes are ours to raise.
_KERNELS_FAILED = "The kernels failed on valid arguments. TKERNELS_BACKEND=torch avoids them."
NOT_FOR_TORCH = "tkernels raised it, and did not pass the call on to torch."

# These are on the path of every call. A global is faster than an attribute, and a named tuple's constructor is slow.
_Tensor, _new_tuple = torch.Tensor, tuple.__new__


# 1. Route


def skips_kernels(context: CallContext, args: Sequence[Any]) -> bool:
    """A quick test for calls that cannot take the kernels: those on a CPU, and those on the `torch` backend."""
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


@dataclass(kw_only=True)
class Routes:
    """The ways to compute one result, and the choice among them.

    Each op has one of these. So does other work that has a CPU loop, such as sorting a graph's edges.
    """

    name: str
    # In plain torch. It takes any call.
    reference: Function
    # For plain CPU tensors on the `auto` backend. It may return None to leave a call to the reference.
    cpu: Function | None = None
    cpu_minimum: CpuMinimum | None = None
    # It raises `Declined` for a call that it does not serve.
    kernels: Function | None = None
    # The op, if the work is one. It checks the arguments, and says which of them are written in place.
    op: Spec | None = None

    def dispatch(self, args: Sequence[Any]) -> Any:
        """The result, by whichever route takes the call."""
        if skips_kernels(current_context(), args):
            return self.without_kernels(args)
        return self._serve_or_fall_back(args)

    @hidden_from_dynamo
    def _serve_or_fall_back(self, args: Sequence[Any]) -> Any:
        try:
            return self.serve(*args)
        except Declined as declined:
            reason, has_work = str(declined), not isinstance(declined, LeftToTorch)
        return fall_back_to_reference(self, args, reason, has_work=has_work)

    def serve(self, *args: Any) -> Any:
        """The result of the kernels or of `cpu`. If neither takes the call, it raises `Declined`."""
        try:
            if self.kernels is None:
                raise Declined("it has no kernels")
            return self.kernels(*args)
        except Declined:
            if not self._suits_cpu(args, tensors_in(args)):
                raise
            self.check_arguments(args)
            is_served, result = self._try_cpu(args)
            if not is_served:
                raise
            return result

    def without_kernels(self, args: Sequence[Any]) -> Any:
        """The result of `cpu`, or else of the reference."""
        if self._suits_cpu(args, self.check_arguments(args)):
            is_served, result = self._try_cpu(args)
            if is_served:
                return result
        return call_nested(self.reference, *args)

    def run_reference(self, *args: Any) -> Any:
        """The result of the reference, after the checks that the other routes make."""
        self.check_arguments(args)
        return call_nested(self.reference, *args)

    def check_arguments(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """Raise for a wrong call, and return the call's tensors."""
        return tensors_in(args) if self.op is None else self.op.check_arguments(args)

    def _suits_cpu(self, args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> bool:
        if self.cpu is None or current_context().backend != "auto":
            return False
        if self.cpu_minimum is not None and not self.cpu_minimum.is_reached(args, {}):
            return False
        stands_in_for_gpu = placement.on_cpu is not None and placement.on_cpu.is_gpu
        return not stands_in_for_gpu and arguments.are_plain_on_cpu(tensors)

    def _try_cpu(self, args: Sequence[Any]) -> tuple[bool, Any]:
        """Whether `cpu` took the call, and its result."""
        op, explains = self.op, current_context().explains
        assert self.cpu is not None
        if explains and op is not None:  # Only `cpu` knows whether it takes a call, so it must run, but on copies.
            args = op.with_written_copied(args)
        try:
            result = call_nested(self.cpu, *args)
        except Exception as error:
            error.add_note(NOT_FOR_TORCH)
            raise
        # An op that only writes in place returns None even when it has taken the call.
        is_served = result is not None or (op is not None and bool(op.mutated) and not op.meta(*args))
        if is_served and explains:
            raise Decided(Decision(self.name, "cpu", "the tensors are not on a GPU, and the op's cpu= takes the call"))
        return is_served, result


@dataclass(slots=True)
class _Plan:
    """What is remembered of a signature."""

    decision: Decision
    outputs: Any  # What the shape rule gave: a `TensorMeta`, a tuple of them, or None.
    # Most signatures are seen only once, so it is the second call that records the replay.
    should_record: bool
    replay: Replay | None = None
    # False while the config awaits a check. The plan is then not remembered, and the next call tries the check again.
    is_settled: bool = True
    # Fill the outputs with a marker first, so that a check sees the elements that the kernel does not write.
    poisons_outputs: bool = False


class KernelRoute:
    """The route from a call of an op to its Triton kernels."""

    def __init__(self, op: Spec) -> None:
        self._op = op
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._borrowing = Borrowing(op)

    def run(self, *args: Any) -> Any:
        """Run the kernels, or raise `Declined` if the call belongs to torch."""
        op, context = self._op, current_context()
        if observers:
            self._tell_observers(args)
        if context.backend == "torch":
            raise Declined("the backend is torch")

        signature: list[Any] = []
        tensors: list[torch.Tensor] = []
        pointers: list[int] = []
        arguments.describe(args, signature, tensors, pointers)
        device = device_of(tensors[0]) if tensors else None
        if device is None:
            wants_kernels = context.backend == "triton" and not context.explains
            raise Declined(why_no_device(tensors[0], wants_kernels) if tensors else "no argument is a tensor")

        needs_determinism = op.replaces_atomics and torch.are_deterministic_algorithms_enabled()
        plan_key: tuple[Any, ...] | None = (device, context, needs_determinism, *signature)
        try:
            plan = self._plans.get(plan_key)  # type: ignore[arg-type]
        except TypeError:  # An argument is unhashable, so nothing can be remembered.
            plan = plan_key = None

        if plan is None:
            if not arguments.check_addressable(op.name, tensors, pointers):
                return self._run_resolved(args)
            plan = self._plan(args, device, context, needs_determinism)
            self._remember(plan_key, plan, context)
        elif plan.replay is not None:
            with device.calling(tensors):
                outputs = plan.replay(device, pointers)
            if op.mutated:
                self._note_mutation(args)
            if type(plan.outputs) is TensorMeta:
                return outputs[0]
            return tuple(outputs) if plan.outputs else None
        elif plan.should_record:
            return self._launch_and_record(plan, args, device)

        if plan.decision.route == "torch":
            raise Declined(plan.decision.reason)
        return self._launch(plan, args, tensors, device, trace=None)

    def decline(self, args: Sequence[Any], reason: str) -> NoReturn:
        """Leave a call to torch without planning it. `tkernels record` still counts it."""
        self._tell_observers(args)
        raise Declined(reason)

    def _tell_observers(self, args: Sequence[Any]) -> None:
        if not current_context().is_nested:
            for observer in observers:
                observer(self._op, args)

    def _run_resolved(self, args: Sequence[Any]) -> Any:
        """torch applies a conjugate or a negation lazily, as a flag on the tensor that a kernel would not see."""
        if any(tensor.is_conj() or tensor.is_neg() for tensor in self._op.written_by(args)):
            raise Declined("a tensor that is written in place is a lazy conjugate or negative")
        with context_with(is_nested=True):
            return self.run(*arguments.map_tensors(lambda lazy: lazy.resolve_conj().resolve_neg(), args))

    def _remember(self, plan_key: tuple[Any, ...] | None, plan: _Plan, context: CallContext) -> None:
        if context.trace is not None:  # Another op's launcher makes this call, so that launcher cannot be replayed.
            context.trace.is_complete = False
        elif plan_key is not None and plan.is_settled:
            # Clearing is atomic, so it needs no lock. A signature that is still in use is simply planned again.
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            self._plans[plan_key] = plan

    # 2. Rule

    def _plan(self, args: Sequence[Any], device: Device, context: CallContext, needs_determinism: bool) -> _Plan:
        op = self._op
        if context.backend != "triton":
            check_backend(context.backend)
            if device.not_for_auto is not None:
                raise Declined(device.not_for_auto)

        outputs = op.meta(*args)
        if op.mutated and any(map(arguments.overlaps_itself, op.written_by(args))):
            raise Declined("several elements of a tensor that is written in place share one place in memory")

        try:
            decision = self._decide(args, device, context.backend, needs_determinism)
        except Exception as error:
            _blame_kernels(error)
            raise
        plan = _Plan(decision, outputs, op.replay and device.replays and decision.route == "triton")
        if decision.route == "triton" and decision.key is not None:
            if context.choose_config is not None and not context.explains:
                decision.config = context.choose_config(op, decision.key)
            elif not op.is_built_in and decision.table is not None and device.runs_kernels:
                self._check_config(plan, decision.key, args, device, context.explains)
        if context.explains:
            raise Decided(decision)
        return plan

    # 3. Config

    def _decide(self, args: Sequence[Any], device: Device, backend: str, needs_determinism: bool) -> Decision:
        """Whether a valid call takes the kernels, and with which config. The first rule that applies decides."""
        op = self._op
        is_forced = backend == "triton" or needs_determinism
        if not is_forced and op.prefer_torch is not None and op.bytes_moved(*args) < TRIVIAL_BYTES:
            return Decision(op.name, "torch", LAUNCH_BOUND)
        if op.unsupported is not None and (reason := op.unsupported(*args)):
            return Decision(op.name, "torch", reason)

        key = op.key(*args)
        choice = lookup.choose(op, key, device.model, device.arch)
        table = None if choice.path is None else str(choice.path)
        if is_forced:
            reason = "the backend is triton" if backend == "triton" else "deterministic algorithms are on"
        elif choice.source == "measured" and choice.entry is not None:
            if choice.entry.winner == "torch":
                return Decision(op.name, "torch", "torch was measured faster", None, choice.source, table, key)
            reason = "Triton was measured faster"
        elif op.prefer_torch is None:
            reason = "the op has no rule that leaves a call to torch"
        elif reason := op.prefer_torch(key, op.bytes_moved(*args)):
            return Decision(op.name, "torch", reason, key=key)
        else:
            reason = "the size and layout rule favours Triton"
        return Decision(op.name, "triton", reason, choice.config, choice.source, table, key)

    def _check_config(self, plan: _Plan, key: Key, args: Sequence[Any], device: Device, explains: bool) -> None:
        """A user's tuned config may be wrong for this call. Unless it is shown right, the plan gets the default."""
        op, decision = self._op, plan.decision

        def launch(config: Config, args: Sequence[Any]) -> Any:
            trial = _Plan(replace(decision, config=config), plan.outputs, should_record=False, poisons_outputs=True)
            return self._launch(trial, args, tensors_in(args), device, trace=None)

        choice = lookup.choose(op, key, device.model, device.arch)
        with torch.no_grad():
            ruling = self._borrowing.ruling(choice, key, args, launch=None if explains else launch)
        plan.is_settled = ruling.is_final
        if explains and not ruling.is_final:
            decision.reason += "; its config is first checked against the default"
        elif not ruling.may_serve:
            decision.config, decision.source, decision.table = op.default_for(key), "default", None

    # 4. Launch

    def _launch(
        self, plan: _Plan, args: Sequence[Any], tensors: list[torch.Tensor], device: Device, trace: Trace | None
    ) -> Any:
        op = self._op
        has_one_output = type(plan.outputs) is TensorMeta
        metas = (plan.outputs,) if has_one_output else listed(plan.outputs)
        if (not metas or 0 in metas[0].shape) and self._has_no_work(metas, args):
            with torch.no_grad():  # torch has rules of its own on which indices are wrong for an empty result.
                return call_nested(op.reference, *args)

        # `language.launch` reads the device and the trace from the context.
        outer = current_context()
        fields = (outer.backend, False, None, outer.is_nested, device, trace, outer.falls_back)
        token = enter_context(_new_tuple(CallContext, fields))
        try:
            with device.calling(tensors):
                where = tensors[0].device
                if has_one_output:
                    outputs: tuple[torch.Tensor, ...] = (device.empty(metas[0], where),)
                else:
                    outputs = tuple([device.empty(meta, where) for meta in metas])
                if plan.poisons_outputs:
                    outputs = tuple(map(poison, outputs))
                out = outputs[0] if has_one_output else outputs or None

                launcher = op.launcher if op.strided else partial(launch_on_contiguous, op)
                if trace is None:
                    launcher(plan.decision.config, out, *args)
                else:
                    with trace.watching(outputs, metas):
                        launcher(plan.decision.config, out, *args)
        except Exception as error:
            if not _is_device_assert(error):
                _blame_kernels(error)
            elif not op.mutated:  # The input is bad, and the reference raises the exception that users know.
                call_nested(op.reference, *args)
            raise
        finally:
            leave_context(token)
            if op.mutated:
                self._note_mutation(args)
        return out

    def _launch_and_record(self, plan: _Plan, args: Sequence[Any], device: Device) -> Any:
        # A trace tells tensors apart by identity. This call may pass one tensor twice, and a later call may not.
        args = arguments.map_tensors(torch.Tensor.detach, args)
        tensors = tensors_in(args)
        trace = Trace(tensors)
        result = self._launch(plan, args, tensors, device, trace)
        plan.should_record = False
        if trace.can_be_replayed and arguments.are_plain_values(args):
            plan.replay = Replay(trace, len(listed(result)), tensors[0].device)
        return result

    def _has_no_work(self, metas: Sequence[TensorMeta], args: Sequence[Any]) -> bool:
        has_outputs = any(0 not in meta.shape for meta in metas)
        return not has_outputs and not any(tensor.numel() for tensor in self._op.written_by(args))

    def _note_mutation(self, args: Sequence[Any]) -> None:
        """Tell autograd, which may have saved one of the written tensors for a backward pass."""
        torch.autograd.graph.increment_version(self._op.written_by(args))

    # For the tuner, the checks and the benchmark, which choose the config themselves.

    def run_config(self, config: Config, args: Sequence[Any]) -> Any:
        """Run the kernels with `config`, whatever the backend and the tables say."""
        return self.bind_config(config)(args)

    def bind_config(self, config: Config) -> Callable[[Sequence[Any]], Any]:
        """`run_config` as a function of the arguments. When it is called again, it replays as an ordinary call does."""
        # The context is made once, so that entering it is not counted against a config that is being timed.
        with context_with(backend="triton", explains=False, choose_config=lambda op, key: config):
            variables = copy_context()
        return lambda args: variables.run(self.run, *args)

    def record_config(self, config: Config, args: Sequence[Any]) -> Replay | None:
        """Run the launcher afresh with `config`. Return what later calls would replay, or None if they would not."""
        device = device_of(tensors_in(args)[0])
        if device is None:
            return None
        with context_with(backend="triton", explains=False, choose_config=lambda op, key: config):
            plan = self._plan(args, device, current_context(), needs_determinism=False)
            if plan.should_record:
                self._launch_and_record(plan, args, device)
        return plan.replay

    def forget_plans(self) -> None:
        """Make every signature a new one."""
        self._plans.clear()


# 5. Fallback


def fall_back_to_reference(routes: Routes, args: Sequence[Any], reason: str, *, has_work: bool = True) -> Any:
    """The fallback of an op. The `triton` backend raises instead, unless there is no work for a kernel."""
    context = current_context()
    check_backend(context.backend)
    must_raise = context.demands_kernels and has_work
    if must_raise or context.explains:
        routes.check_arguments(args)  # If an argument is wrong, that is the better explanation.
    stop_if_explaining(routes.name, reason)
    if must_raise:
        raise _cannot_serve(routes.name, reason)
    return routes.run_reference(*args)


@hidden_from_dynamo
def serve_or_pass_to_torch(
    name: str,
    serve: Function,
    torch_function: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    is_override: bool = False,
    on_passed: Callable[[str], None] | None = None,
) -> Any:
    """The fallback of a drop-in: the result of `serve`, or else of the torch function that it stands in for.

    torch gets the calls that `serve` declines, and also those for which it raises, so that errors are torch's own.

    Args:
        name: The op's, for messages.
        is_override: The program called torch, under `enable()`. The `triton` backend then passes calls on too. For
            a call of tkernels it raises instead.
        on_passed: It is told the reason whenever torch has taken a call.
    """
    our_error: Exception | None = None
    must_serve = not is_override
    try:
        return serve(*args, **kwargs)
    except Declined as declined:
        reason = str(declined)
        must_serve = must_serve and not isinstance(declined, LeftToTorch)
    except (torch.OutOfMemoryError, AssertionError):
        raise
    except Exception as error:
        our_error = error if _is_ours_to_raise(error) else error.with_traceback(None)  # Frames keep tensors alive.
        reason = "the kernels do not take these arguments" if is_override else str(error)

    context = current_context()
    check_backend(context.backend)
    if our_error is None:
        stop_if_explaining(name, reason)
    result = _call_torch(torch_function, args, kwargs, our_error)
    stop_if_explaining(name, reason)
    if on_passed is not None:
        on_passed(reason)
    if context.demands_kernels and must_serve and result.numel():
        raise _cannot_serve(name, reason)
    return result


def _call_torch(function: Function, args: Sequence[Any], kwargs: dict[str, Any], our_error: Exception | None) -> Any:
    try:
        result = call_nested(function, *args, **kwargs)
    except Exception as error:
        # Programs catch torch's exception, but our message may name the argument more plainly.
        if isinstance(our_error, (ValueError, IndexError, RuntimeError)) and str(our_error) != str(error):
            error.add_note(f"tkernels: {our_error}")
        raise
    if our_error is not None and _is_ours_to_raise(our_error):  # torch took the call, so the fault lies with us.
        raise our_error
    return result


def _cannot_serve(name: str, reason: str) -> RuntimeError:
    return RuntimeError(f"the triton backend cannot serve {name}: {reason}")


def _is_ours_to_raise(error: Exception) -> bool:
    return any(note in (_KERNELS_FAILED, NOT_FOR_TORCH) for note in getattr(error, "__notes__", ()))


def _blame_kernels(error: Exception) -> None:
    if not _is_ours_to_raise(error):
        error.add_note(_KERNELS_FAILED)


def _is_device_assert(error: BaseException | None) -> bool:
    # Triton's interpreter wraps a plain AssertionError once for each nested call.
    while error is not None and not isinstance(error, DeviceAssertError) and type(error) is not AssertionError:
        error = error.__cause__
    return error is not None
