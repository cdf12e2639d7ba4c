"""FlagGems' overrides of aten and its persistent matmuls, called as its users call them.

Its own tests of these are in no wheel. test_library_suites.py runs this file.
"""

from itertools import accumulate

import flag_gems
import pytest
import torch
import torch.nn.functional as F
from flag_gems.ops.group_gemm import group_gemm

OVERRIDDEN = {
    "softmax": lambda x: x.softmax(1),
    "argmax": lambda x: x.argmax(1),
    "cumsum": lambda x: x.cumsum(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
}


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_an_override_of_aten(name):
    x = torch.randn(6, 200, device="cuda")
    with flag_gems.use_gems():
        actual = OVERRIDDEN[name](x)
    torch.testing.assert_close(actual.cpu(), OVERRIDDEN[name](x.cpu()))


# The matmuls are persistent: one program for each processor loops over the tiles. Each multiplies groups of rows of `a`
# by a matrix of `b` for each group.

WIDTH = 64
# The first group has whole tiles. The short ones after it give some programs a second tile.
ROWS = [300] + [3] * torch.cuda.get_device_properties("cuda").multi_processor_count


def operands():
    """Each sum of their products is exact in bfloat16, in any order."""
    shapes = (sum(ROWS), WIDTH), (len(ROWS), WIDTH, WIDTH)
    return [torch.randint(-2, 3, shape, device="cuda").bfloat16() for shape in shapes]


def assert_is_product(actual, a, b):
    products = [left @ right for left, right in zip(a.cpu().float().split(ROWS), b.cpu().float(), strict=True)]
    assert torch.equal(actual.cpu().float(), torch.cat(products))


def test_a_matmul_with_descriptors_made_on_the_host():
    a, b = operands()
    ends = torch.tensor(list(accumulate(ROWS)), dtype=torch.int32, device="cuda")
    with flag_gems.use_gems():
        actual = torch._grouped_mm(a, b, ends)
    assert_is_product(actual, a, b)


def test_a_matmul_with_descriptors_made_in_the_kernel_from_a_table_of_addresses():
    a, b = operands()
    starts = [0, *accumulate(ROWS)]
    # For each group: M, N and K, and then its first row in `a`, in `b` and in the result.
    groups = [[rows, WIDTH, WIDTH, starts[at], at * WIDTH, starts[at]] for at, rows in enumerate(ROWS)]
    addend = torch.zeros(a.shape, dtype=a.dtype, device="cuda")
    assert_is_product(group_gemm(a, b.flatten(0, 1), addend, groups), a, b)
