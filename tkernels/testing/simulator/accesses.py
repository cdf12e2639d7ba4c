"""The simulator's checks of loads, stores and atomics.

Before each access, another program may take a turn. The access is then checked for bounds and alignment, and the bytes
that it writes are noted. Only then does Triton's interpreter perform it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tkernels.core.private.triton_internals import replaced
from tkernels.testing import memory
from tkernels.testing.private.interpreter_internals import Handle, builder
from tkernels.testing.simulator.scheduling import Scheduler


class AccessMethod(NamedTuple):
    """A method of the interpreter's builder that accesses memory."""

    kind: str  # Its name in messages and in `SimulatedLaunch.accesses`.
    pointer_position: int
    mask_position: int | None  # None if it takes no mask.


ACCESS_METHODS = {
    "create_masked_load": AccessMethod("load", pointer_position=0, mask_position=1),
    "create_masked_store": AccessMethod("store", pointer_position=0, mask_position=2),
    "create_atomic_rmw": AccessMethod("atomic", pointer_position=1, mask_position=3),
    "create_atomic_cas": AccessMethod("atomic_cas", pointer_position=0, mask_position=None),
}


@dataclass
class AccessChecks:
    """The checks for one launch, which may access `regions` and must fill `outputs`."""

    scheduler: Scheduler
    regions: list[memory.Region]
    outputs: list[memory.Output]

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Wrap each of the builder's accesses in the checks."""
        with ExitStack() as stack:
            for name, method in ACCESS_METHODS.items():
                checked = partial(self._access, method, getattr(builder, name))
                stack.enter_context(replaced(builder, name, checked))
            yield

    def _access(self, method: AccessMethod, perform: Callable[..., Any], *args: Any, **options: Any) -> Any:
        self.scheduler.count_step()
        self.scheduler.end_turn()

        pointers = args[method.pointer_position]
        width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        addresses = pointers.data.astype(np.int64)
        if method.mask_position is not None:
            mask = np.broadcast_to(args[method.mask_position].data, addresses.shape)
            addresses = addresses[mask.astype(bool)]
        addresses = addresses.ravel()

        self.scheduler.launch.accesses[method.kind] += addresses.size
        self._check_addresses(method.kind, addresses, width)
        if method.kind != "load":
            for output in self.outputs:
                output.note_store(addresses, width)

        if method.kind.startswith("atomic"):
            return self._in_random_lane_order(partial(perform, **options), args, pointers)
        return perform(*args, **options)

    def _check_addresses(self, kind: str, addresses: memory.Addresses, width: int) -> None:
        outside = memory.out_of_bounds(self.regions, addresses, width)
        if outside.size:
            raise self.scheduler.fault(f"{kind} out of bounds in {outside.size} lanes, the first at {outside[0]:#x}")
        if (addresses % width).any():
            raise self.scheduler.fault(f"misaligned {kind} of {width} bytes")

    def _in_random_lane_order(self, atomic: Callable[..., Any], args: tuple[Any, ...], pointers: Any) -> Any:
        """Perform an atomic with its lanes shuffled, because a GPU promises no order among them."""
        shape = pointers.data.shape
        generator = np.random.default_rng(self.scheduler.randomness.getrandbits(32))
        order = generator.permutation(pointers.data.size)

        def shuffled(arg: Any) -> Any:
            if not isinstance(arg, Handle):
                return arg
            return Handle(np.broadcast_to(arg.data, shape).ravel()[order], arg.dtype)

        previous = atomic(*map(shuffled, args))
        return Handle(previous.data[np.argsort(order)].reshape(shape), previous.dtype)
