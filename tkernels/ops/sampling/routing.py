"""Sends a request of the plain sampler to the kernels, the CPU loops or the reference.

The choice is made here, above the op, because only the kernels need the op's padded buffers.

Each route takes `(request, graph, single_hop_stream=None)`, and returns a `Sample`. If it is given a stream of random
numbers, it draws only one hop from that stream, and returns a `Hop`.
"""

from tkernels.bridge import LeftToTorch
from tkernels.core.dispatch import Routes
from tkernels.ops.sampling.cpu import on_cpu
from tkernels.ops.sampling.gpu.sampling_buffers import op_arguments, read_result
from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.reference import sampling_reference
from tkernels.ops.sampling.samples import Hop, Request, Sample
from tkernels.ops.sampling.sampling_op import sample_op


def _on_kernels(request: Request, graph: Graph, single_hop_stream: int | None = None) -> Sample | Hop:
    if graph.edge_weight is not None:
        raise LeftToTorch("weighted sampling has no kernel")
    args = op_arguments(graph, request, single_hop_stream)
    if args is None:
        raise LeftToTorch("the sample has no edges, or too many seeds")

    totals = sample_op.serve(*args)
    result = read_result(args, totals, hops=len(request.fanouts))
    if result is not None:
        return result

    # The kernels gave up. If the input is bad, the reference raises an error that names the cause. If the sample was
    # only too large for the kernels, the reference draws it.
    from_reference: Sample | Hop = routes.run_reference(request, graph, single_hop_stream)
    return from_reference


routes = Routes(
    name="sample_neighbors",
    reference=sampling_reference.sample_plain,
    cpu=on_cpu.sample_plain,
    kernels=_on_kernels,
)
