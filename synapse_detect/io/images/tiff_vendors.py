"""The pixel size as microscope makers state it in a TIFF. They leave a screen's in the standard tags."""

import re
from collections.abc import Callable
from math import hypot

import tifffile
from defusedxml import ElementTree

from synapse_detect.io.images.calibration import Calibration, length_nm

SIS_TAG = 33560
FIBICS_TAG = 51023
GATAN_UNIT_TAGS, GATAN_SCALE_TAGS = (65003, 65004, 65005), (65009, 65010, 65011)  # x, y and z
# Zeiss's older software states the pixel size that an image of this width would have.
ZEISS_WIDTH_PX = 1024
RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}


def vendor_calibration(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> Calibration | None:
    found = (read(tiff, page) for read in _READERS)
    return next((stated for stated in found if stated and stated.pixel_width_nm), None)


def pixel_side_nm(page: tifffile.TiffPage, axis: str, unit: str | None) -> float | None:
    """By the standard tags."""
    pixels, units = page.tags.valueof(f"{axis}Resolution", (0, 1))[:2]
    return length_nm(units / pixels, unit) if pixels else None


def _fei(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> Calibration:
    scan = (tiff.fei_metadata or {}).get("Scan", {})
    return Calibration(length_nm(scan.get("PixelHeight"), "m"), length_nm(scan.get("PixelWidth"), "m"))


def _zeiss(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> Calibration:
    entries, size_nm = tiff.sem_metadata or {}, None
    if entry := entries.get("ap_image_pixel_size"):
        size_nm = length_nm(*entry[1:3])
    elif entry := entries.get("ap_pixel_size"):
        size_nm = length_nm(entry[1] * ZEISS_WIDTH_PX / page.imagewidth, entry[2])
    return Calibration(size_nm, size_nm)


def _gatan(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> Calibration | None:
    units, scales = ([page.tags.valueof(tag) for tag in tags] for tags in (GATAN_UNIT_TAGS, GATAN_SCALE_TAGS))
    if not isinstance(units[0], str):  # Other makers use these tags too.
        return None
    width_nm, height_nm, step_nm = map(length_nm, scales, units)
    return Calibration(height_nm, width_nm, step_nm)


def _jeol(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> Calibration | None:
    """SightX gives the camera's pixel in the standard tags."""
    if "<TemReporter" not in page.description:
        return None
    optics = ElementTree.fromstring(page.description.strip(" \r\n\t\0\1")).find(".//ImageFormingSystem")
    if optics is None or optics.findtext("SelectorUnitString") != "X":  # a diffraction pattern
        return None
    magnification, unit = float(optics.findtext("SelectorValue")), RESOLUTION_UNITS.get(page.resolutionunit)
    height_nm, width_nm = (length_nm((pixel_side_nm(page, a, unit) or 0) / magnification, "nm") for a in "YX")
    return Calibration(height_nm, width_nm)


def _olympus(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> Calibration | None:
    if not isinstance(stated := page.tags.valueof(SIS_TAG), dict):
        return None
    return Calibration(length_nm(stated.get("pixelsizey"), "m"), length_nm(stated.get("pixelsizex"), "m"))


def _amt(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> Calibration:
    """In pixels for each unit."""
    stated = dict(re.findall(r"\b([XY]pixCal|Unit)\s*=\s*([^\s#]+)", page.description))
    densities = (float(stated.get(f"{axis}pixCal", "0").replace(",", ".")) for axis in "YX")
    height_nm, width_nm = (length_nm(density and 1 / density, stated.get("Unit")) for density in densities)
    return Calibration(height_nm, width_nm)


def _fibics(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> Calibration | None:
    """U and V are the steps from pixel to pixel on the stage, in micrometres. The scan may be rotated."""
    text = page.tags.valueof(FIBICS_TAG)
    if not text or (scan := ElementTree.fromstring(text).find("Scan")) is None:
        return None
    steps_um = [hypot(*(float(scan.findtext(f"{step}{axis}", "0")) for axis in "xy")) for step in "VU"]
    if not any(steps_um) and (field := scan.find("FOV_X")) is not None:
        size_nm = length_nm(float(field.text) / page.imagewidth, field.get("units", "um"))
        return Calibration(size_nm, size_nm)
    return Calibration(length_nm(steps_um[0], "um"), length_nm(steps_um[1], "um"))


_READERS: tuple[Callable[[tifffile.TiffFile, tifffile.TiffPage], Calibration | None], ...]
_READERS = (_fei, _fibics, _zeiss, _gatan, _jeol, _olympus, _amt)
