"""What takes the place of `Autotuner.run`. It chooses once for each exact key, and after that only launches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from tkernels.bridge.registry import reload_tables
from tkernels.core.devices import Device, placement, real_gpu
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.triton.calls import Call
from tkernels.triton.kernels import Autotuned, plain
from tkernels.triton.settings import Settings
from tkernels.triton.summary import Source, Summary, warn

if HAS_TRITON:
    from tkernels.core.private import triton_internals
    from tkernels.triton.choosing import Chooser, OpenChecks

if TYPE_CHECKING:
    from tkernels.core.private.triton_internals import Run


def _device() -> Device | None:
    """Where Triton launches: on a stand-in if there is one, else on the current GPU, whichever has the tensors."""
    return placement.on_cpu or (real_gpu(torch.cuda.current_device()) if torch.cuda.is_initialized() else None)


class _Chosen(NamedTuple):
    run: "Run"
    source: Source
    # The float arguments that were zero when it was chosen. It holds for as long as they are.
    zeros: Sequence[str]


class _Choices:
    """One tuner's choices, for as long as it has the same list of configs."""

    def __init__(self, tuner: Any, summary: Summary) -> None:
        self.configs, self.count = tuner.configs, len(tuner.configs)
        self.kernel = Autotuned(tuner)
        self.calls = summary.of(self.kernel.name).calls
        # By exact key.
        self.chosen: dict[tuple[Any, ...], _Chosen] = {}
        self.unsettled: dict[tuple[Any, ...], OpenChecks] = {}


class Server:
    def __init__(self, settings: Settings, summary: Summary) -> None:
        self.settings, self.summary = settings, summary
        self._choices: WeakKeyDictionary[Any, _Choices] = WeakKeyDictionary()

    def run(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        choices = self._choices.get(tuner)
        if choices is None or choices.configs is not tuner.configs or choices.count != len(tuner.configs):
            choices = self._choices[tuner] = _Choices(tuner, self.summary)
        # As Triton's own key, but with the device and every constexpr, and without making text of each dtype.
        named = dict(zip(tuner.arg_names, args), **kwargs)  # noqa: B905 (The keyword would cost 0.1 us.)
        dtypes = [getattr(value, "dtype", None) for value in named.values()]
        device = _device()
        exact = (device and device.model, *map(named.get, choices.kernel.exact_names), *kwargs, *dtypes)
        try:
            chosen = choices.chosen.get(exact)
        except TypeError:  # A constexpr is a list.
            exact = tuple(map(plain, exact))
            chosen = choices.chosen.get(exact)
        if chosen is not None:
            run, source, zeros = chosen
            try:
                if not (zeros and any(map(named.get, zeros))):
                    launched = run(tuner, args, kwargs)
                    choices.calls[source] += 1
                    return launched
            except Exception as error:  # Triton also specialises on alignment, which may change what compiles.
                if source is Source.TRITON or not triton_internals.is_compile_error(error):
                    raise
        return self._choose_and_run(choices, args, kwargs, device, exact)

    def _choose_and_run(
        self,
        choices: _Choices,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        device: Device | None,
        exact: tuple[Any, ...],
    ) -> Any:
        try:
            call = Call(choices.kernel, args, kwargs)
        except Exception as error:
            # Its pruning may need what a wrapper of `Autotuner.run` adds. If that is not the cause, Triton raises too.
            cause = f"{type(error).__name__}: {error}"
            launched = triton_internals.run_without_tables(choices.kernel.tuner, args, kwargs)
            warn(
                self.summary, choices.kernel.name, f"Triton's own autotuner runs, as preparing the call raised {cause}"
            )
            choices.chosen[exact] = _Chosen(triton_internals.run_without_tables, Source.TRITON, ())
            choices.calls[Source.TRITON] += 1
            return launched
        checks = choices.unsettled.setdefault(exact, OpenChecks())
        served = Chooser(call, device, self.settings, self.summary, checks).serve()
        choices.calls[served.source] += not kwargs.get("warmup")
        if served.is_final:
            zeros = [] if served.source is Source.TRITON else call.zero_floats()
            if (earlier := choices.chosen.get(exact)) is not None:  # Calls that take turns are not checked for ever.
                zeros = [name for name in zeros if name in earlier.zeros]
            choices.chosen[exact] = _Chosen(served.run, served.source, zeros)
            choices.unsettled.pop(exact, None)
        return served.launched


_server: Server | None = None


def install(server: Server | None) -> Server | None:
    """Returns the server that it replaces."""
    global _server
    previous, _server = _server, server
    if server or previous:
        triton_internals.put_autotuner_run(triton_internals.TABLES, server.run if server else None)
        reload_tables()
    return previous


@contextmanager
def serving(folder: Path, **settings: Any) -> Iterator[None]:
    """What each process of `tkernels run` and `tkernels tune` stays in until it ends."""
    install(Server(Settings(**settings), Summary(folder)))
    yield
