"""The facts of a model or an image, in words."""

from pathlib import Path

from synapse_detect.errors import InputError
from synapse_detect.io.addresses import located
from synapse_detect.io.files import PathLike, reading
from synapse_detect.io.images.axes import describe_axes, long_axes
from synapse_detect.io.images.calibration import pixel_size_nm, section_thickness_nm
from synapse_detect.io.images.formats import format_of
from synapse_detect.io.images.volume import FileVolume, file_stamp, parse_header, source_of
from synapse_detect.io.model_file import read_model_file
from synapse_detect.io.options import DEFAULT_IMAGE_OPTIONS, ImageOptions


def describe(path: PathLike, options: ImageOptions = DEFAULT_IMAGE_OPTIONS) -> dict[str, str]:
    return describe_model(path) if _is_safetensors(Path(path)) else describe_image(path, options)


def _is_safetensors(path: Path) -> bool:
    """Models may have any name. The format opens with an 8-byte length and a JSON object."""
    if not path.is_file():
        return False
    with reading(path, "a file"), path.open("rb") as file:
        return path.suffix == ".safetensors" or file.read(10)[8:] == b'{"'


def describe_model(path: PathLike) -> dict[str, str]:
    record, arrays = read_model_file(path)
    settings, summary, is_synapse = record["settings"], record["summary"], arrays["examples/is_synapse"]
    names = record["image_names"]
    tuned = (
        f"tuned on held-out marks, AP {summary['held_out_ap']:.2f}" if "held_out_ap" in summary else "given"
    )
    return {
        "Model": f"{path}, written by synapse-detect {record['written_by']}",
        "Finds": "whole synapses" if settings.get("marking") == "synapses" else "profiles",
        "Trained on": f"{summary['marks']} marks in {', '.join(names[:3])}{', ...' * (len(names) > 3)}",
        "Examples": f"{is_synapse.sum()} synapse, {(~is_synapse).sum()} background",
        "Features": settings["features"]["kind"],
        "Clustering": settings["cluster"]["method"],
        "Neighbours": f"k = {settings['classify']['k']}, scored by {settings['classify']['rule']}",
        "Threshold": f"{record['threshold']:.2f} ({tuned})",
        "Seed": str(settings["seed"]),
    }


def describe_image(path: PathLike, options: ImageOptions = DEFAULT_IMAGE_OPTIONS) -> dict[str, str]:
    """Facts about one file by their labels. Unclear axes or a missing scale are reported, not raised."""
    path = located(path)
    reader = parse_header(source := source_of(path, options), file_stamp(path))
    notes = {", with a palette": reader.palette is not None, ", min-is-white": reader.min_is_white_bits}
    facts = {
        "format": reader.variant or format_of(source.path).name,
        "axes": describe_axes(reader),
        "values": reader.dtype.name + "".join(note for note, applies in notes.items() if applies),
    }
    if reader.chunks:
        facts["chunks"] = " × ".join(str(reader.chunks[axis]) for axis in long_axes(reader))
    if any(offset_nm := reader.calibration.offset_nm):
        facts["offset"] = "z = {:g}, y = {:g}, x = {:g} nm".format(*offset_nm)
    if reader.level_count > 1:
        facts["level"] = f"{options.level or 0}, of 0 to {reader.level_count - 1}"
    try:
        volume = FileVolume(path, options)
        volume.check_is_grey()
        facts["layers"] = str(volume.shape[0])
        facts["size"] = f"{volume.shape[2]} px wide, {volume.shape[1]} px high"
    except InputError as error:
        facts["layers"] = str(error).replace(f"{path}:", "unclear: the file", 1)
    if reader.data_bar_rows:
        facts["data bar"] = f"{reader.data_bar_rows} more rows below the image, which are left out"
    try:
        facts["pixel size"] = f"{pixel_size_nm('unknown', reader.calibration, options):g} nm"
    except InputError as error:
        facts["pixel size"] = str(error)
    thickness_nm = section_thickness_nm(reader.calibration, options)
    facts["section thickness"] = "unknown" if thickness_nm is None else f"{thickness_nm:g} nm"
    return facts
