"""CUDA's random generators. torch's ops draw from the CPU's engine, so the numbers are not those of a GPU.

A CUDA generator's state is a seed and an offset. Libraries seed their kernels with these, and add to the offset.
"""

import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch

from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.testing.cuda.callers import returning
from tkernels.testing.cuda.tensors import GPU, is_cuda

if HAS_TRITON:
    from tkernels.core.private.triton_internals import replaced

_CpuGenerator = torch.Generator
_STATE = struct.Struct("QQ")
# CUDA's offsets are multiples of this.
_OFFSET_STEP = 4
# A generator can go back to this many of its states. Each takes 5 KB.
_MOST_STATES = 1024


class _CudaGenerator(_CpuGenerator):
    """A CPU generator with the interface of a CUDA one. The default one shares the engine of the CPU's default."""

    device = GPU

    def __new__(cls, engine: torch.Generator | None = None) -> Self:
        return super().__new__(cls)

    def __init__(self, engine: torch.Generator | None = None) -> None:
        self._shared_engine = engine
        self._offset = 0
        # The engine's state at each seed and offset that has been read.
        self._engine_states: dict[tuple[int, int], bytes] = {}

    @property
    def _engine(self) -> Any:
        return self._shared_engine or super()

    def manual_seed(self, seed: int) -> Self:
        self._engine.manual_seed(seed)
        self._offset = 0
        return self

    def initial_seed(self) -> int:
        return int(self._engine.initial_seed())

    def get_offset(self) -> int:
        """The offset moves on if torch has drawn numbers since it was last read."""
        now = bytes(self._engine.get_state().tolist())
        while self._engine_states.setdefault((self.initial_seed(), self._offset), now) != now:
            self._offset += _OFFSET_STEP
        if len(self._engine_states) > _MOST_STATES:
            del self._engine_states[next(iter(self._engine_states))]
        return self._offset

    def set_offset(self, offset: int) -> Self:
        self._offset = offset
        known = self._engine_states.get((self.initial_seed(), offset))
        if known is not None:
            self._engine.set_state(_as_tensor(known))
        return self

    def get_state(self) -> torch.Tensor:
        return _as_tensor(_STATE.pack(self.initial_seed(), self.get_offset()))

    def set_state(self, new_state: torch.Tensor) -> Self:
        seed, offset = _STATE.unpack(bytes(new_state.tolist()))
        if seed != self.initial_seed():
            self.manual_seed(seed)
        return self.set_offset(offset)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).cpu()


class _EitherGenerator(type):
    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return _CudaGenerator() if is_cuda(device) else _CpuGenerator(device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _CpuGenerator)


class Generator(metaclass=_EitherGenerator):
    """Stands in for `torch.Generator`."""


@contextmanager
def generators_served() -> Iterator[None]:
    """Give libraries `torch.Generator("cuda")`, and the GPU's default generator."""
    default = _CudaGenerator(torch.default_generator)

    def manual_seed(seed: int) -> None:
        default.manual_seed(int(seed))

    # torch gets these too, for `torch.manual_seed` and `torch.random.fork_rng`.
    functions = {
        "manual_seed": manual_seed,
        "manual_seed_all": manual_seed,
        "initial_seed": default.initial_seed,
        "get_rng_state": lambda device=None: default.get_state(),
        "get_rng_state_all": lambda: [default.get_state()],
        "set_rng_state": lambda new_state, device=None: default.set_state(new_state),
        "set_rng_state_all": lambda new_states: default.set_state(new_states[0]),
        "seed": returning(None),
    }
    with ExitStack() as stack:
        for name, made_up in functions.items():
            stack.enter_context(replaced(torch.cuda, name, made_up))
        stack.enter_context(replaced(torch.cuda, "default_generators", (default,)))
        stack.enter_context(replaced(torch, "Generator", Generator))
        yield
