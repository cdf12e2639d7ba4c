"""The options of `tkernels.triton.enable`, which the commands `run` and `tune` also set."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from tkernels.core.private.optional_triton import HAS_TRITON

OnMiss: TypeAlias = Literal["nearest", "tune", "error"]
OnCompile: TypeAlias = Literal["allow", "warn", "error"]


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

    def __post_init__(self) -> None:
        if self.on_miss not in get_args(OnMiss):
            raise ValueError(f"on_miss must be one of {', '.join(get_args(OnMiss))}, not {self.on_miss!r}")
        if self.on_compile not in get_args(OnCompile):
            raise ValueError(f"--on-compile must be one of {', '.join(get_args(OnCompile))}, not {self.on_compile!r}")
        _check_whole_number("budget", self.budget, least=1)
        _check_whole_number("seed", self.seed, least=0)
        if type(self.trust) is not bool:
            raise ValueError(f"trust must be True or False, not {self.trust!r}")
        if not HAS_TRITON:
            raise RuntimeError("tkernels.triton needs Triton, which is not installed; it is in the extra [triton]")


def _check_whole_number(name: str, value: object, *, least: int) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"the {name} must be a whole number from {least} up, not {value!r}")
