"""Decides where the executor imitates the trials that Triton's autotuner makes at the first call of a key.

They matter only for a kernel that reads what it writes. Unless it names that argument in `reset_to_zero` or
`restore_value`, its first result on a GPU is that of many launches.
"""

from typing import Any
from weakref import WeakKeyDictionary

from tkernels.core.private import autotuner_internals
from tkernels.testing.executor.whole_process import Event, Reporter
from tkernels.triton.calls import has_own_memory, pointers
from tkernels.triton.trials.accesses import accesses_of
from tkernels.triton.trials.snapshot import overlap


class FirstCalls:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._seen: WeakKeyDictionary[Any, set[tuple[Any, ...]]] = WeakKeyDictionary()

    def needs_trial(self, tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        arguments = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
        key = autotuner_internals.key_of(tuner, arguments)
        seen = self._seen.setdefault(tuner, set())
        if key in seen or not autotuner_internals.is_tritons_own(tuner):
            return False

        if config.pre_hook is not None:
            config.pre_hook(arguments | config.all_kwargs())
        accesses = accesses_of(autotuner_internals.compile_config(tuner, config, args, kwargs))
        seen.add(key)
        if accesses.written is None or accesses.read is None:
            return True

        tensors = dict(pointer for name in arguments for pointer in pointers(name, arguments[name]))
        tensors = {name: tensor for name, tensor in tensors.items() if has_own_memory(tensor)}
        put_back = [tensors[name] for name in (*tuner.reset_to_zero, *tuner.restore_value) if name in tensors]
        read = [tensors[name] for name in accesses.read & tensors.keys()]
        updated = [
            name
            for name in sorted(accesses.written & tensors.keys())
            if any(overlap(tensors[name], other) for other in read)
            and not any(overlap(tensors[name], other) for other in put_back)
        ]
        if updated:
            self._reporter.add(Event.TRIAL, (tuner.base_fn.__name__, updated[0]))
        return bool(updated)
