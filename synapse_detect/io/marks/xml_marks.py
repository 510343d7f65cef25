"""XML files of marks, told apart by their root element."""

from defusedxml import DefusedXmlException, ElementTree

from synapse_detect.errors import InputError
from synapse_detect.io.marks.cell_counter import read_cell_counter
from synapse_detect.io.marks.entries import Entries
from synapse_detect.io.marks.nml import read_nml

_READERS_BY_ROOT = {"CellCounter_Marker_File": read_cell_counter, "things": read_nml}


def read_xml(source: str, content: bytes) -> Entries:
    """Cell Counter XML or NML."""
    try:
        root = ElementTree.fromstring(content)
    except DefusedXmlException as error:
        raise InputError(f"{source}: declares XML entities, which are refused; export it again") from error
    if root.tag not in _READERS_BY_ROOT:
        raise InputError(f"{source}: is XML, but neither Cell Counter's nor NML; export the marks as CSV")
    return _READERS_BY_ROOT[root.tag](source, root)
