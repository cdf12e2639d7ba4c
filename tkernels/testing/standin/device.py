"""`standin` and `compile_for`, and the two objects behind them.

`StandIn` is the GPU that tkernels sees, and `_Driver` is the driver that Triton sees. Triton compiles each kernel as
usual, and the driver then hands the launch to the `StandIn`, which records it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from tkernels.core.context import backend
from tkernels.core.devices import Gpu, GpuRuntime, cpu_tensors_on
from tkernels.core.measuring.timers import Timer
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.shapes import TensorMeta
from tkernels.testing.cuda.answers import cuda_answered_by
from tkernels.testing.grids import Grid, check_grid
from tkernels.testing.standin import fake_libcuda
from tkernels.testing.standin.kernel_facts import KernelFacts, facts_of
from tkernels.testing.standin.targets import TARGETS, DescribingDriver

if HAS_TRITON:
    from tkernels.core.private.triton_internals import interprets, replaced
    from tkernels.testing.private import driver_internals, launch_internals


@dataclass(frozen=True)
class RecordedLaunch:
    """A launch as a GPU would have received it. `args` has a value for every parameter of the kernel, in order."""

    compiled: Any
    target: str
    grid: Grid
    gpu: int
    stream: int
    args: tuple[Any, ...]

    @property
    def name(self) -> str:
        return str(self.compiled.name)

    @property
    def arguments(self) -> dict[str, Any]:
        """The kernel's parameters by name, and `num_warps`."""
        named = dict(zip(self.compiled.src.fn.arg_names, self.args, strict=True))
        return {**named, "num_warps": self.compiled.metadata.num_warps}

    @property
    def facts(self) -> KernelFacts:
        return facts_of(self.compiled, self.target)


class StandIn(Gpu):
    """The device that `standin` yields. Set `current` and `streams` to imitate a switch of GPU or of stream."""

    runs_kernels = False

    def __init__(self, target: str, model: str, index: int, timer: Timer | None) -> None:
        def injected_timer(index: int) -> Timer:
            if timer is None:
                raise RuntimeError("a stand-in runs nothing, so it cannot be timed")
            return timer

        def current_gpu() -> int:
            return self.current

        def current_stream(index: int) -> int:
            return self.streams.get(index, 0)

        runtime = GpuRuntime(current_gpu, self._selected, current_stream, injected_timer)
        super().__init__(index, model, target, runtime)
        # The index of the current GPU, and the current stream of each GPU.
        self.current = 0
        self.streams: dict[int, int] = {}
        self.launches: list[RecordedLaunch] = []
        # The compiled kernels that were given made-up handles.
        self.loaded: list[Any] = []

    def launch(self, launch: RecordedLaunch) -> None:
        """Receive a launch from the driver."""
        self.launches.append(launch)

    @contextmanager
    def _selected(self, index: int) -> Iterator[None]:
        previous = self.current
        self.current = index
        try:
            yield
        finally:
            self.current = previous

    def empty(self, meta: TensorMeta, where: torch.device, *, scratch: bool = False) -> torch.Tensor:
        tensor = Gpu.empty(self, meta, where)
        # The host may read a 0-D output as a length, and no kernel will have written it.
        return tensor if meta.shape else tensor.zero_()


