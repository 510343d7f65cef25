"""Opens a file of marks within the limits, and picks its reader."""

from collections.abc import Sequence
from pathlib import Path

from synapse_detect.errors import InputError
from synapse_detect.io.files import check_size, reading
from synapse_detect.io.images import Image
from synapse_detect.io.images.formats import IMAGE_SUFFIXES, TIFF_SUFFIXES
from synapse_detect.io.limits import MAX_ROI_BYTES, MAX_XML_BYTES
from synapse_detect.io.marks.archives import read_members
from synapse_detect.io.marks.entries import Entries
from synapse_detect.io.marks.tables import read_table
from synapse_detect.io.marks.xml_marks import read_xml

XML_SUFFIXES = (".xml", ".nml")
MARK_SUFFIXES = (".csv", ".tsv", ".roi", ".zip", *XML_SUFFIXES, *IMAGE_SUFFIXES)


def read_file(path: Path, images: Sequence[Image], is_an_image: bool) -> list[Entries]:
    """Nothing for one of the images themselves, unless it has an overlay."""
    suffix = path.suffix.lower()
    with reading(path, "marks"):
        if suffix in XML_SUFFIXES:
            return [read_xml(str(path), _content(path, MAX_XML_BYTES))]
        if suffix in (".xlsx", ".ods"):
            raise InputError(f"{path}: is a spreadsheet; save it as CSV UTF-8")
        if suffix not in (*IMAGE_SUFFIXES, ".roi", ".zip") and not path.is_dir():
            return [read_table(path)]  # Fiji saves text as .txt and .xls too
        from synapse_detect.io.marks.imagej_rois import read_rois, rois_in_tiff  # Tables need no roifile.

        if suffix == ".roi":
            return [read_rois(str(path), [_content(path, MAX_ROI_BYTES)])]
        if suffix == ".zip":  # webKnossos's download, or ImageJ's RoiSet.zip
            annotations = [read_xml(str(path), nml) for nml in read_members(path, ".nml", MAX_XML_BYTES)]
            return annotations or [read_rois(str(path), read_members(path, ".roi", MAX_ROI_BYTES))]
        if suffix in TIFF_SUFFIXES and (contents := rois_in_tiff(path)):
            return [read_rois(str(path), contents)]
        if is_an_image:
            return []
        from synapse_detect.io.marks.masks import read_mask  # scikit-image is slow to import.

        return [read_mask(path, images[0].options.axes)]


def _content(path: Path, limit_bytes: int) -> bytes:
    check_size(path, path.stat().st_size, limit_bytes)
    return path.read_bytes()
