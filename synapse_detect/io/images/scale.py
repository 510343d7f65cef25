"""The pixel size and section thickness to work with: the user's, or else the file's if believable."""

from math import isclose

from synapse_detect.errors import InputError
from synapse_detect.io.images.calibration import Calibration
from synapse_detect.io.limits import PLAUSIBLE_PIXEL_SIZE_NM, PLAUSIBLE_SECTION_THICKNESS_NM
from synapse_detect.io.options import ImageOptions

SAME_LENGTH_TOLERANCE = 0.01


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


def _is_within(length_nm: float | None, limits_nm: tuple[float, float]) -> bool:
    return length_nm is not None and limits_nm[0] <= length_nm <= limits_nm[1]
