"""The limits and the launches that the plain and the typed sampler share: the scan, and the numbering of a hop."""

from typing import Any, NamedTuple

from torch import Tensor

from tkernels.core.arguments import tensors_in
from tkernels.core.space import Config
from tkernels.language.addressing import ceil_div
from tkernels.language.launching import current_device, launch
from tkernels.ops.sampling.gpu.hop_numbering_kernels import _insert_hop_kernel, _rank_hop_kernel, _write_hop_kernel
from tkernels.ops.sampling.gpu.picking_kernels import _scan_totals_kernel

# The most seeds and edges that a sample may have together. A hash table with two slots for each, plus one stride of a
# kernel's loop past its end, can then be indexed in int32.
MOST_IDS = 2**30 - 2**25
# Each program loops over blocks. So a capacity that is far above the real sample starts only a few idle programs.
MOST_PROGRAMS = 2**14
SCAN_LANES = 1024
# A hash table is cleared in vectors of this many int32 slots, so its length is a multiple of this.
SLOTS_PER_VECTOR = 4


def why_not_contiguous(*args: Any) -> str | None:
    """The ops' reason to decline a call. The kernels take no strides."""
    if all(tensor.is_contiguous() for tensor in tensors_in(args)):
        return None
    return "a tensor is not contiguous"


def programs_for(items: int, block: int) -> int:
    """The grid of a kernel that loops over up to `items`, a block at a time."""
    return min(max(ceil_div(items, block), 1), MOST_PROGRAMS)


def in_whole_vectors(slots: int) -> int:
    """Round the length of a hash table up, so that it can be cleared in vectors."""
    return SLOTS_PER_VECTOR * ceil_div(slots, SLOTS_PER_VECTOR)


class ProbingOptions(NamedTuple):
    """How to launch a kernel that claims slots of a hash table."""

    num_warps: int
    has_ptx: bool  # Whether the kernel may use inline PTX.


def probing_options(config: Config) -> ProbingOptions:
    device = current_device()
    if device.arch.startswith("gfx"):
        # AMD's GPUs need exactly one thread for each lane: threads must not share a lane, and Triton 3.6 cannot compile
        # a compare-and-swap on several lanes of one thread.
        warp_size = 64 if device.arch.startswith("gfx9") else 32
        return ProbingOptions(config["PROBE_BLOCK"] // warp_size, has_ptx=False)
    return ProbingOptions(config["num_warps"], has_ptx=device.is_gpu)


def launch_scan(totals: Tensor, sums: Tensor, *, at: int, block: int, room: int, room_in_all: int = MOST_IDS) -> None:
    """Turn the blocks' `sums` into offsets, and store the new running total in `totals[at]`.

    The call fails if this hop needs more than `room`, or if the running total passes `room_in_all`.
    """
    launch(
        _scan_totals_kernel,
        1,
        totals_ptr=totals,
        sums_ptr=sums,
        at=at,
        block_size=block,
        room=room,
        room_in_all=room_in_all,
        LANES=SCAN_LANES,
        num_warps=8,
    )


def launch_insert(
    config: Config,
    *,
    table: Tensor,
    slots: int,
    link: Tensor,
    keys: Tensor,
    totals: Tensor,
    edges: int,
    hop: int = 0,
    num_seeds: int = 0,
    earlier_keys: int = 0,
) -> None:
    """Insert the keys of a hop of up to `edges` edges into the first `slots` of `table`, and save each one's slot.

    Args:
        earlier_keys: If the table is new, how many keys come before this hop's. They are inserted too. Otherwise 0.
    """
    block = config["PROBE_BLOCK"]
    probing = probing_options(config)
    launch(
        _insert_hop_kernel,
        programs_for(earlier_keys + edges, block),
        table_ptr=table,
        link_ptr=link,
        keys_ptr=keys,
        totals_ptr=totals,
        table_slots=slots,
        is_table_new=int(earlier_keys > 0),
        num_seeds=num_seeds,
        hop=hop,
        BLOCK=block,
        HAS_PTX=probing.has_ptx,
        num_warps=probing.num_warps,
    )


class NumberingScratch(NamedTuple):
    """The memory in which `hop_numbering_kernels` work. That module says what each tensor holds."""

    keys: Tensor
    table: Tensor
    link: Tensor
    sums: Tensor


def launch_hop_numbering(
    config: Config,
    buffers: Any,
    memory: NumberingScratch,
    totals: Tensor,
    *,
    hop: int,
    edges: int,
    num_seeds: int,
    num_nodes: int,
    earlier_keys: int,
) -> None:
    """Number the sources of a hop of up to `edges` edges: write `src`, and append the new nodes to the sample.

    Args:
        buffers: Either sampler's padded buffers, of which `nodes`, `tree`, `src` and `dst` are used.
        earlier_keys: As for `launch_insert`.
    """
    block = config["BLOCK"]
    launch_insert(
        config,
        table=memory.table,
        slots=memory.table.shape[0],
        link=memory.link,
        keys=memory.keys,
        totals=totals,
        edges=edges,
        hop=hop,
        num_seeds=num_seeds,
        earlier_keys=earlier_keys,
    )
    launch(
        _rank_hop_kernel,
        programs_for(edges, block),
        link_ptr=memory.link,
        sums_ptr=memory.sums,
        table_ptr=memory.table,
        totals_ptr=totals,
        num_seeds=num_seeds,
        hop=hop,
        BLOCK=block,
    )
    nodes_after_hop = 2 * hop + 5
    launch_scan(totals, memory.sums, at=nodes_after_hop, block=block, room=edges)
    launch(
        _write_hop_kernel,
        programs_for(edges, block // 2),
        src_ptr=buffers.src,
        nodes_ptr=buffers.nodes,
        tree_ptr=buffers.tree,
        dst_ptr=buffers.dst,
        keys_ptr=memory.keys,
        link_ptr=memory.link,
        sums_ptr=memory.sums,
        totals_ptr=totals,
        num_nodes=num_nodes,
        num_seeds=num_seeds,
        hop=hop,
        RANK_BLOCK=block,
        BLOCK=block // 2,
    )
