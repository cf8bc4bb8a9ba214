"""Reads the rows of a CSV or TSV file, as spreadsheets and scripts save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import TextIO

from inferenceos.errors import BadInput
from inferenceos.measure.workloads.messages import field_name
from inferenceos.measure.workloads.shapes import USUAL_FIELDS, prompt_field

_DELIMITERS = ",;\t|"
_SNIFFED_ROWS = 20
_MAX_CELL_CHARACTERS = 1 << 30
_HEADING = re.compile(r"([^\W\d][\w.-]*( [\w.-]+){0,2})?")


def looks_like_table(head: str) -> bool:
    """Tell a table from prose, where a space follows each comma and the comma count varies."""
    for delimiter in _DELIMITERS:
        first, *others = [row for row in _first_rows(head, delimiter) if any(row)] or [[]]
        if _filled(first) < 2:
            continue
        if _names_prompt(first) and not any(" " in cell.strip() for cell in first):
            return True
        # The last of these rows may be cut where the head ends.
        same_width = others and all(len(row) == len(first) for row in others[:-1] or others)
        if same_width and (delimiter == "\t" or all(map(_HEADING.fullmatch, first))):
            return True
    return False


def table_records(file: TextIO, head: str) -> Iterator[tuple[str, dict[str, str]]]:
    headers = [(found, each) for each in _DELIMITERS if (found := _header(head, each))]
    if not headers:
        raise BadInput(
            "line 1: It looks like a table (CSV or TSV) with no column of prompts. "
            f"Its header must name one of {USUAL_FIELDS}."
        )
    header, delimiter = max(headers, key=lambda each: len(each[0]))
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=len(header) > 1, strict=True)
    names, line, past_header = list(map(field_name, header)), 1, False
    try:
        for row in reader:
            if row == header:
                past_header = True  # Files that were joined have their header more than once.
            elif past_header and _filled(row):
                yield f"line {line}", _record(names, row, delimiter, line)
            line = reader.line_num + 1
    except csv.Error:
        raise BadInput(f"line {line}: A cell's quotation marks do not match.") from None


def _record(names: list[str], row: list[str], delimiter: str, line: int) -> dict[str, str]:
    if len(names) == 1:
        row = [delimiter.join(row)]  # In a file with one column, commas need no quoting.
    if _filled(row[len(names) :]):
        raise BadInput(
            f"line {line}: The row has more cells than the header. "
            f"Put quotation marks around a cell that contains {delimiter!r}."
        )
    return {name: cell.strip() for name, cell in zip_longest(names, row, fillvalue="") if name}


def _header(head: str, delimiter: str) -> list[str] | None:
    """Find the header row, which may come after a title row that fills fewer cells."""
    widest = 0
    for row in _first_rows(head, delimiter, skip_spaces=True):
        if _names_prompt(row) and (_filled(row) > widest or widest == 1):
            return row
        widest = max(widest, _filled(row))
    return None


def _first_rows(head: str, delimiter: str, skip_spaces: bool = False) -> list[list[str]]:
    rows = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=skip_spaces)
    return list(islice(rows, _SNIFFED_ROWS))


def _names_prompt(row: list[str]) -> bool:
    return prompt_field([field_name(cell) for cell in row]) is not None


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
