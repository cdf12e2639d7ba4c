"""What `enable` and the commands `run` and `tune` can set."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from tkernels.core.private.optional_triton import HAS_TRITON

OnMiss: TypeAlias = Literal["nearest", "tune", "error"]


@dataclass(frozen=True)
class Settings:
    on_miss: OnMiss = "nearest"
    budget: int = 20
    storage: str | None = None
    seed: int = 0
    trust: bool = False
    # By `time.monotonic`, which the processes of a machine share. After it, `tune` acts as `nearest`.
    deadline: float = math.inf

    def __post_init__(self) -> None:
        if self.on_miss not in get_args(OnMiss):
            raise ValueError(f"on_miss must be one of {', '.join(get_args(OnMiss))}, not {self.on_miss!r}")
        for name, least in (("budget", 1), ("seed", 0)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise ValueError(f"the {name} must be a whole number from {least} up, not {value!r}")
        if type(self.trust) is not bool:
            raise ValueError(f"trust must be True or False, not {self.trust!r}")
        if not HAS_TRITON:
            raise RuntimeError("tkernels.triton needs Triton, which is not installed; it is in the extra [triton]")
