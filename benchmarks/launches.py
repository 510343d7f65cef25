"""Count what the CUDA path launches and waits for, without a GPU. Prints Markdown.

SYNAPSE_DETECT_REFERENCE_DATA=FOLDER python -m benchmarks.launches
"""

import itertools
import math
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from benchmarks.pretend_gpu import placed, pretend_gpu
from benchmarks.reference import reference_folder
from benchmarks.tables import parser_for, publish
from synapse_detect import Detector, ImageOptions, open_images
from synapse_detect.detection import tiles
from synapse_detect.kernels import cpu, cuda
from synapse_detect.kernels.graphs import Replayed
from synapse_detect.model import network

# The launches and the waits of the Triton bodies that make more than one launch.
TRITON = {"blur": (2, 0), "constant_runs": (3, 0), "scale_space_extrema": (6, 2)}


@contextmanager
def counting_gpu():
    """The CPU computes what Triton would, and the replays of a graph, and they count as on a GPU."""

    def uncounted(work, *arguments):
        with torch._C.DisableTorchFunction():
            return placed(work(*arguments), True)

    def as_triton(name):
        def body(*arguments):
            launches, waits = (arguments[1], 0) if name == "diffuse" else TRITON.get(name, (1, 0))
            gpu.count(launches=launches, waits=waits)
            return uncounted(getattr(cpu, name), *arguments)

        return body

    def replay(self, *inputs):
        if next(vars(self).setdefault("calls", itertools.count())) < 2:
            return self._work(*inputs)
        gpu.count(launches=len(inputs) + 1)
        return uncounted(self._work, *inputs)

    with (
        pretend_gpu(SimpleNamespace(**{name: as_triton(name) for name in cuda.__all__})) as gpu,
        mock.patch.object(Replayed, "__call__", replay),
        mock.patch.object(network, "fastest_dtype", lambda device: torch.float32),  # A CPU's float16 is slow.
        mock.patch.object(torch.cuda, "mem_get_info", lambda device: (80 << 30, 80 << 30)),
    ):
        yield gpu


def largest_tile(detector):
    """The images, and a tile that fills the GPU's batch."""
    (texture,) = open_images(reference_folder() / "data/vnc/unmarked.tif")
    side_px = math.isqrt(tiles.GPU_BATCH_PIXELS) * 2
    layer = np.pad(texture.read(0), [(0, side_px - side) for side in texture.shape[1:]], "symmetric")
    images = open_images(layer, ImageOptions(texture.pixel_size_nm))
    return images, next(tiles.plan_tiles(images, detector.settings, None, tiles.GPU_BATCH_PIXELS))


def main():
    options = parser_for(__doc__).parse_args()
    training = [reference_folder() / "data/vnc" / name for name in ("a", "a.csv")]
    with counting_gpu() as gpu:
        gpu.start_counting()
        detector = Detector.fit(*training, device="cuda")
        rows = [{"Work": "Training on vnc", "Launches": gpu.counts["launches"], "Waits": gpu.counts["waits"]}]
        images, tile = largest_tile(detector)
        tiles.score_tile(detector.model, images, tile)  # Some tables go up only once.
        gpu.start_counting()
        tiles.score_tile(detector.model, images, tile)
    size = sum(block.core_pixels for block in tile) / 1e6
    counts = {name: gpu.counts[name.lower()] for name in ("Launches", "Waits")}
    cells = {name: f"{count} ({count / size:.2f} per Mpx)" for name, count in counts.items()}
    publish("launches", [*rows, {"Work": f"A tile of {size:.0f} Mpx"} | cells], options)


if __name__ == "__main__":
    main()
