"""The physical scale: what a file claims, and what to work with. The user's word comes first."""

from dataclasses import dataclass
from math import isclose

from synapse_detect.errors import InputError
from synapse_detect.io.limits import PLAUSIBLE_PIXEL_SIZE_NM, PLAUSIBLE_SECTION_THICKNESS_NM
from synapse_detect.io.options import ImageOptions

SAME_LENGTH_TOLERANCE = 0.01
_UNIT_NAMES_BY_NM = {
    1e-3: "pm picometer picometre",
    0.1: "a å angstrom ångström",
    1.0: "nm nanometer nanometre",
    1e3: "um μm micron micrometer micrometre",
    1e6: "mm millimeter millimetre",
    1e7: "cm centimeter centimetre",
    2.54e7: "in inch inche",
    1e9: "m meter metre",
}
_NM_PER_UNIT = {name: nm for nm, names in _UNIT_NAMES_BY_NM.items() for name in names.split()}


@dataclass(frozen=True)
class Calibration:
    """Lengths as the file states them, plausible or not; None where it states none."""

    pixel_height_nm: float | None = None
    pixel_width_nm: float | None = None
    layer_step_nm: float | None = None
    imagej_unit_nm: float | None = None  # the unit of Fiji's measurements on this file
    imagej_origin_yx_px: tuple[float, float] = (0.0, 0.0)
    offset_nm: tuple[float, float, float] = (0.0, 0.0, 0.0)  # z, y and x of the first voxel


def length_nm(value: float | str | None, unit: str | None) -> float | None:
    """`value` in nanometres, or None where it is absent or zero or `unit` is no length."""
    # Case folding also merges the micro sign with mu, and the ångström sign with its letter.
    nm_per_unit = _NM_PER_UNIT.get(str(unit).strip().casefold().removesuffix("s"))
    if value is None or nm_per_unit is None or not float(value) > 0:
        return None
    # Files store rounded fractions and float32; six digits make 4.6 nm read the same from each.
    return float(f"{float(value) * nm_per_unit:.6g}")


def pixel_size_nm(label: str, calibration: Calibration, options: ImageOptions) -> float:
    """Raise InputError where the file's is missing, implausible or not square, and none is given."""
    if options.pixel_size_nm is not None:
        return float(options.pixel_size_nm)
    width_nm = calibration.pixel_width_nm
    if width_nm is None:
        raise InputError(f"{label}: states no pixel size; give it with --pixel-size-nm")
    if not _is_within(width_nm, PLAUSIBLE_PIXEL_SIZE_NM):
        raise InputError(
            f"{label}: states a pixel size of {width_nm:,g} nm, which is implausible for EM of tissue; "
            "give the true size with --pixel-size-nm"
        )
    height_nm = calibration.pixel_height_nm or width_nm
    if not isclose(width_nm, height_nm, rel_tol=SAME_LENGTH_TOLERANCE):
        raise InputError(
            f"{label}: its pixels are not square ({width_nm:g} nm wide, {height_nm:g} nm high); "
            "resample it, or give --pixel-size-nm if the file is wrong"
        )
    return width_nm


def section_thickness_nm(calibration: Calibration, options: ImageOptions) -> float | None:
    """None where unknown. A file with an implausible pixel size is not believed here either."""
    if options.section_thickness_nm is not None:
        return float(options.section_thickness_nm)
    is_believable = _is_within(calibration.pixel_width_nm, PLAUSIBLE_PIXEL_SIZE_NM) and _is_within(
        calibration.layer_step_nm, PLAUSIBLE_SECTION_THICKNESS_NM
    )
    return calibration.layer_step_nm if is_believable else None


def _is_within(size_nm: float | None, limits_nm: tuple[float, float]) -> bool:
    return size_nm is not None and limits_nm[0] <= size_nm <= limits_nm[1]
