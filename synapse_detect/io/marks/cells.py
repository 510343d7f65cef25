"""The cells of a CSV file, whatever its separator and whatever stands above its header."""

import csv
import io
import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.io.files import check_size, reading, valid_text
from synapse_detect.io.limits import MAX_TABLE_BYTES
from synapse_detect.io.table_names import SHEET_SUFFIXES

SEPARATORS = ",;\t| "
MAX_LINES_ABOVE_HEADER = 100
NO_HEADER = "has no header with y and x; start it with image,z,y,x"
OLD_EXCEL_START = b"\xd0\xcf\x11\xe0"  # Fiji saves plain text as .xls too.
SUMMARY_WORDS = ("total", "totals", "sum", "average", "mean")


def column_key(header: object) -> str:
    """A header without its letter case, outer spaces or "(px)"."""
    return re.sub(r"[\s_]*[(\[]?\b(px|pixels?)[)\]]?$|_px$", "", str(header).strip().casefold())


def read_cells(
    path: Path, is_header: Callable[[set[str]], bool], without_header: str = NO_HEADER
) -> tuple[pd.DataFrame, str]:
    """The stripped text of the rows that are not empty, indexed by line number, and the separator."""
    with reading(path, "a table"):
        check_size(path, path.stat().st_size, MAX_TABLE_BYTES)
        content = path.read_bytes()
        if path.suffix.lower() in SHEET_SUFFIXES or content.startswith(OLD_EXCEL_START):
            from synapse_detect.io.marks.sheets import sheet_text

            text = sheet_text(
                path, lambda row: is_header(set(map(column_key, row))), MAX_LINES_ABOVE_HEADER + 1
            )
        else:  # A stray byte in a note does no harm, and one in a name or number is reported there.
            text = valid_text(content.decode("utf-8-sig", "surrogateescape"))
        lines = io.StringIO(text, newline="")
        header_line, separator, header = _find_header(path, lines, is_header, without_header)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        rows = {}
        for row in reader:
            cells = [cell.strip() for cell in row]
            line = header_line + reader.line_num
            if not any(cells) or cells == header or (cells[0].startswith("#") and not any(cells[1:])):
                continue
            if any(cells[len(header) :]):
                raise InputError(
                    f"{path}: line {line}: has {len(cells)} values under {len(header)} headers; "
                    "quote any value that holds the separator"
                )
            rows[line] = cells[: len(header)] + [""] * (len(header) - len(cells))
    if rows and (word := rows[max(rows)][0]).casefold().rstrip(":") in SUMMARY_WORDS:
        raise InputError(f"{path}: line {max(rows)}: is a row of {word!r}; delete it")
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=header, dtype=str), separator


def _find_header(
    path: Path, lines: io.StringIO, is_header: Callable[[set[str]], bool], without_header: str
) -> tuple[int, str, list[str]]:
    for number, line in enumerate(islice(lines, MAX_LINES_ABOVE_HEADER + 1), start=1):
        line = line.removeprefix("# ")  # as NumPy writes a header
        # Words between spaces are a header only if they are few, since a title may mention x and y.
        for separator in SEPARATORS if len(line.split()) <= 5 else SEPARATORS.strip(" "):
            header = [
                cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            ]
            if is_header({column_key(cell) for cell in header}):
                return number, separator, header
    how = "" if path.suffix.lower() in SHEET_SUFFIXES else " and save it as CSV UTF-8"
    raise InputError(f"{path}: {without_header}{how}")
