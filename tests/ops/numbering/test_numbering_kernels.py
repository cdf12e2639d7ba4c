import pytest
import torch
from helpers.drawing import INDEX_DTYPES, Awkward, check_against_reference
from node_ids import KINDS, by_dictionary, draw_ids

import tkernels as tk
from tkernels import ops
from tkernels.language.launching import scratch
from tkernels.ops.numbering import numbering_kernels
from tkernels.testing import assert_same, simulate, standin


@pytest.mark.parametrize("seed", range(110))
def test_reindex_under_any_schedule(seed, device, kernels):
    awkward = Awkward(seed, device)
    config, kind, dtype = awkward.config(ops.reindex), KINDS[seed % 11 % len(KINDS)], awkward.choice(INDEX_DTYPES)
    types, seeds = awkward.choice([1, 1, 1, 2, 3]), awkward.choice([1, 2, 30, 30, config["BLOCK"] + 1])
    edges = [awkward.near_edge(config["PROBE_BLOCK"]) for _ in range(types)]
    count_dtype = awkward.choice(INDEX_DTYPES)
    counts = [torch.bincount(awkward.draw.skewed_indices(each, seeds), minlength=seeds) for each in edges]
    x, *neighbors = draw_ids(awkward, kind, seeds + sum(edges), dtype).split([seeds, *edges])
    expected = by_dictionary(x.tolist(), torch.cat(neighbors).tolist(), torch.cat(counts).tolist())
    if awkward.random() < 0.3:
        counts = [torch.cat(counts)]

    def placed(tensors):
        return [awkward.laid_out(tensor, may_expand=False) for tensor in tensors]

    buffer = torch.full((seeds + sum(edges) + 1,), -1, dtype=torch.int32, device=device) if kind == "dense" else None
    args = (*placed([x]), placed(neighbors), placed(count.to(count_dtype) for count in counts), buffer, seed % 2 == 0)
    (src, dst, nodes, num_nodes), _ = check_against_reference(kernels, awkward, ops.reindex, config, args)
    assert (src.tolist(), dst.tolist(), nodes[:num_nodes].tolist()) == expected
    assert buffer is None or (buffer == -1).all()


@pytest.mark.parametrize("seed", range(15))
def test_factorize(seed, device, kernels):
    awkward = Awkward(seed, device)
    config = awkward.config(ops.factorize)
    shape = awkward.choice([(), (4, 9), (awkward.near_edge(config["BLOCK"]),), (awkward.near_edge(config["BLOCK"]),)])
    ids = draw_ids(awkward, KINDS[seed % len(KINDS)], torch.Size(shape).numel(), awkward.choice(INDEX_DTYPES))
    ids = awkward.laid_out(ids.view(shape))
    (codes, uniques, _), _ = check_against_reference(kernels, awkward, ops.factorize, config, (ids,))
    assert_same(uniques[codes], ids)


def test_block_totals_are_scanned_in_several_steps(monkeypatch, device, kernels):
    monkeypatch.setattr(numbering_kernels, "_SCAN_LANES", 1)
    awkward = Awkward(1, device)
    ids, count = draw_ids(awkward, "dense", 4600, torch.int64).to(device), torch.ones(2300, device=device).int()
    config = {**ops.reindex.default_for({"edges": 1024}), "BLOCK": 256}
    check_against_reference(kernels, awkward, ops.reindex, config, (ids[:2300], [ids[2300:]], [count], None, False))


@pytest.mark.parametrize("step", [1, 2, 1024, 2**20, 2**32, 2**48, 832_040, 0x9E3779B97F4A7C15 >> 12])
def test_probes_stay_short_on_regular_ids(step):
    ids = torch.arange(2048) * step
    with simulate() as simulation:
        tk.factorize(ids)
    insert = next(launch for launch in simulation.launches if launch.name == "_insert_kernel")
    # An id is loaded once and its slot once; each further probe loads the holder's id and the next slot.
    assert insert.accesses["load"] / len(ids) < 2 + 2 * 0.5


