"""What takes the place of `Autotuner.run`. It chooses once for each exact key, and after that only launches."""

from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tkernels.core.devices import Device, placement, real_gpu
from tkernels.core.op import reload_tables
from tkernels.core.optional_triton import HAS_TRITON
from tkernels.triton.calls import Call
from tkernels.triton.kernels import Autotuned, plain
from tkernels.triton.settings import Settings
from tkernels.triton.summary import Source, Summary

if HAS_TRITON:
    from tkernels.core import triton_internals
    from tkernels.triton.choosing import Chooser, OpenChecks

if TYPE_CHECKING:
    from tkernels.core.triton_internals import Run


def _device() -> Device | None:
    """Where Triton launches: on a stand-in if there is one, else on the current GPU, whichever has the tensors."""
    return placement.on_cpu or (real_gpu(torch.cuda.current_device()) if torch.cuda.is_initialized() else None)


class Server:
    def __init__(self, settings: Settings, summary: Summary) -> None:
        self.settings, self.summary = settings, summary
        self._kernels: dict[Any, Autotuned] = {}
        # For each exact key that is settled: what launches its calls, and where they are counted.
        self._chosen: dict[tuple[Any, ...], tuple[Run, MutableSequence[int], Source]] = {}
        self._unsettled: dict[tuple[Any, ...], OpenChecks] = {}

    def run(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # As Triton's own key, but with the device and every constexpr, and without making text of each dtype.
        kernel = self._kernels.get(tuner) or self._kernels.setdefault(tuner, Autotuned(tuner))
        named = dict(zip(tuner.arg_names, args), **kwargs)  # noqa: B905 (The keyword would cost 0.1 us.)
        dtypes = [getattr(value, "dtype", None) for value in named.values()]
        device = _device()
        exact = (tuner, device and device.model, *map(named.get, kernel.exact_names), *kwargs, *dtypes)
        try:
            chosen = self._chosen.get(exact)
        except TypeError:  # A constexpr is a list.
            exact = (tuner, *map(plain, exact[1:]))
            chosen = self._chosen.get(exact)
        if chosen is not None:
            run, calls, source = chosen
            try:
                launched = run(tuner, args, kwargs)
            except Exception as error:  # Triton also specialises on alignment, which may change what compiles.
                if source is Source.TRITON or not triton_internals.is_compile_error(error):
                    raise
            else:
                calls[source] += 1
                return launched
        return self._choose_and_run(Call(kernel, args, kwargs), device, exact)

    def _choose_and_run(self, call: Call, device: Device | None, exact: tuple[Any, ...]) -> Any:
        checks = self._unsettled.setdefault(exact, OpenChecks())
        served = Chooser(call, device, self.settings, self.summary, checks).serve()
        calls = self.summary.of(call.kernel.name).calls
        calls[served.source] += not call.kwargs.get("warmup")
        if served.is_final:
            self._chosen[exact] = served.run, calls, served.source
            self._unsettled.pop(exact, None)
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
