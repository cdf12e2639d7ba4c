"""The typed sampler's kernels as a declared op, so that they can be tuned, checked and replayed.

The op writes a sample into the start of padded buffers that it is given. It returns the sample's `sizes`: a flag that
is set if the sample did not fit, and then the `node_counts` and `edge_counts` of a `FlatSample`. `gpu.typed_buffers`
builds the op's arguments from a request, and reads the sample back.

The kernels check no values. They trust the graph, which a `TypedGraph` built, and the seeds, which `sample_typed`
checked.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels import bridge
from tkernels.core.dispatch import Routes
from tkernels.core.space import Config
from tkernels.ops.numbering import numbering_kernels
from tkernels.ops.sampling.cpu import on_cpu
from tkernels.ops.sampling.gpu import typed_tuning
from tkernels.ops.sampling.gpu.shared_launches import why_not_contiguous
from tkernels.ops.sampling.gpu.typed_buffers import PADDING_KEY, RuleVectors, TypedBuffers, TypedGraphParts, TypedPlan
from tkernels.ops.sampling.gpu.typed_launches import TypedLauncher
from tkernels.ops.sampling.graph import Graph, unchecked_graph
from tkernels.ops.sampling.hiding import Hidden
from tkernels.ops.sampling.reference import sampling_reference
from tkernels.ops.sampling.rules import FIELDS, TARGET, FlatSample, Rules
from tkernels.ops.sampling.samples import Request
from tkernels.shapes import TensorMeta

# What the op computes


def _meta(graph: Any, seeds: Tensor, seed_time: Any, random_seed: Tensor, rules: Any, plan: Any, _: Any) -> TensorMeta:
    """The shape of `sizes`. There is nothing to check, because `op_arguments` builds every call."""
    vectors = RuleVectors(*rules)
    hops = len(plan.edges)
    node_types = vectors.first_nodes.shape[0] - 1
    edge_counts = vectors.source.shape[0]  # One for each rule.
    return TensorMeta((1 + (hops + 1) * node_types + edge_counts,), torch.int64)


def _reference(*args: Any) -> Tensor:
    """The op in plain torch, which is the oracle of the checks."""
    *inputs, buffers = args
    return _write_sample(sampling_reference.sample_by_rules(*_request_from(*inputs)), buffers)


def emulate_op(sampler: Callable[..., FlatSample], *args: Any) -> Tensor:
    """Write and return what the op would, but draw the sample with `sampler`, which is called as a route is."""
    *inputs, buffers = args
    request, graph, rules = _request_from(*inputs)
    seed_counts, _ = np.histogram(request.seeds.tolist(), bins=rules.first_nodes - 0.5)
    return _write_sample(sampler(request, graph, rules, seed_counts), buffers)


def _request_from(
    graph: Any, seeds: Tensor, seed_time: Tensor | None, random_seed: Tensor, rules: Any, plan: TypedPlan
) -> tuple[Request, Graph, Rules]:
    """Turn the op's arguments back into what they were built from."""
    parts = TypedGraphParts(*graph)
    whole_graph = unchecked_graph(
        parts.colptr, parts.row, plan.num_nodes, max_degree=0, edge_ids=parts.edge_ids, edge_time=parts.edge_time
    )

    hidden = None
    if parts.hidden_keys is not None:
        hidden = Hidden(parts.hidden_keys[parts.hidden_keys != PADDING_KEY], plan.tree_stride)
    request = Request(
        seeds,
        fanouts=(),
        random_seed=int(random_seed),
        replace=plan.replace,
        disjoint=plan.disjoint,
        seed_time=seed_time,
        latest=plan.latest,
        hidden=hidden,
    )

    first_nodes, *fields = rules
    table = np.array(torch.stack(fields, 1).tolist(), np.int64).reshape(len(plan.edges), -1, FIELDS)
    return request, whole_graph, Rules(np.array(first_nodes.tolist(), np.int64), table)


def _write_sample(sample: FlatSample, buffers: Sequence[Any]) -> Tensor:
    for buffer, result in zip(buffers, sample.tensors(), strict=True):
        if result is not None:
            buffer[: len(result)] = result
    failed = 0
    return sample.nodes.new_tensor([failed, *sample.node_counts.flat, *sample.edge_counts.flat])


# The launch


def _launch(
    config: Config,
    out: Tensor,
    graph: Sequence[Any],
    seeds: Tensor,
    seed_time: Tensor | None,
    random_seed: Tensor,
    rules: Sequence[Tensor],
    plan: TypedPlan,
    buffers: Sequence[Tensor | None],
) -> None:
    launcher = TypedLauncher(
        config=config,
        sizes=out,
        graph=TypedGraphParts._make(graph),
        seeds=seeds,
        seed_time=seed_time,
        random_seed=random_seed,
        rules=RuleVectors._make(rules),
        plan=plan,
        buffers=TypedBuffers._make(buffers),
    )
    launcher.launch_all_hops()


# Routing and tuning. The key and the inputs are in `gpu.typed_tuning`.

_WITHOUT_KERNELS = Routes(name="sample_typed", reference=sampling_reference.sample_by_rules, cpu=on_cpu.sample_by_rules)


def _bytes_moved(*args: Any) -> int:
    """The buffers can be many times the size of the sample, so this draws the sample to measure it.

    That is slow, but an ordinary call never asks.
    """
    request, graph, rules = _request_from(*args[:-1])
    sample: FlatSample = _WITHOUT_KERNELS.without_kernels((request, graph, rules))
    assert graph.edge_ids is not None

    # Each rule has an item for every node of its target type in the hop's frontier.
    items = int(np.take_along_axis(sample.node_counts[:-1], rules.table[..., TARGET], 1).sum())
    bytes_per_edge = graph.row.itemsize + graph.edge_ids.itemsize
    read = request.seeds.nbytes + 2 * graph.colptr.itemsize * items + bytes_per_edge * len(sample.edges)
    written = sum(result.nbytes for result in sample.tensors() if result is not None)
    return read + written


# The declaration

sample_typed_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="sample_typed",
        meta=_meta,
        reference=_reference,
        mutates=["buffers"],
        unsupported=why_not_contiguous,
        fusable=True,
        space=numbering_kernels.SPACE,
        default=numbering_kernels.default_config,
        key=typed_tuning.key_of,
        inputs=typed_tuning.inputs_for,
        bytes_moved=_bytes_moved,
        examples=[{"layout": "timed trees", "edges": 2**17}],
    ),
)
