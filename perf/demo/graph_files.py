"""The arrays in a graph file, by format. A file that cannot be used raises ValueError. No code is ever unpickled."""

import gzip
import io
import json
import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]

# OGB's names, then PyG's, which win.
_ARRAYS = {"edge_index": "edge_index", "node_feat": "x", "node_label": "y", "x": "x", "y": "y"}
_ROLES = [rf"({names})[ _.]?(node)?[ _.]?(id)?" for names in ("source|src|from|head", "target|dst|dest|to|tail")]
_NO_ROW = r'[\s,;|"]*($|%|//|#(?!N/A|[A-Z/0]+[!?]))'  # Blank or a comment, which a spreadsheet's #REF! is not.
_ROW_NUMBER_NAMES = r"|[\d.]+|index|unnamed.*"
_ADVICE = "if each row is an edge, give --columns SOURCE,TARGET as names or as numbers from 1"
# Of the general number formats, `%g` keeps the fewest digits.
_DIGITS_NEVER_ROUNDED = 6
_NUMBER, _WHOLE = r"[-+]?[\d.]+(e[-+]?\d+)?", r"[-+]?\d+(\.0*)?|\d\.\d+e\+\d+"


def read_arrays(path: Path, columns: str | None) -> tuple[dict[str, Array], str | None]:
    """`edge_index`, and `x` and `y` if the file has them; and for text, a sentence on which columns were read."""
    read = {".pt": _read_torch, ".pth": _read_torch, ".npz": _read_archive, ".npy": _read_npy}.get(path.suffix.lower())
    if read and columns:
        raise ValueError("--columns is for an edge list as text")
    return (read(path), None) if read else _read_text(path, columns)


def _named_arrays(saved: Mapping[str, Any]) -> dict[str, Array]:
    if "edge_index" not in saved:
        raise ValueError(f"it has no array named edge_index, only {list(saved)[:8]}")
    arrays = {}
    for name in filter(saved.__contains__, _ARRAYS):
        with suppress(ValueError) if _ARRAYS[name] == "y" else nullcontext():  # Nothing depends on the labels.
            arrays[_ARRAYS[name]] = _read_array(name, partial(saved.__getitem__, name))
    return arrays


def _read_array(name: str, read: Callable[[], Any]) -> Array:
    try:
        array = read()
        if isinstance(array, torch.Tensor):
            array = (array.float() if array.dtype == torch.bfloat16 else array).to_dense().numpy(force=True)
    except Exception as error:  # zipfile, its decompressors and numpy's parser each have errors of their own.
        if "allow_pickle" in str(error):
            raise ValueError(f"{name} holds pickled objects, which are never loaded; save a numeric array") from error
        raise ValueError(f"{name} cannot be read ({error})") from error
    if not isinstance(array, np.ndarray):
        raise ValueError(f"{name} is not a numpy array or a tensor")
    return array


def _read_npy(path: Path) -> dict[str, Array]:
    return {"edge_index": _read_array("the array", lambda: np.load(path, allow_pickle=False))}


def _read_archive(path: Path) -> dict[str, Array]:
    with path.open("rb") as file, suppress(zipfile.BadZipFile):
        return _named_arrays(np.lib.npyio.NpzFile(file, allow_pickle=False))
    raise ValueError("not an .npz file, or one cut short; write it with numpy.savez")


def _read_torch(path: Path) -> dict[str, Array]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            "it holds more than tensors, and code is never unpickled; of a PyG graph, save data.to_dict()"
        ) from error
    except Exception as error:
        raise ValueError("not a file from torch.save, or one cut short") from error
    named = saved if isinstance(saved, dict) else {"edge_index": saved}
    return _named_arrays({name: value for name, value in named.items() if value is not None})


