"""Marks from tables, masks and the files of annotation programs. docs/formats.md lists them."""

from synapse_detect.io.marks.own_csv import write_marks
from synapse_detect.io.marks.records import Marks
from synapse_detect.io.marks.sources import read_marks
from synapse_detect.io.marks.tables import read_points_table

__all__ = ["Marks", "read_marks", "read_points_table", "write_marks"]
