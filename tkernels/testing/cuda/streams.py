"""Streams, events and timing. A launch ends before it returns, so there is never anything to wait for."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch


class Stream(torch.Stream):
    """Stands in for `torch.cuda.Stream`."""

    cuda_stream = 0
    priority = 0
    device = torch.device("cuda", 0)
    __hash__ = object.__hash__

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(cls, device="cpu")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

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
        return True

    def synchronize(self) -> None:
        pass

    def wait_event(self, event: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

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
        pass

    def record(self, stream: object = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return float(1000 * (end_event._recorded_at - self._recorded_at))

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def wait(self, stream: object = None) -> None:
        pass


DEFAULT_STREAM = Stream()


class _Entered(threading.local):
    """The streams that a thread has entered. The last is its current one."""

    def __init__(self) -> None:
        self.streams = [DEFAULT_STREAM]


_entered = _Entered()


def current_stream(device: object = None) -> Stream:
    return _entered.streams[-1]


def set_stream(stream: Stream) -> None:
    _entered.streams[-1] = stream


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
    fn()
    milliseconds = 1000 * (time.perf_counter() - start)
    if quantiles is not None:
        return milliseconds if len(quantiles) == 1 else [milliseconds] * len(quantiles)
    return [milliseconds] if return_mode == "all" else milliseconds
