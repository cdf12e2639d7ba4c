"""Says in words what a kernel was compiled for, and how a new compile differs from the earlier ones."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from tkernels.core.private import compile_internals
from tkernels.core.private.compile_internals import Parameter
from tkernels.core.tables import lookup
from tkernels.triton.kernels import name_of, plain

# For each argument and option, what the compiled code assumes of it.
Specialisation: TypeAlias = dict[str, str]

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "debug")
_KERNEL = "the kernel"
_SUFFIX = ".specialisation"
_REJECTION = "rejection.txt"


def specialisation_of(source: Any, options: Any) -> Specialisation:
    """`options` is either what Triton's compiler was given, or the metadata of its result."""
    return {
        _KERNEL: name_of(source.fn.fn),
        **{parameter.name: _described(parameter) for parameter in compile_internals.parameters_of(source)},
        **{option: str(getattr(options, option, None)) for option in _OPTIONS},
        "the target": str(options.arch),
        "its source": f"version {source.fn.cache_key[:8]}",
        "Triton": lookup.triton_version(),
    }


def _described(parameter: Parameter) -> str:
    if parameter.kind == "constexpr":
        return str(plain(parameter.value))

    is_multiple = "tt.divisibility" in parameter.attributes
    if parameter.kind.startswith("*"):
        described = f"{'an aligned' if is_multiple else 'an unaligned'} pointer to {parameter.kind[1:]}"
        return f"{described} within 2 GiB" if "tt.pointer_range" in parameter.attributes else described
    if parameter.kind.startswith(("i", "u")) and parameter.kind != "u1":
        return f"an {parameter.kind} that is {'a' if is_multiple else 'no'} multiple of 16"
    return parameter.kind


def store(compiled: Any) -> None:
    """Note a compiled kernel's specialisation beside it in the cache. Triton's own files do not say it."""
    compile_internals.store_beside(compiled, _SUFFIX, json.dumps(specialisation_of(compiled.src, compiled.metadata)))


def stored(source: Any) -> Iterator[Specialisation]:
    for path in compile_internals.stored_beside(source, _SUFFIX):
        with suppress(OSError, ValueError):  # These only help to explain a compile.
            yield json.loads(path.read_bytes())


def store_rejection(specialisation: Specialisation, cause: str) -> None:
    """Note that the assembler has rejected a kernel. Triton keeps no trace of that, and so tries it at every start."""
    compile_internals.store_under(_key_of(specialisation), _REJECTION, cause)


def why_rejected(specialisation: Specialisation) -> str | None:
    return compile_internals.stored_under(_key_of(specialisation), _REJECTION)


def _key_of(specialisation: Specialisation) -> str:
    return hashlib.sha256(json.dumps(specialisation).encode()).hexdigest()


def what_is_new(new: Specialisation, earlier: Sequence[Specialisation]) -> str:
    """Name the differences from the most similar of the earlier compiles of this kernel."""
    folder = compile_internals.cache_folder()
    own = [other for other in earlier if other.get(_KERNEL) == new[_KERNEL]]
    if not own:
        return f"`tkernels compile` has put no variant of it in {folder}"

    def differences(other: Specialisation) -> list[str]:
        return [name for name in new if new[name] != other.get(name)]

    nearest = min(own, key=lambda other: len(differences(other)))
    if not differences(nearest):
        return (
            f"{folder} has it for these arguments, but Triton cannot use that: the folder has been moved, "
            "or Triton's settings or compiler differ"
        )
    return "; ".join(f"{name} is {new[name]}, and was {nearest.get(name, 'absent')}" for name in differences(nearest))
