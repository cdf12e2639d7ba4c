"""A declared op, and the path of a call to its kernels: shape rule, route, config, allocation, launch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch

from tkernels.core import arguments
from tkernels.core.arguments import Declined
from tkernels.core.backends import check_backend
from tkernels.core.context import CallContext, context_with, current_context, enter_context, leave_context, observers
from tkernels.core.declaration import Declaration, Function
from tkernels.core.devices import Device, device_of, why_no_device
from tkernels.core.dispatch import Decided, Routes, blame_kernels
from tkernels.core.inference import listed
from tkernels.core.keys import Key
from tkernels.core.measuring.agreement import poison
from tkernels.core.replay import Replay, Trace
from tkernels.core.routing import LAUNCH_BOUND, TRIVIAL_BYTES, Decision, decide
from tkernels.core.space import Config
from tkernels.core.tables import lookup
from tkernels.core.tables.borrowing import Borrowing
from tkernels.shapes import TensorMeta

MAX_PLANS = 512
# A named tuple's own constructor is Python code, and this is on the path of every launch.
_new_tuple = tuple.__new__

registry: dict[str, "Op"] = {}


class DeviceAssertError(AssertionError):
    """A `tl.device_assert` failed on CPU tensors."""


@dataclass(slots=True)
class _Plan:
    """What is remembered of a signature. The second call with it records the replay; most are never seen again."""

    decision: Decision
    outputs: Any
    may_replay: bool
    replay: Replay | None = None
    # False while its config awaits a check, which the next call with this signature then tries again.
    is_settled: bool = True
    poisons_outputs: bool = False


class PublicFunction(NamedTuple):
    """Something that users can call to reach an op. `bridge.public.function` describes the fields."""

    call: Function
    checked_as: Function | None = None
    like: Function | None = None
    entry: Function | None = None
    aten: dict[str, Function] = {}  # noqa: RUF012


class SweepPoint(NamedTuple):
    """One size of a benchmark's sweep: a public function, and its arguments from a `Draw`."""

    name: str
    shapes: str
    result_bytes: int
    function: Function
    arguments: Function


