"""Picks the reader for a file of marks, and imports only that one."""

from collections.abc import Sequence
from pathlib import Path

from synapse_detect.errors import InputError
from synapse_detect.io.files import check_size, reading
from synapse_detect.io.images import Image
from synapse_detect.io.images.formats import IMAGE_SUFFIXES, TIFF_SUFFIXES
from synapse_detect.io.limits import MAX_ROI_BYTES, MAX_XML_BYTES
from synapse_detect.io.marks.archives import read_members
from synapse_detect.io.marks.entries import Entries
from synapse_detect.io.marks.tables import read_table_file
from synapse_detect.io.marks.xml_marks import read_xml

XML_SUFFIXES = (".xml", ".nml")
MARK_SUFFIXES = (".csv", ".tsv", ".roi", ".zip", *XML_SUFFIXES, *IMAGE_SUFFIXES)


def read_file(path: Path, images: Sequence[Image], is_an_image: bool) -> list[Entries]:
    """Nothing for one of the images themselves, unless it has an overlay."""
    suffix = path.suffix.lower()
    with reading(path, "marks"):
        if suffix in XML_SUFFIXES:
            return [read_xml(str(path), _content(path, MAX_XML_BYTES))]
        if suffix == ".roi":
            return [_read_rois(path, [_content(path, MAX_ROI_BYTES)])]
        if suffix == ".zip":
            return _read_zip(path)
        if suffix in (".xlsx", ".ods"):
            raise InputError(f"{path}: is a spreadsheet; save it as CSV UTF-8")
        if suffix not in IMAGE_SUFFIXES and not path.is_dir():
            return [read_table_file(path)]  # Fiji saves text as .txt and .xls too
        if suffix in TIFF_SUFFIXES:
            from synapse_detect.io.marks.imagej_rois import rois_in_tiff

            if contents := rois_in_tiff(path):
                return [_read_rois(path, contents)]
        if is_an_image:
            return []
        from synapse_detect.io.marks.masks import read_mask

        return [read_mask(path, images[0].options.axes)]


def _content(path: Path, limit_bytes: int) -> bytes:
    check_size(path, path.stat().st_size, limit_bytes)
    return path.read_bytes()


def _read_rois(path: Path, contents: list[bytes]) -> Entries:
    from synapse_detect.io.marks.imagej_rois import read_rois

    return read_rois(str(path), contents)


def _read_zip(path: Path) -> list[Entries]:
    if annotations := read_members(path, ".nml", MAX_XML_BYTES):
        return [read_xml(str(path), content) for content in annotations]
    return [_read_rois(path, read_members(path, ".roi", MAX_ROI_BYTES))]
