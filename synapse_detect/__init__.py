"""Find synapses in electron-microscope images from a few dozen clicks."""

import importlib
from typing import Any

__version__ = "0.2.0"

# Imported on first use, so that `synapse-detect --help` does not wait for torch.
_HOMES = {
    "Detector": "detector",
    "detect_to_folder": "batch.run",
    "run_demo": "quickstart.demo",
    "cross_validate": "evaluation.cross_validation",
    "evaluate": "evaluation.cross_validation",
    "score_detections": "evaluation.compare",
    "download_sample": "quickstart.sample",
    "write_report": "report.folder",
    "Review": "review",
    "Place": "review",
    "Settings": "config",
    "Stages": "stages.chain",
    "InputError": "errors",
    "diagnose": "doctor",
    "describe": "io.describe",
    "ImageOptions": "io.options",
    "MarkOptions": "io.options",
    "open_images": "io.images",
    "read_marks": "io.marks",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
