"""What takes the place of `Autotuner.run`. It chooses once for each exact key, and after that only launches."""

import math
import time
from collections.abc import Iterable, Iterator, MutableSequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import torch

from tkernels.core import lookup
from tkernels.core.devices import Device, placement, real_gpu
from tkernels.core.op import reload_tables
from tkernels.core.optional_triton import HAS_TRITON
from tkernels.core.space import Config
from tkernels.core.torch_internals import break_graph, hidden_from_dynamo
from tkernels.triton.calls import Call
from tkernels.triton.summary import Source, Summary

if HAS_TRITON:
    from tkernels.core import triton_internals
    from tkernels.core.triton_internals import is_compile_error, run_config, run_without_tables

OnMiss: TypeAlias = Literal["nearest", "tune", "error"]


@dataclass(frozen=True)
class Settings:
    on_miss: OnMiss = "nearest"
    budget: int = 20
    storage: str | None = None
    seed: int = 0
    # By `time.monotonic`, which the processes of a machine share. After it, `tune` acts as `nearest`.
    deadline: float = math.inf

    def __post_init__(self) -> None:
        if self.on_miss not in get_args(OnMiss):
            raise ValueError(f"on_miss must be one of {', '.join(get_args(OnMiss))}, not {self.on_miss!r}")
        for name, least in (("budget", 1), ("seed", 0)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise ValueError(f"the {name} must be a whole number from {least} up, not {value!r}")
        if not HAS_TRITON:
            raise RuntimeError("tkernels.triton needs Triton, which is not installed; it is in the extra [triton]")


def _device() -> Device | None:
    """Where Triton launches: on a stand-in if there is one, else on the current GPU, whichever has the tensors."""
    return placement.on_cpu or (real_gpu(torch.cuda.current_device()) if torch.cuda.is_initialized() else None)


def _is_capturing() -> bool:
    with suppress(RuntimeError):  # There is no CUDA.
        return torch.cuda.is_current_stream_capturing()
    return False


def _exact_names(tuner: Any) -> list[str]:
    annotations = tuner.base_fn.__annotations__
    return [name for name in tuner.arg_names if name in tuner.keys or "constexpr" in str(annotations.get(name))]


def _run_first_viable(call: Call, candidates: Iterable[tuple[Config, Source]]) -> tuple[Any, Any, Source]:
    """What the launch returned, its `triton.Config` unless Triton chose it, and where that came from."""
    failed = []
    for stored, source in candidates:
        if stored not in failed and (config := call.live(stored)) is not None:
            try:
                return run_config(call.tuner, config, call.args, call.kwargs), config, source
            except Exception as error:
                if not is_compile_error(error):
                    raise
                failed.append(stored)
    return run_without_tables(call.tuner, call.args, call.kwargs), None, Source.TRITON


class Server:
    def __init__(self, settings: Settings, summary: Summary) -> None:
        self.settings, self.summary = settings, summary
        # For each exact key: its `triton.Config`, or None to leave it to Triton, and where its calls are counted.
        self._chosen: dict[tuple[Any, ...], tuple[Any, MutableSequence[int], Source]] = {}
        self._exact_names: dict[Any, list[str]] = {}

    def run(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # As Triton's own key, but with the device and every constexpr, and without making text of each dtype.
        names = self._exact_names.get(tuner) or self._exact_names.setdefault(tuner, _exact_names(tuner))
        named = dict(zip(tuner.arg_names, args), **kwargs)  # noqa: B905 (The keyword would cost 0.1 us.)
        dtypes = [getattr(value, "dtype", None) for value in named.values()]
        device = _device()
        exact = (tuner, device and device.model, *map(named.get, names), *kwargs, *dtypes)
        if (chosen := self._chosen.get(exact)) is not None:
            config, calls, source = chosen
            try:
                launched = (
                    run_config(tuner, config, args, kwargs) if config else run_without_tables(tuner, args, kwargs)
                )
            except Exception as error:  # Triton also specialises on alignment, which may change what compiles.
                if config is None or not is_compile_error(error):
                    raise
            else:
                calls[source] += 1
                return launched
        if kwargs.get("warmup"):  # It only compiles, and has no real tensors.
            return run_without_tables(tuner, args, kwargs)
        return self._choose_and_run(Call(tuner, args, kwargs), device, exact)

    def _choose_and_run(self, call: Call, device: Device | None, exact: tuple[Any, ...]) -> Any:
        is_capturing = _is_capturing()
        launched, config, source = _run_first_viable(call, self._candidates(call, device, is_capturing))
        calls = self.summary.of(call.kernel.name).calls
        calls[source] += 1
        if not is_capturing:  # A later call may then still be tuned.
            self._chosen[exact] = config, calls, source
        return launched

    def _candidates(self, call: Call, device: Device | None, is_capturing: bool) -> Iterator[tuple[Config, Source]]:
        """Best first. Each is made only if those before it were pruned or did not compile."""
        settings = self.settings
        stored = [*lookup.candidates(call.kernel, call.key, device.model)] if device else []
        own = [(choice.config, Source.ENTRY) for choice in stored if choice.source == "measured"]
        if settings.on_miss == "tune" and not is_capturing and time.monotonic() < settings.deadline:
            from tkernels.triton.tuning import tune

            if device and lookup.is_tuned(call.kernel, call.key, device.model, min(settings.budget, len(call.legal))):
                yield from own
            found = tune(call, device, settings, self.summary)
            yield from [(config, Source.ENTRY) for config in found] or own
            if not found:
                return
        yield from own
        if settings.on_miss == "error":
            lack = "its entry has no config that this call can use" if own else "it has no entry"
            where = device.model if device else "this device"
            raise RuntimeError(f"{call} is not tuned for {where}: {lack}; run `tkernels tune -- COMMAND`")
        yield from ((choice.config, Source.NEIGHBOUR) for choice in stored)
        if is_capturing and not triton_internals.has_cached_choice(call.tuner, call.arguments):
            yield from ((config, Source.CAPTURE) for config in call.legal)


_server: Server | None = None


@hidden_from_dynamo
def _run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    break_graph("tkernels.triton chooses a config")
    server = _server
    if server is None or len(tuner.configs) < 2:
        return run_without_tables(tuner, args, kwargs)
    return server.run(tuner, args, kwargs)


def install(server: Server | None) -> Server | None:
    """Returns the server that it replaces."""
    global _server
    previous, _server = _server, server
    if server or previous:
        triton_internals.put_autotuner_run(triton_internals.TABLES, _run if server else None)
        reload_tables()
    return previous


@contextmanager
def serving(folder: Path, **settings: Any) -> Iterator[None]:
    """What each process of `tkernels run` and `tkernels tune` stays in until it ends."""
    install(Server(Settings(**settings), Summary(folder)))
    yield
