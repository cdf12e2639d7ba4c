"""The plain sampler's kernels as a declared op, so that they can be tuned, checked and replayed.

The size of a sample depends on the data, so the op does not return the sample. It writes the sample into the start of
padded buffers that it is given, and returns the `totals` that `gpu.picking_kernels` describes. Bad input only sets the
`failed` flag among those. `gpu.sampling_buffers` builds the op's arguments from a request, and reads the sample back.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge
from tkernels.core.dispatch import Routes
from tkernels.core.space import Config
from tkernels.ops.numbering import numbering_kernels
from tkernels.ops.sampling.cpu import on_cpu
from tkernels.ops.sampling.gpu import sampling_tuning
from tkernels.ops.sampling.gpu.sampling_buffers import Buffers, GraphParts, GrowingBuffers, SamplePlan
from tkernels.ops.sampling.gpu.sampling_launches import SampleLauncher
from tkernels.ops.sampling.gpu.shared_launches import why_not_contiguous
from tkernels.ops.sampling.graph import unchecked_graph
from tkernels.ops.sampling.reference import sampling_reference
from tkernels.ops.sampling.samples import Request
from tkernels.shapes import TensorMeta

# What the op computes


def _meta(graph: Any, seeds: Tensor, seed_time: Any, random_seed: Tensor, plan: Any, *_: object) -> TensorMeta:
    """The shape of `totals`. There is nothing to check, because `op_arguments` builds every call."""
    # Each hop adds a total of edges and a total of nodes. A single hop numbers no nodes.
    hop_entries = 2 * len(plan.fanouts) if plan.single_hop_stream is None else 1
    return TensorMeta((4 + hop_entries,), torch.int64)


def emulate_op(
    sampler: Callable[..., Any],
    graph: Any,
    seeds: Tensor,
    seed_time: Any,
    random_seed: Tensor,
    plan: SamplePlan,
    buffers: Any,
    growing: GrowingBuffers | None,
) -> Tensor:
    """Write and return what the op would, but draw the sample with `sampler`, which is called as a route is."""
    results, running_totals = _draw_with(sampler, graph, seeds, seed_time, random_seed, plan)
    if growing is not None:
        growing.buffers = results
    for buffer, result in zip(buffers, results, strict=True):
        if buffer is not None:
            buffer[: len(result)] = result
    failed = 0
    return seeds.new_tensor([failed, 0, *running_totals])


def _draw_with(
    sampler: Callable[..., Any],
    graph: Any,
    seeds: Tensor,
    seed_time: Tensor | None,
    random_seed: Tensor,
    plan: SamplePlan,
) -> tuple[Buffers, list[int]]:
    """Turn the op's arguments back into a request, and draw it.

    Returns:
        The sample's tensors, and the running totals of its edges and of its nodes, alternately.
    """
    parts = GraphParts(*graph)
    whole_graph = unchecked_graph(**parts._asdict(), max_degree=len(parts.row))
    request = Request(
        seeds,
        tuple(plan.fanouts),
        int(random_seed),
        replace=plan.replace,
        disjoint=plan.disjoint,
        seed_time=seed_time,
        latest=plan.latest,
    )
    result = sampler(request, whole_graph, plan.single_hop_stream)

    if plan.single_hop_stream is not None:
        tensors = Buffers(nodes=result.counts, tree=None, src=result.neighbors, dst=None, edges=result.edges)
        return tensors, [0, len(seeds), len(result.edges)]

    running_totals = []
    edges = nodes = 0
    for new_edges, new_nodes in zip([0, *result.edges_per_hop], result.nodes_per_hop, strict=True):
        edges += new_edges
        nodes += new_nodes
        running_totals += [edges, nodes]
    return Buffers(result.nodes, result.tree, result.src, result.dst, result.edges), running_totals


# The launch


def _launch(
    config: Config,
    out: Tensor,
    graph: Sequence[Any],
    seeds: Tensor,
    seed_time: Tensor | None,
    random_seed: Tensor,
    plan: SamplePlan,
    buffers: Sequence[Tensor | None],
    growing: GrowingBuffers | None,
) -> None:
    launcher = SampleLauncher(
        config=config,
        totals=out,
        graph=GraphParts(*graph),
        seeds=seeds,
        seed_time=seed_time,
        random_seed=random_seed,
        plan=plan,
        buffers=Buffers(*buffers),
        grows=growing is not None,
    )
    launcher.launch_all_hops()
    if growing is not None:
        growing.buffers = launcher.buffers


# Routing and tuning. The key and the inputs are in `gpu.sampling_tuning`.

_WITHOUT_KERNELS = Routes(name="sample_neighbors", reference=sampling_reference.sample_plain, cpu=on_cpu.sample_plain)


def _bytes_moved(graph: Any, seeds: Tensor, seed_time: Any, random_seed: Tensor, plan: SamplePlan, *_: object) -> int:
    """The buffers can be many times the size of the sample, so this draws the sample to measure it.

    That is slow, but an ordinary call never asks.
    """
    results, running_totals = _draw_with(
        lambda *args: _WITHOUT_KERNELS.without_kernels(args), graph, seeds, seed_time, random_seed, plan
    )
    parts = GraphParts(*graph)
    expanded_nodes = running_totals[2 * len(plan.fanouts) - 1]  # Those that were known before the last hop.
    bytes_per_edge = parts.row.itemsize
    if parts.edge_ids is not None:
        bytes_per_edge += parts.edge_ids.itemsize

    read = seeds.nbytes + 2 * parts.colptr.itemsize * expanded_nodes + bytes_per_edge * len(results.edges)
    written: int = sum(result.nbytes for result in results if result is not None)
    return read + written


# The declaration

sample_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="sample_neighbors",
        meta=_meta,
        reference=partial(emulate_op, sampling_reference.sample_plain),
        mutates=["buffers"],
        unsupported=why_not_contiguous,
        fusable=True,
        space=numbering_kernels.SPACE,
        default=numbering_kernels.default_config,
        key=sampling_tuning.key_of,
        inputs=sampling_tuning.inputs_for,
        bytes_moved=_bytes_moved,
        examples=[
            {"layout": "shared", "times": "none", "edges": 2**20, "fanout": 8},
            {"layout": "trees", "times": "edge", "edges": 2**17, "fanout": 128},
        ],
    ),
)
