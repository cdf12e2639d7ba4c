"""Computes a case's bound on paper: the least that its kernels could take, from a count of their work.

The executor runs the compiled kernels on the CPU to count that work. So a bound needs no GPU, and is not a measurement.
"""

import torch

from tkernels.autotune.estimating.counting import Work, work_of
from tkernels.autotune.estimating.on_paper import CHIPS, least_cycles
from tkernels.core.arguments import map_tensors
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.tables import lookup
from tkernels.perf.results import Bound
from tkernels.perf.workloads.cases import Case
from tkernels.testing.executor.ptx import native

LEGEND = (
    "A bound on paper is counted from the compiled code, not measured. It is a multiple of the time that the GPU's "
    "memory needs for the workload's bytes, by a strict [and a lenient] model of the caches. 1 is the best."
)


def bound_of(case: Case, target: str = "sm_90", model: str = "") -> Bound | None:
    """Return the bound for the architecture `target`, with the configs that the tables give the GPU `model`.

    It is None if the kernels cannot be executed for `target` here, or if the case has no work for them.
    """
    if not HAS_TRITON or target not in CHIPS or not _has_executor():
        return None

    launches: list[Work] = []
    bytes_moved = 0
    for op, args in case.op_calls():
        config = lookup.choose(op, op.key(*args), model, target).config
        try:
            launches += work_of(op, map_tensors(_on_cpu, args), config, target)
        except NotImplementedError:
            return None
        bytes_moved += op.bytes_moved(*args)
    if not launches or not bytes_moved:
        return None

    # Each maps a resource, such as "memory" or "issue", to the cycles that it needs. The busiest one sets the bound.
    strict = least_cycles(launches, bytes_moved, CHIPS[target], lenient=False)
    lenient = least_cycles(launches, bytes_moved, CHIPS[target], lenient=True)
    limit = max(strict, key=lambda resource: strict[resource])
    return Bound(
        target=target,
        ratio=round(strict[limit] / strict["memory"], 2),
        lenient_ratio=round(max(lenient.values()) / lenient["memory"], 2),
        limit=limit,
    )


def _has_executor() -> bool:
    """The executor needs a C compiler. The rest of the benchmark must run without one."""
    try:
        native.library()
    except RuntimeError:
        return False
    return True


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """Move a tensor to the CPU with its strides and alignment, which `Tensor.cpu` does not keep."""
    storage = tensor.untyped_storage().cpu()
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
