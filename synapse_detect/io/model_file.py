"""The container of a model: one safetensors file, with a JSON record in its header and no pickle."""

import hashlib
import json
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from synapse_detect.errors import InputError
from synapse_detect.io.files import PathLike, atomic_path, damaged, reading

FORMAT_VERSION = 2
FORMAT_1_CLEAR_SHARE = 0.3  # It was not measured. Models of real tissue have this or more.
HEADER_KEY = "synapse-detect"


def checksum(record: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()


def write_model_file(path: PathLike, record: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    header = {"format_version": FORMAT_VERSION, "sha256": checksum(record, arrays), "record": record}
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    with atomic_path(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(contiguous, {HEADER_KEY: json.dumps(header)}))


def read_model_file(path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with reading(path, "a model"), safetensors.safe_open(path, "numpy") as file:
        if HEADER_KEY not in (file.metadata() or {}):
            raise InputError(f"{path}: is not a synapse-detect model; make one with `synapse-detect train`")
        header = json.loads(file.metadata()[HEADER_KEY])
        if header["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path}: has model format {header['format_version']}, newer than this release's "
                f"{FORMAT_VERSION}; upgrade synapse-detect"
            )
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        if checksum(header["record"], arrays) != header["sha256"]:
            raise damaged(path, "the model does not match its checksum")
    return (_from_format_1(header["record"]) if header["format_version"] == 1 else header["record"]), arrays


def _from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Its examples were normalised by planes alone, and it does not say how their tissue looked."""
    settings = record["settings"]
    normalise = settings["normalise"] | {"lighting": "plane", "spectrum": [], "greys": [], "ridges": 0}
    settings = settings | {
        "marking": "profiles",
        "normalise": normalise,
        "label": settings["label"] | {"dirt": False},
    }
    return record | {
        "settings": settings,
        "calibration": None,
        "clear_share": FORMAT_1_CLEAR_SHARE,
        "measurer": {"tracing": {}, "radius_scale": 1.0},
    }
