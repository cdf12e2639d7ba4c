"""CUDA's `vprintf`, which `tl.device_print` compiles to. The C interpreter calls back into this module for it."""

import ctypes
import re
import sys
from typing import Any

_CONVERSION = re.compile(r"%(?P<style>[-+ #0-9.]*)(?P<length>[hl]*)(?P<kind>[diuxXcpsfFeEgG%])")


def _value_type(kind: str, *, is_long: bool) -> Any:
    """The C type of the value that a conversion such as `%d` or `%lu` consumes."""
    if kind in "di":
        return ctypes.c_int64 if is_long else ctypes.c_int32
    if kind in "uxXcp":
        return ctypes.c_uint64 if is_long or kind == "p" else ctypes.c_uint32
    return ctypes.c_char_p if kind == "s" else ctypes.c_double


def _print(template: bytes, address: int) -> None:
    """Print `template`. Its values lie one after another from `address` on, each aligned to its own size."""

    def convert(found: re.Match[str]) -> str:
        nonlocal address
        if (kind := found["kind"]) == "%":
            return "%"
        value_type = _value_type(kind, is_long="l" in found["length"])
        size = ctypes.sizeof(value_type)
        address += -address % size
        value = value_type.from_address(address).value
        address += size

        if kind == "s":
            value = value.decode(errors="replace")
        pattern = "%#x" if kind == "p" else f"%{found['style']}{kind}"
        return str(pattern % value)

    sys.stdout.write(_CONVERSION.sub(convert, template.decode(errors="replace")))


vprintf = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)(_print)
