"""Download real, labelled electron microscopy to try the tool on."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pooch

from synapse_detect.errors import InputError
from synapse_detect.io.files import PathLike, atomic_path, check_output
from synapse_detect.io.images import open_images
from synapse_detect.io.images.tiff import write_calibrated_tiff
from synapse_detect.io.marks import read_marks, write_marks
from synapse_detect.io.options import ImageOptions
from synapse_detect.io.replacing import replacing
from synapse_detect.progress import Progress, silent

BASE_URL = (
    "https://raw.githubusercontent.com/unidesigner/groundtruth-drosophila-vnc/"
    "4a5f051466d24d8dc1e855ab55658bb1b1dcd6bf/"
)
HASHES = Path(__file__).with_suffix(".tsv")
PIXEL_SIZE_NM, SECTION_THICKNESS_NM = 4.6, 50.0
CREDIT = """\
Serial-section TEM of a fly larva's ventral nerve cord, with its synapses labelled by its authors:
Gerhard, Funke, Martel, Cardona and Fetter 2013, doi:10.6084/m9.figshare.856713.
Licence: CC BY-NC-SA 3.0 (give credit, no commercial use, share alike)."""


class Sample(NamedTuple):
    image: Path
    masks: Path
    marks: Path
    credit: Path


def download_sample(
    folder: PathLike = "data", *, overwrite: bool = False, progress: Progress = silent
) -> Sample:
    """Make a calibrated stack, its masks and one mark per profile in `folder`/vnc. See `CREDIT`.

    The original files are kept, so a second call fetches only what is missing or damaged.
    """
    home = Path(folder) / "vnc"
    sample = Sample(home / "vnc.tif", home / "masks.tif", home / "marks.csv", home / "CREDIT.txt")
    for path in sample:
        check_output(path, [], overwrite)
    originals = _fetch(home / "originals", progress)
    with replacing(home) as staging:
        _assemble(originals, Sample(*(staging / path.name for path in sample)))
    return sample


def _assemble(originals: list[Path], sample: Sample) -> None:
    options = ImageOptions(PIXEL_SIZE_NM, SECTION_THICKNESS_NM, stack=True)
    for path, kind in ((sample.image, "raw"), (sample.masks, "synapses")):
        (stack,) = open_images([file for file in originals if file.parent.name == kind], options)
        pixels = np.stack([stack.read(z) for z in range(stack.shape[0])])
        write_calibrated_tiff(path, pixels, (SECTION_THICKNESS_NM, PIXEL_SIZE_NM, PIXEL_SIZE_NM))
    images = open_images(sample.image)
    marks = read_marks(sample.masks, images)
    write_marks(sample.marks, replace(marks, details=marks.details[:0]), images)  # Only the clicks.
    with atomic_path(sample.credit) as temporary:
        temporary.write_text(f"{CREDIT}\n", encoding="utf-8")


def _fetch(folder: Path, progress: Progress) -> list[Path]:
    hashes = dict(pd.read_csv(HASHES, sep="\t", dtype=str).itertuples(index=False))
    source = pooch.create(folder, BASE_URL, registry=hashes)
    pooch.get_logger().setLevel("WARNING")
    paths = []
    for name in hashes:
        try:
            paths.append(Path(source.fetch(name)))
        except ValueError as error:
            raise InputError(
                f"{BASE_URL}{name}: does not have the expected SHA-256 and was discarded; "
                "check for a proxy that alters downloads, and try again"
            ) from error
        except OSError as error:
            if error.filename:  # The disk, not the network.
                raise
            raise InputError(
                f"{BASE_URL}{name}: could not be downloaded ({type(error).__name__}); "
                "check the connection and the free space, and try again"
            ) from error
        progress("Downloading", len(paths), len(hashes))
    return paths
