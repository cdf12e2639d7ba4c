"""Watches all of a process's Triton kernels for `tkernels run` and `tkernels tune`, with or without an autotuner.

It adds each kernel's launches, and the time that it spends compiling and tuning, to the summary. For `--on-compile`, it
also warns of a compile, or refuses it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tkernels.core.private import compile_internals
from tkernels.core.private.compile_internals import Compile
from tkernels.core.private.pending_compiles import ForbiddenCompile
from tkernels.triton.ahead import specialisations
from tkernels.triton.ahead.specialisations import Specialisation
from tkernels.triton.kernels import name_of
from tkernels.triton.settings import OnCompile
from tkernels.triton.summary import ServingSummary, Work, tuning_now


@contextmanager
def watching(summary: ServingSummary, on_compile: OnCompile) -> Iterator[None]:
    watcher = _Watcher(summary, on_compile)
    with (
        compile_internals.compiles_watched(watcher.after_compile, watcher.on_miss),
        compile_internals.launches_counted(watcher.counter_for),
        compile_internals.tritons_trials_inside(lambda tuner: summary.tuning(name_of(tuner.base_fn))),
    ):
        yield


class _Watcher:
    def __init__(self, summary: ServingSummary, on_compile: OnCompile) -> None:
        self._summary = summary
        self._on_compile = on_compile
        # What each kernel has been compiled for in this process, or was found for in the cache.
        self._earlier: defaultdict[str, list[Specialisation]] = defaultdict(list)

    def counter_for(self, jit_function: Any) -> Callable[[], None]:
        # Inductor strips a kernel of its Python function when it sends it from one process to another.
        name = jit_function.__name__ if jit_function.fn is None else name_of(jit_function.fn)
        work = self._summary.of(name).work

        def count() -> None:
            if not tuning_now.depth:  # The launches of a trial are not the program's.
                work.counts[Work.LAUNCHES] += 1

        return count

    def after_compile(self, compile: Compile) -> None:
        name = name_of(compile.source.fn.fn)
        if not compile.was_cached:
            self._summary.add_compile(name, compile.seconds)
        if compile.compiled is not None and self._on_compile != "allow":
            self._earlier[name].append(specialisations.specialisation_of(compile.source, compile.compiled.metadata))

    def on_miss(self, source: Any, options: Any) -> None:
        if self._on_compile == "allow":
            return
        name = name_of(source.fn.fn)
        earlier = [*self._earlier[name], *specialisations.stored(source)]
        new = specialisations.specialisation_of(source, options)
        cause = specialisations.what_is_new(new, earlier)
        if self._on_compile == "warn":
            self._summary.warn(name, f"compiled at run time: {cause}")
            return

        kernel = self._summary.of(name)
        if rejection := specialisations.why_rejected(new):  # Triton's autotuner passes over it, with no compile.
            raise ForbiddenCompile(rejection)
        kernel.add(f"not compiled, because of --on-compile error: {cause}")
        kernel.work.counts[Work.REFUSED_COMPILES] += 1
        raise compile_internals.CompileRefused(f"{name} would be compiled at run time: {cause}")
