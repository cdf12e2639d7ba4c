"""Picks the configs to compile: those that the tables can serve or check, and otherwise all that Triton would try."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from tkernels.bridge.op import Op
from tkernels.core import keys
from tkernels.core.space import Config
from tkernels.core.tables import lookup
from tkernels.triton.calls import KernelCall
from tkernels.triton.comparing.witnesses import witnesses_of
from tkernels.triton.entries import KernelEntries
from tkernels.triton.kernels import Autotuned, items_of

# The tables are also asked what they would serve at each of these sizes.
OTHER_SIZES = [2**power for power in range(4, 25)]


def of_op(op: Op, args: Sequence[Any], models: Sequence[str], arch: str) -> list[Config]:
    """The configs that a call could get on these GPU models, or on one that has no table."""
    key = op.key(*args)
    configs = [lookup.choose(op, key, model, arch).config for model in models or [arch]]
    if not op.is_built_in:  # A tuned config is checked against the default, which also serves if that check fails.
        configs.append(op.default_for(key))
    return configs


class AutotunedConfigs:
    """Picks the `triton.Config`s for the calls of autotuned kernels, on any of some GPU models."""

    def __init__(self, models: Sequence[str]) -> None:
        self._models = models
        self._autotuned: dict[Any, Autotuned] = {}
        self._at_other_sizes: dict[tuple[Any, str], list[Any]] = {}

    def __call__(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if tuner not in self._autotuned:
            self._autotuned[tuner] = Autotuned(tuner)
        try:
            call = KernelCall(self._autotuned[tuner], args, kwargs)
        except Exception:  # Its pruning may need an argument that a library's wrapper adds. No table serves it then.
            return list(tuner.configs)

        served = self._served(call)
        if not served:
            return [call.triton_config(config) for config in call.legal]

        memo = (tuner, keys.describe(call.key))
        if memo not in self._at_other_sizes:
            self._at_other_sizes[memo] = [config for other in _resized(call) for config in self._served(other)]
        configs = [*served, *self._at_other_sizes[memo], *self._of_neighbours(call)]
        return list({items_of(config.all_kwargs()): config for config in configs}.values())

    def _served(self, call: KernelCall) -> list[Any]:
        """The config that `choosing.py` would take on each model, and the witnesses that it would check it against."""
        configs = []
        for model in self._models:
            entries = KernelEntries(call, model)
            choices = chain(entries.own_choices(), entries.other_choices())
            if choice := next((choice for choice in choices if call.is_legal(choice.config)), None):
                configs += _with_witnesses(call, choice)
        return [call.triton_config(config) for config in configs]

    def _of_neighbours(self, call: KernelCall) -> list[Any]:
        """The winners of the keys that differ from the call's only in their sizes, and their witnesses."""
        configs = []
        for model in self._models:
            for choice in KernelEntries(call, model).winners_at_any_size():
                if call.is_legal(choice.config):
                    configs += _with_witnesses(call, choice)
        return [call.triton_config(config) for config in configs]


def _with_witnesses(call: KernelCall, choice: lookup.Choice) -> list[Config]:
    entry = choice.entry
    if entry is not None and entry.is_comparable is False:
        # Such an entry serves only the call that it was tuned on. Triton's autotuner takes any other.
        return [choice.config] if call.is_trusted(choice.config, entry, may_read_tensors=False) else call.legal
    return [choice.config, *witnesses_of(call, choice.config, call.agreed_in(entry), call.legal)]


def _resized(call: KernelCall) -> Iterator[KernelCall]:
    """The call with each size of its key changed in turn. Equal sizes change together, and keep their kind."""
    sizes = {
        name: size
        for name, size in call.exact_sizes().items()
        if keys.is_size(size) and name not in call.autotuned.constexprs
    }
    for size in set(sizes.values()):
        for other_size in OTHER_SIZES:
            new = {name: other_size + bool(size % 16) for name in sizes if sizes[name] == size}
            args = tuple(new.get(name, value) for name, value in zip(call.tuner.arg_names, call.args, strict=False))
            kwargs = {name: new.get(name, value) for name, value in call.kwargs.items()}
            with suppress(Exception):  # The kernel's pruning may refuse the size.
                yield KernelCall(call.autotuned, args, kwargs)
