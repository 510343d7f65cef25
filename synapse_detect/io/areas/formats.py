"""Picks the reader for a file of outlines."""

from pathlib import Path

from synapse_detect.io.areas.outlines import Drawing
from synapse_detect.io.areas.tables import read_table_outlines
from synapse_detect.io.files import read_limited, reading
from synapse_detect.io.images.formats import IMAGE_SUFFIXES, JPEG, TIFF_SUFFIXES, is_image
from synapse_detect.io.limits import MAX_ROI_BYTES
from synapse_detect.io.marks.archives import read_members
from synapse_detect.io.table_names import SURE_TABLE_SUFFIXES

AREA_SUFFIXES = (
    ".roi",
    ".zip",
    *SURE_TABLE_SUFFIXES,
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
            contents = [content] if (content := read_limited(path, MAX_ROI_BYTES)) else []
        elif suffix == ".zip":
            contents = read_members(path, ".roi", MAX_ROI_BYTES)
        else:
            contents = rois_in_tiff(path) if suffix in TIFF_SUFFIXES else []
        return read_roi_outlines(str(path), contents)
