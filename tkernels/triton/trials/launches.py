"""Launches that the program did not ask for, on the arguments of its call. They leave the program as they found it."""

import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from tkernels.core import keys
from tkernels.core.arguments import tensors_in
from tkernels.core.measuring import agreement
from tkernels.core.private import autotuner_internals, torch_internals, triton_internals
from tkernels.core.processes.forks import at_fork
from tkernels.core.space import Config
from tkernels.core.tables.table_files import Facts
from tkernels.triton.calls import Call, has_own_memory, pointers
from tkernels.triton.kernels import Items, items_of
from tkernels.triton.trials.accesses import Accesses, accesses_of
from tkernels.triton.trials.snapshot import Piece, Snapshot, overlap
from tkernels.triton.trials.stack_limit import stack_limit_kept

# One call at a time: the trials of two threads would be timed on top of each other.
_lock = threading.RLock()
at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))


class Finding(Exception):
    """Something that the trials found out, as opposed to an error of the kernel's."""


class CannotTry(Finding):
    """No config is to blame."""


class DeviceLost(RuntimeError):
    """After a device fault, every call of CUDA fails."""


class ConfigFailed(Finding):
    def __init__(self, config: Config, cause: str, is_compile_error: bool) -> None:
        super().__init__(cause)
        self.config, self.is_compile_error = config, is_compile_error


