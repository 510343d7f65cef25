"""Memory and time on a huge mosaic and a deep stack, and runs that are killed, through the command line.

    SYNAPSE_DETECT_REFERENCE_DATA=FOLDER python -m benchmarks.scale [--model FILE]

The images are real texture, mirrored over and over. They measure cost, not accuracy. Needs Linux.
"""

import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.reference import reference_folder
from benchmarks.tables import parser_for, publish
from benchmarks.workloads import COMMAND, TIFF_TILE_PX, Measured, measure, write_texture
from synapse_detect import open_images
from synapse_detect.io.images import Image

GROWTH = 10


def start(model: Path, image: Path, folder: Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [*COMMAND, "detect", model, image, "-o", folder], stdout=subprocess.PIPE, text=True
    )


def detect(model: Path, image: Path, folder: Path) -> Measured:
    return measure(*COMMAND, "detect", model, image, "-o", folder)


def write_image(path: Path, source: Image, layers: int, side_px: int) -> Path:
    return write_texture(path, source, layers, side_px, side_px)


def measure_growth(sizes: list[tuple[int, int]], model: Path, source: Image, folder: Path) -> dict[str, str]:
    runs = []
    for layers, side_px in sizes:
        image = write_image(folder / f"{layers}x{side_px}.tif", source, layers, side_px)
        runs.append(detect(model, image, image.with_suffix("")))
        image.unlink()
    small, large = (f"{run.wall_s:.1f} s, {run.peak_mb:.0f} MB" for run in runs)
    speed = f"{layers * side_px**2 / 1e6 / runs[1].wall_s:.0f}"
    return {"Input": f"{layers:,} × {side_px:,}²", "All of it": large, "Mpx/s": speed, "A tenth of it": small}


def visible_files(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def wait_for_work(process: subprocess.Popen[str], folder: Path) -> float:
    """The time at which the start-up ended."""
    while not (folder / "UNFINISHED.txt").exists() and process.poll() is None:
        time.sleep(0.005)
    return time.perf_counter()


def measure_kills(count: int, model: Path, image: Path, folder: Path) -> dict[str, object]:
    """Work redone is the time that a killed run worked, less that which it saved the next run."""
    with start(model, image, folder / "unbroken") as process:
        begun = wait_for_work(process, folder / "unbroken")
        while not (folder / "unbroken/run.json").exists() and process.poll() is None:
            time.sleep(0.005)
        work_s = time.perf_counter() - begun
        process.communicate()
    expected, total_mpx = visible_files(folder / "unbroken"), np.prod(open_images(image)[0].shape) / 1e6
    moments, redone_s, same, stopped, resumed = random.Random(0), [], 0, 0, 0
    for number in range(count):
        out, worked_s = folder / f"killed-{number}", moments.uniform(0, work_s)
        with start(model, image, out) as process:
            wait_for_work(process, out)
            time.sleep(worked_s)
            process.kill()
        stopped += not (out / "run.json").exists()
        reused = re.search(r"reused ([\d,.]+) Mpx", detect(model, image, out).said)
        reused_mpx = float(reused[1].replace(",", "")) if reused else 0
        resumed += reused_mpx > 0
        redone_s.append(max(0, worked_s - work_s * reused_mpx / total_mpx))
        same += visible_files(out) == expected
    if same < count:
        sys.exit("a resumed run ended with other files")
    return {
        "Kills": count,
        "Before the end": stopped,
        "Reused work": resumed,
        "Ended as an unbroken run": same,
        "Most work redone": f"{max(redone_s):.1f} s of {work_s:.1f} s",
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", type=Path, help="by default, one is trained on vnc's half a")
    parser.add_argument("--mosaic-side", type=int, default=32_768, help="0 skips the mosaic")
    parser.add_argument("--layers", type=int, default=1000, help="of the stack; 0 skips it")
    parser.add_argument("--layer-side", type=int, default=1024)
    parser.add_argument("--kills", type=int, default=20, help="0 skips them")
    parser.add_argument("--kill-side", type=int, default=13_000, help="of the three layers that are killed")
    options = parser.parse_args()
    vnc = reference_folder() / "data/vnc"
    (source,) = open_images(vnc / "unmarked.tif")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = options.model or folder / "model.safetensors"
        if options.model is None:
            subprocess.run([*COMMAND, "train", vnc / "a", "--marks", vnc / "a.csv", "-o", model], check=True)
        detect(model, write_image(folder / "small.tif", source, 1, TIFF_TILE_PX), folder / "warm")
        inputs = []
        if side_px := options.mosaic_side:
            inputs.append([(1, round(side_px / GROWTH**0.5)), (1, side_px)])
        if layers := options.layers:
            inputs.append([(count, options.layer_side) for count in (max(1, layers // GROWTH), layers)])
        if inputs:
            publish("scale", [measure_growth(sizes, model, source, folder) for sizes in inputs], options)
        if options.kills:
            image = write_image(folder / "killed.tif", source, 3, options.kill_side)
            publish("kills", [measure_kills(options.kills, model, image, folder)], options)


if __name__ == "__main__":
    main()
