"""Records the distinct launches of one process: those of Triton's kernels, and the calls of ops.

A program may meet a new length at every step, so not every launch can be kept. After the first few of a kernel, one is
kept only if it is unlike the others in what can change the compiled code or the config.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tkernels.autotune.recording.outlines import Outline, Path, outline_of, with_numbers
from tkernels.autotune.recording.places import Place, place_in, place_of
from tkernels.autotune.recording.shapes_file import Launch, Recording
from tkernels.bridge.op import Op
from tkernels.core import keys
from tkernels.core.context import current_context
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.private.triton_mend import mended
from tkernels.core.processes.ledger import Ledger

if HAS_TRITON:
    from tkernels.core.private import compile_internals
    from tkernels.core.private.compile_internals import SeenLaunch

# A process keeps this many launches of a kernel if they differ in any integer, and then those that differ coarsely.
ALL_KEPT = 64
MOST_KEPT = 1024


@dataclass
class _Seen:
    """The launches of one kernel that have been kept, as exact and as coarse fingerprints."""

    exact: set[str] = field(default_factory=set)
    coarse: set[str] = field(default_factory=set)
    is_full: bool = False


class LaunchRecorder:
    """Writes each launch that it keeps into a ledger, as a small `Recording`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._seen: defaultdict[tuple[str, str], _Seen] = defaultdict(_Seen)
        self._scripts: set[str] = set()

    def note_call(self, op: Op, args: Sequence[Any]) -> None:
        module = "tkernels" if op.is_built_in else op.declared_launcher.__module__
        named = dict(zip(op.parameters.names_for(args), args, strict=True))
        launch = Launch(kind="op", name=self._name_of(place_in(module, op.name)), args=self._outlines(named))
        self._keep_if_new(launch, constexprs=())

    def note_launch(self, layers: "Sequence[SeenLaunch]") -> bool:
        """Keep the outermost of the layers that another process could find. Return False to be given inner ones."""
        if current_context().device is not None:  # An op's launcher makes it, and the op's call has been noted.
            return True

        jit_function = compile_internals.jit_function_of(layers[0].kernel)
        seen = next((layer for layer in layers if place_of(layer.kernel)), layers[-1])
        place = place_of(seen.kernel)
        if place is None:
            if seen.kernel is not jit_function:
                return False
            # It is recorded all the same, so that `tkernels compile` can say that it is missing.
            place = place_in(jit_function.fn.__module__, jit_function.fn.__qualname__)

        with suppress(Exception):  # A launch with bad arguments must go on to raise its own error.
            names = jit_function.arg_names
            args = dict(zip(names, seen.args, strict=False))
            launch = Launch(
                kind="kernel",
                name=self._name_of(place),
                args=self._outlines(args),
                kwargs=self._outlines({name: value for name, value in seen.kwargs.items() if name in names}),
                options=self._outlines({name: value for name, value in seen.kwargs.items() if name not in names}),
                derived=self._outlines(compile_internals.derived_constexprs(seen.kernel, args | seen.kwargs)),
                is_mended=mended.is_active,
                lacks_autotuner=layers[0].is_autotuned and not seen.is_autotuned,
            )
            self._keep_if_new(launch, compile_internals.constexpr_names(seen.kernel))
        return True

    def _outlines(self, values: Mapping[str, Any]) -> dict[str, Outline]:
        return {name: outline_of(value, self._name_of) for name, value in values.items()}

    def _name_of(self, place: Place) -> str:
        if place.is_script:
            self._scripts.add(place.module)
        return f"{place.module}:{place.name}"

    def _keep_if_new(self, launch: Launch, constexprs: Collection[str]) -> None:
        seen = self._seen[launch.kind, launch.name]
        exact = fingerprint(launch, constexprs, is_coarse=False)
        if seen.is_full or exact in seen.exact:
            return
        coarse = fingerprint(launch, constexprs, is_coarse=True)
        if len(seen.exact) >= ALL_KEPT and coarse in seen.coarse:
            return

        if len(seen.exact) >= MOST_KEPT:
            seen.is_full = True
            self._ledger.note(Recording(cut_short=[launch.name]))
        else:
            seen.exact.add(exact)
            seen.coarse.add(coarse)
            self._ledger.note(Recording(launches=[launch], scripts=sorted(self._scripts)))


def fingerprint(launch: Launch, constexprs: Collection[str], *, is_coarse: bool) -> str:
    """Text that is the same for launches that need the same compiled code.

    Of a float it holds only whether it is 0 or 1, which heuristics often ask. If `is_coarse`, it holds of an integer
    only its powers of two, and whether it is a multiple of 16. A constexpr is always exact.
    """

    def reduced(path: Path, number: Any) -> Any:
        if type(number) is not int:
            return number if float(number["float"]) in (0, 1) else "a float"
        if not is_coarse or abs(number) < 16:
            return number
        return number < 0, keys.bucket(abs(number)), (number - 1).bit_length(), number % 16 == 0

    arguments = {
        name: outline if name in constexprs else with_numbers(outline, reduced)
        for name, outline in launch.arguments.items()
    }
    return json.dumps([arguments, launch.options, launch.derived, launch.is_mended, launch.lacks_autotuner])
