"""Columns of a table of marks, found by their headers."""

from dataclasses import dataclass

import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.io.marks.cells import column_key
from synapse_detect.io.marks.numbers import parse_numbers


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
        # Semicolons go with decimal commas, and there a point may group thousands.
        numbers = parse_numbers(self.source, cells, point_is_decimal=self.separator != ";")
        return numbers.assign(number=self.cells.index)
