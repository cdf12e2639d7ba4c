"""Parses an edge list: a text file with one edge on each line, such as a CSV file.

Such files come from many tools, so the parser works out the delimiter, the header and the two columns of node ids.
A wrong guess would silently give another graph. So an ambiguous file raises a ValueError that says what to do.

A *line* is any line of the file. A *row* is a line that is neither blank nor a comment, and is made of *cells*.
"""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# What may follow an edge on its line: networkx's dict of attributes, or a comment.
_TRAILER = r" \{.*\}|(?<=\d)[ \t]+# .*"
# The start of a blank line or a comment. A spreadsheet's error, such as #REF! or #N/A, is not a comment.
_BLANK_OR_COMMENT = r'[\s,;|"]*($|%|//|#(?!N/A|[A-Z/0]+[!?]))'
# A first line such as `sep=;`, which tells Excel the delimiter.
_EXCEL_DELIMITER_LINE = r'(?i)"?sep=(.)"?[,;]*'

# These patterns match whole cells, in lower case.
_NUMBER = r"[-+]?[\d.]+(e[-+]?\d+)?"
_WHOLE_NUMBER = r"[-+]?\d+(\.0*)?|\d\.\d+e\+\d+"
_SOURCE_NAME = r"(source|src|from|head)[ _.]?(node)?[ _.]?(id)?"
_TARGET_NAME = r"(target|dst|dest|to|tail)[ _.]?(node)?[ _.]?(id)?"
# The names that a column of row numbers gets, as from pandas. The empty name is one of them.
_ROW_NUMBER_NAME = r"|[\d.]+|index|unnamed.*"

# Of the usual number formats, `%g` keeps the fewest digits, and it keeps this many.
_DIGITS_NEVER_ROUNDED = 6
_ADVICE = "if each row is an edge, give --columns SOURCE,TARGET as names or as numbers from 1"


class EdgeList(NamedTuple):
    edge_index: Array
    # A sentence that tells the user which columns were read.
    columns_note: str


@dataclass(frozen=True)
class _Splitter:
    """Splits rows into cells, with NumPy's parser."""

    delimiter: str | None  # None splits at any run of whitespace.

    def load(self, rows: Iterable[str], dtype: Any, column: int | None = None) -> Array:
        return np.loadtxt(rows, dtype, delimiter=self.delimiter, comments=None, quotechar='"', ndmin=1, usecols=column)

    def cells(self, line: str) -> list[str]:
        """The cells of one line, in lower case and without quotes."""
        if not line.strip():
            return []
        return [cell.strip(' "').lower() for cell in self.load([line], object)]


@dataclass(frozen=True)
class _Table:
    """A file whose layout has been worked out."""

    lines: list[str]  # The whole file, for the line numbers in messages.
    rows: list[str]  # The rows that should each be an edge.
    splitter: _Splitter
    width: int
    names: list[str]  # The columns' names, or an empty list if they have none.
    has_header: bool


def read_edge_list(text: str, columns: str | None) -> EdgeList:
    """The edges in `text`, as a `[2, E]` array. `columns` is the user's `--columns SOURCE,TARGET`, if any."""
    lines = re.sub(_TRAILER, "", text).splitlines()
    try:
        table = _find_table(lines, are_columns_given=bool(columns))
        return _read_edges(table, columns)
    except ValueError as error:
        beginning = [line[:50] for line in lines[:4]]
        raise ValueError(f"{error}. The file begins {beginning}") from error


# Finding the delimiter, the titles and the header


