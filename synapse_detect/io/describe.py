"""The facts of a model or an image, in words."""

from pathlib import Path

from synapse_detect.io.files import PathLike, reading
from synapse_detect.io.images import describe_image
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
        "Trained on": f"{summary['marks']} marks in {', '.join(names[:3])}{', ...' * (len(names) > 3)}",
        "Examples": f"{is_synapse.sum()} synapse, {(~is_synapse).sum()} background",
        "Features": settings["features"]["kind"],
        "Clustering": settings["cluster"]["method"],
        "Neighbours": f"k = {settings['classify']['k']}, scored by {settings['classify']['rule']}",
        "Threshold": f"{record['threshold']:.2f} ({tuned})",
        "Seed": str(settings["seed"]),
    }
