"""Images of real texture at any size, and whole commands measured from outside. Needs Linux."""

import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile

TIFF_TILE_PX = 512
COMMAND = (sys.executable, "-m", "synapse_detect")


class Measured(NamedTuple):
    wall_s: float
    peak_mb: float
    said: str


def measure(*command):
    """Run a command to its end."""
    started, peak_kb = time.perf_counter(), 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            # The child's rusage would include the memory of this process.
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak_kb = max([peak_kb, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.01)
        said = process.communicate()[0]
    if process.returncode:
        sys.exit(f"{command} failed")
    return Measured(time.perf_counter() - started, peak_kb * 1024 / 1e6, said)


def write_texture(path, source, layers, height, width, first_layer=0, dtype=np.uint8, **tiff_options):
    """A tiled TIFF in which the image `source` is mirrored along all three axes."""
    texture = np.stack([source.read(z) for z in range(source.shape[0])]).astype(dtype)
    texture *= np.iinfo(dtype).max // 255

    def mirrored(axis, start, count):
        size = texture.shape[axis]
        index = np.arange(start, start + count) % (2 * size)
        return np.minimum(index, 2 * size - 1 - index)

    tiles = (
        texture[z].take(mirrored(1, top, TIFF_TILE_PX), 0).take(mirrored(2, left, TIFF_TILE_PX), 1)
        for z in mirrored(0, first_layer, layers)
        for top in range(0, height, TIFF_TILE_PX)
        for left in range(0, width, TIFF_TILE_PX)
    )
    sizes_nm = {"X": source.pixel_size_nm, "Y": source.pixel_size_nm, "Z": source.section_thickness_nm or 50}
    metadata = {"axes": "ZYX"}
    for axis, size_nm in sizes_nm.items():
        metadata |= {f"PhysicalSize{axis}": size_nm, f"PhysicalSize{axis}Unit": "nm"}
    shape, tile = (layers, height, width), (TIFF_TILE_PX, TIFF_TILE_PX)
    tifffile.imwrite(
        path,
        tiles,
        shape=shape,
        dtype=dtype,
        tile=tile,
        bigtiff=True,
        ome=True,
        metadata=metadata,
        **tiff_options,
    )
    return path
