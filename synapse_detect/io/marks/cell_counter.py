"""Fiji's Cell Counter XML: whole pixels, and a 1-based Z that counts channels too."""

from xml.etree.ElementTree import Element

import pandas as pd

from synapse_detect.io.marks.entries import Entries, entry_table


def read_cell_counter(source: str, root: Element) -> Entries:
    """Every marker, with its type."""
    markers = [
        [float(kind.findtext("Type", ""))] + [float(marker.findtext(f"Marker{axis}", "")) for axis in "ZYX"]
        for kind in root.iterfind("Marker_Data/Marker_Type")
        for marker in kind.iterfind("Marker")
    ]
    table = pd.DataFrame(markers, columns=["type", "plane", "y", "x"])
    title = root.findtext("Image_Properties/Image_Filename", "").strip().removeprefix("Counter Window - ")
    table = table.assign(plane=table["plane"] - 1, image=title, number=table.index + 1)
    return Entries(source, "marker", entry_table(table))
