"""Columns of a table of marks, found by their headers, with numbers as any country writes them."""

import re
from dataclasses import dataclass

import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.io.marks.cells import column_key

_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_BLANK_GROUPING = "(?<=[0-9])[ '\u00a0\u202f\u2019](?=[0-9]{3}(?![0-9]))"
_MAY_BE_THOUSANDS = r"[+-]?[1-9][0-9]?[.,][0-9]{3}"


@dataclass(frozen=True)
class Columns:
    """Cells of text from a file, or values from a DataFrame; `separator` is None for the latter."""

    source: str
    cells: pd.DataFrame
    separator: str | None = None

    @property
    def item_name(self) -> str:
        """What the index of `cells` counts."""
        return "row" if self.separator is None else "line"

    @property
    def keys(self) -> list[str]:
        """The headers in their plain form."""
        return [column_key(header) for header in self.cells.columns]

    def texts(self, *keys: str) -> pd.Series:
        """The first of the columns `keys` that is present, or else empty cells."""
        for key in keys:
            positions = [position for position, found in enumerate(self.keys) if found == key]
            if len(positions) > 1:
                raise InputError(f"{self.source}: has {len(positions)} columns named {key}; keep one")
            if positions:
                column = self.cells.iloc[:, positions[0]].astype(object)
                return column.where(column.notna(), "").astype(str)
        return pd.Series("", self.cells.index, dtype=str)

    def numbers(self, **keys: str) -> pd.DataFrame:
        """The column with each key under a new name, NaN where empty or absent, and the row's number."""
        cells = pd.DataFrame({name: self.texts(key) for name, key in keys.items()})
        return self._parse(cells).assign(number=self.cells.index)

    def _parse(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Floats, with NaN for empty cells. One decimal mark holds for the whole table."""
        texts = pd.Series(pd.unique(cells.to_numpy().ravel()), dtype=str)
        texts = texts[texts != ""]
        plain = texts.str.replace(_BLANK_GROUPING, "", regex=True).str.replace("\u2212", "-")
        has_mark = plain.str.contains("[.,]")
        is_unclear = plain.str.fullmatch(_MAY_BE_THOUSANDS)
        last_marks = plain[has_mark & ~is_unclear].str.replace(r"^.*([.,])[^.,]*$", r"\1", regex=True)
        if len(last_marks):
            decimal = last_marks.mode()[0]
        # Semicolons go with decimal commas, and there a point may group thousands.
        elif has_mark.any() and (plain.str.contains(",").any() or self.separator == ";"):
            problem = "may hold a decimal mark or a thousands separator; write it as 1234 or 1.2340"
            raise self._error(cells, texts[has_mark].iloc[0], problem)
        else:
            decimal = "."
        grouping = "," if decimal == "." else "."
        is_grouped = plain.str.fullmatch(
            rf"[+-]?[1-9][0-9]{{0,2}}(?:{re.escape(grouping)}[0-9]{{3}})+(?:{re.escape(decimal)}[0-9]*)?"
        )
        plain = plain.mask(is_grouped, plain.str.replace(grouping, "")).str.replace(",", ".")
        if not (is_number := plain.str.fullmatch(_NUMBER)).all():
            raise self._error(cells, texts[~is_number].iloc[0], "is not a number; correct or delete it")
        values = dict(zip(texts, map(float, plain), strict=True))
        return pd.DataFrame({name: cells[name].map(values) for name in cells}, cells.index, dtype=float)

    def _error(self, cells: pd.DataFrame, text: str, problem: str) -> InputError:
        line, name = (cells == text).stack().idxmax()
        return InputError(f"{self.source}: line {line}: {name} {text[:40]!r} {problem}")
