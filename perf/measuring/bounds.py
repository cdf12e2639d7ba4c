"""A case's bound on paper, from the counted work of its compiled kernels. It needs no GPU, and is not a time."""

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


def _has_executor() -> bool:
    """It needs a C compiler, which timing the CPU path does not."""
    try:
        native.library()
    except RuntimeError:
        return False
    return True


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides and alignment, which `Tensor.cpu` does not keep."""
    storage = tensor.untyped_storage().cpu()
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def bound_of(case: Case, target: str = "sm_90", model: str = "") -> Bound | None:
    """With the configs that the tables give the GPU `model`. None where the kernels cannot be run for `target`."""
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
    strict, lenient = (least_cycles(launches, bytes_moved, CHIPS[target], lenient=each) for each in (False, True))
    limit = max(strict, key=strict.__getitem__)
    return Bound(
        target=target,
        ratio=round(strict[limit] / strict["memory"], 2),
        lenient_ratio=round(max(lenient.values()) / lenient["memory"], 2),
        limit=limit,
    )


def describe_bound(bound: Bound) -> str:
    ratios = f"{bound.ratio:.2f} [{bound.lenient_ratio:.2f}]"
    return f"bound on paper for {bound.target}: {ratios} of memory time, limited by {bound.limit}"
