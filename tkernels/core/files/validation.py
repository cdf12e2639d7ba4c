"""JSON values checked against dataclasses by pydantic, with the first complaint put in a user's words."""

import json
import reprlib
from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

_EXPECTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a number",
    "string_type": "a string",
    "list_type": "a list",
    "dict_type": "an object",
    "dataclass_type": "an object",
}


@cache
def _adapter(schema: Any) -> TypeAdapter[Any]:
    # pydantic takes a config for a container, whose dataclasses inherit it, but not for a dataclass itself.
    return TypeAdapter(tuple[schema], config=ConfigDict(strict=True, extra="forbid", allow_inf_nan=False))


def shown(value: Any) -> str:
    if isinstance(value, (list, dict)):
        return "a list" if isinstance(value, list) else "an object"
    return reprlib.repr(value) if isinstance(value, str) else json.dumps(value)[:30]


def place_of(steps: Iterable[int | str]) -> str:
    """The path to a value inside a file, such as `rows[0].timings.auto`."""
    named = (f".{step}" if str(step).isidentifier() else f"[{shown(step)}]" for step in steps if step != "")
    return "".join(named).removeprefix(".") or "the file"


def validated(schema: Any, value: Any, field: str) -> Any:
    try:
        return _adapter(schema).validate_json(json.dumps([value]))[0]
    except ValidationError as error:
        raise ValueError(_complaint(error.errors(), value, field)) from error


def _complaint(errors: list[Any], value: Any, field: str) -> str:
    first = errors[0]
    kind = first["type"]
    steps: list[Any] = [field, *first["loc"][1:]]
    if kind == "missing":
        return f"{place_of(steps)} is missing"
    if kind == "unexpected_keyword_argument":
        return f"{place_of(steps[:-1])} has an unknown field, {shown(steps[-1])}"
    if steps[-1] == "[key]":
        return f"the keys of {place_of(steps[:-2])} must be whole numbers, not {shown(steps[-2])}"
    if kind == "value_error":
        return f"{place_of(steps)} is malformed: {first['ctx']['error']}"
    # For a union, pydantic complains once for each member, and appends the member's name to the path. So follow the
    # path only as far as it leads through the data, and then join the complaints about that place.
    depth = 1
    while depth < len(steps) and (isinstance(value, list if type(steps[depth]) is int else dict)):
        if isinstance(value, dict) and steps[depth] not in value:
            break
        value, depth = value[steps[depth]], depth + 1
    here = [error for error in errors if error["loc"][1:depth] == first["loc"][1:depth]]
    if kind == "literal_error":
        return f"{place_of(steps[:depth])} must be {first['ctx']['expected']}, not {shown(value)}"
    if kind in _EXPECTED:
        expected = " or ".join(dict.fromkeys(_EXPECTED.get(error["type"], error["msg"]) for error in here))
        return f"{place_of(steps[:depth])} must be {expected}, not {shown(value)}"
    return f"{place_of(steps[:depth])} is malformed: {first['msg']}"
