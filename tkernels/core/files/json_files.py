"""Versioned JSON files: tuning tables, recorded shapes and results."""

import json
import os
import re
import uuid
from pathlib import Path
from typing import Any, TypeVar

Contents = TypeVar("Contents")

# A user who deletes the last line of a list leaves this comma. No JSON string has a line break, so none can match.
_DANGLING_COMMA = re.compile(r",(?=[ \t\r]*\n\s*\])")


class FileError(ValueError):
    """A file that cannot be used. The message names it and the cause."""


def render(item: Any) -> bytes:
    return json.dumps(item, allow_nan=False).encode()


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from error


def _decoded(path: Path, stored: bytes) -> Any:
    try:
        return json.loads(_DANGLING_COMMA.sub(" ", stored.decode(json.detect_encoding(stored))))
    except (ValueError, RecursionError) as error:
        if re.search(rb"(?m)^<{7} ", stored):
            raise FileError(f"{path}: it holds the markers of a merge conflict; resolve that first") from error
        raise FileError(f"{path}: not valid JSON ({error})") from error


def kind_of_file(path: Path) -> str | None:
    """The kind that a file's format names, such as "table"."""
    document = _decoded(path, read_bytes(path))
    name = document.get("format") if isinstance(document, dict) else None
    return name.removeprefix("tkernels-") if isinstance(name, str) else None


def read_document(path: Path, kind: str, version: int, stored: bytes | None = None) -> dict[str, Any]:
    """The contents of a file whose format is `tkernels-<kind>`, at `version` or older.

    `stored` is the file's bytes, if the caller has read them already.
    """
    document = _decoded(path, read_bytes(path) if stored is None else stored)
    if not isinstance(document, dict) or document.get("format") != f"tkernels-{kind}":
        raise FileError(f"{path}: not a tkernels {kind} file")
    found = document.get("version")
    if type(found) is not int or found < 1:
        raise FileError(f"{path}: the format version is {found!r}, not a number from 1 up")
    if found > version:
        raise FileError(f"{path}: format version {found} is newer than this tkernels reads ({version}); upgrade it")
    return document


def parse(path: Path, schema: type[Contents], value: Any, field: str = "") -> Contents:
    """`value`, which is the document in `path` or one `field` of it, as the dataclasses that `schema` names."""
    from tkernels.core.files.validation import validated  # pydantic is slow to import, and most programs read no file.

    try:
        contents: Contents = validated(schema, value, field)
    except ValueError as error:
        raise FileError(f"{path}: {error}") from error
    return contents


def read_list(
    path: Path, kind: str, version: int, field: str, schema: type[Contents], stored: bytes | None = None
) -> Contents:
    """The one list that a file holds."""
    document = read_document(path, kind, version, stored)
    if field not in document:
        raise FileError(f"{path}: the list of {field} is missing")
    return parse(path, schema, document[field], field)


def write_document(path: Path, kind: str, version: int, contents: dict[str, Any]) -> bytes:
    """Replace `path` in one step, so that a reader or a crash never meets half a file. Returns what it wrote.

    Each item of a list gets one line, which keeps files short and their diffs readable. An item of type bytes is
    taken to be JSON already.
    """
    parts: list[bytes] = []
    for name, value in {"format": f"tkernels-{kind}", "version": version, **contents}.items():
        parts += [b",\n " if parts else b"{\n ", render(name), b": "]
        if isinstance(value, list) and value:
            lines = [item if type(item) is bytes else render(item) for item in value]
            separated = [b",\n  "] * (2 * len(lines) - 1)  # One join copies a large table only once.
            separated[::2] = lines
            parts += [b"[\n  ", *separated, b"\n ]"]
        else:
            parts.append(render(value))
    stored = b"".join([*parts, b"\n}\n"])
    if path.exists() and not path.is_file():  # A device or a pipe must not be replaced by a file.
        path.write_bytes(stored)
        return stored
    path = path.resolve()  # Write to a link's target, and keep the link.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(stored)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return stored
