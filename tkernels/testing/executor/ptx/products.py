"""Decoders of the tensor cores' instructions. Each becomes products of 16 rows and 8 columns; see products.c."""

import re
from collections.abc import Callable, Sequence

from tkernels.testing.executor.ptx.communication import group_operation
from tkernels.testing.executor.ptx.emitting import NONE, Emitter, Unsupported, bits_of
from tkernels.testing.executor.ptx.native import ENUMS

_SUMS = ("f16", "f32", "f64", "s32")
_FACTORS = ("f16", "bf16", "tf32", "f64", "e4m3", "e5m2", "s8", "u8")
_MMA_SHAPES = {f"m{rows}n8k{depth}" for rows in (8, 16) for depth in (4, 8, 16, 32)}
_WGMMA_SHAPES = {f"m64n{columns}k{depth}" for columns in range(8, 257, 8) for depth in (8, 16, 32)}


class _Product:
    """The shape and the types that a statement names."""

    def __init__(self, code: Emitter, shapes: set[str]) -> None:
        for modifier in ("sync", "aligned"):
            code.required((modifier,))
        self.code, self.flags = code, code.flags("satfinite")
        self.rows, self.columns, depth = map(int, re.findall(r"\d+", code.required(shapes)))
        self.type, self.a_type, self.b_type = code.required(_SUMS), code.required(_FACTORS), code.required(_FACTORS)
        # A block is as deep as one register in each of four lanes.
        self.blocks = depth * bits_of(self.a_type) // (4 * max(32, bits_of(self.a_type)))
        self.sum_registers = 2 if self.type == "f16" else 4

    def emit(self, targets: Sequence[int], a: list[int], b: list[int], sums: list[int], adds: int) -> None:
        if (len(a), len(b)) != (2 * self.blocks, self.blocks):
            raise Unsupported
        sources = [NONE] * ENUMS["PRODUCT_ADDS"] + [adds]
        for name, operands in {"PRODUCT_A": a, "PRODUCT_B": b, "PRODUCT_SUMS": sums}.items():
            sources[ENUMS[name] : ENUMS[name] + len(operands)] = operands
        self.code.emit(
            "product",
            self.type,
            targets,
            sources,
            self.flags,
            source_type=self.a_type,
            second_type=self.b_type,
            count=self.blocks,
            members=self.code.constant(-1),
        )


def _mma(code: Emitter) -> None:
    product = _Product(code, _MMA_SHAPES)
    for modifier in ("row", "col", product.type):
        code.required((modifier,))
    targets, a, b = code.targets(), code.vector(product.a_type), code.vector(product.b_type)
    if product.rows == 8:
        a = [operand for upper in a for operand in (upper, code.constant(0))]
    product.emit(targets, a, b, code.vector(product.type), code.constant(1))


def _load_tiles(code: Emitter, targets: list[int], rows: int, descriptor: int, first: int, flags: list[str]) -> None:
    """An operand in shared memory is read as ldmatrix would read it, from the rows that its descriptor implies."""
    code.emit("described_rows", "b32", [rows], [descriptor, first], flags, count=len(targets) // 2)
    flags, everyone = [*flags, "async"], code.constant(-1)
    code.emit(
        "load_matrix", "b16", targets, [], flags, space="shared", address=rows, count=len(targets), members=everyone
    )


def _wgmma_product(code: Emitter) -> None:
    product = _Product(code, _WGMMA_SHAPES)
    product.flags.append("async")
    sums, a, (b_descriptor, adds) = code.targets(), code.vector("b64"), code.inputs(2)
    is_a_described = len(a) == 1
    if product.type != "s32" and (code.text(), code.text()) != ("1", "1"):
        raise Unsupported("a negated factor")
    may_transpose = bits_of(product.a_type) == 16
    a_flags = ["trans"] if may_transpose and is_a_described and code.text() == "1" else []
    b_flags = ["trans"] if may_transpose and code.text() == "1" else []
    rows, b = code.temporary(), [code.temporary(), code.temporary()]
    if is_a_described:  # Each of a warpgroup's four warps takes two tiles of A, and all of B.
        code.emit("and", "b32", [rows], [ENUMS["REG_WARPID"], code.constant(3)])
        code.emit("add", "u32", [rows], [rows, rows])
        a_descriptor, a = a[0], [code.temporary() for _ in range(4)]
        _load_tiles(code, a, rows, a_descriptor, rows, a_flags)
    for tile in range(product.columns // 8):
        _load_tiles(code, b, rows, b_descriptor, code.constant(tile), b_flags)
        own = sums[tile * product.sum_registers :][: product.sum_registers]
        product.emit(own, a, b, own, adds)


def _wgmma(code: Emitter) -> None:
    if code.flags("mma_async"):
        _wgmma_product(code)
        return
    for modifier in ("sync", "aligned"):
        code.required((modifier,))
    if code.flags("fence"):
        code.emit("nop")
    else:
        group_operation(code, "products")


DECODERS: dict[str, Callable[[Emitter], None]] = {"mma": _mma, "wgmma": _wgmma}
