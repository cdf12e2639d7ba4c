"""The private APIs of Dynamo and Inductor through which `torch.compile` is made to work on the stand-in for CUDA."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
import torch.utils._triton
import triton

from tkernels.core.private.triton_internals import replaced

# Each patch is an owner, the name of its attribute, and the new value.
Patches = list[tuple[object, str, object]]
# Is given the name of a library's autotuned kernel that Inductor has taken over, and its number of configs.
RanFirstConfig = Callable[[str, int], None]


def _dynamo_tensors(module: Any) -> Patches:
    """Have a traced library take its path for a GPU. Here every CPU tensor counts as on the GPU."""

    def seen_device(tensor: Any, tx: Any) -> torch.device:
        is_library = tx.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "tkernels")
        return torch.device("cuda", 0) if is_library and tensor.device.type == "cpu" else tensor.device

    def device(tensor: Any, tx: Any) -> Any:
        return tensor.device and module.ConstantVariable.create(seen_device(tensor, tx))

    def is_cuda(tensor: Any, tx: Any) -> Any:
        return tensor.device and module.ConstantVariable.create(seen_device(tensor, tx).type == "cuda")

    variable = module.TensorVariable
    return [(variable, "method_attr_device", device), (variable, "method_attr_is_cuda", is_cuda)]


def _dynamo_devices(module: Any) -> Patches:
    return [(module.CpuInterface, "raise_if_triton_unavailable", staticmethod(lambda device=None: None))]


def _inductor_settings(config: Any) -> Patches:
    """Have Inductor write Triton for CPU tensors, compile it in this process, and keep its results to this run.

    Each is forced as if by an environment variable, because a setting that is assigned holds only on one thread.
    """
    settings = {"cpu_backend": "triton", "compile_threads": 1, "fx_graph_cache": False, "autotune_local_cache": False}
    return [(config._config[name], "env_value_force", value) for name, value in settings.items()]


def _inductor_drivers(module: Any) -> Patches:
    patches: Patches = [(module, "set_driver_to_cpu", lambda: None), (module, "set_driver_to_gpu", lambda: None)]
    # Newer versions of torch check a launch's keyword arguments against the options of its tensors' backend.
    if real_options := getattr(module, "get_backend_options_for_target", None):

        def options_of_gpu(cpu: object, *args: Any, **kwargs: Any) -> Any:
            return real_options(triton.runtime.driver.active.get_current_target(), *args, **kwargs)

        patches.append((module, "get_backend_options_for_target", options_of_gpu))
    return patches


def _inductor_kernels(module: Any, ran_first_config: RanFirstConfig) -> Patches:
    """Compile Inductor's kernels for the stand-in GPU, each with its first config. Nothing can be timed."""
    real_precompile = module.CachingAutotuner.precompile

    def precompile(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if tuner.configs and len(tuner.configs) > 1:
            if tuner.custom_kernel:
                ran_first_config(tuner.fn.__name__, len(tuner.configs))
            tuner.configs = tuner.configs[:1]
        return real_precompile(tuner, *args, **kwargs)

    return [
        (module, "GPUTarget", lambda *cpu: triton.runtime.driver.active.get_current_target()),
        (module.CachingAutotuner, "precompile", precompile),
    ]


class _AfterImport:
    """An import hook that calls a function with a module once that has loaded. The compiler takes seconds to import."""

    def __init__(self, callbacks: dict[str, Callable[[Any], None]]) -> None:
        self._callbacks = callbacks

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._callbacks else None
        if spec is not None:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_and_call(module: ModuleType) -> None:
                load(module)
                self._callbacks[name](module)

            loader.exec_module = load_and_call
        return spec


@contextmanager
def compiler_adapted(ran_first_config: RanFirstConfig) -> Iterator[None]:
    """Make `torch.compile` trace Triton's launches, and write Triton kernels that the stand-in GPU then runs."""
    patches_by_module: dict[str, Callable[[Any], Patches]] = {
        "torch._dynamo.variables.tensor": _dynamo_tensors,
        "torch._dynamo.device_interface": _dynamo_devices,
        "torch._inductor.config": _inductor_settings,
        "torch._inductor.runtime.triton_helpers": _inductor_drivers,
        "torch._inductor.runtime.triton_heuristics": partial(_inductor_kernels, ran_first_config=ran_first_config),
    }
    with ExitStack() as stack:

        def adapt(module: ModuleType) -> None:
            for patch in patches_by_module[module.__name__](module):
                stack.enter_context(replaced(*patch))

        for name in patches_by_module.keys() & sys.modules.keys():
            adapt(sys.modules[name])
        hook = _AfterImport(dict.fromkeys(patches_by_module, adapt))
        sys.meta_path.insert(0, hook)
        stack.callback(sys.meta_path.remove, hook)
        stack.enter_context(replaced(torch.utils._triton, "has_triton", lambda: True))
        yield
