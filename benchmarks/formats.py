"""What chunks, servers, readers and exports cost. Prints Markdown.

SYNAPSE_DETECT_REFERENCE_DATA=FOLDER python -m benchmarks.formats [PART...] [--keep FOLDER]
"""

import functools
import math
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.reference import reference_folder
from benchmarks.speed import seconds
from benchmarks.tables import parser_for, publish
from benchmarks.workloads import COMMAND, measure
from synapse_detect import Detector, Settings, open_images, read_marks
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.exports import EXPORTS, export_detections
from tests.io import stores

CHUNKS = {"flat": (1, 512, 512), "32³": (32,) * 3, "64³": (64,) * 3, "128³": (128,) * 3}
SHAPES = {"vnc": (128, 1536, 3072), "cortex": (256, 800, 800)}


def texture(name, shape):
    """A half of a set, mirrored up to `shape`, and its voxel."""
    (image,) = open_images(reference_folder() / "data" / name / "b")
    pixels = np.stack([image.read(z) for z in range(image.shape[0])])[tuple(map(slice, shape))]
    return np.pad(
        pixels, [(0, more) for more in np.subtract(shape, pixels.shape)], "symmetric"
    ), image.voxel_nm


def chunks(folder, kept):
    """`detect` as a fresh process, on OME-Zarr: time, memory, and fetches for each chunk."""
    for name, shape in SHAPES.items():
        model, half = kept / f"{name}-chunks.safetensors", reference_folder() / "data" / name / "a"
        if not model.exists():
            Detector.fit(half, half.with_suffix(".csv"), Settings(threshold=0.5)).save(model)
        pixels, voxel_nm = texture(name, shape)
        flat_s = None
        for label, sides in CHUNKS.items():
            path = stores.ome(folder / "v.zarr", pixels, voxel_nm, chunks=sides)
            local = measure(*COMMAND, "detect", model, path, "-o", folder / f"{name}{label}")
            with stores.serving(folder) as server:
                served = measure(
                    *COMMAND, "detect", model, f"{server.url}/v.zarr", "-o", folder / f"{name}{label}s"
                )
            shutil.rmtree(path)
            flat_s = flat_s or local.wall_s
            yield {
                "Volume": f"{name}, {math.prod(shape) / 1e6:.0f} Mpx",
                "Chunks": label,
                "From disk": f"{local.wall_s:.1f} s ({local.wall_s / flat_s:.2f}×), {local.peak_mb:.0f} MB",
                "From the server": f"{served.wall_s:.1f} s, {served.peak_mb:.0f} MB",
                "Fetches": f"{np.mean([count for key, count in server.asked.items() if '/c/' in key]):.2f}",
            }


def readers(folder, _):
    """Reading every layer, in chunks of 32³: Mpx/s at 17 Mpx, and the cost of ten times as many layers."""
    volumes = [texture("cortex", (layers, 512, 512)) for layers in (64, 640)]

    def read_all(path):
        (image,) = open_images(path)
        for z in range(image.shape[0]):
            image.read(z)

    for name, write in stores.WRITERS.items():
        paths = [write(folder / f"{len(pixels)}{name}", pixels, list(voxel)) for pixels, voxel in volumes]
        read_all(paths[0])
        small_s, large_s = (seconds(functools.partial(read_all, path)) for path in paths)
        yield {
            "Format": name,
            "Mpx/s": f"{volumes[0][0].size / 1e6 / small_s:.0f}",
            "10×": f"{large_s / small_s:.1f}×",
        }


def exports(folder, _):
    """Seconds for 10,000 synapses with types and partners, and the cost of ten times as many."""
    images = open_images(stores.ome(folder / "e.zarr", np.zeros((500, 100, 100), np.uint8), [40, 8, 8]))
    places = np.random.default_rng(0).uniform(3, (495, 95, 95), (100_000, 3))
    table = pd.DataFrame(places, columns=["z", "y", "x"]).round({"z": 0}).assign(score=0.5, type="spine")
    table[PARTNER_COLUMNS] = np.hstack([table[["z", "y", "x"]] + np.array([0, 0, step]) for step in (-2, 2)])
    for name in EXPORTS:
        times_s = []
        for count in (10, 10_000, 100_000):
            out = folder / f"{name}{count}"
            write = functools.partial(export_detections, name, table[:count], images[0], out)
            write_s = seconds(write)
            (path,) = out.iterdir()
            times_s.append(
                (write_s, seconds(functools.partial(read_marks, path, images)) if count < 1e5 else 0)
            )
        (_, _), (write_s, read_s), (more_s, _) = times_s
        yield {
            "Format": name,
            "Writing": f"{write_s:.2f}",
            "10×": f"{more_s / write_s:.1f}×",
            "Reading": f"{read_s:.1f}",
        }


PARTS = {part.__name__: part for part in (chunks, readers, exports)}


def main():
    options = parser_for(__doc__, PARTS).parse_args()
    for part in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            publish(part, list(PARTS[part](Path(folder), options.keep)), options)


if __name__ == "__main__":
    main()
