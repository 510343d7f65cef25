"""What the `info` command says about an image."""

from pathlib import Path

from synapse_detect.errors import InputError
from synapse_detect.io.files import PathLike
from synapse_detect.io.images import scale
from synapse_detect.io.images.axes import describe_axes
from synapse_detect.io.images.volume import FileVolume, absolute, file_stamp, parse_header
from synapse_detect.io.options import DEFAULT_IMAGE_OPTIONS, ImageOptions


def describe_image(path: PathLike, options: ImageOptions = DEFAULT_IMAGE_OPTIONS) -> dict[str, str]:
    """Facts about one file by their labels. Unclear axes or a missing scale are reported, not raised."""
    path = Path(path)
    stored = parse_header(absolute(path), options.series, file_stamp(path))
    notes = {", with a palette": stored.palette is not None, ", min-is-white": stored.min_is_white_bits}
    facts = {
        "format": stored.format_name,
        "axes": describe_axes(stored),
        "values": stored.dtype.name + "".join(note for note, applies in notes.items() if applies),
    }
    try:
        volume = FileVolume(path, options)
        volume.check_is_grey()
        facts["layers"] = str(volume.shape[0])
        facts["size"] = f"{volume.shape[2]} px wide, {volume.shape[1]} px high"
    except InputError as error:
        facts["layers"] = str(error).replace(f"{path}:", "unclear: the file", 1)
    try:
        facts["pixel size"] = f"{scale.pixel_size_nm('unknown', stored.calibration, options):g} nm"
    except InputError as error:
        facts["pixel size"] = str(error)
    thickness_nm = scale.section_thickness_nm(stored.calibration, options)
    facts["section thickness"] = "unknown" if thickness_nm is None else f"{thickness_nm:g} nm"
    return facts
