import itertools
import math

import pytest
import torch
from helpers.drawing import ALL_DTYPES, REAL_DTYPES, Awkward, check_against_reference, check_with_replays

import tkernels as tk
from tkernels import ops


def dtypes_for(awkward, count):
    if awkward.random() < 0.3:
        pool = awkward.sample([*REAL_DTYPES, torch.bool, torch.complex64], 3)
        return [awkward.choice(pool) for _ in range(count)]
    return [awkward.choice(ALL_DTYPES)] * count


@pytest.mark.parametrize("seed", range(100))
def test_cat(seed, device, kernels):
    awkward = Awkward(seed, device)
    config = awkward.config(ops.cat)
    shape = [awkward.size() for _ in range(awkward.randint(1, 4))]
    dim, stretched = awkward.randrange(-len(shape), len(shape)), awkward.randrange(len(shape))
    shape[stretched] = awkward.near_edge(max(config["BLOCK"] * shape[stretched] // math.prod(shape) // 4, 2))
    tensors = []
    for dtype in dtypes_for(awkward, awkward.choice([1, 2, 2, 3, 4, 5, 9])):
        own = list(shape)
        own[dim] = awkward.choice([shape[dim], shape[dim], 0, 1, 2 * shape[dim]])
        tensors.append(awkward.values(own, dtype))
    actual, expected = check_against_reference(kernels, awkward, ops.cat, config, (tensors, dim))
    assert actual.stride() == expected.stride() or not actual.numel()


def check_cat(kernels, tensors, dim=0):
    expected = torch.cat([tensor.cpu() for tensor in tensors], dim)
    actual, launched = check_with_replays(kernels, lambda args: tk.cat(*args), (tensors, dim), expected)
    assert actual.stride() == expected.stride()
    return launched


# Each gives a view of shape [2, 3, 4, 8]. They differ in the dimensions that merge, or in their access width.
LAYOUTS = {
    "dense": lambda make: make(2, 3, 4, 8),
    "heads transposed": lambda make: make(2, 4, 3, 8).transpose(1, 2),
    "last transposed": lambda make: make(2, 3, 8, 4).transpose(2, 3),
    "channels last": lambda make: make(2, 4, 8, 3).permute(0, 3, 1, 2),
    "padded": lambda make: make(2, 3, 4, 12)[..., :8],
    "stepped": lambda make: make(2, 3, 4, 16)[..., ::2],
    "misaligned": lambda make: make(193)[1:].view(2, 3, 4, 8),
    "expanded": lambda make: make(2, 1, 4, 8).expand(2, 3, 4, 8),
}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(LAYOUTS, repeat=2)))
def test_cat_of_every_pair_of_layouts_along_every_dim(first, second, device, kernels):
    tensors = [LAYOUTS[name](lambda *shape: torch.rand(shape, device=device)) for name in (first, second)]
    for dim in range(4):
        check_cat(kernels, tensors, dim)


@pytest.mark.parametrize("dim", range(4))
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.channels_last_3d])
def test_cat_keeps_channels_last(dim, memory_format, device, kernels):
    shape = (2, 8, 3, 4) if memory_format == torch.channels_last else (2, 8, 3, 4, 2)
    tensors = [torch.rand(shape, device=device).contiguous(memory_format=memory_format) for _ in range(3)]
    check_cat(kernels, tensors, dim)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_cat_rounds_every_promotion_as_torch_does(dtype, device, kernels):
    awkward = Awkward(0, device)
    halfway = torch.tensor([257, 259, 2049, 2051, 65520, 2**24 + 1, 2**24 + 2**16 + 1, 2**53 + 1, -(2**63)])
    tensors = [awkward.values((64,), other) for other in [*REAL_DTYPES, torch.bool] if other.itemsize <= dtype.itemsize]
    tensors = [tensor for tensor in tensors if torch.promote_types(tensor.dtype, dtype) == dtype] + [halfway.to(device)]
    check_cat(kernels, tensors)


@pytest.mark.parametrize(("count", "launches"), [(64, 1), (65, 2), (200, 4)])
def test_64_inputs_take_one_launch(count, launches, device, kernels):
    tensors = [torch.rand(3, 2 + at % 5, 3, device=device)[..., :2] for at in range(count)]
    assert check_cat(kernels, tensors, 1) == ["_concat_kernel"] * launches


@pytest.mark.parametrize("seed", range(40))
def test_gather_cat(seed, device, kernels):
    awkward = Awkward(seed, device)
    config = awkward.config(ops.gather_cat)
    picks, unit = awkward.near_edge(config["BLOCK"] // 16), awkward.choice([1, 4, 16])
    index_dtype = awkward.choice([torch.int32, torch.int64, None])
    dtypes = dtypes_for(awkward, awkward.choice([1, 2, 3, 5]))
    tables = [awkward.values((awkward.randint(1, 50), unit * awkward.randint(0, 3)), dtype) for dtype in dtypes]
    indices = [awkward.indices((picks,), len(table), index_dtype) for table in tables]
    check_against_reference(kernels, awkward, ops.gather_cat, config, (tables, indices))


def test_64_tables_take_one_launch(device, kernels):
    tables = [torch.rand(5 + at, 1 + at % 3, device=device) for at in range(64)]
    indices = [torch.tensor([len(table) - 1, 0, 3], device=device) for table in tables]
    expected = torch.cat([table[index] for table, index in zip(tables, indices, strict=True)], 1)
    _, launched = check_with_replays(kernels, lambda args: tk.gather_cat(*args), (tables, indices), expected)
    assert launched == ["_concat_kernel"]
