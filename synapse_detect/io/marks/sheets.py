"""The worksheet of a spreadsheet that holds a table, as the text of a CSV file."""

import csv
import io
import zipfile
from collections.abc import Callable
from pathlib import Path

from python_calamine import CalamineWorkbook

from synapse_detect.errors import InputError
from synapse_detect.io.files import check_size
from synapse_detect.io.limits import MAX_ANNOTATION_BYTES


def sheet_text(path: Path, has_header: Callable[[list[str]], bool], rows_searched: int) -> str:
    """Empty if no sheet has such a header. Rows keep their numbers."""
    check_size(path, path.stat().st_size, MAX_ANNOTATION_BYTES)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()), MAX_ANNOTATION_BYTES)
    with CalamineWorkbook.from_path(path) as book:
        sheets = {
            name: [
                list(map(_text, row))
                for row in book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )
            ]
            for name in book.sheet_names
        }
    tables = {name: rows for name, rows in sheets.items() if any(map(has_header, rows[:rows_searched]))}
    if len(tables) > 1:
        raise InputError(
            f"{path}: has a table in each of the sheets {', '.join(tables)}; keep one, or join them"
        )
    text = io.StringIO()
    csv.writer(text).writerows(row for rows in tables.values() for row in rows)
    return text.getvalue()


def _text(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)
