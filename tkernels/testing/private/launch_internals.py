"""The private Triton APIs through which the test tools redirect launches, observe them, and skip autotuning."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from triton.compiler.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from tkernels.core.private.autotuner_internals import pruned_configs, run_config
from tkernels.core.private.compile_internals import NOT_VIABLE
from tkernels.core.private.torch_internals import hidden_from_dynamo
from tkernels.core.private.triton_internals import STAND_IN, autotuner_run, replaced

_unpatched_run = JITFunction.run


# Redirecting and observing launches


class _NotCompiled:
    """The result of `kernel.warmup` in the simulator. Any use of it raises, because nothing was compiled."""

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError(f"cannot be checked here: the simulator compiles nothing, so a kernel has no {name}")

    def __getitem__(self, grid: object) -> Any:
        return self.launcher


@contextmanager
def launches_sent_to(launch: Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]) -> Iterator[None]:
    """Turn every `kernel[grid](*args, **kwargs)` into `launch(kernel, grid, args, kwargs)`."""

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:
            return _NotCompiled()
        return launch(kernel, grid, args, kwargs)

    with replaced(JITFunction, "run", run), replaced(InterpretedFunction, "run", run):
        yield


@contextmanager
def launches_restored() -> Iterator[None]:
    """Undo an enclosing `launches_sent_to`."""
    with replaced(JITFunction, "run", _unpatched_run):
        yield


@contextmanager
def launches_checked(check: Callable[[str, dict[str, Any]], None]) -> Iterator[None]:
    """Call `check` with the name and the arguments of each kernel that is about to be launched through Triton's JIT."""
    real_run = JITFunction.run

    @hidden_from_dynamo
    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not warmup:
            check(kernel.__name__, dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
        return real_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    with replaced(JITFunction, "run", run):
        yield


@contextmanager
def launches_reported(report: Callable[[str], None]) -> Iterator[None]:
    """Call `report` with the name of each compiled kernel that is launched.

    This wraps the kernel's launcher. Triton's launch hooks are not used, because a hook changes the path of a launch.
    A launcher that was made before the block does not report, and one that was made inside it goes on reporting.
    """
    launcher_property = CompiledKernel.run

    def reporting_launcher(compiled: Any) -> Callable[..., Any]:
        run = launcher_property.fget(compiled)
        name = compiled.name

        def launch(*args: Any) -> Any:
            report(name)
            return run(*args)

        return launch

    with replaced(CompiledKernel, "run", property(reporting_launcher)):
        yield


@contextmanager
def autotuned_calls_observed(before_call: Callable[..., None], after_launch: Callable[..., None]) -> Iterator[None]:
    """Observe the calls of each `@triton.autotune` kernel that has a choice of configs. Use it inside a stand-in.

    `before_call` is given the tuner and the call's arguments. `after_launch` is given the tuner, a config that ran, and
    `is_timed`. Only a library's subclass of the tuner, with a `run` of its own, still times its configs.
    """
    real_run, real_bench = Autotuner.run, Autotuner._bench

    @hidden_from_dynamo
    def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(tuner.configs) < 2 or kwargs.get("warmup"):
            return real_run(tuner, *args, **kwargs)
        before_call(tuner, args, kwargs)
        launched = real_run(tuner, *args, **kwargs)
        after_launch(tuner, tuner.best_config, is_timed=False)
        return launched

    def bench(tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
        times = real_bench(tuner, *args, config=config, **kwargs)
        # Triton gives an infinite time to a config that is not viable, and so was never launched.
        if (times[0] if isinstance(times, (list, tuple)) else times) != float("inf"):
            after_launch(tuner, config, is_timed=True)
        return times

    with replaced(Autotuner, "run", run), replaced(Autotuner, "_bench", bench):
        yield


# Skipping autotuning


def first_viable(kernel: str, configs: Sequence[Any], run: Callable[[Any], Any]) -> Any:
    """Return `run(config)` for the first viable config. If none is viable, raise the error of the last."""
    for config in configs[:-1]:
        with suppress(*NOT_VIABLE):
            return run(config)
    return run(configs[-1])


def _run_as_trial(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Launch a config once, with the hooks that Triton's autotuner runs around its trials and after them."""
    arguments = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **config.all_kwargs()}
    tuner.pre_hook(arguments)
    try:
        run_config(tuner, config, args, kwargs)
    except Exception as error:
        tuner.post_hook(arguments, exception=error)
        raise
    tuner.post_hook(arguments, exception=None)
    tuner.pre_hook(arguments, reset_only=True)


@contextmanager
def autotuning_skipped(
    choose: Callable[..., Any] = first_viable, *, needs_trial: Callable[..., bool] = lambda *call: False
) -> Iterator[None]:
    """Run each `@triton.autotune` kernel with a config that `choose` picks. Nothing is timed or cached.

    Args:
        choose: Is given the kernel's name, its configs, and a function that launches the kernel with one config.
        needs_trial: Is given the tuner, the config, `args` and `kwargs`. It says whether to launch a trial first.
    """

    def run(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        configs = pruned_configs(tuner, args, kwargs) if len(tuner.configs) > 1 else list(tuner.configs)

        def launch(config: Any) -> Any:
            if len(configs) > 1 and not kwargs.get("warmup") and needs_trial(tuner, config, args, kwargs):
                _run_as_trial(tuner, config, args, kwargs)
            return run_config(tuner, config, args, kwargs)

        return choose(tuner.base_fn.__name__, configs, launch)

    with autotuner_run(STAND_IN, run):
        yield