@pytest.mark.parametrize(("with_buffers", "launches"), [(False, 5), (True, 4)])
def test_launch_count(with_buffers, launches, device, kernels):
    def tensor(values):
        return torch.tensor(values, device=device)

    buffers = {name: tensor([-1] * 10).int() for name in ("value_buffer", "index_buffer") if with_buffers}
    with kernels() as launched:
        outputs = tk.reindex(tensor([0, 1, 2]), tensor([8, 9, 0, 4, 7, 6, 7]), tensor([2, 3, 2]), **buffers)
    assert [output.tolist() for output in outputs] == [
        [3, 4, 0, 5, 6, 7, 6],
        [0, 0, 1, 1, 1, 2, 2],
        [0, 1, 2, 8, 9, 4, 7, 6],
    ]
    assert len(launched) == launches


def test_scratch_is_at_most_32_bytes_an_id(monkeypatch):
    taken = []
    monkeypatch.setattr(numbering_kernels, "scratch", lambda *args: taken.append(scratch(*args)) or taken[-1])
    x, neighbors = torch.arange(10_000), torch.arange(100_000)
    config = {
        **ops.reindex.default_for({"edges": 2**17}),
        "SLOTS_PER_ID": max(ops.reindex.space.choices["SLOTS_PER_ID"]),
    }
    with standin():
        ops.reindex.kernels.run_config(config, (x, [neighbors], [torch.full((10_000,), 10)], None, False))
    assert 0 < sum(tensor.nbytes for tensor in taken) <= 32 * 110_000


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    ("neighbors", "count", "cause"),
    [
        ([[1, 2, 3]], [[1, 1]], "sums to 2"),
        ([[1, 2, 3]], [[2, 2]], "sums to 4"),
        ([[1, 2, 3]], [[4, -1]], "must not be negative"),
        ([[1, 2, 3]], [[2**32 + 1, 2]], "sums to 4294967299"),
        ([[1, 2]], [[2**63 - 1, 2**63 - 1, 4, 0]], "must sum"),
        ([[]], [[0, 1]], "sums to 1"),
        ([[1, 2], [3]], [[1, 0], [1, 1]], "edge type 0"),
    ],
)
def test_bad_counts_are_named_and_write_nothing_stray(backend, neighbors, count, cause, device, kernels):
    def tensors(lists):
        return [torch.tensor(values, dtype=torch.int64, device=device) for values in lists]

    args = (*tensors([[5, 6]]), tensors(neighbors), tensors(count))
    with kernels(must_launch=backend == "triton"), tk.backend(backend):
        with pytest.raises(ValueError, match=cause):
            tk.reindex(*args)
        if device.type == "cpu":
            with pytest.raises(ValueError, match=cause):
                tk.reindex_padded(*args)


@pytest.mark.parametrize("stale", [0, 1, 3, 1000, -5])
def test_a_buffer_that_was_left_dirty_still_gives_the_right_answer(stale, device, kernels):
    x, neighbors, count = (torch.tensor(values, device=device) for values in ([4, 2], [7, 4, 7, 1], [1, 3]))
    buffer = torch.full((8,), -1, dtype=torch.int32, device=device)
    buffer[7] = stale
    with kernels():
        outputs = tk.reindex(x, neighbors, count, value_buffer=buffer.clone(), index_buffer=buffer)
    assert [output.tolist() for output in outputs] == [[2, 0, 2, 3], [0, 1, 1, 1], [4, 2, 7, 1]]
    assert (buffer == -1).all()


def test_too_many_ids_are_refused_before_any_allocation():
    one = torch.zeros(1, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"at most 2\^31 - 2 ids"):
        tk.reindex(one, one.expand(2**31 - 2), one)
    with pytest.raises(ValueError, match=r"at most 2\^31 - 2 ids"):
        tk.factorize(one.expand(2**31 - 1))
