"""Makes trial launches on the arguments of a program's call, and puts the arguments back afterwards.

It is used like this:

    with trials_of(call) as trials:
        trials.prepare(config)           # Compiles the config, and copies the arguments that it writes.
        with trials.launched(config):    # Puts the arguments back, and launches.
            ...                          # Here the outputs hold the config's result.
"""

import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from tkernels.core import keys
from tkernels.core.arguments import tensors_in
from tkernels.core.measuring import agreement
from tkernels.core.private import (
    autotuner_internals,
    pending_compiles,
    torch_internals,
    triton_internals,
)
from tkernels.core.private.compile_internals import CompileRefused
from tkernels.core.private.pending_compiles import PendingCompile
from tkernels.core.processes.forks import at_fork
from tkernels.core.space import Config
from tkernels.core.tables.table_files import Facts
from tkernels.triton.calls import KernelCall, has_own_memory, pointers
from tkernels.triton.kernels import ConfigItems, items_of
from tkernels.triton.trials.accesses import Accesses, accesses_of
from tkernels.triton.trials.compiling import ForkedCompiles
from tkernels.triton.trials.snapshot import SavedChunk, Snapshot, overlap
from tkernels.triton.trials.stack_limit import stack_limit_kept

# Only one call at a time runs trials, because the trials of two threads would distort each other's times.
_lock = threading.RLock()


def _renew_lock() -> None:
    """A thread that held the lock at a fork does not exist in the child, and so would never release it."""
    global _lock
    _lock = threading.RLock()


at_fork(after_in_child=_renew_lock)


class Finding(Exception):
    """Something that the trials have found out, as opposed to an error that the kernel raised."""


class CannotTry(Finding):
    """The trials cannot run, for a reason such as a lack of memory. No config is to blame."""


class ConfigFailed(Finding):
    """One config raised an error, when it was compiled or when it ran."""

    def __init__(self, config: Config, cause: str, *, is_compile_error: bool) -> None:
        super().__init__(cause)
        self.config = config
        self.is_compile_error = is_compile_error


class DeviceLost(RuntimeError):
    """The GPU has faulted, so every later call of CUDA in this process will fail."""


@contextmanager
def trials_of(call: KernelCall, fork_timeout: float | None = None) -> Iterator["Trials"]:
    """Allow trials in the block. However it ends, the arguments are then as they were, and their copies are freed.

    With a `fork_timeout`, configs are compiled in forks, each for at most that many seconds.
    """
    # A dispatch mode, such as that of selective checkpointing, would take our copies for the program's own ops.
    with _lock, torch_internals.without_dispatch_modes(), stack_limit_kept():
        trials = Trials(call, fork_timeout)
        trials.restore()  # This waits for the GPU, so that the fault of an earlier kernel is not blamed on a config.
        try:
            yield trials
        finally:
            trials._end()