def _find_table(lines: list[str], *, are_columns_given: bool) -> _Table:
    declared = re.fullmatch(_EXCEL_DELIMITER_LINE, lines[0]) if lines else None
    if declared and declared[1] == '"':
        raise ValueError("its sep= line must name a delimiter other than the quotation mark")
    body = lines[1:] if declared else lines
    rows = [line for line in body if not re.match(_BLANK_OR_COMMENT, line)]

    rows_with_digits = [row for row in rows if re.search(r"\d", row)]
    if not rows_with_digits:
        raise ValueError("it has no edges between numeric ids")
    typical_row = rows_with_digits[len(rows_with_digits) // 2]  # A row from the middle is neither title nor footer.

    splitter = _Splitter(declared[1] if declared else _guess_delimiter(rows[0], typical_row))
    typical_cells = splitter.cells(typical_row)
    width = len(typical_cells)

    while len(rows) > 1 and _is_title(splitter.cells(rows[0]), splitter.cells(rows[1]), width):
        rows.pop(0)

    first_cells = splitter.cells(rows[0])
    has_header = len(rows) > 1 and _looks_like_header(first_cells, typical_cells)
    if has_header and not are_columns_given and _is_damaged_edge(first_cells):
        has_header = False  # It is then read as an edge, and reported as a bad one.

    if has_header:
        names = first_cells
        rows.pop(0)
        if not re.search(r"\d", rows[0]):
            raise ValueError(f"{rows[0][:50]!r} is no edge; if it is the header, put # before the title above it")
        if len(names) != width and not are_columns_given:
            raise ValueError(f"the header or title has {len(names)} columns, and the rows {width}; {_ADVICE}")
    else:
        # NumPy and SNAP write the header as the last comment.
        names = splitter.cells(_comment_above(rows[0], lines))

    if len(names) != width or names[0].isdecimal():
        names = []
    return _Table(lines=lines, rows=rows, splitter=splitter, width=width, names=names, has_header=has_header)


def _guess_delimiter(first_row: str, typical_row: str) -> str | None:
    # In a file of bare numbers, some rows may use tabs and others spaces.
    if re.fullmatch(r"[\d ]+\t[\d\s]+", first_row):
        return None
    without_quoted_text = re.sub(r'"[^"]*"', "", typical_row)
    found = re.search(r"[,;|\t]", without_quoted_text)
    return found[0] if found else None


def _is_number(cell: str) -> bool:
    return re.fullmatch(_NUMBER, cell) is not None


def _names_source_or_target(cells: list[str]) -> bool:
    return any(re.fullmatch(_SOURCE_NAME, cell) or re.fullmatch(_TARGET_NAME, cell) for cell in cells)


def _is_title(cells: list[str], next_cells: list[str], width: int) -> bool:
    """Whether a row at the top of the file is text that can be neither an edge nor the header."""
    starts_with_letter = cells[0][:1].isalpha()
    if not starts_with_letter:
        return False

    header_follows = _names_source_or_target(next_cells) and not any(map(_is_number, next_cells))
    if header_follows:
        return True

    is_one_cell = width > 1 and not any(cells[1:])
    is_sentence = len(cells) > width and not any(map(_is_number, cells[1:width]))
    return (is_one_cell or is_sentence) and not _names_source_or_target(cells)


def _looks_like_header(cells: list[str], typical_cells: list[str]) -> bool:
    """Whether a row has no number at all, or starts with text where the other rows start with a number."""
    if not any(map(_is_number, cells)):
        return True
    return _is_number(typical_cells[0]) and not _is_number(cells[0])


def _is_damaged_edge(cells: list[str]) -> bool:
    """Whether a first row such as `5x,7` is an edge with a bad cell, and not a header such as pandas' `index,0`."""
    has_known_name = re.fullmatch(_ROW_NUMBER_NAME, cells[0]) or _names_source_or_target(cells)
    return len(cells) > 1 and _is_number(cells[1]) and not has_known_name


def _comment_above(row: str, lines: list[str]) -> str:
    """The text of the comment on the line just above `row`, or an empty string."""
    position = lines.index(row)
    if position == 0 or not re.match(_BLANK_OR_COMMENT, lines[position - 1]):
        return ""
    return lines[position - 1].lstrip("#%/ ")


# Choosing the columns


def _id_columns(table: _Table, columns: str | None) -> list[int]:
    """The positions of the source and target columns: as given, as named, or the only two that can hold ids."""
    first_cells = table.splitter.cells(table.rows[0])
    numbers = [str(position + 1) for position in range(table.width)]
    if columns:
        patterns = [re.escape(column.strip()) for column in columns.lower().split(",")]
    else:
        patterns = [_SOURCE_NAME, _TARGET_NAME]

    matches = []  # For each pattern, the positions of the columns that it matches.
    for pattern in patterns:
        labels = numbers if pattern.isdecimal() else table.names
        matches.append([position for position, label in enumerate(labels) if re.fullmatch(pattern, label)])

    has_one_of_each = [len(positions) for positions in matches] == [1, 1]
    if has_one_of_each and matches[0] != matches[1]:
        return matches[0] + matches[1]
    if columns:
        choices = [*table.names, *numbers][:20]
        raise ValueError(f"--columns must be two of {choices}, not {columns!r}")

    # A third column of whole numbers could hold ids too. Any other third column is a weight or a label.
    third_is_no_id = table.width == len(first_cells) == 3 and not re.fullmatch(_WHOLE_NUMBER, first_cells[2])
    has_two_candidates = table.width == 2 or third_is_no_id
    has_row_numbers = any(re.fullmatch(_ROW_NUMBER_NAME, name) for name in table.names[:2])
    if has_two_candidates and not any(matches) and not has_row_numbers:
        return [0, 1]

    if table.width <= 1:
        raise ValueError("an edge needs two columns")
    raise ValueError(f"no header says which of its {table.width} columns are the source and the target; {_ADVICE}")


# Reading the ids


def _read_edges(table: _Table, columns: str | None) -> EdgeList:
    id_columns = _id_columns(table, columns)
    edges = _parse_ids(table, id_columns)
    if edges.dtype.kind == "f":
        for column in id_columns:
            _refuse_rounded_ids(table.splitter.load(table.rows, object, column).tolist())

    first_row = table.rows[0]
    if not table.has_header and not columns and _first_edge_is_doubtful(edges):
        raise ValueError(
            f"{first_row!r} may be a header, or count the nodes and edges; if so put # before it; {_ADVICE}"
        )

    source, target = (_describe_column(column, table.names) for column in id_columns)
    note = f"Sources are {source} and targets {target}, from line {table.lines.index(first_row) + 1} on"
    if not table.has_header and _starts_like_pandas_header(edges):
        return EdgeList(edges, f"{note}: {first_row!r} is an edge, not a header.")
    return EdgeList(edges, f"{note}.")


def _describe_column(column: int, names: list[str]) -> str:
    return f"column {column + 1} ({names[column]!r})" if names else f"column {column + 1}"


def _starts_like_pandas_header(edges: Array) -> bool:
    """pandas writes the header `0,1` for two columns that have no names."""
    return bool(edges[:, 0].tolist() == [0, 1])


def _first_edge_is_doubtful(edges: Array) -> bool:
    """Whether the first row may be no edge, although it is two numbers."""
    first_source, first_target = edges[:, 0]
    others = edges[:, 1:]
    other_count = others.shape[1]

    # Some formats open with the number of nodes and the number of edges.
    if other_count > 1 and first_target == other_count and first_source >= others.max():
        return True
    # A first row of `0,1` is suspect if neither node appears again.
    return bool(_starts_like_pandas_header(edges) and other_count > 0 and others.min() > 1)


def _parse_ids(table: _Table, id_columns: list[int]) -> Array:
    """The two columns as a `[2, E]` array, in the first dtype that can read all of them."""
    for dtype in (np.int64, np.uint64, np.float64):
        # Parsing the other columns too, as one character each, makes NumPy check the width of every row.
        fields = [(str(column), dtype if column in id_columns else "U1") for column in range(table.width)]
        unread = iter(table.rows)  # After a failure, it stands just past the bad row.
        try:
            # An old NumPy cuts 1.5 down to 1 with only a warning.
            with warnings.catch_warnings(action="error"):
                parsed = table.splitter.load(unread, fields)
        except (ValueError, OverflowError, DeprecationWarning):
            continue
        if len(parsed) == len(table.rows):
            return np.stack([parsed[str(column)] for column in id_columns])

        # A quote that was never closed has swallowed several rows. The bad row is the one that opened it.
        unread = dropwhile(lambda row: row.count('"') % 2 == 0, table.rows)
        next(unread, None)

    bad_row = table.rows[-1 - len(list(unread))]
    raise ValueError(_describe_bad_row(bad_row, table, id_columns))


def _describe_bad_row(row: str, table: _Table, id_columns: list[int]) -> str:
    line_number = len(table.lines) - table.lines[::-1].index(row)
    message = f"line {line_number}, {row[:50]!r}, is not a row of {table.width} columns with two numeric ids"

    cells = [cell.strip() for cell in table.splitter.load([row], object)]
    if len(cells) == table.width:
        for column in id_columns:
            if not _is_number(cells[column].lower()):
                return f"{message}: column {column + 1} holds {cells[column][:50]!r}"
    return message


def _refuse_rounded_ids(cells: list[str]) -> None:
    """Raise for an id such as 1.23457E+11. It has lost its last digits, so several nodes may have become one.

    Not every exponent means a loss: R writes round numbers as 1e+06, and all others in full. So a shortened id passes
    if the column also has an id of that length with all its digits.
    """
    shortened = []
    longest_in_full = _DIGITS_NEVER_ROUNDED
    for cell in map(str.strip, cells):
        mantissa, _, exponent = cell.lower().partition("e")
        whole, _, fraction = mantissa.lstrip("+-").partition(".")
        digits = len(whole) + int(exponent or 0)
        if digits <= len(whole + fraction):
            longest_in_full = max(longest_in_full, digits)
        else:
            shortened.append((cell, digits, bool(fraction)))

    for cell, digits, has_fraction in shortened:
        # An id such as 1.23E+05 is no shorter than in full, so only a format with fixed precision would write it.
        has_fixed_precision = has_fraction and digits <= _DIGITS_NEVER_ROUNDED
        if digits > longest_in_full or has_fixed_precision:
            raise ValueError(f"the id {cell} has been rounded, as by a spreadsheet; save the ids with all their digits")
