"""The physical scale that a file claims."""

from dataclasses import dataclass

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


def length_nm(value: float | str | None, unit: str | None) -> float | None:
    """`value` in nanometres, or None where it is absent or zero or `unit` is no length."""
    # Case folding also merges the micro sign with mu, and the ångström sign with its letter.
    nm_per_unit = _NM_PER_UNIT.get(str(unit).strip().casefold().removesuffix("s"))
    if value is None or nm_per_unit is None or not float(value) > 0:
        return None
    # Files store rounded fractions and float32; six digits make 4.6 nm read the same from each.
    return float(f"{float(value) * nm_per_unit:.6g}")