def release_frames(error: BaseException | None) -> None:
    """Triton's errors are held by their own frames, which would keep the call's tensors until the collector runs."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


def _described(error: Exception) -> str:
    from tkernels.autotune.measuring.workers import one_line

    return one_line(error)


class _BeforeWrites(torch_internals.TorchDispatchMode):
    """Tells `notify` of each tensor that a torch op is about to write in place."""

    def __init__(self, notify: Callable[[torch.Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._notify = notify

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in(torch_internals.written_arguments(func, args, kwargs or {})):
            self._notify(tensor)
        return func(*args, **(kwargs or {}))


class Trials:
    """Made by `trials_of`. A config must be `prepare`d before it is launched."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.tensors = call.tensors
        for name, value in (each for argument in call.arguments.items() for each in pointers(*argument)):
            if not has_own_memory(value):
                raise CannotTry(f"{name} is a {type(value).__name__}, which cannot be copied as a tensor can")
        self.snapshot = Snapshot({})
        # What the prepared configs do between them.
        self.written: set[str] = set()
        self.read: set[str] = set()
        self._accesses: dict[Items, Accesses] = {}
        self._before, self._after = autotuner_internals.own_hooks(call.tuner)
        self._last_launched: dict[str, Any] | None = None

    @contextmanager
    def blaming(self, config: Config) -> Iterator[None]:
        """Turns an exception in the block into `ConfigFailed`, or into `CannotTry` if the machine is at fault."""
        try:
            yield
        except (Finding, DeviceLost):
            raise
        except Exception as error:
            cause = _described(error)
            release_frames(error)
            if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
                raise CannotTry(f"there is no memory for running {keys.describe(config)} ({cause})") from None
            if isinstance(error, OSError):
                raise CannotTry(cause) from None
            raise ConfigFailed(config, cause, triton_internals.is_compile_error(error)) from None

    def _copy(self, names: set[str]) -> None:
        try:
            self.snapshot.add({name: tensor for name, tensor in self.tensors.items() if name in names})
        except (RuntimeError, MemoryError) as error:
            raise CannotTry(f"there is no memory for copies of its arguments ({_described(error)})") from None

    def _run_hook(self, hook: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> None:
        """Run a hook of the kernel's author, and first copy each argument that it writes."""

        def copy_arguments_under(target: torch.Tensor) -> None:
            self._copy({name for name, tensor in self.tensors.items() if overlap(tensor, target)})

        if hook is not None:
            with _BeforeWrites(copy_arguments_under):
                hook(*args, **kwargs)

    def _named(self, config: Config) -> dict[str, Any]:
        return self.call.arguments | dict(self.call.live(config).all_kwargs())

    def prepare(self, config: Config) -> Accesses:
        """Compile a config, and copy what it will write."""
        call, items = self.call, items_of(config)
        if items not in self._accesses:
            accesses = Accesses()
            if autotuner_internals.is_tritons_own(call.tuner):  # Any other wrapper might launch when asked to compile.
                live = call.live(config)
                with self.blaming(config):
                    self._run_hook(live.pre_hook, self._named(config))
                    accesses = accesses_of(autotuner_internals.compile_config(call.tuner, live, call.args, call.kwargs))
            self.restore()
            names = self.tensors.keys()
            self.written |= names if accesses.written is None else names & accesses.written
            self.written |= names & {*call.tuner.restore_value, *call.tuner.reset_to_zero}
            self.read |= names if accesses.read is None else names & {*accesses.read, *call.tuner.reset_to_zero}
            self._copy(self.written)
            self._accesses[items] = accesses
        return self._accesses[items]

    def is_read(self, name: str) -> bool:
        """Whether what an argument holds can affect a launch, under this name or another."""
        return any(overlap(self.tensors[name], self.tensors[other]) for other in self.read)

    def facts(self, config: Config) -> Facts:
        """Those of the call as the program made it."""
        self.restore()
        accesses = self.prepare(config)
        # Addresses differ from run to run, and any tensor of int64 may hold them.
        has_addresses = accesses.writes_through_addresses or (accesses.is_compiled and accesses.read is None)
        inputs = [name for name in self.read if not (has_addresses and self.tensors[name].dtype == torch.int64)]
        return self.call.facts(config, inputs)

    def outputs(self) -> list[Piece]:
        return [piece for piece in self.snapshot.arguments if piece.name in self.written]

    def _is_poisoned(self, piece: Piece) -> bool:
        """Recycled memory may hold the right result of an earlier call, which would hide a config that skips work.

        An output that the program has filled with one value holds no result, and a config may rely on that value.
        """
        return not piece.is_filled and not self.is_read(piece.name)

    def start_of(self, piece: Piece) -> torch.Tensor:
        """What an output holds when `launched` begins."""
        if self._is_poisoned(piece):
            return agreement.poison(piece.live.new_empty(())).expand_as(piece.live)
        return piece.saved

    @contextmanager
    def _between_hooks(self, config: Config, run_hook: Callable[..., None]) -> Iterator[None]:
        named = self._last_launched = self._named(config)
        run_hook(self._before, named)
        try:
            yield
        except Exception as error:
            run_hook(self._after, named, exception=error)
            raise
        run_hook(self._after, named, exception=None)

    @contextmanager
    def launched(self, config: Config, inputs: Mapping[str, torch.Tensor] = {}) -> Iterator[None]:
        """In the block, the outputs hold the result of one launch. `inputs` stand in for some arguments."""
        call = self.call
        args = tuple(inputs.get(name, value) for name, value in zip(call.tuner.arg_names, call.args, strict=False))
        kwargs = {name: inputs.get(name, value) for name, value in call.kwargs.items()}
        self.restore()
        with self.blaming(config):
            for piece in filter(self._is_poisoned, self.outputs()):
                agreement.poison(piece.live)
            with self._between_hooks(config, self._run_hook):
                autotuner_internals.run_config(call.tuner, call.live(config), args, kwargs)
                self._wait()
                yield

    def launcher(self, config: Config) -> Callable[[], None]:
        """A function to time, which does just what Triton's autotuner times. One `launched` must come before it."""
        call, live = self.call, self.call.live(config)

        def run_hook(hook: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> None:
            if hook is not None:
                hook(*args, **kwargs)

        def launch() -> None:
            with self._between_hooks(config, run_hook):
                autotuner_internals.run_config(call.tuner, live, call.args, call.kwargs)

        return launch

    def _wait(self) -> None:
        """For all streams, as a `do_bench` may use one of its own."""
        try:
            for device in {tensor.device for tensor in self.tensors.values() if tensor.is_cuda}:
                torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise DeviceLost(f"the GPU is unusable ({_described(error)})") from error

    def restore(self) -> None:
        self._wait()
        self.snapshot.restore()

    def _end(self) -> None:
        try:
            if self._last_launched is not None:  # As Triton does before the real launch.
                self._run_hook(self._before, self._last_launched, reset_only=True)
        finally:
            try:
                self.restore()
            finally:
                self.snapshot.arguments.clear()


@contextmanager
def trials_of(call: Call) -> Iterator[Trials]:
    """However the block ends, the arguments are then as they were, and their copies are freed."""
    # A mode, such as selective checkpointing's, would take the copies and comparisons for the program's own ops.
    with _lock, torch_internals.without_dispatch_modes(), stack_limit_kept():
        trials = Trials(call)
        trials.restore()  # A fault of an earlier kernel shows here, where no config gets the blame.
        try:
            yield trials
        finally:
            trials._end()
