"""Streams, events and timing. A launch ends before it returns, so a wait only notes what it has waited for."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

# For each stream's number, the number of its latest launch that is known to have ended.
Progress = dict[int, int]

_numbers = itertools.count(1)
_launched: Progress = {}
_awaited_by_host: Progress = {}


def _advance(progress: Progress, other: Progress) -> None:
    for stream, launch in other.copy().items():
        progress[stream] = max(launch, progress.get(stream, 0))


def synchronize(device: object = None) -> None:
    _advance(_awaited_by_host, _launched)


class Stream(torch.Stream):
    """Stands in for `torch.cuda.Stream`."""

    cuda_stream = 0
    priority = 0
    device = torch.device("cuda", 0)
    __hash__ = object.__hash__

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(cls, device="cpu")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.number = next(_numbers)
        self.progress: Progress = {}

    def count_launch(self) -> Progress:
        """Number a launch on this stream. Return that number, with those of all the launches that it comes after."""
        _advance(self.progress, _awaited_by_host)
        self.progress[self.number] = _launched[self.number] = next(_numbers)
        return self.progress

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __enter__(self) -> Self:
        _entered.streams.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _entered.streams.pop()

    def query(self) -> bool:
        self.synchronize()  # The program learns that the work has ended.
        return True

    def synchronize(self) -> None:
        _advance(_awaited_by_host, self.progress)

    def wait_event(self, event: object) -> None:
        if isinstance(event, Event):
            _advance(self.progress, event.progress)

    def wait_stream(self, stream: object) -> None:
        if isinstance(stream, Stream):
            _advance(self.progress, stream.progress)

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event


class Event(torch.Event):
    """Stands in for `torch.cuda.Event`. Its times are the host's, and say nothing of a GPU."""

    cuda_event = 0
    _recorded_at: float | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(cls, device="cpu")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.progress: Progress = {}

    def record(self, stream: object = None) -> None:
        self.progress = (stream if isinstance(stream, Stream) else current_stream()).progress.copy()
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return float(1000 * (end_event._recorded_at - self._recorded_at))

    def query(self) -> bool:
        self.synchronize()
        return True

    def synchronize(self) -> None:
        _advance(_awaited_by_host, self.progress)

    def wait(self, stream: object = None) -> None:
        (stream if isinstance(stream, Stream) else current_stream()).wait_event(self)


DEFAULT_STREAM = Stream()


class _Entered(threading.local):
    """The streams that a thread has entered. The last is its current one."""

    def __init__(self) -> None:
        self.streams = [DEFAULT_STREAM]


_entered = _Entered()


def current_stream(device: object = None) -> Stream:
    return _entered.streams[-1]


def set_stream(stream: Stream | None) -> None:
    _entered.streams[-1] = stream or current_stream()


def stream_context(stream: Stream | None) -> Stream:
    return stream or current_stream()


def time_once(
    fn: Callable[[], object],
    warmup: object = None,
    rep: object = None,
    grad_to_none: object = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> float | list[float]:
    """Stands in for `triton.testing.do_bench`. One run shows a function's faults, and more would only take long."""
    start = time.perf_counter()
    synchronize()
    fn()
    synchronize()
    milliseconds = 1000 * (time.perf_counter() - start)
    if quantiles is not None:
        return milliseconds if len(quantiles) == 1 else [milliseconds] * len(quantiles)
    return [milliseconds] if return_mode == "all" else milliseconds
