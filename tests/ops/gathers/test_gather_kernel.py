import math

import pytest
import torch
from helpers.drawing import ALL_DTYPES, REAL_DTYPES, Awkward, check_against_reference

import tkernels as tk
from tkernels import ops
from tkernels.language.addressing import divisor
from tkernels.testing import execute, simulate


@pytest.mark.parametrize("seed", range(80))
def test_index_select(seed, device, kernels):
    awkward = Awkward(seed, device)
    config = awkward.config(ops.index_select)
    shape = [awkward.size() for _ in range(awkward.randint(1, 4))]
    dim, wraps = awkward.randrange(-len(shape), len(shape)), awkward.random() < 0.5
    picks = awkward.near_edge(max(config["BLOCK"] * shape[dim] // math.prod(shape), 2))
    index = awkward.indices(awkward.choice([(picks,), (picks,), (2, picks), ()]), shape[dim], negative=wraps)
    input = awkward.values(shape, ALL_DTYPES[seed % len(ALL_DTYPES)])
    check_against_reference(kernels, awkward, ops.index_select, config, (input, dim, index, wraps))


@pytest.mark.parametrize("seed", range(40))
def test_gather(seed, device, kernels):
    awkward = Awkward(seed, device)
    config = awkward.config(ops.gather)
    shape = [awkward.size() for _ in range(awkward.randint(1, 4))]
    dim, modulo = awkward.randrange(-len(shape), len(shape)), awkward.random() < 0.3
    picks = [awkward.choice([size, awkward.randint(1, size)]) for size in shape]
    picks[dim] = awkward.near_edge(max(config["BLOCK"] * picks[dim] // math.prod(picks), 2))
    index = awkward.indices(picks, shape[dim] * (3 if modulo else 1), negative=modulo)
    input = awkward.values(shape, awkward.choice([*REAL_DTYPES, torch.bool, torch.complex128]))
    check_against_reference(kernels, awkward, ops.gather, config, (input, dim, index, modulo))


@pytest.mark.parametrize("seed", range(40))
def test_gather_nd(seed, device, kernels):
    awkward = Awkward(seed, device)
    config = awkward.config(ops.gather_nd)
    batch, axes, rest = ([awkward.size() for _ in range(awkward.randint(0, most))] for most in (1, 3, 2))
    picks = [
        *batch,
        *awkward.choice([[], [3, 2], [awkward.near_edge(max(config["BLOCK"] // math.prod(batch + rest), 2))]]),
    ]
    components = [awkward.draw.indices(picks, 2 * size) - size for size in axes]
    index = torch.stack(components, -1) if axes else torch.empty((*picks, 0), dtype=torch.int64)
    index = awkward.laid_out(index.to(awkward.choice([torch.int32, torch.int64])), may_expand=False)
    input = awkward.values([*batch, *axes, *rest], awkward.choice(ALL_DTYPES))
    check_against_reference(kernels, awkward, ops.gather_nd, config, (input, index, len(batch)))


@pytest.mark.parametrize("bad", [5, -6, 2**31, -(2**63), 2**63 - 1, 2**32 + 1])
@pytest.mark.parametrize("running", [simulate, execute])
def test_a_bad_index_raises_and_reads_nothing_out_of_bounds(running, bad):
    table, index = torch.rand(5, 8), torch.tensor([0, bad, 4])
    calls = [
        lambda: tk.index_select(table, 0, index),
        lambda: tk.gather(table, 0, index[:, None]),
        lambda: tk.gather_nd(table, index[:, None]),
        lambda: tk.gather_cat([table, table], [index * 0, index]),
    ]
    for call in calls:
        # A stray access would be a SimulationError, which is neither of these.
        with running() as run, pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            call()
        assert run.launches


def test_a_divisor_is_exact_for_every_31_bit_position():
    for size in [*range(1, 70), 602, 1433, 2**15 + 1, 2**29 - 1, 2**29, 2**30 - 3]:
        _, multiplier, shift = ((hidden - 3) // 2 for hidden in divisor(size))
        last_multiple = (2**31 - 1) // size * size
        assert multiplier < 2**32
        for position in (0, size - 1, size, last_multiple - 1, last_multiple, 2**31 - 1):
            assert (2 * position * multiplier >> 32) >> shift == position // size
