"""The replacement for Triton's `Autotuner.run`. Every call of a `triton.autotune` kernel starts here.

1. `install` puts a `Server` in place.
2. `Server.run` builds the call's exact key. If a config has been chosen for that key, it launches it.
3. Otherwise `Server._choose_and_run` has `choosing.py` choose and launch a config, and remembers the choice.

The terms are defined in `__init__.py`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch

from tkernels.bridge.registry import reload_tables
from tkernels.core.devices import Device, placement, real_gpu
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.triton.calls import KernelCall
from tkernels.triton.kernels import Autotuned, plain
from tkernels.triton.settings import ServingSettings
from tkernels.triton.summary import ServingSummary, Source

if HAS_TRITON:
    from tkernels.core.private import triton_internals
    from tkernels.triton.choosing import CheckHistory, Chooser, Served
    from tkernels.triton.watching import watching

if TYPE_CHECKING:
    from tkernels.core.private.triton_internals import Run

ExactKey: TypeAlias = tuple[Any, ...]

_server: "Server | None" = None


# 1. Installing


def install(server: "Server | None") -> "Server | None":
    """Send every autotuned call to `server`, or back to Triton if it is None. Return the server that it replaces."""
    global _server
    previous = _server
    _server = server
    if server is not None or previous is not None:
        run = None if server is None else server.run
        triton_internals.put_autotuner_run(triton_internals.TABLES, run)
        reload_tables()
    return previous


@contextmanager
def serving(folder: Path, **settings: Any) -> Iterator[None]:
    """Serve one process of `tkernels run` or `tkernels tune` until it ends, and report into `folder`."""
    server = Server(ServingSettings(**settings), ServingSummary(folder))
    install(server)
    with watching(server.summary, server.settings.on_compile):
        yield


# What a server remembers


class _Chosen(NamedTuple):
    """The final choice for one exact key."""

    run: "Run"
    source: Source
    # The float arguments that were zero when the config was chosen. A zero can switch off a term, and hide a fault in
    # it. So the choice holds only while all of these are still zero.
    zero_floats: Sequence[str]


class _KernelState:
    """What has been chosen for one of Triton's autotuners. It is valid until that one's list of configs changes."""

    def __init__(self, tuner: Any, summary: ServingSummary) -> None:
        self.configs = tuner.configs
        self.config_count = len(tuner.configs)
        self.autotuned = Autotuned(tuner)
        self.exact_names = self.autotuned.exact_names
        self.tally = summary.of(self.autotuned.name).tally
        self.chosen: dict[ExactKey, _Chosen] = {}
        # For the exact keys that have no final choice yet.
        self.checks: dict[ExactKey, CheckHistory] = {}


class Server:
    """Gives each autotuned call its config, under one set of settings."""

    def __init__(self, settings: ServingSettings, summary: ServingSummary) -> None:
        self.settings = settings
        self.summary = summary
        self._states: WeakKeyDictionary[Any, _KernelState] = WeakKeyDictionary()

    # 2. Every call

    def run(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Launch a call of `tuner`, which is Triton's `Autotuner`. This is the hot path, so its steps are inline."""
        state = self._states.get(tuner)
        if state is None or state.configs is not tuner.configs or state.config_count != len(tuner.configs):
            state = _KernelState(tuner, self.summary)
            self._states[tuner] = state

        # The exact key is like Triton's own, but it adds the device, every constexpr and the names of the keywords.
        # It also holds the dtypes themselves, which is faster than turning them into text.
        named = dict(zip(tuner.arg_names, args), **kwargs)  # noqa: B905 (`strict=` would cost 0.1 us.)
        dtypes = [getattr(value, "dtype", None) for value in named.values()]
        device = _launch_device()
        model = None if device is None else device.model
        exact_key = (model, *map(named.get, state.exact_names), *kwargs, *dtypes)
        try:
            chosen = state.chosen.get(exact_key)
        except TypeError:  # An argument cannot be hashed, as when a constexpr is a list.
            exact_key = tuple(map(plain, exact_key))
            chosen = state.chosen.get(exact_key)

        if chosen is not None:
            run, source, zero_floats = chosen
            try:
                if not zero_floats or not any(map(named.get, zero_floats)):
                    launched = run(tuner, args, kwargs)
                    state.tally.counts[source] += 1
                    return launched
            except Exception as error:
                # Triton also specialises on alignment, so our config may fail to compile now. Then we choose again.
                if source is Source.TRITON or not triton_internals.is_compile_error(error):
                    raise
        return self._choose_and_run(state, exact_key, device, args, kwargs)

    # 3. A call whose exact key has no final choice

    def _choose_and_run(
        self,
        state: _KernelState,
        exact_key: ExactKey,
        device: Device | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        try:
            call = KernelCall(state.autotuned, args, kwargs)
        except Exception as error:
            # The kernel's pruning may need an argument that a library's wrapper of `Autotuner.run` adds. If the error
            # has another cause, Triton's autotuner raises it too.
            return self._leave_to_triton(state, exact_key, args, kwargs, cause=f"{type(error).__name__}: {error}")

        checks = state.checks.setdefault(exact_key, CheckHistory())
        served = Chooser(call, device, self.settings, self.summary, checks).serve()
        if not kwargs.get("warmup"):
            state.tally.counts[served.source] += 1
        if served.is_final:
            self._remember(state, exact_key, call, served)
        return served.launched

    def _remember(self, state: _KernelState, exact_key: ExactKey, call: KernelCall, served: "Served") -> None:
        zero_floats = [] if served.source is Source.TRITON else call.zero_floats()
        earlier = state.chosen.get(exact_key)
        if earlier is not None:
            # Keep only the floats that were zero both times. Otherwise two calls that take turns, each with its own
            # zeros, would be checked for ever.
            zero_floats = [name for name in zero_floats if name in earlier.zero_floats]
        state.chosen[exact_key] = _Chosen(served.run, served.source, zero_floats)
        state.checks.pop(exact_key, None)

    def _leave_to_triton(
        self, state: _KernelState, exact_key: ExactKey, args: tuple[Any, ...], kwargs: dict[str, Any], *, cause: str
    ) -> Any:
        run = triton_internals.run_without_tables
        launched = run(state.autotuned.tuner, args, kwargs)
        self.summary.warn(state.autotuned.name, f"Triton's own autotuner runs, as preparing the call raised {cause}")
        state.chosen[exact_key] = _Chosen(run, Source.TRITON, zero_floats=())
        state.tally.counts[Source.TRITON] += 1
        return launched


def _launch_device() -> Device | None:
    """Triton launches on a stand-in if there is one, and else on the current GPU, wherever the tensors are."""
    if placement.on_cpu is not None:
        return placement.on_cpu
    return real_gpu(torch.cuda.current_device()) if torch.cuda.is_initialized() else None
