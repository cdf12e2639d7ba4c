"""The torch route of sampling, which every call takes that the Triton kernels do not.

This is where faster code for one device stands in for the reference. It must give the reference's bits (see `draws`),
in tensors of exactly the sample's size. It must check each seed, and each entry of `colptr` and `row` that it reads;
on meeting a bad one it can stop and call the reference, which raises the error that names it. The same goes for a
sample past the limit of `require_sample_fits`.
"""

from tkernels.cpu.vectors import suit_loops
from tkernels.ops.sampling import on_cpu as cpu
from tkernels.ops.sampling import sampling_reference
from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.samples import Hop, Request, Sample


def _suits_cpu_loops(graph: Graph, request: Request) -> bool:
    return suit_loops(graph.row, graph.colptr, request.seeds, request.seed_time)


def sample(graph: Graph, request: Request) -> Sample:
    result = cpu.sample(graph, request) if _suits_cpu_loops(graph, request) else None
    return result or sampling_reference.sample(graph, request)


def sample_hop(graph: Graph, request: Request, stream: int, first_position: int) -> Hop:
    """The request has one fanout, and its seeds are the frontier."""
    result = cpu.sample_hop(graph, request, stream, first_position) if _suits_cpu_loops(graph, request) else None
    return result or sampling_reference.sample_hop(graph, request, stream, first_position)
