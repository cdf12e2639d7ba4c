"""Launch grids, as the simulator, the stand-in and the executor all see them."""

from collections.abc import Iterable

from tkernels.testing.memory import SimulationError

# The three sizes of a grid, or the three coordinates of a program in it.
Grid = tuple[int, ...]

_LIMITS = (2**31 - 1, 65_535, 65_535)


def check_grid(kernel_name: str, grid: Grid) -> None:
    """Refuse a grid that a GPU would refuse. Triton itself does not check."""
    if any(not 0 <= size <= limit for size, limit in zip(grid, _LIMITS, strict=True)):
        raise SimulationError(f"{kernel_name}: the grid {grid} exceeds a GPU's limits {_LIMITS}")


def three_coordinates(program: int | Grid) -> Grid:
    """Pad a program's coordinates with zeros. A bare number is the coordinate on axis 0."""
    if isinstance(program, Iterable):
        return (*program, 0, 0)[:3]
    return (program, 0, 0)
