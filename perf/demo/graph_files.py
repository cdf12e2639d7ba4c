"""Reads the arrays in a graph file: NumPy's and torch's formats, Matrix Market, or an edge list.

A file that cannot be used raises ValueError. No code is ever unpickled. docs/reference/formats.md describes the files.
"""

import gzip
import io
import json
import pickle
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tkernels.perf.demo.edge_lists import Array, read_edge_list

# From an array's name in a file to our name for it. If a file has both OGB's name and PyG's, the later one here wins.
_ARRAY_NAMES = {"edge_index": "edge_index", "node_feat": "x", "node_label": "y", "x": "x", "y": "y"}
_GZIP_MAGIC = b"\x1f\x8b"


class GraphArrays(NamedTuple):
    """What a graph file holds. The arrays' shapes and dtypes have not been checked."""

    edge_index: Array
    x: Array | None = None
    y: Array | None = None
    # For a text file, a sentence that tells the user which columns were read.
    columns_note: str | None = None


def read_arrays(path: Path, columns: str | None) -> GraphArrays:
    """Read a file in the format that its suffix names, or else as text. `columns` is the user's `--columns`."""
    binary_readers = {".pt": _read_torch, ".pth": _read_torch, ".npz": _read_npz, ".npy": _read_npy}
    read_binary = binary_readers.get(path.suffix.lower())
    if read_binary is None:
        return _read_text(path, columns)
    if columns:
        raise ValueError("--columns is for an edge list as text")
    return read_binary(path)


def _read_npy(path: Path) -> GraphArrays:
    return GraphArrays(_read_array("the array", lambda: np.load(path, allow_pickle=False)))


def _read_npz(path: Path) -> GraphArrays:
    with path.open("rb") as file:
        try:
            return _named_arrays(np.lib.npyio.NpzFile(file, allow_pickle=False))
        except zipfile.BadZipFile:
            raise ValueError("not an .npz file, or one cut short; write it with numpy.savez") from None


def _read_torch(path: Path) -> GraphArrays:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            "it holds more than tensors, and code is never unpickled; for a PyG graph, save data.to_dict()"
        ) from error
    except Exception as error:
        raise ValueError("not a file from torch.save, or one cut short") from error

    named = saved if isinstance(saved, dict) else {"edge_index": saved}
    return _named_arrays({name: value for name, value in named.items() if value is not None})


def _named_arrays(saved: Mapping[str, Any]) -> GraphArrays:
    """Pick the edges, features and labels out of an archive or a dict."""
    if "edge_index" not in saved:
        raise ValueError(f"it has no array named edge_index, only {list(saved)[:8]}")

    arrays = {}
    for saved_name, our_name in _ARRAY_NAMES.items():
        if saved_name not in saved:
            continue
        try:
            arrays[our_name] = _read_array(saved_name, partial(saved.__getitem__, saved_name))
        except ValueError:
            if our_name != "y":  # The graph is still usable without its labels.
                raise
    return GraphArrays(arrays["edge_index"], x=arrays.get("x"), y=arrays.get("y"))


def _read_array(name: str, read: Callable[[], Any]) -> Array:
    """Call `read`, and return its array or tensor as a NumPy array. Any failure becomes a ValueError."""
    try:
        array = read()
        if isinstance(array, torch.Tensor):
            if array.dtype == torch.bfloat16:  # NumPy has no bfloat16.
                array = array.float()
            array = array.to_dense().numpy(force=True)
    except Exception as error:  # zipfile, its decompressors and NumPy's parser each have errors of their own.
        if "allow_pickle" in str(error):
            raise ValueError(f"{name} holds pickled objects, which are never loaded; save a numeric array") from error
        raise ValueError(f"{name} cannot be read ({error})") from error

    if not isinstance(array, np.ndarray):
        raise ValueError(f"{name} is not a numpy array or a tensor")
    return array


def _read_text(path: Path, columns: str | None) -> GraphArrays:
    text = _text_in(path)
    banner = re.search(r"(?im)^[\s%]*MatrixMarket", text[:1000])
    if banner:
        return _read_matrix_market(text[banner.end() :])
    edge_index, columns_note = read_edge_list(text, columns)
    return GraphArrays(edge_index, columns_note=columns_note)


def _text_in(path: Path) -> str:
    """The file's text, which may be gzipped, and in UTF-8, UTF-16 or UTF-32."""
    stored = path.read_bytes()
    if stored.startswith(_GZIP_MAGIC):
        try:
            stored = gzip.decompress(stored)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"the gzip file is damaged or cut short ({error})") from error

    # `json` happens to have the standard library's detector of these encodings.
    text = stored.decode(json.detect_encoding(stored), errors="replace")
    if "\0" in text:
        raise ValueError("it is not text, and its name does not end in .npz, .npy or .pt")
    return text


def _read_matrix_market(after_banner: str) -> GraphArrays:
    import scipy

    # Files vary in how they write the banner, so SciPy is given the standard one.
    matrix = scipy.sparse.coo_array(scipy.io.mmread(io.StringIO("%%MatrixMarket" + after_banner)))
    note = "Sources are the matrix's rows, and targets its columns."
    return GraphArrays(np.stack(matrix.coords), columns_note=note)
