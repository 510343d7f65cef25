"""Numbers as spreadsheets write them in any country."""

import re

import pandas as pd

from synapse_detect.errors import InputError

_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_BLANK_GROUPING = "(?<=[0-9])[ '\u00a0\u202f\u2019](?=[0-9]{3}(?![0-9]))"
_MAY_BE_THOUSANDS = r"[+-]?[1-9][0-9]?[.,][0-9]{3}"


def parse_numbers(source: str, cells: pd.DataFrame, point_is_decimal: bool) -> pd.DataFrame:
    """Floats, with NaN for empty cells. The index of `cells` holds line numbers.

    One decimal mark holds for the whole table. `point_is_decimal` settles "1.234" where no cell does.
    """
    texts = pd.Series(pd.unique(cells.to_numpy().ravel()), dtype=str)
    texts = texts[texts != ""]
    plain = texts.str.replace(_BLANK_GROUPING, "", regex=True).str.replace("\u2212", "-")
    has_mark = plain.str.contains("[.,]")
    is_unclear = plain.str.fullmatch(_MAY_BE_THOUSANDS)
    last_marks = plain[has_mark & ~is_unclear].str.replace(r"^.*([.,])[^.,]*$", r"\1", regex=True)
    if len(last_marks):
        decimal = last_marks.mode()[0]
    elif has_mark.any() and (plain.str.contains(",").any() or not point_is_decimal):
        problem = "may hold a decimal mark or a thousands separator; write it as 1234 or 1.2340"
        raise _cell_error(source, cells, texts[has_mark].iloc[0], problem)
    else:
        decimal = "."
    grouping = "," if decimal == "." else "."
    is_grouped = plain.str.fullmatch(
        rf"[+-]?[1-9][0-9]{{0,2}}(?:{re.escape(grouping)}[0-9]{{3}})+(?:{re.escape(decimal)}[0-9]*)?"
    )
    plain = plain.mask(is_grouped, plain.str.replace(grouping, "")).str.replace(",", ".")
    if not (is_number := plain.str.fullmatch(_NUMBER)).all():
        raise _cell_error(source, cells, texts[~is_number].iloc[0], "is not a number; correct or delete it")
    values = dict(zip(texts, map(float, plain), strict=True))
    return pd.DataFrame({name: cells[name].map(values) for name in cells}, cells.index, dtype=float)


def _cell_error(source: str, cells: pd.DataFrame, text: str, problem: str) -> InputError:
    rows, columns = (cells == text).to_numpy().nonzero()
    return InputError(
        f"{source}: line {cells.index[rows[0]]}: {cells.columns[columns[0]]} {text[:40]!r} {problem}"
    )
