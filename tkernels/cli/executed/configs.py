"""Counts the configs that each autotuned kernel runs, and for `--configs all` runs and compares the rest."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tkernels.cli.executed.first_calls import FirstCalls
from tkernels.core import keys
from tkernels.core.private import autotuner_internals, compile_internals
from tkernels.core.space import Config
from tkernels.testing.executor import whole_process
from tkernels.testing.executor.whole_process import Event, Reporter
from tkernels.testing.private import launch_internals
from tkernels.triton.calls import KernelCall
from tkernels.triton.comparing import voting
from tkernels.triton.kernels import Autotuned
from tkernels.triton.trials.launches import CannotTry, ConfigFailed, Trials, trials_of


@contextmanager
def executing(
    folder: Path, target: str, model: str | None, allow_races: Sequence[str], all_configs: bool
) -> Iterator[None]:
    """Execute the kernels of one process of the command, and report into `folder`."""
    reporter = Reporter(folder, all_configs=all_configs)

    def before_call(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if all_configs:
            _compare_configs(KernelCall(Autotuned(tuner), args, kwargs), reporter)

    def after_launch(tuner: Any, config: Any, *, is_timed: bool) -> None:
        _count(tuner, config, reporter)
        if is_timed and all_configs:
            reporter.left_out(f"{tuner.base_fn.__name__}: a library's own tuner ran its configs, and none was compared")

    with (
        whole_process.executing(reporter, target, model, allow_races),
        launch_internals.autotuning_skipped(needs_trial=FirstCalls(reporter).needs_trial),
        launch_internals.autotuned_calls_observed(before_call, after_launch),
    ):
        yield


def _count(tuner: Any, config: Any, reporter: Reporter) -> None:
    function = tuner.base_fn
    reporter.add(Event.CONFIG, (f"{function.__module__}.{function.__name__}", len(tuner.configs), str(config)))


def _compare_configs(call: KernelCall, reporter: Reporter) -> None:
    """Run every config that Triton might pick for this call, and put the arguments back."""
    name = call.tuner.base_fn.__name__
    try:
        with trials_of(call) as trials:
            voters = [config for config in call.legal if _runs(trials, config, reporter)]
            wrong = voting.vote(trials, voters, fastest=None).wrong if len(voters) > 1 else []
    except (voting.NoVerdict, ConfigFailed) as finding:
        reporter.fault(f"{name}: its configs give different results: {finding}")
    except (voting.Incomparable, CannotTry) as reason:
        reporter.left_out(f"{name}: its configs were not compared, as {reason}")
    else:
        for config, output in wrong:
            reporter.fault(f"{name} with {keys.describe(config)}: {output} differs from that of most other configs")


def _runs(trials: Trials, config: Config, reporter: Reporter) -> bool:
    """Launch one config, and return whether it gave a result. A failure is reported."""
    call = trials.call
    described = f"{call.tuner.base_fn.__name__} with {keys.describe(config)}"
    problems = reporter.problems
    try:
        if trials.prepare(config).writes_through_addresses:
            raise CannotTry("it writes through addresses")
        with trials.launched(config):
            _count(call.tuner, call.triton_config(config), reporter)
            return True
    except ConfigFailed as failure:
        if reporter.problems > problems:  # The executor has reported the cause, but does not know the config.
            reporter.left_out(f"{described} gave no result to compare")
        elif not (failure.is_compile_error and _is_dropped_by_triton(call, config)):
            reporter.fault(f"{described}: {failure}")
        return False


def _is_dropped_by_triton(call: KernelCall, config: Config) -> bool:
    """Whether Triton's autotuner would pass over a config that does not compile. For most errors it raises."""
    with suppress(Exception):
        try:
            autotuner_internals.run_config(call.tuner, call.triton_config(config), call.args, call.kwargs)
        except compile_internals.NOT_VIABLE:
            return True
    return False