class Op(Declaration, Routes, ABC):
    """The routes of an op, below autograd. `bridge.function` makes it a function."""

    def __init__(self, launcher: Function, fields: SimpleNamespace) -> None:
        super().__init__(launcher, fields)
        self.functions: list[PublicFunction] = []
        self.sweep: list[SweepPoint] = []
        # What `auto` runs on a GPU in place of the kernels, and so what the tuner races them against.
        self.rival = self.reference
        # Whether `auto` takes the kernels under `torch.use_deterministic_algorithms`, whatever the tables say.
        self.replaces_atomics = False
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._borrowing = Borrowing(self)

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def apply(self, *args: Any) -> Any:
        """The whole path, with autograd, autocast and tracing, for a call whose arguments are all given in order."""

    def check_arguments(self, *args: Any) -> list[torch.Tensor]:
        if not self.infers_meta:  # Else the reference is the only check that there is.
            self.meta(*args)
        tensors = arguments.tensors_in(args)
        arguments.check_one_device(self.name, tensors)
        return tensors

    def decline(self, args: Sequence[Any], reason: str) -> NoReturn:
        """Leave a call to torch without routing it. Observers still hear of it."""
        self._tell_observers(args)
        raise Declined(reason)

    def _tell_observers(self, args: Sequence[Any]) -> None:
        if not current_context().is_nested:
            for observer in observers:
                observer(self, args)

    def launch_kernels(self, args: Sequence[Any]) -> Any:
        """Run the kernels, or raise `Declined` if the call belongs to torch."""
        if observers:
            self._tell_observers(args)
        context = current_context()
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
        must_repeat = self.replaces_atomics and torch.are_deterministic_algorithms_enabled()
        identity = (device, context, must_repeat, *signature)
        try:
            plan = self._plans.get(identity)
        except TypeError:  # An argument is unhashable, so nothing can be remembered.
            plan, identity = None, ()
        if plan is None:
            if not arguments.check_addressable(self.name, tensors, pointers):
                return self._launch_resolved(args)
            plan = self._plan(args, device, context, must_repeat)
            self._remember(identity, plan, context)
        elif plan.replay is not None:
            with device.calling(tensors):
                outputs = plan.replay(device, pointers)
            if self.mutated:
                self._note_mutation(args)
            return outputs[0] if type(plan.outputs) is TensorMeta else plan.outputs and tuple(outputs)
        elif plan.may_replay:
            return self._record_replay(plan, args, device)
        if plan.decision.route == "torch":
            raise Declined(plan.decision.reason)
        return self._launch(plan, args, tensors, device, None)

    def _launch_resolved(self, args: Sequence[Any]) -> Any:
        if any(tensor.is_conj() or tensor.is_neg() for tensor in self.written_by(args)):
            raise Declined("a tensor that is written in place is a lazy conjugate or negative")
        with context_with(is_nested=True):
            return self.launch_kernels(arguments.map_tensors(lambda lazy: lazy.resolve_conj().resolve_neg(), args))

    def written_by(self, args: Sequence[Any]) -> list[torch.Tensor]:
        return arguments.tensors_in([args[at] for at in self.mutated])

    def _note_mutation(self, args: Sequence[Any]) -> None:
        # So that autograd notices if it saved one of them for a backward pass.
        torch.autograd.graph.increment_version(self.written_by(args))

    def _remember(self, identity: tuple[Any, ...], plan: _Plan, context: CallContext) -> None:
        if context.trace is not None:  # Another op's launcher makes this call, and so cannot be replayed.
            context.trace.is_complete = False
        elif identity and plan.is_settled:
            # Emptying is atomic, needs no lock, and costs a shape that is still in use two ordinary calls.
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            self._plans[identity] = plan

    def forget_plans(self) -> None:
        """Make the next call one whose signature has not been seen."""
        self._plans.clear()

    def _plan(self, args: Sequence[Any], device: Device, context: CallContext, must_repeat: bool) -> _Plan:
        backend = context.backend
        if backend != "triton":
            check_backend(backend)
            if device.not_for_auto is not None:
                raise Declined(device.not_for_auto)
        outputs = self.meta(*args)
        if self.mutated and any(map(arguments.overlaps_itself, self.written_by(args))):
            raise Declined("several elements of a tensor that is written in place share one place in memory")
        try:
            if backend == "auto" and must_repeat:
                decision = decide(self, args, device, "triton")
                decision.reason = "deterministic algorithms are on" if decision.config else decision.reason
            elif backend == "auto" and self.prefer_torch is not None and self.bytes_moved(*args) < TRIVIAL_BYTES:
                decision = Decision(self.name, "torch", LAUNCH_BOUND)
            else:
                decision = decide(self, args, device, backend)
        except Exception as error:
            blame_kernels(error)
            raise
        plan = _Plan(decision, outputs, self.replay and device.replays and decision.route == "triton")
        if decision.route == "triton" and decision.key is not None:
            if context.choose_config is not None and not context.explains:
                decision.config = context.choose_config(self, decision.key)
            elif not self.is_built_in and decision.table is not None and device.runs_kernels:
                self._check_config(plan, decision.key, args, device, context.explains)
        if context.explains:
            raise Decided(decision)
        return plan

    def _check_config(self, plan: _Plan, key: Key, args: Sequence[Any], device: Device, explains: bool) -> None:
        """Give the plan the default config, unless its tuned one is known to be right for this call."""

        def launch(config: Config, args: Sequence[Any]) -> Any:
            trial = _Plan(replace(plan.decision, config=config), plan.outputs, may_replay=False, poisons_outputs=True)
            return self._launch(trial, args, arguments.tensors_in(args), device, None)

        choice = lookup.choose(self, key, device.model, device.arch)
        with torch.no_grad():
            ruling = self._borrowing.ruling(choice, key, args, None if explains else launch)
        plan.is_settled = ruling.is_final
        if explains and not ruling.is_final:
            plan.decision.reason += "; its config is first checked against the default"
        elif not ruling.may_serve:
            plan.decision.config, plan.decision.source, plan.decision.table = self.default_for(key), "default", None

    def _record_replay(self, plan: _Plan, args: Sequence[Any], device: Device) -> Any:
        # A trace knows tensors by identity, and the next call may not repeat the one that this call repeats.
        args = arguments.map_tensors(torch.Tensor.detach, args)
        tensors = arguments.tensors_in(args)
        trace = Trace(tensors)
        result = self._launch(plan, args, tensors, device, trace)
        plan.may_replay = False
        if trace.can_be_replayed and arguments.are_plain_values(args):
            plan.replay = Replay(trace, len(listed(result)), tensors[0].device)
        return result

    def _launch(
        self, plan: _Plan, args: Sequence[Any], tensors: list[torch.Tensor], device: Device, trace: Trace | None
    ) -> Any:
        is_single = type(plan.outputs) is TensorMeta
        metas = (plan.outputs,) if is_single else listed(plan.outputs)
        if (not metas or 0 in metas[0].shape) and self._has_no_work(metas, args):
            # torch has its own views on which indices are wrong for an empty result.
            with torch.no_grad():
                return self.run_reference(*args)
        outer = current_context()
        token = enter_context(_new_tuple(CallContext, (outer.backend, False, None, outer.is_nested, device, trace)))
        try:
            with device.calling(tensors):
                where = tensors[0].device
                outputs = (
                    (device.empty(metas[0], where),) if is_single else tuple([device.empty(m, where) for m in metas])
                )
                if plan.poisons_outputs:
                    outputs = tuple(map(poison, outputs))
                result = outputs[0] if is_single else outputs or None
                launcher = self.launcher if self.strided else self._launch_on_contiguous
                if trace is None:
                    launcher(plan.decision.config, result, *args)
                else:
                    with trace.watching(outputs, metas):
                        launcher(plan.decision.config, result, *args)
        except Exception as error:
            if not _is_device_assert(error):
                blame_kernels(error)
            elif not self.mutated:  # For bad input the reference has the exception that users know.
                self.run_reference(*args)
            raise
        finally:
            leave_context(token)
            if self.mutated:
                self._note_mutation(args)
        return result

    def _has_no_work(self, metas: Sequence[TensorMeta], args: Sequence[Any]) -> bool:
        return all(0 in meta.shape for meta in metas) and not any(tensor.numel() for tensor in self.written_by(args))

    def _launch_on_contiguous(self, config: Config | None, out: Any, *args: Any) -> None:
        """A launcher that is not declared `strided` may be one that ignores strides."""
        if all(map(torch.Tensor.is_contiguous, arguments.tensors_in((out, args)))):
            self.launcher(config, out, *args)
            return
        dense = arguments.made_contiguous(args)
        if not self._accepts(dense):  # Its own checks demand the layout that it was given, such as column-major.
            self.launcher(config, out, *args)
            return
        if config is not None:
            config = self._config_for_copies(config, self.key(*args), self.key(*dense))
        # `meta` may give an output another memory format.
        dense_outputs = arguments.map_tensors(torch.Tensor.contiguous, listed(out))
        self.launcher(config, dense_outputs[0] if isinstance(out, torch.Tensor) else dense_outputs or None, *dense)
        written, copies = [*listed(out), *self.written_by(args)], [*dense_outputs, *self.written_by(dense)]
        for given, copy in zip(written, copies, strict=True):
            if copy is not given:
                given.copy_(copy)

    def _config_for_copies(self, config: Config, given_key: Key, key: Key) -> Config:
        """`default` or `fits` may have chosen `config` for a layout that the launcher will not get."""
        if key == given_key:
            return config
        default = self.default_for(key)
        suits = default == self.default_for(given_key) and (self.fits is None or self.fits(config, key))
        return config if suits else default

    def _accepts(self, args: Sequence[Any]) -> bool:
        if self.infers_meta:
            return True
        try:
            self.meta(*args)
        except (ValueError, TypeError, RuntimeError, AssertionError):
            return False
        return self.unsupported is None or self.unsupported(*args) is None

    def record_config(self, config: Config, args: Sequence[Any]) -> Replay | None:
        """Run the launcher afresh with `config`, and return what later calls would replay, if they would."""
        device = device_of(arguments.tensors_in(args)[0])
        if device is None:
            return None
        with context_with(backend="triton", explains=False, choose_config=lambda op, key: config):
            plan = self._plan(args, device, current_context(), must_repeat=False)
            if plan.may_replay:
                self._record_replay(plan, args, device)
        return plan.replay

    def run_config(self, config: Config, args: Sequence[Any]) -> Any:
        """Run the kernels with `config`, whatever the backend and the tables say."""
        return self.bind_config(config)(args)

    def bind_config(self, config: Config) -> Callable[[Sequence[Any]], Any]:
        """A function that does `run_config`, and that replays as an ordinary call would when it is called again."""
        # The context is made once, so that entering it is not counted against a config that is being timed.
        with context_with(backend="triton", explains=False, choose_config=lambda op, key: config):
            variables = copy_context()
        return lambda args: variables.run(self.launch_kernels, args)


def _is_device_assert(error: BaseException | None) -> bool:
    # The stock interpreter wraps a plain AssertionError once for each nested call.
    while error is not None and not isinstance(error, DeviceAssertError) and type(error) is not AssertionError:
        error = error.__cause__
    return error is not None


def reload_tables() -> None:
    """Read the tuning tables again at the next call."""
    lookup.forget()
    for declared in registry.values():
        declared.forget_plans()
