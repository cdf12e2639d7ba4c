import numpy as np
import pytest
import torch
from helpers.drawing import REAL_DTYPES, Awkward, check_against_reference

import tkernels as tk
from tkernels import ops
from tkernels.ops.searches import search_kernel
from tkernels.testing import assert_same

METHODS = ops.bucketize.space.choices["METHOD"]


def dtype_pair(awkward):
    first = awkward.choice(REAL_DTYPES)
    return first, awkward.choice([first, awkward.choice(REAL_DTYPES)])


def numbers(awkward, shape, dtype):
    """From a small set, so that values meet boundaries exactly."""
    small = awkward.draw.indices(shape, 200) - (0 if dtype == torch.uint8 else 100)
    return (small / 4 if dtype.is_floating_point else small).to(dtype)


def queries(awkward, shape, dtype):
    return awkward.laid_out(numbers(awkward, shape, dtype)) if awkward.random() < 0.6 else awkward.values(shape, dtype)


def table(awkward, shape, dtype):
    return awkward.laid_out(numbers(awkward, shape, dtype).sort().values)


def length_for(awkward, config):
    few = [0, 1, 2, 3, 7, 8, 15, 16, 17, 31]
    return awkward.choice(few if config["METHOD"] == "count" else [*few, 255, 256, 1023, 1024, 1025, 5000])


def flags(awkward):
    return awkward.random() < 0.5, awkward.random() < 0.5


@pytest.mark.parametrize("seed", range(60))
def test_bucketize(seed, device, kernels):
    awkward = Awkward(seed, device)
    config, (dtype, table_dtype) = awkward.config(ops.bucketize), dtype_pair(awkward)
    shape = awkward.choice([(), (3, 5, 4), *[(awkward.near_edge(config["BLOCK"]),)] * 3])
    args = queries(awkward, shape, dtype), table(awkward, (length_for(awkward, config),), table_dtype), *flags(awkward)
    check_against_reference(kernels, awkward, ops.bucketize, config, args)