def _read_text(path: Path, columns: str | None) -> tuple[dict[str, Array], str]:
    stored = path.read_bytes()
    try:
        stored = gzip.decompress(stored) if stored.startswith(b"\x1f\x8b") else stored
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"the gzip file is damaged or cut short ({error})") from error
    text = stored.decode(json.detect_encoding(stored), errors="replace")
    if "\0" in text:
        raise ValueError("it is not text, and its name does not end in .npz, .npy or .pt")
    if banner := re.search(r"(?im)^[\s%]*MatrixMarket", text[:1000]):
        import scipy

        matrix = scipy.sparse.coo_array(scipy.io.mmread(io.StringIO("%%MatrixMarket" + text[banner.end() :])))
        return {"edge_index": np.stack(matrix.coords)}, "Sources are the matrix's rows, and targets its columns."
    lines = re.sub(r" \{.*\}|(?<=\d)[ \t]+# .*", "", text).splitlines()  # An edge may end in a dict or a comment.
    try:
        return _read_table(lines, columns)
    except ValueError as error:
        raise ValueError(f"{error}. The file begins {[line[:50] for line in lines[:4]]}") from error


def _read_table(lines: list[str], columns: str | None) -> tuple[dict[str, Array], str]:
    declared = re.fullmatch(r'(?i)"?sep=(.)"?[,;]*', lines[0]) if lines else None  # A line for Excel.
    rows = [line for line in lines[bool(declared) :] if not re.match(_NO_ROW, line)]
    numbered = [row for row in rows if re.search(r"\d", row)]
    if not numbered:
        raise ValueError("it has no edges between numeric ids")
    typical = numbered[len(numbered) // 2]  # Neither a title nor a footer.
    found = re.search(r"[,;|\t]", re.sub(r'"[^"]*"', "", typical))
    delimiter = found[0] if found and not re.fullmatch(r"[\d ]+\t[\d\s]+", rows[0]) else None
    delimiter = declared[1] if declared else delimiter
    load = partial(np.loadtxt, delimiter=delimiter, comments=None, quotechar='"', ndmin=1)

    def cells(line: str) -> list[str]:
        return [cell.strip(' "').lower() for cell in load([line], object)] if line.strip() else []

    while len(rows) > 1 and _is_title(cells(rows[0]), cells(rows[1]), len(cells(typical))):
        rows.pop(0)
    first, usual = ([bool(re.fullmatch(_NUMBER, cell)) for cell in cells(row)] for row in (rows[0], typical))
    has_header, width = len(rows) > 1 and (not any(first) or first[0] < usual[0]), len(usual)
    if has_header and not columns and _is_spoilt_edge(cells(rows[0])):
        has_header = False
    # NumPy and SNAP write the header as the last comment.
    above = ["", *lines][lines.index(rows[0])]
    comment = above.lstrip("#%/ ") if re.match(_NO_ROW, above) else ""
    names = cells(rows.pop(0) if has_header else comment)
    if has_header and not re.search(r"\d", rows[0]):
        raise ValueError(f"{rows[0][:50]!r} is no edge; if it is the header, put # before the title above it")
    if len(names) != width and has_header and not columns:
        raise ValueError(f"the header or title has {len(names)} columns, and the rows {width}; {_ADVICE}")
    names = names if len(names) == width and not names[0].isdecimal() else []
    places = _places(names, cells(rows[0]), width, columns)
    edges = _ids(load, lines, rows, places, width)
    if edges.dtype.kind == "f":
        for at in places:
            _refuse_rounded_ids(load(rows, object, usecols=at).tolist())
    like_pandas = not has_header and edges[:, 0].tolist() == [0, 1]  # Its header for columns with no names.
    like_counts = not has_header and edges[1, 0] == len(rows) - 1 > 1 and edges[0, 0] >= edges[:, 1:].max()
    if not columns and (like_counts or (like_pandas and len(rows) > 1 and edges[:, 1:].min() > 1)):
        raise ValueError(f"{rows[0]!r} may be a header, or count the nodes and edges; if so put # before it; {_ADVICE}")
    source, target = (f"column {at + 1}" + (f" ({names[at]!r})" if names else "") for at in places)
    read = f"Sources are {source} and targets {target}, from line {lines.index(rows[0]) + 1} on"
    return {"edge_index": edges}, read + (f": {rows[0]!r} is an edge, not a header." if like_pandas else ".")


def _names_an_end(cells: list[str]) -> bool:
    return any(re.fullmatch(role, cell) for role in _ROLES for cell in cells)


def _is_title(cells: list[str], following: list[str], width: int) -> bool:
    """Whether a row above the edges is text that can be neither an edge nor their header."""
    if not cells[0][:1].isalpha():
        return False
    if _names_an_end(following) and not any(re.fullmatch(_NUMBER, cell) for cell in following):
        return True
    is_one_cell = width > 1 and not any(cells[1:])
    is_sentence = len(cells) > width and not any(re.fullmatch(_NUMBER, cell) for cell in cells[1:width])
    return (is_one_cell or is_sentence) and not _names_an_end(cells)


def _is_spoilt_edge(cells: list[str]) -> bool:
    """Whether a first row such as `5x,7` is an edge with a bad cell. pandas writes headers such as `index,0`."""
    is_named = re.fullmatch(_ROW_NUMBER_NAMES, cells[0]) or _names_an_end(cells)
    return len(cells) > 1 and bool(re.fullmatch(_NUMBER, cells[1])) and not is_named


def _refuse_rounded_ids(column: list[str]) -> None:
    """An id such as 1.23457E+11 has lost its last digits, so several nodes may have become one."""
    shortened, most_digits = [], _DIGITS_NEVER_ROUNDED
    for cell in map(str.strip, column):
        mantissa, _, exponent = cell.lower().partition("e")
        whole, _, fraction = mantissa.lstrip("+-").partition(".")
        digits = len(whole) + int(exponent or 0)
        if digits <= len(whole + fraction):
            most_digits = max(most_digits, digits)
        else:
            shortened.append((cell, digits, bool(fraction)))
    # R shortens round numbers alone, as 1e+06. Ids as long that are written in full show that nothing was rounded.
    for cell, digits, has_fraction in shortened:
        if digits > most_digits or (has_fraction and digits <= _DIGITS_NEVER_ROUNDED):
            raise ValueError(f"the id {cell} has been rounded, as by a spreadsheet; save the ids with all their digits")


def _places(names: list[str], first: list[str], width: int, columns: str | None) -> list[int]:
    """Those of the sources and the targets: as given, as named, or the only two columns that can be ids."""
    wanted = [re.escape(each.strip()) for each in columns.lower().split(",")] if columns else _ROLES
    numbers = [str(at + 1) for at in range(width)]
    found = [
        [at for at, name in enumerate(numbers if each.isdecimal() else names) if re.fullmatch(each, name)]
        for each in wanted
    ]
    if list(map(len, found)) == [1, 1] and found[0] != found[1]:
        return found[0] + found[1]
    if columns:
        raise ValueError(f"--columns must be two of {[*names, *numbers][:20]}, not {columns!r}")
    is_pair = width == 2 or (width == len(first) == 3 and not re.fullmatch(_WHOLE, first[2]))
    if is_pair and not any(found) and not any(re.fullmatch(_ROW_NUMBER_NAMES, name) for name in names[:2]):
        return [0, 1]
    doubt = f"no header says which of its {width} columns are the source and the target; {_ADVICE}"
    raise ValueError(doubt if width > 1 else "an edge needs two columns")


def _ids(load: Callable[..., Array], lines: list[str], rows: list[str], places: list[int], width: int) -> Array:
    for dtype in (np.int64, np.uint64, np.float64):
        unread = iter(rows)
        # Old numpy cuts 1.5 down to 1, with a warning.
        with suppress(ValueError, OverflowError, DeprecationWarning), warnings.catch_warnings(action="error"):
            table = load(unread, [(str(at), dtype if at in places else "U1") for at in range(width)])
            if len(table) == len(rows):
                return np.stack([table[str(at)] for at in places])
            unread = dropwhile(lambda row: row.count('"') % 2 == 0, rows)  # An open quotation took several rows.
            next(unread, None)
    row = rows[-1 - len(list(unread))]
    line = len(lines) - lines[::-1].index(row)
    cells = [cell.strip() for cell in load([row], object)]
    bad = [at for at in places if len(cells) == width and not re.fullmatch(_NUMBER, cells[at].lower())]
    cause = f": column {bad[0] + 1} holds {cells[bad[0]][:50]!r}" if bad else ""
    raise ValueError(f"line {line}, {row[:50]!r}, is not a row of {width} columns with two numeric ids{cause}")
