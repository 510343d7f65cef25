"""The scale and the data bar of a TIFF, from whichever program's metadata it has."""

import re
from dataclasses import replace
from math import ceil
from xml.etree.ElementTree import Element

import tifffile

from synapse_detect.io.images.calibration import Calibration, length_nm
from synapse_detect.io.images.tiff_vendors import RESOLUTION_UNITS, pixel_side_nm, vendor_calibration

IMAGEJ_DEFAULT_SPACING = 1.0
_TESCAN_TAG = 50431


def level_calibration(
    tiff: tifffile.TiffFile, finest: tifffile.TiffPage, level: tifffile.TiffPage, ome_pixels: Element | None
) -> Calibration:
    """Scaled from the finest level's, because writers copy or omit the tags of the others."""
    stated = _calibration(tiff, finest, ome_pixels)
    return replace(
        stated,
        pixel_height_nm=_coarser(stated.pixel_height_nm, finest.imagelength, level.imagelength),
        pixel_width_nm=_coarser(stated.pixel_width_nm, finest.imagewidth, level.imagewidth),
    )


def data_bar_rows(tiff: tifffile.TiffFile, finest: tifffile.TiffPage, level: tifffile.TiffPage) -> int:
    """The rows that the microscope added below the image. A header that does not fit the frame has no say."""
    rows = 0
    scanned = (tiff.fei_metadata or {}).get("Image", {})
    if scanned.get("ResolutionX") == finest.imagewidth and isinstance(scanned.get("ResolutionY"), int):
        rows = finest.imagelength - scanned["ResolutionY"]
    elif isinstance(header := finest.tags.valueof(_TESCAN_TAG), bytes):
        stated = re.search(rb"ImageStripSize=(\d+)", header)
        rows = int(stated[1]) if stated else 0
    return ceil(rows * level.imagelength / finest.imagelength) if 0 < 2 * rows < finest.imagelength else 0


def _coarser(size_nm: float | None, finest_px: int, level_px: int) -> float | None:
    """A whole factor is taken where one fits, as the level's side has been rounded."""
    factor = round(finest_px / level_px)
    is_whole = abs(finest_px - factor * level_px) < factor
    return size_nm and length_nm(size_nm * (factor if is_whole else finest_px / level_px), "nm")


def _calibration(tiff: tifffile.TiffFile, page: tifffile.TiffPage, ome_pixels: Element | None) -> Calibration:
    """The most specific metadata wins."""
    if ome_pixels is not None and "PhysicalSizeX" in ome_pixels.attrib:
        height_nm, width_nm, step_nm = (
            length_nm(ome_pixels.get(f"PhysicalSize{axis}"), ome_pixels.get(f"PhysicalSize{axis}Unit", "um"))
            for axis in "YXZ"
        )
        return Calibration(height_nm, width_nm, step_nm)
    if tiff.imagej_metadata and "unit" in tiff.imagej_metadata:
        return _imagej_calibration(tiff.imagej_metadata, page)
    if stated := vendor_calibration(tiff, page):
        return stated
    unit = RESOLUTION_UNITS.get(page.resolutionunit)
    return Calibration(pixel_side_nm(page, "Y", unit), pixel_side_nm(page, "X", unit))


def _imagej_calibration(metadata: dict, page: tifffile.TiffPage) -> Calibration:
    x_unit, y_unit, z_unit = (
        _unescape(str(metadata.get(key, metadata["unit"]))) for key in ("unit", "yunit", "zunit")
    )
    spacing = metadata.get("spacing")
    return Calibration(
        pixel_side_nm(page, "Y", y_unit),
        pixel_side_nm(page, "X", x_unit),
        None if spacing == IMAGEJ_DEFAULT_SPACING else length_nm(spacing, z_unit),
        length_nm(1, x_unit),
        (float(metadata.get("yorigin", 0)), float(metadata.get("xorigin", 0))),
    )


def _unescape(unit: str) -> str:
    """ImageJ writes the micro and ångström signs as Java escapes."""
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), unit)
