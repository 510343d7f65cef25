"""What run.json says of a run, and how two runs differ."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from synapse_detect import __version__
from synapse_detect.batch.results import (
    ResultWriter,
)
from synapse_detect.detector import Detector
from synapse_detect.io.images import Image
from synapse_detect.io.run_record import RunRecord


def new_record(
    detector: Detector, model_files: Sequence[Path], keys: Sequence[str], writer: ResultWriter
) -> dict[str, Any]:
    """It holds no time and no tile size, so that equal runs give equal files."""
    return {
        "command": "detect",
        "version": __version__,
        "model": {
            "file": next(map(str, model_files), None),
            "fingerprint": detector.fingerprint,
            "trained_on": detector.model.origins["image"].unique().tolist(),
            "settings": detector.settings.model_dump(),
        },
        "threshold": writer.threshold,
        "counted_threshold": writer.counted_threshold,
        "exports": sorted(set(writer.exports)),
        "inputs": [
            {
                "name": image.name,
                "files": list(map(str, image.paths)),
                "layer_names": list(image.volume_names),
                "group": image.group,
                "animal": image.animal,
                "shape": list(image.shape),
                "corner": list(image.corner),
                "pixel_size_nm": image.pixel_size_nm,
                "section_thickness_nm": image.section_thickness_nm,
                "options": asdict(image.options),
                "area": _area_record(image),
                "work": key,
                "segmentation": writer.neurons and writer.neurons.identity(image),
            }
            for image, key in zip(writer.images, keys, strict=True)
        ],
        "failures": [],
        "files": [],
    }


def _area_record(image: Image) -> dict[str, Any] | None:
    if image.area is None:
        return None
    files = {option: list(map(str, paths)) for option, paths in image.area.paths.items()}
    return files | {"fingerprint": image.area.fingerprint}


def difference(earlier: RunRecord, record: RunRecord) -> str | None:
    """A run in which images failed may gain them, once they are mended."""
    before, now = ({image.work for image in run.inputs} for run in (earlier, record))
    has_same_images = before <= now if earlier.failures else before == now
    known = {image.name: image for image in earlier.inputs}
    pairs = [(known[image.name], image) for image in record.inputs if image.name in known]
    differences = {
        # First, since another version may give the same model another fingerprint.
        "another version": earlier.version != record.version,
        "another model": earlier.model.fingerprint != record.model.fingerprint,
        "another threshold": earlier.threshold != record.threshold
        or earlier.counted_threshold != record.counted_threshold,
        "other exports": earlier.exports != record.exports,
        "another --within or --exclude": any(old.area != new.area for old, new in pairs),
        "another --segmentation": any(old.segmentation != new.segmentation for old, new in pairs),
        "other --decisions": earlier.decisions != record.decisions,
        "other animals or groups": any(
            (old.group, old.animal) != (new.group, new.animal) for old, new in pairs
        ),
        "other or changed images": not has_same_images,
    }
    return next((cause for cause, differs in differences.items() if differs), None)