@pytest.mark.parametrize("seed", range(40))
def test_searchsorted(seed, device, kernels):
    awkward = Awkward(seed, device)
    config, (dtype, table_dtype) = awkward.config(ops.searchsorted), dtype_pair(awkward)
    per_row = awkward.choice([1, 3, 64, 65, config["BLOCK"] + 1])
    rows = awkward.choice([(2, 3), (awkward.near_edge(min(max(config["BLOCK"] // per_row, 2), 64)),)])
    sequence = table(awkward, (*rows, length_for(awkward, config)), table_dtype)
    args = sequence, queries(awkward, (*rows, per_row), dtype), *flags(awkward)
    check_against_reference(kernels, awkward, ops.searchsorted, config, args)


@pytest.mark.parametrize("seed", range(40))
def test_bucketize_columns(seed, device, kernels):
    awkward = Awkward(seed, device)
    config, dtypes = awkward.config(ops.bucketize_columns), dtype_pair(awkward)
    columns = awkward.choice([0, 1, 2, 3, 5, 13])
    input = queries(awkward, (awkward.near_edge(config["BLOCK"] // 16), columns), dtypes[0])
    boundaries = [table(awkward, (length_for(awkward, config),), dtypes[column < 3]) for column in range(columns)]
    check_against_reference(kernels, awkward, ops.bucketize_columns, config, (input, boundaries, *flags(awkward)))


@pytest.mark.parametrize(("columns", "launches"), [(64, 1), (65, 2)])
def test_64_columns_take_one_launch(columns, launches, device, kernels):
    input = torch.rand(7, columns, device=device)
    boundaries = [torch.rand(column % 9, device=device).sort().values for column in range(columns)]
    with kernels() as launched:
        actual = tk.bucketize_columns(input, boundaries)
    assert_same(actual, ops.bucketize_columns.reference(input, boundaries, False, False))
    assert launched == ["_columns_kernel"] * launches


@pytest.mark.parametrize("method", METHODS)
def test_unsorted_boundaries_stay_in_range(method, device, kernels):
    boundaries = torch.tensor([3.0, torch.nan, -1.0, 9.0, 0.0], device=device)
    config = {**ops.bucketize.default_for({"boundaries": 4}), "METHOD": method}
    with kernels():
        buckets = ops.bucketize.kernels.run_config(
            config, (torch.randn(100, device=device) * 5, boundaries, False, False)
        )
    assert 0 <= buckets.min() <= buckets.max() <= 5


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_nans_at_the_end_of_the_boundaries_lie_above_every_number(method, right, device, kernels):
    nan, inf = np.nan, np.inf
    values = np.array([-inf, -1, 0, 0.5, 1, 2, 25, inf, nan], dtype=np.float32)
    lists = [[0, 1, nan], [*range(20)], [nan], [0, inf, nan, nan, nan], [*range(7), *[nan] * 13]]
    tables = [np.array(each, dtype=np.float32) for each in lists]
    side = "right" if right else "left"
    expected = [np.where(np.isnan(values), len(each), np.searchsorted(each, values, side)) for each in tables]
    config = {"METHOD": method, "BLOCK": 256, "num_warps": 4}
    input, *boundaries = (torch.from_numpy(each).to(device) for each in (values, *tables))
    with kernels():
        columns = ops.bucketize_columns.kernels.run_config(
            config, (input[:, None].expand(-1, 5), boundaries, False, right)
        )
        alone = ops.bucketize.kernels.run_config(config, (input, boundaries[0], False, right))
        rows = ops.searchsorted.kernels.run_config(
            config, (torch.stack(boundaries[1::3]), input.expand(2, -1), False, right)
        )
    assert_same(columns, torch.from_numpy(np.stack(expected, 1)))
    assert_same(alone, torch.from_numpy(expected[0]))
    assert_same(rows, torch.from_numpy(np.stack(expected[1::3])))


@pytest.mark.parametrize(
    ("key", "method"),
    [
        ({"values": 2**24, "boundaries": 256}, "tree"),
        ({"rows": 64, "values": 2**14, "boundaries": 1024}, "tree"),
        ({"rows": 2**20, "columns": 16, "boundaries": 64}, "tree"),
        ({"values": 2**24, "boundaries": 16}, "binary"),
        ({"values": 2**14, "boundaries": 256}, "binary"),
        ({"rows": 2**16, "values": 128, "boundaries": 1024}, "binary"),
        ({"rows": 1, "values": 2**24, "boundaries": 2**27}, "binary"),
        ({"rows": 512, "columns": 16, "boundaries": 64}, "binary"),
    ],
)
def test_the_tree_is_the_default_only_for_many_values_and_middling_tables(key, method):
    assert search_kernel.default_config(key)["METHOD"] == method


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_fused_ops_on_click_logs(backend, shared_file, device, kernels):
    sample = np.load(shared_file("data/criteo_sample.npz"))
    dense, ids = torch.from_numpy(sample["dense"]).to(device), torch.from_numpy(sample["ids"]).to(device)
    quantiles = [np.unique(np.nanquantile(column, np.linspace(0, 1, 17))) for column in sample["dense"].T]
    with kernels(must_launch=backend == "triton"), tk.backend(backend):
        buckets = tk.bucketize_columns(dense, [torch.from_numpy(edges).to(device) for edges in quantiles])
        codes, uniques = tk.factorize(ids)
        tables = [torch.stack([uniques, -uniques], 1)] * ids.shape[1]
        features = tk.gather_cat(tables, codes.unbind(1))
    expected = [np.searchsorted(edges, column) for edges, column in zip(quantiles, sample["dense"].T, strict=True)]
    assert_same(buckets, torch.from_numpy(np.stack(expected, 1)))
    assert_same(features, torch.stack([ids, -ids], 2).flatten(1))


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_columns_put_nan_boundaries_last_without_the_kernels_too(backend, right):
    values = torch.tensor([-torch.inf, -1, 0.5, 1, 2, torch.inf, torch.nan])
    tables = [[0, 1, torch.nan], [0, *[torch.nan] * 4], [1, torch.inf, torch.nan], [torch.nan], [0, 1]]
    with tk.backend(backend):
        actual = tk.bucketize_columns(values[:, None].expand(-1, 5), [*map(torch.tensor, tables)], right=right)
    for found, edges in zip(actual.t().tolist(), tables, strict=True):
        assert found == [*np.searchsorted(edges, values[:-1], "right" if right else "left"), len(edges)]