class _Driver(DescribingDriver):
    """The part of Triton's driver that compiling and launching use.

    Triton keeps each compiled kernel for the life of the process, under the current device of the driver. So drivers
    are cached too, and `installed` points one at the `StandIn` of the moment.
    """

    device: StandIn

    def __init__(self, target: str, real_launcher: bool, records: bool) -> None:
        super().__init__(target)
        self.records = records
        self._real_utils = None
        self._real_launcher = None
        if real_launcher:
            fake_libcuda.load()
            self._real_utils, self._real_launcher = driver_internals.cuda_launcher()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real_utils, name)

    def get_current_device(self) -> tuple["_Driver", int]:
        # Including the driver keeps our compiled kernels apart from those of other targets and of a real GPU.
        return self, self.device.current

    def get_current_stream(self, device: tuple["_Driver", int]) -> int:
        _, index = device
        return self.device.runtime.current_stream(index)

    def load_binary(self, *_: object) -> tuple[int, ...]:
        # These are made up. `registers` is not 0, because the launcher of a persistent kernel divides by it.
        module, function, registers, spills, max_threads = 1, 1, 32, 0, 1024
        return module, function, registers, spills, max_threads

    def unload_module(self, module: object) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        """Make the function through which Triton launches one compiled kernel."""
        pass_on: Callable[..., None] = self._real_launcher(source, metadata) if self._real_launcher else _do_nothing
        _, gpu = self.get_current_device()
        compiled = driver_internals.loaded_kernel(source)
        self.device.loaded.append(compiled)
        if not self.records:
            return pass_on

        def launch(*given: Any) -> None:
            grid, stream, args = driver_internals.split_launcher_arguments(given)
            args = driver_internals.with_last_constexprs(compiled, args)
            check_grid(compiled.name, grid)
            if gpu != self.device.current:
                raise RuntimeError(f"{compiled.name} was loaded on GPU {gpu}, but {self.device.current} is current")
            self.device.launch(RecordedLaunch(compiled, self.target, grid, gpu, stream, args))
            pass_on(*given)

        return launch


_cached_driver = cache(_Driver)


def _do_nothing(*_: object) -> None:
    pass


def check_target(target: str) -> None:
    """Raise ValueError unless `target` is one of `TARGETS`."""
    if target not in TARGETS:
        raise ValueError(f"the target must be one of {', '.join(TARGETS)}, not {target!r}")


@contextmanager
def installed(device: StandIn, *, real_launcher: bool = False, records: bool = True) -> Iterator[None]:
    """Make Triton launch on `device`, and make tkernels treat CPU tensors as if they were on it."""
    if not HAS_TRITON:
        raise RuntimeError("compiling a kernel needs Triton, which is not installed; it is in the extra [triton]")
    if interprets():
        raise RuntimeError("Triton cannot compile under TRITON_INTERPRET=1; unset it (`simulate` does not need it)")
    if real_launcher and TARGETS[device.arch].backend != "cuda":
        raise ValueError(f"the real launcher is that of CUDA, which {device.arch} does not use")

    driver = _cached_driver(device.arch, real_launcher, records)
    with (
        replaced(driver, "device", device),
        driver_internals.active_driver(driver),
        launch_internals.launches_restored(),
        launch_internals.autotuning_skipped(),
        cpu_tensors_on(device),
    ):
        try:
            yield
        finally:
            while device.loaded:
                driver_internals.forget_handles(device.loaded.pop())


@contextmanager
def standin(
    target: str = "sm_90",
    *,
    model: str | None = None,
    index: int = 0,
    real_launcher: bool = False,
    records: bool = True,
    timer: Timer | None = None,
) -> Iterator[StandIn]:
    """Treat CPU tensors as if they were on a GPU. Kernels are compiled and launched, but outputs stay unwritten.

    Args:
        target: One of `TARGETS`.
        model: The GPU model whose tuning tables apply.
        index: The GPU that the tensors are on. GPU 0 is the current one.
        real_launcher: Also pass each launch through Triton's C launcher into a fake libcuda. This needs a C compiler,
            and a machine that has no real GPU.
        records: Keep each launch in `.launches`. Turn it off to measure host time.
        timer: Supplies made-up times, to test code that measures.
    """
    check_target(target)
    device = StandIn(target, model or f"stand-in {target}", index, timer)
    with (
        installed(device, real_launcher=real_launcher, records=records),
        cuda_answered_by(target, counts_processors=records),
    ):
        yield device


def compile_for(target: str, call: Callable[..., object], *args: Any, **kwargs: Any) -> list[KernelFacts]:
    """Compile each kernel that `call(*args, **kwargs)` launches, just as on a real `target`, and return its facts."""
    with standin(target) as gpu, backend("triton"):
        call(*args, **kwargs)
    return [launch.facts for launch in gpu.launches]
