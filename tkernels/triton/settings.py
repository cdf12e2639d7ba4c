"""The options of `tkernels.triton.enable`, which the commands `run` and `tune` also set."""

import math
import os
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from tkernels.core.private.optional_triton import HAS_TRITON

OnMiss: TypeAlias = Literal["nearest", "tune", "error"]
OnCompile: TypeAlias = Literal["allow", "warn", "error"]

_COMPILE_TIMEOUT = "TKERNELS_COMPILE_TIMEOUT"
_DEFAULT_COMPILE_SECONDS = 180.0
_MOST_COMPILE_SECONDS = 86400


def _compile_timeout() -> float:
    text = os.environ.get(_COMPILE_TIMEOUT)
    try:
        seconds = float(text) if text else _DEFAULT_COMPILE_SECONDS
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= _MOST_COMPILE_SECONDS:
        raise ValueError(f"{_COMPILE_TIMEOUT} must be from 0 to {_MOST_COMPILE_SECONDS} seconds, not {text!r}")
    return seconds


@dataclass(frozen=True, kw_only=True)
class ServingSettings:
    """The checked options. `tkernels.triton.enable` describes them."""

    on_miss: OnMiss = "nearest"
    budget: int = 20
    storage: str | None = None
    seed: int = 0
    trust: bool = False
    # After this time, `tune` acts as `nearest`. It is by `time.monotonic`, which the processes of a machine share.
    deadline: float = math.inf
    # Only `tkernels run` sets it.
    on_compile: OnCompile = "allow"
    # The most seconds for one compile while tuning. With 0, the program compiles in its own process, with no limit.
    compile_timeout: float = field(default_factory=_compile_timeout)

    @property
    def fork_timeout(self) -> float | None:
        """The time limit of a compile in a fork, or None if trials are to compile in the program's own process.

        A program that only serves is never forked.
        """
        forks = self.on_miss == "tune" and self.compile_timeout > 0
        return self.compile_timeout if forks else None

    def __post_init__(self) -> None:
        if self.on_miss not in get_args(OnMiss):
            raise ValueError(f"on_miss must be one of {', '.join(get_args(OnMiss))}, not {self.on_miss!r}")
        if self.on_compile not in get_args(OnCompile):
            raise ValueError(f"--on-compile must be one of {', '.join(get_args(OnCompile))}, not {self.on_compile!r}")
        if (self.on_miss, self.on_compile) == ("tune", "error"):
            raise ValueError("tuning has to compile, so --on-miss tune does not go with --on-compile error")
        _check_whole_number("budget", self.budget, least=1)
        _check_whole_number("seed", self.seed, least=0)
        if type(self.trust) is not bool:
            raise ValueError(f"trust must be True or False, not {self.trust!r}")
        if not HAS_TRITON:
            raise RuntimeError("tkernels.triton needs Triton, which is not installed; it is in the extra [triton]")


def _check_whole_number(name: str, value: object, *, least: int) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"the {name} must be a whole number from {least} up, not {value!r}")
