"""Picks the reader for a file of outlines."""

from pathlib import Path

from synapse_detect.io.areas.outlines import Drawing
from synapse_detect.io.areas.tables import read_table_outlines
from synapse_detect.io.files import check_size, reading
from synapse_detect.io.images.formats import IMAGE_SUFFIXES, JPEG, TIFF_SUFFIXES, is_image
from synapse_detect.io.limits import MAX_ROI_BYTES
from synapse_detect.io.marks.archives import read_members

AREA_SUFFIXES = (
    ".csv",
    ".tsv",
    ".roi",
    ".zip",
    ".xlsx",
    *(end for end in IMAGE_SUFFIXES if end not in JPEG.suffixes),
)


def read_drawing(path: Path) -> Drawing:
    """For an image, its overlay."""
    suffix = path.suffix.lower()
    if suffix not in (".roi", ".zip") and not is_image(path):
        return read_table_outlines(path, str(path))
    # SciPy is slow to import.
    from synapse_detect.io.areas.imagej import read_roi_outlines
    from synapse_detect.io.marks.imagej_rois import rois_in_tiff

    with reading(path, "ImageJ ROIs"):
        if suffix == ".roi":
            check_size(path, path.stat().st_size, MAX_ROI_BYTES)
            contents = [content] if (content := path.read_bytes()) else []
        elif suffix == ".zip":
            contents = read_members(path, ".roi", MAX_ROI_BYTES)
        else:
            contents = rois_in_tiff(path) if suffix in TIFF_SUFFIXES else []
        return read_roi_outlines(str(path), contents)