class Trials:
    """The trials of one call. Get it from `trials_of`, and `prepare` each config before launching it."""

    def __init__(self, call: KernelCall, fork_timeout: float | None = None) -> None:
        self.call = call
        self.tensors = call.tensors
        _check_copyable(call)
        self.snapshot = Snapshot({})
        # The names of the tensors that any of the prepared configs writes or reads.
        self.written: set[str] = set()
        self.read: set[str] = set()
        self._accesses: dict[ConfigItems, Accesses] = {}
        # The hooks that the kernel's author gave to `triton.autotune`, and the arguments that they got last.
        self._pre_hook, self._post_hook = autotuner_internals.own_hooks(call.tuner)
        self._last_hook_arguments: dict[str, Any] | None = None
        self.compiles = ForkedCompiles(call.legal, self._plan_ahead, _one_line, fork_timeout)

    # Preparing

    def prepare(self, config: Config) -> Accesses:
        """Compile a config, copy the arguments that it will write, and return what it accesses. This is cached."""
        items = items_of(config)
        if items not in self._accesses:
            accesses = self._compile(config)
            self.restore()  # The config's hook may have written to an argument.
            self._note_accesses(accesses)
            self._copy(self.written)
            self._accesses[items] = accesses
        return self._accesses[items]

    def _compile(self, config: Config) -> Accesses:
        call = self.call
        if not autotuner_internals.is_tritons_own(call.tuner):
            return Accesses()  # A library's own wrapper of the kernel might launch when it is asked to compile.

        triton_config = call.triton_config(config)
        with self.blaming(config):
            self._run_config_hook(config)
            pending = self._pending_compile(config) if self.compiles.is_on else None
            if pending is not None and self.compiles.finish(pending):
                self.restore()
                self._run_config_hook(config)

            compiled = autotuner_internals.compile_config(call.tuner, triton_config, call.args, call.kwargs)
            cause = pending_compiles.why_forbidden(compiled)
            if cause is not None:
                raise ConfigFailed(config, cause, is_compile_error=True)
            return accesses_of(compiled)

    def _pending_compile(self, config: Config) -> PendingCompile | None:
        call = self.call
        return pending_compiles.pending_compile(call.tuner, call.triton_config(config), call.args, call.kwargs)

    def _plan_ahead(self, config: Config) -> PendingCompile | None:
        """The compile that another config needs. If its hook or a heuristic fails, its own trial will say so."""
        try:
            with self.blaming(config):
                self._run_config_hook(config)
                return self._pending_compile(config)
        except ConfigFailed:
            return None

    def forbid(self, config: Config, cause: str) -> None:
        """Keep this process from compiling a config for this call, as it has hung or crashed in another."""
        if self.call.is_legal(config) and autotuner_internals.is_tritons_own(self.call.tuner):
            pending = self._plan_ahead(config)
            if pending is not None:
                pending.forbid(cause)

    def _note_accesses(self, accesses: Accesses) -> None:
        tuner = self.call.tuner
        for name in self.tensors:
            is_reset = name in tuner.reset_to_zero  # The kernel adds to such an argument, so it reads and writes it.
            if accesses.written is None or name in accesses.written or name in tuner.restore_value or is_reset:
                self.written.add(name)
            if accesses.read is None or name in accesses.read or is_reset:
                self.read.add(name)

    def _copy(self, names: set[str]) -> None:
        try:
            self.snapshot.add({name: tensor for name, tensor in self.tensors.items() if name in names})
        except (RuntimeError, MemoryError) as error:
            raise CannotTry(f"there is no memory for copies of its arguments ({_one_line(error)})") from None

    # What the prepared configs do

    def outputs(self) -> list[SavedChunk]:
        """The chunks of the arguments that the configs write."""
        return [chunk for chunk in self.snapshot.chunks if chunk.name in self.written]

    def is_read(self, name: str) -> bool:
        """Whether a launch may read a tensor's memory, through this argument or another."""
        return any(overlap(self.tensors[name], self.tensors[other]) for other in self.read)

    def facts(self, config: Config) -> Facts:
        """The facts of the call as the program made it, for `Entry.trusted`."""
        self.restore()
        accesses = self.prepare(config)
        inputs = list(self.read)

        reads_through_addresses = accesses.is_compiled and accesses.read is None
        if accesses.writes_through_addresses or reads_through_addresses:
            # Any tensor of int64 may hold the addresses, which differ from run to run.
            inputs = [name for name in inputs if self.tensors[name].dtype != torch.int64]
        return self.call.facts(config, inputs)

    # Launching

    @contextmanager
    def launched(self, config: Config, replacements: Mapping[str, torch.Tensor] = {}) -> Iterator[None]:
        """Launch a config once on fresh arguments. Inside the block, the outputs hold its result.

        `replacements` take the place of the arguments with those names.
        """
        call = self.call
        positional = zip(call.tuner.arg_names, call.args, strict=False)
        args = tuple(replacements.get(name, value) for name, value in positional)
        kwargs = {name: replacements.get(name, value) for name, value in call.kwargs.items()}

        self.restore()
        with self.blaming(config):
            for chunk in self.outputs():
                if self._gets_poison(chunk):
                    agreement.poison(chunk.live)
            with self._between_hooks(config, self._run_hook_watched):
                autotuner_internals.run_config(call.tuner, call.triton_config(config), args, kwargs)
                self._wait()
                yield

    def start_of(self, chunk: SavedChunk) -> torch.Tensor:
        """What a chunk of an output holds just before `launched` launches."""
        if self._gets_poison(chunk):
            return agreement.poison(chunk.live.new_empty(())).expand_as(chunk.live)
        return chunk.saved

    def _gets_poison(self, chunk: SavedChunk) -> bool:
        """Whether a chunk is filled with a marker before a launch, so that the elements left unwritten show.

        Recycled memory may hold the right result of an earlier call, which would hide a config that skips work. But an
        output that the program has filled with one value holds no result, and a config may rely on that value.
        """
        return not chunk.is_filled and not self.is_read(chunk.name)

    def launcher(self, config: Config) -> Callable[[], None]:
        """Return a function to time, which does just what Triton's autotuner times.

        Call `launched` once before it, so that the arguments that the hooks write have been copied.
        """
        call = self.call
        triton_config = call.triton_config(config)

        def launch() -> None:
            with self._between_hooks(config, _run_hook):
                autotuner_internals.run_config(call.tuner, triton_config, call.args, call.kwargs)

        return launch

    @contextmanager
    def blaming(self, config: Config) -> Iterator[None]:
        """Turn an exception in the block into `ConfigFailed`, or into `CannotTry` if the machine is at fault."""
        try:
            yield
        except (Finding, DeviceLost):
            raise
        except Exception as error:
            cause = _one_line(error)
            release_frames(error)
            if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
                raise CannotTry(f"there is no memory for running {keys.describe(config)} ({cause})") from None
            if isinstance(error, (OSError, CompileRefused)):
                raise CannotTry(cause) from None
            raise ConfigFailed(config, cause, is_compile_error=triton_internals.is_compile_error(error)) from None

    # The hooks of the kernel's author

    def _hook_arguments(self, config: Config) -> dict[str, Any]:
        return self.call.arguments | dict(self.call.triton_config(config).all_kwargs())

    def _run_config_hook(self, config: Config) -> None:
        self._run_hook_watched(self.call.triton_config(config).pre_hook, self._hook_arguments(config))

    @contextmanager
    def _between_hooks(self, config: Config, run_hook: Callable[..., None]) -> Iterator[None]:
        arguments = self._hook_arguments(config)
        self._last_hook_arguments = arguments
        run_hook(self._pre_hook, arguments)
        try:
            yield
        except Exception as error:
            run_hook(self._post_hook, arguments, exception=error)
            raise
        run_hook(self._post_hook, arguments, exception=None)

    def _run_hook_watched(self, hook: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> None:
        """Run a hook, and copy each argument just before the hook writes to it."""

        def copy_overlapping_arguments(target: torch.Tensor) -> None:
            self._copy({name for name, tensor in self.tensors.items() if overlap(tensor, target)})

        if hook is not None:
            with _BeforeWrites(copy_overlapping_arguments):
                hook(*args, **kwargs)

    # Putting the arguments back

    def restore(self) -> None:
        """Wait for the GPU, and give the arguments their original contents."""
        self._wait()
        self.snapshot.restore()

    def _wait(self) -> None:
        """Wait for all streams, because a kernel's `do_bench` may use a stream of its own."""
        try:
            for device in {tensor.device for tensor in self.tensors.values() if tensor.is_cuda}:
                torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise DeviceLost(f"the GPU is unusable ({_one_line(error)})") from error

    def _end(self) -> None:
        try:
            self.compiles.close()
            if self._last_hook_arguments is not None:  # Triton also makes this call between its trials and the launch.
                self._run_hook_watched(self._pre_hook, self._last_hook_arguments, reset_only=True)
        finally:
            try:
                self.restore()
            finally:
                self.snapshot.chunks.clear()


class _BeforeWrites(torch_internals.TorchDispatchMode):
    """Calls `notify` with each tensor that a torch op is about to write in place."""

    def __init__(self, notify: Callable[[torch.Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._notify = notify

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in tensors_in(torch_internals.written_arguments(func, args, kwargs)):
            self._notify(tensor)
        return func(*args, **kwargs)


def _check_copyable(call: KernelCall) -> None:
    for argument, value in call.arguments.items():
        for name, pointer in pointers(argument, value):
            if not has_own_memory(pointer):
                raise CannotTry(f"{name} is a {type(pointer).__name__}, which cannot be copied as a tensor can")


def _run_hook(hook: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> None:
    if hook is not None:
        hook(*args, **kwargs)


def release_frames(error: BaseException | None) -> None:
    """Drop the tracebacks of an error and its causes.

    Triton's errors form cycles with their own frames, which would keep the call's tensors until the collector runs.
    """
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


def _one_line(error: Exception) -> str:
    # Imported here, so that serving from the tables does not load the autotuner.
    from tkernels.autotune.measuring.workers import one_line

    return one_line(error)
