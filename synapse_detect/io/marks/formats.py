"""Opens a file of marks within the limits, and picks its reader."""

import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from synapse_detect.errors import InputError
from synapse_detect.io.files import check_size, reading
from synapse_detect.io.images import Image
from synapse_detect.io.images.formats import IMAGE_SUFFIXES, TIFF_SUFFIXES
from synapse_detect.io.limits import MAX_ROI_BYTES, MAX_ROIS, MAX_XML_BYTES
from synapse_detect.io.marks.entries import Entries
from synapse_detect.io.marks.imagej_rois import read_rois, rois_in_tiff
from synapse_detect.io.marks.tables import read_table
from synapse_detect.io.marks.xml_marks import read_xml

XML_SUFFIXES = (".xml", ".nml")
MARK_SUFFIXES = (".csv", ".tsv", ".roi", ".zip", *XML_SUFFIXES, *IMAGE_SUFFIXES)
_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile unpacks the others without a cap


def read_file(path: Path, images: Sequence[Image], is_an_image: bool) -> list[Entries]:
    """Nothing for one of the images themselves, unless it has an overlay."""
    suffix = path.suffix.lower()
    with reading(path, "marks"):
        if suffix in XML_SUFFIXES:
            return [read_xml(str(path), _content(path, MAX_XML_BYTES))]
        if suffix == ".roi":
            return [read_rois(str(path), [_content(path, MAX_ROI_BYTES)])]
        if suffix == ".zip":  # webKnossos's download, or ImageJ's RoiSet.zip
            annotations = [read_xml(str(path), content) for content in _members(path, ".nml", MAX_XML_BYTES)]
            return annotations or [read_rois(str(path), _members(path, ".roi", MAX_ROI_BYTES))]
        if suffix in (".xlsx", ".ods"):
            raise InputError(f"{path}: is a spreadsheet; save it as CSV UTF-8")
        if suffix not in IMAGE_SUFFIXES and not path.is_dir():
            return [read_table(path)]  # Fiji saves text as .txt and .xls too
        if suffix in TIFF_SUFFIXES and (contents := rois_in_tiff(path)):
            return [read_rois(str(path), contents)]
        if is_an_image:
            return []
        from synapse_detect.io.marks.masks import read_mask  # scikit-image is slow to import.

        return [read_mask(path, images[0].options.axes)]


def _content(path: Path, limit_bytes: int) -> bytes:
    check_size(path, path.stat().st_size, limit_bytes)
    return path.read_bytes()


def _members(path: Path, suffix: str, limit_bytes: int) -> list[bytes]:
    """The content of each visible member of a zip file that has `suffix`."""
    with zipfile.ZipFile(path) as archive:
        members = [
            member
            for member in archive.infolist()
            if member.filename.lower().endswith(suffix)
            and not PurePosixPath(member.filename).name.startswith(".")
        ]
        if len(members) > MAX_ROIS:
            raise InputError(
                f"{path}: holds {len(members):,} files, above the limit of {MAX_ROIS:,}; split it"
            )
        if any(member.compress_type not in _BOUNDED_METHODS for member in members):
            raise InputError(f"{path}: is not compressed with Deflate; unpack it and give the files")
        check_size(path, sum(member.file_size for member in members), limit_bytes)
        contents = []
        for member in members:
            with archive.open(member) as file:
                contents.append(file.read(member.file_size + 1))  # read() would inflate a false size in full
        return contents
