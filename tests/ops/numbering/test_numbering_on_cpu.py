import tracemalloc

import numpy as np
import pytest
import torch
from helpers.drawing import INDEX_DTYPES, Awkward
from node_ids import KINDS, by_dictionary, draw_ids

import tkernels as tk
from tkernels.cpu.loading import loops
from tkernels.ops.numbering import on_cpu as cpu
from tkernels.testing import assert_same


@pytest.fixture
def only_loops(monkeypatch):
    monkeypatch.setattr("tkernels.ops.numbering.by_sorting.number", lambda *_: pytest.fail("the reference ran"))


def by_sorting(function, *args):
    with tk.backend("torch"):
        return function(*args)


def buffers(length):
    return {name: torch.full((length,), -1, dtype=torch.int32) for name in ("value_buffer", "index_buffer")}


def assert_is_the_definition(x, neighbors, count, **options):
    actual = tuple(output.tolist() for output in tk.reindex(x, neighbors, count, **options))
    assert actual == by_dictionary(x.tolist(), neighbors.tolist(), count.tolist())


@pytest.mark.parametrize("seed", range(60))
def test_the_loops_agree_with_the_definition(seed, only_loops):
    awkward = Awkward(seed, "cpu")
    total = awkward.choice([1, 2, 31, 33, 65, 1000, 4096])
    seeds = awkward.choice([1, (total + 9) // 10, total])
    kind = KINDS[seed % len(KINDS)]
    ids = draw_ids(awkward, kind, total, awkward.choice(INDEX_DTYPES))
    count = torch.bincount(awkward.draw.skewed_indices(total - seeds, seeds), minlength=seeds)
    count = count.to(awkward.choice(INDEX_DTYPES))
    args = [awkward.laid_out(each, may_expand=False) for each in (ids[:seeds], ids[seeds:], count)]
    assert_is_the_definition(*args)
    if kind == "dense":
        given = buffers(total + 1)
        assert_is_the_definition(*args, **given)
        assert (given["index_buffer"] == -1).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", INDEX_DTYPES)
def test_the_loops_agree_with_the_reference(kind, dtype):
    ids = draw_ids(Awkward(0, "cpu"), kind, 5000, dtype)
    x, first, second = ids.split([1000, 3000, 1000])
    counts = [torch.tensor([0, 6] * 500), torch.ones(1000, dtype=torch.int32)]
    for function in (tk.reindex, tk.reindex_padded):
        for args in ([x, [first, second], counts], [x, ids[1000:], torch.cat(counts)]):
            assert_same(function(*args), by_sorting(function, *args))
    for shaped in (ids, ids.view(50, 100).t(), ids[0], ids[:0], ids[:1].expand(9)):
        assert_same(tk.factorize(shaped), by_sorting(tk.factorize, shaped))


def test_the_torch_backend_uses_no_loop(monkeypatch):
    monkeypatch.setattr(cpu, "loops", lambda _: pytest.fail("a loop ran"))
    with tk.backend("torch"):
        assert_is_the_definition(torch.tensor([5, 5, 7]), torch.tensor([5, 7, 9]), torch.tensor([1, 1, 1]))


def skewed_batch(seeds):
    draw = Awkward(0, "cpu").draw
    nodes = draw.values((240_000,), torch.int64)
    return nodes[:seeds], nodes[draw.skewed_indices(10 * seeds, len(nodes))], torch.full((seeds,), 10)


@pytest.mark.parametrize("dtype", INDEX_DTYPES)
def test_a_batch_whose_table_is_prefetched(dtype):
    args = [each.to(dtype) for each in skewed_batch(10_000)]
    assert_same(tk.reindex(*args), by_sorting(tk.reindex, *args))


@pytest.mark.parametrize("stale", [0, 1, 2, 1000, -5])
def test_a_dirty_buffer_gives_the_right_answer(stale, only_loops):
    given = buffers(8)
    given["index_buffer"][[7, 2]] = stale
    assert_is_the_definition(torch.tensor([4, 2]), torch.tensor([7, 4, 7, 1]), torch.tensor([1, 3]), **given)
    assert (given["index_buffer"] == -1).all()


@pytest.mark.parametrize(
    ("neighbors", "count", "message"),
    [
        ([3, 8], [1, 1], "id 8 is outside"),
        ([3, -1], [1, 1], "id -1 is outside"),
        ([3, 2**62], [1, 1], "is outside"),
        ([3, 4], [3, -1], "must not be negative"),
        ([3, 4], [1, 0], "sums to 1"),
        ([3, 4], [1, 2**63 - 1], "must sum to"),
    ],
)
def test_the_buffer_is_restored_after_an_error(neighbors, count, message):
    given = buffers(8)
    with pytest.raises(ValueError, match=message):
        tk.reindex(torch.tensor([0, 1]), torch.tensor(neighbors), torch.tensor(count), **given)
    assert (given["index_buffer"] == -1).all()


def test_the_buffer_is_restored_after_an_interrupt(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(loops("numbering", "numbering"), "restore_buffer", interrupted)
    given = buffers(8)
    with pytest.raises(KeyboardInterrupt):
        tk.reindex(torch.tensor([0]), torch.tensor([3]), torch.tensor([1]), **given)
    assert (given["index_buffer"] == -1).all()


def ids_that_collide_without_a_salt(count):
    """The hash run backwards from small values, all of which fall in slot 0."""
    first, second = (pow(multiplier, -1, 2**64) for multiplier in loops("numbering", "hashing").MULTIPLIERS)
    mixed = [value * second % 2**64 for value in range(count)]
    return torch.from_numpy(np.array([(each ^ each >> 32) * first % 2**64 for each in mixed], np.uint64).view(np.int64))


def most_probes_per_id(ids, monkeypatch):
    """An id's probes stay within one run of full slots, so a run of n slots took at most n^2."""
    tables, new_table = [], cpu.new_table
    with monkeypatch.context() as patch:
        patch.setattr(cpu, "new_table", lambda count: tables.append(new_table(count)) or tables[0])
        assert_same(tk.factorize(ids), (torch.arange(len(ids)), ids))
    runs = np.diff(np.flatnonzero(np.concatenate([[0], tables[0], [0]]) == 0)) - 1
    return (runs**2).sum() / len(ids)


def test_ids_cannot_be_chosen_to_collide(monkeypatch):
    assert most_probes_per_id(ids_that_collide_without_a_salt(100_000), monkeypatch) < 8
    monkeypatch.setattr(cpu, "SALT", 0)
    assert most_probes_per_id(ids_that_collide_without_a_salt(2000), monkeypatch) == 2000


@pytest.mark.parametrize("step", [1, 2**20, 2**32, 2**32 + 1, 2**46, 832_040, 0x9E3779B97F4A7C15 >> 24])
def test_regular_ids_do_not_crowd_the_table(step, monkeypatch):
    monkeypatch.setattr(cpu, "SALT", 0x1F3D5B79A2C4E680)
    assert most_probes_per_id(torch.arange(100_000) * step, monkeypatch) < 8


@pytest.mark.parametrize("seeds", [2_000, 20_000, 200_000])
def test_scratch_is_in_proportion_to_the_ids(seeds):
    args = skewed_batch(seeds)
    loops("numbering", "numbering")
    tracemalloc.start()  # It sees NumPy's memory, which is the table.
    tk.reindex(*args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 8 <= peak / (11 * seeds) < 17


@pytest.mark.parametrize("with_buffers", [False, True])
def test_arguments_and_results_can_still_be_resized(with_buffers, only_loops):
    args = [torch.tensor(values) for values in ([0, 1], [2, 0, 3], [1, 2])]
    given = buffers(4) if with_buffers else {}
    for tensor in (*tk.reindex(*args, **given), *tk.factorize(args[1]), *args, *given.values()):
        assert tensor.resize_(100).shape == (100,)


def test_a_lazy_sign_is_applied(only_loops):
    x, neighbors, count = (torch._neg_view(torch.tensor(values)) for values in ([1, 2], [3, 1, -1], [-1, -2]))
    assert_is_the_definition(x, neighbors, count)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("offset", [0, 3])
def test_a_read_only_memory_map_at_any_alignment(offset, tmp_path, only_loops):
    (tmp_path / "ids").write_bytes(bytes(offset) + np.array([4, 2, 7, 4, 7, 1, 1, 3]).tobytes())
    mapped = torch.from_numpy(np.memmap(tmp_path / "ids", np.int64, "r", offset))
    assert_is_the_definition(*mapped.split([2, 4, 2]))


def test_a_tensor_whose_storage_was_freed_is_refused():
    ids = torch.arange(5)
    ids.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no storage"):
        tk.factorize(ids)
