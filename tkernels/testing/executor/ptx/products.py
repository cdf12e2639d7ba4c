"""The decoders of the tensor cores' instructions, `mma` and `wgmma`, which add the matrix product A @ B to some sums.

Each becomes steps that multiply 16 rows of A by 8 columns of B. products.c describes their operands.
"""

import re
from collections.abc import Sequence

from tkernels.testing.executor.ptx.communication import group_operation
from tkernels.testing.executor.ptx.emitting import NONE, Decoder, Emitter, Unsupported, bits_of
from tkernels.testing.executor.ptx.native import ENUMS

_SUM_TYPES = ("f16", "f32", "f64", "s32")
_FACTOR_TYPES = ("f16", "bf16", "tf32", "f64", "e4m3", "e5m2", "s8", "u8")
_MMA_SHAPES = {f"m{rows}n8k{depth}" for rows in (8, 16) for depth in (4, 8, 16, 32)}
_WGMMA_SHAPES = {f"m64n{columns}k{depth}" for columns in range(8, 257, 8) for depth in (8, 16, 32)}


class _Product:
    """The shape and the types of a product, which it takes from the modifiers of a statement."""

    def __init__(self, code: Emitter, shapes: set[str]) -> None:
        code.require_all("sync", "aligned")
        self._code = code
        self.flags = code.flags("satfinite")
        self.rows, self.columns, depth = map(int, re.findall(r"\d+", code.required(shapes)))
        self.sum_type = code.required(_SUM_TYPES)
        self.a_type = code.required(_FACTOR_TYPES)
        self.b_type = code.required(_FACTOR_TYPES)

        # The depth is split into blocks. A block has as many elements as fit in one register in each of four lanes.
        element_bits = bits_of(self.a_type)
        register_bits = max(32, element_bits)
        self.blocks = depth * element_bits // (4 * register_bits)
        # In each step a lane holds four sums. Those of float16 are packed in pairs.
        self.sum_registers = 2 if self.sum_type == "f16" else 4

    def emit(self, targets: Sequence[int], *, a: list[int], b: list[int], sums: list[int], adds: int) -> None:
        """Add one step. The operand `adds` says whether to add to `sums`, or to start from 0."""
        if len(a) != 2 * self.blocks or len(b) != self.blocks:
            raise Unsupported

        sources = [NONE] * ENUMS["PRODUCT_ADDS"] + [adds]
        for name, operands in (("PRODUCT_A", a), ("PRODUCT_B", b), ("PRODUCT_SUMS", sums)):
            start = ENUMS[name]
            sources[start : start + len(operands)] = operands
        self._code.emit(
            "product",
            self.sum_type,
            targets,
            sources,
            self.flags,
            source_type=self.a_type,
            second_type=self.b_type,
            count=self.blocks,
            members=self._code.all_lanes(),
        )


def _mma(code: Emitter) -> None:
    product = _Product(code, _MMA_SHAPES)
    code.require_all("row", "col", product.sum_type)
    targets = code.targets()
    a = code.vector(product.a_type)
    b = code.vector(product.b_type)
    if product.rows == 8:  # A step has 16 rows, so the lower 8 are filled with zeros.
        a = [operand for upper in a for operand in (upper, code.constant(0))]
    sums = code.vector(product.sum_type)
    product.emit(targets, a=a, b=b, sums=sums, adds=code.constant(1))


def _wgmma(code: Emitter) -> None:
    """The asynchronous product of a warpgroup, which is four warps, and the instructions that go with it."""
    if code.flags("mma_async"):
        _wgmma_product(code)
        return
    code.require_all("sync", "aligned")
    if code.flags("fence"):
        code.emit("nop")
    else:
        group_operation(code, "products")


def _wgmma_product(code: Emitter) -> None:
    """B lies in shared memory, and a *descriptor* says where. A is given either by a descriptor or in registers."""
    product = _Product(code, _WGMMA_SHAPES)
    product.flags.append("async")
    sums = code.targets()
    a = code.vector("b64")
    b_descriptor, adds = code.inputs(2)
    a_is_descriptor = len(a) == 1

    if product.sum_type != "s32":
        a_scale, b_scale = code.text(), code.text()
        if (a_scale, b_scale) != ("1", "1"):
            raise Unsupported("a negated factor")
    # Only a factor of 16-bit elements in shared memory has an operand that says whether it is transposed.
    may_transpose = bits_of(product.a_type) == 16
    a_flags = ["trans"] if may_transpose and a_is_descriptor and code.text() == "1" else []
    b_flags = ["trans"] if may_transpose and code.text() == "1" else []

    scratch = code.temporary()
    b = [code.temporary(), code.temporary()]
    if a_is_descriptor:
        # A *tile* is 8 rows of A or 8 columns of B. Each of the four warps takes two tiles of A, and all of B.
        warp = code.emit("and", "b32", [scratch], [ENUMS["REG_WARPID"], code.constant(3)])
        first_tile = code.emit("add", "u32", [scratch], [warp, warp])
        a_descriptor = a[0]
        a = [code.temporary() for _ in range(4)]
        _load_tiles(code, a, descriptor=a_descriptor, first_tile=first_tile, scratch=scratch, flags=a_flags)

    for tile in range(product.columns // 8):
        _load_tiles(code, b, descriptor=b_descriptor, first_tile=code.constant(tile), scratch=scratch, flags=b_flags)
        start = tile * product.sum_registers
        tile_sums = sums[start : start + product.sum_registers]
        product.emit(tile_sums, a=a, b=b, sums=tile_sums, adds=adds)


def _load_tiles(
    code: Emitter, targets: list[int], *, descriptor: int, first_tile: int, scratch: int, flags: list[str]
) -> None:
    """Read tiles from shared memory as `ldmatrix` would, from the row addresses that their descriptor implies."""
    addresses = code.emit("described_rows", "b32", [scratch], [descriptor, first_tile], flags, count=len(targets) // 2)
    code.emit(
        "load_matrix",
        "b16",
        targets,
        flags=[*flags, "async"],
        space="shared",
        address=addresses,
        count=len(targets),
        members=code.all_lanes(),
    )


DECODERS: dict[str, Decoder] = {"mma": _mma, "wgmma": _wgmma}
