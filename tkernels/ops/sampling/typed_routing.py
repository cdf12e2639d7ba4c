"""Sends a request of the typed sampler to the kernels, the CPU loops or the reference.

The choice is made here, above the op, because only the kernels need the op's padded buffers.

Each route takes `(request, graph, rules, seed_counts)`, and returns a `FlatSample`. `seed_counts` is the number of
seeds of each node type. Only the kernels use it, to size their buffers without reading the seeds.
"""

from tkernels.bridge import LeftToTorch
from tkernels.core.dispatch import Routes
from tkernels.ops.sampling.cpu import on_cpu
from tkernels.ops.sampling.gpu.shared_launches import MOST_IDS
from tkernels.ops.sampling.gpu.typed_buffers import make_plan, op_arguments, read_result
from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.reference import sampling_reference
from tkernels.ops.sampling.rules import FlatSample, Int64Array, Rules
from tkernels.ops.sampling.samples import Request
from tkernels.ops.sampling.typed_op import sample_typed_op

# With many types the worst case is far larger than a real sample, and room takes about 90 bytes for each edge. So at
# first a hop gets room for only this many edges. A sample that does not fit is drawn again, with more room.
FIRST_ROOM = 2**20
FIRST_ROOM_PER_SEED = 2**10
ROOM_GROWTH = 4
# `_draw_keys_kernel` keeps a draw in 33 bits.
_MOST_DEGREE = 2**33


def _on_kernels(request: Request, graph: Graph, rules: Rules, seed_counts: Int64Array) -> FlatSample:
    hops = len(rules.table)
    num_seeds = request.seeds.shape[0]
    if graph.edge_weight is not None:
        raise LeftToTorch("weighted sampling has no kernel")
    if not (hops and num_seeds and graph.num_edges):
        raise LeftToTorch("the sample has no edges")

    most_room = (MOST_IDS - num_seeds) // hops
    if most_room <= 0 or graph.max_degree > _MOST_DEGREE:
        raise LeftToTorch("the sample is too large for the kernels")

    room = max(FIRST_ROOM, FIRST_ROOM_PER_SEED * num_seeds)
    while True:
        plan = make_plan(request, rules, seed_counts, min(room, most_room))
        args = op_arguments(request, graph, rules, plan)
        sample = read_result(args, sample_typed_op.serve(*args), rules)
        if sample is not None:
            return sample
        if room >= most_room:
            raise LeftToTorch("the sample is too large for the kernels")
        del args  # Free these buffers before the larger ones are allocated.
        room *= ROOM_GROWTH


routes = Routes(
    name="sample_typed",
    reference=lambda request, graph, rules, seed_counts: sampling_reference.sample_by_rules(request, graph, rules),
    cpu=lambda request, graph, rules, seed_counts: on_cpu.sample_by_rules(request, graph, rules),
    kernels=_on_kernels,
)
