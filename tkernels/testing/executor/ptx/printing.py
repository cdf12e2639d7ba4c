"""CUDA's `vprintf`, which `tl.device_print` calls."""

import ctypes
import re
import sys
from typing import Any

_CONVERSION = re.compile(r"%(?P<style>[-+ #0-9.]*)(?P<length>[hl]*)(?P<kind>[diuxXcpsfFeEgG%])")


def _value_type(kind: str, is_long: bool) -> Any:
    if kind in "di":
        return ctypes.c_int64 if is_long else ctypes.c_int32
    if kind in "uxXcp":
        return ctypes.c_uint64 if is_long or kind == "p" else ctypes.c_uint32
    return ctypes.c_char_p if kind == "s" else ctypes.c_double


def _print(template: bytes, address: int) -> None:
    def convert(found: re.Match[str]) -> str:
        nonlocal address
        if (kind := found["kind"]) == "%":
            return "%"
        value_type = _value_type(kind, "l" in found["length"])
        size = ctypes.sizeof(value_type)
        address += -address % size + size
        value = value_type.from_address(address - size).value
        pattern = "%#x" if kind == "p" else f"%{found['style']}{kind}"
        return str(pattern % (value.decode(errors="replace") if kind == "s" else value))

    sys.stdout.write(_CONVERSION.sub(convert, template.decode(errors="replace")))


vprintf = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)(_print)
