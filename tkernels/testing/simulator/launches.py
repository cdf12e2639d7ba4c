"""The record that the simulator keeps of each launch."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.testing.grids import Grid, check_grid

if HAS_TRITON:
    from tkernels.core.private.triton_internals import bound_arguments


@dataclass
class SimulatedLaunch:
    """One `kernel[grid](*args, **kwargs)`."""

    kernel: Any
    grid: Grid
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The number of lanes that took part in each kind of access: `load`, `store`, `atomic` and `atomic_cas`.
    accesses: Counter[str] = field(default_factory=Counter)

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)

    @property
    def arguments(self) -> dict[str, Any]:
        """The kernel's parameters by name, and options such as `num_warps`."""
        return {**self.kwargs, **bound_arguments(self.kernel, self.args, self.kwargs)}


def launch_of(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SimulatedLaunch:
    """Describe a launch. Its grid, which may be given as a function, is checked and padded to three sizes."""
    launch = SimulatedLaunch(kernel, grid=(), args=args, kwargs=kwargs)
    sizes = grid(launch.arguments) if callable(grid) else grid
    launch.grid = (*sizes, 1, 1)[:3]
    check_grid(launch.name, launch.grid)
    return launch
